//! The schedule of an open loop.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::Semaphore;

use crate::clock::now_ns;

/// Requests that are due closer together than this leave in one batch, and the wait counts as latency.
const PERIOD_MIN: Duration = Duration::from_micros(50);

/// Hands out evenly spaced start times, none before it has come. When requests can't keep up, the times that they
/// get fall ever further into the past, so a stall is charged to every request that it held up.
pub struct Pacer {
    interval_ns: u64,
    next_ns: Cell<u64>,
    /// Nothing is due from here on.
    end_ns: Cell<u64>,
    due: Semaphore,
}

impl Pacer {
    /// tokio's timers tick once a millisecond, which is more than the latencies measured, so this uses the kernel's.
    pub fn start(per_second: f64, end_ns: u64) -> io::Result<Rc<Self>> {
        let interval_ns = (1e9 / per_second).round() as u64;
        let batch = (PERIOD_MIN.as_nanos() as u64).div_ceil(interval_ns);
        let period = Duration::from_nanos(batch * interval_ns).try_into().map_err(io::Error::other)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
        let (next_ns, end_ns) = (Cell::new(now_ns() + interval_ns), Cell::new(end_ns));
        let pacer = Rc::new(Self { interval_ns, next_ns, end_ns, due: Semaphore::new(0) });
        timerfd_settime(&timer, TimerfdTimerFlags::empty(), &Itimerspec { it_interval: period, it_value: period })?;
        tokio::task::spawn_local(Rc::clone(&pacer).release(pipe::Receiver::from_owned_fd_unchecked(timer)?, batch));
        Ok(pacer)
    }

    /// The timer reads like a pipe: each read gives the number of periods since the last.
    async fn release(self: Rc<Self>, mut timer: pipe::Receiver, batch: u64) {
        // The spare room makes each read a short one, which tells tokio not to try another.
        let mut buffer = [0; 2 * size_of::<u64>()];
        while self.next_ns.get() < self.end_ns.get() {
            let length = timer.read(&mut buffer).await.expect("an armed timer can be read");
            let periods = u64::from_ne_bytes(buffer[..length].try_into().expect("a timer gives eight bytes"));
            self.due.add_permits((periods * batch) as usize);
        }
    }

    /// When the next request was due, or `None` if that is after the end.
    pub fn next(&self) -> impl Future<Output = Option<u64>> {
        self.due.acquire().map(|permit| {
            permit.ok()?.forget();
            let due_ns = self.next_ns.get();
            (due_ns < self.end_ns.get()).then(|| self.next_ns.replace(due_ns + self.interval_ns))
        })
    }

    /// Wakes those who wait, to send what was due before `end_ns`, which must have passed.
    pub fn stop(&self, end_ns: u64, waiters_max: usize) {
        self.end_ns.set(end_ns);
        self.due.add_permits(waiters_max);
    }

    /// How many requests were due before the end, and not taken.
    pub fn unsent(&self) -> u64 {
        self.end_ns.get().saturating_sub(self.next_ns.get()).div_ceil(self.interval_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn start_times_keep_their_spacing_through_a_stall_and_never_come_early() {
        crate::worker::event_loop().unwrap().block_on(async {
            let pacer = Pacer::start(100_000.0, u64::MAX).unwrap();
            let first = pacer.next().await.unwrap();
            std::thread::sleep(Duration::from_millis(5));
            for count in 1..2000 {
                let due = pacer.next().await.unwrap();
                assert_eq!(due - first, 10_000 * count);
                assert!(due <= now_ns());
            }
            pacer.stop(first + 10_000 * 2001, 2);
            assert_eq!(pacer.unsent(), 1);
            assert!(pacer.next().await.is_some());
            assert_eq!((pacer.next().await, pacer.unsent()), (None, 0));
        });
    }
}
