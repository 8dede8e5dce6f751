//! For tests: a sharded store with no Raft, and random operations to run on it.

use bytes::Bytes;
use fastrand::Rng;

use crate::api::{
    Add, Compare, CompareOperator, CompareTarget, Delete, Error, LeaseId, Op, OpResult, Put, Range, Revision,
    SortOrder, SortTarget, Span, Txn,
};
use crate::engine::mvcc::{
    Budget, Context, Dump, Effect, Evaluation, Hasher, Lent, Loader, Partition, Partitions, Replica, needs_steps, plan,
    read, shards_of, validate,
};
use crate::engine::types::{Encode, ShardId, ShardSet, access};

pub fn lease_exists(lease: LeaseId) -> bool {
    (1..=3).contains(&lease.0)
}

pub fn put(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Op {
    Op::Put(Put { key: key.into(), value: value.into(), ..Put::default() })
}

pub fn delete(span: Span) -> Op {
    Op::Delete(Delete { span, prev_kv: false })
}

pub fn txn(success: impl IntoIterator<Item = Op>) -> Op {
    Op::Txn(Txn { success: success.into_iter().collect(), ..Txn::default() })
}

/// Long operations take steps of this many keys.
const STEP_KEYS: usize = 7;

struct Numbering {
    newest: Revision,
    compacted: Revision,
    room_bytes: u64,
}

impl Context for Numbering {
    fn lease_exists(&self, lease: LeaseId) -> bool {
        lease_exists(lease)
    }

    fn compacted(&self) -> Revision {
        self.compacted
    }

    fn newest(&self) -> Revision {
        self.newest
    }

    fn keeps_values(&self) -> bool {
        true
    }

    fn room_bytes(&self) -> u64 {
        self.room_bytes
    }
}

pub struct Store {
    pub partitions: Vec<Partition>,
    pub newest: Revision,
    /// Where the exposed revision is held back, as by an uncommitted write.
    pub held_at: Option<Revision>,
    pub compacted: Revision,
    pub room_bytes: u64,
    /// Those of the last operation.
    pub effects: Vec<(ShardId, Effect)>,
}

impl Store {
    pub fn new(shard_count: usize) -> Self {
        let partitions = (0..shard_count).map(|_| Partition::default()).collect();
        Self {
            partitions,
            newest: Revision::FIRST,
            held_at: None,
            compacted: Revision(0),
            room_bytes: u64::MAX,
            effects: Vec::new(),
        }
    }

    /// A small store after random operations. Its mark is set, and no history has been discarded.
    pub fn random(rng: &mut Rng, shard_count: usize) -> Self {
        let (mut store, mut generator) = (Self::new(shard_count), Generator::new(rng.u64(..), 6));
        for _ in 0..rng.usize(..24) {
            store.execute(&generator.op(1)).ok();
        }
        store.compacted = Revision(rng.i64(0..=store.newest.0));
        store
    }

    pub fn lend<T>(&mut self, shards: ShardSet, borrower: impl FnOnce(&mut Lent<&mut Partition>) -> T) -> T {
        let shard_count = self.partitions.len();
        let lent = self.partitions.iter_mut().zip(0..).filter(|&(_, shard)| shards.contains(ShardId(shard)));
        let partitions = &mut lent.map(|(partition, _)| partition).collect::<Vec<_>>();
        borrower(&mut Lent { shard_count, shards, partitions })
    }

    pub fn execute(&mut self, op: &Op) -> Result<OpResult, Error> {
        self.effects.clear();
        validate(op, 128)?;
        if needs_steps(op) {
            return self.execute_in_steps(op);
        }
        let mut numbering = self.numbering();
        let mut written = ShardSet::EMPTY;
        let mut effects = Vec::new();
        let shards = shards_of(op, self.partitions.len());
        let outcome = self.lend(shards, |lent| {
            let plan = plan(op, lent, &numbering)?;
            written = plan.written;
            numbering.newest.0 += i64::from(!written.is_empty());
            Ok(plan.apply(op, lent, numbering.newest, &mut effects))
        });
        let affected = effects.iter().map(|&(shard, _)| ShardSet::only(shard)).fold(ShardSet::EMPTY, ShardSet::union);
        assert_eq!(affected, written, "the shards announced are the shards written");
        (self.newest, self.effects) = (numbering.newest, effects);
        outcome
    }

    fn numbering(&self) -> Numbering {
        Numbering { newest: self.newest, compacted: self.compacted, room_bytes: self.room_bytes }
    }

    pub fn context(&self) -> impl Context + use<> {
        self.numbering()
    }

    fn complete(&self, evaluation: &mut Evaluation, op: &Op) -> Result<OpResult, Error> {
        loop {
            if let Some(result) = evaluation.step(op, self, &lease_exists, &mut Budget::of_keys(STEP_KEYS))? {
                return Ok(result);
            }
        }
    }

    fn execute_in_steps(&mut self, op: &Op) -> Result<OpResult, Error> {
        let mut evaluation = Evaluation::of_write(&self.numbering(), Default::default());
        let result = self.complete(&mut evaluation, op)?;
        self.commit(std::mem::take(&mut evaluation.draft().effects));
        Ok(result)
    }

    fn commit(&mut self, effects: Vec<(ShardId, Effect)>) {
        if !effects.is_empty() {
            self.apply(self.newest.next(), &effects);
        }
        self.effects = effects;
    }

    /// Runs an operation that must succeed, and returns the revision after it.
    pub fn run(&mut self, op: Op) -> Revision {
        self.execute(&op).unwrap();
        self.newest
    }

    pub fn read(&mut self, op: &Op, present: Revision) -> Result<OpResult, Error> {
        let compacted = self.compacted;
        if needs_steps(op) {
            return self.complete(&mut Evaluation::of_read(present, compacted), op);
        }
        self.lend(shards_of(op, self.partitions.len()), |lent| read(op, lent, present, compacted))
    }

    pub fn revoke(&mut self, lease: LeaseId) {
        let holders = self.partitions.iter().zip(0..).filter(|(partition, _)| partition.has_leased(lease));
        self.commit(holders.map(|(_, shard)| (ShardId(shard), Effect::DeleteLeased { lease })).collect());
    }

    /// Applies effects as a follower does.
    pub fn apply(&mut self, revision: Revision, effects: &[(ShardId, Effect)]) {
        self.newest = revision;
        for (shard, effect) in effects {
            let (partition, encoded) = (&mut self.partitions[shard.index()], effect.encode());
            let effect = access::<Effect>(&encoded).unwrap();
            while !partition.apply_archived_step(revision, effect, &mut Budget::of_keys(STEP_KEYS)) {}
        }
    }

    pub fn undo_above(&mut self, revision: Revision) {
        self.newest = revision;
        for partition in &mut self.partitions {
            while !partition.undo_step(revision, &mut Budget::of_keys(STEP_KEYS)) {}
        }
    }

    /// Sets the mark and discards everything below it.
    pub fn compact(&mut self, mark: Revision) {
        self.compacted = mark;
        self.partitions.iter_mut().for_each(|partition| assert!(partition.discard_step(mark, usize::MAX)));
    }

    /// Replaces each partition with one loaded from its dump, as a restart or a snapshot does.
    pub fn reload(&mut self, chunk_bytes: usize) {
        for partition in &mut self.partitions {
            let (mut dump, mut loader) = (Dump::new(partition, self.newest), Loader::default());
            while let Some(chunk) = dump.next_chunk(partition, chunk_bytes, Vec::new()) {
                loader.load(&chunk).unwrap();
            }
            *partition = loader.finish();
        }
    }

    pub fn hash(&self, revision: Revision, budget: usize) -> u64 {
        let hash = |partition| {
            let mut hasher = Hasher::new(revision, self.compacted);
            std::iter::repeat_with(|| hasher.step(partition, &mut Budget::of_keys(budget))).flatten().next().unwrap()
        };
        self.partitions.iter().map(hash).fold(0, u64::wrapping_add)
    }

    pub fn size_bytes(&self) -> u64 {
        self.partitions.iter().map(Partition::size_bytes).sum()
    }
}

impl Partitions for Store {
    fn count(&self) -> usize {
        self.partitions.len()
    }

    fn with<T>(&self, shard: ShardId, visit: impl FnOnce(&Partition) -> T) -> T {
        visit(&self.partitions[shard.index()])
    }
}

impl Replica for Store {
    fn shard_count(&self) -> usize {
        self.partitions.len()
    }

    fn present(&self) -> Option<Revision> {
        Some(self.held_at.unwrap_or(self.newest))
    }

    fn compacted(&self) -> Revision {
        self.compacted
    }

    fn inspect(&self, shard: ShardId, visit: &mut dyn FnMut(&Partition)) {
        visit(&self.partitions[shard.index()]);
    }
}

/// Makes operations on a set of keys that share prefixes of every length and hold zero bytes.
pub struct Generator {
    pub rng: Rng,
    keys: Vec<Bytes>,
    /// Operations name revisions around this one.
    pub newest: Revision,
}

impl Generator {
    pub fn new(seed: u64, key_count: usize) -> Self {
        const PARTS: [&[u8]; 8] = [
            b"a",
            b"b",
            b"\0",
            b"\xff",
            b"12345678",
            b"/registry/pods/",
            b"/registry/pods/kube-system/coredns-5d7",
            b"/",
        ];
        let mut rng = Rng::with_seed(seed);
        let mut key = |_| (0..rng.usize(1..6)).flat_map(|_| rng.choice(PARTS).unwrap()).copied().collect();
        let keys = (0..key_count).map(&mut key).collect();
        Self { rng, keys, newest: Revision::FIRST }
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.rng.choice(choices).unwrap()
    }

    fn key(&mut self) -> Bytes {
        self.rng.choice(&self.keys).unwrap().clone()
    }

    pub fn span(&mut self) -> Span {
        match self.rng.u8(..8) {
            0 => Span::all(),
            1 => Span::from_key(self.key()),
            2 | 3 => Span::prefix(self.key()),
            4 | 5 => Span::between(self.key(), self.key()),
            _ => Span::key(self.key()),
        }
    }

    /// A revision near the present, or 0 but for one time in `chances`.
    pub fn revision(&mut self, chances: u32) -> Revision {
        let depth = self.pick([3, 30, 300]);
        Revision(if self.one_in(chances) { (self.newest.0 + 2 - self.rng.i64(0..depth)).max(-2) } else { 0 })
    }

    pub fn range(&mut self) -> Range {
        let mut range = Range {
            span: self.span(),
            limit: self.pick([0, -1, 1, 2, 5, 40, i64::MAX]),
            revision: self.revision(2),
            keys_only: self.one_in(5),
            count_only: self.one_in(8),
            min_mod_revision: self.revision(12),
            max_mod_revision: self.revision(12),
            min_create_revision: self.revision(12),
            max_create_revision: self.revision(12),
            ..Range::default()
        };
        if self.one_in(3) {
            use SortTarget::{Create, Key, Mod, Value, Version};
            range.sort_order = self.pick([SortOrder::None, SortOrder::Ascend, SortOrder::Descend]);
            range.sort_target = self.pick([Key, Key, Version, Create, Mod, Value]);
        }
        range
    }

    fn value(&mut self) -> Bytes {
        self.pick(["", "7", "-12", "9223372036854775807", "text", "a longer text that is not a number"]).into()
    }

    fn lease(&mut self) -> LeaseId {
        LeaseId(self.pick([0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 2, 3, 4]))
    }

    fn compare(&mut self) -> Compare {
        use CompareOperator::{Equal, Greater, Less, NotEqual};
        let targets = [
            CompareTarget::Version(self.rng.i64(0..3)),
            CompareTarget::Create(self.revision(2)),
            CompareTarget::Mod(self.revision(2)),
            CompareTarget::Value(self.value()),
            CompareTarget::Lease(self.lease()),
        ];
        Compare { span: self.span(), operator: self.pick([Equal, Greater, Less, NotEqual]), target: self.pick(targets) }
    }

    fn branch(&mut self, depth: u32) -> Vec<Op> {
        (0..self.rng.usize(..5)).map(|_| self.op(depth)).collect()
    }

    /// An operation with transactions nested at most `depth` deep.
    pub fn op(&mut self, depth: u32) -> Op {
        match self.rng.u8(..20) {
            0..=3 if depth > 0 => {
                let compare = (0..self.rng.usize(..3)).map(|_| self.compare()).collect();
                Op::Txn(Txn { compare, success: self.branch(depth - 1), failure: self.branch(depth - 1) })
            }
            4..=7 => Op::Range(self.range()),
            8 => Op::Add(Add { key: self.key(), delta: self.pick([1, -5, i64::MAX]) }),
            9 | 10 => {
                // Wide deletes are rare enough for the store to fill between them.
                let wide = self.one_in(1 + self.keys.len() as u32 / 10);
                let span = if wide { self.span() } else { Span::key(self.key()) };
                Op::Delete(Delete { span, prev_kv: self.rng.bool() })
            }
            _ => {
                let (ignore_value, ignore_lease) = (self.one_in(20), self.one_in(20));
                let value = if ignore_value { Bytes::new() } else { self.value() };
                let lease = if ignore_lease { LeaseId::NONE } else { self.lease() };
                Op::Put(Put { key: self.key(), value, lease, prev_kv: self.rng.bool(), ignore_value, ignore_lease })
            }
        }
    }
}
