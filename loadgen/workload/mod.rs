//! What the requests are. Each workload is written once, over [`Connection`].

mod jobs;
mod mix;
mod tidy;
mod watchers;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize};

use anyhow::{Context, ensure};
use bytes::Bytes;
use fastrand::Rng;
use flotilla::api::{LeaseId, Revision, Span};
use flotilla::engine::types::ShardId;
use futures::FutureExt;
use futures::future::Either;
use parking_lot::Mutex;

pub use self::mix::Mix;
pub use self::watchers::Local;
use crate::backend::{Connection, PageRequest, Swap};
use crate::halt::Halt;
use crate::keys::{Keys, Values, numbered};
use crate::options::{Distribution, Kind, Options, STAMP_BYTES};
use crate::tally::Operation;

/// Longer than a run, so that no lease expires during one.
const LEASE_TTL_SECONDS: i64 = 3600;
const KUBERNETES_RESOURCES: usize = 60;
/// As in YCSB.
const SCAN_KEYS_MAX: usize = 100;

pub struct Workload {
    pub options: Options,
    pub mix: Mix,
    pub halt: Halt,
    keys: Keys,
    values: Values,
    counter_prefix: Bytes,
    /// Nothing deletes keys, so one that is missing is an error.
    expects_keys: bool,
    /// For inserts: the first number that no key has.
    unused_number: AtomicUsize,
    /// For guarded updates: the newest revision seen of each key.
    revisions: Vec<AtomicI64>,
    /// For keepalives.
    renewed: OnceLock<Vec<LeaseId>>,
    /// Every lease that is to be revoked at the end.
    granted: Mutex<Vec<LeaseId>>,
    /// For transactions: the key numbers of each shard, if there were as many shards as keys in a transaction.
    /// Keys from different lists are on different shards whenever the shard count is a multiple of that number.
    shard_keys: Vec<Vec<u32>>,
    /// For watches: the writes acknowledged since the watchers were opened.
    writes: AtomicU64,
}

impl Workload {
    pub fn new(options: Options, mix: Mix, halt: Halt) -> anyhow::Result<Self> {
        let Options { data, shape, .. } = &options;
        let prefixes = match options.workload {
            Kind::Kubernetes => (0..KUBERNETES_RESOURCES)
                .map(|resource| format!("{}registry/resource-{resource:02}/default/object-", data.prefix).into())
                .collect(),
            _ => vec![data.prefix.clone().into()],
        };
        let keys = Keys::new(prefixes, data.keys, data.distribution);
        let guarded_keys = if mix.has_any(&[Operation::Cas]) { data.keys } else { 0 };
        let has_txn = mix.has_any(&[Operation::Txn]);
        Ok(Self {
            values: Values::new(&data.value_size),
            counter_prefix: format!("{}counter/", data.prefix).into(),
            expects_keys: !mix.has_any(&[Operation::Delete]),
            unused_number: AtomicUsize::new(data.keys),
            revisions: (0..guarded_keys).map(|_| AtomicI64::new(0)).collect(),
            renewed: OnceLock::new(),
            granted: Mutex::default(),
            shard_keys: if has_txn { sort_into_shards(&keys, shape.txn_keys)? } else { Vec::new() },
            keys,
            writes: AtomicU64::new(0),
            options,
            mix,
            halt,
        })
    }

    /// A rate counts requests, but in `watch` the operations are the events that they cause.
    pub fn ops_per_request(&self) -> usize {
        if self.options.workload == Kind::Watch { self.options.shape.watchers } else { 1 }
    }

    /// Each trial has watchers of its own, which see no earlier write.
    pub fn begin_trial(&self) {
        self.writes.store(0, Relaxed);
    }

    /// The future holds little but the connection's own.
    #[inline]
    pub fn get_or_put(
        &self,
        operation: Operation,
        connection: &impl Connection,
        local: &Local,
        rng: &mut Rng,
    ) -> impl Future<Output = anyhow::Result<()>> {
        let key = self.keys.key(self.pick_number(local, rng));
        match operation {
            Operation::Get => Either::Left(self.get(connection, key)),
            _ => Either::Right(connection.put(key, self.values.pick(rng), LeaseId::NONE)),
        }
    }

    /// Does any operation, which was due at `started_ns`.
    pub async fn perform(
        &self,
        operation: Operation,
        connection: &impl Connection,
        local: &Local,
        rng: &mut Rng,
        started_ns: u64,
    ) -> anyhow::Result<()> {
        match operation {
            Operation::Get | Operation::Put => self.get_or_put(operation, connection, local, rng).await,
            Operation::Insert => self.insert(connection, local, rng).await,
            Operation::Delete => connection.delete(Span::key(self.pick_key(local, rng))).await.map(drop),
            Operation::Cas => self.update(connection, local, rng).await,
            Operation::ReadModifyWrite => {
                let key = self.pick_key(local, rng);
                self.get(connection, key.clone()).await?;
                connection.put(key, self.values.pick(rng), LeaseId::NONE).await
            }
            Operation::Add => {
                let key = numbered(&self.counter_prefix, self.keys.pick(rng));
                connection.increment(key, || local.recorder.count_conflict()).await
            }
            Operation::Txn => {
                let pick = |numbers: &Vec<u32>| self.keys.key(numbers[rng.usize(..numbers.len())] as usize);
                let keys = self.shard_keys.iter().map(pick).collect();
                connection.put_all(keys, self.values.pick(rng)).await.map(drop)
            }
            Operation::Range => self.read_page(connection, self.pick_number(local, rng)).await,
            Operation::Scan => self.scan(connection, self.pick_number(local, rng), rng.usize(1..=SCAN_KEYS_MAX)).await,
            Operation::List => self.list(connection, rng).await,
            Operation::Event => {
                let mut value = self.values.pick(rng).to_vec();
                value[..STAMP_BYTES].copy_from_slice(&started_ns.to_le_bytes());
                connection.put(self.pick_key(local, rng), value.into(), LeaseId::NONE).await?;
                local.wait_for_events(self.writes.fetch_add(1, Relaxed) + 1).await;
                Ok(())
            }
            Operation::Lease => {
                let lease = connection.grant(LEASE_TTL_SECONDS).await?;
                local.granted.borrow_mut().push(lease);
                Ok(())
            }
            Operation::LeaseKeepalive => {
                let leases = self.renewed.get().expect("the store was prepared");
                ensure!(connection.keep_alive(leases[rng.usize(..leases.len())]).await? > 0, "a lease was lost");
                Ok(())
            }
            Operation::Expiry | Operation::Fill => unreachable!("these run once"),
        }
    }

