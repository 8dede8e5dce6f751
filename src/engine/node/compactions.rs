//! The compactions that are known to be final before this node exposes them.
//!
//! A node that is replaying its logs, or catching up, exposes nothing until every shard has arrived. It must drop
//! compacted history on the way all the same, and only the meta shard's log says how much.

use parking_lot::Condvar;

use crate::api::{Revision, Term};
use crate::engine::meta::ArchivedMetaChange;
use crate::engine::order::ArchivedRecord;
use crate::engine::sync::Mutex;
use crate::engine::types::{Position, Seq, owned};

/// A frontier that a batch carried, with the term of the batch's entry.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stated {
    pub term: Term,
    pub frontier: Position,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Compaction {
    term: Term,
    /// Of its record.
    pub position: Position,
    pub mark: Revision,
}

#[derive(Default)]
struct Known {
    settled: Compaction,
    /// It may yet be voided, or never commit.
    newest: Option<Compaction>,
    /// The meta shard's replay has noted every compaction up to here.
    replayed: Seq,
}

impl Known {
    /// An epoch gives out each `seq` once, so a frontier of a record's own term that passes it makes it final.
    fn pass(&mut self, stated: Stated) {
        if let Some(passed) = self.newest.take_if(|it| it.term == stated.term && it.position <= stated.frontier) {
            self.settled = passed;
        }
    }
}

#[derive(Default)]
pub(super) struct Compactions {
    known: Mutex<Known>,
    has_replayed: Condvar,
}

impl Compactions {
    /// Looks through a batch of the meta shard's log, which need not be committed.
    pub fn note_batch(&self, stated: Stated, records: &[ArchivedRecord]) {
        for record in records {
            if let Some(ArchivedMetaChange::Compact(mark)) = record.meta.as_ref().map(|change| change.get()) {
                let mut known = self.known.lock();
                known.pass(stated);
                known.newest =
                    Some(Compaction { term: stated.term, position: owned(&record.position), mark: owned(mark) });
            }
        }
    }

    /// The newest that is known to be final, given that some shard's log has stated this.
    pub fn settled(&self, stated: Stated) -> Compaction {
        let mut known = self.known.lock();
        known.pass(stated);
        known.settled
    }

    pub fn note_replayed(&self, seq: Seq) {
        self.known.lock().replayed = seq;
        self.has_replayed.notify_all();
    }

    /// Blocks until the meta shard's replay, on another thread, has come this far or ended.
    pub fn await_replayed(&self, seq: Seq) {
        self.has_replayed.wait_while(&mut self.known.lock(), |known| known.replayed < seq);
    }
}
