//! Wins every group in one term and opens an epoch, or defers to a peer that can.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Duration;

use super::reign::Reign;
use super::{Coordinator, Stage};
use crate::api::{MemberId, Term};
use crate::engine::meta::Lessor;
use crate::engine::node::epoch::{Epoch, Newest};
use crate::engine::node::mail::{GroupOrder, Outbox};
use crate::engine::node::message::Note;
use crate::engine::node::report::Report;
use crate::engine::node::shard_state::Policy;
use crate::engine::node::shared::Primary;
use crate::engine::order::{self, Ledger};
use crate::engine::types::{LogIndex, Moment, Position};

/// Waits double with each failure up to this many, so that slow disks and long links get their time.
const DOUBLINGS_MAX: u32 = 4;

#[derive(Clone, Copy)]
pub(super) struct Campaign {
    pub term: Term,
    started: Moment,
    /// The sum of the led groups' progress, and when it last changed.
    progress: (u64, Moment),
    cut: Option<Position>,
}

impl Coordinator {
    pub(super) fn campaign(&mut self, now: Moment, term: Term, out: &mut Outbox) {
        if !self.may_campaign() {
            return;
        }
        self.step_down(now, Duration::ZERO, out);
        self.heeded = None;
        self.set_primary(None, out);
        self.node.counters.campaigns.add(1);
        self.node.order_groups(GroupOrder::Campaign(term), out);
        self.stage = Stage::Campaigning(Campaign { term, started: now, progress: (0, now), cut: None });
    }

    fn backed_off(&self, wait: Duration) -> Duration {
        wait * (1 << self.failures.min(DOUBLINGS_MAX))
    }

    pub(super) fn poll_campaign(&mut self, now: Moment, out: &mut Outbox) {
        let Stage::Campaigning(campaign) = &mut self.stage else { return };
        let term = campaign.term;
        let led = || self.reports.iter().filter(|report| report.leads_in(term));
        let progress = led().map(|report| report.progress + 1).sum();
        if progress != campaign.progress.0 {
            campaign.progress = (progress, now);
        }
        let campaign = *campaign;

        let settings = &self.node.settings;
        let leads_all = led().count() == self.reports.len();
        let is_decided = self.reports.iter().all(|report| {
            report.leads_in(term)
                || (report.term == term && report.refused_by.is_some())
                || !report.has_voter(self.own())
        });
        let patience =
            self.backed_off(if is_decided && progress > 0 { settings.stall_timeout() } else { settings.heartbeat * 3 });
        let is_beaten =
            self.reports.iter().any(|report| report.term > term || (report.term == term && report.has_rival));
        // Waiting would not settle a split vote, so the lowest candidate stands again at once and the others give way.
        let contender = self.reports.iter().filter(|report| report.term == term).filter_map(|it| it.contender).min();
        if is_beaten || contender.is_some_and(|other| other < self.own()) || now - campaign.progress.1 >= patience {
            let wait = self.backed_off(settings.heartbeat);
            let wait = wait / 4 + self.jitter(wait);
            self.failures += 1;
            self.step_down(now, wait, out);
        } else if contender.is_some() && self.may_campaign() {
            self.campaign(now, term.next(), out);
        } else if leads_all {
            self.advance_begin(now, campaign, out);
        } else if is_decided && now - campaign.started >= self.backed_off(settings.heartbeat / 10) {
            self.defer_to_peer(now, term, out);
        }
    }

    /// No node can win every group while each of two has a longer log in some. Once a peer has all that this node
    /// leads, it is no worse placed in any group.
    fn defer_to_peer(&mut self, now: Moment, term: Term, out: &mut Outbox) {
        let (led, lost): (Vec<&Report>, Vec<&Report>) = self.reports.iter().partition(|report| report.leads_in(term));
        let mut successors: Vec<MemberId> = lost.iter().filter_map(|report| report.refused_by).collect();
        if successors.is_empty() {
            successors.extend(
                led.iter().flat_map(|report| report.voters()).map(|seat| seat.member).filter(|id| *id != self.own()),
            );
        }
        successors.retain(|successor| {
            led.iter().all(|report| report.seat(*successor).is_none_or(|seat| seat.matched >= report.last))
        });
        if let Some(successor) = self.rng.choice(successors) {
            self.node.counters.campaigns_passed_on.add(1);
            self.failures += 1;
            out.send(successor, Note::CampaignNow(term.next()));
            self.step_down(now, self.node.settings.election_timeout, out);
        }
    }

    fn advance_begin(&mut self, now: Moment, campaign: Campaign, out: &mut Outbox) {
        let term = campaign.term;
        if let Some(cut) = campaign.cut {
            if let Some(begins) = self.reports.iter().map(|report| report.begun).collect::<Option<Vec<_>>>() {
                self.open_epoch(now, term, cut, &begins, out);
            }
        } else if let Some(ledgers) =
            self.reports.iter().map(|report| report.ledger.as_deref()).collect::<Option<Vec<&Ledger>>>()
        {
            let cut = order::cut(&ledgers);
            self.node.order_groups(GroupOrder::Begin { term, cut }, out);
            self.stage = Stage::Campaigning(Campaign { cut: Some(cut), ..campaign });
        }
    }

    fn open_epoch(&mut self, now: Moment, term: Term, cut: Position, begins: &[LogIndex], out: &mut Outbox) {
        let meta = self.node.expose_cut(cut);
        let outage = self.primary_heard.map(|heard| now - heard);
        let lessor = Lessor::new(&meta.leases, now, outage, self.rng.u64(..));
        let has_due_step = self.has_due_step(&Policy::of(&meta));
        let epoch = Arc::new(Epoch::new(term, cut, begins, Newest { meta, lessor, promoting: None }));
        epoch.set_paused(has_due_step);
        let _later_epochs_leave_it = self.node.first_term_led.compare_exchange(0, term.0, AcqRel, Acquire);
        let primary = Some(Primary { member: self.own(), term });
        self.note_primary(primary);
        self.node.change_standing(out, |standing| (standing.primary, standing.epoch) = (primary, Some(epoch.clone())));
        (self.failures, self.next_heartbeat) = (0, now);
        self.stage = Stage::Reigning(Reign::new(epoch));
    }
}
