//! The protocols, behind the few operations that workloads are made of.

mod dial;
#[cfg(test)]
pub mod fake;
mod gateway;
mod grpc;
mod native;
mod valkey;

use anyhow::{Context, bail};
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

pub struct ServerStatus {
    /// With the name of the product or the API.
    pub version: String,
    /// The id of the member that leads, or 0.
    pub primary: u64,
    pub is_primary: bool,
    pub revision: Revision,
    /// What the quota counts.
    pub size_bytes: u64,
    pub quota_bytes: Option<u64>,
}

/// The fields of a status in etcd's API.
struct EtcdStatus<'a> {
    version: &'a str,
    member: u64,
    leader: u64,
    revision: Revision,
    in_use_bytes: i64,
    quota_bytes: i64,
}

impl From<EtcdStatus<'_>> for ServerStatus {
    fn from(status: EtcdStatus<'_>) -> Self {
        /// etcd's default, for the versions that report none.
        const QUOTA_BYTES: i64 = 2 << 30;
        Self {
            version: format!("etcd API {}", status.version),
            primary: status.leader,
            is_primary: status.leader == status.member,
            revision: status.revision,
            size_bytes: status.in_use_bytes.try_into().unwrap_or(0),
            // A negative quota is none.
            quota_bytes: if status.quota_bytes == 0 { QUOTA_BYTES } else { status.quota_bytes }.try_into().ok(),
        }
    }
}

pub struct Change<'a> {
    pub revision: Revision,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

/// Takes the events of one watch.
pub trait Observer {
    fn observe(&mut self, now_ns: u64, change: Change<'_>);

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

    async fn status(&self) -> anyhow::Result<ServerStatus>;

    async fn put(&self, key: Bytes, value: Bytes, lease: LeaseId) -> anyhow::Result<()>;

    /// Writes all the keys atomically.
    async fn put_all(&self, keys: Vec<Bytes>, value: Bytes) -> anyhow::Result<Revision>;

    /// Reads the key's value, and returns whether it has one.
    async fn get(&self, key: Bytes, serializable: bool) -> anyhow::Result<bool>;

    /// The key's revision and value.
    async fn read(&self, _key: Bytes) -> anyhow::Result<Option<(Revision, Bytes)>> {
        unsupported("revisions")
    }

    /// Adds 1 to a decimal number. A protocol with no add swaps, and calls `on_conflict` before each new try.
    async fn increment(&self, key: Bytes, on_conflict: impl Fn()) -> anyhow::Result<()> {
        loop {
            let (revision, value) = self.read(key.clone()).await?.unwrap_or((Revision(0), "0".into()));
            let sum = str::from_utf8(&value).ok().and_then(|digits| digits.parse::<i64>().ok()?.checked_add(1));
            let sum = sum.context("a counter is not a number")?.to_string();
            match self.swap(key.clone(), revision, sum.into()).await? {
                Swap::Done(_) => return Ok(()),
                Swap::Conflict(_) => on_conflict(),
            }
        }
    }

    /// Writes the key if its revision is `expected`, and otherwise reads it.
    async fn swap(&self, _key: Bytes, _expected: Revision, _value: Bytes) -> anyhow::Result<Swap> {
        unsupported("compare-and-swap")
    }

    async fn page(&self, _request: PageRequest) -> anyhow::Result<Page> {
        unsupported("ranges")
    }

    /// Returns how many keys went.
    async fn delete(&self, span: Span) -> anyhow::Result<i64>;

    /// `physical` waits until the history is gone.
    async fn compact(&self, _revision: Revision, _physical: bool) -> anyhow::Result<()> {
        unsupported("history")
    }

    async fn grant(&self, _ttl_seconds: i64) -> anyhow::Result<LeaseId> {
        unsupported("leases")
    }

    async fn revoke(&self, _lease: LeaseId) -> anyhow::Result<()> {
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
