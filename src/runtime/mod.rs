//! Drives the engine with glommio: executors, sockets and the disk.

pub mod disk;
pub mod files;
