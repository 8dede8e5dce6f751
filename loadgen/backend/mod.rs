//! The protocols, behind the few operations that workloads are made of.

mod dial;
mod gateway;
mod grpc;
mod native;
mod valkey;

use std::time::Instant;

use anyhow::bail;
use bytes::Bytes;
use flotilla::api::{LeaseId, Revision, Span, WatchCreate};

pub use self::dial::Dialer;
pub use self::gateway::Gateway;
pub use self::grpc::Grpc;
pub use self::native::Native;
pub use self::valkey::Valkey;

pub enum Swap {
    Done(Revision),
    /// The key's revision, which is 0 if it is missing.
    Conflict(Revision),
}

pub struct PageRequest {
    pub span: Span,
    pub limit: i64,
    /// 0 is the present.
    pub revision: Revision,
    pub serializable: bool,
}

pub struct Page {
    pub revision: Revision,
    pub length: usize,
    /// All the keys in the span.
    pub count: i64,
    pub last_key: Option<Bytes>,
}

pub struct Change<'a> {
    pub revision: Revision,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

/// Takes the events of one watch.
pub trait Observer {
    fn observe(&mut self, now: Instant, change: Change<'_>);

    /// The watch has ended.
    fn fail(&mut self, error: &anyhow::Error);
}

fn unsupported<T>(what: &str) -> anyhow::Result<T> {
    bail!("this protocol has no {what}")
}

/// One connection, which carries any number of requests at once. It belongs to the thread that opened it.
pub trait Connection: Sized + 'static {
    /// Whether it goes to the primary by itself, given all the endpoints.
    const FINDS_PRIMARY: bool = false;

    /// Returns once the connection is up and logged in. `number` chooses among the dialer's endpoints.
    async fn open(dialer: &Dialer, number: usize) -> anyhow::Result<Self>;

    async fn is_primary(&self) -> anyhow::Result<bool>;

    async fn put(&self, key: Bytes, value: Bytes, lease: LeaseId) -> anyhow::Result<()>;

    /// Writes all the keys atomically.
    async fn put_all(&self, keys: Vec<Bytes>, value: Bytes) -> anyhow::Result<Revision>;

    /// Reads the key's value, and returns whether it has one.
    async fn get(&self, key: Bytes, serializable: bool) -> anyhow::Result<bool>;

    /// Writes the key if its revision is `expected`, and otherwise reads it.
    async fn swap(&self, _key: Bytes, _expected: Revision, _value: Bytes) -> anyhow::Result<Swap> {
        unsupported("compare-and-swap")
    }

    async fn page(&self, _request: PageRequest) -> anyhow::Result<Page> {
        unsupported("ranges")
    }

    /// Returns how many keys went.
    async fn delete(&self, _span: Span) -> anyhow::Result<i64> {
        unsupported("ranges")
    }

    async fn grant(&self, _ttl_seconds: i64) -> anyhow::Result<LeaseId> {
        unsupported("leases")
    }

    /// Returns the lease's TTL in seconds, or else 0 or an error if it is gone.
    async fn keep_alive(&self, _lease: LeaseId) -> anyhow::Result<i64> {
        unsupported("leases")
    }

    /// Returns once the watch exists. It lasts as long as the thread's event loop.
    async fn watch(&self, _create: WatchCreate, _observer: Box<dyn Observer>) -> anyhow::Result<()> {
        unsupported("watches")
    }
}
