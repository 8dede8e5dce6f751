//! etcd's API: gRPC, the JSON gateway and the health pages, as translations onto [`crate::api::Request`].
//!
//! `services` translates each method between protobuf and the store, and `methods` lists them. Neither knows a
//! transport: `grpc` carries their messages over HTTP/2, and `gateway` turns the same messages into JSON.

mod call;
pub mod framing;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gateway;
mod grpc;
mod http1;
mod inbound;
mod methods;
mod outbound;
mod pages;
pub mod proto;
mod services;
mod status;
#[cfg(test)]
mod tests;
mod web;

pub use grpc::serve_grpc;
pub use http1::serve_http;

/// The most that a request's headers may take in HTTP/2.
const HEADER_BYTES_MAX: usize = 16 << 10;

/// How long a client may leave a request half sent, or a finite reply unread.
const STALL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);
