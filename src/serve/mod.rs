//! What the protocols see of a node: one [`Service`] for each core, over that core's share of the engine.
//!
//! Requests go into the engine in batches, from the task that read them. The runtime's driver then takes one
//! [`Service::poll_engine`] for all that arrived together, so that they share a log write and their replies leave together.

mod backup;
mod etcd_snapshot;
mod jwt;
mod limits;
mod logins;
mod memory;
mod offload;
mod passwords;
mod pending;
mod pin;
mod pipeline;
mod range_stream;
pub mod replies;
mod scheduler;
mod state_hash;
mod stopping;
mod waiting;
mod watch;

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use futures::future::LocalBoxFuture;
use slab::Slab;
use smallvec::SmallVec;

pub use jwt::Jwt;
pub use limits::{HttpAccess, ServeLimits};
pub use memory::MemoryPlan;
pub use offload::Job;
pub use pending::{Answers, BATCH_CALLS_MAX, ReplySink};
pub use pipeline::{Encoder, Inbox, Pipeline};
pub use scheduler::Scheduler;
pub use stopping::StopDelay;
pub use waiting::Wait;
pub use watch::WatchStream;

use self::jwt::VerifiedJwts;
use self::offload::Offload;
use self::passwords::has_password_work;
use self::pending::{Label, ReplyCell, Submitted, batch_of, place_of, ticket_of};
use self::stopping::Stopping;
use self::waiting::Waiters;
use self::watch::Watches;
use crate::api::{Error, Outcome, Request};
use crate::engine::account::{Account, Class};
use crate::engine::mvcc::Replica;
use crate::engine::node::{Answer, Call, Core, Node, Output, PutBatch, RUN_KEYS_MAX, Ticket};
use crate::engine::types::Moment;
use crate::engine::watch::Hub;
use crate::metrics::{Load, Metrics, Operation};

/// How long a scrape waits for a core to flush its counts.
const SCRAPE_PATIENCE: Duration = Duration::from_millis(250);

/// How many election timeouts without a primary end the streams that require one.
const ELECTIONS_UNTIL_PRIMARY_LOST: u32 = 3;

/// What the services of all cores share.
pub struct Shared {
    node: Arc<Node>,
    limits: ServeLimits,
    started: Instant,
    account: Arc<Account>,
    offload: Arc<Offload>,
    stop_delay: StopDelay,
}

impl Shared {
    pub fn new(node: Arc<Node>, limits: ServeLimits, account: Arc<Account>) -> io::Result<Self> {
        limits.jwt.iter().for_each(|jwt| jwt.warn_of_unknown_options());
        let (offload, stop_delay) = (Offload::start(node.clone())?, StopDelay::default());
        Ok(Self { node, limits, started: Instant::now(), account, offload, stop_delay })
    }

    pub fn now(&self) -> Moment {
        let elapsed = self.started.elapsed();
        Moment(elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros()))
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }
}

