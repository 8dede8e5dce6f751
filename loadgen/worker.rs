//! A load thread: one pinned event loop, with a task for each request in flight.

use std::cell::Cell;
use std::iter::StepBy;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use fastrand::Rng;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::backend::{Connection, Dialer};
use crate::clock::{nanoseconds, now_ns};
use crate::cores::Cores;
use crate::pacer::Pacer;
use crate::recorder::{Recorder, Schedule, Slice};
use crate::tally::Operation;
use crate::usage::thread_busy_ns;
use crate::workload::{Local, Workload};

/// How long the requests in flight at the end may take before they count as errors.
const DRAIN_MAX: Duration = Duration::from_secs(30);
/// Keeps a dead server from turning a closed loop into a busy one.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);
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

/// A thread that is ready asks for the schedule. None gets it until all are, so that no watcher misses a write.
pub type Readiness = anyhow::Result<oneshot::Sender<Schedule>>;

pub struct LoadThread {
    pub workload: Arc<Workload>,
    pub dialer: Dialer,
    pub slices: UnboundedSender<Slice>,
    pub rate: Option<usize>,
    pub share: Share,
    pub cores: Cores,
}

/// What the tasks of one thread share.
struct Crew<C> {
    workload: Arc<Workload>,
    connections: Vec<C>,
    local: Rc<Local>,
    pacer: Option<Rc<Pacer>>,
    /// For each task that has not ended, its latest request.
    awaited: Vec<Cell<Option<Operation>>>,
}

impl LoadThread {
    /// Tells `ready` when the load can start, or why it can't. Returns the percentage of the measured time in which
    /// the thread had work, if the kernel tells.
    pub fn run<C: Connection>(self, ready: oneshot::Sender<Readiness>) -> anyhow::Result<Option<f64>> {
        let assembled = crate::cores::pin(self.cores.iter().copied()).and_then(|()| {
            let runtime = event_loop()?;
            Ok((runtime.block_on(self.assemble::<C>())?, runtime))
        });
        let (asking, schedule) = oneshot::channel();
        match assembled {
            Ok((crew, runtime)) => {
                drop(ready.send(Ok(asking)));
                runtime.block_on(async { self.drive(crew, schedule.await.context("the run was called off")?).await })
            }
            Err(error) => {
                drop(ready.send(Err(error)));
                Err(anyhow!("the thread did not start"))
            }
        }
    }

    async fn assemble<C: Connection>(&self) -> anyhow::Result<Crew<C>> {
        let load = &self.workload.options.load;
        let connections = self.dialer.connect::<C>(self.share.of(load.connections)).await?;
        let local = self.workload.attach(&connections, self.share, Recorder::new(self.slices.clone())).await?;
        let awaited = vec![Cell::new(None); self.share.of(load.in_flight).len()];
        Ok(Crew { workload: Arc::clone(&self.workload), connections, local, pacer: None, awaited })
    }

    async fn wait_until(&self, moment_ns: u64, recorder: &Recorder) {
        self.workload.halt.wait_until(moment_ns, || recorder.tick(now_ns())).await;
    }

    async fn drive<C: Connection>(&self, mut crew: Crew<C>, schedule: Schedule) -> anyhow::Result<Option<f64>> {
        let local = Rc::clone(&crew.local);
        let (recorder, load) = (&local.recorder, &self.workload.options.load);
        self.wait_until(schedule.start_ns.saturating_sub(nanoseconds(load.warm_up)), recorder).await;
        recorder.begin(schedule, now_ns());
        let pace = |rate| Pacer::start(rate as f64 / self.share.count as f64, schedule.end_ns);
        crew.pacer = self.rate.map(pace).transpose()?;
        let crew = Rc::new(crew);
        let mut tasks = JoinSet::new();
        for index in (0..crew.awaited.len() as u32).take_while(|_| !self.workload.halt.is_due()) {
            let crew = Rc::clone(&crew);
            match (self.workload.mix.is_plain(), load.timeout) {
                (true, None) => tasks.spawn_local(crew.work(Plain, index)),
                (false, None) => tasks.spawn_local(crew.work(Any, index)),
                (_, Some(limit)) => tasks.spawn_local(crew.work(Impatient(limit), index)),
            };
        }

        self.wait_until(schedule.start_ns, recorder).await;
        let (since_ns, busy_before_ns) = (now_ns(), thread_busy_ns());
        self.wait_until(schedule.end_ns, recorder).await;
        let busy_ns = thread_busy_ns().zip(busy_before_ns).map(|(after, before)| after - before);
        let busy_percent = busy_ns.map(|busy_ns| (100.0 * busy_ns as f64 / (now_ns() - since_ns) as f64).min(100.0));
        let end_ns = recorder.end(now_ns());

        crew.pacer.iter().for_each(|pacer| pacer.stop(end_ns, crew.awaited.len()));
        let deadline = Instant::now() + DRAIN_MAX;
        while let Ok(Some(ended)) = timeout_at(deadline, tasks.join_next()).await {
            ended.expect("a task neither panics nor is cancelled");
        }
        let unanswered = anyhow!("no answer {DRAIN_MAX:?} after the end of the run");
        crew.awaited.iter().filter_map(Cell::get).for_each(|operation| recorder.fail(operation, &unanswered, end_ns));
        recorder.finish(crew.pacer.as_ref().map_or(0, |pacer| pacer.unsent()));
        self.workload.detach(&local);
        Ok(busy_percent)
    }
}

