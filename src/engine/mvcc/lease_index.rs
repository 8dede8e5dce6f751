//! The lease index: the newest version of every leased key, by lease and then by key.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ops::Bound;

use super::Garbage;
use crate::api::{KeyValue, LeaseId, Stamp};

/// An entry, and its share of a two-thirds full B-tree node.
const BYTES_PER_ENTRY: u64 = 32;

/// With no version, it is the bound below all of the lease's keys.
struct Entry(LeaseId, Option<KeyValue>);

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        let key = KeyValue::key;
        self.0.cmp(&other.0).then_with(|| self.1.as_ref().map(key).cmp(&other.1.as_ref().map(key)))
    }
}

order_by_cmp!(Entry);

#[derive(Default)]
pub struct LeaseIndex(BTreeSet<Entry>);

impl LeaseIndex {
    pub fn size_bytes(&self) -> u64 {
        self.0.len() as u64 * BYTES_PER_ENTRY
    }

    /// Notes that a key's newest version is now `new`, where it was `old`.
    pub fn replace(&mut self, old: Option<&KeyValue>, new: Option<&KeyValue>) {
        let leased = |kv: &&KeyValue| kv.lease() != LeaseId::NONE;
        if let Some(old) = old.filter(leased).filter(|old| new.is_none_or(|new| new.lease() != old.lease())) {
            self.0.remove(&Entry(old.lease(), Some(old.clone())));
        }
        if let Some(new) = new.filter(leased) {
            self.0.replace(Entry(new.lease(), Some(new.clone())));
        }
    }

    /// Removes the lease's first keys, each only when the iterator comes to it.
    pub fn take(&mut self, lease: LeaseId) -> impl Iterator<Item = KeyValue> {
        let end = lease.0.checked_add(1).map_or(Bound::Unbounded, |next| Bound::Excluded(Entry(LeaseId(next), None)));
        self.0.extract_if((Bound::Included(Entry(lease, None)), end), |_| true).filter_map(|entry| entry.1)
    }

    /// The lease's keys from `from` on, in order.
    pub fn of(&self, lease: LeaseId, from: &[u8]) -> impl Iterator<Item = &KeyValue> + use<'_> {
        let first = Entry(lease, (!from.is_empty()).then(|| KeyValue::new(from, &[], Stamp::default())));
        self.0.range(first..).map_while(move |entry| entry.1.as_ref().filter(|_| entry.0 == lease))
    }

    pub fn discard(self, garbage: &mut Garbage) {
        garbage.add(self.0);
    }
}
