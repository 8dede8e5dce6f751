//! What storage does when the disk behaves, or fails loudly.

use std::io::ErrorKind;

use crate::engine::storage::*;
use crate::engine::types::*;
use crate::testing::storage_harness::*;

fn log_requests(shard: &Harness) -> usize {
    shard.in_flight.iter().filter(|request| request.queue == DiskQueue::Log).count()
}

#[test]
fn a_write_leaves_at_once_and_those_behind_it_share_a_frame() {
    let mut shard = Harness::new(1, StorageLimits::default());
    for index in 1..=5 {
        shard.write(1, None, vec![entry(id(1, index), 100)], 0);
        shard.poll();
        assert_eq!((log_requests(&shard), shard.events.len()), (1, 0));
    }
    shard.settle();
    assert_eq!(shard.events, [StorageEvent::Durable(WriteId(1)), StorageEvent::Durable(WriteId(5))]);
    assert_eq!(shard.storage.log_bytes_since_checkpoint(), 2 * BLOCK_BYTES as u64);
}

#[test]
fn an_idle_log_writes_one_mark_and_then_nothing() {
    let mut shard = Harness::new(1, StorageLimits::default());
    shard.append([1], 100);
    for _ in 0..3 {
        shard.now = shard.now + shard.limits.mark_delay;
        shard.settle();
        assert_eq!(shard.storage.log_bytes_since_checkpoint(), 2 * BLOCK_BYTES as u64);
    }
}

#[test]
fn an_entry_larger_than_many_segments_survives() {
    let mut shard = Harness::new(1, StorageLimits::default());
    let entries = vec![entry(id(1, 1), 10), entry(id(1, 2), 24 << 20), entry(id(1, 3), 0)];
    shard.write(1, None, entries.clone(), 0);
    shard.settle();
    assert!(shard.after_power_loss().unwrap().recovered.entries == entries);
}

#[test]
fn a_checkpoint_larger_than_one_read_survives() {
    let mut shard = Harness::new(1, StorageLimits::default());
    let chunks: Vec<_> = [700_000, 0, 9 << 20, 5, 1 << 20].map(|bytes| entry(id(1, 1), bytes).data.to_vec()).into();
    shard.checkpoint(id(1, 1), &chunks);
    assert!(shard.after_power_loss().unwrap().chunks == chunks);
}

/// How many bytes are zeroed beside each of 80 writes of `bytes`.
fn zeroed_beside_writes_of(bytes: usize) -> Vec<u64> {
    let mut shard = Harness::new(1, StorageLimits::default());
    let write = |index| {
        shard.write(1, None, vec![entry(id(1, index), bytes)], 0);
        let mut zeroed = 0;
        shard.poll();
        while let Some(request) = shard.in_flight.first() {
            zeroed += if let DiskOperation::Zero { bytes, .. } = request.operation { bytes } else { 0 };
            shard.complete(0);
            shard.poll();
        }
        assert_eq!(shard.events.last(), Some(&StorageEvent::Durable(WriteId(index))));
        zeroed
    };
    (1..=80).map(write).collect()
}

#[test]
fn segments_are_zeroed_step_by_step_ahead_of_small_frames() {
    let zeroed = zeroed_beside_writes_of(100);
    assert_eq!(zeroed.iter().sum::<u64>(), (256 + 1024) << 10, "the first two segments are full, and have successors");
    assert!(zeroed.iter().all(|bytes| *bytes <= StorageLimits::default().prepare_step_bytes), "{zeroed:?}");
}

#[test]
fn large_frames_go_into_segments_that_are_hardly_zeroed() {
    assert!(zeroed_beside_writes_of(100 << 10).iter().sum::<u64>() < 80 * (100 << 10) / 10);
}

#[test]
fn segments_are_recycled_so_disk_use_levels_off_and_their_former_life_stays_dead() {
    let mut shard = Harness::new(1, StorageLimits::tiny());
    let mut used = Vec::new();
    for round in 0..12 {
        shard.append(round * 16 + 1..=round * 16 + 16, 100);
        shard.checkpoint(id(1, round * 16 + 15), &[vec![1]]);
        shard.storage.release_replaced();
        shard.settle();
        assert_eq!(shard.storage.disk_bytes(), shard.disk.used_bytes());
        used.push(shard.disk.used_bytes());
        assert_eq!(shard.after_power_loss().unwrap().recovered_ids(), [id(1, round * 16 + 16)]);
    }
    assert!(used[4..].iter().all(|&bytes| bytes == used[4]), "{used:?}");

    shard.append(193..=195, 100);
    let holds_old_entry = |path: &String| shard.disk.clone().contents(path).windows(5).any(|bytes| bytes == b"<1.17");
    assert!(shard.paths_ending(".wal").iter().rev().take(2).any(holds_old_entry), "old frames lie ahead of the log");
}

