//! Disks written shard by shard, as a member that was behind in different ways would have left them.
//!
//! Record `seq` has revision `seq + 1` and puts one key in each shard that it names, so the keys show the prefix.

use super::*;
use crate::api::{LeaseId, MemberId, Revision};
use crate::engine::meta::Meta;
use crate::engine::mvcc::{Effect, Partition};
use crate::engine::node::found;
use crate::engine::node::image::{Head, ImageWriter};
use crate::engine::order::{Receipts, Record};
use crate::engine::storage::{ShardStorage, StorageLimits, replace_shards};
use crate::engine::types::*;
use crate::testing::sim::disk::FakeDisk;

const A: ShardSet = ShardSet::only(ShardId(0));
const B: ShardSet = ShardSet::only(ShardId(1));
const BOTH: ShardSet = A.union(B);

fn at(seq: u64) -> Position {
    Position { seq: Seq(seq), revision: Revision(seq as i64 + 1) }
}

fn member(id: u64) -> Member {
    Member { id: MemberId(id), ..Member::default() }
}

fn put(term: u64, seq: u64) -> Effect {
    Effect::Put { sub_revision: 0, key: format!("{seq}@{term}").into(), value: "".into(), lease: LeaseId::NONE }
}

fn founded(seed: u64) -> FakeDisk {
    let mut disk = FakeDisk::new(seed);
    found(&mut disk, &Image::empty(2, vec![member(1), member(2), member(3)]), Term(1)).unwrap();
    disk
}

struct Log<'a> {
    disk: &'a mut FakeDisk,
    shard: ShardId,
    storage: ShardStorage,
    last: EntryId,
}

fn log(disk: &mut FakeDisk, shards: ShardSet) -> Log<'_> {
    let shard = shards.iter().next().unwrap();
    let (storage, log) = ShardStorage::open(disk, shard, StorageLimits::tiny(), &mut |_| Ok(())).unwrap();
    Log { disk, shard, storage, last: log.entries.last().map_or(log.base, |entry| entry.id) }
}

impl Log<'_> {
    fn settle(mut self) -> Self {
        loop {
            let mut requests = Vec::new();
            self.storage.poll(Moment(0), &mut requests, &mut Vec::new());
            if requests.is_empty() {
                return self;
            }
            requests.iter().for_each(|request| self.storage.handle_completion(self.disk.execute(request)));
        }
    }

    fn write(mut self, reset: Option<EntryId>, entries: Vec<Entry>) -> Self {
        let hard_state = HardState { term: self.last.term, vote: None };
        self.storage.write(LogWrite { id: WriteId(0), hard_state, reset, entries, commit: LogIndex(0) });
        self.settle()
    }

    fn append(mut self, term: Term, command: &Command) -> Self {
        self.last = EntryId { term, index: self.last.index.next() };
        let entry = Entry { id: self.last, kind: EntryKind::Command, data: command.encode().into() };
        self.write(None, vec![entry])
    }

    fn begin(self, term: u64, cut: u64) -> Self {
        self.append(Term(term), &Command::Begin { cut: at(cut) })
    }

    fn batch(self, frontier: u64, records: &[(u64, ShardSet)]) -> Self {
        let term = self.last.term;
        let record = |&(seq, shards)| Record { effects: [put(term.0, seq)].into(), ..Record::new(at(seq), shards) };
        self.append(term, &Command::Batch { frontier: at(frontier), records: records.iter().map(record).collect() })
    }

    /// A checkpoint at the log's end that holds these records of the present term.
    fn checkpoint(mut self, position: u64, seqs: &[u64]) -> Self {
        let mut partition = Partition::default();
        for &seq in seqs {
            partition.apply(at(seq).revision, access::<Effect>(&put(self.last.term.0, seq).encode()).unwrap());
        }
        let head = Head { shard: self.shard, position: at(position), base: self.last, ..Head::default() };
        let mut writer = ImageWriter::new(&head, Meta::default(), &partition, &Receipts::default());
        self.storage.begin_checkpoint(self.last);
        while let Some(chunk) = writer.next_chunk(&partition, 1000) {
            self.storage.push_chunk(chunk.into());
        }
        self.storage.finish_checkpoint();
        self.settle()
    }

    /// The same from the primary, far beyond the log's end.
    fn snapshot(mut self, term: u64, position: u64, seqs: &[u64]) -> Self {
        let base = EntryId { term: Term(term), index: LogIndex(self.last.index.0 + 100) };
        self.last = base;
        self.checkpoint(position, seqs).write(Some(base), Vec::new())
    }

    fn release(mut self) -> Self {
        self.storage.release_replaced();
        self.settle()
    }
}

