//! A step that holds the shards for longer than an election timeout, such as a delete of millions of keys.
//!
//! Unannounced, it would depose the primary, and its retry the next one. So the primary first tells its peers of a
//! lull, during which no timeout runs on either side. A closed connection still starts an election at once.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Duration;

use parking_lot::Mutex;

use super::Node;
use super::mail::Outbox;
use super::message::Note;
use crate::engine::types::Moment;

/// Enough for the primary and then its followers to delete a key.
const TIME_PER_KEY: Duration = Duration::from_micros(2);
const LULL_MAX: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Lull {
    until: AtomicU64,
    /// When the peers will have had this node's own announcement.
    announced: Mutex<Moment>,
}

impl Lull {
    pub fn until(&self) -> Moment {
        Moment(self.until.load(Acquire))
    }

    pub fn extend(&self, now: Moment, length: Duration) {
        self.until.fetch_max((now + length.min(LULL_MAX)).0, AcqRel);
    }
}

impl Node {
    /// Whether a step over this many keys or leases may run now. If not, it may after a few ticks.
    pub(super) fn may_take_step(&self, now: Moment, keys: usize, out: &mut Outbox) -> bool {
        if keys <= self.settings.limits.unannounced_step_keys_max {
            return true;
        }
        let needed = (TIME_PER_KEY * u32::try_from(keys).unwrap_or(u32::MAX)).min(LULL_MAX / 2);
        let (own, heartbeat) = (self.identity.member, self.settings.heartbeat);
        let members = self.reachable_members();
        let mut announced = self.lull.announced.lock();
        if self.lull.until() < now + needed {
            let length = needed + heartbeat * 2;
            self.lull.extend(now, length);
            *announced = now + heartbeat / 5;
            let micros = length.as_micros() as u64;
            members.iter().filter(|member| member.id != own).for_each(|peer| out.send(peer.id, Note::Lull { micros }));
        }
        now >= *announced
    }
}
