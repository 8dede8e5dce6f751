//! Rebuilds the Raft log that follows a checkpoint from the WAL's records.

use bytes::Bytes;

use super::error::Fault;
use super::log_record::Head;
use super::recovery::Take;
use crate::engine::types::{Entry, EntryId, HardState, LogIndex, RecoveredLog, decode};

pub(super) struct Replay {
    base: EntryId,
    /// The last entry that has been handed over as committed, or else `base`.
    taken: EntryId,
    hard_state: HardState,
    commit: LogIndex,
    /// Whether the log so far passes through `base`. If not, what follows `base`'s index is another history.
    holds_base: bool,
    /// The entries above `taken`'s index.
    entries: Vec<Entry>,
    /// The log's last index; `None` before the first record.
    last: Option<LogIndex>,
    /// The log was reset to a later checkpoint, and the entries are as they stood before that.
    is_superseded: bool,
}

impl Replay {
    pub fn new(base: EntryId) -> Self {
        Self {
            base,
            taken: base,
            hard_state: HardState::default(),
            commit: base.index,
            holds_base: base == EntryId::default(),
            entries: Vec::new(),
            last: None,
            is_superseded: false,
        }
    }

    /// Returns the log's last index before the record. `take` gets the entries that the record shows to be committed.
    pub fn apply(&mut self, record: &[u8], take: &mut Option<Take<'_>>) -> Result<LogIndex, Fault> {
        const UNDECODABLE: Fault = Fault::Damaged("a log record cannot be decoded");
        let head: Head = decode(record).map_err(|_| UNDECODABLE)?;
        if !head.is_consecutive() || self.last.is_some_and(|last| last != head.last_before) {
            return Err(Fault::Damaged("a log record does not follow the one before it"));
        }
        self.last = Some(head.last_after());
        self.hard_state = head.hard_state;
        self.is_superseded |= head.reset.is_some_and(|reset| reset.index > self.base.index);
        if self.is_superseded {
            return Ok(head.last_before);
        }

        let rewrites_taken = head.entries.first().is_some_and(|first| first.id.index <= self.taken.index);
        if self.taken != self.base && (head.reset.is_some() || rewrites_taken) {
            return Err(Fault::Damaged("a log record replaces a committed entry"));
        }
        self.commit = self.commit.max(head.commit);
        if let Some(reset) = head.reset {
            self.holds_base = reset == self.base;
            self.entries.clear();
        }
        if let Some(first) = head.entries.first() {
            let kept = first.id.index.previous().0.checked_sub(self.taken.index.0);
            if kept.is_some_and(|kept| kept > self.entries.len() as u64) {
                return Err(Fault::Missing("the checkpoint that this log follows"));
            }
            self.holds_base &= kept.is_some();
            self.entries.truncate(kept.unwrap_or(0) as usize);
        }
        let mut rest = record;
        for entry in &head.entries {
            let data = rest.split_off(..entry.data_bytes as usize).ok_or(UNDECODABLE)?;
            self.holds_base |= entry.id == self.base;
            if entry.id.index > self.base.index {
                // A copy of its own, so that no entry keeps a segment's buffer alive.
                self.entries.push(Entry { id: entry.id, kind: entry.kind, data: Bytes::copy_from_slice(data) });
            }
        }
        if let Some(take) = take.as_mut().filter(|_| self.holds_base) {
            let committed = self.entries.partition_point(|entry| entry.id.index <= head.commit);
            for entry in self.entries.drain(..committed) {
                self.taken = entry.id;
                take(entry).map_err(|_| Fault::Damaged("a log entry cannot be decoded"))?;
            }
        }
        Ok(head.last_before)
    }

    pub fn last(&self) -> LogIndex {
        self.last.unwrap_or_default()
    }

    pub fn holds_base(&self) -> bool {
        self.holds_base
    }

    pub fn has_entries(&self) -> bool {
        self.taken != self.base || !self.entries.is_empty()
    }

    pub fn is_superseded(&self) -> bool {
        self.is_superseded
    }

    pub fn finish(self) -> RecoveredLog {
        let Self { taken: base, mut hard_state, .. } = self;
        if hard_state.term < base.term {
            hard_state = HardState { term: base.term, vote: None };
        }
        let entries = if self.holds_base { self.entries } else { Vec::new() };
        let last = entries.last().map_or(base.index, |entry| entry.id.index);
        RecoveredLog { hard_state, base, entries, commit: self.commit.min(last) }
    }
}
