//! etcd's API: gRPC, the JSON gateway and the health pages, as translations onto [`crate::api::Request`].

pub mod framing;
pub mod proto;
