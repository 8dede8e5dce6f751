//! One load thread's record of a run, cut into seconds.

use std::cell::{Cell, RefCell};

use tokio::sync::mpsc::UnboundedSender;

use crate::clock::SECOND_NS;
use crate::tally::{Histogram, Operation, Tally, histogram};

/// The part of a run that is measured.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub start_ns: u64,
    pub end_ns: u64,
}

/// What one thread did in one second. Each thread sends every second, in order.
pub struct Slice {
    /// `None` is the warm-up, of which only the errors count.
    pub second: Option<u64>,
    pub end_ns: u64,
    pub tally: Tally,
}

/// A success costs one histogram record, and touches nothing that another thread does.
pub struct Recorder {
    has_ended: Cell<bool>,
    state: RefCell<State>,
    slices: UnboundedSender<Slice>,
}

struct State {
    /// When the slice is over. The last one stays open for the answers that come after the end.
    slice_end_ns: u64,
    last_success_ns: u64,
    stall_max_ns: u64,
    latencies: [Option<Histogram>; Operation::COUNT],
    /// The rest of the slice.
    tally: Tally,
    second: Option<u64>,
    schedule: Schedule,
}

impl State {
    /// Moves the latencies into the tally. They count as operations only if they came in time.
    fn collect(&mut self, are_in_time: bool) {
        for &operation in <Operation as clap::ValueEnum>::value_variants() {
            let Some(latencies) = self.latencies[operation as usize].take() else { continue };
            let tally = self.tally.of(operation);
            tally.ops += if are_in_time { latencies.len() } else { 0 };
            tally.latencies += latencies;
        }
    }

    /// A stall that is not over counts as far as it has come.
    fn take_slice(&mut self, end_ns: u64) -> Slice {
        let stall_ns = std::mem::take(&mut self.stall_max_ns).max(end_ns.saturating_sub(self.last_success_ns));
        let mut tally = std::mem::take(&mut self.tally);
        tally.incidents.stall_max_us = stall_ns as f64 / 1e3;
        Slice { second: self.second, end_ns, tally }
    }
}

impl Recorder {
    /// All is warm-up until [`Self::begin`] gives a schedule.
    pub fn new(slices: UnboundedSender<Slice>) -> Self {
        let state = State {
            slice_end_ns: u64::MAX,
            last_success_ns: 0,
            stall_max_ns: 0,
            latencies: Default::default(),
            tally: Tally::default(),
            second: None,
            schedule: Schedule { start_ns: u64::MAX, end_ns: u64::MAX },
        };
        Self { has_ended: Cell::new(false), state: RefCell::new(state), slices }
    }

    pub fn begin(&self, schedule: Schedule, now_ns: u64) {
        let state = &mut *self.state.borrow_mut();
        (state.schedule, state.slice_end_ns, state.last_success_ns) = (schedule, schedule.start_ns, now_ns);
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.has_ended.get()
    }

    #[inline]
    pub fn succeed(&self, operation: Operation, started_ns: u64, now_ns: u64) {
        let state = &mut *self.state.borrow_mut();
        if now_ns >= state.slice_end_ns {
            self.turn(state, now_ns);
        }
        state.stall_max_ns = state.stall_max_ns.max(now_ns.saturating_sub(state.last_success_ns));
        state.last_success_ns = now_ns;
        let latencies = state.latencies[operation as usize].get_or_insert_with(histogram);
        latencies.saturating_record(now_ns.saturating_sub(started_ns));
    }

    /// Sends the slices that are over.
    #[cold]
    fn turn(&self, state: &mut State, now_ns: u64) {
        while now_ns >= state.slice_end_ns {
            if state.second.is_none() {
                state.latencies = Default::default();
            }
            state.collect(true);
            if state.second.is_some() && state.slice_end_ns == state.schedule.end_ns {
                state.slice_end_ns = u64::MAX;
                return self.has_ended.set(true);
            }
            let mut slice = state.take_slice(state.slice_end_ns);
            if slice.second.is_none() {
                let incidents = &mut slice.tally.incidents;
                (incidents.conflicts, incidents.events, incidents.stall_max_us) = (0, 0, 0.0);
            }
            self.send(slice);
            state.second = Some(state.second.map_or(0, |second| second + 1));
            state.slice_end_ns = (state.slice_end_ns + SECOND_NS).min(state.schedule.end_ns);
        }
    }

