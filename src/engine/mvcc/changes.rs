//! Listing a partition's changes, for watches, hashes and backups.

use itertools::{Either, Itertools};
use smallvec::SmallVec;

use super::history::{Change, Place};
use super::key_index::{Direction, Slot};
use super::partition::{Partition, extent_of};
use crate::api::{Event, KeyValue, Revision, Span};

/// The changes of a span with at most this many keys are found through those keys, not by reading all history.
const NARROW_KEYS_MAX: usize = if cfg!(test) { 4 } else { 32 };

/// Orders the changes of all shards as watchers see them. No two changes have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order<'a> {
    pub revision: Revision,
    pub sub_revision: u32,
    pub key: &'a [u8],
}

impl<'a> Order<'a> {
    pub fn of(kv: &'a KeyValue) -> Self {
        Self { revision: kv.mod_revision(), sub_revision: kv.sub_revision(), key: kv.key() }
    }

    /// Before every change of `revision`, and after those of earlier ones.
    pub const fn start_of(revision: Revision) -> Self {
        Self { revision, sub_revision: 0, key: &[] }
    }
}

/// Every replica lists the same changes for the revisions from its [`Partition::discarded`] on.
impl Partition {
    /// The changes from `revision` on, in order, less the first `skipped`.
    pub fn changes(&self, revision: Revision, skipped: u64) -> impl Iterator<Item = Changed<'_>> {
        self.changes_at(self.ledger.history.first_above(revision.previous()) + skipped)
    }

    /// The changes from `from` on, in order. Given a span, it may leave out those of other keys.
    pub fn changes_from(&self, from: Order, span: Option<&Span>) -> impl Iterator<Item = Changed<'_>> {
        let first = self.ledger.history.first_where(|kv| Order::of(kv) >= from);
        match span.and_then(|span| self.narrow(span, first)) {
            None => Either::Left(self.changes_at(first)),
            Some(slots) => {
                let chains = slots.into_iter().map(|slot| self.changes_of(slot, first));
                Either::Right(chains.kmerge_by(|left: &Changed, right: &Changed| left.place < right.place))
            }
        }
    }

    fn changes_at(&self, first: Place) -> impl Iterator<Item = Changed<'_>> {
        self.ledger.history.iter_from(first).map(|(place, change)| Changed { partition: self, place, change })
    }

    /// The span's slots that may have changed since `first`, if they are few.
    fn narrow(&self, span: &Span, first: Place) -> Option<SmallVec<[&Slot; NARROW_KEYS_MAX + 1]>> {
        let slots: SmallVec<_> = match extent_of(span) {
            None => self.keys.get(&span.key).into_iter().collect(),
            Some(extent) => self.keys.walk(extent, first, Direction::Ascending).take(NARROW_KEYS_MAX + 1).collect(),
        };
        (slots.len() <= NARROW_KEYS_MAX).then_some(slots)
    }

    fn changes_of(&self, slot: &Slot, mut next: Place) -> impl Iterator<Item = Changed<'_>> + use<'_> {
        let last = slot.place();
        std::iter::from_fn(move || {
            let (place, change) = (next <= last).then(|| self.ledger.history.first_since(last, next))?;
            next = place + 1;
            Some(Changed { partition: self, place, change })
        })
    }
}

/// One change in a partition's history.
#[derive(Clone, Copy)]
pub struct Changed<'a> {
    partition: &'a Partition,
    place: Place,
    change: &'a Change,
}

impl<'a> Changed<'a> {
    pub fn kv(&self) -> &'a KeyValue {
        &self.change.kv
    }

    pub(super) fn replaced(&self) -> Option<&'a KeyValue> {
        self.change.replaced.as_ref()
    }

    pub fn order(&self) -> Order<'a> {
        Order::of(self.kv())
    }

    /// The change as a watcher sees it: `prev_kv` is the key at the revision before, unless that is compacted.
    pub fn to_event(&self, compacted: Revision) -> Event {
        let revision = self.kv().mod_revision();
        let prev_kv = match &self.change.replaced {
            _ if revision <= compacted.max(self.partition.discarded) => None,
            Some(replaced) if replaced.mod_revision() == revision => {
                let history = &self.partition.ledger.history;
                history.first_since(self.place, history.first_above(revision.previous())).1.replaced.clone()
            }
            replaced => replaced.clone(),
        };
        Event { kv: self.kv().clone(), prev_kv }
    }
}
