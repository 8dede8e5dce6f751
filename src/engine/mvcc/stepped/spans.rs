//! Sets of keys, as intervals.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;

use crate::api::{LeaseId, Op, Span};
use crate::engine::mvcc::Partition;
use crate::engine::mvcc::key_index::{Direction, Extent};
use crate::engine::types::{End, key_after};

/// The keys from `start` on and below `end`.
#[derive(Clone)]
pub(super) struct Interval {
    pub start: Bytes,
    pub end: End,
}

impl Interval {
    pub const EMPTY: Self = Self { start: Bytes::new(), end: End::Before(Bytes::new()) };

    pub fn of(span: &Span) -> Self {
        Self { start: span.key.clone(), end: End::of(span) }
    }

    pub fn of_key(key: &Bytes) -> Self {
        Self { start: key.clone(), end: End::Before(key_after(key)) }
    }

    pub fn is_empty(&self) -> bool {
        !self.end.is_above(&self.start)
    }

    pub fn extent(&self) -> Extent<'_> {
        Extent { start: Some(&self.start), end: self.end.key().map(|end| &end[..]) }
    }

    /// Only for an interval that is not empty.
    pub fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
        (Bound::Included(&self.start), self.extent().end.map_or(Bound::Unbounded, Bound::Excluded))
    }

    /// Leaves what a walk in `direction` finds after `key`.
    pub fn pass_key(&mut self, key: &[u8], direction: Direction) {
        match direction {
            Direction::Ascending => self.start = key_after(key),
            Direction::Descending => self.end = End::Before(Bytes::copy_from_slice(key)),
        }
    }

    /// Leaves what a walk in `direction` finds after `part`.
    pub fn pass(&mut self, part: Self, direction: Direction) {
        match (direction, part.end) {
            (Direction::Ascending, End::Before(end)) => self.start = end,
            (Direction::Ascending, End::Never) => *self = Self::EMPTY,
            (Direction::Descending, _) => self.end = End::Before(part.start),
        }
    }
}

/// Invariant: the intervals, kept by their start, are not empty and neither overlap nor touch.
#[derive(Clone, Default)]
pub struct SpanSet(BTreeMap<Bytes, End>);

impl SpanSet {
    pub(super) const fn new() -> Self {
        Self(BTreeMap::new())
    }

    fn starting_through(&self, end: Bound<&[u8]>) -> impl Iterator<Item = (&Bytes, &End)> + use<'_> {
        self.0.range::<[u8], _>((Bound::Unbounded, end)).rev()
    }

    fn start_after(&self, key: &[u8]) -> Option<&Bytes> {
        self.0.range::<[u8], _>((Bound::Excluded(key), Bound::Unbounded)).next().map(|(start, _)| start)
    }

    /// The end of the interval that holds `key`.
    fn reach_from(&self, key: &[u8]) -> Option<&End> {
        self.starting_through(Bound::Included(key)).next().map(|(_, end)| end).filter(|end| end.is_above(key))
    }

    pub(super) fn contains(&self, key: &[u8]) -> bool {
        self.reach_from(key).is_some()
    }

    pub(super) fn covers(&self, interval: &Interval) -> bool {
        interval.is_empty() || self.reach_from(&interval.start).is_some_and(|reach| *reach >= interval.end)
    }

    pub(super) fn insert(&mut self, interval: Interval) {
        if interval.is_empty() {
            return;
        }
        let Interval { mut start, mut end } = interval;
        let through = end.key().cloned();
        loop {
            let last = self.starting_through(through.as_deref().map_or(Bound::Unbounded, Bound::Included)).next();
            let joined = last.filter(|(_, reach)| reach.key().is_none_or(|reach| *reach >= start));
            let Some(joined) = joined.map(|(start, _)| start.clone()) else { break };
            end = end.max(self.0.remove(&joined).expect("it was just found"));
            start = start.min(joined);
        }
        self.0.insert(start, end);
    }

    /// The first stretch of `within`, for a walk in `direction`, that has no key of the set.
    pub(super) fn gap(&self, within: &Interval, direction: Direction) -> Option<Interval> {
        let mut gap = within.clone();
        match direction {
            Direction::Ascending => {
                if let Some(reach) = self.reach_from(&gap.start) {
                    gap.start = reach.key()?.clone();
                }
                if let Some(next) = self.start_after(&gap.start) {
                    gap.end = gap.end.min(End::Before(next.clone()));
                }
            }
            Direction::Descending => {
                let mut below = self.starting_through(within.bounds().1).peekable();
                if let Some((start, _)) = below.next_if(|(_, reach)| **reach >= within.end) {
                    gap.end = End::Before(start.clone());
                }
                if let Some((_, reach)) = below.next() {
                    gap.start = gap.start.max(reach.key()?.clone());
                }
            }
        }
        (!gap.is_empty()).then_some(gap)
    }

    /// True if some path through `op` may change a key of the set.
    pub fn is_written_by(&self, op: &Op) -> bool {
        match op {
            Op::Range(_) => false,
            Op::Put(put) => self.contains(&put.key),
            Op::Add(add) => self.contains(&add.key),
            Op::Delete(delete) => {
                let span = &delete.span;
                self.contains(&span.key) || self.start_after(&span.key).is_some_and(|start| span.contains(start))
            }
            Op::Txn(txn) => txn.success.iter().chain(&txn.failure).any(|op| self.is_written_by(op)),
        }
    }

    /// True if the lease has a key of the set. It skips from interval to interval, however many keys the lease has.
    pub fn has_key_of(&self, lease: LeaseId, partition: &Partition) -> bool {
        let mut from = self.0.keys().next();
        while let Some(key) = from.and_then(|from| partition.leased_keys(lease, from).next()) {
            if self.contains(key) {
                return true;
            }
            from = self.start_after(key);
        }
        false
    }
}