/// The wall clock, which only the lifetime of login tokens depends on.
pub fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// Schedules a task on this core. It must not run the task before it returns.
pub type Spawner = Box<dyn Fn(LocalBoxFuture<'static, ()>)>;

pub struct Service {
    shared: Arc<Shared>,
    /// Of its core.
    index: usize,
    core: RefCell<Core>,
    watches: RefCell<Watches>,
    /// Submitted, and waiting for the others that have arrived with them.
    arrived: RefCell<Vec<(Ticket, Call)>>,
    /// The batches that have unanswered calls.
    pending: RefCell<Slab<Submitted>>,
    scheduler: Scheduler,
    /// The wide calls that wait in this core's reply queues.
    deferred_count: Cell<usize>,
    /// See [`Self::note_offload`].
    is_reply_offloaded: Cell<Option<bool>>,
    offload_waiters: RefCell<Slab<Waker>>,
    /// Advanced at every turn.
    sleepers: Rc<Waiters>,
    /// Advanced only while the node serves.
    serving: Rc<Waiters>,
    /// Advanced only while the primary counts as lost.
    orphaned: Rc<Waiters>,
    primary_seen: Cell<Moment>,
    stopping: Stopping,
    driver: OnceCell<Waker>,
    is_turn_due: Cell<bool>,
    was_called: Cell<bool>,
    is_voter: Cell<bool>,
    verified_jwts: VerifiedJwts,
    spawner: Spawner,
    metrics: Metrics,
}

/// For the protocols.
impl Service {
    /// Has `sink` told the outcome exactly once. Calls in a row for one sink form a batch.
    #[inline]
    pub fn submit(self: &Rc<Self>, call: Call, sink: &Rc<dyn ReplySink>, tag: u64) {
        if has_password_work(&call.request) {
            let (service, client, sink) = (self.clone(), self.scheduler.client(), sink.clone());
            self.spawn(async move { sink.deliver(tag, service.call_with_password(client, call).await) });
        } else {
            self.submit_to_engine(call, sink, tag);
        }
    }

    /// Submits the puts whole, each with its tag, and says true. If the engine can't take them so, nothing is done.
    pub fn submit_puts(&self, batch: PutBatch, sink: &Rc<dyn ReplySink>, tags: impl Iterator<Item = u64>) -> bool {
        self.run_arrived();
        let (now, mut pending) = (self.now(), self.pending.borrow_mut());
        let label = Label::new(Operation::Put, batch.puts.iter().next().map_or(&[], |(key, _)| key));
        let entry = pending.vacant_entry();
        if !self.core.borrow_mut().submit_puts(now, ticket_of(self.scheduler.client(), entry.key(), 0), batch) {
            return false;
        }
        let tags: SmallVec<_> = tags.collect();
        let operations = SmallVec::from_elem(Operation::Put, tags.len());
        entry.insert(Submitted { sink: sink.clone(), unanswered: tags.len(), tags, operations, since: now, label });
        self.was_called.set(true);
        self.scheduler.note_requests(now);
        self.wake_driver();
        true
    }

    /// Submits before it is polled. Dropping the future only discards the answer.
    pub fn call(self: &Rc<Self>, call: Call) -> impl Future<Output = Outcome> + use<> {
        let slot = Rc::<ReplyCell>::default();
        self.submit(call, &(slot.clone() as Rc<dyn ReplySink>), 0);
        std::future::poll_fn(move |context| slot.poll(context))
    }

    /// Ready once there has been no primary for three election timeouts.
    pub fn primary_lost(&self) -> Wait {
        self.orphaned.until(self.now())
    }

    /// Ready at the first turn after `duration`, which may be a tick late.
    pub fn sleep(&self, duration: Duration) -> Wait {
        self.sleepers.until(self.now() + duration)
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.shared.account
    }

    /// True if unread replies take so much that others' may be refused.
    pub fn is_memory_wanted(&self) -> bool {
        [Class::Traffic, Class::Replies, Class::BulkyReplies].iter().any(|&class| !self.account().can_spare(class, 0))
    }

    /// A member that is listed as a voter never becomes a learner, so from then on this takes no lock.
    #[inline]
    pub fn is_learner(&self) -> bool {
        if self.is_voter.get() {
            return false;
        }
        let is_learner = self.node().meta().members.get(self.node().identity().member).map(|own| own.is_learner);
        self.is_voter.set(is_learner == Some(false));
        is_learner == Some(true)
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.scheduler
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        (self.spawner)(Box::pin(task));
    }

    pub fn core_index(&self) -> usize {
        self.index
    }

    pub fn now(&self) -> Moment {
        self.shared.now()
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.shared.node
    }

    pub fn limits(&self) -> &ServeLimits {
        &self.shared.limits
    }

    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    async fn call_engine(&self, call: Call) -> Outcome {
        let slot = Rc::<ReplyCell>::default();
        self.submit_to_engine(call, &(slot.clone() as Rc<dyn ReplySink>), 0);
        std::future::poll_fn(|context| slot.poll(context)).await
    }

    #[inline]
    fn submit_to_engine(&self, call: Call, sink: &Rc<dyn ReplySink>, tag: u64) {
        let (mut arrived, mut pending) = (self.arrived.borrow_mut(), self.pending.borrow_mut());
        // One that may take long is a batch by itself, so that its client's turn can end after it.
        let may_be_long = matches!(&call.request, Request::Kv(op) if op.has_wide_span());
        let last = arrived.last().map(|(ticket, _)| batch_of(*ticket));
        let key = last.filter(|last| !may_be_long && Rc::ptr_eq(&pending[*last].sink, sink)).unwrap_or_else(|| {
            self.wake_driver();
            let (sink, label) = (sink.clone(), Label::of(&call.request));
            pending.insert(Submitted {
                sink,
                tags: Default::default(),
                operations: Default::default(),
                unanswered: 0,
                since: self.now(),
                label,
            })
        });
        arrived.push((pending[key].add(self.scheduler.client(), key, tag, &call.request), call));
        let is_full = may_be_long || arrived.len() >= RUN_KEYS_MAX;
        drop((arrived, pending));
        if is_full {
            self.run_arrived();
        }
    }

    /// Gives the engine the calls submitted so far, and delivers the answers that it has at once. The next turn does
    /// this too, so a protocol calls it only to have those answers before it writes.
    pub fn run_arrived(&self) {
        let arrived = &mut *self.arrived.borrow_mut();
        if arrived.is_empty() {
            return;
        }
        self.was_called.set(true);
        let (mut core, now) = (self.core.borrow_mut(), self.now());
        self.scheduler.note_requests(now);
        self.answer(now, core.submit(now, arrived.drain(..)));
    }

    fn answer(&self, now: Moment, mut answers: Vec<Answer>) {
        for answers in answers.chunk_by_mut(|left, right| batch_of(left.0) == batch_of(right.0)) {
            let (key, mut pending) = (batch_of(answers[0].0), self.pending.borrow_mut());
            let batch = &mut pending[key];
            let took = now - batch.since;
            if took > self.limits().slow_request {
                self.metrics.slow_requests.inc_by(answers.len() as u64);
                let error = answers[0].1.as_ref().err().map(tracing::field::display);
                tracing::warn!(request = %batch.label, batch = batch.tags.len(), ?took, error, "a request was slow");
            }
            let counted = answers.iter().map(|(ticket, outcome)| (batch.operations[place_of(*ticket)], outcome));
            self.metrics.count_answers(batch.sink.protocol(), took, counted);
            let taken = batch.offer(answers);
            for (ticket, outcome) in &mut answers[taken..] {
                batch.sink.deliver(batch.tags[place_of(*ticket)], std::mem::replace(outcome, Err(Error::Stopped)));
            }
            batch.unanswered -= answers.len();
            if batch.unanswered == 0 {
                pending.remove(key);
            }
        }
    }

    fn wake_driver(&self) {
        if !self.is_turn_due.replace(true) {
            self.driver.get().into_iter().for_each(Waker::wake_by_ref);
        }
    }
}

/// For the runtime.
impl Service {
    pub fn new(shared: Arc<Shared>, core: Core, hub: Hub, metrics: Metrics, spawner: Spawner) -> Rc<Self> {
        Rc::new(Self {
            index: core.index(),
            core: RefCell::new(core),
            watches: RefCell::new(Watches::new(hub)),
            arrived: RefCell::default(),
            pending: RefCell::default(),
            scheduler: Scheduler::default(),
            deferred_count: Cell::new(0),
            is_reply_offloaded: Cell::new(None),
            offload_waiters: RefCell::default(),
            sleepers: Rc::default(),
            serving: Rc::default(),
            orphaned: Rc::default(),
            primary_seen: Cell::new(shared.now()),
            stopping: Stopping::default(),
            driver: OnceCell::new(),
            is_turn_due: Cell::new(false),
            was_called: Cell::new(false),
            is_voter: Cell::new(false),
            verified_jwts: RefCell::default(),
            shared,
            spawner,
            metrics,
        })
    }

    /// `waker` is woken whenever an input calls for a turn.
    pub fn set_driver(&self, waker: Waker) {
        self.driver.set(waker).expect("a service has one driver");
    }

    /// Gives the engine an input from a peer or the operator.
    pub fn feed(&self, input: impl FnOnce(&mut Core, Moment)) {
        input(&mut self.core.borrow_mut(), self.now());
        self.wake_driver();
    }

    /// Gives the engine the driver's own `input`, polls it, and answers clients. What the runtime must carry out
    /// goes to `act`. `outputs` is only room to work in. True if there is more to do.
    pub fn poll_engine(
        &self,
        input: impl FnOnce(&mut Core),
        outputs: &mut Vec<Output>,
        mut act: impl FnMut(Output),
    ) -> bool {
        self.run_arrived();
        self.is_turn_due.set(false);
        let now = self.now();
        let core_has_more = {
            let mut core = self.core.borrow_mut();
            input(&mut core);
            core.poll(now, outputs)
        };
        for output in outputs.drain(..) {
            match output {
                Output::Replies(answers) => self.answer(now, answers),
                Output::PutReplies(answers) => self.answer(now, answers.iter().collect()),
                output => act(output),
            }
        }
        let hub_has_more = self.watches.borrow_mut().pump(self.node(), now);
        self.wake_offload_waiters();
        if self.metrics.is_flush_wanted() {
            self.flush_metrics(Duration::ZERO);
        }
        self.end_waits(now);
        core_has_more || hub_has_more
    }

    /// True if a request has come since this was last asked.
    pub fn take_was_called(&self) -> bool {
        self.was_called.take()
    }

    /// `busy` is the time that the executor has spent on tasks since the last call.
    pub fn flush_metrics(&self, busy: Duration) {
        let hub = &self.watches.borrow().hub;
        let (watchers, lagging_watchers) = (hub.watcher_count(), hub.lagging_count());
        let submitted: usize = self.pending.borrow().iter().map(|(_, batch)| batch.unanswered).sum();
        let requests_in_flight = submitted + self.deferred_count.get();
        let is_awaited = self.metrics.is_flush_wanted();
        self.metrics.flush(&Load { busy, requests_in_flight, watchers, lagging_watchers });
        if is_awaited {
            self.wake_all_cores();
        }
    }

    /// The metrics page. It counts all that was answered before, unless a core takes no turn for long.
    pub async fn scrape_metrics(&self) -> String {
        let (have_all_flushed, deadline) = (self.metrics.begin_scrape(), self.now() + SCRAPE_PATIENCE);
        self.wake_all_cores();
        while !have_all_flushed() && self.now() < deadline {
            self.next_turn().await;
        }
        self.metrics.render(self.node(), self.account())
    }

    /// For a wait on another thread, which sets off a turn when it has news.
    fn next_turn(&self) -> Wait {
        self.sleep(Duration::from_micros(1))
    }

    fn wake_all_cores(&self) {
        (0..self.node().identity().core_count).for_each(|core| self.node().wake(core));
    }

    fn end_waits(&self, now: Moment) {
        self.sleepers.advance(now);
        if self.node().present().is_some() {
            self.serving.advance(now);
        }
        if self.node().primary().is_some() {
            self.primary_seen.set(now);
        } else if now - self.primary_seen.get()
            >= self.node().settings().election_timeout * ELECTIONS_UNTIL_PRIMARY_LOST
        {
            self.orphaned.advance(now);
        }
    }
}
