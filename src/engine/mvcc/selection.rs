//! A range's filters, sort, limit and `keys_only`, applied one key at a time so that no step has much to do.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use super::allowance::result_bytes;
use super::budget::meter;
use super::key_index::Direction;
use super::{Budget, Garbage};
use crate::api::{KeyValue, LeaseId, Range, RangeResult, Revision, SortOrder, SortTarget, Stamp};

/// A page of up to this many keys gets its room at once.
const RESERVED_KEYS_MAX: usize = 1024;

struct ByValue(KeyValue);

impl Ord for ByValue {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.value().cmp(other.0.value())
    }
}

order_by_cmp!(ByValue);

/// Where a key sorts. The keys of one range all have the same variant.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Number(i64),
    Value(ByValue),
    DescendingValue(Reverse<ByValue>),
}

/// `None` if the range is sorted by key, which the walk sees to.
fn rank(range: &Range, kv: &KeyValue) -> Option<Rank> {
    let descending = range.sort_order == SortOrder::Descend;
    let number = |number: i64| Rank::Number(if descending { !number } else { number });
    Some(match range.sort_target {
        SortTarget::Key => return None,
        SortTarget::Version => number(kv.version()),
        SortTarget::Create => number(kv.create_revision().0),
        SortTarget::Mod => number(kv.mod_revision().0),
        SortTarget::Value if descending => Rank::DescendingValue(Reverse(ByValue(kv.clone()))),
        SortTarget::Value => Rank::Value(ByValue(kv.clone())),
    })
}

fn passes_filters(range: &Range, kv: &KeyValue) -> bool {
    let within = |revision, min: Revision, max: Revision| min <= revision && (max.0 == 0 || revision <= max);
    within(kv.mod_revision(), range.min_mod_revision, range.max_mod_revision)
        && within(kv.create_revision(), range.min_create_revision, range.max_create_revision)
}

#[inline]
fn as_returned(range: &Range, kv: KeyValue) -> KeyValue {
    if !range.keys_only {
        return kv;
    }
    // As in etcd 3.7, which reads the lease only when it has to read the value.
    let lease = if range.sort_target == SortTarget::Value { kv.lease() } else { LeaseId::NONE };
    KeyValue::new(kv.key(), &[], Stamp { lease, ..kv.stamp() })
}

/// The result of a range of one key, which is `kv` if it is live.
#[inline]
pub fn select_key(range: &Range, kv: Option<&KeyValue>) -> RangeResult {
    let returned = kv.filter(|kv| !range.count_only && passes_filters(range, kv));
    let kvs = returned.map_or_else(Vec::new, |kv| vec![as_returned(range, kv.clone())]);
    RangeResult { kvs, more: false, count: kv.is_some().into() }
}

/// The keys chosen so far. It never holds more than the limit.
pub struct Selection {
    pub direction: Direction,
    limit: usize,
    /// How many keys have passed the filters, and how many settle the result.
    passed: usize,
    enough: usize,
    by_key: Vec<KeyValue>,
    /// Ties go by the order of arrival, which is by key, so that the answer does not depend on the shards.
    by_rank: BTreeMap<(Rank, usize), KeyValue>,
    pub result_bytes: u64,
}

impl Selection {
    pub fn new(range: &Range) -> Self {
        let limit = usize::try_from(range.limit).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        let by_key = range.sort_target == SortTarget::Key;
        let descending = by_key && range.sort_order == SortOrder::Descend;
        let filters =
            [range.min_mod_revision, range.max_mod_revision, range.min_create_revision, range.max_create_revision];
        // Given a target but no order and no filter, etcd sorts only the first `limit + 1` keys.
        let sorts_all = !by_key && (range.sort_order != SortOrder::None || filters != [Revision(0); 4]);
        let enough = match (range.count_only, sorts_all) {
            (true, _) => 0,
            (false, true) => usize::MAX,
            (false, false) => limit.saturating_add(1),
        };
        let direction = if descending { Direction::Descending } else { Direction::Ascending };
        Self { direction, limit, passed: 0, enough, by_key: Vec::new(), by_rank: BTreeMap::new(), result_bytes: 0 }
    }

    /// How many more keys it can use.
    pub fn wanted(&self) -> usize {
        self.enough - self.passed
    }

    /// Takes the next key in [`Selection::direction`], while it wants any.
    #[inline]
    pub fn offer(&mut self, range: &Range, kv: KeyValue, budget: &mut Budget) {
        budget.spend(0, kv.key().len());
        if !passes_filters(range, &kv) {
            return;
        }
        self.passed += 1;
        match rank(range, &kv) {
            Some(rank) => {
                meter::touch();
                // Finding its place compares a value with several others.
                let compares = (self.by_rank.len() + 2).ilog2() as usize;
                budget.spend(1, if range.sort_target == SortTarget::Value { compares * kv.value().len() } else { 0 });
                self.offer_ranked(range, kv, (rank, self.passed));
            }
            None if self.passed > self.limit => {}
            None => {
                if self.passed == 1 && self.limit <= RESERVED_KEYS_MAX {
                    self.by_key.reserve_exact(self.limit);
                }
                let kv = as_returned(range, kv);
                self.result_bytes += result_bytes(&kv);
                self.by_key.push(kv);
            }
        }
    }

    fn offer_ranked(&mut self, range: &Range, kv: KeyValue, rank: (Rank, usize)) {
        if self.passed > self.limit {
            let Some(displaced) = self.by_rank.last_entry().filter(|last| rank < *last.key()) else { return };
            self.result_bytes -= result_bytes(&displaced.remove());
        }
        let kv = as_returned(range, kv);
        self.result_bytes += result_bytes(&kv);
        self.by_rank.insert(rank, kv);
    }

    /// Lists the sorted keys, once no more are offered. True when all are listed.
    pub fn finish(&mut self, budget: &mut Budget) -> bool {
        self.by_key.reserve_exact(self.by_rank.len());
        while !budget.is_spent()
            && let Some((_, kv)) = self.by_rank.pop_first()
        {
            meter::touch();
            budget.spend(1, 0);
            self.by_key.push(kv);
        }
        self.by_rank.is_empty()
    }

    /// The keys, and whether the limit cut any.
    pub fn into_keys(self) -> (Vec<KeyValue>, bool) {
        assert!(self.by_rank.is_empty(), "a selection is finished first");
        (self.by_key, self.passed > self.limit)
    }

    pub fn discard(self, garbage: &mut Garbage) {
        garbage.add(self.by_key);
        garbage.add(self.by_rank);
    }
}
