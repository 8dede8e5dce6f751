//! The protocols of the client port.

pub mod etcd;
