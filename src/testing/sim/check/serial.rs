//! Strict serializability.
//!
//! Revisions give the serial order, so nothing is searched for: the history is replayed on the naive model, and each
//! answer must be the model's at the revision that it states. That revision must lie between what any node had exposed
//! when the call began and what had been exposed when it ended. Every revision must be the work of exactly one call or
//! of one lease's end, and no call may be behind two.

use std::collections::{BTreeMap, BTreeSet};

use super::history::LeaseLife;
use super::journal::Call;
use super::{History, Journal, Mark};
use crate::api::{Error, Event, LeaseId, Op, OpResult, Range, Request, Response, Revision, Span};
use crate::testing::model::Model;

/// An answered operation on keys.
#[derive(Debug)]
struct Answered<'a> {
    request: &'a Request,
    result: Result<&'a OpResult, Error>,
    began: Mark,
    ended: Mark,
}

/// What may have made a revision that no answer claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Unanswered(usize),
    LeaseEnd(LeaseId),
}

pub fn verify(journal: &Journal, history: &History) {
    let mut replay = Replay { history, model: Model::default(), causes: Vec::new() };
    let (mut writes, mut reads, mut failures) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for call in &journal.calls {
        let Some((outcome, ended)) = &call.answer else { continue };
        check_compaction(call);
        let request @ (Request::Kv(_) | Request::Take(_) | Request::Expiring(_)) = &call.request else { continue };
        let answered = |result| Answered { request, result, began: call.began, ended: *ended };
        let reply = match outcome {
            Ok(reply) => reply,
            Err(error) => {
                failures.push(answered(Err(*error)));
                continue;
            }
        };
        let Response::Kv(result) = &reply.response else { panic!("an answer of the wrong kind: {call:#?}") };
        let (answered, revision) = (answered(Ok(result)), reply.header.revision);
        let seen = if changes_keys(result) { revision.previous() } else { revision };
        assert!(seen >= answered.oldest_allowed(), "an answer is stale: {call:#?}");
        assert!(revision <= ended.position.revision, "an answer is above the frontier: {call:#?}");
        if seen == revision {
            reads.entry(revision).or_default().push(answered);
        } else if let Some(other) = writes.insert(revision, answered) {
            panic!("two writes claim revision {revision}: {other:#?} and {call:#?}");
        }
    }

    let unanswered: Vec<_> = journal.calls.iter().filter(|call| call.may_have_applied_unanswered()).collect();
    loop {
        let revision = replay.model.revision();
        for read in reads.remove(&revision).unwrap_or_default() {
            assert_eq!(replay.rehearse(&read).as_ref(), read.result.as_ref().copied(), "at {revision}: {read:#?}");
        }
        failures.retain(|failure| !failure.spans(revision) || replay.rehearse(failure).err() != failure.result.err());
        if revision == history.revision() {
            break;
        }
        match writes.get(&revision.next()) {
            Some(write) => replay.perform(write),
            None => replay.explain(&unanswered),
        }
    }
    assert!(failures.is_empty(), "the model never gives these errors: {failures:#?}");
    replay.match_causes();
}

fn changes_keys(result: &OpResult) -> bool {
    match result {
        OpResult::Range(_) => false,
        OpResult::Put(_) | OpResult::Add(_) => true,
        OpResult::Delete(result) => result.deleted > 0,
        OpResult::Txn(result) => result.steps.iter().any(|step| changes_keys(&step.result)),
    }
}

/// The lowest revision that a read may be answered at, if it needs no quorum.
fn local_floor(request: &Request) -> Option<Revision> {
    match request {
        Request::Kv(Op::Range(Range { serializable, min_revision, .. })) => {
            (*serializable || min_revision.0 > 0).then_some(*min_revision)
        }
        _ => None,
    }
}

fn check_compaction(call: &Call) {
    let (&Request::Compact { revision, .. }, Some((outcome, ended))) = (&call.request, &call.answer) else { return };
    let is_right = match outcome {
        Ok(_) => call.began.compacted < revision && revision <= ended.compacted,
        Err(Error::Compacted) => revision <= ended.compacted,
        Err(Error::FutureRevision) => revision > call.began.position.revision,
        Err(_) => false,
    };
    assert!(is_right, "a compaction was answered wrongly: {call:#?}");
}

impl Answered<'_> {
    fn oldest_allowed(&self) -> Revision {
        local_floor(self.request).unwrap_or(self.began.position.revision)
    }

    fn spans(&self, revision: Revision) -> bool {
        (self.oldest_allowed()..=self.ended.position.revision).contains(&revision)
    }
}

struct Replay<'a> {
    history: &'a History,
    model: Model,
    /// For each revision that no answer claims, everything that would have made exactly its events.
    causes: Vec<(Revision, Vec<Cause>)>,
}

