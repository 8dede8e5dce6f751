//! The store as a stepped operation sees it: the partitions at one revision, under the operation's own changes.

use std::collections::BTreeMap;
use std::ops::Deref;

use bytes::Bytes;
use itertools::Either;

use super::spans::{Interval, SpanSet};
use crate::api::{Error, KeyValue, Revision};
use crate::engine::mvcc::key_index::Direction;
use crate::engine::mvcc::{Budget, Lent, Partition};
use crate::engine::types::ShardId;

/// A node's partitions, which a step borrows one at a time.
pub trait Partitions {
    fn count(&self) -> usize;

    fn with<T>(&self, shard: ShardId, visit: impl FnOnce(&Partition) -> T) -> T;
}

impl<P: Deref<Target = Partition>> Partitions for Lent<'_, P> {
    fn count(&self) -> usize {
        self.shard_count
    }

    fn with<T>(&self, shard: ShardId, visit: impl FnOnce(&Partition) -> T) -> T {
        visit(self.partition(shard))
    }
}

/// What an operation has written so far, none of which is in the partitions.
#[derive(Default)]
pub(super) struct Overlay {
    /// The keys that it has stored or deleted.
    masked: SpanSet,
    pub stored: BTreeMap<Bytes, KeyValue>,
}

pub(super) static NO_CHANGES: Overlay = Overlay { masked: SpanSet::new(), stored: BTreeMap::new() };

impl Overlay {
    pub fn store(&mut self, key: &Bytes, kv: KeyValue) {
        self.masked.insert(Interval::of_key(key));
        self.stored.insert(key.clone(), kv);
    }

    pub fn delete(&mut self, interval: Interval) {
        let deleted: Vec<_> = self.stored.range::<[u8], _>(interval.bounds()).map(|(key, _)| key.clone()).collect();
        deleted.iter().for_each(|key| _ = self.stored.remove(key));
        self.masked.insert(interval);
    }
}

pub(super) struct Snapshot<'a, P> {
    pub partitions: &'a P,
    pub revision: Revision,
    pub overlay: &'a Overlay,
}

/// The part of a span that has yet to be read from one source of keys.
pub(super) struct Cursor {
    /// `None` for the overlay.
    pub shard: Option<ShardId>,
    pub rest: Interval,
    /// Keys and gaps so far, which count toward a transaction's limit.
    pub visits: usize,
}

impl<P: Partitions> Snapshot<'_, P> {
    /// A snapshot from the primary may have replaced the partition since the last step.
    fn with<T>(&self, shard: ShardId, visit: impl FnOnce(&Partition) -> T) -> Result<T, Error> {
        self.partitions.with(shard, |partition| {
            if partition.discarded() <= self.revision { Ok(visit(partition)) } else { Err(Error::Compacted) }
        })
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<KeyValue>, Error> {
        if self.overlay.masked.contains(key) {
            return Ok(self.overlay.stored.get(key).cloned());
        }
        let shard = ShardId::of_key(key, self.partitions.count());
        self.with(shard, |partition| partition.get(key, self.revision).cloned())
    }

    /// Moves the cursor, which has keys left, past at most `keys_max` of them, and gives `visit` those that are live.
    pub fn walk(
        &self,
        cursor: &mut Cursor,
        direction: Direction,
        keys_max: usize,
        budget: &mut Budget,
        visit: impl FnMut(&KeyValue, &mut Budget),
    ) -> Result<(), Error> {
        match cursor.shard {
            None => {
                let whole = cursor.rest.clone();
                let stored = self.overlay.stored.range::<[u8], _>(whole.bounds());
                let stored =
                    if direction == Direction::Ascending { Either::Left(stored) } else { Either::Right(stored.rev()) };
                if cursor.advance(stored.map(|(key, kv)| (&key[..], Some(kv))), direction, keys_max, budget, visit) {
                    cursor.rest = Interval::EMPTY;
                }
            }
            Some(shard) => {
                if let Some(gap) = cursor.next_gap(&self.overlay.masked, direction)
                    && self.with(shard, |partition| {
                        let expected = keys_max.min(budget.keys_left());
                        let entries = partition.view(self.revision).entries(gap.extent(), direction, expected);
                        cursor.advance(entries, direction, keys_max, budget, visit)
                    })?
                {
                    cursor.pass(gap, direction);
                }
            }
        }
        budget.spend_seek();
        Ok(())
    }

    /// Moves the cursor of a shard past as many keys as it can count, and returns how many of them are live.
    pub fn count(&self, shard: ShardId, cursor: &mut Cursor, budget: &mut Budget) -> Result<u64, Error> {
        let (mut count, allowed) = (0, budget.keys_left());
        let mut left = allowed;
        if let Some(gap) = cursor.next_gap(&self.overlay.masked, Direction::Ascending) {
            let uncounted = self.with(shard, |partition| {
                let (counted, uncounted) = partition.view(self.revision).count(gap.extent(), &mut left);
                count = counted;
                uncounted.map(Bytes::copy_from_slice)
            })?;
            match uncounted {
                Some(key) => cursor.rest.start = key,
                None => cursor.pass(gap, Direction::Ascending),
            }
        }
        budget.spend(allowed - left, 0);
        budget.spend_seek();
        Ok(count)
    }
}

impl Cursor {
    pub fn new(shard: Option<ShardId>, rest: Interval) -> Self {
        Self { shard, rest, visits: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.rest.is_empty()
    }

    fn next_gap(&mut self, masked: &SpanSet, direction: Direction) -> Option<Interval> {
        let gap = masked.gap(&self.rest, direction);
        if gap.is_none() {
            self.rest = Interval::EMPTY;
        }
        gap
    }

    fn pass(&mut self, gap: Interval, direction: Direction) {
        self.rest.pass(gap, direction);
        self.visits += usize::from(!self.is_done());
    }

    /// True if the entries ran out.
    fn advance<'a>(
        &mut self,
        entries: impl Iterator<Item = (&'a [u8], Option<&'a KeyValue>)>,
        direction: Direction,
        keys_max: usize,
        budget: &mut Budget,
        mut visit: impl FnMut(&KeyValue, &mut Budget),
    ) -> bool {
        let stop = self.visits.saturating_add(keys_max);
        for (key, kv) in entries {
            self.visits += 1;
            budget.spend(1, key.len());
            kv.into_iter().for_each(|kv| visit(kv, budget));
            if self.visits == stop || budget.is_spent() {
                self.rest.pass_key(key, direction);
                return false;
            }
        }
        true
    }
}
