//! One shard's keys: applying, undoing and discarding changes, and reading any state that is still held.

use std::ops::Bound;

use bytes::Bytes;
use smallvec::SmallVec;

use super::budget::meter;
use super::changes::Order;
use super::history::{FORGOTTEN, History, Place};
use super::key_index::{Builder, Direction, Edit, Extent, KeyIndex, Slot, Tally};
use super::lease_index::LeaseIndex;
use super::sorted::WARMED_KEYS;
use super::{Budget, Garbage, NEWEST};
use crate::api::{KeyValue, LeaseId, Put, Puts, Revision, Span, Stamp, split_puts};
use crate::engine::types::owned;

/// The processor fetches the rest of a longer value as it is copied.
const WARMED_VALUE_BYTES: usize = 256;

/// The versions of the change this far ahead are loaded while one is discarded.
const DISCARD_LOOKAHEAD: Place = 16;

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
    /// Each put has a revision to itself, and the last has the record's. Only in format 2.
    Puts(Puts),
}

impl Effect {
    /// `kept` is the version whose value the put keeps, if it does. Unless the log `keeps_values`, it takes a copy.
    #[inline]
    pub(super) fn of_put(
        writer: Writer,
        put: &Put,
        lease: LeaseId,
        kept: Option<&KeyValue>,
        keeps_values: bool,
    ) -> Self {
        let (sub_revision, key) = (writer.sub_revision, put.key.clone());
        match kept {
            None => Self::Put { sub_revision, key, value: put.value.clone(), lease },
            Some(_) if keeps_values => Self::KeepValue { sub_revision, key, lease },
            Some(kept) => Self::Put { sub_revision, key, value: Bytes::copy_from_slice(kept.value()), lease },
        }
    }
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

/// The version that a put makes of `old`, which is the key if it is live.
#[inline]
pub(super) fn next_version(
    writer: Writer,
    key: &[u8],
    value: &[u8],
    lease: LeaseId,
    old: Option<&KeyValue>,
) -> KeyValue {
    let (create_revision, version) = old.map_or((writer.revision, 1), |old| (old.create_revision(), old.version() + 1));
    let stamp = Stamp { create_revision, mod_revision: writer.revision, version, lease };
    KeyValue::with_sub_revision(key, value, stamp, writer.sub_revision)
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
        kv.prefetch_successor();
        self.version_bytes += kv.size_bytes();
        self.leases.replace(replaced.as_ref(), Some(kv));
        self.history.push(kv.clone(), replaced, earlier)
    }

    fn overwrite(&mut self, slot: &mut Slot, kv: KeyValue) {
        let old = slot.replace(kv, self.history.end());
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
    /// The deletions among those, which are all at the mark.
    marked_deletion_bytes: u64,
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
        Self { keys: keys.finish(), ledger, discarded, stripped: FORGOTTEN, marked_deletion_bytes: 0 }
    }

    /// Applies the whole effect, however long that takes.
    pub fn apply(&mut self, revision: Revision, effect: &ArchivedEffect) {
        self.apply_archived_step(revision, effect, &mut Budget::endless());
    }

    /// As [`Partition::apply_step`], with no copy of a put.
    #[inline]
    pub fn apply_archived_step(&mut self, revision: Revision, effect: &ArchivedEffect, budget: &mut Budget) -> bool {
        match effect {
            ArchivedEffect::Put { sub_revision, key, value, lease } => self.put_step(
                Writer { revision, sub_revision: sub_revision.to_native() },
                key,
                value,
                owned(lease),
                budget,
            ),
            ArchivedEffect::Puts(puts) => {
                let lengths = puts.lengths.iter().map(|lengths| lengths.map(u32::from));
                self.puts_step(revision, puts.lengths.len(), split_puts(lengths, &puts.data), budget)
            }
            _ => self.apply_step(revision, &owned(effect), budget),
        }
    }

