//! When, and how many times, a message arrives, over links with a delay and a bandwidth.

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

/// How often the receiver of a busy connection says that it moves.
const MOVED_INTERVAL: Duration = Duration::from_millis(100);

/// The way from one machine to another.
#[derive(Default)]
struct Link {
    /// When it will have carried all that it has been given.
    free_at: Moment,
    data_bytes: u64,
}

#[derive(Default)]
struct Connection {
    last_arrival: Moment,
    last_moved: Moment,
}

#[derive(Default)]
pub struct Transit {
    pub arrivals: SmallVec<[Moment; 2]>,
    /// When the sender hears that its connection is moving, while the message is on its way.
    pub moves: Vec<Moment>,
}

pub struct Network {
    pub noise: Noise,
    /// One way, on top of the latency.
    pub delay: Duration,
    /// Of each link, in each direction. Data takes turns at it, and control messages are too small to count.
    pub bytes_per_second: Option<u64>,
    latency: Duration,
    cuts: Vec<Cut>,
    links: HashMap<(usize, usize), Link>,
    connections: HashMap<(usize, usize, usize, bool), Connection>,
}

impl Network {
    pub fn new(latency: Duration) -> Self {
        let (noise, cuts, links, connections) = Default::default();
        Self { noise, delay: Duration::ZERO, bytes_per_second: None, latency, cuts, links, connections }
    }

    /// How much data one machine has sent to another, lost or not.
    pub fn data_bytes(&self, from: usize, to: usize) -> u64 {
        self.links.get(&(from, to)).map_or(0, |link| link.data_bytes)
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

    pub fn carry(&mut self, rng: &mut Rng, now: Moment, route: Route, bytes: usize) -> Transit {
        let (mut transit, is_data) = (Transit::default(), route.lane == Lane::Bulk);
        let link = self.links.entry((route.from, route.to)).or_default();
        link.data_bytes += if is_data { bytes as u64 } else { 0 };
        let mut departure = now;
        self.cuts.retain(|cut| cut.until > now);
        for cut in self.cuts.iter().filter(|cut| cut.blocks(route)) {
            if !cut.is_delay {
                return transit;
            }
            departure = departure.max(cut.until);
        }
        let connection = self.connections.entry((route.from, route.core, route.to, is_data)).or_default();
        if let Some(rate) = self.bytes_per_second.filter(|_| is_data && departure == now) {
            link.free_at = link.free_at.max(now) + Duration::from_micros(bytes as u64 * 1_000_000 / rate);
            departure = link.free_at;
            while connection.last_moved.max(now) + MOVED_INTERVAL < departure {
                connection.last_moved = connection.last_moved.max(now) + MOVED_INTERVAL;
                transit.moves.push(connection.last_moved + 2 * self.delay);
            }
        }
        let (last, arrivals) = (&mut connection.last_arrival, &mut transit.arrivals);
        *last = (departure + self.delay + latency(rng, self.latency)).max(*last);

        let Noise { loss_percent, repeat_percent, straggle_percent, lateness_max } = self.noise;
        if rng.u8(..100) >= loss_percent {
            arrivals.push(if rng.u8(..100) < straggle_percent { *last + up_to(rng, lateness_max) } else { *last });
        }
        if rng.u8(..100) < repeat_percent {
            arrivals.push(*last + up_to(rng, lateness_max));
        }
        transit
    }
}
