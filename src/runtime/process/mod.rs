//! The process and its threads: starting, driving each core, and stopping.

mod allocator;
mod clients;
pub(super) mod clock;
mod driver;
mod establish;
pub(crate) mod executor;
mod logging;
pub(super) mod mail;
pub mod preflight;
pub(super) mod start;
mod supervisor;
