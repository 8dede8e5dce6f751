//! One core's share of a node: its shards, and the calls that arrived on it.
//!
//! The core routes calls. Each reason that a call can have to wait is a part with its own state and rules, which knows
//! nothing of the core or of the other parts.

mod acks;
mod barrier;
mod calls;
mod drain;
mod forward;
mod jobs;
mod line;
mod local;
mod long_reads;
mod open_call;
mod peers;
mod roll_call;
mod runs;
mod timers;
mod waiting_reads;

use std::collections::VecDeque;
use std::sync::Arc;

use self::acks::{Lingering, Unacked};
use self::barrier::Barrier;
use self::drain::Drain;
use self::forward::{Answering, Forwarder};
use self::jobs::Jobs;
use self::open_call::{OpenCall, Origin};
use self::roll_call::RollCalls;
pub use self::runs::RUN_KEYS_MAX;
use self::runs::Runs;
use self::timers::Timers;
use self::waiting_reads::WaitingReads;
use super::coordinator::{Coordinator, Errand};
use super::evaluate::EffectBuffer;
use super::mail::{COORDINATOR_CORE, CoordinatorEvent, Mail, Outbox};
use super::message::{Note, Sender};
use super::shard_state::Policy;
use super::shared::Standing;
use super::{Call, Halt, Node, Output, Shard};
use crate::api::{Error, MemberId};
use crate::engine::order::PositionCell;
use crate::engine::storage::DiskCompletion;
use crate::engine::types::{Moment, Position, ShardId};

pub struct Core {
    node: Arc<Node>,
    index: usize,
    /// Shard `s` is at `s / core_count`.
    shards: Vec<Shard>,
    coordinator: Option<Coordinator>,
    sender: Sender,
    now: Moment,
    timers: Timers,
    seen: Seen,
    out: Outbox,
    effects: EffectBuffer,
    /// Calls from clients and peers that are not yet answered.
    open_calls: usize,
    write_runs: Runs,
    read_runs: Runs,
    /// Waiting for there to be a primary that evaluates.
    parked: Vec<OpenCall>,
    /// Evaluated here, in `seq` order, and waiting for the frontier.
    unacked: VecDeque<Unacked>,
    lingering: Vec<Lingering>,
    roll_calls: RollCalls,
    waiting_reads: WaitingReads,
    barrier: Barrier,
    forwarder: Forwarder,
    answering: Answering,
    jobs: Jobs,
    drain: Drain,
}

/// This core's copies of shared state, with the versions that they are of.
#[derive(Default)]
struct Seen {
    standing: Standing,
    standing_version: u64,
    primary_changed: Moment,
    policy: Policy,
    /// The other members that some group may count.
    peers: Vec<MemberId>,
    policy_version: u64,
    notices_version: u64,
    /// As of the last look at the calls that wait for it.
    exposed: Position,
}

impl Core {
    /// Every shard of the node must be open first.
    pub fn new(node: Arc<Node>, index: usize, mut shards: Vec<Shard>, now: Moment, seed: u64) -> Self {
        shards.sort_by_key(Shard::id);
        let owned = node.all_shards().iter().filter(|shard| node.identity.owner_of(*shard) == index);
        assert!(owned.eq(shards.iter().map(Shard::id)), "a core gets exactly the shards that it owns");
        let mut rng = fastrand::Rng::with_seed(seed);
        let (sender, heartbeat) = (Sender { core: index as u8, life: rng.u64(..) }, node.settings.heartbeat);
        Self {
            sender,
            coordinator: (index == COORDINATOR_CORE).then(|| Coordinator::new(node.clone(), now, rng)),
            write_runs: Runs::new(node.shards.len()),
            read_runs: Runs::new(node.shards.len()),
            jobs: Jobs::new(node.clone()),
            barrier: Barrier::new(sender, heartbeat * 2),
            forwarder: Forwarder::new(node.identity.member, sender),
            node,
            index,
            shards,
            now,
            timers: Timers::new(now, heartbeat),
            seen: Seen::default(),
            out: Outbox::default(),
            effects: Vec::new(),
            open_calls: 0,
            parked: Vec::new(),
            unacked: VecDeque::new(),
            lingering: Vec::new(),
            roll_calls: RollCalls::default(),
            waiting_reads: WaitingReads::default(),
            answering: Answering::default(),
            drain: Drain::default(),
        }
    }

    pub fn index(&self) -> usize {
        self.index
    }

    /// Calls that this core has taken and not yet answered.
    pub fn open_calls(&self) -> usize {
        self.open_calls
    }

