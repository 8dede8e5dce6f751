//! Decides this node's part in the cluster, with one election timer for all its groups.
//!
//! A node follows, campaigns or reigns. While it follows, the primary's heartbeats hold its timer off.

mod audit;
mod campaign;
mod chores;
mod opening;
mod reign;
mod space;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use self::audit::Audit;
use self::campaign::Campaign;
use self::chores::Chores;
use self::reign::Reign;
use self::space::Space;
use self::tokens::TokenTimers;
use super::mail::{CoordinatorEvent, GroupOrder, Outbox};
use super::message::Note;
use super::report::Report;
use super::shard_state::Policy;
use super::shared::Primary;
use super::{Halt, Node};
use crate::api::{MemberId, Request, Revision, Term};
use crate::engine::order::Notice;
use crate::engine::types::{LogIndex, Moment};

/// Work that the coordinator has its core do.
pub(super) enum Errand {
    Call(Box<Request>),
    Hash(Revision),
    /// Get the confirmed frontier that the node needs before it serves.
    Confirm,
}

enum Stage {
    Following,
    Campaigning(Campaign),
    Reigning(Reign),
}

pub(super) struct Coordinator {
    node: Arc<Node>,
    rng: fastrand::Rng,
    stage: Stage,
    /// One for each shard.
    reports: Vec<Report>,
    reports_version: u64,
    primary: Option<Primary>,
    /// When a working primary was last heard, or this node last was one.
    primary_heard: Option<Moment>,
    /// The node whose heartbeats hold the timer off, and until when they make this node refuse pre-votes.
    heeded: Option<(MemberId, Moment)>,
    pre_vote_at: Moment,
    is_pre_voting: bool,
    /// Campaigns in a row that began no epoch.
    failures: u32,
    next_heartbeat: Moment,
    last_poll: Moment,
    leaving: Option<Leaving>,
    chores: Chores,
    space: Space,
    tokens: TokenTimers,
    audit: Audit,
}

struct Leaving {
    halt: Halt,
    deadline: Moment,
    /// The node has reigned since it was told to leave, so it stays until it hears its successor.
    has_reigned: bool,
    is_draining: bool,
}

impl Coordinator {
    pub fn new(node: Arc<Node>, now: Moment, rng: fastrand::Rng) -> Self {
        let mut coordinator = Self {
            audit: Audit::new(now + node.settings.hash_check_interval),
            node,
            rng,
            stage: Stage::Following,
            reports: Vec::new(),
            reports_version: 0,
            primary: None,
            primary_heard: None,
            heeded: None,
            pre_vote_at: now,
            is_pre_voting: false,
            failures: 0,
            next_heartbeat: now,
            last_poll: now,
            leaving: None,
            chores: Chores::default(),
            space: Space::default(),
            tokens: TokenTimers::default(),
        };
        coordinator.refresh_reports();
        coordinator.pre_vote_at = now + coordinator.stagger(None);
        coordinator.node.count_leases();
        coordinator
    }

    fn own(&self) -> MemberId {
        self.node.identity.member
    }

    fn refresh_reports(&mut self) {
        if self.node.reports_version.has_moved(&mut self.reports_version) {
            self.reports.clear();
            self.reports.extend(self.node.shards.iter().map(|shard| shard.report.lock().clone()));
        }
    }

    fn highest_term(&self) -> Term {
        self.reports.iter().map(|report| report.term).max().expect("there is a shard")
    }

    /// Voters that lose their primary at the same moment start in turn, so that they don't split the vote.
    fn stagger(&self, lost: Option<MemberId>) -> Duration {
        let ahead = self.reports[0].voters().filter(|seat| seat.member < self.own() && Some(seat.member) != lost);
        self.node.settings.heartbeat / 2 * ahead.count() as u32
    }

    fn jitter(&mut self, up_to: Duration) -> Duration {
        up_to.mul_f32(self.rng.f32())
    }

