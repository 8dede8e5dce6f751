//! The store as one naive map, written to be plainly right. Tests and the simulator compare the real one with it.

use std::collections::BTreeMap;

use crate::api::{
    AddResult, Compare, CompareOperator, CompareTarget, DeleteResult, Error, Event, KeyValue, LeaseId, Op, OpResult,
    Put, PutResult, Range, RangeResult, Revision, SortOrder, SortTarget, Span, Stamp, TxnResult, TxnStep,
};

/// It forgets nothing: compaction only moves a mark.
#[derive(Clone, Debug)]
pub struct Model {
    versions: BTreeMap<Vec<u8>, Vec<KeyValue>>,
    changes: Vec<KeyValue>,
    revision: Revision,
    compacted: Revision,
}

impl Default for Model {
    fn default() -> Self {
        Self { versions: BTreeMap::new(), changes: Vec::new(), revision: Revision::FIRST, compacted: Revision(0) }
    }
}

impl Model {
    pub fn revision(&self) -> Revision {
        self.revision
    }

    pub fn compacted(&self) -> Revision {
        self.compacted
    }

    pub fn compact(&mut self, mark: Revision) {
        self.compacted = mark;
    }

    /// Makes `revision` the present, undoing every change above it.
    pub fn move_to(&mut self, revision: Revision) {
        while let Some(undone) = self.changes.pop_if(|kv| kv.mod_revision() > revision) {
            self.versions.get_mut(undone.key()).and_then(Vec::pop);
        }
        self.revision = revision;
    }

    /// The span's keys as they were at `revision`, in order.
    pub fn live(&self, span: &Span, revision: Revision) -> Vec<KeyValue> {
        let within = self.versions.range(span.key.to_vec()..).take_while(|(key, _)| span.contains(key));
        let seen = within.filter_map(|(_, versions)| versions.iter().rfind(|kv| kv.mod_revision() <= revision));
        seen.filter(|kv| !kv.is_deletion()).cloned().collect()
    }

    fn get(&self, key: &[u8], revision: Revision) -> Option<KeyValue> {
        self.live(&Span::key(key.to_vec()), revision).pop()
    }

    /// The span's events in the revisions `from..=to`, each with the `prev_kv` it has when nothing is compacted.
    pub fn events(&self, span: &Span, from: Revision, to: Revision) -> Vec<Event> {
        let later = &self.changes[self.changes.partition_point(|kv| kv.mod_revision() < from)..];
        let event = |kv: &KeyValue| {
            let prev_kv = self.get(kv.key(), kv.mod_revision().previous()).filter(|_| kv.version() != 1);
            Event { kv: kv.clone(), prev_kv }
        };
        later.iter().take_while(|kv| kv.mod_revision() <= to).filter(|kv| span.contains(kv.key())).map(event).collect()
    }

    /// Runs an operation that has passed validation.
    pub fn execute(&mut self, op: &Op, lease_exists: &dyn Fn(LeaseId) -> bool) -> Result<OpResult, Error> {
        let outcome = self.run(op, lease_exists);
        self.move_to(if outcome.is_ok() && self.has_changed() { self.revision.next() } else { self.revision });
        outcome
    }

    pub fn take(&mut self, span: &Span) -> OpResult {
        let first = Vec::from_iter(self.live(span, self.revision).into_iter().next());
        self.delete(&first);
        self.revision.0 += first.len() as i64;
        OpResult::Delete(DeleteResult { deleted: first.len() as i64, prev_kvs: first })
    }

    /// Runs a put or an add with a time to live. If that takes a new lease it is `lease`, unless a key has had that.
    pub fn execute_expiring(&mut self, write: &Op, lease: LeaseId) -> Result<OpResult, Error> {
        let is_new = lease != LeaseId::NONE && self.changes.iter().all(|kv| kv.lease() != lease);
        let result = self.execute(write, &|_| false)?;
        let written = self.changes.last().expect("a put or an add changes its key").clone();
        if written.lease() == LeaseId::NONE {
            self.move_to(self.revision.previous());
            self.store(written.key(), written.value(), if is_new { lease } else { LeaseId(-1) });
            self.revision = self.revision.next();
        }
        Ok(result)
    }

    /// Deletes the lease's keys, in one revision if there are any.
    pub fn delete_leased(&mut self, lease: LeaseId) {
        let mut leased = self.live(&Span::all(), self.revision);
        leased.retain(|kv| kv.lease() == lease);
        self.delete(&leased);
        if self.has_changed() {
            self.revision = self.revision.next();
        }
    }

    fn has_changed(&self) -> bool {
        self.changes.last().is_some_and(|kv| kv.mod_revision() > self.revision)
    }

    fn write(&mut self, kv: KeyValue) {
        self.versions.entry(kv.key().to_vec()).or_default().push(kv.clone());
        self.changes.push(kv);
    }

    fn delete(&mut self, doomed: &[KeyValue]) {
        for kv in doomed {
            self.write(KeyValue::new(kv.key(), &[], Stamp { mod_revision: self.revision.next(), ..Stamp::default() }));
        }
    }

    fn store(&mut self, key: &[u8], value: &[u8], lease: LeaseId) {
        let mod_revision = self.revision.next();
        let old = self.get(key, mod_revision).map(|old| old.stamp());
        let create_revision = old.map_or(mod_revision, |old| old.create_revision);
        let version = old.unwrap_or_default().version + 1;
        self.write(KeyValue::new(key, value, Stamp { create_revision, mod_revision, version, lease }));
    }