    pub fn handle_disk(&mut self, shard: ShardId, completion: DiskCompletion) {
        self.shards[shard.index() / self.node.cores.len()].handle_disk(completion);
    }

    /// Hands the primacy over, finishes open calls and closes the logs. Each core then says [`Halt::Stopped`].
    pub fn stop(&mut self, now: Moment) {
        self.set_time(now);
        self.node.tell_coordinator(CoordinatorEvent::Leave(Halt::Stopped), &mut self.out);
    }

    fn set_time(&mut self, now: Moment) {
        self.now = self.now.max(now);
    }

    /// Does what the inputs since the last call have made possible. True if there is more: yield, and call again.
    pub fn poll(&mut self, now: Moment, outputs: &mut Vec<Output>) -> bool {
        self.set_time(now);
        self.timers.begin_poll(self.now, self.node.settings.heartbeat * 2);
        let has_more = if self.drain.is_past_serving() { self.poll_closing() } else { self.poll_serving() };
        if let Some(halt) = self.shards.iter_mut().find_map(Shard::take_failure) {
            self.halt(halt);
        }
        if !self.out.answers.is_empty() {
            outputs.push(Output::Replies(std::mem::take(&mut self.out.answers)));
        }
        outputs.append(&mut self.out.outputs);
        let wakes = std::mem::take(&mut self.out.wakes);
        let others = (0..self.node.cores.len()).filter(|core| *core != self.index && wakes & (1 << core) != 0);
        others.for_each(|core| self.node.host.wake(core));
        has_more
    }

    fn poll_serving(&mut self) -> bool {
        self.read_mail();
        self.refresh_policy();
        let is_tick = self.timers.tick.fire(self.now);
        if is_tick {
            self.tick();
        }
        self.poll_coordinator(is_tick);
        self.refresh_standing();
        self.learn_commits();

        let mut has_more = false;
        for shard in &mut self.shards {
            has_more |= shard.absorb(self.timers.group_time, &mut self.out);
        }
        self.advance_frontier();
        self.release_waiting(is_tick);
        self.run_gathered();
        self.jobs.poll(self.now, &mut self.out);
        self.conclude_jobs();
        self.ask_for_confirmation();
        self.forwarder.send(&mut self.out);

        // All that this core asked of itself so far is seen to below, or shows in its mail or a version.
        self.out.wakes &= !(1 << self.index);
        for shard in &mut self.shards {
            has_more |= shard.emit(self.timers.group_time, &mut self.out);
        }
        self.serve_confirmed_readers();
        self.run_gathered();
        self.answering.send(self.seen.standing.epoch.as_deref(), &mut self.out);
        self.poll_draining();
        has_more | self.jobs.is_ready(self.now) | self.await_visibility() | self.has_unseen_input()
    }

    fn has_unseen_input(&self) -> bool {
        let mut standing_version = self.seen.standing_version;
        self.out.wakes & (1 << self.index) != 0
            || self.node.standing_version.has_moved(&mut standing_version)
            || !self.node.cores[self.index].mail.lock().is_empty()
    }

    fn read_mail(&mut self) {
        let mail = std::mem::take(&mut *self.node.cores[self.index].mail.lock());
        for letter in mail {
            match letter {
                Mail::Peer(from, message) => self.handle_peer(self.now, from, message),
                Mail::Groups(order) => {
                    self.shards.iter_mut().for_each(|shard| shard.handle_order(self.timers.group_time, order))
                }
                Mail::Coordinator(event) => {
                    let coordinator = self.coordinator.as_mut().expect("the coordinator's mail goes to its core");
                    coordinator.handle_event(self.now, event, &mut self.out);
                }
            }
        }
    }

    fn tick(&mut self) {
        for shard in &mut self.shards {
            shard.follow_members(&self.seen.policy.members);
            shard.tick(self.timers.group_time, &mut self.out);
        }
        self.release(|core| core.forwarder.give_up(core.now));
        self.end_roll_calls();
        self.retry_parked();
        if self.timers.sweep.fire(self.now) {
            self.time_out_unacked();
            let error = if self.seen.standing.primary.is_some() { Error::TimedOut } else { Error::NoPrimary };
            self.release(|core| core.barrier.refuse_late(core.now, error));
            self.release(|core| core.waiting_reads.refuse_late(core.now, Error::TimedOut));
        }
    }

