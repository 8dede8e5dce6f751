//! One shard, as its owning core drives it: a Raft group, its storage, and the applying of its log.

mod apply;
mod health;
mod large_write;
mod lead;
mod receive;
mod restart;
mod send;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use self::apply::Applier;
use self::health::Health;
use self::large_write::{Hold, LargeWrite};
use self::lead::{Bid, Lead};
use self::receive::Incoming;
use self::restart::{Restarted, restart};
use self::send::Outgoing;
use self::upkeep::Upkeep;
use super::mail::{CoordinatorEvent, GroupOrder, Outbox};
use super::message::{Body, Note, SnapshotPart};
use super::{Halt, Node, Output, PeerMessage, Unsound};
use crate::api::{MemberId, Term};
use crate::engine::meta::Format;
use crate::engine::raft::{self, Action, Raft, Role, RoundId};
use crate::engine::storage::{DiskCompletion, DiskRequest, Fault, Files, ShardStorage, StorageError, StorageEvent};
use crate::engine::types::{EntryId, LogIndex, Moment, ShardId};

const APPEND_BYTES_MAX: usize = 1 << 20;
const IN_FLIGHT_BYTES_MAX: usize = 8 << 20;
/// Enough for one append after each write of the disk, over a round trip of half a second.
const IN_FLIGHT_APPENDS_MAX: usize = 4096;

pub struct Shard {
    id: ShardId,
    node: Arc<Node>,
    raft: Raft,
    storage: ShardStorage,
    applier: Applier,
    bid: Bid,
    /// Present from when the shard joins this node's epoch until it has undone what lies above the frozen frontier.
    lead: Option<Lead>,
    large_write: Option<LargeWrite>,
    /// The primary that wants to know when this entry is applied.
    asked_applied: Option<(MemberId, LogIndex)>,
    health: Health,
    upkeep: Upkeep,
    outgoing: Vec<Outgoing>,
    incoming: Option<Incoming>,
    /// The latest round that found this node leading, with its term.
    confirmed: (Term, RoundId),
    /// Entries have come since the last poll, and whether that poll put applying off.
    has_unwritten_input: bool,
    has_put_off_applying: bool,
    failure: Option<StorageError>,
    actions: Vec<Action>,
    disk_requests: Vec<DiskRequest>,
    storage_events: Vec<StorageEvent>,
}

impl Shard {
    /// Loads the checkpoint and applies the log as far as it is known to be committed. The meta shard must be
    /// opened first, or on another thread: the others keep pace with it, to learn what has been compacted.
    pub fn open(node: &Arc<Node>, id: ShardId, files: &mut dyn Files, now: Moment) -> Result<Self, StorageError> {
        let settings = &node.settings;
        let Restarted { storage, checkpoint, applier, log, configuration } = restart(node, id, files)?;
        let config = raft::Config {
            id: node.identity.member,
            heartbeat: settings.heartbeat,
            quorum_timeout: settings.election_timeout * 2,
            append_bytes_max: APPEND_BYTES_MAX,
            in_flight_bytes_max: IN_FLIGHT_BYTES_MAX,
            in_flight_appends_max: IN_FLIGHT_APPENDS_MAX,
        };
        let mut shard = Self {
            id,
            node: node.clone(),
            raft: Raft::new(config, log, configuration, now),
            storage,
            applier,
            bid: Bid::default(),
            lead: None,
            large_write: None,
            asked_applied: None,
            health: Health::default(),
            upkeep: Upkeep::default(),
            outgoing: Vec::new(),
            incoming: None,
            confirmed: Default::default(),
            has_unwritten_input: false,
            has_put_off_applying: false,
            failure: None,
            actions: Vec::new(),
            disk_requests: Vec::new(),
            storage_events: Vec::new(),
        };
        shard.upkeep.note_checkpoint(checkpoint.position, checkpoint.base);
        shard.set_applied(shard.applier.applied());
        node.raise_term(shard.raft.last().term);
        shard.publish_sizes();
        shard.publish_report(now, &mut Outbox::default());
        Ok(shard)
    }

