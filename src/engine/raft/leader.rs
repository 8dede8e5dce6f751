//! Leading: proposals, commitment, heartbeats and confirmation rounds.

use bytes::Bytes;

use super::message::{Attempt, Body};
use super::progress::{Progress, Usage};
use super::{Action, Message, Raft, RoundId, State, quorum};
use crate::api::MemberId;
use crate::engine::types::{Configuration, Encode, EntryId, EntryKind, LogIndex, Moment};

#[derive(Debug)]
pub(super) struct Leader {
    /// Every other member of the newest configuration.
    followers: Vec<Progress>,
    heartbeat_due: Moment,
    /// Every heartbeat carries this round, so an answer naming it was given after it began.
    round_begun: RoundId,
    round_confirmed: RoundId,
    is_round_wanted: bool,
}

impl Leader {
    fn follower(&self, id: MemberId) -> Option<&Progress> {
        self.followers.iter().find(|follower| follower.id == id)
    }

    /// What a majority of `voters` has reached. The one voter that is not a follower is the leader, with `own`.
    fn reached<T: Copy + Default + Ord>(&self, voters: &[MemberId], own: T, value_of: impl Fn(&Progress) -> T) -> T {
        quorum::reached(voters, |voter| self.follower(voter).map_or(own, &value_of))
    }
}

impl Raft {
    pub(super) fn become_leader(&mut self, votes: &[MemberId]) {
        self.state = State::Leader(Leader {
            followers: Vec::new(),
            heartbeat_due: self.now + self.config.heartbeat,
            round_begun: RoundId(0),
            round_confirmed: RoundId(0),
            is_round_wanted: false,
        });
        self.log.append(self.term(), EntryKind::Blank, Bytes::new());
        self.track_members();
        for &voter in votes {
            self.hear(voter);
        }
    }

    /// Matches the followers to the configuration. A new one is sent the last entry first.
    fn track_members(&mut self) {
        let State::Leader(leader) = &mut self.state else { return };
        let Configuration { voters, learners } = self.log.configuration();
        leader.followers.retain(|follower| voters.contains(&follower.id) || learners.contains(&follower.id));
        for &id in voters.iter().chain(learners) {
            if id != self.config.id && leader.follower(id).is_none() {
                leader.followers.push(Progress::new(id, self.log.last().index.previous(), self.now));
            }
        }
    }

    /// Appends a command, if this node leads.
    pub fn propose(&mut self, data: Bytes) -> Option<EntryId> {
        self.leading()?;
        Some(self.log.append(self.term(), EntryKind::Command, data))
    }

    /// Appends a configuration that differs by at most one voter. It is in force at once.
    ///
    /// Refused until the previous one and an entry of this term are committed: otherwise two leaders' changes to one
    /// configuration could have quorums that don't overlap.
    pub fn propose_configuration(&mut self, next: Configuration) -> Option<EntryId> {
        self.leading()?;
        if !self.is_configuration_committed() || self.log.committed().term != self.term() {
            return None;
        }
        let missing = |from: &[MemberId], of: &[MemberId]| of.iter().filter(|voter| !from.contains(voter)).count();
        let voters = &self.configuration().voters;
        assert!(missing(voters, &next.voters) + missing(&next.voters, voters) <= 1, "one voter changes at a time");
        assert!(!next.voters.is_empty(), "a group keeps a voter");
        let id = self.log.append(self.term(), EntryKind::Configuration, next.encode().into());
        self.track_members();
        Some(id)
    }

    /// Names a round that begins after this call. One is in flight at a time, and all who ask meanwhile share the next.
    pub fn request_confirmation(&mut self) -> Option<RoundId> {
        let State::Leader(leader) = &mut self.state else { return None };
        leader.is_round_wanted = true;
        Some(RoundId(leader.round_begun.0 + 1))
    }

    /// Whether this node leads as the only voter of a committed configuration, so that nobody else can be elected.
    pub fn is_sole_voter(&self) -> bool {
        self.leading().is_some() && self.configuration().voters == [self.config.id] && self.is_configuration_committed()
    }

    /// How far a member's log is known to be durable and equal to this leader's.
    pub fn matched(&self, peer: MemberId) -> Option<LogIndex> {
        let leader = self.leading()?;
        if peer == self.config.id { Some(self.durable()) } else { Some(leader.follower(peer)?.matched) }
    }

    /// Whether a member has answered this leader since `round` began. It always answers itself.
    pub fn has_answered(&self, peer: MemberId, round: RoundId) -> bool {
        let Some(leader) = self.leading() else { return false };
        peer == self.config.id
            || leader.follower(peer).is_some_and(|follower| follower.round >= round && !follower.is_cut_off)
    }

    /// Whether this leader has heard from a member within the quorum timeout, and not lost its connection since. It always hears itself.
    pub fn is_active(&self, peer: MemberId) -> bool {
        let Some(leader) = self.leading() else { return false };
        let heard_at =
            leader.follower(peer).filter(|follower| !follower.is_cut_off).and_then(|follower| follower.heard_at);
        peer == self.config.id || heard_at.is_some_and(|heard_at| self.now - heard_at < self.config.quorum_timeout)
    }