    /// The number of a key that has been written.
    #[inline]
    fn pick_number(&self, local: &Local, rng: &mut Rng) -> usize {
        let rank = self.keys.pick(rng);
        if self.options.data.distribution != Distribution::Latest {
            return rank;
        }
        let inserted = local.inserted.borrow();
        inserted.get(rank).copied().unwrap_or_else(|| self.keys.count() - 1 - (rank - inserted.len()))
    }

    fn pick_key(&self, local: &Local, rng: &mut Rng) -> Bytes {
        self.keys.key(self.pick_number(local, rng))
    }

    #[inline]
    fn get(&self, connection: &impl Connection, key: Bytes) -> impl Future<Output = anyhow::Result<()>> {
        connection.get(key, self.options.shape.serializable).map(|found| {
            ensure!(found? || !self.expects_keys, "a key is missing");
            Ok(())
        })
    }

    async fn insert(&self, connection: &impl Connection, local: &Local, rng: &mut Rng) -> anyhow::Result<()> {
        let number = self.unused_number.fetch_add(1, Relaxed);
        connection.put(self.keys.key(number), self.values.pick(rng), LeaseId::NONE).await?;
        let mut inserted = local.inserted.borrow_mut();
        inserted.push_front(number);
        inserted.truncate(self.keys.count());
        Ok(())
    }

    /// Tries until it has swapped, as a client that wants its update applied must.
    async fn update(&self, connection: &impl Connection, local: &Local, rng: &mut Rng) -> anyhow::Result<()> {
        let number = self.pick_number(local, rng);
        let seen = self.revisions.get(number);
        let mut expected = Revision(seen.map_or(0, |seen| seen.load(Relaxed)));
        loop {
            match connection.swap(self.keys.key(number), expected, self.values.pick(rng)).await? {
                Swap::Done(revision) => {
                    if let Some(seen) = seen {
                        seen.fetch_max(revision.0, Relaxed);
                    }
                    return Ok(());
                }
                Swap::Conflict(actual) => expected = actual,
            }
            local.recorder.count_conflict();
        }
    }

    fn page(&self, span: Span, revision: Revision) -> PageRequest {
        let shape = &self.options.shape;
        PageRequest { span, revision, limit: shape.page_size as i64, serializable: shape.serializable }
    }

    async fn read_page(&self, connection: &impl Connection, first: usize) -> anyhow::Result<()> {
        let length = self.options.shape.page_size.min(self.keys.count());
        let first = first.min(self.keys.count() - length);
        let page = connection.page(self.page(self.keys.span_from(first), Revision::default())).await?;
        let expected = (length, (self.keys.count() - first) as i64);
        let found = (page.length, page.count);
        ensure!(found == expected || !self.expects_keys, "a page's length and count are {found:?}, not {expected:?}");
        Ok(())
    }

    /// The span ends where the scan does, so the store counts no further keys.
    async fn scan(&self, connection: &impl Connection, first: usize, length: usize) -> anyhow::Result<()> {
        let span = Span::between(self.keys.key(first), self.keys.key(first + length));
        let request = PageRequest { limit: length as i64, ..self.page(span, Revision::default()) };
        let found = connection.page(request).await?.length;
        let filled = length.min(self.keys.count().saturating_sub(first)).max(1);
        ensure!((filled..=length).contains(&found) || !self.expects_keys, "a scan of {length} keys gave {found}");
        Ok(())
    }

    /// Reads all of one resource type, in pages at the revision of the first.
    async fn list(&self, connection: &impl Connection, rng: &mut Rng) -> anyhow::Result<()> {
        let mut span = Span::prefix(rng.choice(self.keys.prefixes()).expect("there is a prefix").clone());
        let mut revision = None;
        loop {
            let page = connection.page(self.page(span.clone(), revision.unwrap_or_default())).await?;
            if page.count <= page.length as i64 {
                return Ok(());
            }
            revision.get_or_insert(page.revision);
            span.key = [&page.last_key.context("a page is empty though more keys follow")?[..], b"\0"].concat().into();
        }
    }
}

fn sort_into_shards(keys: &Keys, shard_count: usize) -> anyhow::Result<Vec<Vec<u32>>> {
    let mut shards = vec![Vec::new(); shard_count];
    for number in 0..keys.count() {
        shards[ShardId::of_key(&keys.key(number), shard_count).index()].push(number as u32);
    }
    ensure!(shards.iter().all(|shard| !shard.is_empty()), "--keys is too small to reach {shard_count} shards");
    Ok(shards)
}
