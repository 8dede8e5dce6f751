//! The keys and their history: one [`Partition`] per shard, and etcd's operations over any number of them.
//!
//! A partition has three indexes, which share each version's one allocation: the key index holds every key's newest
//! version, the history holds the changes in revision order, and the lease index holds the keys of each lease.

/// Derives the other comparisons of a type from its [`Ord`].
macro_rules! order_by_cmp {
    ($name:ty) => {
        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
                Some(self.cmp(other))
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.cmp(other).is_eq()
            }
        }

        impl Eq for $name {}
    };
}

mod allowance;
mod budget;
mod changes;
mod cost;
mod dump;
mod evaluate;
mod garbage;
mod hash;
mod history;
mod key_index;
mod lease_index;
mod lent;
mod overlap;
mod partition;
mod plan;
mod selection;
mod sorted;
mod stepped;
#[cfg(test)]
mod tests;
mod validate;
mod versions;

pub use allowance::{READ_RESULT_BYTES_MAX, TXN_VISITS_MAX, WRITE_RESULT_BYTES_MAX};
pub use budget::{Budget, meter};
pub use changes::{Changed, Order};
pub use cost::version_bytes_max;
pub use dump::{Dump, Loader};
pub use evaluate::{Context, Plan, plan};
pub use garbage::Garbage;
pub use hash::Hasher;
pub use lent::{Lent, shards_of, shards_of_span};
pub use overlap::OverlapCheck;
pub use partition::{ArchivedEffect, Effect, Partition};
pub use plan::{read, sum};
pub use sorted::WARMED_KEYS;
pub use stepped::{Draft, Evaluation, LeasedKeys, Partitions, Recheck, Restamping, SpanSet, needs_steps, oldest_read};
#[cfg(any(test, fuzzing))]
pub use validate::validate;
pub use validate::{begin_validation, txn_parts_max, validate_expiring};
pub use versions::Versions;

use crate::api::Revision;
use crate::engine::auth::AuthState;
use crate::engine::types::ShardId;

/// Reads at this revision see a partition's newest state.
const NEWEST: Revision = Revision(i64::MAX);

/// A node's copy of the store, as watches and backups read it.
pub trait Replica {
    fn shard_count(&self) -> usize;

    /// The revision that may be shown to clients. `None` while the node serves nothing.
    fn present(&self) -> Option<Revision>;

    fn compacted(&self) -> Revision;

    /// If a restore has lost `revision`, where history resumes.
    fn resumption_after(&self, _revision: Revision) -> Option<Revision> {
        None
    }

    /// Who may read what, if that may have changed since `seen` was last passed in. It is no older than a `present`
    /// that was read before.
    fn auth_since(&self, _seen: &mut u64) -> Option<AuthState> {
        None
    }

    /// A snapshot may replace a partition between two calls, so `visit` must check [`Partition::discarded`].
    fn inspect(&self, shard: ShardId, visit: &mut dyn FnMut(&Partition));
}
