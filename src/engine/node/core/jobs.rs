//! Calls that may be long. They go in steps, and their core does other work in between.
//!
//! Most end in their first step, which is taken as they arrive. Once a poll has had its share of those, the rest wait
//! in line, as do those that turn out long. Clients take turns in every line.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::line::Line;
use super::long_reads::LongRead;
use super::open_call::{Next, OpenCall, Origin};
use super::timers::Periodic;
use crate::api::{Error, Request, Revision};
use crate::engine::mvcc::{Budget, Garbage, OverlapCheck};
use crate::engine::node::evaluate::{Progress, SteppedCall, Surroundings};
use crate::engine::node::mail::Outbox;
use crate::engine::node::visibility::Pin;
use crate::engine::node::{ClientId, Node};
use crate::engine::types::Moment;

/// A lane's jobs take steps in turn, this many at a time. That bounds the memory held by unfinished results.
const ACTIVE_JOBS_MAX: usize = 4;
/// First steps may spend as much as this many full steps, in a poll and again before the next.
const FIRST_STEPS_MAX: usize = 8;
/// Starting this many jobs takes about as long as a full step.
const STARTS_PER_STEP: usize = 64;
/// A step of checking a request, which searches no index and so can do more.
const CHECKED_KEYS_PER_STEP: usize = 4096;
/// How long a job rests when another write holds what it needs.
const BLOCKED_REST: Duration = Duration::from_millis(2);

pub(super) enum Work {
    /// Of the request itself, before it is routed.
    Check(OverlapCheck),
    /// From the state that this node exposes at `present`. Only a read that has to wait gets a pin.
    Read { read: Box<LongRead>, present: Revision, pin: Option<Pin> },
    /// From the primary's newest state.
    Primary(Box<SteppedCall>),
}

struct Job {
    pending: OpenCall,
    work: Work,
    rests_until: Moment,
}

/// The jobs that take more than one step. Reads have a lane of their own, so they never wait behind a blocked write.
#[derive(Default)]
struct Lane {
    waiting: Line<Job>,
    active: VecDeque<Job>,
}

const READS: usize = 0;
const WRITES: usize = 1;

pub(super) struct Jobs {
    node: Arc<Node>,
    untried: Line<Job>,
    lanes: [Lane; 2],
    first_step_keys: usize,
    ended: VecDeque<(OpenCall, Next)>,
    garbage: Garbage,
    sweep: Periodic,
}

impl Job {
    fn client(&self) -> ClientId {
        if let Origin::Client(ticket) = self.pending.origin { ticket.client() } else { ClientId::default() }
    }

    fn lane(&self) -> usize {
        if matches!(self.work, Work::Primary(_)) { WRITES } else { READS }
    }

    fn pinned(mut self, node: &Arc<Node>) -> Self {
        if let Work::Read { present, pin: pin @ None, .. } = &mut self.work {
            *pin = LongRead::oldest_read(&self.pending.call, *present).map(|revision| node.pin_revision(revision));
        }
        self
    }

    /// A write that has its number must go on, whatever else waits.
    fn is_numbered(&self) -> bool {
        matches!(&self.work, Work::Primary(call) if call.is_numbered())
    }
}

