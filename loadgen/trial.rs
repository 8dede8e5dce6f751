//! One sustained run: it starts the load threads, and adds up their slices as they come.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use flotilla::api::Error;
use futures::future::{join, try_join_all};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::backend::{Connection, Dialer};
use crate::clock::{SECOND_NS, nanoseconds, now_ns, seconds};
use crate::cores::Cores;
use crate::guard::Guard;
use crate::recorder::{Schedule, Slice};
use crate::results::{Interval, Run, Summary, Timeline};
use crate::tally::Tally;
use crate::terminal::say;
use crate::usage::{CpuTime, resident_bytes};
use crate::worker::{LoadThread, Readiness, Share};
use crate::workload::Workload;

#[derive(Clone, Copy)]
pub struct Trial {
    /// `None` is a closed loop.
    pub rate: Option<usize>,
    pub duration: Duration,
    pub start_at: Option<SystemTime>,
    /// Whether each second is shown as it passes.
    pub is_live: bool,
}

/// What all the trials of a session share.
pub struct Rig<'a, C> {
    pub workload: &'a Arc<Workload>,
    pub dialer: &'a Dialer,
    pub guard: &'a Guard<'a, C>,
    pub cores: &'a [Cores],
}

type Thread = JoinHandle<anyhow::Result<Option<f64>>>;

impl<C: Connection> Rig<'_, C> {
    pub async fn run(&self, trial: Trial) -> anyhow::Result<Run> {
        self.workload.begin_trial();
        let (sender, slices) = unbounded_channel();
        let spawned = (0..self.cores.len()).map(|index| self.spawn(index, trial.rate, sender.clone()));
        let (threads, readiness): (Vec<_>, Vec<_>) = spawned.collect::<anyhow::Result<_>>()?;
        drop(sender);
        let waiting = try_join_all(readiness.into_iter().map(async |ready| ready.await?)).await?;

        let (started, schedule) = self.schedule(trial)?;
        for thread in waiting {
            thread.send(schedule).ok().context("a load thread failed")?;
        }
        let (cpu_time, gathered) = join(self.time(trial, schedule), self.gather(trial, schedule, slices)).await;
        let (tally, timeline) = gathered?;
        let mut busy_percents = Vec::new();
        for thread in threads {
            busy_percents.extend(thread.join().map_err(|_| anyhow!("a load thread failed"))??);
        }

        let mut run = Run::new(started, &tally, timeline, cpu_time);
        run.rate = trial.rate;
        run.set_busy_percent(busy_percents.into_iter().reduce(f64::max));
        let changes_ns = self.guard.take_primary_changes_ns().await.into_iter();
        let changes = changes_ns.filter_map(|at| at.checked_sub(schedule.start_ns)).map(seconds);
        run.primary_changes_at_seconds = changes.map(|at| at.min(run.summary.seconds)).collect();
        Ok(run)
    }

    fn spawn(
        &self,
        index: usize,
        rate: Option<usize>,
        slices: UnboundedSender<Slice>,
    ) -> anyhow::Result<(Thread, oneshot::Receiver<Readiness>)> {
        let (workload, dialer) = (Arc::clone(self.workload), self.dialer.clone());
        let share = Share { index, count: self.cores.len() };
        let thread = LoadThread { workload, dialer, slices, rate, share, cores: self.cores[index].clone() };
        let (ready, readiness) = oneshot::channel();
        Ok((std::thread::Builder::new().name(format!("load-{index}")).spawn(|| thread.run::<C>(ready))?, readiness))
    }

    /// When measuring starts, by the wall clock and by the monotonic one.
    fn schedule(&self, trial: Trial) -> anyhow::Result<(SystemTime, Schedule)> {
        let (now, now_ns, warm_up) = (SystemTime::now(), now_ns(), self.workload.options.load.warm_up);
        let started = trial.start_at.unwrap_or(now + warm_up);
        let wait = started.duration_since(now + warm_up).map_err(|late| {
            anyhow!("--start-at is {:.1?} too early to prepare and warm up; choose a later time", late.duration())
        })?;
        if trial.start_at.is_some() {
            say(format_args!("starting at {}, in {wait:.1?}", humantime::format_rfc3339_seconds(started)));
        }
        let start_ns = now_ns + nanoseconds(warm_up + wait);
        Ok((started, Schedule { start_ns, end_ns: start_ns + nanoseconds(trial.duration) }))
    }

    async fn time(&self, trial: Trial, schedule: Schedule) -> CpuTime {
        let Workload { options, halt, .. } = &**self.workload;
        halt.wait_until(schedule.start_ns, || ()).await;
        let start = CpuTime::read(&options.server_pids);
        if trial.is_live {
            say(format_args!("measuring for {}", humantime::format_duration(trial.duration)));
        }
        halt.wait_until(schedule.end_ns, || ()).await;
        CpuTime::read(&options.server_pids).since(start)
    }

    /// Returns when every thread has ended.
    async fn gather(
        &self,
        trial: Trial,
        schedule: Schedule,
        mut slices: UnboundedReceiver<Slice>,
    ) -> anyhow::Result<(Tally, Timeline)> {
        let (mut total, mut timeline) = (Tally::default(), Timeline::default());
        let mut close = |second: u64, parts: Vec<Slice>| {
            let mut tally = Tally::default();
            parts.iter().for_each(|part| tally.merge(&part.tally));
            let end_ns = parts.iter().map(|part| part.end_ns).max().unwrap_or(0);
            let interval = Interval {
                at_seconds: second,
                summary: Summary::new(&tally, seconds(end_ns.saturating_sub(schedule.start_ns + second * SECOND_NS))),
                store_bytes: self.guard.size_bytes(),
                server_resident_bytes: resident_bytes(&self.workload.options.server_pids),
            };
            if trial.is_live {
                say(&interval);
            }
            timeline.add(interval)
        };
        // The seconds that some thread has yet to send.
        let mut open: BTreeMap<u64, Vec<Slice>> = BTreeMap::new();
        while let Some(slice) = slices.recv().await {
            total.merge(&slice.tally);
            self.halt_if_full(&slice.tally);
            let Some(second) = slice.second else { continue };
            open.entry(second).or_default().push(slice);
            if open[&second].len() == self.cores.len() {
                close(second, open.remove(&second).unwrap_or_default())?;
            }
        }
        // A halt may reach the threads in different seconds.
        open.into_iter().try_for_each(|(second, parts)| close(second, parts))?;
        Ok((total, timeline))
    }

    /// The guard can't see every store's size, or the other writers.
    fn halt_if_full(&self, tally: &Tally) {
        if let Some(error) = &tally.incidents.first_error
            && error.contains(&Error::NoSpace.to_string())
        {
            self.workload.halt.fail("the store is full: compact it or delete keys, then disarm its alarm".into());
        }
    }
}