    pub(super) fn id(&self) -> ShardId {
        self.id
    }

    pub(super) fn raft(&self) -> &Raft {
        &self.raft
    }

    pub(super) fn handle_raft(&mut self, now: Moment, from: MemberId, message: raft::Message) {
        self.raft.refuse_pre_votes(self.node.refuses_pre_votes.load(Acquire));
        let last = self.raft.last();
        self.raft.handle_message(now, from, message);
        self.withdraw_if_contradicted();
        self.has_unwritten_input |= self.raft.last() != last;
    }

    pub(super) fn handle_snapshot(&mut self, now: Moment, from: MemberId, part: SnapshotPart, out: &mut Outbox) {
        match part {
            SnapshotPart::Chunk { term, transfer, number, data } => {
                // Only a term's leader sends a snapshot. A member that has just asked for pre-votes has forgotten it.
                if number == 0 && term == self.raft.term() && self.raft.leader().is_none_or(|leader| leader == from) {
                    self.begin_incoming(now, from, transfer);
                }
                self.receive_chunk(from, transfer, number, data, out);
            }
            SnapshotPart::Ack { transfer, next } => self.handle_chunks_taken(now, transfer, next),
            SnapshotPart::Over { transfer } => self.handle_transfer_over(now, transfer),
        }
    }

    pub(super) fn handle_disk(&mut self, completion: DiskCompletion) {
        self.storage.handle_completion(completion);
    }

    pub(super) fn handle_order(&mut self, now: Moment, order: GroupOrder) {
        match order {
            GroupOrder::PreCampaign => self.raft.pre_campaign(),
            GroupOrder::Campaign(term) => self.raft.campaign(now, term),
            GroupOrder::Begin { term, cut } => self.propose_begin(term, cut),
            GroupOrder::Resign(term) => self.resign(term),
        }
    }

    pub(super) fn learn_commit(&mut self, id: EntryId) {
        self.raft.learn_commit(id);
        self.withdraw_if_contradicted();
    }

    fn withdraw_if_contradicted(&self) {
        if self.raft.is_contradicted() {
            self.node.condemn(Unsound::Contradicted);
        }
    }

    fn resign(&mut self, term: Term) {
        if self.raft.term() == term && matches!(self.raft.role(), Role::Leader | Role::Candidate) {
            self.raft.resign();
        }
    }

    fn leads_in(&self, term: Term) -> bool {
        self.raft.role() == Role::Leader && self.raft.term() == term
    }

    /// True if no other node can lead this group in a later term, so that a read needs no round.
    pub(super) fn leads_alone(&self, term: Term) -> bool {
        self.raft.term() == term && self.raft.is_sole_voter()
    }

    pub(super) fn request_confirmation(&mut self, term: Term) -> Option<RoundId> {
        if self.leads_in(term) { self.raft.request_confirmation() } else { None }
    }

    pub(super) fn confirmed_round(&self, term: Term) -> Option<RoundId> {
        (self.confirmed.0 == term).then_some(self.confirmed.1)
    }

    pub(super) fn tick(&mut self, now: Moment, out: &mut Outbox) {
        self.raft.handle_tick(now);
        self.pace_followers(now);
        self.time_transfers(now);
        self.time_incoming(now, out);
        self.plan_upkeep(now);
        self.publish_sizes();
        self.publish_report(now, out);
    }

    /// Takes in finished writes and new commits. True if more are left to apply.
    pub(super) fn absorb(&mut self, now: Moment, out: &mut Outbox) -> bool {
        self.poll_storage(now, out);
        self.leave_ended_epoch(out);
        if self.lead.is_some() {
            // The frontier must not reach a write that is half applied, so its commit waits.
            let hold = self.step_large_write(now, out);
            if matches!(hold, Hold::Free) {
                self.settle_commits(now, out);
            }
            return matches!(hold, Hold::Applying);
        }
        // The primary is waiting for new entries to be written. Older ones can be applied while the disk works.
        self.has_put_off_applying = std::mem::take(&mut self.has_unwritten_input) && !self.has_put_off_applying;
        let applied = self.applier.applied();
        if self.has_put_off_applying {
            return applied < self.raft.commit();
        }
        let has_more = self.apply_committed();
        if self.applier.applied() != applied {
            self.node.expose_reached(out);
        }
        has_more
    }

