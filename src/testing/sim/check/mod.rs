//! What must hold of every run. A violation panics.
//!
//! [`History`] is what the nodes have exposed, and so must never change. The other checks hold what clients were told
//! against it: answers in [`serial`], leases in [`leases`] and watch streams in [`watch`].

mod history;
mod journal;
mod leases;
mod serial;
#[cfg(test)]
mod tests;
mod watch;

pub use history::{History, Mark};
pub use journal::{CallId, Journal};
pub use watch::WatchCheck;

/// Checks every call against the history.
pub fn verify(journal: &Journal, history: &History) {
    serial::verify(journal, history);
    leases::verify(journal, history);
}