    fn run(&mut self, op: &Op, lease_exists: &dyn Fn(LeaseId) -> bool) -> Result<OpResult, Error> {
        Ok(match op {
            Op::Range(range) => OpResult::Range(self.range(range, self.revision.next())?),
            Op::Put(put) if put.lease != LeaseId::NONE && !lease_exists(put.lease) => return Err(Error::LeaseNotFound),
            Op::Put(put) => OpResult::Put(self.put(put)?),
            Op::Delete(delete) => {
                let doomed = self.live(&delete.span, self.revision.next());
                self.delete(&doomed);
                let deleted = doomed.len() as i64;
                OpResult::Delete(DeleteResult { deleted, prev_kvs: if delete.prev_kv { doomed } else { Vec::new() } })
            }
            Op::Add(add) => {
                let old = self.get(&add.key, self.revision.next());
                let text = old.as_ref().map_or("0".into(), |old| String::from_utf8_lossy(old.value()));
                let stored: i64 = text.parse().map_err(|_| Error::NotAnInteger)?;
                let value = stored.checked_add(add.delta).ok_or(Error::IntegerOverflow)?;
                self.store(&add.key, value.to_string().as_bytes(), old.map_or(LeaseId::NONE, |old| old.lease()));
                OpResult::Add(AddResult { value })
            }
            Op::Txn(txn) => {
                let succeeded = txn.compare.iter().all(|compare| self.holds(compare));
                let mut steps = Vec::new();
                for op in if succeeded { &txn.success } else { &txn.failure } {
                    let mark = if self.compacted.0 == 0 { Revision(-1) } else { self.compacted };
                    if matches!(op, Op::Range(range) if range.revision.0 != 0 && range.revision < mark) {
                        return Err(Error::Compacted);
                    }
                    let result = self.run(op, lease_exists)?;
                    steps.push(TxnStep { after_change: self.has_changed(), result });
                }
                OpResult::Txn(TxnResult { succeeded, steps })
            }
        })
    }

    fn put(&mut self, put: &Put) -> Result<PutResult, Error> {
        let old = self.get(&put.key, self.revision.next());
        let value = if put.ignore_value { old.as_ref().ok_or(Error::KeyNotFound)?.value() } else { &put.value };
        let lease = if put.ignore_lease { old.as_ref().ok_or(Error::KeyNotFound)?.lease() } else { put.lease };
        self.store(&put.key, value, lease);
        Ok(PutResult { prev_kv: old.filter(|_| put.prev_kv) })
    }

    fn holds(&self, compare: &Compare) -> bool {
        let mut kvs = self.live(&compare.span, self.revision);
        if kvs.is_empty() {
            if matches!(compare.target, CompareTarget::Value(_)) {
                return false;
            }
            kvs.push(KeyValue::new(&[], &[], Stamp::default()));
        }
        fn test<T: Ord>(stored: T, operator: CompareOperator, target: T) -> bool {
            match operator {
                CompareOperator::Equal => stored == target,
                CompareOperator::Greater => stored > target,
                CompareOperator::Less => stored < target,
                CompareOperator::NotEqual => stored != target,
            }
        }
        kvs.iter().all(|kv| match &compare.target {
            CompareTarget::Version(version) => test(kv.version(), compare.operator, *version),
            CompareTarget::Create(revision) => test(kv.create_revision(), compare.operator, *revision),
            CompareTarget::Mod(revision) => test(kv.mod_revision(), compare.operator, *revision),
            CompareTarget::Value(value) => test(kv.value(), compare.operator, value),
            CompareTarget::Lease(lease) => test(kv.lease(), compare.operator, *lease),
        })
    }

    /// Answers a range that sees the state at `seen` unless it names a revision.
    pub fn range(&self, range: &Range, seen: Revision) -> Result<RangeResult, Error> {
        if range.revision > self.revision {
            return Err(Error::FutureRevision);
        }
        if range.revision.0 > 0 && range.revision < self.compacted {
            return Err(Error::Compacted);
        }
        let mut kvs = self.live(&range.span, if range.revision.0 > 0 { range.revision } else { seen });
        let count = kvs.len() as i64;
        let limit = if range.limit > 0 { range.limit as usize } else { kvs.len() };
        let filters =
            [range.min_mod_revision, range.max_mod_revision, range.min_create_revision, range.max_create_revision];
        if range.sort_order == SortOrder::None && filters.iter().all(|filter| filter.0 == 0) {
            kvs.truncate(limit + 1);
        }
        kvs.retain(|kv| {
            let (modified, created) = (kv.mod_revision(), kv.create_revision());
            let kept = [modified >= filters[0], modified <= filters[1], created >= filters[2], created <= filters[3]];
            !range.count_only && filters.iter().zip(kept).all(|(filter, kept)| filter.0 == 0 || kept)
        });
        let rank = |kv: &KeyValue| match range.sort_target {
            SortTarget::Key => (0, kv.key().to_vec()),
            SortTarget::Version => (kv.version(), Vec::new()),
            SortTarget::Create => (kv.create_revision().0, Vec::new()),
            SortTarget::Mod => (kv.mod_revision().0, Vec::new()),
            SortTarget::Value => (0, kv.value().to_vec()),
        };
        match range.sort_order {
            SortOrder::None | SortOrder::Ascend => kvs.sort_by_cached_key(rank),
            SortOrder::Descend => kvs.sort_by_cached_key(|kv| std::cmp::Reverse(rank(kv))),
        }
        let more = kvs.len() > limit;
        kvs.truncate(limit);
        for kv in kvs.iter_mut().filter(|_| range.keys_only) {
            let mut stamp = kv.stamp();
            if range.sort_target != SortTarget::Value {
                stamp.lease = LeaseId::NONE;
            }
            *kv = KeyValue::new(kv.key(), &[], stamp);
        }
        Ok(RangeResult { kvs, more, count })
    }
}