    pub fn handle_event(&mut self, now: Moment, event: CoordinatorEvent, out: &mut Outbox) {
        self.refresh_reports();
        match event {
            CoordinatorEvent::PreVoteWon if self.is_pre_voting => self.campaign(now, self.highest_term().next(), out),
            // No read trusts a clock, so an election may start at once.
            CoordinatorEvent::PeerLost(peer) if self.heeded.take_if(|(heeded, _)| *heeded == peer).is_some() => {
                self.pre_vote_at = now + self.stagger(Some(peer));
                self.set_primary(None, out);
            }
            CoordinatorEvent::HandOver(successor) => self.begin_handover(now, successor),
            CoordinatorEvent::Leave(halt) => self.leave(now, halt),
            CoordinatorEvent::Replace { former, successor } => self.write(now, out, |policy| {
                let change = self.node.replacement(policy, former, successor).ok()?;
                tracing::warn!(%former, %successor, "replacing a member that must be rebuilt");
                self.node.counters.members_replaced.add(1);
                Some(change)
            }),
            CoordinatorEvent::PreVoteWon | CoordinatorEvent::PeerLost(_) => {}
        }
        self.update_refusal(now);
    }

    pub fn handle_note(&mut self, now: Moment, from: MemberId, note: Note, out: &mut Outbox) {
        self.refresh_reports();
        match note {
            Note::Heartbeat { term, notice, held_by_all } => {
                self.note_held_by_all(&held_by_all);
                self.handle_heartbeat(now, from, term, notice, out);
            }
            Note::CampaignNow(term) if term > self.highest_term() => self.campaign(now, term, out),
            Note::Publish { name, client_urls } => self.publish_member(now, from, name, client_urls, out),
            Note::TokensUsed(uses) if matches!(self.stage, Stage::Reigning(_)) => self.node.token_uses.extend(uses),
            Note::Hash(hash) => self.audit.note(from, hash),
            Note::Removed => self.leave(now, Halt::Removed),
            Note::Condemned(why) => self.node.condemn(why),
            _ => {}
        }
    }

    fn handle_heartbeat(&mut self, now: Moment, from: MemberId, term: Term, notice: Option<Notice>, out: &mut Outbox) {
        let is_outdone = match &self.stage {
            Stage::Following => term >= self.highest_term() && self.primary.is_none_or(|primary| term >= primary.term),
            Stage::Campaigning(campaign) => term > campaign.term || (term == campaign.term && notice.is_some()),
            Stage::Reigning(reign) => term > reign.epoch.term,
        };
        // An epoch's working heartbeats may overtake those from before it opened.
        if !is_outdone || (notice.is_none() && self.primary.is_some_and(|primary| primary.term == term)) {
            return;
        }
        let election_timeout = self.node.settings.election_timeout;
        let wait = election_timeout + self.stagger(Some(from)) + self.jitter(self.node.settings.heartbeat / 4);
        self.step_down(now, wait, out);
        self.heeded = Some((from, now + election_timeout * 3 / 4));
        self.set_primary(notice.is_some().then_some(Primary { member: from, term }), out);
        if let Some(notice) = notice {
            (self.primary_heard, self.failures) = (Some(now), 0);
            self.node.take_notice(notice, out);
        }
        self.update_refusal(now);
    }

    /// Gives up any campaign or reign, and starts no pre-vote for `wait`.
    fn step_down(&mut self, now: Moment, wait: Duration, out: &mut Outbox) {
        match std::mem::replace(&mut self.stage, Stage::Following) {
            Stage::Following => {}
            Stage::Campaigning(campaign) => self.node.order_groups(GroupOrder::Resign(campaign.term), out),
            Stage::Reigning(reign) => {
                self.node.end_epoch(&reign.epoch, out);
                self.node.order_groups(GroupOrder::Resign(reign.epoch.term), out);
                self.set_primary(None, out);
            }
        }
        self.is_pre_voting = false;
        self.pre_vote_at = now + wait;
    }

    fn set_primary(&mut self, primary: Option<Primary>, out: &mut Outbox) {
        if self.primary != primary {
            self.note_primary(primary);
            let heard = self.primary_heard.unwrap_or_default();
            self.node.change_standing(out, |standing| (standing.primary, standing.former_heard) = (primary, heard));
        }
    }

    fn note_primary(&mut self, primary: Option<Primary>) {
        self.primary = primary;
        if let Some(Primary { member, term }) = primary
            && self.node.raise_term(term)
        {
            self.node.counters.primary_changes.add(1);
            tracing::info!(primary = %member, %term, "an epoch has begun");
        }
    }

