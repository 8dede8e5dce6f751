//! Drives the engine with glommio: executors, sockets and the disk.
//!
//! Each core runs one executor, which does all the work of a request. Whatever blocks has a plain thread instead:
//! accepting, peers' handshakes, the clock, and the main thread's supervision.

mod clock;
mod data_dir;
mod descriptors;
pub mod disk;
mod driver;
mod executor;
pub mod files;
mod listen;
mod logging;
mod mail;
mod peer;
pub mod preflight;
mod reader;
mod release;
mod ring;
mod sealed;
mod socket;
mod start;
mod supervisor;
mod tls;

pub use data_dir::{DataDir, MemberIdentity};
#[cfg(any(test, fuzzing))]
pub use peer::fuzzing;
pub use start::serve;
