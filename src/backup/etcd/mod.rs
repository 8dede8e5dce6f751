//! etcd's snapshot files, in both directions. One is a bbolt database followed by its SHA-256.

mod bolt;
mod bolt_reader;
mod bolt_writer;
mod export;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod import;
mod schema;

pub use bolt::is_snapshot;
pub use export::{export, export_store};
pub use import::import;