    fn update_refusal(&self, now: Moment) {
        let is_heeding = self.heeded.is_some_and(|(_, until)| now < until);
        self.node.set_refuses_pre_votes(is_heeding || !matches!(self.stage, Stage::Following));
    }

    pub fn poll(
        &mut self,
        now: Moment,
        is_tick: bool,
        policy: &Policy,
        peers: &[MemberId],
        out: &mut Outbox,
    ) -> Vec<Errand> {
        let mut errands = Vec::new();
        if !is_tick && self.primary.is_some() {
            return errands;
        }
        self.refresh_reports();
        match self.stage {
            Stage::Following => self.poll_following(now, out),
            Stage::Campaigning(_) => self.poll_campaign(now, out),
            Stage::Reigning(_) => self.poll_reign(now, policy, out),
        }
        self.take_due_steps(now, policy, out);
        self.last_poll = now;
        self.heartbeat(now, peers, out);
        self.update_refusal(now);
        self.poll_leaving(now, out);
        if self.leaving.is_none() {
            self.do_chores(now, out, &mut errands);
        }
        errands
    }

    fn poll_following(&mut self, now: Moment, out: &mut Outbox) {
        let heartbeat = self.node.settings.heartbeat;
        // This core has itself been held up, and the primary's heartbeats may be waiting unread.
        if now - self.last_poll > heartbeat * 2 && self.primary.is_some() {
            self.pre_vote_at = self.pre_vote_at.max(now + heartbeat);
        }
        if now < self.pre_vote_at {
            return;
        }
        self.heeded = None;
        self.set_primary(None, out);
        self.pre_vote_at = now + heartbeat / 4 + self.jitter(heartbeat / 2);
        self.is_pre_voting = self.may_campaign();
        if self.is_pre_voting {
            self.node.order_groups(GroupOrder::PreCampaign, out);
        }
    }

    fn may_campaign(&self) -> bool {
        self.leaving.is_none() && !self.reports.iter().any(|report| report.is_disk_stalled) && !self.node.is_withdrawn()
    }

    fn heartbeat(&mut self, now: Moment, peers: &[MemberId], out: &mut Outbox) {
        if now < self.next_heartbeat {
            return;
        }
        let (term, notice) = match &self.stage {
            Stage::Reigning(reign) => (reign.epoch.term, Some(reign.epoch.notice())),
            Stage::Campaigning(campaign) if self.reports.iter().any(|report| report.leads_in(campaign.term)) => {
                (campaign.term, None)
            }
            Stage::Campaigning(_) | Stage::Following => return,
        };
        self.next_heartbeat = now + self.node.settings.heartbeat;
        let least_matched = |report: &Report| report.seats.iter().map(|seat| seat.matched).min().unwrap_or_default();
        let held_by_all: Vec<_> = self.reports.iter().map(least_matched).collect();
        self.note_held_by_all(&held_by_all);
        let heartbeat = Note::Heartbeat { term, notice, held_by_all };
        peers.iter().for_each(|peer| out.send(*peer, heartbeat.clone()));
    }

    fn note_held_by_all(&self, indexes: &[LogIndex]) {
        self.node.shards.iter().zip(indexes).for_each(|(shard, index)| shard.gauges.held_by_all_index.set(index.0));
    }

    fn leave(&mut self, now: Moment, halt: Halt) {
        let deadline = now + self.node.settings.election_timeout * 4;
        self.leaving.get_or_insert(Leaving { halt, deadline, has_reigned: false, is_draining: false });
    }

    fn poll_leaving(&mut self, now: Moment, out: &mut Outbox) {
        if let Some(why) = self.node.unsound.get().copied() {
            self.leave(now, Halt::Unsound(why));
        }
        if self.leaving.as_ref().is_none_or(|leaving| leaving.is_draining) {
            return;
        }
        self.begin_handover(now, None);
        let leaving = self.leaving.as_mut().expect("checked above");
        leaving.has_reigned |= matches!(self.stage, Stage::Reigning(_));
        let is_relieved = match &self.stage {
            Stage::Reigning(reign) => !reign.is_handing_over(),
            Stage::Campaigning(_) => false,
            Stage::Following => !leaving.has_reigned || self.primary.is_some(),
        };
        if is_relieved || now >= leaving.deadline {
            leaving.is_draining = true;
            self.node.change_standing(out, |standing| standing.draining = Some(leaving.halt.clone()));
        }
    }
}