impl Replay<'_> {
    /// Leases and the compaction mark change between revisions, so the model is given whichever state, of those
    /// during the call, favours the answer.
    fn execute(&mut self, call: &Answered) -> Result<OpResult, Error> {
        let (began, ended) = (call.began.position.seq, call.ended.position.seq);
        self.model.compact(match call.result {
            Err(Error::Compacted) => call.ended.compacted,
            _ if local_floor(call.request).is_some() => Revision(0),
            _ => call.began.compacted,
        });
        let history = self.history;
        self.run(call.request, &|id| {
            history.lease(id).is_some_and(|life| {
                let is_dead_by = |seq| life.died.is_some_and(|(_, mark)| mark.position.seq <= seq);
                match call.result {
                    Err(Error::LeaseNotFound) => life.born <= began && !is_dead_by(ended),
                    _ => life.born <= ended && !is_dead_by(began),
                }
            })
        })
    }

    fn run(&mut self, request: &Request, lease_exists: &dyn Fn(LeaseId) -> bool) -> Result<OpResult, Error> {
        match request {
            Request::Kv(op) => self.model.execute(op, lease_exists),
            Request::Take(span) => Ok(self.model.take(span)),
            Request::Expiring(expiring) => {
                // The store chooses the lease, so only the history knows it.
                let next = self.model.revision().next().min(self.history.revision());
                let lease = self.history.events(next, next).first().map_or(LeaseId::NONE, |event| event.kv.lease());
                self.model.execute_expiring(&expiring.write, lease)
            }
            _ => Err(Error::Unsupported),
        }
    }

    fn rehearse(&mut self, call: &Answered) -> Result<OpResult, Error> {
        let revision = self.model.revision();
        let result = self.execute(call);
        self.model.move_to(revision);
        result
    }

    fn perform(&mut self, write: &Answered) {
        let revision = self.model.revision().next();
        assert_eq!(self.execute(write).as_ref(), write.result.as_ref().copied(), "at {revision}: {write:#?}");
        assert_eq!(self.made(revision), self.history.events(revision, revision), "by {write:#?}");
    }

    fn made(&self, revision: Revision) -> Vec<Event> {
        self.model.events(&Span::all(), revision, revision)
    }

    /// Advances the model by a revision that no answer claims.
    fn explain(&mut self, unanswered: &[&Call]) {
        let (before, revision) = (self.model.revision(), self.model.revision().next());
        let events = self.history.events(revision, revision);
        let lease = events[0].prev_kv.as_ref().map(|kv| kv.lease()).filter(|&id| {
            // A short lease's grant and expiry can be exposed together, and then it was never seen.
            let Some(LeaseLife { died, .. }) = self.history.lease(id) else { return id != LeaseId::NONE };
            died.is_some_and(|(alive, dead)| alive.revision < revision && revision <= dead.position.revision)
        });
        let calls = (0..unanswered.len()).filter(|&at| unanswered[at].began.position.revision < revision);
        let mut causes: Vec<_> = calls.map(Cause::Unanswered).chain(lease.map(Cause::LeaseEnd)).collect();
        causes.retain(|&cause| {
            self.apply(cause, unanswered);
            let is_match = self.model.revision() == revision && self.made(revision) == events;
            self.model.move_to(before);
            is_match
        });
        let Some(&cause) = causes.first() else { panic!("nothing that was asked for explains {events:#?}") };
        self.apply(cause, unanswered);
        self.causes.push((revision, causes));
    }

    fn apply(&mut self, cause: Cause, unanswered: &[&Call]) {
        self.model.compact(Revision(0));
        match cause {
            Cause::LeaseEnd(lease) => self.model.delete_leased(lease),
            // An error changes nothing, and then the call explains nothing.
            Cause::Unanswered(at) => _ = self.run(&unanswered[at].request, &|_| true),
        }
    }

    /// Gives each unclaimed revision a cause of its own, by augmenting paths.
    fn match_causes(&self) {
        let mut taken = BTreeMap::new();
        for (at, (revision, causes)) in self.causes.iter().enumerate() {
            let is_matched = self.assign(at, &mut taken, &mut BTreeSet::new());
            assert!(is_matched, "a call was applied twice, again at revision {revision}: {causes:?}");
        }
    }

    fn assign(&self, at: usize, taken: &mut BTreeMap<Cause, usize>, tried: &mut BTreeSet<Cause>) -> bool {
        self.causes[at].1.iter().any(|&cause| {
            let is_free =
                tried.insert(cause) && taken.get(&cause).copied().is_none_or(|other| self.assign(other, taken, tried));
            if is_free {
                taken.insert(cause, at);
            }
            is_free
        })
    }
}
