//! Seeded runs: random writes, truncations, checkpoints and snapshots, with crashes anywhere, recovery included.

use std::time::Duration;

use fastrand::Rng;

use crate::engine::storage::*;
use crate::engine::types::*;
use crate::testing::storage_harness::*;

/// The log as a write leaves it.
#[derive(Clone, Default)]
struct Log {
    hard_state: HardState,
    floor: EntryId,
    entries: Vec<Entry>,
    commit: LogIndex,
}

impl Log {
    fn last(&self) -> EntryId {
        self.entries.last().map_or(self.floor, |entry| entry.id)
    }

    fn id_at(&self, index: LogIndex) -> Option<EntryId> {
        self.entries.iter().map(|entry| entry.id).chain([self.floor]).find(|id| id.index == index)
    }

    fn apply(&mut self, write: LogWrite) {
        if let Some(reset) = write.reset {
            (self.floor, self.entries) = (reset, Vec::new());
        }
        if let Some(first) = write.entries.first() {
            self.entries.retain(|entry| entry.id.index < first.id.index);
        }
        self.entries.extend(write.entries);
        (self.hard_state, self.commit) = (write.hard_state, write.commit);
    }

    fn recovered_from(&self, base: EntryId) -> RecoveredLog {
        let holds_base = self.id_at(base.index) == Some(base);
        let entries = self.entries.iter().filter(|entry| holds_base && entry.id.index > base.index).cloned().collect();
        let is_behind = self.hard_state.term < base.term;
        let hard_state = if is_behind { HardState { term: base.term, vote: None } } else { self.hard_state };
        RecoveredLog { hard_state, base, entries, commit: self.commit.max(base.index) }
    }
}

fn chunks_of(base: EntryId) -> Vec<Vec<u8>> {
    let mut rng = Rng::with_seed(base.index.0);
    let count = if base == EntryId::default() { 0 } else { rng.usize(..4) };
    (0..count).map(|_| entry(base, rng.usize(..9000)).data.to_vec()).collect()
}

struct Run {
    rng: Rng,
    shard: Harness,
    /// The log after each write of this process, by write id.
    logs: Vec<Log>,
    durable: usize,
    term: u64,
    base_durable: EntryId,
    /// The checkpoint being written, with the chunks still to push; `None` for those once it is finished.
    writing: Option<(EntryId, Option<Vec<Vec<u8>>>)>,
    dropped_log_count: usize,
}

impl Run {
    fn log(&self) -> &Log {
        self.logs.last().unwrap()
    }

    fn write(&mut self, reset: Option<EntryId>, entries: Vec<Entry>, commit: LogIndex) {
        let mut log = self.log().clone();
        log.apply(self.shard.write(self.term, reset, entries, commit.0));
        self.logs.push(log);
    }

    fn append(&mut self) {
        let (mut last, commit) = (self.log().last().index.0, self.log().commit.0);
        // The log stays short of a snapshot that is on its way, and a new term sometimes replaces its tail.
        if self.writing.as_ref().is_some_and(|(base, _)| base.index.0 > commit) {
            return self.write(None, Vec::new(), LogIndex(commit));
        }
        let mut count = self.rng.u64(..4);
        if self.rng.u8(..8) == 0 {
            self.term += 1;
            (last, count) = (self.rng.u64(commit..=last), count + 1);
        }
        let bytes_max = [1, 200, 200, 12_000][self.rng.usize(..4)];
        let entries = (1..=count).map(|n| entry(id(self.term, last + n), self.rng.usize(..bytes_max))).collect();
        let commit = LogIndex(self.rng.u64(commit..=last + count));
        self.write(None, entries, commit);
    }

    fn advance_checkpoint(&mut self) {
        match &mut self.writing {
            None => {
                let mut base = self.log().id_at(self.log().commit).unwrap();
                if self.rng.u8(..4) == 0 {
                    self.term += 1;
                    base = id(self.term, base.index.0 + self.rng.u64(1..5));
                }
                self.shard.storage.begin_checkpoint(base);
                self.writing = Some((base, Some(chunks_of(base))));
            }
            Some((_, Some(_))) if self.rng.u8(..10) == 0 => {
                self.shard.storage.abort_checkpoint();
                self.writing = None;
            }
            Some((_, chunks @ Some(_))) => match chunks.as_mut().filter(|chunks| !chunks.is_empty()) {
                Some(chunks) => self.shard.storage.push_chunk(chunks.remove(0).into()),
                None => {
                    self.shard.storage.finish_checkpoint();
                    *chunks = None;
                }
            },
            Some((_, None)) => {}
        }
    }

