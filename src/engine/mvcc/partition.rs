//! One shard's keys: applying, undoing and discarding changes, and reading any state that is still held.

use std::ops::Bound;

use bytes::Bytes;

use super::NEWEST;
use super::changes::Order;
use super::history::{FORGOTTEN, History, Place};
use super::key_index::{Builder, Direction, Edit, Extent, KeyIndex, Slot, Tally};
use super::lease_index::LeaseIndex;
use super::sorted::{WARMED_KEYS, warm, warm_values};
use crate::api::{KeyValue, LeaseId, Revision, Span, Stamp};
use crate::engine::types::owned;

/// What a request did to one shard. Followers repeat it without evaluating the request.
#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Effect {
    Put {
        sub_revision: u32,
        key: Bytes,
        value: Bytes,
        lease: LeaseId,
    },
    Delete {
        sub_revision: u32,
        span: Span,
    },
    DeleteLeased {
        lease: LeaseId,
    },
    /// A put of the value that the key has. Only in format 2.
    KeepValue {
        sub_revision: u32,
        key: Bytes,
        lease: LeaseId,
    },
}

impl ArchivedEffect {
    pub fn put_key(&self) -> Option<&[u8]> {
        if let Self::Put { key, .. } = self { Some(key) } else { None }
    }
}

/// Which operation of which revision is writing.
#[derive(Clone, Copy)]
pub(super) struct Writer {
    pub revision: Revision,
    pub sub_revision: u32,
}

/// All that a change touches besides the key index, so that it can be borrowed during a descent of that.
#[derive(Default)]
pub(super) struct Ledger {
    pub history: History,
    pub leases: LeaseIndex,
    /// A version counts from its creation until it is undone or discarded: a put along with the change that
    /// replaced it, a deletion along with its own.
    pub version_bytes: u64,
}

impl Ledger {
    fn record(&mut self, kv: &KeyValue, replaced: Option<KeyValue>, earlier: Place) -> Place {
        debug_assert!(self.history.last().is_none_or(|last| Order::of(&last.kv) < Order::of(kv)));
        self.version_bytes += kv.size_bytes();
        self.leases.replace(replaced.as_ref(), Some(kv));
        self.history.push(kv.clone(), replaced, earlier)
    }

    fn overwrite(&mut self, slot: &mut Slot, kv: KeyValue) {
        let old = std::mem::replace(slot, Slot::new(kv, self.history.end()));
        let (earlier, was_live) = (old.place(), old.is_live());
        self.record(&slot.kv, was_live.then_some(old.kv), earlier);
    }

    fn delete(&mut self, slot: &mut Slot, writer: Writer) {
        let stamp = Stamp { mod_revision: writer.revision, ..Stamp::default() };
        self.overwrite(slot, KeyValue::with_sub_revision(slot.kv.key(), &[], stamp, writer.sub_revision));
    }
}

#[derive(Default)]
pub struct Partition {
    pub(super) keys: KeyIndex,
    pub(super) ledger: Ledger,
    pub(super) discarded: Revision,
    /// The changes before this place have let go of the versions they replaced.
    stripped: Place,
}

/// The span as the key index takes it, or `None` for a single key.
pub(super) fn extent_of(span: &Span) -> Option<Extent<'_>> {
    match span.end_bound() {
        Bound::Included(_) => None,
        Bound::Excluded(end) => Some(Extent { start: Some(&span.key), end: Some(end) }),
        Bound::Unbounded => Some(Extent { start: Some(&span.key), end: None }),
    }
}

impl Partition {
    pub(super) fn assemble(keys: Builder, ledger: Ledger, discarded: Revision) -> Self {
        Self { keys: keys.finish(), ledger, discarded, stripped: FORGOTTEN }
    }

    /// Revisions never fall from one call to the next, except after [`Partition::undo_above`].
    pub fn apply(&mut self, revision: Revision, effect: &ArchivedEffect) {
        match effect {
            ArchivedEffect::Put { sub_revision, key, value, lease } => {
                self.put(Writer { revision, sub_revision: sub_revision.to_native() }, key, value, owned(lease));
            }
            ArchivedEffect::Delete { sub_revision, span } => {
                self.delete(Writer { revision, sub_revision: sub_revision.to_native() }, &owned(span));
            }
            ArchivedEffect::DeleteLeased { lease } => self.delete_leased(revision, owned(lease)),
            ArchivedEffect::KeepValue { sub_revision, key, lease } => {
                let kept = self.get(key, NEWEST).cloned();
                let value = kept.as_ref().map_or(&[][..], KeyValue::value);
                self.put(Writer { revision, sub_revision: sub_revision.to_native() }, key, value, owned(lease));
            }
        }
    }

