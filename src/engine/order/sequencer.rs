//! Numbers an epoch's changes, and works out how far they are all committed.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};

use crossbeam_utils::CachePadded;

use crate::api::Revision;
use crate::engine::sync::AtomicU128;
use crate::engine::types::{Position, Seq, ShardId};

/// A position that cores share. It is a trait so that a model checker can stand in for the processor.
pub trait PositionCell {
    fn new(position: Position) -> Self;
    fn load(&self) -> Position;
    fn store(&self, position: Position);
    /// Adds both numbers of `count` in one atomic step, and returns the position before.
    fn step(&self, count: Position) -> Position;
    fn fence();
}

/// `seq` and revision in one word, so that they are always taken and read together.
pub struct AtomicPosition(AtomicU128);

fn pack(position: Position) -> u128 {
    u128::from(position.seq.0) << 64 | u128::from(position.revision.0 as u64)
}

fn unpack(word: u128) -> Position {
    Position { seq: Seq((word >> 64) as u64), revision: Revision(word as i64) }
}

impl PositionCell for AtomicPosition {
    fn new(position: Position) -> Self {
        Self(AtomicU128::new(pack(position)))
    }

    fn load(&self) -> Position {
        unpack(self.0.load(Acquire))
    }

    fn store(&self, position: Position) {
        self.0.store(pack(position), Release);
    }

    fn step(&self, count: Position) -> Position {
        unpack(self.0.fetch_add(pack(count), AcqRel))
    }

    fn fence() {
        std::sync::atomic::fence(SeqCst);
    }
}

/// The bound of a shard with nothing uncommitted.
const UNBOUNDED: Position = Position { seq: Seq(u64::MAX), revision: Revision(0) };

/// Invariant: while a shard has a record that is numbered and not committed, its bound is below that record. Only
/// the core that has borrowed a shard writes its bound.
pub struct Sequencer<C = AtomicPosition> {
    newest: CachePadded<C>,
    bounds: Box<[CachePadded<C>]>,
}

impl<C: PositionCell> Sequencer<C> {
    pub fn new(cut: Position, shard_count: usize) -> Self {
        let bounds = (0..shard_count).map(|_| CachePadded::new(C::new(UNBOUNDED))).collect();
        Self { newest: CachePadded::new(C::new(cut)), bounds }
    }

    /// The last position taken.
    pub fn newest(&self) -> Position {
        self.newest.load()
    }

    /// Takes the next position, and returns the one before it.
    pub fn take(&self, unbounded: impl Iterator<Item = ShardId>, changes_keys: bool) -> Position {
        self.take_run(unbounded, Position::default().next(changes_keys))
    }

    /// Takes as many `seq`s and revisions as `count` holds, and returns the position before them. `unbounded` are the
    /// shards to be written that have nothing uncommitted: they get a bound first, or a scan between the two steps
    /// would pass the new records.
    pub fn take_run(&self, unbounded: impl Iterator<Item = ShardId>, count: Position) -> Position {
        for shard in unbounded {
            self.bounds[shard.index()].store(self.newest());
        }
        self.newest.step(count)
    }

    /// Moves the last position taken on to `revision`. The caller took it, and has every shard.
    pub fn skip_to(&self, revision: Revision) {
        self.newest.store(Position { revision, ..self.newest() });
    }

    /// The shard's records are committed up to `bound`, or all of them are.
    pub fn raise_bound(&self, shard: ShardId, bound: Option<Position>) {
        self.bounds[shard.index()].store(bound.unwrap_or(UNBOUNDED));
    }

    /// A position up to which every record is committed. Of all the cores that raise a bound and then call this,
    /// at least one sees every raise.
    pub fn committed(&self) -> Position {
        // Without the fence two shards that commit together can each miss the other, and an ack hangs.
        C::fence();
        // Read first: a record numbered after this read is above the result, and one numbered before has a bound.
        let newest = self.newest();
        self.bounds.iter().map(|bound| bound.load()).fold(newest, Position::min)
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicU64;

    use super::*;

    /// Every modelled change moves the revision, so the `seq` alone stands for the position.
    struct Modelled(AtomicU64);

    fn position(seq: u64) -> Position {
        Position { seq: Seq(seq), revision: Revision(seq as i64) }
    }

    impl PositionCell for Modelled {
        fn new(position: Position) -> Self {
            Self(AtomicU64::new(position.seq.0))
        }

        fn load(&self) -> Position {
            position(self.0.load(Acquire))
        }

        fn store(&self, position: Position) {
            self.0.store(position.seq.0, Release);
        }

        fn step(&self, count: Position) -> Position {
            position(self.0.fetch_add(count.seq.0, AcqRel))
        }

        fn fence() {
            loom::sync::atomic::fence(SeqCst);
        }
    }

    fn write(sequencer: &Sequencer<Modelled>, shard: u8) -> Position {
        sequencer.take([ShardId(shard)].into_iter(), true).next(true)
    }

    fn commit(sequencer: &Sequencer<Modelled>, shard: u8) -> Position {
        sequencer.raise_bound(ShardId(shard), None);
        sequencer.committed()
    }

    fn write_and_commit(sequencer: &Sequencer<Modelled>, shard: u8) -> Position {
        write(sequencer, shard);
        commit(sequencer, shard)
    }

    /// Runs each closure on its own modelled core, in every interleaving.
    fn race(
        first: fn(&Sequencer<Modelled>) -> Position,
        second: fn(&Sequencer<Modelled>) -> Position,
        check: fn(Position, Position),
    ) {
        loom::model(move || {
            let sequencer = Arc::new(Sequencer::new(position(0), 2));
            let shared = sequencer.clone();
            let other = loom::thread::spawn(move || first(&shared));
            let own = second(&sequencer);
            check(other.join().unwrap(), own);
        });
    }

    #[test]
    fn the_frontier_never_passes_an_uncommitted_record() {
        race(
            |sequencer| write(sequencer, 0),
            |sequencer| write_and_commit(sequencer, 1),
            |uncommitted, frontier| assert!(frontier < uncommitted),
        );
    }

    #[test]
    fn of_two_shards_committing_together_one_sees_both() {
        race(
            |sequencer| write_and_commit(sequencer, 0),
            |sequencer| write_and_commit(sequencer, 1),
            |first, second| assert_eq!(first.max(second), position(2)),
        );
    }

    #[test]
    fn a_change_to_no_key_takes_no_revision() {
        let sequencer = Sequencer::<AtomicPosition>::new(Position::ORIGIN, 1);
        sequencer.take(std::iter::empty(), false);
        sequencer.take(std::iter::empty(), true);
        assert_eq!(sequencer.newest(), Position { seq: Seq(2), revision: Revision(2) });
    }
}
