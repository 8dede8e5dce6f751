//! The checks on an operation that need no state, in etcd's order.

use itertools::Itertools;

use super::{Budget, OverlapCheck};
use crate::api::{Error, Expiring, LEASE_TTL_SECONDS_MAX, LeaseId, Op, Put, TTL_MILLISECONDS_MIN, Txn};

/// Up to this many operations, comparing every pair is quicker than sorting them.
const PAIRED_OPS_MAX: usize = 8;

/// The check for overlaps may take this many keys' worth as the request arrives.
const OVERLAP_KEYS_AT_ONCE: usize = 1024;

/// How many compares and operations a request may have, nested ones included. Decoding, numbering and logging each go
/// through them all in one step. At the default limit, every transaction of two levels has fewer.
pub const fn txn_parts_max(txn_ops_max: usize) -> usize {
    txn_ops_max.saturating_mul(256)
}

/// Returns what is left to check of a transaction that is too long to check at once.
#[inline]
pub fn begin_validation(op: &Op, txn_ops_max: usize) -> Result<Option<OverlapCheck>, Error> {
    check_fields(op, txn_ops_max)?;
    match op {
        Op::Txn(txn) if !(is_plainly_disjoint(&txn.success) && is_plainly_disjoint(&txn.failure)) => {
            let mut check = OverlapCheck::new();
            Ok((!check.step(op, &mut Budget::of_keys(OVERLAP_KEYS_AT_ONCE))?).then_some(check))
        }
        _ => Ok(None),
    }
}

/// All the checks. That for overlaps must come out the same in the shortest steps.
#[cfg(any(test, fuzzing))]
pub fn validate(op: &Op, txn_ops_max: usize) -> Result<(), Error> {
    let finish = |mut check: OverlapCheck, step_keys| {
        while !check.step(op, &mut Budget::of_keys(step_keys))? {}
        Ok(())
    };
    check_fields(op, txn_ops_max)?;
    let verdict =
        begin_validation(op, txn_ops_max).and_then(|left| left.map_or(Ok(()), |left| finish(left, usize::MAX)));
    assert_eq!(finish(OverlapCheck::new(), 1), verdict, "{op:?}");
    verdict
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

#[inline]
fn check_fields(op: &Op, txn_ops_max: usize) -> Result<(), Error> {
    check_part(op, txn_ops_max, &mut txn_parts_max(txn_ops_max))
}

fn check_part(op: &Op, txn_ops_max: usize, parts_left: &mut usize) -> Result<(), Error> {
    match op {
        Op::Range(range) => check_key(&range.span.key),
        Op::Put(put) => check_put(put),
        Op::Delete(delete) => check_key(&delete.span.key),
        Op::Add(add) => check_key(&add.key),
        Op::Txn(Txn { compare, success, failure }) => {
            let longest = compare.len().max(success.len()).max(failure.len());
            let left = txn_ops_max.checked_sub(longest).ok_or(Error::TooManyOps)?;
            *parts_left =
                parts_left.checked_sub(compare.len() + success.len() + failure.len()).ok_or(Error::TooManyOps)?;
            compare.iter().try_for_each(|compare| check_key(&compare.span.key))?;
            success.iter().chain(failure).try_for_each(|op| check_part(op, left, parts_left))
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Compare, Range, Span};

    fn full(width: usize, op: &Op) -> Op {
        let (compare, ops) = (vec![Compare::missing("a"); width], vec![op.clone(); width]);
        Op::Txn(Txn { compare, success: ops.clone(), failure: ops })
    }

    #[test]
    fn any_two_levels_fit_and_a_third_can_be_too_much_unless_the_limit_is_raised() {
        let get = Range::new(Span::key("a")).into();
        assert_eq!(check_fields(&full(64, &full(64, &get)), 128), Ok(()));
        let three_levels = full(16, &full(16, &full(16, &get)));
        assert_eq!([128, 256].map(|ops_max| check_fields(&three_levels, ops_max)), [Err(Error::TooManyOps), Ok(())]);
    }
}
