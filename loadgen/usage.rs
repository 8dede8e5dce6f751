//! What the generator and the servers use of this machine.

use anyhow::Context;
use procfs::process::{Process, Stat};

fn stat(pid: i32) -> anyhow::Result<Stat> {
    Process::new(pid).and_then(|process| process.stat()).with_context(|| format!("can't read process {pid}"))
}

pub fn check_processes(pids: &[i32]) -> anyhow::Result<()> {
    pids.iter().try_for_each(|&pid| stat(pid).map(drop))
}

/// `None` if there are no processes, or one has ended.
fn sum(pids: &[i32], part: impl Fn(Stat) -> u64) -> Option<u64> {
    pids.iter().map(|&pid| stat(pid).ok().map(&part)).sum::<Option<u64>>().filter(|_| !pids.is_empty())
}

pub fn resident_bytes(pids: &[i32]) -> Option<u64> {
    sum(pids, |stat| stat.rss * procfs::page_size())
}

/// User and system time in microseconds.
#[derive(Clone, Copy, Default)]
pub struct CpuTime {
    pub client_us: Option<f64>,
    pub server_us: Option<f64>,
}

impl CpuTime {
    pub fn read(server_pids: &[i32]) -> Self {
        let ticks_to_us = |ticks| ticks as f64 * 1e6 / procfs::ticks_per_second() as f64;
        let used = |pids| sum(pids, |stat| stat.utime + stat.stime).map(ticks_to_us);
        Self { client_us: used(&[std::process::id().cast_signed()]), server_us: used(server_pids) }
    }

    pub fn since(self, start: Self) -> Self {
        let between = |start: Option<f64>, end: Option<f64>| Some(end? - start?);
        Self {
            client_us: between(start.client_us, self.client_us),
            server_us: between(start.server_us, self.server_us),
        }
    }
}

/// How long this thread has run or waited for a core: all the time in which it had work.
pub fn thread_busy_ns() -> Option<u64> {
    let thread = Process::myself().ok()?.task_from_tid(rustix::thread::gettid().as_raw_pid()).ok()?;
    thread.schedstat().ok().map(|time| time.sum_exec_runtime + time.run_delay)
}