    /// Proposes what is queued, and hands out messages and writes. True if there is more to do.
    pub(super) fn emit(&mut self, now: Moment, out: &mut Outbox) -> bool {
        self.propose_queued();
        self.report_applied(out);
        let commit = self.raft.commit();
        let has_steps =
            self.step_upkeep() | self.step_transfers(out) | self.step_incoming(now, out) | self.step_garbage();
        self.raft.poll(now, &mut self.actions);
        let mut actions = std::mem::take(&mut self.actions);
        actions.drain(..).for_each(|action| self.act(now, action, out));
        self.actions = actions;
        let has_events = self.poll_storage(now, out);
        if self.lead.is_none() && self.raft.role() != Role::Follower || self.health.is_reported_role_stale(&self.raft) {
            self.publish_report(now, out);
        }
        has_steps || has_events || self.raft.commit() != commit
    }

    fn act(&mut self, now: Moment, action: Action, out: &mut Outbox) {
        match action {
            Action::Send { to, message } => {
                out.outputs.push(Output::Send { to, message: PeerMessage(Body::Raft(self.id, message)) });
            }
            Action::Persist(write) => {
                self.health.write_issued(now, write.id);
                self.storage.write(write);
            }
            Action::PreVoteWon => self.node.tell_coordinator(CoordinatorEvent::PreVoteWon, out),
            Action::VoteRefusedForLongerLog { by } => self.bid.of(self.raft.term()).refused_by = Some(by),
            Action::Confirmed(round) => self.confirmed = (self.raft.term(), round),
            Action::RolledBack { follower } => {
                tracing::error!(shard = self.id.0, member = %follower, "the member has lost entries that it acknowledged");
                if self.node.policy().format >= Format::V2 {
                    out.send(follower, Note::Condemned(Unsound::RolledBack));
                }
            }
            Action::NeedsSnapshot { to } => self.begin_transfer(now, to),
        }
    }

    /// True if storage had anything to report.
    fn poll_storage(&mut self, now: Moment, out: &mut Outbox) -> bool {
        self.storage.poll(now, &mut self.disk_requests, &mut self.storage_events);
        out.outputs.extend(self.disk_requests.drain(..).map(|request| Output::Disk { shard: self.id, request }));
        let has_events = !self.storage_events.is_empty();
        let mut events = std::mem::take(&mut self.storage_events);
        for event in events.drain(..) {
            match event {
                StorageEvent::Durable(write) => {
                    self.health.write_completed(now, write);
                    self.raft.handle_durable(write);
                }
                StorageEvent::CheckpointDurable(base) => self.handle_checkpoint_durable(base, out),
                StorageEvent::Failed(error) => self.failure = Some(error),
            }
        }
        self.storage_events = events;
        has_events
    }

    pub(super) fn take_failure(&mut self) -> Option<Halt> {
        self.failure.take().map(Halt::Storage)
    }

    fn fail_on_entry(&mut self, index: LogIndex) {
        let path = format!("{} (log entry {})", crate::engine::storage::shard_directory(self.id), index.0);
        self.failure = Some(StorageError { path, offset: None, fault: Fault::Damaged("the entry can't be decoded") });
    }

    pub(super) fn stop(&mut self) {
        self.storage.stop();
    }

    /// Drives only storage, after [`Self::stop`]. True once its last mark is written.
    pub(super) fn poll_stopping(&mut self, now: Moment, out: &mut Outbox) -> bool {
        self.poll_storage(now, out);
        self.storage.is_stopped()
    }
}
