//! What Raft and the write-ahead log exchange.

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{MemberId, Term};

/// A place in one shard's log. It moves with every entry; 0 is before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Archive, Serialize, Deserialize)]
pub struct LogIndex(pub u64);

impl LogIndex {
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0 + 1)
    }

    #[must_use]
    pub const fn previous(self) -> Self {
        Self(self.0 - 1)
    }
}

/// The field order is Raft's "more up to date".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Archive, Serialize, Deserialize)]
pub struct EntryId {
    pub term: Term,
    pub index: LogIndex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum EntryKind {
    /// A new leader's first entry. It has no data.
    Blank,
    /// The data belongs to the layer above Raft.
    Command,
    /// The data is an encoded [`Configuration`].
    Configuration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: EntryId,
    pub kind: EntryKind,
    pub data: Bytes,
}

impl Entry {
    /// The memory that it takes, which is also about what it takes on the wire.
    pub fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.data.len()
    }
}

/// What a node must remember so that it never votes twice in a term.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct HardState {
    pub term: Term,
    pub vote: Option<MemberId>,
}

/// The members of one Raft group, each list in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Configuration {
    pub voters: Vec<MemberId>,
    pub learners: Vec<MemberId>,
}

/// Counts a shard's writes within one process. Unlike an index, it is never reused when entries are replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteId(pub u64);

/// One step of a shard's log, to be made durable after all earlier ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogWrite {
    pub id: WriteId,
    pub hard_state: HardState,
    /// Drop every entry, and go on after this one: a durable checkpoint now stands for the log up to it.
    pub reset: Option<EntryId>,
    /// Consecutive entries, which replace any at or after the first one's index.
    pub entries: Vec<Entry>,
    /// The log as this write leaves it is committed at least this far.
    pub commit: LogIndex,
}

/// A shard's log as the disk holds it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecoveredLog {
    pub hard_state: HardState,
    /// The last entry that the checkpoint covers; zero if there is none.
    pub base: EntryId,
    /// The entries after `base`.
    pub entries: Vec<Entry>,
    /// Between `base` and the last entry.
    pub commit: LogIndex,
}
