//! Reads that wait for this node to serve a revision.

use std::collections::BTreeMap;

use super::Core;
use super::calls::OpenCall;
use crate::api::{Error, Revision};
use crate::engine::types::Moment;

#[derive(Default)]
pub(super) struct WaitingReads(BTreeMap<Revision, Vec<OpenCall>>);

impl WaitingReads {
    pub fn wait(&mut self, revision: Revision, pending: OpenCall) {
        self.0.entry(revision).or_default().push(pending);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Core {
    pub(super) fn release_waiting_reads(&mut self) {
        let Some(served) = self.node.served().filter(|_| !self.waiting_reads.is_empty()) else { return };
        let later = self.waiting_reads.0.split_off(&served.revision.next());
        let due = std::mem::replace(&mut self.waiting_reads.0, later);
        due.into_values().flatten().for_each(|pending| self.route(pending));
    }

    /// Fails the reads whose deadline is at or before `moment`.
    pub(super) fn fail_waiting_reads(&mut self, moment: Moment, error: Error) {
        let mut late = Vec::new();
        self.waiting_reads.0.retain(|_, reads| {
            late.extend(reads.extract_if(.., |pending| pending.deadline <= moment));
            !reads.is_empty()
        });
        late.into_iter().for_each(|pending| self.respond(pending.origin, Err(error)));
    }
}
