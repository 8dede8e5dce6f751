//! Waking the executors from other threads, and the clock that does so at every tick.

use std::future::poll_fn;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use glommio::LocalExecutor;

use crate::engine::node::Host;

const TICK: Duration = Duration::from_millis(5);
/// An idle node has only heartbeats to time, and being woken is nearly all that it costs.
const TICKS_PER_IDLE_TICK_MAX: u32 = 4;

/// Wakes one core's driver. Only that task's waker crosses threads: it lives as long as the process, and glommio
/// can't safely lose a task's last waker on another thread.
#[derive(Default)]
pub struct Doorbell {
    waker: OnceLock<Waker>,
    is_rung: AtomicBool,
    is_idle: AtomicBool,
    answers: AtomicU64,
}

impl Doorbell {
    /// Runs `driver` as the task that this doorbell wakes. The waker is taken before the executor starts, since
    /// it may fall asleep before it has run anything.
    pub fn run(&self, executor: &LocalExecutor, driver: impl Future<Output = ()>) {
        let task = executor.spawn(async {
            let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
            self.waker.set(waker).expect("a core has one driver");
            self.wake();
            futures::pending!();
            driver.await;
        });
        executor.run(task);
    }

    /// The driver calls it before it looks for work, so a ring after that brings another turn.
    pub fn answer(&self) {
        self.is_rung.swap(false, Ordering::AcqRel);
        self.answers.store(self.answers() + 1, Ordering::Relaxed);
    }

    /// Ticks come less often while every driver is idle.
    pub fn set_idle(&self, is_idle: bool) {
        self.is_idle.store(is_idle, Ordering::Relaxed);
    }

    /// Rises for as long as the driver lives.
    pub fn answers(&self) -> u64 {
        self.answers.load(Ordering::Relaxed)
    }

    fn ring(&self) {
        if !self.is_rung.swap(true, Ordering::AcqRel) {
            self.wake();
        }
    }

    fn wake(&self) {
        self.waker.get().into_iter().for_each(Waker::wake_by_ref);
    }
}

pub struct Doorbells(Vec<CachePadded<Doorbell>>);

impl Doorbells {
    pub fn new(core_count: usize) -> Arc<Self> {
        Arc::new(Self(std::iter::repeat_with(CachePadded::default).take(core_count).collect()))
    }

    pub fn of(&self, core: usize) -> &Doorbell {
        &self.0[core]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Doorbell> {
        self.0.iter().map(|doorbell| &**doorbell)
    }

    /// Wakes every driver at every tick, rung or not. An executor that is preempted just before its first task can
    /// go to sleep with that task runnable, and then only a wake from another thread gets it up.
    pub fn start_clock(self: &Arc<Self>, heartbeat: Duration) -> io::Result<()> {
        let idle_tick = (heartbeat / 2).clamp(TICK, TICK * TICKS_PER_IDLE_TICK_MAX);
        let doorbells = Arc::downgrade(self);
        let clock = move || {
            while let Some(doorbells) = doorbells.upgrade() {
                doorbells.iter().for_each(Doorbell::wake);
                let is_idle = doorbells.iter().all(|doorbell| doorbell.is_idle.load(Ordering::Relaxed));
                std::thread::sleep(if is_idle { idle_tick } else { TICK });
            }
        };
        std::thread::Builder::new().name("clock".into()).spawn(clock).map(drop)
    }
}

impl Host for Doorbells {
    fn wake(&self, core: usize) {
        self.of(core).ring();
    }

    fn unix_seconds(&self) -> u64 {
        crate::serve::unix_seconds()
    }

    fn unix_micros(&self) -> u64 {
        std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_micros() as u64)
    }

    fn entropy(&self) -> [u8; 32] {
        random_bytes()
    }
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel has random bytes");
    bytes
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use glommio::{LocalExecutorBuilder, Placement};

    use super::*;

    /// A time slice of a few microseconds is often over before the first task runs. Without the clock this hangs.
    #[test]
    fn an_executor_that_sleeps_on_a_runnable_task_is_woken_by_the_clock() {
        let doorbells = Doorbells::new(1);
        doorbells.start_clock(TICK).unwrap();
        let (done, finished) = mpsc::channel();
        let busy = async move {
            for _ in 0..100_000 {
                glommio::executor().yield_task_queue_now().await;
            }
            done.send(()).unwrap();
            // The clock holds this task's waker, so the task must not end.
            std::future::pending::<()>().await;
        };
        std::thread::spawn(move || {
            let builder = LocalExecutorBuilder::new(Placement::Unbound).preempt_timer(Duration::from_micros(30));
            doorbells.of(0).run(&builder.io_memory(0).make().unwrap(), busy);
        });
        finished.recv_timeout(Duration::from_secs(120)).expect("the executor sleeps with a runnable task");
    }
}