#[test]
fn a_replaced_checkpoint_and_its_log_stay_until_released() {
    let mut shard = Harness::new(1, StorageLimits::tiny());
    shard.append(1..=30, 100);
    shard.checkpoint(id(1, 20), &[b"old".to_vec()]);
    shard.storage.release_replaced();
    shard.settle();
    shard.checkpoint(id(2, 90), &[b"received".to_vec()]);
    shard.write(2, Some(id(2, 90)), vec![entry(id(2, 91), 100)], 90);
    shard.settle();
    let mut shard = shard.after_power_loss().unwrap();
    shard.settle();
    assert_eq!(shard.recovered_ids(), [id(2, 91)]);

    let retained = Retained::open(&mut shard.disk, SHARD).unwrap();
    assert_eq!(retained.bases(), [id(1, 20), id(2, 90)]);
    let mut load = |chunk: &[u8]| if chunk == b"old" { Ok(()) } else { Err(Undecodable) };
    let older = retained.recover(&mut shard.disk, 0, &mut load).unwrap();
    assert_eq!(older.entries, (21..=30).map(|index| entry(id(1, index), 100)).collect::<Vec<_>>());
    assert_eq!((older.hard_state, older.commit), (hard_state(2), LogIndex(29)));

    shard.storage.release_replaced();
    shard.settle();
    assert_eq!(Retained::open(&mut shard.disk, SHARD).unwrap().bases(), [id(2, 90)]);
}

#[test]
fn a_conflicting_tail_stays_dropped_after_a_crash_between_a_snapshot_and_its_reset() {
    let mut shard = Harness::new(1, StorageLimits::tiny());
    shard.append(1..=2, 100);
    shard.write(1, None, (3..=9).map(|index| entry(id(1, index), 100)).collect(), 2);
    shard.checkpoint(id(2, 5), &[]);

    let mut shard = shard.after_power_loss().unwrap();
    assert_eq!((shard.recovered.base, shard.recovered_ids()), (id(2, 5), vec![]));
    assert_eq!(shard.recovered.hard_state, HardState { term: id(2, 5).term, vote: None });
    shard.write(2, None, vec![entry(id(2, 6), 100)], 5);
    shard.settle();
    assert_eq!(shard.after_power_loss().unwrap().recovered_ids(), [id(2, 6)]);
}

#[test]
fn a_second_snapshot_may_overtake_one_being_written() {
    let mut shard = Harness::new(1, StorageLimits::tiny());
    shard.storage.begin_checkpoint(id(1, 5));
    shard.storage.push_chunk(vec![1; 20_000].into());
    assert!(!shard.storage.wants_chunk());
    shard.poll();
    shard.storage.abort_checkpoint();
    shard.checkpoint(id(1, 9), &[vec![2; 20_000]]);
    assert_eq!(shard.paths_ending(".partial"), [""; 0]);
    assert_eq!(shard.after_power_loss().unwrap().chunks, [vec![2; 20_000]]);
}

#[test]
fn what_a_killed_process_left_unsynced_is_durable_once_recovered() {
    for seed in 0..20 {
        let mut shard = Harness::new(seed, StorageLimits::tiny());
        shard.write(1, None, vec![entry(id(1, 1), 6000)], 0);
        shard.poll();
        let shard = Harness::open(&mut shard.killed(), StorageLimits::tiny()).unwrap();
        assert_eq!(shard.after_power_loss().unwrap().recovered, shard.recovered);
    }
}

#[test]
fn after_a_failed_sync_nothing_is_acknowledged_or_retried() {
    let mut shard = Harness::new(1, StorageLimits::default());
    shard.append([1], 100);
    shard.events.clear();
    shard.disk.fail_after(1);
    shard.append(2..=3, 100);
    let [StorageEvent::Failed(error)] = &shard.events[..] else { panic!("{:?}", shard.events) };
    assert_eq!(error.to_string(), "shards/03/000000000000-65536.wal at offset 4096: simulated I/O error");
    assert!(shard.storage.is_stopped());
    let ids = shard.after_power_loss().unwrap().recovered_ids();
    assert!(ids == [id(1, 1)] || ids == [id(1, 1), id(1, 2)]);
}

#[test]
fn a_full_disk_stops_the_shard_with_its_log_intact() {
    for is_checkpoint in [false, true] {
        let mut shard = Harness::new(1, StorageLimits::tiny());
        shard.append(1..=20, 100);
        shard.disk.set_capacity(Some(shard.disk.used_bytes() + 10_000));
        if is_checkpoint {
            shard.storage.begin_checkpoint(id(1, 19));
            shard.storage.push_chunk(vec![1; 50_000].into());
            shard.settle();
        }
        shard.append(21..=60, 100);
        let [.., StorageEvent::Durable(durable), StorageEvent::Failed(error)] = &shard.events[..] else { panic!() };
        assert!(matches!(error.fault, Fault::Io { kind: ErrorKind::StorageFull, .. }));

        shard.disk.set_capacity(None);
        let mut restarted = shard.after_power_loss().unwrap();
        let last = restarted.recovered.entries.len() as u64;
        assert!((durable.0..60).contains(&last));
        restarted.append(last + 1..=60, 100);
        assert_eq!(restarted.after_power_loss().unwrap().recovered.entries.len(), 60);
    }
}
