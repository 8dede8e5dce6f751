//! When, and how many times, a message arrives.

use std::time::Duration;

use fastrand::Rng;
use foldhash::HashMap;
use smallvec::SmallVec;

use super::agenda::{latency, up_to};
use crate::engine::node::Lane;
use crate::engine::types::Moment;

/// One connection. Unless a fault says otherwise, its messages arrive in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub from: usize,
    pub core: usize,
    pub to: usize,
    pub lane: Lane,
}

/// A fault of the connections from one machine to another: of all of them, or of one core's or one lane's.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub from: usize,
    pub to: usize,
    pub core: Option<usize>,
    pub lane: Option<Lane>,
    pub until: Moment,
    /// Messages wait for the cut to end, as they do in TCP, and are not lost.
    pub is_delay: bool,
}

impl Cut {
    /// Loses everything from one machine to another until the network is healed.
    pub const fn between(from: usize, to: usize) -> Self {
        Self { from, to, core: None, lane: None, until: Moment(u64::MAX), is_delay: false }
    }

    fn blocks(&self, route: Route) -> bool {
        (self.from, self.to) == (route.from, route.to)
            && self.core.is_none_or(|core| core == route.core)
            && self.lane.is_none_or(|lane| lane == route.lane)
    }
}

/// The chances, in a hundred, of each message's mishaps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Noise {
    pub loss_percent: u8,
    pub repeat_percent: u8,
    pub straggle_percent: u8,
    /// How late a repeat or a straggler may be. Later messages overtake it.
    pub lateness_max: Duration,
}

pub struct Network {
    pub noise: Noise,
    latency: Duration,
    cuts: Vec<Cut>,
    last_arrivals: HashMap<(usize, usize, usize, bool), Moment>,
}

impl Network {
    pub fn new(latency: Duration) -> Self {
        Self { noise: Noise::default(), latency, cuts: Vec::new(), last_arrivals: HashMap::default() }
    }

    pub fn cut(&mut self, cut: Cut) {
        self.cuts.push(cut);
    }

    pub fn cut_both_ways(&mut self, cut: Cut) {
        self.cuts.extend([cut, Cut { from: cut.to, to: cut.from, ..cut }]);
    }

    /// Messages that are already delayed stay so.
    pub fn heal(&mut self) {
        self.cuts.clear();
        self.noise = Noise::default();
    }

    pub fn arrivals(&mut self, rng: &mut Rng, now: Moment, route: Route) -> SmallVec<[Moment; 2]> {
        let mut arrivals = SmallVec::new();
        let mut departure = now;
        self.cuts.retain(|cut| cut.until > now);
        for cut in self.cuts.iter().filter(|cut| cut.blocks(route)) {
            if !cut.is_delay {
                return arrivals;
            }
            departure = departure.max(cut.until);
        }
        let last = self.last_arrivals.entry((route.from, route.core, route.to, route.lane == Lane::Bulk)).or_default();
        *last = (departure + latency(rng, self.latency)).max(*last);

        let Noise { loss_percent, repeat_percent, straggle_percent, lateness_max } = self.noise;
        if rng.u8(..100) >= loss_percent {
            arrivals.push(if rng.u8(..100) < straggle_percent { *last + up_to(rng, lateness_max) } else { *last });
        }
        if rng.u8(..100) < repeat_percent {
            arrivals.push(*last + up_to(rng, lateness_max));
        }
        arrivals
    }
}