/// The prefix's last `seq`, and each shard's keys.
fn salvaged(disk: &mut FakeDisk) -> Result<(u64, [String; 2]), SalvageError> {
    let Salvage { image, .. } = salvage(disk, 2, member(2))?;
    let keys = |shard: usize| {
        let changes = image.partitions[shard].changes(Revision::FIRST, 0);
        changes.map(|changed| changed.kv().key().escape_ascii().to_string()).collect::<Vec<_>>().join(" ")
    };
    Ok((image.position.seq.0, [keys(0), keys(1)]))
}

#[track_caller]
fn assert_salvaged(disk: &mut FakeDisk, seq: u64, keys: [&str; 2]) {
    assert_eq!(salvaged(disk).unwrap(), (seq, keys.map(String::from)));
}

#[track_caller]
fn assert_refused(disk: &mut FakeDisk) {
    assert!(matches!(salvaged(disk), Err(SalvageError::NoCompletePrefix)));
}

#[test]
fn the_prefix_stops_at_a_hole_whatever_frontier_is_remembered() {
    let disk = &mut founded(1);
    log(disk, A).begin(2, 0).batch(0, &[(1, A)]).batch(3, &[(4, A)]);
    log(disk, B).begin(2, 0).batch(0, &[(2, B)]);
    assert_salvaged(disk, 2, ["1@2", "2@2"]);
    log(disk, B).batch(2, &[(3, B)]);
    assert_salvaged(disk, 4, ["1@2 4@2", "2@2 3@2"]);
}

#[test]
fn a_transaction_that_one_shard_lacks_is_left_out_whole() {
    let disk = &mut founded(1);
    log(disk, A).begin(2, 0).batch(0, &[(1, BOTH), (2, BOTH), (3, A)]);
    log(disk, B).begin(2, 0).batch(0, &[(1, BOTH)]);
    assert_salvaged(disk, 1, ["1@2", "1@2"]);
}

#[test]
fn records_of_two_epochs_are_never_mixed() {
    let disk = &mut founded(1);
    log(disk, A).begin(2, 0).batch(0, &[(1, A), (2, A)]);
    log(disk, B).begin(2, 0).begin(3, 1).batch(1, &[(3, B)]);
    assert_salvaged(disk, 1, ["1@2", ""]);
    log(disk, A).begin(3, 1).batch(1, &[(2, A)]);
    assert_salvaged(disk, 3, ["1@2 2@3", "3@3"]);
}

#[test]
fn a_voided_record_stays_out_when_another_shard_has_its_number_again() {
    let disk = &mut founded(1);
    log(disk, A).begin(2, 0).batch(0, &[(1, A), (2, A)]);
    log(disk, B).begin(2, 0).begin(3, 1).batch(1, &[(2, B), (3, B)]);
    assert_salvaged(disk, 3, ["1@2", "2@3 3@3"]);
}

#[test]
fn a_voided_record_does_not_show_that_a_shard_is_complete() {
    let disk = &mut founded(1);
    log(disk, A).begin(2, 0).batch(0, &[(1, A), (2, A), (7, A)]);
    log(disk, B).begin(2, 0).snapshot(3, 5, &[2, 5]);
    // Epoch 3 gave 2 to B, and its cut is hidden in the snapshot.
    assert_salvaged(disk, 0, ["", ""]);
}

#[test]
fn a_checkpoint_that_is_ahead_of_another_shard_gives_way_to_the_older_one() {
    let disk = &mut founded(1);
    log(disk, A).begin(2, 0).batch(0, &[(1, A), (4, A)]).checkpoint(4, &[1, 4]);
    log(disk, B).begin(2, 0).batch(0, &[(2, B)]);
    assert_salvaged(disk, 2, ["1@2", "2@2"]);
}

