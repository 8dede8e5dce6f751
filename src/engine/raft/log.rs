//! The part of a group's log that is in memory, and how far it is written, durable and committed.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::api::Term;
use crate::engine::types::{Configuration, Entry, EntryId, EntryKind, LogIndex, RecoveredLog, decode};

/// Invariant: `base <= commit <= last`, `base <= written <= last` and `durable <= last`.
#[derive(Debug)]
pub(super) struct Log {
    base: EntryId,
    entries: VecDeque<Entry>,
    bytes: usize,
    /// Each configuration with the index from which it is in force. The first is the one at the base.
    configurations: Vec<(LogIndex, Configuration)>,
    commit: LogIndex,
    /// The newest entry that is known to be committed, whether or not it has arrived.
    commit_announced: EntryId,
    /// Entries up to here have been handed out for writing.
    written: LogIndex,
    durable: LogIndex,
    /// The disk has yet to be told to drop its entries and go on after the base.
    is_reset_unwritten: bool,
}

impl Log {
    pub fn new(recovered: RecoveredLog, configuration_at_base: Configuration) -> Self {
        let mut log = Self::starting_after(recovered.base, configuration_at_base);
        recovered.entries.into_iter().for_each(|entry| log.push(entry));
        log.written = log.last().index;
        log.durable = log.written;
        log.commit_through(recovered.commit);
        log
    }

    fn starting_after(base: EntryId, configuration: Configuration) -> Self {
        Self {
            base,
            entries: VecDeque::new(),
            bytes: 0,
            configurations: vec![(base.index, configuration)],
            commit: base.index,
            commit_announced: base,
            written: base.index,
            durable: base.index,
            is_reset_unwritten: false,
        }
    }

    pub fn base(&self) -> EntryId {
        self.base
    }

    pub fn last(&self) -> EntryId {
        self.entries.back().map_or(self.base, |entry| entry.id)
    }

    pub fn commit(&self) -> LogIndex {
        self.commit
    }

    pub fn committed(&self) -> EntryId {
        self.id_at(self.commit).expect("the commit index is within the log")
    }

    pub fn durable(&self) -> LogIndex {
        self.durable
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn entry(&self, index: LogIndex) -> Option<&Entry> {
        self.entries.get(index.0.checked_sub(self.base.index.0 + 1)? as usize)
    }

    pub fn id_at(&self, index: LogIndex) -> Option<EntryId> {
        if index == self.base.index { Some(self.base) } else { self.entry(index).map(|entry| entry.id) }
    }

    pub fn holds(&self, id: EntryId) -> bool {
        self.id_at(id.index) == Some(id)
    }

    /// The entries after `index`, which is between the base and the last.
    pub fn after(&self, index: LogIndex) -> impl Iterator<Item = &Entry> {
        self.entries.range((index.0 - self.base.index.0) as usize..)
    }

    /// The last entry that a log holding `id` may share with this one: neither its index nor its term is higher.
    /// `None` if that is before the base.
    pub fn last_compatible_with(&self, id: EntryId) -> Option<EntryId> {
        let is_compatible = |own: EntryId| own.index <= id.index && own.term <= id.term;
        match self.entries.partition_point(|entry| is_compatible(entry.id)) {
            0 => Some(self.base).filter(|&base| is_compatible(base)),
            count => Some(self.entries[count - 1].id),
        }
    }

    pub fn configuration(&self) -> &Configuration {
        &self.configurations[self.configurations.len() - 1].1
    }

    pub fn configuration_index(&self) -> LogIndex {
        self.configurations[self.configurations.len() - 1].0
    }

    pub fn configuration_at(&self, index: LogIndex) -> &Configuration {
        &self.configurations[self.configuration_place(index)].1
    }

    fn configuration_place(&self, index: LogIndex) -> usize {
        self.configurations.partition_point(|(since, _)| *since <= index).saturating_sub(1)
    }

    pub fn append(&mut self, term: Term, kind: EntryKind, data: Bytes) -> EntryId {
        let id = EntryId { term, index: self.last().index.next() };
        self.push(Entry { id, kind, data });
        id
    }

    pub fn push(&mut self, entry: Entry) {
        let last = self.last();
        assert!(entry.id.index == last.index.next() && entry.id.term >= last.term, "entries are consecutive");
        if entry.kind == EntryKind::Configuration {
            let configuration = decode(&entry.data).expect("a configuration is checked before it enters a log");
            self.configurations.push((entry.id.index, configuration));
        }
        self.bytes += entry.size_bytes();
        self.entries.push_back(entry);
    }

    /// Removes the entries after `kept`, which conflict with the leader's.
    pub fn truncate_after(&mut self, kept: LogIndex) {
        assert!(kept >= self.commit, "a committed entry is never removed");
        let removed = self.entries.drain((kept.0 - self.base.index.0) as usize..);
        self.bytes -= removed.map(|entry| entry.size_bytes()).sum::<usize>();
        self.configurations.truncate(self.configuration_place(kept) + 1);
        self.written = self.written.min(kept);
        self.durable = self.durable.min(kept);
    }

    pub fn compact(&mut self, through: LogIndex) {
        assert!(through <= self.commit, "only committed entries are compacted");
        let Some(base) = self.id_at(through.min(self.written)) else { return };
        let removed = self.entries.drain(..(base.index.0 - self.base.index.0) as usize);
        self.bytes -= removed.map(|entry| entry.size_bytes()).sum::<usize>();
        self.configurations.drain(..self.configuration_place(base.index));
        self.base = base;
    }

    /// Drops every entry: a durable checkpoint at `base` stands for the log.
    pub fn reset(&mut self, base: EntryId, configuration: Configuration) {
        let commit_announced = self.commit_announced;
        *self = Self { commit_announced, is_reset_unwritten: true, ..Self::starting_after(base, configuration) };
    }

    pub fn commit_through(&mut self, index: LogIndex) {
        assert!(index <= self.last().index, "only entries in the log are committed");
        self.commit = self.commit.max(index);
    }

    /// Notes that `id` is committed, and commits what the log holds of it and of the newest one noted before.
    ///
    /// One leader wrote all entries of a term, in order, so an earlier entry of `id`'s term is committed too.
    pub fn learn_commit(&mut self, id: EntryId) {
        self.commit_announced = self.commit_announced.max(id);
        for committed in [id, self.commit_announced] {
            let index = committed.index.min(self.last().index);
            if self.holds(EntryId { term: committed.term, index }) {
                self.commit_through(index);
            }
        }
    }

    pub fn mark_durable(&mut self, index: LogIndex) {
        assert!(index <= self.last().index, "only entries in the log are durable");
        self.durable = self.durable.max(index);
    }

    pub fn has_unwritten(&self) -> bool {
        self.is_reset_unwritten || self.written < self.last().index
    }

    /// The reset and the entries that the disk has not been given yet.
    pub fn take_unwritten(&mut self) -> (Option<EntryId>, Vec<Entry>) {
        let reset = std::mem::take(&mut self.is_reset_unwritten).then_some(self.base);
        let entries = self.after(self.written).cloned().collect();
        self.written = self.last().index;
        (reset, entries)
    }
}
