//! Drives the engine with glommio: executors, sockets and the disk.
//!
//! Each core runs one executor, which does all the work of a request. Whatever blocks has a plain thread instead:
//! accepting, peers' handshakes, the clock, and the main thread's supervision.

pub mod disk;
mod net;
mod peer;
pub mod process;

pub use disk::data_dir::{DataDir, MemberIdentity};
pub use net::tls::client_tls_config;
#[cfg(any(test, fuzzing))]
pub use peer::fuzzing;
pub use process::start::serve;