    /// Starts loading what reading a few keys will touch, or what writing them will.
    pub fn warm<'k>(&self, keys: impl Iterator<Item = &'k [u8]>, for_writing: bool) {
        let slots = self.keys.guess(keys);
        if for_writing {
            warm(slots.iter().copied());
            self.ledger.history.warm(slots.iter().map(|slot| slot.place()));
        } else {
            warm_values(slots.iter().map(|slot| &slot.kv));
        }
    }

    fn assert_in_order(&self, revision: Revision) {
        assert!(self.last_revision() <= revision, "a partition's revisions never fall");
    }

    /// Returns the version replaced.
    pub(super) fn put(&mut self, writer: Writer, key: &[u8], value: &[u8], lease: LeaseId) -> Option<&KeyValue> {
        self.assert_in_order(writer.revision);
        self.store(key, |old| {
            let (create_revision, version) =
                old.map_or((writer.revision, 1), |old| (old.create_revision(), old.version() + 1));
            let stamp = Stamp { create_revision, mod_revision: writer.revision, version, lease };
            KeyValue::with_sub_revision(key, value, stamp, writer.sub_revision)
        });
        self.ledger.history.last()?.replaced.as_ref()
    }

    /// Gives `key` the version that `make` derives from its live one.
    pub(super) fn store(&mut self, key: &[u8], make: impl FnOnce(Option<&KeyValue>) -> KeyValue) {
        self.keys.edit(key, |slot| {
            let kv = make(slot.as_ref().and_then(|slot| slot.live()));
            let Some(slot) = slot else {
                let place = self.ledger.record(&kv, None, FORGOTTEN);
                return Edit::Insert(Slot::new(kv, place));
            };
            self.ledger.overwrite(slot, kv);
            Edit::Done
        });
    }

    /// Returns how many keys it deleted.
    pub(super) fn delete(&mut self, writer: Writer, span: &Span) -> u64 {
        self.assert_in_order(writer.revision);
        match extent_of(span) {
            Some(extent) => self.keys.delete_live(extent, |slot| self.ledger.delete(slot, writer)),
            None => u64::from(self.delete_key(writer, &span.key)),
        }
    }

    fn delete_key(&mut self, writer: Writer, key: &[u8]) -> bool {
        let end = self.ledger.history.end();
        self.keys.edit(key, |slot| {
            if let Some(slot) = slot.filter(|slot| slot.is_live()) {
                self.ledger.delete(slot, writer);
            }
            Edit::Done
        });
        self.ledger.history.end() > end
    }

    /// Deletes the lease's keys. Nothing else may change in the same revision.
    pub fn delete_leased(&mut self, revision: Revision, lease: LeaseId) {
        self.assert_in_order(revision);
        for leased in self.ledger.leases.take(lease).chunks(WARMED_KEYS) {
            warm(leased);
            for kv in leased {
                self.delete_key(Writer { revision, sub_revision: 0 }, kv.key());
            }
        }
    }

    pub fn has_leased(&self, lease: LeaseId) -> bool {
        self.leased_keys(lease).next().is_some()
    }

    /// The lease's keys in the newest state, in order.
    pub fn leased_keys(&self, lease: LeaseId) -> impl Iterator<Item = &[u8]> {
        self.ledger.leases.of(lease).map(KeyValue::key)
    }

    pub fn undo_above(&mut self, revision: Revision) {
        let Ledger { history, leases, version_bytes } = &mut self.ledger;
        while let Some((place, change)) = history.pop_newest_if(|change| change.kv.mod_revision() > revision) {
            assert!(change.kv.mod_revision() > self.discarded, "only final changes are discarded");
            *version_bytes -= change.kv.size_bytes();
            leases.replace(Some(&change.kv), change.replaced.as_ref());
            let earlier = change.earlier(place);
            let restored = change.replaced.or_else(|| history.get(earlier).map(|deletion| deletion.kv.clone()));
            self.keys.edit(change.kv.key(), |slot| match slot.zip(restored) {
                Some((slot, kv)) => {
                    *slot = Slot::new(kv, earlier);
                    Edit::Done
                }
                None => Edit::Remove,
            });
        }
    }

    /// Frees up to `budget` changes of the history below `mark`, and returns true once none is left. The mark itself
    /// stays readable and watchable, with its deletions.
    pub fn discard_step(&mut self, mark: Revision, budget: usize) -> bool {
        self.discarded = self.discarded.max(mark);
        let mark = self.discarded;
        let Ledger { history, version_bytes, .. } = &mut self.ledger;
        for _ in 0..budget {
            let replaced = if let Some((place, change)) = history.pop_oldest_if(|old| old.kv.mod_revision() < mark) {
                if change.kv.is_deletion() {
                    *version_bytes -= change.kv.size_bytes();
                    self.keys.edit(change.kv.key(), |slot| match slot {
                        Some(slot) if slot.place() == place => Edit::Remove,
                        _ => Edit::Done,
                    });
                }
                change.replaced
            } else {
                self.stripped = self.stripped.max(history.start());
                let Some(change) = history.get_mut(self.stripped).filter(|next| next.kv.mod_revision() == mark) else {
                    return true;
                };
                self.stripped += 1;
                change.replaced.take()
            };
            *version_bytes -= replaced.map_or(0, |kv| kv.size_bytes());
        }
        false
    }

    /// The highest mark that discarding has begun for. Reads below it are wrong.
    pub fn discarded(&self) -> Revision {
        self.discarded
    }

    /// The memory that the partition holds, with the allocator's rounding.
    pub fn size_bytes(&self) -> u64 {
        let Ledger { history, leases, version_bytes } = &self.ledger;
        version_bytes + history.size_bytes() + leases.size_bytes() + self.keys.size_bytes()
    }

    /// How many keys exist in the newest state.
    pub fn key_count(&self) -> u64 {
        self.keys.live_count()
    }

    /// The revision of the last change that is held, or 0.
    pub fn last_revision(&self) -> Revision {
        self.ledger.history.last().map_or_else(Revision::default, |change| change.kv.mod_revision())
    }

    /// The key as it was at `revision`, which is at least [`Partition::discarded`].
    pub fn get(&self, key: &[u8], revision: Revision) -> Option<&KeyValue> {
        let slot = self.keys.get(key)?;
        if slot.kv.mod_revision() <= revision { slot.live() } else { self.view(revision).version(slot) }
    }

    pub(super) fn view(&self, revision: Revision) -> View<'_> {
        View { partition: self, cutoff: self.ledger.history.first_above(revision) }
    }
}

