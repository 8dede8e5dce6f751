//! Which shard holds which key.

use rkyv::{Archive, Deserialize, Serialize};

use crate::api::shard_of_key;

/// As many as a [`ShardSet`] holds.
pub const SHARDS_MAX: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Archive, Serialize, Deserialize)]
pub struct ShardId(pub u8);

impl ShardId {
    /// The shard whose log also carries leases, members, users and alarms.
    pub const META: Self = Self(0);

    #[inline]
    pub fn of_key(key: &[u8], shard_count: usize) -> Self {
        Self(shard_of_key(key, shard_count) as u8)
    }

    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct ShardSet(u64);

impl ShardSet {
    pub const EMPTY: Self = Self(0);

    pub const fn only(shard: ShardId) -> Self {
        Self(1 << shard.0)
    }

    pub const fn all(shard_count: usize) -> Self {
        Self(u64::MAX >> (SHARDS_MAX - shard_count))
    }

    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn insert(&mut self, shard: ShardId) {
        self.0 |= 1 << shard.0;
    }

    pub const fn remove(&mut self, shard: ShardId) {
        self.0 &= !(1 << shard.0);
    }

    pub const fn contains(self, shard: ShardId) -> bool {
        self.0 & (1 << shard.0) != 0
    }

    /// Shard `s` is bit `s`.
    pub const fn bits(self) -> u64 {
        self.0
    }

    pub const fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// How many shards of the set come before `shard`: its place in a list of the set's members.
    pub const fn rank(self, shard: ShardId) -> usize {
        (self.0 & ((1 << shard.0) - 1)).count_ones() as usize
    }

    /// The shards in ascending order, which is the order to borrow them in.
    pub fn iter(self) -> impl Iterator<Item = ShardId> + Clone {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let shard = (rest != 0).then(|| ShardId(rest.trailing_zeros() as u8))?;
            rest &= rest - 1;
            Some(shard)
        })
    }
}
