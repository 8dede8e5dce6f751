//! What the requests are. Each workload is written once, over [`Connection`].

mod jobs;
mod watchers;

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::Instant;

use anyhow::{Context, ensure};
use bytes::Bytes;
use fastrand::Rng;
use flotilla::api::{LeaseId, Revision, Span};
use flotilla::engine::types::ShardId;

pub use self::jobs::run_once;
pub use self::watchers::Local;
use crate::backend::{Connection, PageRequest, Swap};
use crate::keys::{Keys, Values};
use crate::options::{Kind, Options, STAMP_BYTES};

/// Longer than a run, so that no lease expires during one.
const LEASE_TTL_SECONDS: i64 = 3600;
const KUBERNETES_RESOURCES: usize = 60;

pub struct Workload {
    pub options: Options,
    keys: Keys,
    values: Values,
    /// For guarded updates: the newest revision seen of each key.
    revisions: Vec<AtomicI64>,
    /// For keepalives.
    leases: Vec<LeaseId>,
    /// For transactions: the key numbers of each shard, if there were as many shards as keys in a transaction.
    /// Keys from different lists are on different shards whenever the shard count is a multiple of that number.
    shard_keys: Vec<Vec<u32>>,
    /// For watches: the writes acknowledged so far, and the origin of the times that they carry.
    writes: AtomicU64,
    origin: Instant,
}

impl Workload {
    /// Gives the store the keys and leases that the workload expects.
    pub async fn prepare<C: Connection>(options: Options, connections: &[C]) -> anyhow::Result<Self> {
        let Options { workload: kind, ref data, ref shape, .. } = options;
        let prefixes = match kind {
            Kind::Kubernetes => (0..KUBERNETES_RESOURCES)
                .map(|resource| format!("{}registry/resource-{resource:02}/default/object-", data.prefix).into())
                .collect(),
            _ => vec![data.prefix.clone().into()],
        };
        let keys = Keys::new(prefixes, data.keys, data.distribution);
        let guarded_keys = if matches!(kind, Kind::Cas | Kind::Kubernetes) { data.keys } else { 0 };
        let renewed_leases = if kind == Kind::LeaseKeepalive { shape.leases } else { 0 };
        jobs::grant_leases(connections, shape.idle_leases).await?;
        let workload = Self {
            values: Values::new(data.value_size),
            revisions: (0..guarded_keys).map(|_| AtomicI64::new(0)).collect(),
            leases: jobs::grant_leases(connections, renewed_leases).await?,
            shard_keys: if kind == Kind::Txn { sort_into_shards(&keys, shape.txn_keys)? } else { Vec::new() },
            keys,
            writes: AtomicU64::new(0),
            origin: Instant::now(),
            options,
        };
        let reads = matches!(kind, Kind::Get | Kind::Cas | Kind::Range | Kind::Mixed | Kind::Kubernetes | Kind::Delete);
        if reads && !workload.options.data.no_fill {
            jobs::fill(&workload, connections).await?;
        }
        Ok(workload)
    }

    /// Does one operation, which was due at `started`.
    pub async fn step<C: Connection>(
        &self,
        connection: &C,
        local: &Rc<Local>,
        rng: &mut Rng,
        started: Instant,
    ) -> anyhow::Result<()> {
        let shape = &self.options.shape;
        match self.options.workload {
            Kind::Get => self.get(connection, rng).await,
            Kind::Mixed if rng.usize(..100) < shape.read_percent => self.get(connection, rng).await,
            Kind::Put | Kind::Mixed => connection.put(self.pick_key(rng), self.values.pick(rng), LeaseId::NONE).await,
            Kind::Cas => self.update(connection, local, rng).await,
            Kind::Range => self.read_page(connection, rng).await,
            Kind::Txn => {
                let pick = |numbers: &Vec<u32>| self.keys.key(numbers[rng.usize(..numbers.len())] as usize);
                let keys = self.shard_keys.iter().map(pick).collect();
                connection.put_all(keys, self.values.pick(rng)).await.map(drop)
            }
            Kind::Kubernetes => match rng.usize(..1000) {
                0 => self.list(connection, rng).await,
                1..400 => self.get(connection, rng).await,
                _ => self.update(connection, local, rng).await,
            },
            Kind::Watch => {
                let mut value = self.values.pick(rng).to_vec();
                value[..STAMP_BYTES].copy_from_slice(&((started - self.origin).as_nanos() as u64).to_le_bytes());
                connection.put(self.pick_key(rng), value.into(), LeaseId::NONE).await?;
                local.wait_for_events(self.writes.fetch_add(1, Relaxed) + 1).await;
                Ok(())
            }
            Kind::Lease => connection.grant(LEASE_TTL_SECONDS).await.map(drop),
            Kind::LeaseKeepalive => {
                let ttl_seconds = connection.keep_alive(self.leases[rng.usize(..self.leases.len())]).await?;
                ensure!(ttl_seconds > 0, "a lease was lost");
                Ok(())
            }
            Kind::LeaseExpiry | Kind::Fill | Kind::Delete => unreachable!("these run once"),
        }
    }

    fn pick_key(&self, rng: &mut Rng) -> Bytes {
        self.keys.key(self.keys.pick(rng))
    }

    async fn get(&self, connection: &impl Connection, rng: &mut Rng) -> anyhow::Result<()> {
        let found = connection.get(self.pick_key(rng), self.options.shape.serializable).await?;
        ensure!(found, "a key is missing");
        Ok(())
    }

    /// Tries until it has swapped, as a client that wants its update applied must.
    async fn update(&self, connection: &impl Connection, local: &Local, rng: &mut Rng) -> anyhow::Result<()> {
        let number = self.keys.pick(rng);
        let seen = &self.revisions[number];
        let mut expected = Revision(seen.load(Relaxed));
        loop {
            match connection.swap(self.keys.key(number), expected, self.values.pick(rng)).await? {
                Swap::Done(revision) => {
                    seen.fetch_max(revision.0, Relaxed);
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

    async fn read_page(&self, connection: &impl Connection, rng: &mut Rng) -> anyhow::Result<()> {
        let length = self.options.shape.page_size.min(self.keys.count());
        let first = self.keys.pick(rng).min(self.keys.count() - length);
        let page = connection.page(self.page(self.keys.span_from(first), Revision::default())).await?;
        let expected = (length, (self.keys.count() - first) as i64);
        let found = (page.length, page.count);
        ensure!(found == expected, "a page's length and count are {found:?}, not {expected:?}");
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
