//! Each check passes on a right history and fails on a wrong one.

use super::{CallId, History, Journal, Mark, WatchCheck, verify};
use crate::api::{
    Error, Header, KeyValue, LeaseId, LeaseInfo, LeaseRequest, Op, Outcome, Reply, Request, Response, Revision, Span,
    WatchCreate, WatchId, WatchNotice, WatchResponse,
};
use crate::engine::meta::{Lease, Meta, MetaChange};
use crate::engine::types::{Moment, Position};
use crate::testing::model::Model;
use crate::testing::sim::requests::{add, get, put};

const LEASE: LeaseId = LeaseId(7);

/// A store that does whatever the test says, right or wrong.
struct Puppet {
    model: Model,
    history: History,
    journal: Journal,
    now: Moment,
}

fn reply(revision: Revision, response: Response) -> Outcome {
    Ok(Reply { header: Header { revision, ..Header::default() }, response })
}

impl Puppet {
    fn new() -> Self {
        let history = History::new(Meta::default());
        Self { model: Model::default(), history, journal: Journal::default(), now: Moment(0) }
    }

    fn mark(&self) -> Mark {
        self.history.mark(self.now)
    }

    fn begin(&mut self, request: &Request) -> CallId {
        self.journal.begin(request, None, self.mark())
    }

    fn changes(&self, revision: Revision) -> Vec<KeyValue> {
        self.model.events(&Span::all(), revision, revision).into_iter().map(|event| event.kv).collect()
    }

    fn apply(&mut self, op: &Op) -> Outcome {
        let result = self.model.execute(op, &|_| true)?;
        let revision = self.model.revision();
        if revision > self.history.revision() {
            let (position, meta) = (self.history.position().next(true), self.history.meta().clone());
            self.history.observe(self.now, position, meta, revision, self.changes(revision));
        }
        reply(revision, Response::Kv(result))
    }

    fn answer(&mut self, op: Op, outcome: impl FnOnce(&mut Self, &Op) -> Outcome) {
        let call = self.begin(&Request::Kv(op.clone()));
        let outcome = outcome(self, &op);
        self.journal.end(call, &outcome, self.mark());
    }

    fn change_meta(&mut self, change: &MetaChange) {
        let (position, mut meta) = (self.history.position().next(false), self.history.meta().clone());
        meta.apply(change);
        self.history.observe(self.now, position, meta, position.revision.next(), Vec::new());
    }

    fn grant_and_expire_at(&mut self, expiry: Moment) {
        let call = self.begin(&Request::Lease(LeaseRequest::Grant { id: LEASE, ttl_seconds: 2 }));
        self.change_meta(&MetaChange::PutLease(LEASE, Lease { ttl_seconds: 2, deadline: None }));
        self.end_with_lease(call);
        self.now = expiry;
        self.change_meta(&MetaChange::RevokeLease(LEASE));
    }

    fn end_with_lease(&mut self, call: CallId) {
        let info = LeaseInfo { id: LEASE, ttl_seconds: 2, granted_ttl_seconds: 2, keys: Vec::new() };
        self.journal.end(call, &reply(Revision::FIRST, Response::Lease(info)), self.mark());
    }

    fn verify(&self) {
        verify(&self.journal, &self.history);
    }

    /// Puts twice, and sends a watcher the notices that `notices` makes of the two events.
    fn watch(notices: impl FnOnce(Vec<crate::api::Event>) -> Vec<WatchNotice>) {
        let mut puppet = Self::new();
        ["1", "2"].into_iter().for_each(|value| puppet.answer(put("k", value), Self::apply));
        let create =
            WatchCreate { span: Span::all(), start_revision: Revision(2), prev_kv: true, ..Default::default() };
        let mut check = WatchCheck::new(create);
        for notice in notices(puppet.history.events(Revision(2), Revision(3)).to_vec()) {
            check.receive(&puppet.history, WatchResponse { id: WatchId(0), revision: Revision(3), notice });
        }
        assert!(check.is_complete(&puppet.history));
    }
}

fn events(events: &[crate::api::Event]) -> WatchNotice {
    WatchNotice::Events { events: events.to_vec(), fragment: false }
}