#[test]
fn the_log_from_before_a_snapshot_serves_until_the_other_shards_catch_up() {
    let disk = &mut founded(1);
    log(disk, A).begin(2, 0).batch(0, &[(1, A)]).snapshot(2, 4, &[1, 4]).batch(4, &[(6, A)]);
    log(disk, B).begin(2, 0).batch(0, &[(2, B)]);
    assert_salvaged(disk, 2, ["1@2", "2@2"]);
    log(disk, B).batch(2, &[(3, B), (5, B)]);
    assert_salvaged(disk, 6, ["1@2 4@2 6@2", "2@2 3@2 5@2"]);
}

#[test]
fn an_idle_shard_is_complete_as_far_as_a_released_checkpoint() {
    let disk = &mut founded(1);
    log(disk, A).begin(2, 0).batch(0, &[(1, A), (2, A)]).checkpoint(2, &[1, 2]).release().batch(2, &[(3, A)]);
    log(disk, B).begin(2, 0);
    assert_salvaged(disk, 3, ["1@2 2@2 3@2", ""]);
}

#[test]
fn an_idle_shards_older_checkpoint_serves_when_its_newer_one_is_ahead_of_the_others() {
    let disk = &mut founded(1);
    log(disk, A).begin(2, 0).batch(0, &[(1, A), (2, A)]).checkpoint(2, &[1, 2]).release().batch(2, &[(3, A)]);
    log(disk, B).begin(2, 0).checkpoint(4, &[]);
    assert_salvaged(disk, 3, ["1@2 2@2 3@2", ""]);
}

#[test]
fn a_disk_with_no_complete_prefix_is_refused() {
    let disk = &mut founded(1);
    log(disk, B).begin(2, 0).batch(0, &[(1, B)]).snapshot(2, 9, &[1, 3, 9]);
    log(disk, A).snapshot(2, 5, &[2, 4, 5]).release();
    assert_refused(disk);
}

#[test]
fn a_joiner_needs_every_shard_up_to_its_highest_snapshot() {
    let disk = &mut FakeDisk::new(1);
    BOTH.iter().for_each(|shard| ShardStorage::create(disk, shard, None).unwrap());
    assert_refused(disk);
    log(disk, A).snapshot(2, 3, &[1, 3]);
    assert_refused(disk);
    log(disk, B).snapshot(2, 1, &[]);
    assert_refused(disk);
    log(disk, B).batch(1, &[(2, B), (4, B)]);
    assert_salvaged(disk, 4, ["1@2 3@2", "2@2 4@2"]);
}

#[test]
fn a_crash_while_forcing_leaves_all_the_old_shards_or_all_the_new() {
    let force = |disk: &mut FakeDisk| {
        let Salvage { image, term } = salvage(disk, 2, member(2))?;
        Ok::<_, SalvageError>(replace_shards(disk, |files| found(files, &image, term))?)
    };
    let voters = |disk: &mut FakeDisk, shard| {
        let mut reader = ImageReader::default();
        let (_, log) =
            ShardStorage::open(disk, shard, StorageLimits::tiny(), &mut |chunk| reader.load(shard, chunk)).unwrap();
        (log.hard_state.term.0, reader.finish().head.configuration.voters.len())
    };
    let mut outcomes = BTreeSet::new();
    for operations in 0..120 {
        let disk = &mut founded(operations);
        log(disk, A).begin(2, 0).batch(0, &[(1, BOTH), (3, A)]);
        log(disk, B).begin(2, 0).batch(0, &[(1, BOTH)]);
        disk.crash_after(operations);
        let is_done = force(disk).is_ok();
        disk.power_loss();

        let found = [voters(disk, ShardId(0)), voters(disk, ShardId(1))];
        assert!(found == [(3, 1); 2] || found == [(2, 3); 2] && !is_done, "{found:?}");
        outcomes.insert((is_done, found));
        force(disk).unwrap();
        assert_salvaged(disk, 1, ["1@2", "1@2"]);
    }
    assert_eq!(outcomes.len(), 3, "crashes fall before the swap, after it, and not at all");
}
