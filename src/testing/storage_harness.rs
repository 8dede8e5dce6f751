//! One shard on a fake disk, with every request under the test's control.

use bytes::Bytes;

use crate::api::{MemberId, Term};
use crate::engine::storage::*;
use crate::engine::types::*;
use crate::testing::sim::disk::FakeDisk;

pub const SHARD: ShardId = ShardId(3);

pub fn id(term: u64, index: u64) -> EntryId {
    EntryId { term: Term(term), index: LogIndex(index) }
}

/// Its data differs from any other entry's.
pub fn entry(id: EntryId, bytes: usize) -> Entry {
    let pattern = format!("<{}.{}>", id.term, id.index.0);
    let mut data = pattern.repeat(bytes.div_ceil(pattern.len())).into_bytes();
    data.truncate(bytes);
    Entry { id, kind: EntryKind::Command, data: data.into() }
}

pub fn hard_state(term: u64) -> HardState {
    HardState { term: Term(term), vote: Some(MemberId(term + 100)) }
}

pub struct Harness {
    pub disk: FakeDisk,
    pub limits: StorageLimits,
    pub storage: ShardStorage,
    pub recovered: RecoveredLog,
    pub chunks: Vec<Vec<u8>>,
    pub in_flight: Vec<DiskRequest>,
    pub events: Vec<StorageEvent>,
    pub now: Moment,
    pub write_last: WriteId,
}

impl Harness {
    pub fn new(seed: u64, limits: StorageLimits) -> Self {
        let mut disk = FakeDisk::new(seed);
        ShardStorage::create(&mut disk, SHARD, None).unwrap();
        Self::open(&mut disk, limits).unwrap()
    }

    pub fn open(disk: &mut FakeDisk, limits: StorageLimits) -> Result<Self, StorageError> {
        let mut chunks = Vec::new();
        let mut load = |chunk: &[u8]| {
            chunks.push(chunk.to_vec());
            Ok(())
        };
        let (storage, recovered) = ShardStorage::open(disk, SHARD, limits.clone(), &mut load)?;
        let (in_flight, events, now, write_last) = Default::default();
        Ok(Self { disk: disk.clone(), limits, storage, recovered, chunks, in_flight, events, now, write_last })
    }

    /// The disk as the process leaves it by dying now.
    pub fn killed(&self) -> FakeDisk {
        let mut disk = self.disk.clone();
        for request in &self.in_flight {
            disk.interrupt(request);
        }
        disk.restart();
        disk
    }

    pub fn after_power_loss(&self) -> Result<Self, StorageError> {
        let mut disk = self.killed();
        disk.power_loss();
        Self::open(&mut disk, self.limits.clone())
    }

    pub fn write(&mut self, term: u64, reset: Option<EntryId>, entries: Vec<Entry>, commit: u64) -> LogWrite {
        self.write_last.0 += 1;
        let write =
            LogWrite { id: self.write_last, hard_state: hard_state(term), reset, entries, commit: LogIndex(commit) };
        self.storage.write(write.clone());
        write
    }

    /// Makes entries of term 1 durable, one write each.
    pub fn append(&mut self, indexes: impl IntoIterator<Item = u64>, bytes: usize) {
        for index in indexes {
            self.write(1, None, vec![entry(id(1, index), bytes)], index - 1);
            self.settle();
        }
    }

    pub fn checkpoint(&mut self, base: EntryId, chunks: &[Vec<u8>]) {
        self.storage.begin_checkpoint(base);
        for chunk in chunks {
            self.storage.push_chunk(Bytes::from(chunk.clone()));
        }
        self.storage.finish_checkpoint();
        self.settle();
        assert_eq!(self.events.last(), Some(&StorageEvent::CheckpointDurable(base)));
    }

    pub fn poll(&mut self) {
        self.storage.poll(self.now, &mut self.in_flight, &mut self.events);
    }

    pub fn complete(&mut self, place: usize) {
        let completion = self.disk.execute(&self.in_flight.remove(place));
        self.storage.handle_completion(completion);
    }

    /// Completes requests until there are none.
    pub fn settle(&mut self) {
        self.poll();
        while !self.in_flight.is_empty() {
            self.complete(0);
            self.poll();
        }
    }

    pub fn stop(&mut self) {
        self.storage.stop();
        self.settle();
        assert!(self.storage.is_stopped());
    }

    pub fn paths_ending(&self, suffix: &str) -> Vec<String> {
        self.disk.paths().into_iter().filter(|path| path.ends_with(suffix)).collect()
    }

    pub fn recovered_ids(&self) -> Vec<EntryId> {
        self.recovered.entries.iter().map(|entry| entry.id).collect()
    }
}
