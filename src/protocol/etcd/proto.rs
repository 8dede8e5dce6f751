//! The messages of etcd's API, generated from `schema/etcd`.

include!(concat!(env!("OUT_DIR"), "/etcd.rs"));

pub use etcdserverpb::*;
pub use grpc::health::v1::*;
pub use v3electionpb::*;
pub use v3lockpb::*;

/// The same messages and their services, as an encoded `FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/etcd_descriptors.bin"));
