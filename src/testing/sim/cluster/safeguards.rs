//! Checks on what the cluster must refuse: data past its quota, an entry that outgrows its request, and a removal that
//! leaves no quorum. And on the one thing that it must not refuse: writes for which there is room.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::Cluster;
use crate::api::{AlarmKind, AlarmRequest, Error, KeyValue, MemberId, MemberRequest, Op, Outcome, Request, Revision};
use crate::engine::meta::Leases;
use crate::engine::meta::{Format, Meta};
use crate::engine::mvcc::{ArchivedEffect, version_bytes_max};
use crate::engine::node::{Call, Settings, Ticket};
use crate::engine::order::{ArchivedCommand, Command};
use crate::engine::types::{Moment, Seq, access, owned};
use crate::testing::sim::coverage::Path;
use crate::testing::sim::{Crash, History};

#[derive(Default)]
pub(super) struct Safeguards {
    /// The most that the values in one request have taken.
    request_bytes_max: u64,
    /// The most that any member can have held, and been asked to copy, so far.
    size_bytes_max: u64,
    /// The removals that have not been refused, by ticket, and when each was sent.
    removals: BTreeMap<u64, (MemberId, Moment)>,
    is_quota_lifted: bool,
    /// The first `seq` that showed format 2. Until then, a record holds a copy of each value that it keeps.
    keeps_values_since: Option<Seq>,
}

fn stored_bytes(op: &Op) -> u64 {
    match op {
        Op::Put(put) => version_bytes_max(put.key.len() + put.value.len()),
        Op::Add(add) => version_bytes_max(add.key.len() + 20),
        Op::Txn(txn) => txn.success.iter().chain(&txn.failure).map(stored_bytes).sum(),
        Op::Range(_) | Op::Delete(_) => 0,
    }
}

/// The lengths of the keys and values that a member holds while it may not discard anything above `compacted`.
fn held(history: &History, compacted: Revision) -> impl Iterator<Item = usize> {
    let replaced = history.events(compacted.next(), history.revision()).iter().flat_map(|event| &event.prev_kv);
    history.live().chain(replaced).map(|kv: &KeyValue| kv.key().len() + kv.value().len())
}

impl Safeguards {
    pub fn note_request(&mut self, now: Moment, ticket: Ticket, request: &Request) {
        match request {
            Request::Kv(op) => self.request_bytes_max = self.request_bytes_max.max(stored_bytes(op)),
            Request::Expiring(expiring) => {
                let bytes = stored_bytes(&expiring.write) + Leases::BYTES_EACH;
                self.request_bytes_max = self.request_bytes_max.max(bytes);
            }
            Request::Member(MemberRequest::Remove { id }) => _ = self.removals.insert(ticket.0, (*id, now)),
            _ => {}
        }
    }

    pub fn note_answer(&mut self, ticket: Ticket, outcome: &Outcome) {
        if outcome.as_ref().is_err_and(|error| !Error::is_outcome_unknown(*error)) {
            self.removals.remove(&ticket.0);
        }
    }
}

impl Cluster {
    /// The history has moved on from the state `before`.
    pub(super) fn check_safeguards(&mut self, before: &Meta) {
        if self.history.meta().format >= Format::V2 {
            self.safeguards.keeps_values_since.get_or_insert(self.history.position().seq);
        }
        if self.setup.settings.quota_bytes < Settings::default().quota_bytes {
            self.check_quota(before);
        }
        let members = &self.history.meta().members;
        let founder = |id| self.place_of(id).filter(|place| *place < self.setup.nodes);
        // Only of founders is it certain that they vote.
        let Some(staying) = members.iter().map(|member| founder(member.id)).collect::<Option<Vec<_>>>() else { return };
        for left in
            before.members.iter().filter(|member| founder(member.id).is_some() && members.get(member.id).is_none())
        {
            let asked = self.safeguards.removals.values().filter(|(id, _)| *id == left.id).map(|(_, at)| *at).min();
            let was_dead = |place: &&usize| self.node(**place).is_none() && Some(self.machines[**place].ended) <= asked;
            let dead = staying.iter().filter(was_dead).count();
            assert!(2 * dead < staying.len(), "{} was removed while {dead} of the others were dead", left.id);
        }
    }

