//! Recovery's verdicts on files that are torn, damaged or gone.

use fastrand::Rng;

use crate::engine::storage::frame::{Found, HEADER_BYTES};
use crate::engine::storage::*;
use crate::testing::sim::disk::FakeDisk;
use crate::testing::storage_harness::*;

/// A cleanly stopped shard with a checkpoint and several segments, all of them needed.
fn stopped_shard() -> Harness {
    let mut shard = Harness::new(1, StorageLimits::tiny());
    shard.append(1..=3, 100);
    shard.checkpoint(id(1, 2), &[vec![1; 10_000], vec![2; 3000]]);
    shard.storage.release_replaced();
    shard.append(4..=20, 5000);
    shard.stop();
    shard
}

fn refusal(disk: &mut FakeDisk) -> StorageError {
    Harness::open(disk, StorageLimits::tiny()).err().expect("the shard is refused")
}

/// The offset and unpadded size of each frame in a file.
fn frames(contents: &[u8]) -> Vec<(usize, usize)> {
    let size = |offset| Some((offset, HEADER_BYTES + Found::parse(&contents[offset..], None)?.payload.len()));
    (0..contents.len()).step_by(BLOCK_BYTES).filter_map(size).collect()
}

/// Changes a frame as a writer would have, with a checksum to match.
fn rewrite(contents: &mut [u8], (offset, bytes): (usize, usize), change: impl FnOnce(&mut [u8])) {
    let frame = &mut contents[offset..offset + bytes];
    change(frame);
    let checksum = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, &frame[4..]) as u32;
    frame[..4].copy_from_slice(&checksum.to_le_bytes());
}

#[test]
fn a_flipped_bit_in_any_frame_below_the_last_mark_is_named_by_file_and_offset() {
    let mut shard = stopped_shard();
    let mut checked_count = 0;
    for path in shard.disk.paths() {
        for (offset, bytes) in frames(shard.disk.contents(&path)) {
            let is_last_mark = bytes == HEADER_BYTES && path.ends_with(".wal");
            // The checksum, the length's top byte, the version, the place, the generation and the payload.
            for within in [0, 7, 12, 33, 40, bytes - 1] {
                let mut disk = shard.disk.clone();
                disk.flip_bit(&path, offset + within);
                if is_last_mark {
                    assert_eq!(Harness::open(&mut disk, StorageLimits::tiny()).unwrap().recovered.entries.len(), 18);
                    continue;
                }
                let error = refusal(&mut disk);
                assert!(matches!(error.fault, Fault::Damaged(_)), "{error}");
                assert_eq!((&error.path, error.offset), (&path, Some(offset as u64)));
                checked_count += 1;
            }
        }
    }
    assert!(checked_count > 100);
}

#[test]
fn a_zeroed_segment_is_damage_because_the_next_one_vouches_for_it() {
    let mut shard = stopped_shard();
    let path = shard.paths_ending(".wal").remove(1);
    shard.disk.contents(&path).fill(0);
    let error = refusal(&mut shard.disk);
    assert_eq!((error.path, error.offset), (path, Some(0)));
}

#[test]
fn any_needed_file_that_is_missing_or_cut_short_is_noticed() {
    let mut shard = stopped_shard();
    for path in shard.disk.paths() {
        let contents = shard.disk.contents(&path).clone();
        for kept_bytes in [None, Some(0), Some(contents.len() - BLOCK_BYTES), Some(contents.len() - 1)] {
            let mut disk = shard.disk.clone();
            match kept_bytes {
                Some(bytes) => disk.contents(&path).truncate(bytes),
                None => disk.remove(&path).unwrap(),
            }
            match Harness::open(&mut disk, StorageLimits::tiny()) {
                Err(error) => assert!(matches!(error.fault, Fault::Missing(_) | Fault::Damaged(_)), "{error}"),
                Ok(opened) => assert_eq!((frames(&contents).len(), opened.recovered.entries.len()), (0, 18), "{path}"),
            }
        }
    }
}

