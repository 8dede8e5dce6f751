//! The store as synchronous state machines: no clock, socket, file or thread. Each group imports only from those
//! listed before it.

pub mod sync;

pub mod account;
pub mod types;

pub mod auth;
pub mod mvcc;
pub mod raft;

pub mod meta;
pub mod order;
pub mod storage;
pub mod watch;

pub mod node;