    fn check_quota(&mut self, before: &Meta) {
        let (history, quota_bytes) = (&self.history, self.setup.settings.quota_bytes);
        let content_bytes = held(history, history.meta().compacted).sum::<usize>() as u64;
        assert!(content_bytes <= quota_bytes + quota_bytes / 256, "{content_bytes} bytes are stored past the quota");

        let deletions =
            history.events(before.compacted, history.revision()).iter().filter(|event| event.kv.is_deletion());
        let copies = history.live().map(|kv| kv.key().len() + kv.value().len());
        let versions = held(history, before.compacted).chain(copies).chain(deletions.map(|event| event.kv.key().len()));
        let size_bytes = versions.map(version_bytes_max).sum::<u64>() + history.meta().leases.size_bytes();
        self.safeguards.size_bytes_max = self.safeguards.size_bytes_max.max(size_bytes + before.leases.size_bytes());
        let is_raised =
            history.meta().alarms.is_raised(AlarmKind::NoSpace) && !before.alarms.is_raised(AlarmKind::NoSpace);
        let needed_bytes = self.safeguards.size_bytes_max + self.safeguards.request_bytes_max;
        assert!(!is_raised || needed_bytes > quota_bytes, "NOSPACE, though {needed_bytes} bytes were enough");
        self.coverage.note_if(is_raised, Path::NoSpace);
    }

    pub(super) fn note_start_near_quota(&mut self) {
        let (meta, quota_bytes) = (self.history.meta(), self.setup.settings.quota_bytes);
        let is_near = quota_bytes < Settings::default().quota_bytes
            && held(&self.history, meta.compacted).map(version_bytes_max).sum::<u64>() > quota_bytes * 3 / 4;
        self.coverage.note_if(is_near && !meta.alarms.is_raised(AlarmKind::NoSpace), Path::RestartNearQuota);
    }

    /// `entries` are on their way to a peer.
    pub(super) fn check_entries(&mut self, entries: &[Bytes]) {
        let Some(since) = self.safeguards.keeps_values_since else { return };
        for entry in entries {
            let Ok(ArchivedCommand::Batch { frontier, records }) = access::<Command>(entry) else { continue };
            // A voided record's own `seq` says nothing of the state that it followed, but its batch's frontier does.
            if owned::<Seq>(&frontier.seq) < since {
                continue;
            }
            for record in records.iter() {
                let mut value_bytes = 0;
                for effect in record.effects.iter() {
                    self.coverage.note_if(matches!(effect, ArchivedEffect::KeepValue { .. }), Path::ValueKept);
                    value_bytes += if let ArchivedEffect::Put { value, .. } = effect { value.len() as u64 } else { 0 };
                }
                assert!(value_bytes <= self.safeguards.request_bytes_max, "a record is larger than any request");
            }
        }
    }

    /// Restarts every member with the default quota, and the memory for it. From then on the operator disarms `NOSPACE`.
    pub fn lift_quota(&mut self) {
        self.setup.settings.quota_bytes = Settings::default().quota_bytes;
        self.setup.memory_bytes = None;
        self.safeguards.is_quota_lifted = true;
        self.places().for_each(|place| self.crash(place, Crash::Kill));
    }

    /// True if there was an alarm to disarm.
    pub(super) fn disarm_if_lifted(&mut self) -> bool {
        let mut alarms = self.history.meta().alarms.iter().filter(|alarm| alarm.kind == AlarmKind::NoSpace);
        let Some(alarm) = alarms.next().filter(|_| self.safeguards.is_quota_lifted) else { return false };
        drop(alarms);
        if let Some(primary) = self.primary() {
            self.submit(primary, Call::internal(Request::Alarm(AlarmRequest::Disarm(alarm))));
        }
        true
    }
}
