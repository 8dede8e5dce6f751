//! Changes to members, alarms and users.

use super::Evaluator;
use crate::api::{
    Alarm, AlarmKind, AuthRequest, AuthResponse, Error, Member, MemberId, MemberList, MemberRequest, Response,
};
use crate::engine::meta::{Alarms, MetaChange};
use crate::engine::node::Node;
use crate::engine::node::epoch::Epoch;
use crate::engine::node::mail::Outbox;
use crate::engine::node::report::Report;
use crate::engine::types::{Moment, Seq};

/// Raises the alarm for a write that found no room, unless compacted history has yet to go. Returns the `seq` at which
/// it shows, so that a client who has been refused finds it raised.
pub(in crate::engine::node) fn raise_no_space(
    node: &Node,
    epoch: &Epoch,
    now: Moment,
    out: &mut Outbox,
) -> Option<Seq> {
    if epoch.newest.read().meta.alarms.is_raised(AlarmKind::NoSpace) {
        return None;
    }
    let effects = &mut Vec::new();
    let mut evaluator = Evaluator::begin(node, epoch, now, node.all_shards(), effects)?;
    if node.has_discarded(evaluator.policy().compacted) {
        tracing::warn!(quota_bytes = node.settings.quota_bytes, "a write would take the data over its quota");
        evaluator.set_alarm(Alarm { member: node.identity.member, kind: AlarmKind::NoSpace }, true).ok()?;
    }
    evaluator.queue_records(None, out).map(|position| position.seq)
}

impl Evaluator<'_> {
    pub(super) fn run_member(&mut self, request: &MemberRequest) -> Result<MemberList, Error> {
        let members = self.policy().members.clone();
        let mut added = None;
        let change = match request {
            MemberRequest::Add { peer_urls, is_learner } => {
                let random_id = || u64::from_le_bytes(*self.node.host.entropy().first_chunk().expect("32 bytes"));
                let member = members.admit(peer_urls, *is_learner, self.node.settings.learners_max, random_id)?;
                MetaChange::PutMember(added.insert(member).clone())
            }
            MemberRequest::Update { id, peer_urls } => MetaChange::PutMember(members.readdressed(*id, peer_urls)?),
            MemberRequest::Promote { id } => {
                MetaChange::PutMember(self.promoted(members.get(*id).ok_or(Error::MemberNotFound)?)?)
            }
            MemberRequest::Remove { id } => {
                members.get(*id).ok_or(Error::MemberNotFound)?;
                self.check_quorum_without(*id)?;
                MetaChange::MemberDeparts(*id)
            }
            MemberRequest::List { .. } => return Err(Error::Unsupported),
        };
        self.check_last_change_is_complete()?;
        match request {
            // Another primary must remove this one. The core hands over, and then forwards the call.
            MemberRequest::Remove { id } if *id == self.node.identity.member => return Err(Error::NotPrimary),
            MemberRequest::Promote { id } => {
                self.epoch.newest.write().promoting = Some((*id, self.now + self.node.settings.request_timeout));
            }
            _ => {}
        }
        self.write_meta(change);
        Ok(MemberList { added, members: self.policy().members.iter().cloned().collect() })
    }

    fn promoted(&self, member: &Member) -> Result<Member, Error> {
        if !member.is_learner {
            return Err(Error::NotLearner);
        }
        let is_caught_up =
            |report: &Report| report.seat(member.id).is_some_and(|seat| seat.is_caught_up(report.commit));
        if !self.node.every_report(is_caught_up) {
            return Err(Error::LearnerNotReady);
        }
        Ok(Member { is_learner: false, ..member.clone() })
    }

    fn check_quorum_without(&self, leaving: MemberId) -> Result<(), Error> {
        let staying = |report: &Report, only_active: bool| {
            report.voters().filter(|seat| seat.member != leaving && (seat.is_active || !only_active)).count()
        };
        if !self.node.every_report(|report| staying(report, false) > 0) {
            return Err(Error::NotEnoughStarted);
        }
        let keeps_quorum = self.node.every_report(|report| 2 * staying(report, true) > staying(report, false));
        if keeps_quorum { Ok(()) } else { Err(Error::Unhealthy) }
    }

    fn check_last_change_is_complete(&self) -> Result<(), Error> {
        let promoting = self.epoch.newest.read().promoting.filter(|(_, until)| self.now < *until);
        let members = &self.policy().members;
        let is_complete = |report: &Report| {
            report.seats_exactly(members)
                && promoting.is_none_or(|(id, _)| report.has_voter(id) || members.get(id).is_none())
        };
        if self.node.every_report(is_complete) { Ok(()) } else { Err(Error::Unhealthy) }
    }

    pub(super) fn check_successor(&self, successor: MemberId) -> Result<Response, Error> {
        let can_lead = self.policy().members.get(successor).is_some()
            && self.node.every_report(|report| report.has_voter(successor));
        if can_lead { Ok(Response::Done) } else { Err(Error::BadTransferee) }
    }

    pub(super) fn set_alarm(&mut self, alarm: Alarm, is_raised: bool) -> Result<Response, Error> {
        let alarms = &self.policy().alarms;
        match (alarms.contains(alarm), is_raised) {
            (false, false) => return Ok(Response::Alarms(Vec::new())),
            (true, true) => {}
            (false, true) if alarms.iter().len() >= Alarms::COUNT_MAX => return Err(Error::TooManyRequests),
            (false, true) => self.write_meta(MetaChange::RaiseAlarm(alarm)),
            (true, false) => self.write_meta(MetaChange::DisarmAlarm(alarm)),
        }
        Ok(Response::Alarms(vec![alarm]))
    }

    pub(super) fn run_auth(&mut self, request: &AuthRequest) -> Result<Response, Error> {
        let change = self.policy().auth.evaluate(request, self.node.host.entropy())?;
        self.write_meta(MetaChange::Auth(change));
        Ok(Response::Auth(AuthResponse::Done))
    }
}