    fn send(&self, slice: Slice) {
        // Nobody listens once the run has failed.
        drop(self.slices.send(slice));
    }

    /// Lets the seconds pass though nothing succeeds.
    pub fn tick(&self, now_ns: u64) {
        self.turn(&mut self.state.borrow_mut(), now_ns);
    }

    /// Ends the run now, unless it has ended. Returns when it did.
    pub fn end(&self, now_ns: u64) -> u64 {
        let state = &mut *self.state.borrow_mut();
        self.turn(state, now_ns);
        if !self.has_ended() {
            state.schedule.end_ns = now_ns;
            state.slice_end_ns = now_ns;
            self.turn(state, now_ns);
        }
        state.schedule.end_ns
    }

    pub fn fail(&self, operation: Operation, error: &anyhow::Error, now_ns: u64) {
        self.tick(now_ns);
        self.state.borrow_mut().tally.fail(operation, error);
    }

    pub fn count_conflict(&self) {
        self.state.borrow_mut().tally.incidents.conflicts += u64::from(!self.has_ended());
    }

    pub fn count_event(&self) {
        self.state.borrow_mut().tally.incidents.events += u64::from(!self.has_ended());
    }

    /// Sends the last slice.
    pub fn finish(&self, unsent: u64) {
        assert!(self.has_ended(), "the last slice follows the end");
        let state = &mut *self.state.borrow_mut();
        state.collect(false);
        state.tally.incidents.unsent = unsent;
        self.send(state.take_slice(state.schedule.end_ns));
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    const MS: u64 = 1_000_000;

    /// For each slice of a run from 1 s to 4.5 s: its second, operations, latencies, errors and stall in ms.
    fn slices(story: impl FnOnce(&Recorder)) -> Vec<(Option<u64>, u64, u64, u64, f64)> {
        let (sender, mut receiver) = unbounded_channel();
        let recorder = Recorder::new(sender);
        recorder.begin(Schedule { start_ns: 1000 * MS, end_ns: 4500 * MS }, 0);
        story(&recorder);
        recorder.finish(0);
        let describe = |Slice { second, tally, .. }| {
            let all = tally.all_operations();
            (second, all.ops, all.latencies.len(), all.errors, tally.incidents.stall_max_us / 1e3)
        };
        std::iter::from_fn(|| receiver.try_recv().ok()).map(describe).collect()
    }

    #[test]
    fn the_warm_up_gives_only_errors_a_stall_spans_seconds_and_a_late_answer_adds_no_throughput() {
        let found = slices(|recorder| {
            recorder.fail(Operation::Put, &anyhow!("early"), 100 * MS);
            recorder.succeed(Operation::Put, 0, 900 * MS);
            recorder.succeed(Operation::Put, 900 * MS, 1100 * MS);
            recorder.succeed(Operation::Get, 1100 * MS, 1900 * MS);
            recorder.succeed(Operation::Get, 1900 * MS, 3950 * MS);
            assert!(!recorder.has_ended());
            recorder.succeed(Operation::Put, 3950 * MS, 9000 * MS);
        });
        let expected = [
            (None, 0, 0, 1, 0.0),
            (Some(0), 2, 2, 0, 800.0),
            (Some(1), 0, 0, 0, 1100.0),
            (Some(2), 1, 1, 0, 2050.0),
            (Some(3), 0, 1, 0, 5050.0),
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn a_run_can_end_early_even_in_its_warm_up() {
        let ended_at = |ms| slices(|recorder| assert_eq!(recorder.end(ms * MS), ms * MS));
        assert_eq!(ended_at(1200), [(None, 0, 0, 0, 0.0), (Some(0), 0, 0, 0, 1200.0)]);
        assert_eq!(ended_at(300), [(None, 0, 0, 0, 0.0), (Some(0), 0, 0, 0, 300.0)]);
    }
}
