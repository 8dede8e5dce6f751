//! A peer's message, a log entry or a checkpoint that is accepted can be used, and survives being encoded again.

use bytes::Bytes;
use fastrand::Rng;
use smallvec::smallvec;

use super::image::{Head, ImageReader, ImageWriter, ShardImage};
use super::message::{Body, Note, Sender, SnapshotPart};
use super::{Call, PeerMessage};
use crate::api::*;
use crate::engine::meta::{Lease, Meta, MetaChange};
use crate::engine::mvcc::{Budget, Hasher, Partition};
use crate::engine::order::{Answer, ArchivedCommand, Command, Mark, Notice, Receipt, Receipts, Record};
use crate::engine::raft;
use crate::engine::storage::fuzzing::{checkpoint_payload, open_checkpoint};
use crate::engine::types::{Caller, Encode, LogIndex, Position, Seq, ShardId, ShardSet, access, owned};
use crate::testing::arbitrary::Arbitrary;
use crate::testing::fixture::Store;
use crate::testing::fuzzing::{Target, random_bytes};

const SHARD: ShardId = ShardId::META;
const CHUNK_BYTES: usize = 1000;

/// The input is what a checkpoint's frame holds.
pub const CHECKPOINT: Target = Target {
    example: |rng| {
        let mut store = Store::random(rng, 1);
        store.compact(store.compacted);
        let head = Head { shard: SHARD, position: position(store.newest), ..Head::default() };
        let mut receipts = Receipts::default();
        receipts.keep(head.position, example_receipt(rng), usize::MAX);
        let mut meta = example_meta(store.compacted);
        meta.apply(&MetaChange::PutMember(Member::arbitrary(rng)));
        meta.apply(&MetaChange::RaiseAlarm(Alarm::arbitrary(rng)));
        checkpoint_payload(chunks_of(&ShardImage { head, receipts, meta, partition: store.partitions.remove(0) }))
    },
    check: |input| {
        let mut reader = ImageReader::default();
        if open_checkpoint(input, &mut |chunk| reader.load(SHARD, chunk)).is_err() {
            return false;
        }
        let (image, mut reader) = (reader.finish(), ImageReader::default());
        let chunks = chunks_of(&image);
        chunks.iter().for_each(|chunk| reader.load(SHARD, chunk).expect("the next checkpoint loads"));
        let copy = reader.finish();
        assert!(chunks_of(&copy) == chunks, "the next checkpoint differs from the one after");
        let hash = |image: &ShardImage| {
            let revision = image.head.position.revision;
            Hasher::new(revision, revision).step(&image.partition, &mut Budget::endless())
        };
        assert_eq!(hash(&copy), hash(&image));
        true
    },
};

fn chunks_of(image: &ShardImage) -> Vec<Vec<u8>> {
    let mut writer = ImageWriter::new(&image.head, image.meta.clone(), &image.partition, &image.receipts);
    std::iter::from_fn(|| writer.next_chunk(&image.partition, CHUNK_BYTES)).collect()
}

fn position(revision: Revision) -> Position {
    Position { seq: Seq(revision.0.unsigned_abs()), revision }
}

fn example_receipt(rng: &mut Rng) -> Receipt {
    let mark = rng.bool().then(|| Mark::of_put(b"k", b"v", rng.bool()));
    Receipt { session: rng.u64(..), call: 2, done_below: 1, answer: Answer::of(&Ok(Response::arbitrary(rng)), mark) }
}

pub const SIGNING_KEY: [u8; 32] = [0xA7; 32];

/// With users, roles and leases.
pub fn example_meta(compacted: Revision) -> Meta {
    let mut meta = Meta { compacted, ..Meta::default() };
    let permission = Permission { access: Access::Write, span: Span::prefix("app/") };
    for request in [
        AuthRequest::UserAdd { user: "root".into(), password: Password::Hashed(Secret("hash".into())) },
        AuthRequest::UserGrantRole { user: "root".into(), role: "root".into() },
        AuthRequest::RoleAdd { role: "app".into() },
        AuthRequest::RoleGrantPermission { role: "app".into(), permission },
        AuthRequest::UserAdd { user: "robot".into(), password: Password::None },
        AuthRequest::UserGrantRole { user: "robot".into(), role: "app".into() },
    ] {
        meta.auth.apply(&meta.auth.evaluate(&request, [0; 32]).unwrap());
    }
    meta.auth.apply(&meta.auth.evaluate(&AuthRequest::Enable, SIGNING_KEY).unwrap());
    for id in [-1, 1, 2, 3] {
        meta.apply(&MetaChange::PutLease(LeaseId(id), Lease { ttl_seconds: 60 + id, deadline: None }));
    }
    meta
}

