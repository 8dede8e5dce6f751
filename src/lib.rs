//! Flotilla: a replicated, strictly serializable key-value store.
//!
//! With no feature this crate is the client library. `engine` adds the state machines, `testing` their simulator, and
//! `server` the protocols, the runtime and the command line. Each group imports only from those listed before it.

mod prefetch;

pub mod api;
pub mod client;
pub mod wire;

#[cfg(feature = "engine")]
pub mod backup;
#[cfg(feature = "engine")]
pub mod engine;

#[cfg(feature = "server")]
pub mod metrics;
#[cfg(feature = "server")]
pub mod protocol;
#[cfg(feature = "server")]
pub mod serve;
/// The parts that the simulator drives.
#[cfg(all(feature = "engine", not(feature = "server")))]
pub mod serve {
    pub mod replies;
}

#[cfg(feature = "server")]
pub mod cli;
#[cfg(feature = "server")]
pub mod config;
#[cfg(feature = "server")]
pub mod runtime;

#[cfg(any(test, fuzzing, feature = "testing"))]
pub mod testing;
