//! A partition as chunks of bytes, for checkpoints, snapshots and backups.
//!
//! The history comes first, in order, and then the keys, in order. A key whose last change is in that history only
//! refers to it, so each version is written once, and loading neither sorts nor searches.

use rkyv::with::{Inline, Map};
use rkyv::{Archive, Serialize};

use super::history::{FORGOTTEN, Place};
use super::key_index::{Builder, Direction, Extent, Slot};
use super::partition::{Ledger, Partition};
use super::sorted::{WARMED_KEYS, warm};
use crate::api::{ArchivedKeyValue, KeyValue, Revision};
use crate::engine::types::{Encode, Undecodable, access, owned};

/// What an item adds to a chunk besides keys and values, at most.
const ITEM_BYTES: usize = 128;

#[derive(Archive, Serialize)]
struct Chunk<'a> {
    discarded: Revision,
    changes: Vec<DumpedChange<'a>>,
    /// In key order: the number of the key's last change, counted from 1, or 0 for the next of `unchanged`.
    keys: Vec<u32>,
    #[rkyv(with = Map<Inline>)]
    unchanged: Vec<&'a KeyValue>,
}

#[derive(Archive, Serialize)]
struct DumpedChange<'a> {
    #[rkyv(with = Inline)]
    kv: &'a KeyValue,
    /// The number of the key's previous change, or 0.
    earlier: u32,
    /// Empty, or the version replaced if no change in the dump holds it.
    #[rkyv(with = Map<Inline>)]
    replaced: Vec<&'a KeyValue>,
}

fn content_bytes(kv: &KeyValue) -> usize {
    kv.key().len() + kv.value().len()
}

/// Writes out a partition as of one revision. Between chunks, changes above that revision may be applied and undone,
/// but nothing may be discarded.
pub struct Dump {
    revision: Revision,
    discarded: Revision,
    /// The places of the changes to write.
    changes: std::ops::Range<Place>,
    next_change: Place,
    /// The first key not written, until all are.
    next_key: Option<Vec<u8>>,
    /// The memory of the versions written so far, and of all that the partition had at the start.
    written_bytes: u64,
    version_bytes: u64,
}

impl Dump {
    pub fn new(partition: &Partition, revision: Revision) -> Self {
        let (history, discarded) = (&partition.ledger.history, partition.discarded);
        assert!(discarded <= revision, "a dump's revision is still held");
        let changes = history.first_above(discarded.previous())..history.first_above(revision);
        let (next_change, next_key, version_bytes) = (changes.start, Some(Vec::new()), partition.ledger.version_bytes);
        Self { revision, discarded, next_change, changes, next_key, written_bytes: 0, version_bytes }
    }

    pub fn percent_written(&self) -> u8 {
        (100 * self.written_bytes / self.version_bytes.max(1)).min(100) as u8
    }

    /// Appends a chunk to `onto`: of about `bytes_max`, or one version larger. There is always a first chunk.
    pub fn next_chunk(&mut self, partition: &Partition, bytes_max: usize, mut onto: Vec<u8>) -> Option<Vec<u8>> {
        assert_eq!(partition.discarded, self.discarded, "discarding pauses during a dump");
        let start = self.next_key.take()?;
        let mut chunk = Chunk { discarded: self.discarded, changes: vec![], keys: vec![], unchanged: vec![] };
        let bytes_max = bytes_max.max(1);
        let mut bytes = 0;
        self.fill_changes(partition, &mut chunk, &mut bytes, bytes_max);
        self.next_key = if self.next_change < self.changes.end {
            Some(start)
        } else {
            self.fill_keys(partition, &start, &mut chunk, &mut bytes, bytes_max)
        };
        let changed = chunk.changes.iter().flat_map(|change| change.replaced.iter().chain([&change.kv]));
        self.written_bytes += changed.chain(&chunk.unchanged).map(|kv| kv.size_bytes()).sum::<u64>();
        onto.reserve(bytes);
        Some(chunk.encode_onto(onto))
    }

    fn number(&self, place: Place) -> u32 {
        u32::try_from((place + 1).saturating_sub(self.changes.start)).expect("a shard holds under 2^32 changes")
    }