    fn poll_coordinator(&mut self, is_tick: bool) {
        let Some(coordinator) = &mut self.coordinator else { return };
        for errand in coordinator.poll(self.now, is_tick, &self.seen.policy, &self.seen.peers, &mut self.out) {
            match errand {
                Errand::Call(request) => self.take_calls([(Origin::Node, Call::internal(*request))]),
                Errand::Hash(revision) => self.hash_for(self.node.identity.member, revision),
                Errand::Confirm => self.barrier.confirm_for_start_up(),
            }
        }
    }

    fn refresh_policy(&mut self) {
        if !self.node.policy_version.has_moved(&mut self.seen.policy_version) {
            return;
        }
        self.seen.policy = self.node.policy();
        let members = self.node.reachable_members();
        let own = self.node.identity.member;
        self.seen.peers = members.iter().map(|member| member.id).filter(|id| *id != own).collect();
        if self.index == COORDINATOR_CORE && !members.is_empty() {
            self.out.outputs.push(Output::Members(members));
        }
    }

    fn refresh_standing(&mut self) {
        if !self.node.standing_version.has_moved(&mut self.seen.standing_version) {
            return;
        }
        let standing = self.node.standing();
        if standing.primary != self.seen.standing.primary {
            self.seen.primary_changed = self.now;
            self.settle_ended_epoch();
            self.release(|core| core.barrier.restart());
            // A primary that has handed over still answers what it was sent, so only a silent one is soon given up on.
            let silent_at = standing.former_heard + self.node.settings.election_timeout;
            self.forwarder.doubt(silent_at.max(self.now + self.node.settings.heartbeat * 2), |_| true);
        }
        self.seen.standing = standing;
        if let Some(epoch) = &self.seen.standing.epoch {
            self.shards.iter_mut().for_each(|shard| shard.join(epoch, &mut self.out));
        }
        // Groups follow the member list of this epoch's frontier, never an older one.
        self.refresh_policy();
        self.retry_parked();
    }

    /// A notice tells a follower of commits sooner than the next append or heartbeat would.
    fn learn_commits(&mut self) {
        if self.node.notices_version.has_moved(&mut self.seen.notices_version)
            && let Some(notice) = self.node.newest_notice()
        {
            self.shards.iter_mut().for_each(|shard| shard.learn_commit(notice.committed_entry(shard.id())));
        }
    }

    fn advance_frontier(&mut self) {
        let has_raised_bound = std::mem::take(&mut self.out.has_raised_bound);
        let Some(epoch) = &self.seen.standing.epoch else { return };
        let has_moved = has_raised_bound && self.node.advance_frontier(epoch, &mut self.out);
        if !self.seen.peers.is_empty() && self.timers.fire_notice(self.now, has_moved) {
            let notice = epoch.notice();
            self.seen.peers.iter().for_each(|peer| self.out.send(*peer, Note::Frontier(notice.clone())));
        }
        self.shards.iter_mut().for_each(|shard| shard.note_frontier(self.timers.group_time));
    }

    fn release_waiting(&mut self, is_tick: bool) {
        let exposed = self.node.exposed.load();
        let has_moved = std::mem::replace(&mut self.seen.exposed, exposed) != exposed;
        self.release_acks();
        self.release_forwarded(exposed);
        self.serve_exposed_readers(exposed);
        if let Some(served) = self.node.served().filter(|_| has_moved || is_tick) {
            self.release(|core| core.waiting_reads.release_through(served.revision));
        }
        if is_tick {
            self.release_lingering();
        }
    }

    fn release_forwarded(&mut self, exposed: Position) {
        let now = if self.seen.standing.draining.is_some() { Moment::NEVER } else { self.now };
        while let Some((origin, outcome)) = self.forwarder.take_outcome(exposed, now) {
            self.respond(origin, outcome);
        }
    }

    fn ask_for_confirmation(&mut self) {
        let Some(primary) = self.seen.standing.primary else { return };
        match self.seen.standing.epoch {
            Some(_) => self.barrier.ask_quorum(&mut self.shards[0], primary.term),
            None => self.barrier.ask_primary(self.now, primary.member, &mut self.out),
        }
    }

    /// Asks to be woken when the exposed frontier reaches what a call here waits for. True if it already has.
    fn await_visibility(&mut self) -> bool {
        let next = self.seen.exposed.next(false).seq;
        let any_move = (!self.waiting_reads.is_empty()).then_some(next);
        let on_follower = [self.barrier.awaited_seq(), self.forwarder.awaited_seq(), any_move].into_iter().flatten();
        let awaited = on_follower.map(|seq| seq.max(next)).chain(self.awaited_ack()).min();
        self.node.await_seq(self.index, awaited);
        awaited.is_some_and(|seq| seq <= self.node.exposed.load().seq)
    }
}
