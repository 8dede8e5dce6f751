//! The checks on an operation that need no state, in etcd's order.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use itertools::Itertools;

use crate::api::{Error, Expiring, LEASE_TTL_SECONDS_MAX, LeaseId, Op, Put, Span, TTL_MILLISECONDS_MIN, Txn};

/// Up to this many operations, comparing every pair is quicker than sorting them.
const PAIRED_OPS_MAX: usize = 8;

pub fn validate(op: &Op, txn_ops_max: usize) -> Result<(), Error> {
    check_fields(op, txn_ops_max)?;
    if let Op::Txn(txn) = op {
        for branch in [&txn.success, &txn.failure] {
            if !is_plainly_disjoint(branch) {
                Writes::of(branch)?;
            }
        }
    }
    Ok(())
}

pub fn validate_expiring(Expiring { write, ttl_milliseconds }: &Expiring) -> Result<(), Error> {
    match write {
        Op::Put(put) if put.lease != LeaseId::NONE || put.ignore_lease => Err(Error::LeaseProvided),
        Op::Put(_) | Op::Add(_) if *ttl_milliseconds < TTL_MILLISECONDS_MIN => Err(Error::TtlTooShort),
        Op::Put(_) | Op::Add(_) if *ttl_milliseconds > LEASE_TTL_SECONDS_MAX as u64 * 1000 => {
            Err(Error::LeaseTtlTooLarge)
        }
        Op::Put(_) | Op::Add(_) => check_fields(write, 0),
        _ => Err(Error::Unsupported),
    }
}

/// Settles the commonest branches with no allocation: a lone operation, or a few puts of different keys.
fn is_plainly_disjoint(branch: &[Op]) -> bool {
    let differ =
        |(left, right): (&Op, &Op)| matches!((left, right), (Op::Put(left), Op::Put(right)) if left.key != right.key);
    match branch {
        [only] => !matches!(only, Op::Txn(_)),
        _ => branch.len() <= PAIRED_OPS_MAX && branch.iter().tuple_combinations().all(differ),
    }
}

fn check_fields(op: &Op, txn_ops_max: usize) -> Result<(), Error> {
    match op {
        Op::Range(range) => check_key(&range.span.key),
        Op::Put(put) => check_put(put),
        Op::Delete(delete) => check_key(&delete.span.key),
        Op::Add(add) => check_key(&add.key),
        Op::Txn(Txn { compare, success, failure }) => {
            let longest = compare.len().max(success.len()).max(failure.len());
            let left = txn_ops_max.checked_sub(longest).ok_or(Error::TooManyOps)?;
            compare.iter().try_for_each(|compare| check_key(&compare.span.key))?;
            success.iter().chain(failure).try_for_each(|op| check_fields(op, left))
        }
    }
}

fn check_key(key: &[u8]) -> Result<(), Error> {
    if key.is_empty() { Err(Error::EmptyKey) } else { Ok(()) }
}

fn check_put(put: &Put) -> Result<(), Error> {
    check_key(&put.key)?;
    if put.ignore_value && !put.value.is_empty() {
        return Err(Error::ValueProvided);
    }
    if put.ignore_lease && put.lease != LeaseId::NONE {
        return Err(Error::LeaseProvided);
    }
    Ok(())
}

/// What a branch may write, on any path through it.
#[derive(Default)]
struct Writes<'a> {
    stored: BTreeSet<&'a [u8]>,
    /// Spans that do not overlap, by their start.
    deleted: BTreeMap<&'a [u8], Reach<'a>>,
}

/// Where a span ends: below the key, or just after it if the flag is set.
type Reach<'a> = (&'a [u8], bool);

impl<'a> Writes<'a> {
    /// Fails if a key may be stored twice, or stored and deleted. As in etcd, two things pass: an open-ended delete,
    /// and a delete in a nested transaction of a key that an earlier nested one stores.
    fn of(branch: &'a [Op]) -> Result<Self, Error> {
        let mut writes = Self::default();
        for op in branch {
            if let Op::Delete(delete) = op {
                writes.delete_span(&delete.span);
            }
        }
        for op in branch {
            if let Op::Txn(txn) = op {
                let (success, failure) = (Self::of(&txn.success)?, Self::of(&txn.failure)?);
                success.stored.union(&failure.stored).try_for_each(|key| writes.store(key))?;
                for (start, reach) in success.deleted.into_iter().chain(failure.deleted) {
                    writes.delete(start, reach);
                }
            }
        }
        for op in branch {
            match op {
                Op::Put(put) => writes.store(&put.key)?,
                Op::Add(add) => writes.store(&add.key)?,
                Op::Range(_) | Op::Delete(_) | Op::Txn(_) => {}
            }
        }
        Ok(writes)
    }

    fn store(&mut self, key: &'a [u8]) -> Result<(), Error> {
        if self.covering(key).is_none() && self.stored.insert(key) { Ok(()) } else { Err(Error::DuplicateKey) }
    }

    /// The start of the deleted span that holds `key`.
    fn covering(&self, key: &'a [u8]) -> Option<&'a [u8]> {
        let (&start, &reach) = self.deleted.range::<&[u8], _>(..=key).next_back()?;
        ((key, false) < reach).then_some(start)
    }

    fn delete_span(&mut self, span: &'a Span) {
        match span.end_bound() {
            Bound::Included(key) => self.delete(key, (key, true)),
            Bound::Excluded(end) if !span.is_empty() => self.delete(&span.key, (end, false)),
            Bound::Excluded(_) | Bound::Unbounded => {}
        }
    }

    fn delete(&mut self, start: &'a [u8], mut reach: Reach<'a>) {
        let start = self.covering(start).unwrap_or(start);
        while let Some((&next, &next_reach)) = self.deleted.range::<&[u8], _>(start..).next()
            && (next, false) < reach
        {
            self.deleted.remove(next);
            reach = reach.max(next_reach);
        }
        self.deleted.insert(start, reach);
    }
}
