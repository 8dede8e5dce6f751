//! Stores of 1, 2 and 7 shards, and a follower of the last, must answer exactly as the one-map model does.

use itertools::Itertools;

use crate::api::{Error, Event, LeaseId, Op, OpResult, Range, Revision, Span};
use crate::engine::mvcc::{Budget, Dump, Evaluation, Garbage, LeasedKeys, Loader, Partition, Recheck, validate};
use crate::testing::fixture::{Generator, Store, lease_exists, txn};
use crate::testing::model::Model;

const SHARD_COUNTS: [usize; 4] = [1, 2, 7, 7];

struct World {
    random: Generator,
    model: Model,
    /// The last one only applies the effects of the one before it.
    stores: [Store; 4],
}

impl World {
    fn between(&mut self, low: Revision, high: Revision) -> Revision {
        Revision(self.random.rng.i64(low.0.max(1)..=high.0))
    }

    fn held_revision(&mut self) -> Revision {
        self.between(self.model.compacted(), self.model.revision())
    }

    fn replicate(&mut self) {
        let [.., primary, follower] = &mut self.stores;
        follower.apply(primary.newest, &primary.effects);
        self.random.newest = self.model.revision();
        assert!(self.stores.iter().all(|store| store.newest == self.model.revision()));
    }

    fn operate(&mut self) {
        let op = self.random.op(2);
        _ = self.execute(&op);
    }

    fn execute(&mut self, op: &Op) -> Result<OpResult, Error> {
        let expected = validate(op, 128).and_then(|()| self.model.execute(op, &lease_exists));
        for store in &mut self.stores[..3] {
            assert_eq!(store.execute(op), expected, "{op:?}");
        }
        self.replicate();
        if op.is_read_only() {
            assert_eq!(self.stores[3].read(op, self.model.revision()), expected, "{op:?}");
        }
        expected
    }

    fn revoke(&mut self) {
        let lease = LeaseId(self.random.rng.i64(1..=3));
        let live = self.model.live(&Span::all(), self.model.revision());
        let leased = live.iter().filter(|kv| kv.lease() == lease).map(|kv| kv.key()).collect_vec();
        for store in &self.stores {
            assert_eq!(
                store.partitions.iter().flat_map(|partition| partition.leased_keys(lease, &[])).sorted().collect_vec(),
                leased
            );
        }
        self.model.delete_leased(lease);
        self.stores[..3].iter_mut().for_each(|store| store.revoke(lease));
        self.replicate();
    }

    /// Undoes a few revisions, but none at or below `floor`.
    fn undo(&mut self, floor: Revision) {
        let revision = self.between(floor.max(Revision(self.model.revision().0 - 20)), self.model.revision());
        self.model.move_to(revision);
        self.stores.iter_mut().for_each(|store| store.undo_above(revision));
    }

    fn compact(&mut self) {
        let mark = self.held_revision();
        self.model.compact(mark);
        self.stores.iter_mut().for_each(|store| store.compacted = mark);
    }

    /// Leaves the partitions at different stages of discarding.
    fn discard(&mut self) {
        for partition in self.stores.iter_mut().flat_map(|store| &mut store.partitions) {
            if self.random.rng.bool() {
                partition.discard_step(self.model.compacted(), self.random.rng.usize(..200));
            }
        }
    }

    /// What goes on between the steps of a long read at `revision`.
    fn disturb(&mut self, revision: Revision) {
        if self.random.one_in(4) {
            self.operate();
        } else if self.random.one_in(20) {
            self.undo(revision);
        }
    }

    fn scan(&mut self) {
        let present = self.held_revision();
        let range = self.random.range();
        let expected =
            if range.revision > present { Err(Error::FutureRevision) } else { self.model.range(&range, present) };
        let which = self.random.rng.usize(..SHARD_COUNTS.len());
        assert_eq!(self.stores[which].read(&Op::Range(range.clone()), present), expected.clone().map(OpResult::Range));
        let (op, mut evaluation) = (Op::Range(range), Evaluation::of_read(present, self.model.compacted()));
        let scanned =
            self.in_steps(present, |world, budget| evaluation.step(&op, &world.stores[which], &|_| false, budget));
        assert_eq!(scanned, expected.map(OpResult::Range), "{op:?}");
    }

    /// Takes small steps at `revision` until one has the result, and disturbs the stores in between.
    fn in_steps<T>(
        &mut self,
        revision: Revision,
        mut step: impl FnMut(&Self, &mut Budget) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        loop {
            let keys = self.random.rng.usize(..12);
            if let Some(result) = step(self, &mut Budget::of_keys(keys))? {
                return Ok(result);
            }
            self.disturb(revision);
        }
    }