    fn poll(&mut self) {
        self.shard.poll();
        for event in std::mem::take(&mut self.shard.events) {
            match event {
                StorageEvent::Durable(write) => {
                    assert!(write.0 as usize > self.durable);
                    self.durable = write.0 as usize;
                }
                StorageEvent::CheckpointDurable(base) => {
                    assert_eq!(self.writing.take(), Some((base, None)));
                    self.base_durable = base;
                    if self.log().id_at(base.index) != Some(base) {
                        self.write(Some(base), Vec::new(), base.index);
                    }
                }
                StorageEvent::Failed(error) => panic!("{error}"),
            }
        }
    }

    fn crash(&mut self) {
        let mut disk = self.shard.killed();
        self.shard = loop {
            if self.rng.bool() {
                disk.power_loss();
            }
            disk.crash_after(self.rng.u64(..40));
            match Harness::open(&mut disk, StorageLimits::tiny()) {
                Ok(shard) => break shard,
                Err(error) => assert!(disk.has_crashed(), "{error}"),
            }
            disk.restart();
        };
        self.shard.disk.restart();

        let recovered = self.shard.recovered.clone();
        let base = recovered.base;
        assert!(base == self.base_durable || self.writing == Some((base, None)), "a checkpoint was lost or made up");
        assert_eq!(self.shard.chunks, chunks_of(base));
        let log = self.logs[self.durable..].iter().find(|log| log.recovered_from(base) == recovered);
        let log = log.expect("the log is as the last durable write or a later one left it");
        self.dropped_log_count += usize::from(log.id_at(base.index) != Some(base));

        let RecoveredLog { hard_state, entries, commit, .. } = recovered;
        self.logs = vec![Log { hard_state, floor: base, entries, commit }];
        (self.durable, self.base_durable, self.writing) = (0, base, None);
    }

    fn step(&mut self) {
        match self.rng.u8(..100) {
            0..15 => self.append(),
            15..25 => self.advance_checkpoint(),
            25..28 => self.shard.storage.release_replaced(),
            28..30 => self.shard.now = self.shard.now + Duration::from_secs(1),
            30..32 => self.crash(),
            32..62 if !self.shard.in_flight.is_empty() => {
                self.shard.complete(self.rng.usize(..self.shard.in_flight.len()))
            }
            _ => self.poll(),
        }
    }
}

#[test]
fn crashes_anywhere_keep_every_durable_write_and_make_nothing_up() {
    let mut dropped_log_count = 0;
    for seed in 0..120 {
        println!("seed {seed}");
        let mut run = Run {
            rng: Rng::with_seed(seed),
            shard: Harness::new(seed, StorageLimits::tiny()),
            logs: vec![Log::default()],
            durable: 0,
            term: 1,
            base_durable: EntryId::default(),
            writing: None,
            dropped_log_count: 0,
        };
        for _ in 0..1500 {
            run.step();
        }
        run.shard.stop();
        assert_eq!(run.shard.events.iter().filter(|event| matches!(event, StorageEvent::Failed(_))).count(), 0);
        run.durable = run.logs.len() - 1;
        run.crash();
        dropped_log_count += run.dropped_log_count;
    }
    assert!(dropped_log_count > 10, "the runs crash between a checkpoint and the log catching up with it");
}

#[test]
fn a_shard_whose_creation_is_cut_short_does_not_exist_and_can_be_created_again() {
    let create =
        |disk: &mut dyn Files| ShardStorage::create(disk, SHARD, Some((id(1, 1), &mut [vec![7; 5000]].into_iter())));
    for operations in 0..40 {
        let mut disk = crate::testing::sim::disk::FakeDisk::new(operations);
        disk.crash_after(operations);
        let created = create(&mut disk);
        disk.power_loss();
        if let Err(error) = Harness::open(&mut disk, StorageLimits::tiny()) {
            assert_eq!((created.is_err(), error.fault), (true, Fault::Missing("the shard")));
            create(&mut disk).unwrap();
        }
        let shard = Harness::open(&mut disk, StorageLimits::tiny()).unwrap();
        assert_eq!((shard.recovered.base, shard.chunks), (id(1, 1), vec![vec![7; 5000]]));
        assert!(create(&mut disk).is_err(), "a shard is never overwritten");
    }
}
