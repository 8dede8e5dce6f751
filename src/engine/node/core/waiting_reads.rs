//! Reads that wait for this node to serve a revision.

use std::collections::BTreeMap;

use super::open_call::{Next, OpenCall, Released};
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

    pub fn release_through(&mut self, served: Revision) -> Released {
        let due = self.0.extract_if(..=served, |_, _| true);
        due.flat_map(|(_, reads)| reads).map(|pending| (pending, Next::Route)).collect()
    }

    /// Refuses the reads whose deadline is at or before `moment`.
    pub fn refuse_late(&mut self, moment: Moment, error: Error) -> Released {
        let late = self.0.values_mut().flat_map(|reads| reads.extract_if(.., |pending| pending.deadline <= moment));
        let released = late.map(|pending| (pending, Next::Refuse(error))).collect();
        self.0.retain(|_, reads| !reads.is_empty());
        released
    }
}
