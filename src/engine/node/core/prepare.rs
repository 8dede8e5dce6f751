//! Gets a group of requests ready to be run one by one. Nothing here changes what any of them does.

use smallvec::SmallVec;

use super::Core;
use crate::api::{Op, Request};
use crate::engine::mvcc::WARMED_KEYS;
use crate::engine::types::ShardId;

/// As many requests as are worth preparing at once: what they touch must stay in the core's own cache.
pub const GROUP_CALLS_MAX: usize = 64;
const GROUP_KEYS_MAX: usize = 4 * GROUP_CALLS_MAX;
/// With fewer keys in a shard there is little waiting to overlap, and the second search costs more than it saves.
const SHARD_KEYS_MIN: usize = 3;

/// Gives `visit` the keys that the operation is likely to look up, until it says that it has enough.
fn visit_keys<'a>(op: &'a Op, visit: &mut impl FnMut(&'a [u8]) -> Option<()>) -> Option<()> {
    match op {
        Op::Range(range) => visit(&range.span.key),
        Op::Put(put) => visit(&put.key),
        Op::Delete(delete) => visit(&delete.span.key),
        Op::Add(add) => visit(&add.key),
        Op::Txn(txn) => txn.success.iter().try_for_each(|op| visit_keys(op, visit)),
    }
}

fn op_of(request: &Request) -> Option<&Op> {
    if let Request::Kv(op) = request { Some(op) } else { None }
}

/// Hands out items in their order, each group once its requests have been warmed.
pub(super) struct Warming<T> {
    items: std::vec::IntoIter<T>,
    request_of: fn(&T) -> Option<&Request>,
    taken: usize,
}

impl<T> Warming<T> {
    pub fn new(items: Vec<T>, request_of: fn(&T) -> Option<&Request>) -> Self {
        Self { items: items.into_iter(), request_of, taken: 0 }
    }

    pub fn next(&mut self, core: &Core) -> Option<T> {
        if self.taken.is_multiple_of(GROUP_CALLS_MAX) {
            core.warm(self.items.as_slice().iter().take(GROUP_CALLS_MAX).filter_map(self.request_of));
        }
        self.taken += 1;
        self.items.next()
    }
}

impl Core {
    /// Orders calls that arrived together by shard, from this core's own on, and loads what they will touch.
    ///
    /// A run of calls on one shard moves that shard's hot cache lines to this core once, and cores that start from
    /// different shards seldom wait for each other. Calls whose first keys are the same keep their order.
    pub fn prepare<T>(&self, calls: &mut [T], request_of: impl Fn(&T) -> &Request) {
        let shard_count = self.node.shards.len();
        if self.node.cores.len() > 1 {
            calls.sort_by_cached_key(|call| {
                let mut first = ShardId::META;
                op_of(request_of(call)).and_then(|op| {
                    visit_keys(op, &mut |key| {
                        first = ShardId::of_key(key, shard_count);
                        None
                    })
                });
                (first.index() + shard_count - self.index) % shard_count
            });
        }
        let is_run_now =
            |request: &&Request| self.leads_alone() || self.seen.standing.epoch.is_some() && !request.is_read_only();
        self.warm(calls.iter().map(request_of).filter(is_run_now));
    }

    /// Starts loading what the requests will touch. Run one by one, each would wait for its own cache misses.
    fn warm<'a>(&self, requests: impl Iterator<Item = &'a Request>) {
        let mut keys = SmallVec::<[_; GROUP_KEYS_MAX]>::new();
        let mut writes = false;
        for op in requests.filter_map(op_of) {
            writes |= !matches!(op, Op::Range(_));
            visit_keys(op, &mut |key| {
                (keys.len() < GROUP_KEYS_MAX).then(|| keys.push((ShardId::of_key(key, self.node.shards.len()), key)))
            });
        }
        keys.sort_unstable_by_key(|(shard, _)| *shard);
        for keys in keys.chunk_by(|left, right| left.0 == right.0).filter(|keys| keys.len() >= SHARD_KEYS_MIN) {
            let Some(slot) = self.node.shards[keys[0].0.index()].slot.try_lock() else { continue };
            for keys in keys.chunks(WARMED_KEYS) {
                slot.partition.warm(keys.iter().map(|(_, key)| *key), writes);
            }
        }
    }
}