    /// True once the effect is complete. Until then it must be given again, before any other. Revisions never fall from
    /// one call to the next, except after [`Partition::undo_step`].
    pub fn apply_step(&mut self, revision: Revision, effect: &Effect, budget: &mut Budget) -> bool {
        self.assert_in_order(revision);
        let writer = |sub_revision: &u32| Writer { revision, sub_revision: *sub_revision };
        match effect {
            _ if budget.is_spent() => false,
            Effect::Put { sub_revision, key, value, lease } => {
                self.put_step(writer(sub_revision), key, value, *lease, budget)
            }
            Effect::KeepValue { sub_revision, key, lease } => {
                let kept = self.get(key, NEWEST).cloned();
                self.put_step(writer(sub_revision), key, kept.as_ref().map_or(&[], KeyValue::value), *lease, budget)
            }
            Effect::Delete { sub_revision, span } => self.delete_step(writer(sub_revision), span, budget),
            Effect::DeleteLeased { lease } => self.delete_leased_step(writer(&0), *lease, budget),
            Effect::Puts(puts) => self.puts_step(revision, puts.lengths.len(), puts.iter(), budget),
        }
    }

    /// Goes on with `count` puts, which have the revisions up to `last`.
    fn puts_step<'a>(
        &mut self,
        last: Revision,
        count: usize,
        puts: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        budget: &mut Budget,
    ) -> bool {
        // Nothing else changes the partition in those revisions, so its last one tells how many are done.
        self.assert_in_order(last);
        let left = (last.0 - self.last_revision().max(Revision::FIRST).0).clamp(0, count as i64);
        let (mut puts, mut revision) = (puts.skip(count - left as usize), Revision(last.0 - left));
        while revision < last && !budget.is_spent() {
            let (mut keys, mut values) = ([&[][..]; WARMED_KEYS], [&[][..]; WARMED_KEYS]);
            let group = keys.iter_mut().zip(&mut values).take(budget.keys_left()).zip(&mut puts);
            let taken = group.map(|((key, value), put)| (*key, *value) = put).count();
            if taken == 0 {
                return true;
            }
            self.keys.locate(&keys[..taken], 0);
            for (key, value) in keys.into_iter().zip(values).take(taken) {
                budget.spend(1, key.len() + value.len());
                revision = revision.next();
                self.write(Writer { revision, sub_revision: 0 }, key, value, LeaseId::NONE);
            }
        }
        revision >= last
    }

    #[inline]
    fn put_step(&mut self, writer: Writer, key: &[u8], value: &[u8], lease: LeaseId, budget: &mut Budget) -> bool {
        if budget.is_spent() {
            return false;
        }
        budget.spend(1, key.len() + value.len());
        self.put(writer, key, value, lease);
        true
    }

    /// Starts loading what reading a few keys will touch, or what writing them will.
    pub fn warm(&self, keys: &[&[u8]], for_writing: bool) {
        self.keys.locate(keys, if for_writing { 0 } else { WARMED_VALUE_BYTES });
    }

    fn assert_in_order(&self, revision: Revision) {
        assert!(self.last_revision() <= revision, "a partition's revisions never fall");
    }

    /// Returns the version replaced.
    pub(super) fn put(&mut self, writer: Writer, key: &[u8], value: &[u8], lease: LeaseId) -> Option<&KeyValue> {
        self.assert_in_order(writer.revision);
        self.write(writer, key, value, lease);
        self.ledger.history.last()?.replaced.as_ref()
    }

    #[inline]
    fn write(&mut self, writer: Writer, key: &[u8], value: &[u8], lease: LeaseId) {
        match self.keys.located_live(key) {
            Some(slot) => self.ledger.overwrite(slot, next_version(writer, key, value, lease, Some(&slot.kv))),
            None => self.store(key, |old| next_version(writer, key, value, lease, old)),
        }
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

    fn delete_step(&mut self, writer: Writer, span: &Span, budget: &mut Budget) -> bool {
        let Some(extent) = extent_of(span) else {
            budget.spend(1, span.key.len());
            self.delete_key(writer, &span.key);
            return true;
        };
        self.keys.delete_live(extent, budget, |slot| self.ledger.delete(slot, writer));
        !budget.is_spent()
    }

    /// Returns the version deleted.
    pub(super) fn delete_key(&mut self, writer: Writer, key: &[u8]) -> Option<&KeyValue> {
        self.assert_in_order(writer.revision);
        let end = self.ledger.history.end();
        self.keys.edit(key, |slot| {
            if let Some(slot) = slot.filter(|slot| slot.is_live()) {
                self.ledger.delete(slot, writer);
            }
            Edit::Done
        });
        self.ledger.history.get(end)?.replaced.as_ref()
    }

    /// Nothing else may change in the same revision.
    fn delete_leased_step(&mut self, writer: Writer, lease: LeaseId, budget: &mut Budget) -> bool {
        while !budget.is_spent() && self.has_leased(lease) {
            let mut leased = SmallVec::<[_; WARMED_KEYS]>::new();
            for kv in self.ledger.leases.take(lease).take(WARMED_KEYS) {
                budget.spend(1, kv.key().len());
                leased.push(kv);
                if budget.is_spent() {
                    break;
                }
            }
            self.warm(&leased.iter().map(KeyValue::key).collect::<SmallVec<[_; WARMED_KEYS]>>(), true);
            leased.iter().for_each(|kv| _ = self.delete_key(writer, kv.key()));
        }
        !self.has_leased(lease)
    }

    pub fn has_leased(&self, lease: LeaseId) -> bool {
        self.leased_keys(lease, &[]).next().is_some()
    }

    /// The lease's keys in the newest state, from `from` on, in order.
    pub fn leased_keys(&self, lease: LeaseId, from: &[u8]) -> impl Iterator<Item = &[u8]> + use<'_> {
        self.ledger.leases.of(lease, from).map(KeyValue::key)
    }

    /// Undoes the newest changes. True once none above `revision` is left.
    pub fn undo_step(&mut self, revision: Revision, budget: &mut Budget) -> bool {
        let Ledger { history, leases, version_bytes } = &mut self.ledger;
        while !budget.is_spent()
            && let Some((place, change)) = history.pop_newest_if(|change| change.kv.mod_revision() > revision)
        {
            assert!(change.kv.mod_revision() > self.discarded, "only final changes are discarded");
            *version_bytes -= change.kv.size_bytes();
            leases.replace(Some(&change.kv), change.replaced.as_ref());
            budget.spend(1, change.kv.key().len());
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
        self.last_revision() <= revision
    }

    /// Has the partition freed in steps.
    pub fn discard(self, garbage: &mut Garbage) {
        self.keys.discard(garbage);
        self.ledger.leases.discard(garbage);
        self.ledger.history.discard(garbage);
    }

    /// Frees up to `budget` changes of the history below `mark`, and returns true once none is left. The mark itself
    /// stays readable and watchable, with its deletions.
    pub fn discard_step(&mut self, mark: Revision, budget: usize) -> bool {
        if mark > self.discarded {
            (self.discarded, self.marked_deletion_bytes) = (mark, 0);
        }
        let mark = self.discarded;
        let Ledger { history, version_bytes, .. } = &mut self.ledger;
        for _ in 0..budget {
            history.get(history.start() + DISCARD_LOOKAHEAD).inspect(|soon| soon.prefetch_stamps());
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
                self.marked_deletion_bytes += if change.kv.is_deletion() { change.kv.size_bytes() } else { 0 };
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

    /// What the quota counts. Deletions at the mark go only once a later revision is compacted, and may take as much
    /// as the keys did. They count half, or deleting everything could leave no room for that later write.
    #[inline]
    pub fn charged_bytes(&self) -> u64 {
        self.size_bytes() - self.marked_deletion_bytes / 2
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

    /// Counts the live keys of the extent. Only keys that changed after the view cost anything, one unit of `budget`
    /// each; if that runs out, the first key not counted is returned too.
    pub fn count(self, extent: Extent, budget: &mut usize) -> (u64, Option<&'a [u8]>) {
        let history = &self.partition.ledger.history;
        let was_live = |slot: &Slot| {
            meter::touch();
            history.first_since(slot.place(), self.cutoff).1.replaced.is_some()
        };
        let mut tally = Tally { cutoff: self.cutoff, was_live, budget: *budget, count: 0 };
        let rest = self.partition.keys.count(extent, &mut tally);
        *budget = tally.budget;
        (tally.count, rest)
    }
}