    /// A draft must be the model's answer at its own revision, and at any later one unless it is known to conflict.
    fn draft(&mut self) {
        let op = txn((0..self.random.rng.usize(1..4)).map(|_| self.random.op(1)).collect_vec());
        if validate(&op, 128).is_err() {
            return;
        }
        let (which, drafted) = (self.random.rng.usize(..3), self.model.revision());
        let expected = self.model.execute(&op, &lease_exists);
        self.model.move_to(drafted);
        let context = self.stores[which].context();
        let mut evaluation = Evaluation::of_write(&context, Default::default());
        let mut result =
            self.in_steps(drafted, |world, budget| evaluation.step(&op, &world.stores[which], &lease_exists, budget));
        assert_eq!(result, expected, "{op:?}");
        assert!(evaluation.draft().fits(&context), "it would be drafted again for ever: {op:?}");

        (0..self.random.rng.u8(..3)).for_each(|_| self.operate());
        let (draft, store) = (evaluation.draft(), &self.stores[which]);
        let mut verdicts = std::iter::repeat_with(|| draft.recheck(store, &mut Budget::of_keys(2)));
        if verdicts.find(|verdict| *verdict != Recheck::Unfinished) == Some(Recheck::Conflict)
            || !draft.fits(&store.context())
        {
            return;
        }
        if let Some((mut restamping, result)) = draft.restamping(store.newest.next()).zip(result.as_mut().ok()) {
            while !restamping.step(result, &mut Budget::of_keys(2)) {}
        }
        assert_eq!(result, self.execute(&op), "{op:?}");
        assert!(result.is_err() || draft.effects == self.stores[which].effects, "{op:?}");
    }

    fn list_leased(&mut self) {
        let (lease, revision) = (LeaseId(self.random.rng.i64(1..=3)), self.model.revision());
        let (mut listing, live) = (LeasedKeys::new(lease, revision), self.model.live(&Span::all(), revision));
        let listed = loop {
            if let Some(keys) = listing.step(&self.stores[1], &mut Budget::of_keys(2)).unwrap() {
                break keys;
            }
            self.operate();
        };
        assert_eq!(listed, live.iter().filter(|kv| kv.lease() == lease).map(|kv| kv.key()).collect_vec());
    }

    /// Dumps one partition while it changes, and swaps the loaded copy in.
    fn dump_and_load(&mut self) {
        let which = self.random.rng.usize(..SHARD_COUNTS.len());
        let shard = self.random.rng.usize(..SHARD_COUNTS[which]);
        let revision = self.model.revision();
        let (mut dump, mut loader) = (Dump::new(&self.stores[which].partitions[shard], revision), Loader::default());
        let chunk_bytes = self.random.rng.usize(..4000);
        while let Some(chunk) = dump.next_chunk(&self.stores[which].partitions[shard], chunk_bytes, vec![9]) {
            loader.load(&chunk[1..]).unwrap();
            self.disturb(revision);
        }
        self.model.move_to(revision);
        self.stores.iter_mut().for_each(|store| store.undo_above(revision));
        let (loaded, dumped) = (loader.finish(), &mut self.stores[which].partitions[shard]);
        assert_eq!(loaded.discarded(), dumped.discarded());
        let garbage = &mut Garbage::default();
        std::mem::replace(dumped, loaded).discard(garbage);
        while !garbage.is_empty() {
            garbage.step(&mut Budget::of_keys(1));
        }
    }

    fn compare_wholly(&mut self) {
        let (revision, compacted, newest) = (self.held_revision(), self.model.compacted(), self.model.revision());
        let everything = Range { span: Span::all(), revision, ..Range::default() };
        let contents = self.model.range(&everything, newest).map(OpResult::Range);
        let mut events = self.model.events(&Span::all(), compacted, newest);
        events.iter_mut().filter(|event| event.kv.mod_revision() == compacted).for_each(|event| event.prev_kv = None);
        let key_count = self.model.live(&Span::all(), newest).len() as u64;
        for store in &mut self.stores {
            assert_eq!(store.read(&Op::Range(everything.clone()), newest), contents);
            assert_eq!(store.partitions.iter().map(Partition::key_count).sum::<u64>(), key_count);
            let changes = store.partitions.iter().flat_map(|partition| partition.changes(compacted, 0));
            let listed: Vec<Event> = changes.sorted_by_key(|c| c.order()).map(|c| c.to_event(compacted)).collect();
            assert_eq!(listed, events);
        }
        assert!(self.stores.iter().map(|store| store.hash(revision, self.random.rng.usize(..50))).all_equal());
    }

    /// With every key deleted and all history discarded, no byte may still be counted.
    fn empty(&mut self) {
        for store in &mut self.stores {
            let deleted = store.run(crate::testing::fixture::delete(Span::all()));
            store.compact(deleted.next());
            assert_eq!(store.size_bytes(), 0);
        }
    }
}

fn run(seed: u64, key_count: usize, steps: usize) {
    println!("seed {seed}");
    let stores = SHARD_COUNTS.map(Store::new);
    let mut world = World { random: Generator::new(seed, key_count), model: Model::default(), stores };
    for _ in 0..steps {
        match world.random.rng.u8(..200) {
            0 => world.revoke(),
            1 => world.undo(world.model.compacted()),
            2 | 3 => world.compact(),
            4..=9 => world.discard(),
            10..=17 => world.scan(),
            22..=37 => world.draft(),
            38 => world.list_leased(),
            18 | 19 => world.dump_and_load(),
            20 | 21 => world.compare_wholly(),
            _ => world.operate(),
        }
    }
    world.compare_wholly();
    world.empty();
}

#[test]
fn few_keys_with_long_histories() {
    (0..24).for_each(|seed| run(seed, 3 + seed as usize, 600));
}

#[test]
fn many_keys_in_deep_trees() {
    (100..103).for_each(|seed| run(seed, 700, 2500));
}
