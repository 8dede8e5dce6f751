//! Pre-votes and votes.
//!
//! A node answers both whatever its own configuration says of it: the candidate may hold a newer one in which it votes.

use super::message::Body;
use super::{Action, Raft, Role, State, quorum};
use crate::api::{MemberId, Term};
use crate::engine::types::{EntryId, Moment};

impl Raft {
    /// While set, pre-votes are refused because the node hears a working primary. Real votes never are for that.
    pub fn refuse_pre_votes(&mut self, refuse: bool) {
        self.refuses_pre_votes = refuse;
    }

    /// Whether this node is a voter, or was one before a change that it doesn't know to be committed. In the second
    /// case it may hold the only copy of that change, and then nobody else can be elected.
    pub fn can_campaign(&self) -> bool {
        let id = self.config.id;
        self.configuration().voters.contains(&id)
            || (!self.is_configuration_committed()
                && self.configuration_at(self.log.configuration_index().previous()).voters.contains(&id))
    }

    /// Asks the voters whether they would elect this node, changing nobody's term. A leader stays as it is.
    pub fn pre_campaign(&mut self) {
        if !self.can_campaign() || self.role() == Role::Leader {
            return;
        }
        self.acknowledge();
        self.state = State::PreCandidate { votes: vec![self.config.id], is_win_reported: false };
        for voter in self.other_voters() {
            self.send(voter, Body::PreVote { last: self.last() });
        }
    }

    /// Stands for election in `term`, unless that is past, or is this node's own and already has a vote or a leader.
    pub fn campaign(&mut self, now: Moment, term: Term) {
        self.now = now;
        // An entry of the term proves that it had a leader, whose new voters may never have voted in it.
        let is_open = self.hard_state.vote.is_none() && self.leader().is_none() && self.last().term < term;
        if !self.can_campaign() || term < self.term() || (term == self.term() && !is_open) {
            return;
        }
        if term > self.term() {
            self.enter_term(term);
        }
        self.hard_state.vote = Some(self.config.id);
        self.state =
            State::Candidate { votes: vec![self.config.id], vote_write: self.covering_write(), contender: None };
        // The requests wait for the disk too, or a vote won with entries that a crash then loses could still count.
        for voter in self.other_voters() {
            self.send_when_durable(voter, Body::Vote { last: self.last() });
        }
    }

    /// Becomes a follower in the same term, with no leader.
    pub fn resign(&mut self) {
        self.acknowledge();
        self.state = State::following(None);
    }

    /// While this node is a candidate: the lowest other member that stands in the same term, and so splits the vote.
    pub fn contender(&self) -> Option<MemberId> {
        if let State::Candidate { contender, .. } = self.state { contender } else { None }
    }

    fn other_voters(&self) -> Vec<MemberId> {
        self.configuration().voters.iter().copied().filter(|&voter| voter != self.config.id).collect()
    }

    pub(super) fn handle_pre_vote(&mut self, from: MemberId, last: EntryId) {
        self.send(from, Body::PreVoteReply { is_granted: !self.refuses_pre_votes && last >= self.last() });
    }

    /// A pre-vote goes on through a change of term, so that a node whose term is behind needs no second try.
    pub(super) fn handle_pre_vote_reply(&mut self, from: MemberId, term: Term, is_granted: bool) {
        let State::PreCandidate { votes, .. } = &mut self.state else { return };
        if is_granted && !votes.contains(&from) {
            votes.push(from);
        }
        if term > self.term() {
            let state = std::mem::replace(&mut self.state, State::following(None));
            self.enter_term(term);
            self.state = state;
        }
    }

    pub(super) fn report_pre_vote(&mut self) {
        if let State::PreCandidate { votes, is_win_reported: is_reported @ false } = &mut self.state
            && quorum::is_won(&self.log.configuration().voters, votes)
        {
            *is_reported = true;
            self.outbox.push(Action::PreVoteWon);
        }
    }

    pub(super) fn handle_vote(&mut self, from: MemberId, last: EntryId) {
        if let State::Candidate { contender, .. } = &mut self.state {
            *contender = Some(contender.map_or(from, |other| other.min(from)));
        }
        if last < self.last() {
            self.send(from, Body::VoteRefusedForLongerLog);
        } else if self.hard_state.vote.map_or(self.leader().is_none(), |vote| vote == from) {
            self.hard_state.vote = Some(from);
            if self.role() == Role::PreCandidate {
                self.state = State::following(None);
            }
            self.send_when_durable(from, Body::VoteGranted);
        }
    }

    pub(super) fn handle_vote_granted(&mut self, from: MemberId) {
        if let State::Candidate { votes, .. } = &mut self.state
            && !votes.contains(&from)
        {
            votes.push(from);
            self.count_votes();
        }
    }

    pub(super) fn handle_vote_refused(&mut self, from: MemberId) {
        if self.role() == Role::Candidate {
            self.outbox.push(Action::VoteRefusedForLongerLog { by: from });
        }
    }

    pub(super) fn count_votes(&mut self) {
        if let State::Candidate { votes, vote_write, .. } = &mut self.state
            && self.writes.is_durable(*vote_write)
            && quorum::is_won(&self.log.configuration().voters, votes)
        {
            let votes = std::mem::take(votes);
            self.become_leader(&votes);
        }
    }
}
