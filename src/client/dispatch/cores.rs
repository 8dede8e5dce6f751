//! Under load, a connection to each core of the current server, so that a call goes to the core that owns its keys.

use std::time::{Duration, Instant};

use super::connection::{Connection, ConnectionId};
use super::route::Router;
use crate::api::{Op, Request, shard_of_key};

/// With fewer calls under way, sharing one connection's writes is worth more than reaching the right core.
const CALLS_MIN: usize = 128;
/// How often the set is looked over, and so how soon a lost connection is replaced.
const MEND_INTERVAL: Duration = Duration::from_secs(1);
/// No server has more, whatever it says.
const CORES_MAX: u32 = 64;

#[derive(Default)]
pub(super) struct Cores {
    /// The current connection that these go with. They are forgotten when another takes over.
    beside: Option<ConnectionId>,
    by_core: Vec<Option<ConnectionId>>,
    mended: Option<Instant>,
}

impl Cores {
    pub fn is_in_use(&self, current: Option<ConnectionId>, id: ConnectionId) -> bool {
        Some(id) == current || (self.beside == current && self.by_core.contains(&Some(id)))
    }
}

/// The key that a call is routed by. One over a span needs every core.
#[inline]
fn routing_key(request: &Request) -> Option<&[u8]> {
    let Request::Kv(op) = request else { return None };
    let mut first = None;
    Op::for_each_key(op, &mut |key| _ = first.get_or_insert(key));
    first.filter(|_| !op.has_wide_span())
}

impl Router {
    /// Where to send `request`, or a stream if there is none. `calls` is how many the client has under way.
    #[inline]
    pub fn connection_for(&mut self, request: Option<&Request>, calls: usize, now: Instant) -> Option<&mut Connection> {
        let current = self.connections.iter().position(|connection| Some(connection.id) == self.current)?;
        let owner = request.filter(|_| calls >= CALLS_MIN).and_then(|request| self.owner_of(request, current, now));
        Some(&mut self.connections[owner.unwrap_or(current)])
    }

    /// The place of the connection to the request's core, if that works.
    #[inline]
    fn owner_of(&mut self, request: &Request, current: usize, now: Instant) -> Option<usize> {
        let info = self.connections[current].info.as_ref().filter(|info| (2..=CORES_MAX).contains(&info.core_count))?;
        let shard = shard_of_key(routing_key(request)?, info.shard_count.max(1) as usize);
        let (core, member) = (shard as u32 % info.core_count, info.header.member);
        if core == info.core {
            return None;
        }
        if self.cores.beside != self.current || self.cores.mended.is_none_or(|mended| now >= mended + MEND_INTERVAL) {
            self.mend_cores(current, now);
        }
        let id = (*self.cores.by_core.get(core as usize)?)?;
        // Behind a load balancer, one address may lead to several members.
        let is_fit = |connection: &Connection| {
            connection.info.as_ref().is_some_and(|info| info.header.member == member) && connection.is_working(now)
        };
        self.connections.iter().position(|connection| connection.id == id && is_fit(connection))
    }

    fn mend_cores(&mut self, current: usize, now: Instant) {
        let Connection { endpoint, info: Some(info), .. } = &self.connections[current] else { return };
        let (endpoint, own_core, core_count, member) =
            (endpoint.clone(), info.core, info.core_count, info.header.member);
        let mut by_core = std::mem::take(&mut self.cores.by_core);
        if self.cores.beside != self.current {
            by_core.clear();
        }
        by_core.resize(core_count as usize, None);
        for (core, id) in (0..).zip(&mut by_core).filter(|(core, _)| *core != own_core) {
            let is_sound =
                |connection: &mut Connection| connection.info.as_ref().is_none_or(|info| info.header.member == member);
            if !id.and_then(|id| self.get_mut(id)).is_some_and(is_sound) {
                // A core owns the shard of its own number.
                *id = Some(self.dial(endpoint.clone(), Some(core), now));
            }
        }
        self.cores = Cores { beside: self.current, by_core, mended: Some(now) };
    }
}