#[test]
fn right_answers_pass_with_writes_in_doubt_applied_or_not() {
    let mut puppet = Puppet::new();
    puppet.answer(put("k", "1"), Puppet::apply);
    puppet.answer(put("k", "2"), |puppet, op| puppet.apply(op).and(Err(Error::TimedOut)));
    puppet.answer(put("k", "3"), |_, _| Err(Error::TimedOut));
    puppet.answer(get(Span::all()), Puppet::apply);
    puppet.grant_and_expire_at(Moment(2_000_000));
    puppet.verify();
    Puppet::watch(|both| vec![events(&both[..1]), events(&both[1..]), WatchNotice::Progress]);
}

#[test]
#[should_panic(expected = "an answer is stale")]
fn a_stale_read_fails() {
    let mut puppet = Puppet::new();
    let stale = puppet.apply(&get(Span::all()));
    puppet.answer(put("k", "1"), Puppet::apply);
    puppet.answer(get(Span::all()), |_, _| stale);
    puppet.verify();
}

#[test]
#[should_panic(expected = "at 2: Answered")]
fn a_read_that_misses_a_key_fails() {
    let mut puppet = Puppet::new();
    puppet.answer(put("k", "1"), Puppet::apply);
    puppet.answer(get(Span::all()), |puppet, _| puppet.apply(&get(Span::key("other"))));
    puppet.verify();
}

#[test]
#[should_panic(expected = "nothing that was asked for explains")]
fn a_refused_write_that_applies_fails() {
    let mut puppet = Puppet::new();
    puppet.answer(put("k", "1"), |puppet, op| puppet.apply(op).and(Err(Error::NoPrimary)));
    puppet.verify();
}

#[test]
#[should_panic(expected = "applied twice")]
fn a_write_in_doubt_that_applies_twice_fails() {
    let mut puppet = Puppet::new();
    puppet.answer(add("n", 1), |puppet, op| puppet.apply(op).and(puppet.apply(op)).and(Err(Error::TimedOut)));
    puppet.verify();
}

#[test]
#[should_panic(expected = "the model never gives these errors")]
fn an_unfounded_error_fails() {
    let mut puppet = Puppet::new();
    puppet.answer(add("n", 1), |_, _| Err(Error::NotAnInteger));
    puppet.verify();
}

#[test]
#[should_panic(expected = "revision 2 is missing")]
fn a_gap_in_the_revisions_fails() {
    let mut puppet = Puppet::new();
    puppet.model.move_to(Revision(2));
    _ = puppet.apply(&put("k", "1"));
}

#[test]
#[should_panic(expected = "replicas differ")]
fn a_replica_with_another_history_fails() {
    let (mut puppet, mut other) = (Puppet::new(), Puppet::new());
    puppet.answer(put("k", "1"), Puppet::apply);
    other.answer(put("k", "2"), Puppet::apply);
    let position = Position::ORIGIN.next(true);
    puppet.history.observe(Moment(0), position, Meta::default(), Revision(2), other.changes(Revision(2)));
}

#[test]
#[should_panic(expected = "a lease ended early")]
fn an_early_expiry_fails() {
    let mut puppet = Puppet::new();
    puppet.grant_and_expire_at(Moment(1_999_999));
    puppet.verify();
}

#[test]
#[should_panic(expected = "a dead lease was found")]
fn a_renewal_after_expiry_fails() {
    let mut puppet = Puppet::new();
    puppet.grant_and_expire_at(Moment(2_000_000));
    let call = puppet.begin(&Request::Lease(LeaseRequest::KeepAlive { id: LEASE }));
    puppet.end_with_lease(call);
    puppet.verify();
}

#[test]
#[should_panic(expected = "in place of")]
fn a_skipped_event_fails() {
    Puppet::watch(|both| vec![events(&both[1..])]);
}

#[test]
#[should_panic(expected = "in place of")]
fn a_repeated_event_fails() {
    Puppet::watch(|both| vec![events(&both[..1]), events(&both)]);
}

#[test]
#[should_panic(expected = "overtook an event")]
fn a_progress_notice_ahead_of_an_event_fails() {
    Puppet::watch(|both| vec![events(&both[..1]), WatchNotice::Progress]);
}
