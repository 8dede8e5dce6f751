//! The engine under a seeded fake network, disk and clock. `docs/simulator.md` has the fault model and the commands.
//!
//! A [`Cluster`] drives the production [`Core`](crate::engine::node::Core), storage and watch code, and checks all that comes
//! out. [`run`] puts one through a random workload and random faults; the same seed gives the same run.

pub(super) mod agenda;
mod check;
mod cluster;
mod coverage;
pub mod disk;
mod nemesis;
mod network;
pub mod requests;
mod scenario;
mod session;
mod sweep;
#[cfg(test)]
mod tests;
mod workload;

pub use check::{History, WatchCheck};
pub use cluster::{Cluster, Crash, Setup, WatcherId};
pub use coverage::{Coverage, Path};
pub use network::{Cut, Network, Noise};
pub use scenario::{Report, run};
pub use sweep::{Sweep, sweep};
