//! Raft for one group, with no clock, socket or file inside.
//!
//! The driver feeds in ticks, messages and finished writes, then calls [`Raft::poll`] once for the whole batch. Messages
//! may be lost, repeated and reordered. There is no election timer here: a node has one for all its groups.

mod election;
mod follower;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod leader;
mod log;
mod message;
mod progress;
mod quorum;
#[cfg(test)]
mod tests;
mod writes;

use std::time::Duration;

use self::leader::Leader;
use self::log::Log;
use self::message::Body;
pub use self::message::Message;
pub use self::progress::Usage;
use self::writes::Writes;
use crate::api::{MemberId, Term};
use crate::engine::types::{
    Configuration, Entry, EntryId, HardState, LogIndex, LogWrite, Moment, RecoveredLog, WriteId,
};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub id: MemberId,
    pub heartbeat: Duration,
    /// A leader that has not heard from a quorum for this long steps down.
    pub quorum_timeout: Duration,
    /// An append holds at least one entry, and more only up to this size.
    pub append_bytes_max: usize,
    /// No further append is sent to a follower that has this much unacknowledged.
    pub in_flight_bytes_max: usize,
    pub in_flight_appends_max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Follower,
    PreCandidate,
    Candidate,
    Leader,
}

/// One asking of a quorum whether this node still leads. Never reused within a term.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct RoundId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Send {
        to: MemberId,
        message: Message,
    },
    /// Make this durable after all earlier writes, then call [`Raft::handle_durable`].
    Persist(LogWrite),
    /// A quorum would vote for this node. The driver chooses the term and calls [`Raft::campaign`].
    PreVoteWon,
    VoteRefusedForLongerLog {
        by: MemberId,
    },
    /// This round of the present term, and all before it, found this node still leading.
    Confirmed(RoundId),
    /// The log no longer holds what the follower lacks. Nothing is sent to it until [`Raft::snapshot_ended`].
    NeedsSnapshot {
        to: MemberId,
    },
    /// The follower lacks entries that it has acknowledged. It is sent them again.
    RolledBack {
        follower: MemberId,
    },
}

#[derive(Debug)]
enum State {
    Follower {
        leader: Option<MemberId>,
        /// The newest entry to acknowledge to `leader`, once for a whole batch of appends.
        accepted: Option<EntryId>,
    },
    PreCandidate {
        votes: Vec<MemberId>,
        is_win_reported: bool,
    },
    Candidate {
        votes: Vec<MemberId>,
        /// The write that holds this node's vote for itself.
        vote_write: WriteId,
        /// The lowest other member that has asked for votes in this term.
        contender: Option<MemberId>,
    },
    Leader(Leader),
}

impl State {
    const fn following(leader: Option<MemberId>) -> Self {
        Self::Follower { leader, accepted: None }
    }
}

#[derive(Debug)]
pub struct Raft {
    config: Config,
    hard_state: HardState,
    state: State,
    log: Log,
    writes: Writes,
    refuses_pre_votes: bool,
    is_contradicted: bool,
    /// The latest time that the driver has passed in.
    now: Moment,
    outbox: Vec<Action>,
}

impl Raft {
    pub fn new(config: Config, log: RecoveredLog, configuration_at_base: Configuration, now: Moment) -> Self {
        let hard_state = log.hard_state;
        let log = Log::new(log, configuration_at_base);
        assert!(hard_state.term >= log.last().term, "a term is durable no later than its entries");
        Self {
            config,
            hard_state,
            state: State::following(None),
            log,
            writes: Writes::new(hard_state),
            refuses_pre_votes: false,
            is_contradicted: false,
            now,
            outbox: Vec::new(),
        }
    }

    pub fn handle_message(&mut self, now: Moment, from: MemberId, message: Message) {
        self.now = now;
        let Message { term, body, entries } = message;
        match body {
            Body::PreVote { last } => self.handle_pre_vote(from, last),
            Body::PreVoteReply { is_granted } => self.handle_pre_vote_reply(from, term, is_granted),
            _ if !self.admit(from, term, body) => {}
            Body::Vote { last } => self.handle_vote(from, last),
            Body::VoteGranted => self.handle_vote_granted(from),
            Body::VoteRefusedForLongerLog => self.handle_vote_refused(from),
            Body::Append { previous, commit, attempt } => self.handle_append(from, previous, entries, commit, attempt),
            Body::Heartbeat { commit, round } => self.handle_heartbeat(from, commit, round),
            Body::Accepted { last } => self.handle_accepted(from, last),
            Body::Rejected { hint, attempt } => self.handle_rejected(from, hint, attempt),
            Body::HeartbeatReply { last, round } => self.handle_heartbeat_reply(from, last, round),
            Body::Outdated => {}
        }
    }

