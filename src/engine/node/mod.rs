//! One member of the cluster, as synchronous state machines.
//!
//! A [`Node`] is what the cores share. Each [`Core`] owns some [`Shard`]s and takes requests, peer messages and disk
//! completions from its driver. Core 0 also runs the coordinator, which holds the node's one election timer.

mod access;
mod compactions;
mod coordinator;
mod core;
mod epoch;
mod evaluate;
mod flow;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod holds;
mod image;
mod io;
mod mail;
mod message;
mod quota;
mod repair;
mod report;
mod salvage;
mod settings;
mod shard;
mod shard_state;
mod shared;
mod status;
mod visibility;

pub use image::{Image, found};
pub use io::{Answer, Call, ClientId, Halt, Output, PutAnswers, PutBatch, Ticket};
pub use message::{Lane, PeerMessage};
pub use repair::{Obstacle, Unsound};
pub use salvage::{Salvage, SalvageError, salvage};
pub use settings::{AutoCompaction, Host, Identity, NodeLimits, Settings};
pub use shard::Shard;
pub use shared::Node;
pub use status::{Counter, Counters, ShardCounters};
pub use visibility::Pinned;

pub use self::core::{Core, RUN_KEYS_MAX};