fn example_command(rng: &mut Rng) -> Command {
    let store = Store::random(rng, 1);
    if rng.u8(..8) == 0 {
        return Command::Begin { cut: position(store.newest) };
    }
    let record = Record {
        effects: store.effects.into_iter().map(|(_, effect)| effect).collect(),
        meta: example_meta(store.compacted).into_changes().nth(rng.usize(..20)).map(Box::new),
        receipt: rng.bool().then(|| example_receipt(rng)),
        ..Record::new(position(store.newest), ShardSet::only(SHARD))
    };
    Command::Batch { frontier: Position::ORIGIN, records: vec![record] }
}

pub fn example_message(rng: &mut Rng) -> PeerMessage {
    let (sender, term, number) = (Sender { core: 1, life: rng.u64(..) }, Term(rng.u64(..9)), rng.u64(..9));
    let notice = Notice { term, frontier: Position::ORIGIN, indexes: smallvec![LogIndex(number); rng.usize(..7)] };
    let note = match rng.u8(..16) {
        0 => Note::Heartbeat { term, notice: Some(notice), held_by_all: vec![LogIndex(number)] },
        1 => Note::ConfirmedFrontier { sender, number, notice },
        2 => Note::Publish { name: String::arbitrary(rng), client_urls: Vec::arbitrary(rng) },
        3 => Note::Hash(ReplicaHash::arbitrary(rng)),
        4 => {
            let data = Some(random_bytes(rng, 20));
            Note::Snapshot { shard: SHARD, part: SnapshotPart::Chunk { term, transfer: 1, number, data } }
        }
        5..=7 => {
            let caller = Caller::Token(random_bytes(rng, 20));
            let call = Call { request: Request::arbitrary(rng), caller, once: Option::arbitrary(rng) };
            Note::Forward { sender, term, calls: vec![(number, call)] }
        }
        8..=10 => {
            let outcome = if rng.u8(..4) == 0 { Err(Error::arbitrary(rng)) } else { Ok(Reply::arbitrary(rng)) };
            Note::Answers { sender, answers: vec![(number, Some(outcome))], notice: Some(notice) }
        }
        _ => {
            let command = example_command(rng).encode().into();
            return PeerMessage(Body::Raft(SHARD, raft::fuzzing::example(rng, command)));
        }
    };
    note.into()
}

/// Whether the message, and every record in it, is accepted.
pub fn check_message(bytes: Bytes) -> bool {
    let to_wire = |message: &PeerMessage| {
        let mut payloads = Vec::new();
        Bytes::from([message.encode(Vec::new(), &mut payloads), payloads.concat()].concat())
    };
    let Ok(message) = PeerMessage::decode(bytes) else { return false };
    let wire = to_wire(&message);
    let copy = PeerMessage::decode(wire.clone()).expect("our own message decodes");
    assert_eq!(to_wire(&copy), wire);
    match (&message.0, &copy.0) {
        (Body::Raft(shard, message), Body::Raft(copied_shard, copy)) => {
            assert_eq!((shard, message), (copied_shard, copy));
            raft::fuzzing::commands(message).all(|data| check_command(data))
        }
        _ => true,
    }
}

/// Whatever a batch's effects do to a partition can be undone.
fn check_command(data: &[u8]) -> bool {
    let Ok(command) = access::<Command>(data) else { return false };
    let ArchivedCommand::Batch { records, .. } = command else { return true };
    let (mut partition, mut revision) = (Partition::default(), Revision::FIRST);
    for record in records.iter() {
        let encoded = owned::<Record>(record).encode();
        assert_eq!(owned::<Record>(access::<Record>(&encoded).expect("our own record decodes")).encode(), encoded);
        for effect in record.effects.iter() {
            revision = revision.next();
            partition.apply(revision, effect);
        }
    }
    partition.undo_step(Revision::FIRST, &mut Budget::endless());
    assert_eq!((partition.key_count(), partition.last_revision()), (0, Revision(0)));
    true
}

#[test]
fn a_damaged_checkpoint_is_refused_or_can_be_written_again() {
    CHECKPOINT.check_seeded(200);
}

#[test]
fn a_checkpoint_whose_keys_are_ahead_of_its_head_is_refused() {
    let mut store = Store::new(1);
    let revision = store.run(crate::testing::fixture::put("key", "value"));
    let head = |revision| Head { shard: SHARD, position: position(revision), ..Head::default() };
    let (receipts, meta) = Default::default();
    let mut image = ShardImage { head: head(revision), receipts, meta, partition: store.partitions.remove(0) };
    let mut chunks = chunks_of(&image);
    image.head = head(revision.previous());
    chunks[0] = chunks_of(&image).remove(0);
    assert!(!(CHECKPOINT.check)(&checkpoint_payload(chunks)));
}
