//! etcd's snapshot files, in both directions. One is a bbolt database followed by its SHA-256.

mod bolt;
mod bolt_reader;
mod bolt_writer;
mod export;
mod import;
mod schema;

pub use bolt::is_snapshot;
pub use export::export;
pub use import::import;
