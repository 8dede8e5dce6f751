//! A load thread: one pinned event loop, with a task for each request in flight.

use std::iter::StepBy;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use core_affinity::CoreId;
use fastrand::Rng;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::sync::Barrier;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout, timeout_at};

use crate::backend::{Connection, Dialer};
use crate::options::Kind;
use crate::pacer::Pacer;
use crate::tally::{Control, Recorder, Tally};
use crate::workload::{Local, Workload};

/// How long the requests in flight at the end may take before they count as errors.
const DRAIN_MAX: Duration = Duration::from_secs(30);
/// Keeps a dead server from turning a closed loop into a busy one.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);
const PUBLISH_INTERVAL: Duration = Duration::from_millis(20);
/// How many tasks run between two looks at the sockets, at most.
const TASKS_PER_POLL: u32 = 256;

/// Its tasks stay on this thread, and run only while the thread is inside `block_on`.
pub fn event_loop() -> std::io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().event_interval(TASKS_PER_POLL).build_local(LocalOptions::default())
}

/// Which of the load threads this is.
#[derive(Clone, Copy)]
pub struct Share {
    pub index: usize,
    pub count: usize,
}

impl Share {
    /// The numbers below `total` that fall to this thread.
    pub fn of(self, total: usize) -> StepBy<Range<usize>> {
        (self.index..total).step_by(self.count)
    }
}

pub struct LoadThread {
    pub workload: Arc<Workload>,
    pub dialer: Dialer,
    pub control: Arc<Control>,
    /// Passed once every thread's watchers exist, so that none misses a write.
    pub barrier: Arc<Barrier>,
    pub share: Share,
    pub core: CoreId,
}

/// What the tasks of one thread share.
struct Crew<C> {
    workload: Arc<Workload>,
    connections: Vec<C>,
    local: Rc<Local>,
    pacer: Option<Rc<Pacer>>,
    task_count: usize,
}

impl LoadThread {
    /// Tells `ready` when the load starts, or why it can't.
    pub fn run<C: Connection>(self, ready: &mpsc::Sender<anyhow::Result<()>>) -> Option<Tally> {
        let started = event_loop().map_err(anyhow::Error::from).and_then(|runtime| {
            ensure!(core_affinity::set_for_current(self.core), "can't pin a thread to core {}", self.core.id);
            Ok((runtime.block_on(self.assemble::<C>())?, runtime))
        });
        match started {
            Ok((crew, runtime)) => ready.send(Ok(())).ok().map(|()| runtime.block_on(Rc::new(crew).supervise())),
            Err(error) => ready.send(Err(error)).ok().and(None),
        }
    }

    async fn assemble<C: Connection>(&self) -> anyhow::Result<Crew<C>> {
        let load = &self.workload.options.load;
        let connections = self.dialer.connect::<C>(self.share.of(load.connections)).await?;
        let recorder = Recorder::new(Arc::clone(&self.control));
        let local = self.workload.attach(&connections, self.share, recorder).await?;
        self.barrier.wait().await;
        Ok(Crew {
            workload: Arc::clone(&self.workload),
            connections,
            local,
            pacer: load.rate.map(|rate| Pacer::start(rate as f64 / self.share.count as f64)).transpose()?,
            task_count: self.share.of(load.in_flight).len(),
        })
    }
}

impl<C: Connection> Crew<C> {
    async fn supervise(self: Rc<Self>) -> Tally {
        let recorder = &self.local.recorder;
        let mut tasks = JoinSet::new();
        for index in 0..self.task_count {
            tasks.spawn_local(Rc::clone(&self).work(index));
        }
        while !recorder.has_ended() {
            sleep(PUBLISH_INTERVAL).await;
            recorder.publish();
        }
        let deadline = Instant::now() + DRAIN_MAX;
        let unsent = self.pacer.as_ref().map_or(0, |pacer| pacer.stop());
        while let Ok(Some(ended)) = timeout_at(deadline.into(), tasks.join_next()).await {
            ended.expect("a task neither panics nor is cancelled");
        }
        let unanswered = anyhow!("no answer {DRAIN_MAX:?} after the end of the run");
        (0..tasks.len()).for_each(|_| recorder.fail(&unanswered));
        Tally { unsent, ..recorder.finish() }
    }

    async fn work(self: Rc<Self>, index: usize) {
        let Self { workload, connections, local, .. } = &*self;
        let mut rng = Rng::new();
        let mut turn = index % connections.len();
        // With more connections than tasks, each task visits several in turn.
        let stride = if connections.len() > self.task_count { self.task_count } else { 0 };
        let mut started = Instant::now();
        while !local.recorder.has_ended() {
            if let Some(pacer) = &self.pacer {
                let Some(due) = pacer.next().await else { return };
                started = due;
            }
            let connection = &connections[turn];
            let outcome = match workload.options.load.timeout {
                None => workload.step(connection, local, &mut rng, started).await,
                Some(limit) => Box::pin(timeout(limit, workload.step(connection, local, &mut rng, started)))
                    .await
                    .unwrap_or_else(|_| Err(anyhow!("no answer within {limit:?}"))),
            };
            if let Err(error) = &outcome {
                local.recorder.fail(error);
                sleep(PAUSE_AFTER_ERROR).await;
            }
            let now = Instant::now();
            // In the watch workload the operations are the events, which the watchers record.
            if outcome.is_ok() && workload.options.workload != Kind::Watch {
                local.recorder.succeed(started, now);
            }
            started = now;
            turn = if turn + stride < connections.len() { turn + stride } else { index };
        }
    }
}
