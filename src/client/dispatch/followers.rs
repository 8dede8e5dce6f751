//! With `read_from_followers`, a connection to each follower, which reads and watches take in turn.

use std::time::{Duration, Instant};

use super::connection::{Connection, SILENCE};
use super::route::Router;
use crate::client::Endpoint;

/// How often the endpoints that have no connection are tried.
const MEND_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Followers {
    /// Clients start at different turns, so that those with one watch each are spread too.
    turn: usize,
    /// When the endpoints were first tried, and last.
    tried: Option<(Instant, Instant)>,
}

impl Followers {
    pub fn new(random: u64) -> Self {
        Self { turn: usize::from(random as u16), tried: None }
    }
}

/// Where a read goes.
pub(super) enum Reader {
    /// The connection at this place.
    Follower(usize),
    /// Wherever a write would.
    Current,
    /// Nowhere yet: the followers have only just been asked.
    Awaited,
}

impl Connection {
    fn is_follower(&self, now: Instant) -> bool {
        self.is_working(now) && !self.is_primary()
    }

    pub fn may_serve_reads(&self, now: Instant) -> bool {
        self.info.is_none() || self.is_follower(now)
    }
}

impl Router {
    pub fn reader(&mut self, endpoints: &[Endpoint], now: Instant) -> Reader {
        if self.current.is_none() {
            return Reader::Current;
        }
        let (first, last) = self.followers.tried.unwrap_or((now, now));
        if self.followers.tried.is_none() || last + MEND_INTERVAL <= now {
            self.followers.tried = Some((first, now));
            endpoints.iter().for_each(|endpoint| _ = self.open(endpoint, now));
        }
        let mut followers = self.connections.iter().enumerate().filter(|(_, connection)| connection.is_follower(now));
        self.followers.turn = self.followers.turn.wrapping_add(1);
        let turn = self.followers.turn % followers.clone().count().max(1);
        match followers.nth(turn) {
            Some((place, _)) => Reader::Follower(place),
            None if now < first + SILENCE && self.connections.iter().any(|connection| connection.info.is_none()) => {
                Reader::Awaited
            }
            None => Reader::Current,
        }
    }
}
