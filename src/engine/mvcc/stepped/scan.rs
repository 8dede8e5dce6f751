//! A range in steps. It takes a few keys from one shard at a time, merges them with no shard borrowed, and once it has
//! enough counts what is left in each.

use std::cmp::Ordering;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};

use super::snapshot::{Cursor, Partitions, Snapshot};
use super::spans::Interval;
use crate::api::{Error, KeyValue, Range, RangeResult};
use crate::engine::mvcc::key_index::Direction;
use crate::engine::mvcc::selection::Selection;
use crate::engine::mvcc::{Budget, Garbage, shards_of_span};
use crate::engine::types::{ShardId, ShardSet};

/// The most keys that wait to be merged, over all sources. They should still be in the cache when they are.
const FETCHED_KEYS_MAX: usize = 1024;

struct Source {
    cursor: Cursor,
    fetched: VecDeque<KeyValue>,
}

/// A source's next key. The greatest is the one that the range takes first.
struct Head {
    kv: KeyValue,
    source: usize,
    direction: Direction,
}

impl Ord for Head {
    fn cmp(&self, other: &Self) -> Ordering {
        let ordering = self.kv.key().cmp(other.kv.key());
        if self.direction == Direction::Ascending { ordering.reverse() } else { ordering }
    }
}

order_by_cmp!(Head);

/// The live keys found so far, whether or not the range returns them.
#[derive(Default)]
struct Found {
    count: u64,
    shards: ShardSet,
}

impl Found {
    fn note(&mut self, kv: &KeyValue, source: Option<ShardId>, shard_count: usize) {
        self.count += 1;
        self.shards.insert(source.unwrap_or_else(|| ShardId::of_key(kv.key(), shard_count)));
    }
}

pub(super) struct Scan {
    selection: Selection,
    sources: Vec<Source>,
    heads: BinaryHeap<Head>,
    /// The sources that have keys left and no head. Nothing can be merged until each has one.
    starved: Vec<usize>,
    found: Found,
}

impl Scan {
    pub fn new<P: Partitions>(range: &Range, snapshot: &Snapshot<P>) -> Self {
        let interval = Interval::of(&range.span);
        let shards = shards_of_span(&range.span, snapshot.partitions.count()).iter().map(Some);
        let sources: Vec<_> = shards
            .chain((!snapshot.overlay.stored.is_empty()).then_some(None))
            .filter(|_| !interval.is_empty())
            .map(|shard| Source { cursor: Cursor::new(shard, interval.clone()), fetched: VecDeque::new() })
            .collect();
        let (heads, starved) = (BinaryHeap::new(), (0..sources.len()).collect());
        Self { selection: Selection::new(range), sources, heads, starved, found: Found::default() }
    }

    pub fn visits(&self) -> usize {
        self.sources.iter().map(|source| source.cursor.visits).sum()
    }

    pub fn result_bytes(&self) -> u64 {
        self.selection.result_bytes
    }

    /// True once the scan is complete.
    pub fn step<P: Partitions>(
        &mut self,
        range: &Range,
        snapshot: &Snapshot<P>,
        budget: &mut Budget,
    ) -> Result<bool, Error> {
        while self.selection.wanted() > 0 && !(self.heads.is_empty() && self.starved.is_empty()) {
            if budget.is_spent() {
                return Ok(false);
            }
            match self.starved.pop() {
                Some(source) => self.fetch(source, snapshot, budget)?,
                None => {
                    let kv = self.take_head();
                    self.selection.offer(range, kv, budget);
                }
            }
        }
        Ok(self.count_rest(snapshot, budget)? && self.selection.finish(budget))
    }

    /// The result, and the shards that have a live key in the span.
    pub fn into_result(self) -> (RangeResult, ShardSet) {
        let (kvs, more) = self.selection.into_keys();
        (RangeResult { kvs, more, count: self.found.count as i64 }, self.found.shards)
    }

    pub fn discard(self, garbage: &mut Garbage) {
        self.selection.discard(garbage);
    }

    fn fetch<P: Partitions>(
        &mut self,
        source: usize,
        snapshot: &Snapshot<P>,
        budget: &mut Budget,
    ) -> Result<(), Error> {
        let (source_count, direction) = (self.sources.len(), self.selection.direction);
        let Source { cursor, fetched } = &mut self.sources[source];
        // A source's share of a page varies by about its square root. A filter can reject any number of keys, so a
        // walk that goes on takes more each time.
        let share = self.selection.wanted().min(FETCHED_KEYS_MAX).div_ceil(source_count);
        let share = if source_count > 1 { share + share.isqrt() } else { share };
        let keys_max = share.max(cursor.visits / 8).min(FETCHED_KEYS_MAX / source_count);
        let shard = cursor.shard;
        snapshot.walk(cursor, direction, keys_max, budget, |kv, _| {
            self.found.note(kv, shard, snapshot.partitions.count());
            fetched.push_back(kv.clone());
        })?;
        match fetched.pop_front() {
            Some(kv) => self.heads.push(Head { kv, source, direction }),
            None => self.starved.extend((!cursor.is_done()).then_some(source)),
        }
        Ok(())
    }

    #[inline]
    fn take_head(&mut self) -> KeyValue {
        let mut head = self.heads.peek_mut().expect("a source that has keys left is starved or has a head");
        let source = &mut self.sources[head.source];
        if let Some(next) = source.fetched.pop_front() {
            return std::mem::replace(&mut head.kv, next);
        }
        self.starved.extend((!source.cursor.is_done()).then_some(head.source));
        PeekMut::pop(head).kv
    }

    fn count_rest<P: Partitions>(&mut self, snapshot: &Snapshot<P>, budget: &mut Budget) -> Result<bool, Error> {
        for Source { cursor, .. } in &mut self.sources {
            while !cursor.is_done() {
                if budget.is_spent() {
                    return Ok(false);
                }
                let Some(shard) = cursor.shard else {
                    let note = |kv: &KeyValue, _: &mut Budget| self.found.note(kv, None, snapshot.partitions.count());
                    snapshot.walk(cursor, Direction::Ascending, FETCHED_KEYS_MAX, budget, note)?;
                    continue;
                };
                let count = snapshot.count(shard, cursor, budget)?;
                self.found.count += count;
                if count > 0 {
                    self.found.shards.insert(shard);
                }
            }
        }
        Ok(true)
    }
}
