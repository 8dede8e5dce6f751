//! Before a request that makes the cluster depend on certain members, the primary asks them whether they are there.
//! A member's last sign of life says nothing of a death a moment ago, so only answers to a later round count.

use super::open_call::{Next, OpenCall, Released};
use crate::api::{Error, MemberId, MemberRequest, Request, Term};
use crate::engine::auth::AuthState;
use crate::engine::node::{Node, Shard};
use crate::engine::raft::RoundId;
use crate::engine::types::{Configuration, Moment};

#[derive(Default)]
pub(super) struct RollCalls(Vec<RollCall>);

struct RollCall {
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

impl RollCalls {
    /// Releases the call at once if the group can start no round in `term`.
    pub fn begin(&mut self, pending: OpenCall, group: &mut Shard, term: Term, until: Moment) -> Released {
        let Some(round) = group.request_confirmation(term) else { return vec![(pending, Next::Park)] };
        self.0.push(RollCall { until: until.min(pending.deadline), pending, term, round });
        Released::new()
    }

    /// Releases the calls whose members have answered, or have had their time. `led` is the epoch that this node
    /// evaluates in.
    pub fn end(&mut self, now: Moment, led: Option<Term>, shard: &Shard, node: &Node, auth: &AuthState) -> Released {
        let mut released = Released::new();
        for roll in std::mem::take(&mut self.0) {
            let (group, call) = (shard.raft(), &roll.pending.call);
            let is_present = |member| group.term() == roll.term && group.has_answered(member, roll.round);
            let next = match check_presence(&call.request, group.configuration(), is_present) {
                _ if led != Some(roll.term) => Next::Park,
                Ok(()) => Next::Evaluate,
                Err(_) if now < roll.until => {
                    self.0.push(roll);
                    continue;
                }
                Err(error) => {
                    Next::Refuse(auth.authorize_root(&call.caller, node.host.unix_seconds()).err().unwrap_or(error))
                }
            };
            released.push((roll.pending, next));
        }
        released
    }
}
