//! Things to do, in order of time and then of scheduling.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use fastrand::Rng;
use slab::Slab;

use crate::engine::types::Moment;

pub struct Agenda<T> {
    order: BinaryHeap<Reverse<(Moment, u64, usize)>>,
    items: Slab<T>,
    scheduled: u64,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Self { order: BinaryHeap::new(), items: Slab::new(), scheduled: 0 }
    }
}

impl<T> Agenda<T> {
    pub fn schedule(&mut self, at: Moment, item: T) {
        self.scheduled += 1;
        self.order.push(Reverse((at, self.scheduled, self.items.insert(item))));
    }

    pub fn next_time(&self) -> Option<Moment> {
        self.order.peek().map(|Reverse((at, ..))| *at)
    }

    /// The first item, if it is due by `deadline`.
    pub fn take_due(&mut self, deadline: Moment) -> Option<(Moment, T)> {
        self.next_time().filter(|&at| at <= deadline)?;
        self.order.pop().map(|Reverse((at, _, key))| (at, self.items.remove(key)))
    }
}

pub fn up_to(rng: &mut Rng, most: Duration) -> Duration {
    Duration::from_micros(rng.u64(..=most.as_micros() as u64))
}

/// Mostly between half of `typical` and all of it, with a long tail.
pub fn latency(rng: &mut Rng, typical: Duration) -> Duration {
    let spread = if rng.u8(..50) == 0 { typical * 20 } else { typical / 2 };
    typical / 2 + up_to(rng, spread)
}
