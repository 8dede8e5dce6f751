//! Gathers calls that name single keys into runs, each of which borrows its shards once.

use super::Core;
use super::open_call::{OpenCall, Origin};
use crate::api::{Error, Header, Op, Reply, Request, Response};
use crate::engine::mvcc::{self, Lent};
use crate::engine::node::evaluate::evaluate_run;
use crate::engine::node::shard_state::warm;
use crate::engine::types::{Seq, ShardSet};

/// A run ends once its calls name this many keys: what they touch must stay in the core's own cache.
pub const RUN_KEYS_MAX: usize = 256;

#[derive(Default)]
struct Run {
    shards: ShardSet,
    keys: usize,
    calls: Vec<OpenCall>,
}

/// Calls that have been routed and not yet run. None is left here when the core returns to its driver.
pub(super) struct Runs {
    /// One for each shard, and a last for the calls that need several.
    runs: Box<[Run]>,
    /// The places of those that hold a call.
    begun: Vec<usize>,
}

impl Runs {
    pub fn new(shard_count: usize) -> Self {
        Self { runs: (0..=shard_count).map(|_| Run::default()).collect(), begun: Vec::new() }
    }

    /// True if the call has filled its run.
    #[inline]
    fn push(&mut self, pending: OpenCall) -> bool {
        let (op, shard_count) = (op_of(&pending), self.runs.len() - 1);
        let shards = mvcc::shards_of(op, shard_count);
        let place = shards.iter().next().filter(|_| shards.len() == 1).map_or(shard_count, |shard| shard.index());
        let run = &mut self.runs[place];
        if run.calls.is_empty() {
            self.begun.push(place);
        }
        run.shards = run.shards.union(shards);
        op.for_each_key(&mut |_| run.keys += 1);
        run.calls.push(pending);
        run.keys >= RUN_KEYS_MAX
    }

    fn take(&mut self) -> Option<(usize, Run)> {
        self.begun.pop().map(|place| (place, std::mem::take(&mut self.runs[place])))
    }

    /// Keeps the allocation of a run that is done with.
    fn recycle(&mut self, place: usize, mut calls: Vec<OpenCall>) {
        calls.clear();
        if self.runs[place].calls.is_empty() {
            self.runs[place].calls = calls;
        }
    }
}

#[inline]
fn op_of(pending: &OpenCall) -> &Op {
    let Request::Kv(op) = &pending.call.request else { unreachable!("a run holds only calls on keys") };
    op
}

/// True if the request touches only the keys that it names, and names some but not too many.
#[inline]
pub(super) fn joins_runs(request: &Request) -> bool {
    let names_a_key = |op: &Op| {
        let mut names_one = false;
        op.for_each_key(&mut |_| names_one = true);
        names_one
    };
    matches!(request, Request::Kv(op) if !mvcc::needs_steps(op) && names_a_key(op))
}

impl Core {
    #[inline]
    pub(super) fn gather_write(&mut self, pending: OpenCall) {
        if self.write_runs.push(pending) {
            self.run_writes();
        }
    }

    /// The node has reached the revision that the read needs.
    #[inline]
    pub(super) fn gather_read(&mut self, pending: OpenCall) {
        if self.read_runs.push(pending) {
            self.run_reads();
        }
    }

    pub(super) fn run_gathered(&mut self) {
        self.run_writes();
        self.run_reads();
    }

    pub(super) fn run_writes(&mut self) {
        while let Some((place, mut run)) = self.write_runs.take() {
            self.evaluate_together(&mut run);
            self.write_runs.recycle(place, run.calls);
        }
    }

    fn evaluate_together(&mut self, Run { shards, calls, .. }: &mut Run) {
        let header = self.node.header();
        // Clients' writes are acknowledged together. The other calls each go their own way.
        let (mut answers, mut visible_at, mut others) = (Vec::with_capacity(calls.len()), Seq(0), Vec::new());
        let was_evaluated = self.seen.standing.epoch.as_ref().is_some_and(|epoch| {
            let (setting, run) = ((&*self.node, &**epoch, self.now), calls.iter().map(|pending| &pending.call));
            evaluate_run(setting, *shards, run, &mut self.effects, &mut self.out, |place, evaluated| {
                match (calls[place].origin, evaluated) {
                    (Origin::Client(ticket), Some(evaluated)) if evaluated.has_written => {
                        let header = Header { revision: evaluated.revision, ..header };
                        visible_at = evaluated.visible_at;
                        answers.push((ticket, evaluated.result.map(|response| Reply { header, response })));
                    }
                    (_, evaluated) => others.push((place, evaluated)),
                }
            })
        });
        if !was_evaluated {
            return calls.drain(..).for_each(|pending| self.park(pending));
        }
        let deadline = calls.iter().map(|pending| pending.deadline).max().expect("a run has a call");
        let (mut alone, mut rest, mut next) = (Vec::new(), calls.drain(..), 0);
        for (place, evaluated) in others {
            let pending = rest.nth(place - std::mem::replace(&mut next, place + 1)).expect("places ascend");
            match evaluated {
                Some(evaluated) => self.conclude_evaluation(pending, Some(evaluated)),
                None => alone.push(pending),
            }
        }
        self.await_frontier_together(answers, visible_at, deadline);
        alone.into_iter().for_each(|pending| self.evaluate_alone(pending));
    }

    fn run_reads(&mut self) {
        while let Some((place, mut run)) = self.read_runs.take() {
            self.read_together(&mut run);
            self.read_runs.recycle(place, run.calls);
        }
    }

    fn read_together(&mut self, Run { shards, calls, .. }: &mut Run) {
        let Some(present) = self.node.served().map(|served| served.revision) else {
            return calls.drain(..).for_each(|pending| self.park(pending));
        };
        self.refresh_policy();
        let (header, shard_count) = (self.node.header_at(present), self.node.shards.len());
        let mut others: Vec<(OpenCall, Result<Response, Error>)> = Vec::new();
        {
            let mut loans = self.node.borrow(*shards);
            warm(&loans, *shards, shard_count, calls.iter().map(op_of), false);
            let lent = Lent { shard_count, shards: *shards, partitions: &mut loans };
            self.out.answers.reserve(calls.len());
            for pending in calls.drain(..) {
                let result = self
                    .admit_read(&pending.call)
                    .and_then(|compacted| mvcc::read(op_of(&pending), &lent, present, compacted));
                match (pending.origin, result) {
                    (Origin::Client(ticket), Ok(result)) => {
                        self.open_calls -= 1;
                        self.out.answers.push((ticket, Ok(Reply { header, response: Response::Kv(result) })));
                    }
                    (_, result) => others.push((pending, result.map(Response::Kv))),
                }
            }
        }
        others.into_iter().for_each(|(pending, result)| self.conclude_read(pending, present, result));
    }
}