#[test]
fn an_older_checkpoint_does_not_stand_in_for_a_missing_snapshot() {
    let mut shard = Harness::new(1, StorageLimits::tiny());
    shard.checkpoint(id(2, 9), &[]);
    shard.write(2, Some(id(2, 9)), Vec::new(), 9);
    shard.settle();
    let newest = shard.paths_ending(".checkpoint").pop().unwrap();
    shard.disk.remove(&newest).unwrap();
    assert_eq!(refusal(&mut shard.disk).fault, Fault::Missing("the checkpoint that the log follows"));
}

#[test]
fn a_partial_zeroed_or_garbled_tail_is_dropped_and_the_log_goes_on() {
    let tears: [fn(&mut [u8]); 3] =
        [|frame| frame[BLOCK_BYTES..].fill(0), |frame| frame[..512].fill(0), |frame| Rng::with_seed(1).fill(frame)];
    for tear in tears {
        let mut shard = Harness::new(1, StorageLimits::tiny());
        shard.append([1], 100);
        shard.append([2], 6000);
        let path = shard.paths_ending(".wal").remove(0);
        tear(&mut shard.disk.contents(&path)[BLOCK_BYTES..3 * BLOCK_BYTES]);

        let mut shard = shard.after_power_loss().unwrap();
        assert_eq!(shard.recovered_ids(), [id(1, 1)]);
        shard.write(2, None, vec![entry(id(2, 2), 10)], 1);
        shard.settle();
        assert_eq!(shard.after_power_loss().unwrap().recovered_ids(), [id(1, 1), id(2, 2)]);
    }
}

#[test]
fn a_frame_of_an_earlier_generation_is_not_replayed_after_a_later_one() {
    let mut shard = Harness::new(1, StorageLimits::tiny());
    shard.append([1], 100);
    let mut later = shard.after_power_loss().unwrap();
    later.append([2], 100);
    shard.append(2..=3, 100);
    let (path, third) = (shard.paths_ending(".wal").remove(0), 2 * BLOCK_BYTES..3 * BLOCK_BYTES);
    later.disk.contents(&path)[third.clone()].copy_from_slice(&shard.disk.contents(&path)[third]);
    assert_eq!(later.after_power_loss().unwrap().recovered_ids(), [id(1, 1), id(1, 2)]);
}

#[test]
fn a_frame_that_lacks_the_shards_salt_is_not_a_frame() {
    let (mut ours, mut other) = (Harness::new(1, StorageLimits::tiny()), Harness::new(2, StorageLimits::tiny()));
    other.append(1..=2, 100);
    let path = ours.paths_ending(".wal").remove(0);
    *ours.disk.contents(&path) = other.disk.contents(&path).clone();
    assert_eq!(ours.after_power_loss().unwrap().recovered_ids(), []);
}

#[test]
fn a_stale_manifest_is_refused_so_that_no_generation_is_reused() {
    let mut shard = Harness::new(1, StorageLimits::tiny());
    let mut later = shard.after_power_loss().unwrap();
    later.append([1], 100);
    let path = FileName::Manifest.path(SHARD);
    *later.disk.contents(&path) = shard.disk.contents(&path).clone();
    assert_eq!(refusal(&mut later.disk).fault, Fault::Damaged("the log is newer than the shard's manifest"));
}

#[test]
fn a_newer_format_is_refused_in_every_kind_of_file() {
    let mut shard = stopped_shard();
    for suffix in ["manifest", ".wal", ".checkpoint"] {
        let (mut disk, path) = (shard.disk.clone(), shard.paths_ending(suffix).remove(0));
        rewrite(disk.contents(&path), frames(shard.disk.contents(&path))[0], |frame| frame[12] += 1);
        let error = refusal(&mut disk);
        assert_eq!((error.path, error.fault), (path, Fault::NewerFormat(FORMAT_VERSION + 1)));
    }
}
