//! Damaged files yield a prefix of what was written, or an error. Any bytes behind a valid checksum yield a log that
//! Raft can take, or an error.

use std::sync::LazyLock;

use bytes::Bytes;
use fastrand::Rng;

use super::frame::{Found, Kind, Part};
use super::manifest::Manifest;
use super::record::RecordQueue;
use super::*;
use crate::engine::types::{Encode, EntryId, RecoveredLog};
use crate::testing::fuzzing::Target;
use crate::testing::sim::disk::FakeDisk;
use crate::testing::storage_harness::{Harness, SHARD, entry, id};

/// Keeps the frames of one input within a new shard's segment.
const PAYLOADS_MAX: usize = 8;
const PAYLOAD_BYTES_MAX: usize = 16 << 10;
const EDIT_BYTES: usize = 6;

/// After an even byte come edits to a stopped shard's files. After an odd one come the payloads of log frames, each
/// behind a 16-bit length, which get valid checksums.
pub const WAL: Target = Target {
    example: |rng| {
        if rng.bool() {
            return example_payloads(rng);
        }
        // They flip no bit, until they are themselves changed.
        let edit = |_| [0, rng.u8(..), rng.u8(..), rng.u8(..), 0, 0];
        [0].into_iter().chain((0..2).flat_map(edit)).collect()
    },
    check: |input| match input.split_first() {
        Some((mode, edits)) if mode % 2 == 0 => check_edits(edits),
        Some((_, payloads)) => check_payloads(payloads),
        None => false,
    },
};

/// A shard with a checkpoint, several segments and split records, and what it recovers undamaged.
static WRITTEN: LazyLock<(FakeDisk, RecoveredLog, Vec<Vec<u8>>)> = LazyLock::new(|| {
    let (mut shard, chunks) = (Harness::new(1, StorageLimits::tiny()), vec![vec![1; 9000], vec![2; 300]]);
    shard.append(1..=3, 100);
    shard.checkpoint(id(1, 2), &chunks);
    shard.storage.release_replaced();
    shard.append(4..=13, 100);
    shard.append(14..=17, 9000);
    shard.stop();
    let recovered = shard.after_power_loss().unwrap().recovered;
    assert_eq!(recovered.entries.len(), 15);
    (shard.disk, recovered, chunks)
});

fn check_edits(edits: &[u8]) -> bool {
    let (disk, written, chunks) = &*WRITTEN;
    let mut disk = disk.clone();
    edits.as_chunks().0.iter().take(16).for_each(|edit| damage(&mut disk, *edit));
    let Ok(shard) = Harness::open(&mut disk, StorageLimits::tiny()) else { return false };
    assert!(shard.chunks == *chunks && shard.recovered.base == written.base, "another checkpoint");
    assert!(written.entries.starts_with(&shard.recovered.entries), "other entries");
    assert!(shard.recovered.commit <= written.commit);
    true
}

fn damage(disk: &mut FakeDisk, [action, file, block, low, high, operand]: [u8; EDIT_BYTES]) {
    let paths = disk.paths();
    let Some(file) = usize::from(file).checked_rem(paths.len()) else { return };
    let block_in = |contents: &[u8], block: u8| {
        let start = (usize::from(block) * BLOCK_BYTES).checked_rem(contents.len()).unwrap_or(0);
        start..contents.len().min(start + BLOCK_BYTES)
    };
    let source = disk.contents(&paths[usize::from(low) % paths.len()]);
    let source = source[block_in(source, operand)].to_vec();
    let contents = disk.contents(&paths[file]);
    let block = block_in(contents, block);
    let Some(within) = usize::from(u16::from_le_bytes([low, high])).checked_rem(block.len()) else { return };
    let at = block.start + within;
    match action % 8 {
        0..=2 => contents[at] ^= operand,
        3 => contents[at..block.end].fill(operand),
        4 => contents[at..].fill(0),
        5 => _ = contents.splice(block, source),
        6 => contents.truncate(at),
        _ => disk.remove(&paths[file]).unwrap(),
    }
}

