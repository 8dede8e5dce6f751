//! Progress notices, on request and on a timer. Each states the revision that the hub has served, and is queued
//! only for live watchers, behind their events: so every event up to that revision comes before it.

use super::audience::WatcherKey;
use super::queue::Notice;
use super::{Hub, StreamId};
use crate::api::{Revision, WatchId};
use crate::engine::types::Moment;

impl Hub {
    /// As in etcd, there is no answer if the stream has no watch, or one that starts in the future. While a watch is
    /// catching up the answer waits, where etcd gives none.
    pub(super) fn request_progress(&mut self, id: StreamId, present: Revision) {
        let stream = &mut self.streams[id.0];
        if !stream.watchers.is_empty() && !stream.starts_above(present) {
            stream.progress_requests += 1;
            stream.progress_revision_min = present;
            self.schedule(id);
        }
    }

    /// The stream has requests, and none of its watchers lags.
    pub(super) fn answer_progress(&mut self, id: StreamId) {
        let (stream, served) = (&mut self.streams[id.0], self.served);
        if served < stream.progress_revision_min && !stream.watchers.is_empty() {
            self.awaiting_feed.insert(id);
            return;
        }
        let requests = std::mem::take(&mut stream.progress_requests);
        if !stream.watchers.is_empty() && !stream.starts_above(served) {
            stream.outbox_to_fill(id, &mut self.ready).push_notice(WatchId::NONE, served, Notice::Progress, requests);
        }
    }

    pub(super) fn wake_awaiting_feed(&mut self) {
        while let Some(id) = self.awaiting_feed.pop_first() {
            self.schedule(id);
        }
    }

    pub(super) fn notify_on_timer(&mut self, key: WatcherKey, now: Moment) {
        let id = self.watchers[key].stream;
        self.streams[id.0].notified.insert(key);
        if self.streams[id.0].notify_at.is_none() {
            self.set_timer(id, now);
        }
    }

    fn set_timer(&mut self, id: StreamId, now: Moment) {
        let interval = self.limits.progress_interval;
        let moment = (now + interval + interval.mul_f64(self.rng.f64() / 10.0)).max(Moment(now.0 + 1));
        self.streams[id.0].notify_at = Some(moment);
        self.timers.insert((moment, id));
    }

    /// Returns true if some are still due.
    pub(super) fn fire_timers(&mut self, now: Moment) -> bool {
        let mut work = 0;
        while let Some(&(_, id)) = self.timers.first().filter(|(moment, _)| *moment <= now) {
            if work > self.limits.step_work {
                return true;
            }
            let stream = &mut self.streams[id.0];
            let has_room = stream.outbox.has_room(self.limits.stream_buffer_bytes_max);
            let mut keys = stream.notified.range(stream.notify_from..).copied();
            let (due, rest): (Vec<_>, _) = (keys.by_ref().take(self.limits.step_work).collect(), keys.next());
            stream.notify_from = rest.unwrap_or(0);
            due.iter().for_each(|&key| self.notify_if_quiet(key, has_room));
            work += 1 + due.len();
            if rest.is_none() {
                self.timers.pop_first();
                self.streams[id.0].notify_at = None;
                if !self.streams[id.0].notified.is_empty() {
                    self.set_timer(id, now);
                }
            }
        }
        false
    }

    fn notify_if_quiet(&mut self, key: WatcherKey, has_room: bool) {
        let (watcher, served) = (&mut self.watchers[key], self.served);
        let up_to_date = watcher.seat.is_some() && watcher.start_revision <= served && watcher.next <= served.next();
        if std::mem::replace(&mut watcher.quiet, true) && up_to_date && has_room {
            self.streams[watcher.stream.0].notify(watcher, served, Notice::Progress, &mut self.ready);
        }
    }
}