    fn fill_changes<'a>(&mut self, from: &'a Partition, chunk: &mut Chunk<'a>, bytes: &mut usize, bytes_max: usize) {
        for (place, change) in from.ledger.history.iter_from(self.next_change) {
            if place >= self.changes.end || *bytes >= bytes_max {
                break;
            }
            let earlier = self.number(change.earlier(place));
            let replaced = change.replaced.as_ref();
            let replaced = replaced.filter(|_| earlier == 0 && change.kv.mod_revision() > self.discarded);
            *bytes += ITEM_BYTES + content_bytes(&change.kv) + replaced.map_or(0, content_bytes);
            chunk.changes.push(DumpedChange { kv: &change.kv, earlier, replaced: Vec::from_iter(replaced) });
            self.next_change = place + 1;
        }
    }

    /// Returns the first key that did not fit.
    fn fill_keys<'a>(
        &self,
        from: &'a Partition,
        start: &[u8],
        chunk: &mut Chunk<'a>,
        bytes: &mut usize,
        bytes_max: usize,
    ) -> Option<Vec<u8>> {
        let view = from.view(self.revision);
        let slots = from.keys.walk(Extent { start: Some(start), end: None }, self.changes.start, Direction::Ascending);
        // With fewer changes than keys, most keys are written in full and so have to be read.
        let mostly_unchanged = self.changes.end - self.changes.start < from.key_count();
        for slot in slots.reading(if mostly_unchanged { WARMED_KEYS } else { 0 }) {
            if *bytes >= bytes_max {
                return Some(slot.kv.key().to_vec());
            }
            // A key that adds little or nothing is charged all the same, which bounds the work of one chunk.
            *bytes += ITEM_BYTES;
            let (place, kv) = view.resolve(slot);
            match (self.number(place), kv) {
                (0, None) => {}
                (0, Some(kv)) => {
                    *bytes += content_bytes(kv);
                    chunk.keys.push(0);
                    chunk.unchanged.push(kv);
                }
                (number, _) => chunk.keys.push(number),
            }
        }
        None
    }
}

/// Rebuilds a partition from the chunks of one [`Dump`], in order.
#[derive(Default)]
pub struct Loader {
    keys: Builder,
    /// Its places are the dump's numbers.
    ledger: Ledger,
    discarded: Option<Revision>,
}

fn ensure(sound: bool) -> Result<(), Undecodable> {
    if sound { Ok(()) } else { Err(Undecodable) }
}

impl Loader {
    pub fn load(&mut self, chunk: &[u8]) -> Result<(), Undecodable> {
        let chunk = access::<Chunk>(chunk)?;
        let discarded = owned(&chunk.discarded);
        ensure(discarded >= Revision(0) && *self.discarded.get_or_insert(discarded) == discarded)?;
        ensure(chunk.changes.is_empty() || self.keys.last_key().is_none())?;
        chunk.changes.iter().try_for_each(|change| self.load_change(change))?;
        let mut unchanged = chunk.unchanged.iter();
        for numbers in chunk.keys.chunks(WARMED_KEYS) {
            let places = numbers.iter().map(|number| Place::from(number.to_native()));
            warm(places.clone().filter_map(|place| self.ledger.history.get(place)).map(|change| &change.kv));
            for place in places {
                let kv = match place {
                    FORGOTTEN => self.load_live(unchanged.next().ok_or(Undecodable)?)?,
                    _ => self.ledger.history.get(place).ok_or(Undecodable)?.kv.clone(),
                };
                ensure(self.keys.last_key().is_none_or(|last| last < kv.key()))?;
                self.ledger.leases.replace(None, Some(&kv));
                self.keys.push(Slot::new(kv, place));
            }
        }
        Ok(())
    }

    fn load_version(&mut self, archived: &ArchivedKeyValue) -> KeyValue {
        let kv: KeyValue = owned(archived);
        self.ledger.version_bytes += kv.size_bytes();
        kv
    }

    fn load_live(&mut self, archived: &ArchivedKeyValue) -> Result<KeyValue, Undecodable> {
        Some(self.load_version(archived)).filter(|kv| !kv.is_deletion()).ok_or(Undecodable)
    }

    fn load_change(&mut self, change: &ArchivedDumpedChange) -> Result<(), Undecodable> {
        let kv = self.load_version(&change.kv);
        ensure(self.ledger.history.last().is_none_or(|last| last.kv.mod_revision() <= kv.mod_revision()))?;
        let earlier = Place::from(change.earlier.to_native());
        let replaced = match earlier {
            FORGOTTEN => change.replaced.first().map(|replaced| self.load_live(replaced)).transpose()?,
            _ => Some(self.ledger.history.get(earlier).ok_or(Undecodable)?.kv.clone()),
        };
        ensure(replaced.as_ref().is_none_or(|replaced| replaced.key() == kv.key()))?;
        self.ledger.history.push(kv, replaced.filter(|replaced| !replaced.is_deletion()), earlier);
        Ok(())
    }

    /// The highest revision that the chunks so far have changed or discarded.
    pub fn revision_reached(&self) -> Revision {
        let changed = self.ledger.history.last().map(|change| change.kv.mod_revision());
        changed.max(self.discarded).unwrap_or_default()
    }

    pub fn finish(self) -> Partition {
        Partition::assemble(self.keys, self.ledger, self.discarded.unwrap_or_default())
    }
}