    /// Moves to a higher term, tells the sender of a request from a lower one, and says whether the message counts.
    fn admit(&mut self, from: MemberId, term: Term, body: Body) -> bool {
        if term > self.term() {
            self.enter_term(term);
        }
        let is_current = term == self.term();
        if !is_current && matches!(body, Body::Vote { .. } | Body::Append { .. } | Body::Heartbeat { .. }) {
            self.send(from, Body::Outdated);
        }
        is_current
    }

    fn enter_term(&mut self, term: Term) {
        assert!(term > self.term(), "terms only rise");
        self.hard_state = HardState { term, vote: None };
        self.state = State::following(None);
        self.writes.drop_held();
    }

    /// `write` and all earlier writes are durable.
    pub fn handle_durable(&mut self, write: WriteId) {
        if let Some(index) = self.writes.complete(write) {
            self.log.mark_durable(index);
        }
        self.count_votes();
        self.advance_commit();
    }

    /// Hands out what the inputs since the last call have caused, with at most one write.
    pub fn poll(&mut self, now: Moment, out: &mut Vec<Action>) {
        self.now = now;
        self.acknowledge();
        self.report_pre_vote();
        out.extend(self.writes.issue(self.hard_state, &mut self.log).map(Action::Persist));
        self.replicate();
        out.append(&mut self.outbox);
        self.writes.release(out);
    }

    fn send(&mut self, to: MemberId, body: Body) {
        self.outbox.push(Action::Send { to, message: Message::new(self.term(), body) });
    }

    /// Sends a promise, once all that this node now holds is durable. Otherwise it could vote or acknowledge, lose
    /// power, forget, and promise the opposite.
    fn send_when_durable(&mut self, to: MemberId, body: Body) {
        self.writes.hold(self.covering_write(), to, Message::new(self.term(), body));
    }

    fn covering_write(&self) -> WriteId {
        self.writes.covering(self.hard_state, &self.log)
    }

    /// Frees the entries up to `through`, or as many of them as have been handed out for writing.
    pub fn compact(&mut self, through: LogIndex) {
        self.log.compact(through);
    }

    pub fn term(&self) -> Term {
        self.hard_state.term
    }

    pub fn role(&self) -> Role {
        match self.state {
            State::Follower { .. } => Role::Follower,
            State::PreCandidate { .. } => Role::PreCandidate,
            State::Candidate { .. } => Role::Candidate,
            State::Leader(_) => Role::Leader,
        }
    }

    pub fn leader(&self) -> Option<MemberId> {
        match self.state {
            State::Follower { leader, .. } => leader,
            State::Leader(_) => Some(self.config.id),
            State::PreCandidate { .. } | State::Candidate { .. } => None,
        }
    }

    /// May be above [`Self::durable`]: a quorum need not include this node.
    pub fn commit(&self) -> LogIndex {
        self.log.commit()
    }

    pub fn last(&self) -> EntryId {
        self.log.last()
    }

    /// The entry before the first one in memory.
    pub fn base(&self) -> EntryId {
        self.log.base()
    }

    /// How far the present log is on this node's disk.
    pub fn durable(&self) -> LogIndex {
        self.log.durable()
    }

    /// The memory that the entries take.
    pub fn log_bytes(&self) -> usize {
        self.log.bytes()
    }

    pub fn entry(&self, index: LogIndex) -> Option<&Entry> {
        self.log.entry(index)
    }

    /// The entry at `index`, from the base to the last.
    pub fn id_at(&self, index: LogIndex) -> Option<EntryId> {
        self.log.id_at(index)
    }

    /// The newest configuration in the log, which is in force whether or not it is committed.
    pub fn configuration(&self) -> &Configuration {
        self.log.configuration()
    }

    /// The configuration as of `index`, or of the base if that is later.
    pub fn configuration_at(&self, index: LogIndex) -> &Configuration {
        self.log.configuration_at(index)
    }

    pub fn is_configuration_committed(&self) -> bool {
        self.log.configuration_index() <= self.log.commit()
    }
}
