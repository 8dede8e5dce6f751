//! A shard's state as a series of chunks: the content of a checkpoint, and of a snapshot.
//!
//! A chunk is one tag byte and an rkyv archive. The head comes first, then receipts, the meta shard's changes, and
//! keys with their history.

use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{Member, Term};
use crate::engine::meta::{Meta, MetaChange};
use crate::engine::mvcc::{Dump, Loader, Partition};
use crate::engine::order::{Receipts, SavedOvertaken, SavedReceipts};
use crate::engine::storage::{Files, ShardStorage, StorageError};
use crate::engine::types::{
    Configuration, Encode, EntryId, LogIndex, Position, ShardId, Undecodable, decode, take_about,
};

const HEAD: u8 = 0;
const RECEIPTS: u8 = 1;
const META: u8 = 2;
const KEYS: u8 = 3;
/// Follows the receipts, and only in format 2.
const OVERTAKEN: u8 = 4;

const FOUNDING_CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default, Archive, Serialize, Deserialize)]
pub(super) struct Head {
    pub shard: ShardId,
    /// A published frontier. The image holds the shard's records up to it, and no others.
    pub position: Position,
    /// Every record up to this entry is voided or at or below `position`. Later entries may hold some too.
    pub base: EntryId,
    pub configuration: Configuration,
}

pub(super) struct ImageWriter {
    /// The first chunks, last first.
    ready: Vec<Vec<u8>>,
    meta: Box<dyn Iterator<Item = MetaChange> + Send>,
    keys: Dump,
}

impl ImageWriter {
    /// `meta` is as of the head's position, and only the meta shard's image holds it. No history of the partition
    /// may be discarded while the writer lives.
    pub fn new(head: &Head, meta: Meta, partition: &Partition, receipts: &Receipts) -> Self {
        let mut ready = Vec::from_iter(receipts.overtaken.save().map(|saved| saved.encode_onto(vec![OVERTAKEN])));
        ready.extend([receipts.save(head.position).encode_onto(vec![RECEIPTS]), head.encode_onto(vec![HEAD])]);
        Self {
            ready,
            meta: Box::new((head.shard == ShardId::META).then(|| meta.into_changes()).into_iter().flatten()),
            keys: Dump::new(partition, head.position.revision),
        }
    }

    pub fn percent_written(&self) -> u8 {
        self.keys.percent_written()
    }

    pub fn next_chunk(&mut self, partition: &Partition, chunk_bytes: usize) -> Option<Vec<u8>> {
        if let Some(chunk) = self.ready.pop() {
            return Some(chunk);
        }
        let changes: Vec<_> = take_about(&mut self.meta, chunk_bytes, MetaChange::size_bytes);
        if !changes.is_empty() {
            return Some(changes.encode_onto(vec![META]));
        }
        self.keys.next_chunk(partition, chunk_bytes, vec![KEYS])
    }
}

/// Reads an image's first chunk.
pub(super) fn read_head(shard: ShardId, chunk: &[u8]) -> Result<Head, Undecodable> {
    let head: Head = decode(chunk.strip_prefix(&[HEAD]).ok_or(Undecodable)?)?;
    if head.shard == shard { Ok(head) } else { Err(Undecodable) }
}

/// With no chunk loaded it yields an empty shard, which is what a joining member starts from.
#[derive(Default)]
pub(super) struct ImageReader {
    head: Option<Head>,
    receipts: Receipts,
    meta: Meta,
    keys: Loader,
}

pub(super) struct ShardImage {
    pub head: Head,
    pub receipts: Receipts,
    pub meta: Meta,
    pub partition: Partition,
}

impl ImageReader {
    pub fn head(&self) -> Option<&Head> {
        self.head.as_ref()
    }

    pub fn load(&mut self, shard: ShardId, chunk: &[u8]) -> Result<(), Undecodable> {
        match (chunk.split_first(), &self.head) {
            (_, None) => self.head = Some(read_head(shard, chunk)?),
            (Some((&RECEIPTS, body)), Some(_)) => self.receipts = decode::<SavedReceipts>(body)?.into(),
            (Some((&OVERTAKEN, body)), Some(_)) => self.receipts.overtaken = decode::<SavedOvertaken>(body)?.into(),
            (Some((&META, body)), Some(_)) => {
                decode::<Vec<MetaChange>>(body)?.iter().for_each(|change| self.meta.apply(change));
            }
            (Some((&KEYS, body)), Some(_)) => self.keys.load(body)?,
            _ => return Err(Undecodable),
        }
        let is_within_position = self.head().is_some_and(|head| self.keys.revision_reached() <= head.position.revision);
        if is_within_position { Ok(()) } else { Err(Undecodable) }
    }

    pub fn finish(self) -> ShardImage {
        let head = self.head.unwrap_or_default();
        ShardImage { head, receipts: self.receipts, meta: self.meta, partition: self.keys.finish() }
    }
}

/// A whole store, outside any running node.
pub struct Image {
    pub position: Position,
    pub meta: Meta,
    pub partitions: Vec<Partition>,
}

impl Image {
    pub fn empty(shard_count: usize, members: Vec<Member>) -> Self {
        let mut meta = Meta::default();
        members.into_iter().for_each(|member| meta.apply(&MetaChange::PutMember(member)));
        Self { position: Position::ORIGIN, meta, partitions: (0..shard_count).map(|_| Partition::default()).collect() }
    }
}

/// Writes the shards of a founding member. Their checkpoints are at index 1, so a later member, whose log is empty,
/// always starts from a snapshot.
pub fn found(files: &mut dyn Files, image: &Image, term: Term) -> Result<(), StorageError> {
    let ids = |is_learner| {
        image.meta.members.iter().filter(|member| member.is_learner == is_learner).map(|member| member.id).collect()
    };
    let configuration = Configuration { voters: ids(false), learners: ids(true) };
    let base = EntryId { term, index: LogIndex(1) };
    // A change to keys that the image holds was first tried when the store was at an earlier revision.
    let receipts = Receipts::forgotten_through(image.position.revision.previous());
    for (shard, partition) in (0..).map(ShardId).zip(&image.partitions) {
        let head = Head { shard, position: image.position, base, configuration: configuration.clone() };
        let mut writer = ImageWriter::new(&head, image.meta.clone(), partition, &receipts);
        let mut chunks = std::iter::from_fn(|| writer.next_chunk(partition, FOUNDING_CHUNK_BYTES));
        ShardStorage::create(files, shard, Some((base, &mut chunks)))?;
    }
    Ok(())
}
