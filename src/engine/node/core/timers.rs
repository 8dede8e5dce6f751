//! When a core's periodic work is due.

use std::time::Duration;

use crate::engine::types::Moment;

/// Due at once, and then at most once in each period.
pub(super) struct Periodic {
    period: Duration,
    next: Moment,
}

impl Periodic {
    pub fn new(period: Duration) -> Self {
        Self { period, next: Moment::default() }
    }

    /// True if it is due, and then the next period starts.
    pub fn fire(&mut self, now: Moment) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + self.period;
        }
        is_due
    }
}

/// A little under the driver's 5 ms, so that each of its ticks counts.
const TICK: Duration = Duration::from_millis(4);

/// A notice wakes every follower, and only their watchers and serializable reads lag for want of one: a linearizable
/// read or a forwarded write brings its own. The last of a burst leaves by the next tick.
const NOTICE_INTERVAL: Duration = Duration::from_millis(2);

pub(super) struct Timers {
    pub tick: Periodic,
    /// For calls that are past their deadline.
    pub sweep: Periodic,
    notice: Periodic,
    /// This core has moved the frontier since it last told the followers.
    owes_notice: bool,
    last_poll: Moment,
    /// The shards' clock. It stands still while this core is held up, when silence is no one's fault.
    pub group_time: Moment,
}

impl Timers {
    pub fn new(now: Moment, heartbeat: Duration) -> Self {
        let [tick, sweep, notice] = [TICK, heartbeat, NOTICE_INTERVAL].map(Periodic::new);
        Self { tick, sweep, notice, owes_notice: false, last_poll: now, group_time: now }
    }

    /// Of the time since the last poll, the groups count at most `gap_max`.
    pub fn begin_poll(&mut self, now: Moment, gap_max: Duration) {
        self.group_time = self.group_time + (now - std::mem::replace(&mut self.last_poll, now)).min(gap_max);
    }

    /// True if the followers are to be told of the frontier now.
    pub fn fire_notice(&mut self, now: Moment, has_frontier_moved: bool) -> bool {
        self.owes_notice |= has_frontier_moved;
        let is_due = self.owes_notice && self.notice.fire(now);
        self.owes_notice &= !is_due;
        is_due
    }
}
