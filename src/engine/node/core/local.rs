//! Answers from the state that this node exposes.

use super::Core;
use super::barrier::Reader;
use super::jobs::Work;
use super::long_reads::LongRead;
use super::open_call::{OpenCall, Origin};
use super::runs::joins_runs;
use crate::api::{
    AlarmRequest, Error, LeaseRequest, MemberId, MemberList, MemberRequest, Op, Request, Response, Revision,
};
use crate::engine::mvcc::Evaluation;
use crate::engine::node::Call;
use crate::engine::node::message::Note;
use crate::engine::types::{Caller, Position};

enum Read {
    Done(Response),
    InSteps(Box<LongRead>),
}

/// True if the op names a revision of its own, which a compaction may have passed.
fn reads_the_past(op: &Op) -> bool {
    match op {
        Op::Range(range) => range.revision != Revision::default(),
        Op::Txn(txn) => txn.success.iter().chain(&txn.failure).any(reads_the_past),
        Op::Put(_) | Op::Delete(_) | Op::Add(_) => false,
    }
}

impl Core {
    pub(super) fn hash_for(&mut self, auditor: MemberId, revision: Revision) {
        self.open_calls += 1;
        let deadline = self.now + self.node.settings.request_timeout;
        let call = Call::internal(Request::Hash { revision });
        self.read_once_exposed(OpenCall { origin: Origin::Auditor(auditor), call, deadline }, revision);
    }

    /// A read that needs no quorum, and at least `revision`.
    pub(super) fn read_once_exposed(&mut self, pending: OpenCall, revision: Revision) {
        let needs_data = matches!(pending.call.request, Request::Kv(_) | Request::Hash { .. });
        match self.node.served() {
            Some(present) if present.revision >= revision => self.read(pending, present.revision),
            _ if revision >= Revision::FIRST => self.waiting_reads.wait(revision, pending),
            _ if needs_data => self.respond(pending.origin, Err(Error::NoPrimary)),
            _ => match self.node.confirmed() {
                Some(present) => self.read(pending, present.revision),
                None => self.respond(pending.origin, Err(Error::NoPrimary)),
            },
        }
    }

    /// On the primary.
    pub(super) fn serve_confirmed_readers(&mut self) {
        let Some(term) = self.seen.standing.epoch.as_ref().map(|epoch| epoch.term) else { return };
        while let Some(readers) = self.barrier.take_confirmed(&self.shards[0], term) {
            self.serve_readers(readers);
        }
    }

    /// On a follower.
    pub(super) fn serve_exposed_readers(&mut self, exposed: Position) {
        if self.barrier.has_reached(exposed) {
            self.node.mark_confirmed(&mut self.out);
        }
        // Nothing is served while a snapshot has one shard ahead of the others.
        while let Some(readers) = self.node.served().and_then(|_| self.barrier.take_reached(exposed)) {
            self.serve_readers(readers);
        }
    }

    fn serve_readers(&mut self, readers: Vec<Reader>) {
        self.node.mark_confirmed(&mut self.out);
        for reader in readers {
            match reader {
                Reader::Call(pending) => self.read_confirmed(pending),
                Reader::Observation(pending, outcome) => self.conclude_observation(pending, *outcome),
                Reader::Peer { member, sender, number } => {
                    let epoch = self.seen.standing.epoch.as_ref().expect("only the primary is asked");
                    let notice = self.node.covering_notice(epoch);
                    self.out.send(member, Note::ConfirmedFrontier { sender, number, notice });
                }
                Reader::StartUp => {}
            }
        }
    }

    /// A read whose frontier has been confirmed, and reached.
    pub(super) fn read_confirmed(&mut self, pending: OpenCall) {
        self.node.mark_confirmed(&mut self.out);
        match self.node.served() {
            Some(present) => self.read(pending, present.revision),
            None => self.park(pending),
        }
    }

    fn read(&mut self, pending: OpenCall, present: Revision) {
        if joins_runs(&pending.call.request) {
            return self.gather_read(pending);
        }
        self.refresh_policy();
        match self.start_read(&pending.call, present) {
            Ok(Read::Done(response)) => self.conclude_read(pending, present, Ok(response)),
            Ok(Read::InSteps(read)) => self.start_job(pending, Work::Read { read, present, pin: None }),
            Err(error) => self.conclude_read(pending, present, Err(error)),
        }
    }

    pub(super) fn conclude_read(&mut self, pending: OpenCall, present: Revision, result: Result<Response, Error>) {
        // A read of the present never fails because a compaction overtook it: it starts again from the new present.
        let is_overtaken = matches!(result, Err(Error::Compacted))
            && match &pending.call.request {
                Request::Kv(op) if self.seen.policy.lineage.check_op(op).is_err() => false,
                Request::Kv(op) => !reads_the_past(op) || self.node.policy().compacted > present,
                Request::Hash { revision } => *revision < Revision::FIRST,
                _ => false,
            };
        if !is_overtaken {
            self.respond(pending.origin, self.reply(present, result));
        } else if self.now < pending.deadline {
            self.waiting_reads.wait(present, pending);
        } else {
            self.respond(pending.origin, Err(Error::TimedOut));
        }
    }

    /// The checks on any read. Returns the oldest revision that the caller may read.
    #[inline]
    pub(super) fn admit_read(&self, call: &Call) -> Result<Revision, Error> {
        let policy = &self.seen.policy;
        if policy.auth.is_enabled() {
            policy.auth.authorize(&call.caller, &call.request, self.node.host.unix_seconds())?;
            self.node.note_token_use(&policy.auth, &call.caller);
        }
        match &call.request {
            Request::Kv(op) => policy.check_sound().and_then(|()| policy.lineage.check_op(op))?,
            Request::Hash { revision } => policy.lineage.check(*revision)?,
            _ => {}
        }
        // The server's own reads may use whatever history a pin has kept.
        Ok(if matches!(call.caller, Caller::Internal) { Revision::default() } else { policy.compacted })
    }

    fn start_read(&self, call: &Call, present: Revision) -> Result<Read, Error> {
        let (policy, compacted) = (&self.seen.policy, self.admit_read(call)?);
        let in_steps = |read| Read::InSteps(Box::new(read));
        let response = match &call.request {
            Request::Kv(_) => return Ok(in_steps(LongRead::Keys(Evaluation::of_read(present, compacted)))),
            Request::Hash { revision } => return LongRead::hash(&self.node, *revision).map(in_steps),
            Request::Status => Response::Status(self.node.status()),
            Request::Lease(LeaseRequest::List) => return Ok(in_steps(LongRead::leases(&self.node))),
            Request::Alarm(AlarmRequest::List) => Response::Alarms(policy.alarms.iter().collect()),
            Request::Member(MemberRequest::List { .. }) => {
                Response::Members(MemberList { added: None, members: policy.members.iter().cloned().collect() })
            }
            Request::Auth(request) => Response::Auth(policy.auth.answer(request, || self.node.new_token_life(policy))?),
            _ => return Err(Error::Unsupported),
        };
        Ok(Read::Done(response))
    }
}
