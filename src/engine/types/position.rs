//! A point in the one order that all shards share.

use rkyv::{Archive, Deserialize, Serialize};

use crate::api::Revision;

/// Numbers every change of state, whether or not it changes a key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Archive, Serialize, Deserialize)]
pub struct Seq(pub u64);

/// The store as it stands after the change numbered `seq`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Archive, Serialize, Deserialize)]
pub struct Position {
    pub seq: Seq,
    pub revision: Revision,
}

impl Position {
    /// An empty store.
    pub const ORIGIN: Self = Self { seq: Seq(0), revision: Revision::FIRST };

    /// The position after one more change.
    #[must_use]
    pub const fn next(self, changes_keys: bool) -> Self {
        Self { seq: Seq(self.seq.0 + 1), revision: Revision(self.revision.0 + changes_keys as i64) }
    }
}
