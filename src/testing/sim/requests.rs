//! Requests on keys: spelled out for stories, and drawn at random for seeded runs.

use bytes::Bytes;
use fastrand::Rng;

use crate::api::{
    Add, Compare, CompareOperator, CompareTarget, Delete, Expiring, LeaseId, Op, Put, Range, Request, Revision,
    SortOrder, SortTarget, Span, Txn, shard_of_key,
};
use crate::engine::node::Call;
use crate::engine::types::Caller;

/// A client's call that is permitted whether or not auth is on.
pub fn as_root(request: Request) -> Call {
    Call { caller: Caller::Certificate("root".into()), ..request.into() }
}

pub fn put(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Op {
    put_leased(key, value, LeaseId::NONE)
}

pub fn put_leased(key: impl Into<Bytes>, value: impl Into<Bytes>, lease: LeaseId) -> Op {
    Op::Put(Put { key: key.into(), value: value.into(), lease, ..Put::default() })
}

pub fn get(span: Span) -> Op {
    Op::Range(Range { span, ..Range::default() })
}

pub fn delete(span: Span) -> Op {
    Op::Delete(Delete { span, prev_kv: true })
}

pub fn add(key: impl Into<Bytes>, delta: i64) -> Op {
    Op::Add(Add { key: key.into(), delta })
}

/// Runs `success` if the key was last changed at `revision`, and otherwise reads it.
pub fn if_unchanged(key: impl Into<Bytes>, revision: Revision, success: Vec<Op>) -> Op {
    let span = Span::key(key);
    let compare =
        Compare { span: span.clone(), operator: CompareOperator::Equal, target: CompareTarget::Mod(revision) };
    Op::Txn(Txn { compare: vec![compare], success, failure: vec![get(span)] })
}

/// Gives the key a new version with the same value, if it exists.
pub fn touch(key: impl Into<Bytes>) -> Op {
    let key = key.into();
    let exists =
        Compare { span: Span::key(key.clone()), operator: CompareOperator::Greater, target: CompareTarget::Version(0) };
    let keep = Op::Put(Put { key, ignore_value: true, ..Put::default() });
    Op::Txn(Txn { compare: vec![exists], success: vec![keep], failure: Vec::new() })
}

/// Draws operations on few keys, so that they conflict. Every value is unique, so each names the call that brought it.
pub struct Requests {
    pub rng: Rng,
    pub key_count: usize,
    pub value_bytes_max: usize,
    /// The other values are a few bytes long.
    pub long_values_one_in: u32,
    /// The newest revision that a client has been told of.
    pub seen: Revision,
    /// The leases that clients have been granted, newest last. Some have ended.
    pub leases: Vec<LeaseId>,
    values: u64,
}

impl Requests {
    pub fn new(rng: Rng, key_count: usize, value_bytes_max: usize) -> Self {
        Self {
            rng,
            key_count,
            value_bytes_max,
            long_values_one_in: 8,
            seen: Revision::FIRST,
            leases: Vec::new(),
            values: 0,
        }
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    fn key_at(number: usize) -> Bytes {
        format!("k{number:02}").into()
    }

    fn key(&mut self) -> Bytes {
        Self::key_at(self.rng.usize(..self.key_count))
    }

    pub fn span(&mut self) -> Span {
        let first = self.rng.usize(..self.key_count);
        match self.rng.u8(..4) {
            0 => Span::all(),
            1 => Span::between(Self::key_at(first), Self::key_at(first + self.rng.usize(1..5))),
            _ => Span::key(Self::key_at(first)),
        }
    }

    /// A revision a little before the newest seen, or seldom after it.
    pub fn revision(&mut self) -> Revision {
        Revision((self.seen.0 + self.rng.i64(-12..=1)).max(1))
    }

    pub fn lease(&mut self) -> Option<LeaseId> {
        self.rng.choice(&self.leases[self.leases.len().saturating_sub(3)..]).copied()
    }

    fn value(&mut self) -> Vec<u8> {
        self.values += 1;
        let mut value = format!("v{}", self.values).into_bytes();
        if self.one_in(self.long_values_one_in) {
            value.extend(vec![b'.'; self.rng.usize(..=self.value_bytes_max)]);
        }
        value
    }

    fn put(&mut self, key: Bytes) -> Op {
        let value = self.value();
        let lease = self.lease().filter(|_| self.one_in(4));
        let ignore_lease = lease.is_none() && self.one_in(16);
        let (lease, prev_kv) = (lease.unwrap_or(LeaseId::NONE), self.rng.bool());
        let ignore_value = self.one_in(12);
        let value = if ignore_value { Bytes::new() } else { value.into() };
        Op::Put(Put { key, value, lease, prev_kv, ignore_lease, ignore_value })
    }

    /// Puts with no lease or option, of keys that share a shard.
    pub fn plain_puts(&mut self, shard_count: usize) -> Vec<Op> {
        let keys: Vec<_> = (0..self.rng.usize(2..10)).map(|_| self.key()).collect();
        let shard = shard_of_key(&keys[0], shard_count);
        let keys = keys.into_iter().filter(|key| shard_of_key(key, shard_count) == shard);
        keys.map(|key| put(key, self.value())).collect()
    }

    fn range(&mut self) -> Range {
        Range {
            span: self.span(),
            revision: if self.one_in(4) { self.revision() } else { Revision(0) },
            limit: if self.one_in(4) { self.rng.i64(1..4) } else { 0 },
            sort_order: if self.one_in(6) { SortOrder::Descend } else { SortOrder::None },
            sort_target: [SortTarget::Mod, SortTarget::Value].get(self.rng.usize(..8)).copied().unwrap_or_default(),
            count_only: self.one_in(16),
            ..Range::default()
        }
    }

    fn compare(&mut self) -> Compare {
        let operator = if self.one_in(3) { CompareOperator::Greater } else { CompareOperator::Less };
        Compare { span: self.span(), operator, target: CompareTarget::Mod(self.revision()) }
    }

    /// Changes each key at most once, as a transaction must.
    fn branch(&mut self) -> Vec<Op> {
        let (first, count) = (self.rng.usize(..self.key_count), self.rng.usize(..=self.key_count.min(4)));
        let step = |offset| {
            let key = Self::key_at((first + offset) % self.key_count);
            match self.rng.u8(..6) {
                0 => Op::Range(self.range()),
                1 => delete(Span::key(key)),
                _ => self.put(key),
            }
        };
        let mut ops: Vec<_> = (0..count).map(step).collect();
        if self.one_in(12) {
            let above_the_others = Span::from_key(Self::key_at(first + count));
            ops.insert(self.rng.usize(..=count), delete(above_the_others));
        }
        ops
    }

    pub fn write(&mut self) -> Op {
        match self.rng.u8(..17) {
            16 => {
                Op::Txn(Txn { success: (0..self.key_count).map(Self::key_at).map(touch).collect(), ..Txn::default() })
            }
            0..=5 => {
                let key = self.key();
                self.put(key)
            }
            6 => Op::Delete(Delete { span: self.span(), prev_kv: self.rng.bool() }),
            7..=9 => add(format!("n{}", self.rng.u8(..2)), self.rng.i64(1..1000)),
            _ => {
                let compare = (0..self.rng.u8(..3)).map(|_| self.compare()).collect();
                let failure = if self.rng.bool() { self.branch() } else { Vec::new() };
                Op::Txn(Txn { compare, success: self.branch(), failure })
            }
        }
    }

    pub fn expiring(&mut self) -> Expiring {
        let write = if self.rng.bool() { put(self.key(), self.rng.u32(..).to_string()) } else { add(self.key(), 1) };
        Expiring { write, ttl_milliseconds: self.rng.u64(100..1500) }
    }

    pub fn read(&mut self) -> Op {
        match self.rng.u8(..8) {
            0 => Op::Range(Range { serializable: true, ..self.range() }),
            1 => Op::Range(Range { min_revision: self.seen, ..self.range() }),
            2 => {
                let success = vec![Op::Range(self.range()), Op::Range(self.range())];
                Op::Txn(Txn { compare: vec![self.compare()], success, failure: Vec::new() })
            }
            _ => Op::Range(self.range()),
        }
    }
}
