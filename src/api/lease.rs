//! Leases: keys that go when their holder stops renewing.

use bytes::Bytes;

use super::LeaseId;

pub const LEASE_TTL_SECONDS_MAX: i64 = 9_000_000_000;
/// The least time to live of a put or an add.
pub const TTL_MILLISECONDS_MIN: u64 = 100;

wire_types! {
    pub enum LeaseRequest {
        /// Answered by `Response::Lease`. With [`LeaseId::NONE`] the server chooses the id.
        Grant { id: LeaseId, ttl_seconds: i64 },
        /// Answered by `Response::Done`.
        Revoke { id: LeaseId },
        /// Answered by `Response::Lease`, with a TTL of 0 if the lease is unknown.
        KeepAlive { id: LeaseId },
        /// Answered by `Response::Lease`, with a TTL of -1 if the lease is unknown.
        TimeToLive { id: LeaseId, keys: bool },
        /// Answered by `Response::Leases`.
        List,
    }

    #[derive(Default)]
    pub struct LeaseInfo {
        pub id: LeaseId,
        pub ttl_seconds: i64,
        pub granted_ttl_seconds: i64,
        pub keys: Vec<Bytes>,
    }
}