    /// Reports each follower's traffic, and takes how many bytes may now be in flight to it.
    pub fn pace(&mut self, mut share_of: impl FnMut(MemberId, Usage) -> usize) {
        if let State::Leader(leader) = &mut self.state {
            leader.followers.iter_mut().for_each(|follower| follower.pace(&mut share_of));
        }
    }

    /// The peer's connection broke, so what was in flight may be lost.
    pub fn handle_unreachable(&mut self, peer: MemberId) {
        if let Some(follower) = follower_mut(&mut self.state, peer) {
            follower.is_cut_off = true;
            follower.stop_streaming();
        }
    }

    /// The transfer that [`Action::NeedsSnapshot`] asked for is over, well or badly.
    pub fn snapshot_ended(&mut self, to: MemberId) {
        if let Some(follower) = follower_mut(&mut self.state, to) {
            follower.handle_snapshot_ended();
        }
    }

    /// Sends heartbeats and probes that are due, and steps down if no quorum has been heard for too long.
    pub fn handle_tick(&mut self, now: Moment) {
        self.now = now;
        let State::Leader(leader) = &mut self.state else { return };
        if now < leader.heartbeat_due {
            return;
        }
        let heard_at = |follower: &Progress| follower.heard_at.unwrap_or(follower.tracked_since);
        if now - leader.reached(&self.log.configuration().voters, now, heard_at) >= self.config.quorum_timeout {
            return self.resign();
        }
        leader.heartbeat_due = now + self.config.heartbeat;
        let (round, config) = (leader.round_begun, self.config);
        self.send_heartbeats(|follower, _| follower.handle_heartbeat_due(now, round, &config));
    }

    fn leading(&self) -> Option<&Leader> {
        match &self.state {
            State::Leader(leader) => Some(leader),
            _ => None,
        }
    }

    fn hear(&mut self, from: MemberId) -> Option<&mut Progress> {
        let follower = follower_mut(&mut self.state, from)?;
        (follower.heard_at, follower.is_cut_off) = (Some(self.now), false);
        Some(follower)
    }

    pub(super) fn handle_accepted(&mut self, from: MemberId, last: EntryId) {
        // A follower may answer with the base of its log, which a later leader can have given it.
        let is_ours = self.log.holds(last) || last.index < self.base().index;
        let now = self.now;
        if is_ours && let Some(follower) = self.hear(from) {
            follower.handle_accepted(now, last.index);
            self.advance_commit();
        }
    }

    pub(super) fn handle_rejected(&mut self, from: MemberId, hint: EntryId, attempt: Attempt) {
        self.hear(from);
        if let Some(follower) = follower_mut(&mut self.state, from) {
            follower.handle_rejected(hint, attempt, &self.log, &mut self.outbox);
        }
    }

    pub(super) fn handle_heartbeat_reply(&mut self, from: MemberId, last: LogIndex, round: RoundId) {
        if let Some(follower) = self.hear(from) {
            follower.handle_heartbeat_reply(last, round);
        }
    }

    pub(super) fn advance_commit(&mut self) {
        let Some(leader) = self.leading() else { return };
        let index = leader.reached(&self.configuration().voters, self.durable(), |follower| follower.matched);
        // Counting copies commits only an entry of this term; earlier ones could still be replaced.
        if self.log.holds(EntryId { term: self.term(), index }) {
            self.log.commit_through(index);
            if !self.can_campaign() {
                self.send_heartbeats(|_, _| true);
                self.resign();
            }
        }
    }

    pub(super) fn replicate(&mut self) {
        self.confirm_round();
        let State::Leader(leader) = &mut self.state else { return };
        for follower in &mut leader.followers {
            follower.poll(self.hard_state.term, &self.log, &self.config, &mut self.outbox);
        }
        if leader.is_round_wanted && leader.round_confirmed == leader.round_begun {
            leader.is_round_wanted = false;
            leader.round_begun.0 += 1;
            self.send_heartbeats(|follower, configuration| configuration.voters.contains(&follower.id));
            self.confirm_round();
        }
    }

    fn confirm_round(&mut self) {
        let State::Leader(leader) = &mut self.state else { return };
        let round = leader.round_begun;
        if leader.round_confirmed < round
            && leader.reached(&self.log.configuration().voters, true, |follower| follower.round == round)
        {
            leader.round_confirmed = round;
            self.outbox.push(Action::Confirmed(round));
        }
    }

    fn send_heartbeats(&mut self, mut is_for: impl FnMut(&mut Progress, &Configuration) -> bool) {
        let State::Leader(leader) = &mut self.state else { return };
        let body = Body::Heartbeat { commit: self.log.committed(), round: leader.round_begun };
        for follower in &mut leader.followers {
            if is_for(follower, self.log.configuration()) {
                self.outbox.push(Action::Send { to: follower.id, message: Message::new(self.hard_state.term, body) });
            }
        }
    }
}

fn follower_mut(state: &mut State, id: MemberId) -> Option<&mut Progress> {
    let State::Leader(leader) = state else { return None };
    leader.followers.iter_mut().find(|follower| follower.id == id)
}