/// A partition as it was at one revision.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    partition: &'a Partition,
    /// The first change that the view does not see.
    cutoff: Place,
}

impl<'a> View<'a> {
    /// The place of the key's last change that the view sees, and the key if that left it live.
    pub fn resolve(self, slot: &'a Slot) -> (Place, Option<&'a KeyValue>) {
        if slot.place() < self.cutoff {
            return (slot.place(), slot.live());
        }
        let (place, change) = self.partition.ledger.history.first_since(slot.place(), self.cutoff);
        (change.earlier(place), change.replaced.as_ref())
    }

    pub fn version(self, slot: &'a Slot) -> Option<&'a KeyValue> {
        self.resolve(slot).1
    }

    /// Keys of the extent, each with its version if it is live. Every live one is among them; the others let a
    /// caller bound its work. The caller expects to read `expected` of them or more.
    pub fn entries(
        self,
        extent: Extent<'_>,
        direction: Direction,
        expected: usize,
    ) -> impl Iterator<Item = (&'a [u8], Option<&'a KeyValue>)> {
        let slots = self.partition.keys.walk(extent, self.cutoff, direction).reading(expected);
        slots.map(move |slot| (slot.kv.key(), self.version(slot)))
    }

    /// The live keys of the extent, in order.
    pub fn live(self, extent: Extent<'_>, expected: usize) -> impl Iterator<Item = &'a KeyValue> {
        self.entries(extent, Direction::Ascending, expected).filter_map(|(_, kv)| kv)
    }

    /// Counts the live keys of the extent. Only keys that changed after the view cost anything, one unit of `budget`
    /// each; if that runs out, the first key not counted is returned too.
    pub fn count(self, extent: Extent, budget: &mut usize) -> (u64, Option<&'a [u8]>) {
        let history = &self.partition.ledger.history;
        let was_live = |slot: &Slot| history.first_since(slot.place(), self.cutoff).1.replaced.is_some();
        let mut tally = Tally { cutoff: self.cutoff, was_live, budget: *budget, count: 0 };
        let rest = self.partition.keys.count(extent, &mut tally);
        *budget = tally.budget;
        (tally.count, rest)
    }
}
