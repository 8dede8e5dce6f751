//! Ranges: merging the shards in key order, then etcd's filters, sort, limit and count.

use std::cmp::Ordering;
use std::ops::Deref;

use itertools::Itertools;

use super::key_index::{Direction, Extent};
use super::partition::extent_of;
use super::{Lent, Partition};
use crate::api::{Error, KeyValue, LeaseId, Range, RangeResult, Revision, SortOrder, SortTarget, Stamp};
use crate::types::{ShardId, ShardSet};

/// The most that a read may return, as [`result_bytes`] counts.
pub const READ_RESULT_BYTES_MAX: u64 = 1 << 30;

/// Covers a key's numbers and framing in any protocol but JSON.
const FRAMING_BYTES: u64 = 64;

/// A page of up to this many keys gets its room at once.
const RESERVED_KEYS_MAX: usize = 1024;

/// What returning a key adds to a response.
pub(super) fn result_bytes(kv: &KeyValue) -> u64 {
    (kv.key().len() + kv.value().len()) as u64 + FRAMING_BYTES
}

/// Takes `bytes` from what a response may still hold.
pub(super) fn spend(room_bytes: &mut u64, bytes: u64) -> Result<(), Error> {
    *room_bytes = room_bytes.checked_sub(bytes).ok_or(Error::ResponseTooLarge)?;
    Ok(())
}

/// The past revision that the range asks for, if any.
pub(super) fn asked_revision(range: &Range, present: Revision, compacted: Revision) -> Result<Option<Revision>, Error> {
    match range.revision {
        Revision(..=0) => Ok(None),
        revision if revision > present => Err(Error::FutureRevision),
        revision if revision < compacted => Err(Error::Compacted),
        revision => Ok(Some(revision)),
    }
}

/// A whole range in one go.
pub(super) fn read_range<P: Deref<Target = Partition>>(
    range: &Range,
    lent: &Lent<P>,
    revision: Revision,
    room_bytes: &mut u64,
) -> Result<RangeResult, Error> {
    let mut progress = Progress::new(*room_bytes);
    let result = progress.step(range, lent, revision, usize::MAX)?.expect("the budget is endless");
    *room_bytes = progress.room_bytes;
    Ok(result)
}

/// A range read in bounded steps, between which the partitions may change above its revision.
pub struct Scan {
    range: Range,
    revision: Revision,
    progress: Progress,
}

impl Scan {
    pub fn new(range: Range, present: Revision, compacted: Revision) -> Result<Self, Error> {
        let revision = asked_revision(&range, present, compacted)?.unwrap_or(present);
        Ok(Self { range, revision, progress: Progress::new(READ_RESULT_BYTES_MAX) })
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// Visits about `budget` keys, and returns the result once it is complete.
    pub fn step<P: Deref<Target = Partition>>(
        &mut self,
        lent: &Lent<P>,
        budget: usize,
    ) -> Result<Option<RangeResult>, Error> {
        self.progress.step(&self.range, lent, self.revision, budget.max(1))
    }
}

/// What a range's options come to.
struct Selection<'a> {
    range: &'a Range,
    limit: usize,
    direction: Direction,
    /// The result's order is not the order of the walk.
    sorted: bool,
    /// The walk ends once it holds this many keys.
    enough: usize,
}

impl<'a> Selection<'a> {
    fn new(range: &'a Range) -> Self {
        let limit = usize::try_from(range.limit).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        let sorted = range.sort_target != SortTarget::Key;
        let descending = !sorted && range.sort_order == SortOrder::Descend;
        let direction = if descending { Direction::Descending } else { Direction::Ascending };
        let bounds =
            [range.min_mod_revision, range.max_mod_revision, range.min_create_revision, range.max_create_revision];
        // Given a target but no order and no filter, etcd sorts only the first `limit + 1` keys.
        let sorts_all = sorted && (range.sort_order != SortOrder::None || bounds != [Revision(0); 4]);
        let enough = match () {
            () if range.count_only => 0,
            () if sorts_all => usize::MAX,
            () => limit.saturating_add(1),
        };
        Self { range, limit, direction, sorted, enough }
    }

    /// What is left of the extent once the walk has come to `reached`.
    fn unwalked<'k>(&self, extent: Extent<'k>, reached: Option<&'k [u8]>) -> Extent<'k> {
        match self.direction {
            Direction::Ascending => Extent { start: reached.or(extent.start), ..extent },
            Direction::Descending => Extent { end: reached.or(extent.end), ..extent },
        }
    }

    fn admits(&self, kv: &KeyValue) -> bool {
        let within = |revision, min: Revision, max: Revision| min <= revision && (max.0 == 0 || revision <= max);
        within(kv.mod_revision(), self.range.min_mod_revision, self.range.max_mod_revision)
            && within(kv.create_revision(), self.range.min_create_revision, self.range.max_create_revision)
    }

    /// Ties go by key, so that the answer does not depend on the shards.
    fn compare(&self, left: &KeyValue, right: &KeyValue) -> Ordering {
        let ascending = match self.range.sort_target {
            SortTarget::Key => left.key().cmp(right.key()),
            SortTarget::Version => left.version().cmp(&right.version()),
            SortTarget::Create => left.create_revision().cmp(&right.create_revision()),
            SortTarget::Mod => left.mod_revision().cmp(&right.mod_revision()),
            SortTarget::Value => left.value().cmp(right.value()),
        };
        let ordered = if self.range.sort_order == SortOrder::Descend { ascending.reverse() } else { ascending };
        ordered.then_with(|| left.key().cmp(right.key()))
    }

