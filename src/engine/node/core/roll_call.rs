//! Before a request that makes the cluster depend on certain members, the primary asks them whether they are there.
//! A member's last sign of life says nothing of a death a moment ago, so only answers to a later round count.

use super::Core;
use super::calls::OpenCall;
use crate::api::{Error, MemberId, MemberRequest, Request, Term};
use crate::engine::raft::RoundId;
use crate::engine::types::{Configuration, Moment};

pub(super) struct RollCall {
    pending: OpenCall,
    term: Term,
    round: RoundId,
    until: Moment,
}

#[inline]
pub(super) fn needs_roll_call(request: &Request) -> bool {
    use MemberRequest::{Promote, Remove};
    matches!(request, Request::Member(Remove { .. } | Promote { .. }) | Request::MovePrimary { .. })
}

/// A request that names no fitting member passes, for evaluation to refuse it.
fn check_presence(
    request: &Request,
    group: &Configuration,
    is_present: impl Fn(MemberId) -> bool,
) -> Result<(), Error> {
    let mut voters = group.voters.to_vec();
    match *request {
        Request::Member(MemberRequest::Remove { id }) if voters.contains(&id) => voters.retain(|voter| *voter != id),
        Request::Member(MemberRequest::Promote { id }) if group.learners.contains(&id) => match is_present(id) {
            true => voters.push(id),
            false => return Err(Error::LearnerNotReady),
        },
        Request::MovePrimary { target } if voters.contains(&target) => voters = vec![target],
        _ => return Ok(()),
    }
    let present = voters.iter().filter(|voter| is_present(**voter)).count();
    if 2 * present > voters.len() || voters.is_empty() { Ok(()) } else { Err(Error::Unhealthy) }
}

impl Core {
    pub(super) fn begin_roll_call(&mut self, pending: OpenCall) {
        let term = self.seen.standing.epoch.as_ref().expect("only the primary calls the roll").term;
        let until = pending.deadline.min(self.now + self.node.settings.election_timeout * 2);
        match self.shards[0].request_confirmation(term) {
            Some(round) => self.roll_calls.push(RollCall { pending, term, round, until }),
            None => self.park(pending),
        }
    }

    pub(super) fn end_roll_calls(&mut self) {
        for roll in std::mem::take(&mut self.roll_calls) {
            let standing = &self.seen.standing;
            if standing.draining.is_some() || standing.epoch.as_ref().is_none_or(|epoch| epoch.term != roll.term) {
                self.park(roll.pending);
                continue;
            }
            let (group, call) = (self.shards[0].raft(), &roll.pending.call);
            let is_present = |member| group.term() == roll.term && group.has_answered(member, roll.round);
            match check_presence(&call.request, group.configuration(), is_present) {
                Ok(()) => self.evaluate_alone(roll.pending),
                Err(_) if self.now < roll.until => self.roll_calls.push(roll),
                Err(error) => {
                    let verdict = self.seen.policy.auth.authorize_root(&call.caller, self.node.host.unix_seconds());
                    self.respond(roll.pending.origin, verdict.and(Err(error)));
                }
            }
        }
    }
}
