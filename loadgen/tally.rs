//! What a run counts.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use flotilla::api::Error;
use hdrhistogram::Histogram;

const LATENCY_NS_MAX: u64 = 3600 * 1_000_000_000;

/// An error and its causes, safe for a terminal whatever a server put in them.
pub fn describe(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    text.chars().map(|each| if each.is_control() { each.escape_default().to_string() } else { each.into() }).collect()
}

pub struct Tally {
    /// Operations that succeeded while the run was measured.
    pub ops: u64,
    /// Of those, and of the ones still in flight at the end: a stall in the last moment must show too.
    pub latencies_ns: Histogram<u64>,
    /// Errors count from the start, warm-up included.
    pub errors: u64,
    /// Those of the errors that say "too many requests", after which a request may be sent again.
    pub refusals: u64,
    pub first_error: Option<String>,
    pub conflicts: u64,
    pub events: u64,
    pub unsent: u64,
    /// The longest time in which no operation succeeded.
    pub stall_max: Duration,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            ops: 0,
            latencies_ns: Histogram::new_with_max(LATENCY_NS_MAX, 3).expect("the bounds are valid"),
            errors: 0,
            refusals: 0,
            first_error: None,
            conflicts: 0,
            events: 0,
            unsent: 0,
            stall_max: Duration::ZERO,
        }
    }
}

impl Tally {
    pub fn record(&mut self, latency: Duration) {
        self.latencies_ns.saturating_record(latency.as_nanos() as u64);
    }

    pub fn fail(&mut self, error: &anyhow::Error) {
        self.errors += 1;
        self.refusals += u64::from(format!("{error:#}").contains(&Error::TooManyRequests.to_string()));
        self.first_error.get_or_insert_with(|| describe(error));
    }

    pub fn merge(&mut self, other: Self) {
        self.ops += other.ops;
        self.latencies_ns += other.latencies_ns;
        self.errors += other.errors;
        self.refusals += other.refusals;
        self.first_error = self.first_error.take().or(other.first_error);
        self.conflicts += other.conflicts;
        self.events += other.events;
        self.unsent += other.unsent;
        self.stall_max = self.stall_max.max(other.stall_max);
    }
}

/// What the main thread and the load threads tell each other during a run.
#[derive(Default)]
pub struct Control {
    pub warmed_up: AtomicBool,
    pub end: OnceLock<Instant>,
    /// These two lag behind the tallies, and serve only to show progress.
    pub ops: AtomicU64,
    pub errors: AtomicU64,
}

/// One thread's tally, which keeps to the measured part of the run.
pub struct Recorder {
    control: Arc<Control>,
    state: RefCell<State>,
}

struct State {
    tally: Tally,
    last_success: Instant,
    ops_published: u64,
}

impl Recorder {
    pub fn new(control: Arc<Control>) -> Self {
        let state = State { tally: Tally::default(), last_success: Instant::now(), ops_published: 0 };
        Self { control, state: RefCell::new(state) }
    }

    pub fn has_ended(&self) -> bool {
        self.control.end.get().is_some()
    }

    fn is_measuring(&self) -> bool {
        self.control.warmed_up.load(Relaxed) && !self.has_ended()
    }

    pub fn succeed(&self, started: Instant, now: Instant) {
        let state = &mut *self.state.borrow_mut();
        let quiet = now.saturating_duration_since(std::mem::replace(&mut state.last_success, now));
        if self.control.warmed_up.load(Relaxed) {
            state.tally.ops += u64::from(!self.has_ended());
            state.tally.record(now.saturating_duration_since(started));
            state.tally.stall_max = state.tally.stall_max.max(quiet);
        }
    }

    pub fn fail(&self, error: &anyhow::Error) {
        self.state.borrow_mut().tally.fail(error);
        self.control.errors.fetch_add(1, Relaxed);
    }

    pub fn count_conflict(&self) {
        self.state.borrow_mut().tally.conflicts += u64::from(self.is_measuring());
    }

    pub fn count_event(&self) {
        self.state.borrow_mut().tally.events += u64::from(self.is_measuring());
    }

    pub fn publish(&self) {
        let state = &mut *self.state.borrow_mut();
        self.control.ops.fetch_add(state.tally.ops - state.ops_published, Relaxed);
        state.ops_published = state.tally.ops;
    }

    /// A stall that lasts until the end counts too.
    pub fn finish(&self) -> Tally {
        let end = self.control.end.get().expect("the run has ended");
        let state = &mut *self.state.borrow_mut();
        state.tally.stall_max = state.tally.stall_max.max(end.saturating_duration_since(state.last_success));
        std::mem::take(&mut state.tally)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warm_up_is_left_out_and_a_late_answer_adds_latency_but_no_throughput() {
        let control = Arc::new(Control::default());
        let recorder = Recorder::new(Arc::clone(&control));
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        recorder.succeed(at(0), at(50));
        control.warmed_up.store(true, Relaxed);
        recorder.succeed(at(50), at(51));
        control.end.set(at(52)).unwrap();
        recorder.succeed(at(51), at(58));
        let tally = recorder.finish();
        assert_eq!((tally.ops, tally.latencies_ns.len(), tally.stall_max), (1, 2, Duration::from_secs(7)));
        assert!(tally.latencies_ns.equivalent(tally.latencies_ns.max(), 7_000_000_000));
    }

    #[test]
    fn a_servers_text_cannot_drive_the_terminal() {
        assert_eq!(describe(&anyhow::anyhow!("a\x1b[2J\n'b'")), "a\\u{1b}[2J\\n'b'");
    }
}
