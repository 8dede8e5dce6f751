//! Ranges: merging the shards in key order, and counting.

use std::ops::Deref;

use itertools::Itertools;

use super::allowance::Allowance;
use super::key_index::{Direction, Extent};
use super::partition::extent_of;
use super::selection::Selection;
use super::{Lent, Partition};
use crate::api::{Error, Range, RangeResult, Revision};
use crate::engine::types::{ShardId, ShardSet};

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
    allowance: &mut Allowance,
) -> Result<RangeResult, Error> {
    Progress::new(range).step(range, lent, revision, allowance)?.ok_or(Error::TooManyKeysRead)
}

/// A range read in bounded steps, between which the partitions may change above its revision.
pub struct Scan {
    range: Range,
    revision: Revision,
    progress: Progress,
    last_visits: usize,
}

impl Scan {
    pub fn new(range: Range, present: Revision, compacted: Revision) -> Result<Self, Error> {
        let revision = asked_revision(&range, present, compacted)?.unwrap_or(present);
        Ok(Self { progress: Progress::new(&range), range, revision, last_visits: 0 })
    }

    pub fn revision(&self) -> Revision {
        self.revision
    }

    /// Forgets what it has read, and so frees that memory.
    pub fn rewind(&mut self) {
        self.progress = Progress::new(&self.range);
    }

    /// Visits about `budget` keys, and returns the result once it is complete.
    pub fn step<P: Deref<Target = Partition>>(
        &mut self,
        lent: &Lent<P>,
        budget: usize,
    ) -> Result<Option<RangeResult>, Error> {
        let allowance = &mut Allowance { visits: budget.max(1), ..Allowance::READ };
        let result = self.progress.step(&self.range, lent, self.revision, allowance);
        self.last_visits = budget.max(1) - allowance.visits;
        result
    }

    /// How many keys the last step visited.
    pub fn last_visits(&self) -> usize {
        self.last_visits
    }
}

/// A range first walks the merged shards until it has enough keys, then counts what is left in each shard.
struct Progress {
    selection: Selection,
    count: u64,
    /// The bound between the keys walked and the others.
    reached: Option<Vec<u8>>,
    counted_shards: usize,
    /// The first key not counted in the next shard, if counting it has begun.
    uncounted: Option<Vec<u8>>,
}

/// What is left of the extent once a walk has come to `reached`.
fn unwalked<'k>(extent: Extent<'k>, direction: Direction, reached: Option<&'k [u8]>) -> Extent<'k> {
    match direction {
        Direction::Ascending => Extent { start: reached.or(extent.start), ..extent },
        Direction::Descending => Extent { end: reached.or(extent.end), ..extent },
    }
}

impl Progress {
    fn new(range: &Range) -> Self {
        Self { selection: Selection::new(range), count: 0, reached: None, counted_shards: 0, uncounted: None }
    }

    /// `None` if the allowed visits ran out.
    fn step<P: Deref<Target = Partition>>(
        &mut self,
        range: &Range,
        lent: &Lent<P>,
        revision: Revision,
        allowance: &mut Allowance,
    ) -> Result<Option<RangeResult>, Error> {
        lent.check_held(revision)?;
        if let Some(extent) = extent_of(&range.span) {
            if self.selection.wanted() > 0 {
                self.walk(range, extent, lent, revision, &mut allowance.visits);
            }
            if self.selection.wanted() == 0 {
                self.count_rest(extent, lent, revision, &mut allowance.visits);
            }
            if self.counted_shards < lent.shard_count {
                return Ok(None);
            }
        } else if let Some(kv) = lent.get(&range.span.key, revision) {
            self.count = 1;
            if self.selection.wanted() > 0 {
                self.selection.offer(range, kv);
            }
        }
        allowance.spend(self.selection.result_bytes)?;
        let (kvs, more) = self.selection.take();
        Ok(Some(RangeResult { kvs, more, count: self.count as i64 }))
    }

    fn walk<P: Deref<Target = Partition>>(
        &mut self,
        range: &Range,
        extent: Extent,
        lent: &Lent<P>,
        revision: Revision,
        visits: &mut usize,
    ) {
        let (direction, reached) = (self.selection.direction, self.reached.take());
        let extent = unwalked(extent, direction, reached.as_deref());
        let expected = self.selection.wanted().min(*visits).div_ceil(lent.shard_count);
        let walk = |shard| lent.partition(shard).view(revision).entries(extent, direction, expected);
        let mut walks = ShardSet::all(lent.shard_count).iter().map(walk).collect_vec();
        let descending = direction == Direction::Descending;
        for (key, kv) in walks.iter_mut().kmerge_by(|left, right| (left.0 < right.0) != descending) {
            if *visits == 0 || self.selection.wanted() == 0 {
                // An end excludes its key, so the one that keeps `key` unwalked is the next key there can be.
                self.reached = Some([key, if descending { &[0] } else { &[] }].concat());
                return;
            }
            *visits -= 1;
            if let Some(kv) = kv {
                self.count += 1;
                self.selection.offer(range, kv);
            }
        }
        self.counted_shards = lent.shard_count;
    }

    fn count_rest<P: Deref<Target = Partition>>(
        &mut self,
        extent: Extent,
        lent: &Lent<P>,
        revision: Revision,
        visits: &mut usize,
    ) {
        let extent = unwalked(extent, self.selection.direction, self.reached.as_deref());
        while self.counted_shards < lent.shard_count {
            let start = self.uncounted.as_deref().or(extent.start);
            let view = lent.partition(ShardId(self.counted_shards as u8)).view(revision);
            let (count, uncounted) = view.count(Extent { start, ..extent }, visits);
            self.count += count;
            self.uncounted = uncounted.map(<[u8]>::to_vec);
            if self.uncounted.is_some() {
                return;
            }
            self.counted_shards += 1;
        }
    }
}
