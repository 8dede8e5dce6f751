//! Where a new epoch starts.

use std::collections::VecDeque;

use crate::engine::types::{Position, ShardSet};

/// The records in one shard's log that are neither voided nor below a frontier that the shard has seen stated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    stated: Position,
    /// In `seq` order.
    records: VecDeque<(Position, ShardSet)>,
}

impl Ledger {
    pub fn record(&mut self, position: Position, shards: ShardSet) {
        if position > self.stated {
            assert!(self.records.back().is_none_or(|(last, _)| last.seq < position.seq), "records are in seq order");
            self.records.push_back((position, shards));
        }
    }

    /// Notes a frontier that a primary published. A `Begin`'s cut is not one: its epoch may never have opened.
    pub fn state(&mut self, frontier: Position) {
        self.stated = self.stated.max(frontier);
        let passed = self.records.partition_point(|(position, _)| position.seq <= self.stated.seq);
        self.records.drain(..passed);
    }

    pub fn void_above(&mut self, cut: Position) {
        self.records.truncate(self.records.partition_point(|(position, _)| position.seq <= cut.seq));
    }
}

/// The end of the longest run of records, after the highest stated frontier, that are present in every shard they
/// name. `ledgers` has one for each shard, in order.
pub fn cut(ledgers: &[&Ledger]) -> Position {
    let mut cut = ledgers.iter().map(|ledger| ledger.stated).max().expect("there is a shard");
    let mut rests: Vec<_> = ledgers
        .iter()
        .map(|ledger| ledger.records.iter().skip_while(move |(position, _)| position.seq <= cut.seq).peekable())
        .collect();
    loop {
        let wanted = cut.next(false).seq;
        let mut parts = rests.iter_mut().filter_map(|rest| rest.next_if(|(position, _)| position.seq == wanted));
        let Some(first @ (position, shards)) = parts.next() else { return cut };
        let others = parts.inspect(|part| assert_eq!(*part, first, "one seq names one request")).count();
        if others + 1 < shards.len() {
            return cut;
        }
        cut = *position;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Revision;
    use crate::engine::types::{Seq, ShardId};

    const A: ShardSet = ShardSet::only(ShardId(0));
    const B: ShardSet = ShardSet::only(ShardId(1));
    const BOTH: ShardSet = A.union(B);

    fn at(seq: u64) -> Position {
        Position { seq: Seq(seq), revision: Revision(seq as i64) }
    }

    fn ledger(stated: u64, records: &[(u64, ShardSet)]) -> Ledger {
        let mut ledger = Ledger::default();
        records.iter().for_each(|(seq, shards)| ledger.record(at(*seq), *shards));
        ledger.state(at(stated));
        ledger
    }

    #[test]
    fn the_cut_stops_at_a_hole() {
        assert_eq!(cut(&[&ledger(0, &[(1, A), (4, A)]), &ledger(0, &[(2, B)])]), at(2));
    }

    #[test]
    fn a_transaction_that_one_shard_lacks_is_cut_whole() {
        assert_eq!(cut(&[&ledger(0, &[(1, BOTH), (2, BOTH), (3, A)]), &ledger(0, &[(1, BOTH)])]), at(1));
    }

    #[test]
    fn the_cut_starts_at_the_highest_stated_frontier() {
        assert_eq!(cut(&[&ledger(5, &[]), &ledger(1, &[(3, BOTH), (6, B)])]), at(6));
    }

    #[test]
    fn a_voided_record_is_not_present() {
        let mut voided = ledger(0, &[(1, A), (2, A)]);
        voided.void_above(at(1));
        assert_eq!(cut(&[&voided, &ledger(0, &[(3, B)])]), at(1));
    }
}
