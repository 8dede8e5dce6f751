//! Sockets and TLS.

pub(super) mod descriptors;
pub(super) mod listen;
pub(super) mod semaphore;
pub(super) mod socket;
pub(super) mod tls;
