//! Flotilla: a replicated, strictly serializable key-value store.
//!
//! With no feature this crate is the client library. `engine` adds the state machines and their simulator, and
//! `server` the protocols, the runtime and the command line. Each module imports only from those listed before it.

#[cfg(any(test, fuzzing))]
pub mod fuzzing;

pub mod api;
pub mod client;
pub mod native;

#[cfg(feature = "engine")]
pub mod types;

#[cfg(feature = "engine")]
pub mod mvcc;

#[cfg(feature = "engine")]
pub mod watch;

#[cfg(feature = "server")]
pub mod protocol;

#[cfg(feature = "server")]
pub mod cli;

#[cfg(feature = "engine")]
pub mod auth;

#[cfg(feature = "engine")]
pub mod raft;

#[cfg(feature = "engine")]
pub mod storage;

#[cfg(feature = "engine")]
pub mod sim;

#[cfg(feature = "server")]
pub mod runtime;

#[cfg(feature = "engine")]
pub mod meta;

#[cfg(feature = "engine")]
pub mod order;

#[cfg(feature = "server")]
pub mod config;
#[cfg(feature = "engine")]
pub mod node;

#[cfg(feature = "engine")]
pub mod backup;

#[cfg(feature = "server")]
pub mod metrics;

#[cfg(feature = "server")]
pub mod service;
