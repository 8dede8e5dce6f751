//! etcd's API: gRPC, the JSON gateway and the health pages, as translations onto [`crate::api::Request`].
//!
//! `services` translates each method between protobuf and the store, and `methods` lists them. Neither knows a
//! transport: `grpc` carries their messages over HTTP/2, and `gateway` turns the same messages into JSON.

pub(super) mod call;
pub(super) mod excerpt;
pub mod framing;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub(super) mod inbound;
pub(super) mod methods;
pub(super) mod outbound;
pub mod proto;
pub(super) mod services;
pub(super) mod status;
#[cfg(test)]
mod tests;
pub(super) mod watch_writer;

/// The most that a request's headers may take in HTTP/2.
pub(super) const HEADER_BYTES_MAX: usize = 16 << 10;

/// How long a client may leave a request half sent, or a finite reply unread.
pub(super) const STALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);