impl Jobs {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            sweep: Periodic::new(node.settings.heartbeat),
            node,
            untried: Line::default(),
            lanes: Default::default(),
            first_step_keys: 0,
            ended: VecDeque::new(),
            garbage: Garbage::default(),
        }
    }

    pub fn start(&mut self, now: Moment, pending: OpenCall, work: Work, out: &mut Outbox) {
        let job = Job { pending, work, rests_until: now };
        if self.may_take_first_step() {
            self.take_first_step(now, job, out);
        } else {
            self.untried.push(job.client(), job.pinned(&self.node));
        }
    }

    /// The first steps of some jobs that have had none, and the next step of one job in each lane.
    pub fn poll(&mut self, now: Moment, out: &mut Outbox) {
        self.first_step_keys = 0;
        if !self.garbage.is_empty() {
            self.garbage.step(&mut self.node.step_budget());
        }
        // One that has had no turn by its deadline is refused. A read that is running may finish.
        if self.sweep.fire(now) {
            self.refuse_waiting(now, Error::TooManyRequests);
        }
        while self.may_take_first_step()
            && let Some(job) = self.untried.pop()
        {
            self.take_first_step(now, job, out);
        }
        self.first_step_keys = 0;
        for index in [READS, WRITES] {
            let lane = &mut self.lanes[index];
            if lane.active.len() < ACTIVE_JOBS_MAX {
                lane.active.extend(lane.waiting.pop());
            }
            let next = lane.active.iter().position(|job| job.rests_until <= now);
            if let Some(job) = next.and_then(|next| lane.active.remove(next))
                && let (Some(job), _) = self.step(now, job, out)
            {
                self.lanes[index].active.push_back(job);
            }
        }
    }

    /// True if a poll would take a step.
    pub fn is_ready(&self, now: Moment) -> bool {
        let is_ready = |Lane { waiting, active }: &Lane| {
            active.iter().any(|job| job.rests_until <= now) || waiting.length() > 0 && active.len() < ACTIVE_JOBS_MAX
        };
        self.untried.length() > 0 || self.lanes.iter().any(is_ready) || !self.garbage.is_empty()
    }

    pub fn take_ended(&mut self) -> Option<(OpenCall, Next)> {
        self.ended.pop_front()
    }

    /// The node is stopping.
    pub fn abandon(&mut self) {
        self.refuse_waiting(Moment::NEVER, Error::Stopped);
        for job in std::mem::take(&mut self.lanes).into_iter().flat_map(|lane| lane.active) {
            let ending = if job.is_numbered() { Next::Doubt(Error::TimedOut) } else { Next::Refuse(Error::Stopped) };
            self.end(job, ending);
        }
    }

    fn may_take_first_step(&self) -> bool {
        self.first_step_keys < FIRST_STEPS_MAX * self.node.settings.limits.step_keys
    }

    fn take_first_step(&mut self, now: Moment, job: Job, out: &mut Outbox) {
        let (job, keys_spent) = self.step(now, job, out);
        let limits = &self.node.settings.limits;
        self.first_step_keys += keys_spent.max(limits.step_keys.div_ceil(STARTS_PER_STEP));
        let Some(mut job) = job else { return };
        let lane = &mut self.lanes[job.lane()];
        if job.rests_until > now {
            self.end(job, Next::Park);
        } else if job.is_numbered() || lane.active.len() < ACTIVE_JOBS_MAX && lane.waiting.length() == 0 {
            lane.active.push_back(job.pinned(&self.node));
        } else if lane.waiting.length() < limits.jobs_per_core_max || !lane.waiting.has_any_of(job.client()) {
            match &mut job.work {
                Work::Check(_) => {}
                Work::Read { read, .. } => read.rewind(),
                Work::Primary(call) => call.rewind(&mut self.garbage),
            }
            lane.waiting.push(job.client(), job.pinned(&self.node));
        } else {
            self.end(job, Next::Refuse(Error::TooManyRequests));
        }
    }

    /// Returns the job unless it has ended, and how many keys the step was worth.
    fn step(&mut self, now: Moment, mut job: Job, out: &mut Outbox) -> (Option<Job>, usize) {
        let (node, call, budget) = (&self.node, &job.pending.call, &mut self.node.step_budget());
        let is_late = now >= job.pending.deadline && !job.is_numbered();
        let ending = match &mut job.work {
            Work::Read { read, present, .. } => {
                read.step(node, call, budget).transpose().map(|result| Next::Read(*present, result))
            }
            // Its client could only be told that the outcome is unknown.
            Work::Check(_) | Work::Primary(_) if is_late => Some(Next::Refuse(Error::TooManyRequests)),
            Work::Check(check) => {
                let Request::Kv(op) = &call.request else { unreachable!("only a transaction is checked in steps") };
                *budget = Budget::of_keys(CHECKED_KEYS_PER_STEP);
                check
                    .step(op, budget)
                    .map_or_else(|error| Some(Next::Refuse(error)), |is_done| is_done.then_some(Next::Route))
            }
            Work::Primary(stepped) => {
                match stepped.step(&mut Surroundings { node, now, call, budget, garbage: &mut self.garbage, out }) {
                    Progress::Unfinished => None,
                    Progress::Blocked => {
                        job.rests_until = now + BLOCKED_REST;
                        None
                    }
                    Progress::Done(evaluated) => Some(Next::Evaluated(evaluated)),
                    Progress::EpochEnded if stepped.is_numbered() => Some(Next::Doubt(Error::PrimaryLost)),
                    Progress::EpochEnded => Some(Next::Park),
                }
            }
        };
        let Some(ending) = ending else { return (Some(job), budget.keys_spent()) };
        self.end(job, ending);
        (None, budget.keys_spent())
    }

    fn end(&mut self, job: Job, ending: Next) {
        match job.work {
            Work::Check(_) => {}
            Work::Read { read, .. } => read.discard(&mut self.garbage),
            Work::Primary(mut call) => call.rewind(&mut self.garbage),
        }
        self.ended.push_back((job.pending, ending));
    }

    /// Refuses the jobs in line whose deadline is at or before `moment`.
    fn refuse_waiting(&mut self, moment: Moment, error: Error) {
        let is_late = |job: &Job| job.pending.deadline <= moment;
        let lines = self.lanes.iter_mut().map(|lane| &mut lane.waiting).chain([&mut self.untried]);
        let late: Vec<_> = lines.flat_map(|line| line.take_due(is_late)).collect();
        late.into_iter().for_each(|job| self.end(job, Next::Refuse(error)));
    }
}
