//! Finds a key that a transaction may store twice, or store and delete. Nested transactions can hold a hundred
//! thousand operations between them, so this goes in steps.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use bytes::Bytes;

use super::Budget;
use crate::api::{Add, Error, Op, Put, Span, Txn};

/// A branch is gone through once for each of these, in this order. So, as in etcd, a nested transaction may delete a
/// key that an earlier nested one stores.
const PASSES: usize = 3;
const DELETES: usize = 0;
const NESTED: usize = 1;
const STORES: usize = 2;

/// How far the check has got. Every step must be given the same transaction.
pub struct OverlapCheck {
    /// The first stands for the request, and each other for a branch that has been begun.
    frames: Vec<Frame>,
}

#[derive(Default)]
struct Frame {
    /// Over all passes.
    visits: usize,
    writes: Writes,
    /// Of the branches of the nested transaction that is being visited.
    nested: Vec<Writes>,
}

/// What a branch may write, on any path through it.
#[derive(Default)]
struct Writes {
    stored: BTreeSet<Bytes>,
    /// Spans that do not overlap, by their start.
    deleted: BTreeMap<Bytes, Reach>,
}

/// Where a span ends: below the key, or just after it if the flag is set.
type Reach = (Bytes, bool);

fn is_below(key: &[u8], (end, is_included): &Reach) -> bool {
    (key, false) < (&end[..], *is_included)
}

impl OverlapCheck {
    pub(super) fn new() -> Self {
        Self { frames: vec![Frame::default()] }
    }

    /// True once the transaction has passed.
    pub fn step(&mut self, op: &Op, budget: &mut Budget) -> Result<bool, Error> {
        if let Op::Txn(txn) = op { self.branches(txn, 0, budget) } else { Ok(true) }
    }

    /// True once the frame at `depth` has the writes of both branches.
    fn branches(&mut self, txn: &Txn, depth: usize, budget: &mut Budget) -> Result<bool, Error> {
        while let Some(ops) = [&txn.success, &txn.failure].get(self.frames[depth].nested.len()) {
            let Some(writes) = self.branch(ops, depth + 1, budget)? else { return Ok(false) };
            self.frames[depth].nested.push(writes);
        }
        Ok(true)
    }

    fn branch(&mut self, ops: &[Op], depth: usize, budget: &mut Budget) -> Result<Option<Writes>, Error> {
        if self.frames.len() == depth {
            self.frames.push(Frame::default());
        }
        for visit in self.frames[depth].visits..PASSES * ops.len() {
            self.frames[depth].visits = visit;
            match (visit / ops.len(), &ops[visit % ops.len()]) {
                _ if budget.is_spent() => return Ok(None),
                (DELETES, Op::Delete(delete)) => self.frames[depth].writes.delete_span(&delete.span),
                (NESTED, Op::Txn(txn)) => {
                    let is_done = self.branches(txn, depth, budget)? && self.frames[depth].take_nested(budget)?;
                    if !is_done {
                        return Ok(None);
                    }
                }
                (STORES, Op::Put(Put { key, .. }) | Op::Add(Add { key, .. })) => {
                    self.frames[depth].writes.store(key.clone())?;
                }
                _ => {}
            }
            budget.spend(1, 0);
        }
        Ok(self.frames.pop().map(|frame| frame.writes))
    }
}

impl Frame {
    /// True once the nested transaction's writes are all among its own.
    fn take_nested(&mut self, budget: &mut Budget) -> Result<bool, Error> {
        let [success, failure] = &mut self.nested[..] else { unreachable!("a transaction has two branches") };
        while !budget.is_spent() {
            if let Some(key) = success.stored.pop_first().or_else(|| failure.stored.pop_first()) {
                // Only one of the branches runs.
                failure.stored.remove(&key);
                self.writes.store(key)?;
            } else if let Some((start, reach)) = success.deleted.pop_first().or_else(|| failure.deleted.pop_first()) {
                self.writes.delete(start, reach);
            } else {
                self.nested.clear();
                return Ok(true);
            }
            budget.spend(1, 0);
        }
        Ok(false)
    }
}

impl Writes {
    fn store(&mut self, key: Bytes) -> Result<(), Error> {
        if self.covering(&key).is_none() && self.stored.insert(key) { Ok(()) } else { Err(Error::DuplicateKey) }
    }

    /// The start of the deleted span that holds `key`.
    fn covering(&self, key: &Bytes) -> Option<&Bytes> {
        let (start, reach) = self.deleted.range::<Bytes, _>(..=key).next_back()?;
        is_below(key, reach).then_some(start)
    }

    /// As in etcd, an open-ended delete doesn't count.
    fn delete_span(&mut self, span: &Span) {
        match span.end_bound() {
            Included(_) => self.delete(span.key.clone(), (span.key.clone(), true)),
            Excluded(_) if !span.is_empty() => self.delete(span.key.clone(), (span.end.clone(), false)),
            Excluded(_) | Unbounded => {}
        }
    }

    fn delete(&mut self, start: Bytes, mut reach: Reach) {
        let start = self.covering(&start).cloned().unwrap_or(start);
        while let Some((next, _)) = self.deleted.range::<Bytes, _>(&start..).next()
            && is_below(next, &reach)
        {
            reach = reach.max(self.deleted.remove(&next.clone()).expect("it was just found"));
        }
        self.deleted.insert(start, reach);
    }
}