fn example_payloads(rng: &mut Rng) -> Vec<u8> {
    let (mut shard, mut last) = (Harness::new(1, StorageLimits::tiny()), 0);
    for term in 1..rng.u64(2..6) {
        // Some writes replace entries.
        let first = rng.u64(last.max(1)..=last + 1);
        last = first + rng.u64(..3);
        let entries = (first..=last).map(|index| entry(id(term, index), rng.usize(..20))).collect();
        shard.write(term, None, entries, first - 1);
        shard.settle();
    }
    let (path, mut input) = (shard.paths_ending(".wal").remove(0), vec![1]);
    for found in shard.disk.contents(&path).chunks(BLOCK_BYTES).filter_map(|block| Found::parse(block, None)) {
        input.extend((found.payload.len() as u16).to_le_bytes().iter().chain(found.payload));
    }
    input
}

fn check_payloads(mut input: &[u8]) -> bool {
    let payloads = std::iter::from_fn(|| {
        let (length, rest) = input.split_first_chunk()?;
        let payload;
        (payload, input) = rest.split_at(rest.len().min(u16::from_le_bytes(*length).into()));
        Some(payload)
    });
    let mut disk = shard_with(".wal", Kind::Log, payloads.take(PAYLOADS_MAX));
    let Ok(shard) = Harness::open(&mut disk, StorageLimits::tiny()) else { return false };
    let RecoveredLog { hard_state, base, entries, commit } = &shard.recovered;
    let last = base.index.0 + entries.len() as u64;
    assert!(entries.iter().map(|entry| entry.id.index.0).eq(base.index.0 + 1..=last), "the log has a gap");
    assert!((base.index.0..=last).contains(&commit.0) && hard_state.term >= base.term);
    assert_eq!(shard.after_power_loss().expect("a shard that opened opens again").recovered, shard.recovered);
    true
}

/// A new shard in which the file with this suffix starts with these frames.
fn shard_with<'a>(suffix: &str, kind: Kind, payloads: impl IntoIterator<Item = &'a [u8]>) -> FakeDisk {
    let mut disk = FakeDisk::new(1);
    ShardStorage::create(&mut disk, SHARD, None).unwrap();
    let manifest = Manifest::read(&mut disk, SHARD).unwrap();
    let path = disk.paths().into_iter().find(|path| path.ends_with(suffix)).unwrap();
    let (contents, mut offset) = (disk.contents(&path), 0);
    let file = match FileName::parse(path.rsplit('/').next().unwrap()) {
        Some(FileName::Segment(segment)) => segment.number,
        Some(FileName::Checkpoint(number)) => number,
        other => unreachable!("{other:?} holds no records"),
    };
    for payload in payloads {
        let parts = vec![Part::Data(Bytes::copy_from_slice(&payload[..payload.len().min(PAYLOAD_BYTES_MAX)]))];
        let frame = Frame::new(kind, manifest.place(file, offset as u64), manifest.generation, parts);
        let end = offset + frame.bytes();
        contents.resize(contents.len().max(end), 0);
        frame.fill(&mut contents[offset..end]);
        offset = end;
    }
    disk
}

/// What the one frame of a small checkpoint holds.
pub fn checkpoint_payload(chunks: Vec<Vec<u8>>) -> Vec<u8> {
    let head = checkpoint::Head { base: EntryId::default(), first_segment: 0 };
    let mut queue = RecordQueue::default();
    [head.encode()].into_iter().chain(chunks).for_each(|record| queue.push([Bytes::from(record)]));
    let parts = queue.cut(PAYLOAD_BYTES_MAX).parts;
    assert!(queue.is_empty(), "the checkpoint fits one frame");
    parts.iter().flat_map(AsRef::as_ref).copied().collect()
}

/// Opens a shard whose checkpoint is one frame, with this payload and a valid checksum.
pub fn open_checkpoint(payload: &[u8], load: Load<'_>) -> Result<(), StorageError> {
    let mut disk = shard_with(".checkpoint", Kind::CheckpointEnd, [payload]);
    ShardStorage::open(&mut disk, SHARD, StorageLimits::tiny(), load).map(drop)
}

#[test]
fn damaged_files_yield_a_prefix_and_garbage_behind_a_checksum_does_no_harm() {
    WAL.check_seeded(200);
}
