//! The one vocabulary of requests, responses and errors. Every protocol is a translation onto it.

/// Declares plain data types, which the engine also sends between nodes.
macro_rules! wire_types {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[cfg_attr(feature = "engine", derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize))]
        $item
    )*};
}

mod auth;
mod call;
mod cluster;
mod error;
mod ids;
mod key_value;
mod kv;
mod lease;
pub mod lock_queue;
mod puts;
mod shorthand;
mod size;
mod span;
mod watch;

pub use auth::*;
pub use call::*;
pub use cluster::*;
pub use error::*;
pub use ids::*;
pub use key_value::*;
pub use kv::*;
pub use lease::*;
pub use puts::*;
pub use span::*;
pub use watch::*;