/// How a task makes a request. A task is as large as the largest request that it can make, and thousands of them must
/// stay in the cache, so gets and puts have tasks of their own.
trait Style: Copy + 'static {
    fn request<C: Connection>(
        self,
        crew: &Crew<C>,
        connection: &C,
        operation: Operation,
        rng: &mut Rng,
        started_ns: u64,
    ) -> impl Future<Output = anyhow::Result<()>>;
}

#[derive(Clone, Copy)]
struct Plain;

#[derive(Clone, Copy)]
struct Any;

#[derive(Clone, Copy)]
struct Impatient(Duration);

impl Style for Plain {
    #[inline]
    fn request<C: Connection>(
        self,
        crew: &Crew<C>,
        connection: &C,
        operation: Operation,
        rng: &mut Rng,
        _: u64,
    ) -> impl Future<Output = anyhow::Result<()>> {
        crew.workload.get_or_put(operation, connection, &crew.local, rng)
    }
}

impl Style for Any {
    fn request<C: Connection>(
        self,
        crew: &Crew<C>,
        connection: &C,
        operation: Operation,
        rng: &mut Rng,
        started_ns: u64,
    ) -> impl Future<Output = anyhow::Result<()>> {
        crew.workload.perform(operation, connection, &crew.local, rng, started_ns)
    }
}

impl Style for Impatient {
    async fn request<C: Connection>(
        self,
        crew: &Crew<C>,
        connection: &C,
        operation: Operation,
        rng: &mut Rng,
        started_ns: u64,
    ) -> anyhow::Result<()> {
        let outcome = timeout(self.0, Any.request(crew, connection, operation, rng, started_ns)).await;
        outcome.unwrap_or_else(|_| Err(anyhow!("no answer within {:?}", self.0)))
    }
}

impl<C: Connection> Crew<C> {
    #[expect(clippy::manual_async_fn, reason = "an async fn would keep its arguments twice")]
    fn work(self: Rc<Self>, style: impl Style, index: u32) -> impl Future<Output = ()> {
        async move {
            let mut rng = Rng::new();
            let mut turn = index % self.connections.len() as u32;
            let mut started_ns = now_ns();
            while !self.local.recorder.has_ended() {
                if let Some(pacer) = &self.pacer {
                    let Some(due_ns) = pacer.next().await else { break };
                    started_ns = due_ns;
                }
                let operation = self.workload.mix.pick(&mut rng);
                self.awaited[index as usize].set(Some(operation));
                let outcome =
                    style.request(&self, &self.connections[turn as usize], operation, &mut rng, started_ns).await;
                let ended_ns = now_ns();
                if let Err(error) = outcome {
                    self.local.recorder.fail(operation, &error, ended_ns);
                    Box::pin(sleep(PAUSE_AFTER_ERROR)).await;
                    started_ns = now_ns();
                } else {
                    // Events are recorded by the watchers.
                    if operation != Operation::Event {
                        self.local.recorder.succeed(operation, started_ns, ended_ns);
                    }
                    started_ns = ended_ns;
                }
                turn = self.next_turn(turn, index);
            }
            self.awaited[index as usize].set(None);
        }
    }

    /// With more connections than tasks, each task visits several in turn.
    #[inline]
    fn next_turn(&self, turn: u32, index: u32) -> u32 {
        let task_count = self.awaited.len() as u32;
        match self.connections.len() as u32 {
            count if count <= task_count => turn,
            count if turn + task_count < count => turn + task_count,
            _ => index,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Native;

    #[test]
    fn a_native_get_or_put_has_a_small_task() {
        /// With what tokio adds, the task then takes four cache lines.
        const FUTURE_BYTES_MAX: usize = 152;
        fn size_of_future<F>(_: impl Fn(Rc<Crew<Native>>) -> F) -> usize {
            size_of::<F>()
        }
        let bytes = size_of_future(|crew| crew.work(Plain, 0));
        assert!(bytes <= FUTURE_BYTES_MAX, "{bytes}");
    }
}
