//! One [`LogWrite`] on disk: its entries' data, then an rkyv [`Head`]. Recovery takes all of a record or none, so a
//! crash never separates a truncation from the entries that caused it.

use rkyv::{Archive, Deserialize, Serialize};

use crate::engine::types::{EntryId, EntryKind, HardState, LogIndex, LogWrite};

#[derive(Archive, Serialize, Deserialize)]
pub(super) struct Head {
    /// The log's last index before this record.
    pub last_before: LogIndex,
    pub hard_state: HardState,
    pub reset: Option<EntryId>,
    pub commit: LogIndex,
    pub entries: Vec<EntryHead>,
}

#[derive(Archive, Serialize, Deserialize)]
pub(super) struct EntryHead {
    pub id: EntryId,
    pub kind: EntryKind,
    pub data_bytes: u64,
}

impl Head {
    pub fn new(last_before: LogIndex, write: &LogWrite) -> Self {
        let entries = write.entries.iter();
        Self {
            last_before,
            hard_state: write.hard_state,
            reset: write.reset,
            commit: write.commit,
            entries: entries.map(|e| EntryHead { id: e.id, kind: e.kind, data_bytes: e.data.len() as u64 }).collect(),
        }
    }

    fn last_after_reset(&self) -> LogIndex {
        self.reset.map_or(self.last_before, |base| base.index)
    }

    pub fn last_after(&self) -> LogIndex {
        self.entries.last().map_or(self.last_after_reset(), |entry| entry.id.index)
    }

    /// Whether its entries follow one another, and leave no gap after the log before them.
    pub fn is_consecutive(&self) -> bool {
        let before = |entry: &EntryHead| entry.id.index.0.checked_sub(1).map(LogIndex);
        self.entries.first().is_none_or(|first| before(first).is_some_and(|index| index <= self.last_after_reset()))
            && self.entries.windows(2).all(|pair| before(&pair[1]) == Some(pair[0].id.index))
    }
}

/// Where replay can begin: the first record that begins in a segment. Every entry above `last_before` that the log
/// holds was written by that record or a later one, and every record repeats the hard state.
#[derive(Clone, Copy, Debug)]
pub(super) struct Start {
    pub segment: u64,
    pub last_before: LogIndex,
}

/// The starts of durable records, oldest first.
#[derive(Default)]
pub(super) struct Starts(Vec<Start>);

impl Starts {
    pub fn note(&mut self, start: Start) {
        if self.0.last().is_none_or(|newest| newest.segment < start.segment) {
            self.0.push(start);
        }
    }

    /// The newest segment from which replay finds the entry at `index`, if the log holds one, and all after it.
    pub fn segment_for(&self, index: LogIndex) -> Option<u64> {
        self.0.iter().rfind(|start| start.last_before < index).map(|start| start.segment)
    }

    pub fn forget_below(&mut self, segment: u64) {
        self.0.retain(|start| start.segment >= segment);
    }
}