    /// Keeps `kv` if it may be in the result. A sort with a limit holds at most about twice the limit.
    fn offer(&self, kv: &KeyValue, kvs: &mut Vec<KeyValue>) {
        if !self.admits(kv) {
            return;
        }
        kvs.push(kv.clone());
        if self.sorted && kvs.len() / 2 > self.limit.saturating_add(16) {
            kvs.select_nth_unstable_by(self.limit, |left, right| self.compare(left, right));
            kvs.truncate(self.limit + 1);
        }
    }

    fn finish(&self, mut kvs: Vec<KeyValue>, count: u64, room_bytes: &mut u64) -> Result<RangeResult, Error> {
        if self.sorted {
            kvs.sort_unstable_by(|left, right| self.compare(left, right));
        }
        let more = kvs.len() > self.limit;
        kvs.truncate(self.limit);
        for kv in &mut kvs {
            if self.range.keys_only {
                // As in etcd 3.7, which reads the lease only when it has to read the value.
                let lease = if self.range.sort_target == SortTarget::Value { kv.lease() } else { LeaseId::NONE };
                *kv = KeyValue::new(kv.key(), &[], Stamp { lease, ..kv.stamp() });
            }
            spend(room_bytes, result_bytes(kv))?;
        }
        Ok(RangeResult { kvs, more, count: count as i64 })
    }
}

/// A range first walks the merged shards until it has enough keys, then counts what is left in each shard.
struct Progress {
    kvs: Vec<KeyValue>,
    count: u64,
    room_bytes: u64,
    /// The bound between the keys walked and the others.
    reached: Option<Vec<u8>>,
    counted_shards: usize,
    /// The first key not counted in the next shard, if counting it has begun.
    uncounted: Option<Vec<u8>>,
}

impl Progress {
    fn new(room_bytes: u64) -> Self {
        Self { kvs: Vec::new(), count: 0, room_bytes, reached: None, counted_shards: 0, uncounted: None }
    }

    fn step<P: Deref<Target = Partition>>(
        &mut self,
        range: &Range,
        lent: &Lent<P>,
        revision: Revision,
        mut budget: usize,
    ) -> Result<Option<RangeResult>, Error> {
        lent.check_held(revision)?;
        let selection = Selection::new(range);
        if let Some(extent) = extent_of(&range.span) {
            if self.kvs.len() < selection.enough {
                self.walk(&selection, extent, lent, revision, &mut budget);
            }
            if self.kvs.len() >= selection.enough {
                self.count_rest(&selection, extent, lent, revision, budget);
            }
            if self.counted_shards < lent.shard_count {
                return Ok(None);
            }
        } else if let Some(kv) = lent.get(&range.span.key, revision) {
            self.count = 1;
            if !range.count_only && selection.admits(kv) {
                self.kvs = vec![kv.clone()];
            }
        }
        selection.finish(std::mem::take(&mut self.kvs), self.count, &mut self.room_bytes).map(Some)
    }

    fn walk<P: Deref<Target = Partition>>(
        &mut self,
        selection: &Selection,
        extent: Extent,
        lent: &Lent<P>,
        revision: Revision,
        budget: &mut usize,
    ) {
        let reached = self.reached.take();
        let extent = selection.unwalked(extent, reached.as_deref());
        let expected = (selection.enough - self.kvs.len()).min(*budget).div_ceil(lent.shard_count);
        if self.kvs.is_empty() && selection.enough <= RESERVED_KEYS_MAX {
            self.kvs.reserve_exact(selection.enough);
        }
        let shards = ShardSet::all(lent.shard_count).iter();
        let mut walks: Vec<_> = shards
            .map(|shard| lent.partition(shard).view(revision).entries(extent, selection.direction, expected))
            .collect();
        let descending = selection.direction == Direction::Descending;
        for (key, kv) in walks.iter_mut().kmerge_by(|left, right| (left.0 < right.0) != descending) {
            if *budget == 0 || self.kvs.len() >= selection.enough {
                // An end excludes its key, so the one that keeps `key` unwalked is the next key there can be.
                self.reached = Some([key, if descending { &[0] } else { &[] }].concat());
                return;
            }
            *budget -= 1;
            if let Some(kv) = kv {
                self.count += 1;
                selection.offer(kv, &mut self.kvs);
            }
        }
        self.counted_shards = lent.shard_count;
    }

    fn count_rest<P: Deref<Target = Partition>>(
        &mut self,
        selection: &Selection,
        extent: Extent,
        lent: &Lent<P>,
        revision: Revision,
        mut budget: usize,
    ) {
        let extent = selection.unwalked(extent, self.reached.as_deref());
        while self.counted_shards < lent.shard_count {
            let start = self.uncounted.as_deref().or(extent.start);
            let view = lent.partition(ShardId(self.counted_shards as u8)).view(revision);
            let (count, uncounted) = view.count(Extent { start, ..extent }, &mut budget);
            self.count += count;
            self.uncounted = uncounted.map(<[u8]>::to_vec);
            if self.uncounted.is_some() {
                return;
            }
            self.counted_shards += 1;
        }
    }
}
