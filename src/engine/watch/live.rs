//! The one pass over new changes that serves every live watcher, and the moves between live and lagging.

use super::Hub;
use super::audience::WatcherKey;
use super::event::Batch;
use super::feed::{Feed, Lost, Reading};
use crate::api::Revision;
use crate::engine::mvcc::Replica;

impl Hub {
    /// Makes a watcher that is neither live nor lagging live, if the feed has begun nothing that it is owed.
    pub(super) fn admit(&mut self, key: WatcherKey, present: Revision) {
        self.skip_unwatched(present);
        let watcher = &mut self.watchers[key];
        if watcher.next > self.feed.begun() {
            let live = &mut self.audience.groups[watcher.group].live;
            watcher.seat = Some(live.len());
            live.push(key);
            self.live_count += 1;
        } else {
            self.lag(key);
        }
    }

    /// The watcher is owed everything from its `next` on.
    fn lag(&mut self, key: WatcherKey) {
        self.unseat(key);
        let watcher = &self.watchers[key];
        self.streams[watcher.stream.0].lagging.entry(watcher.cohort()).or_default().insert(key);
        self.schedule(watcher.stream);
    }

    pub(super) fn unseat(&mut self, key: WatcherKey) {
        let watcher = &mut self.watchers[key];
        let Some(seat) = watcher.seat.take() else { return };
        let live = &mut self.audience.groups[watcher.group].live;
        live.swap_remove(seat);
        if let Some(&moved) = live.get(seat) {
            self.watchers[moved].seat = Some(seat);
        }
        self.live_count -= 1;
    }

    fn skip_unwatched(&mut self, present: Revision) {
        if self.live_count == 0 && self.feed.complete() < present {
            self.restart_feed(present);
        }
    }

    fn restart_feed(&mut self, after: Revision) {
        self.feed = Feed::after(after);
        for key in self.audience.gathering.drain(..) {
            if let Some(group) = self.audience.groups.get_mut(key) {
                group.gathered = Vec::new();
            }
        }
        self.wake_awaiting_feed();
    }

    pub(super) fn serve_live(&mut self, replica: &impl Replica, present: Revision) {
        self.skip_unwatched(present);
        if self.feed.complete() >= present {
            return;
        }
        // The node keeps the history that the feed has yet to read, so a compaction costs live watchers nothing.
        let reading = Reading { span: None, present, compacted: Revision(0), work_max: self.limits.step_work };
        match self.feed.read(replica, reading, |kv| self.audience.wants(kv)) {
            Ok(haul) => {
                if self.feed.hand_out(haul, |event| self.audience.gather(event)) {
                    self.deliver_gathered();
                    self.wake_awaiting_feed();
                }
            }
            Err(Lost(mark)) => self.leap_to(mark),
        }
    }

    /// After a snapshot has replaced history that was not read: whoever is owed any of it lags, and so is told.
    fn leap_to(&mut self, mark: Revision) {
        let owed = self.watchers.iter().filter(|(_, watcher)| watcher.seat.is_some() && watcher.next < mark);
        for key in owed.map(|(key, _)| key).collect::<Vec<_>>() {
            self.watchers[key].next = self.watchers[key].next.max(self.feed.complete().next());
            self.lag(key);
        }
        self.restart_feed(mark.previous());
    }

    fn deliver_gathered(&mut self) {
        let mut overwhelmed = Vec::new();
        while let Some(group) = self.audience.gathering.pop() {
            let Some(gathered) = self.audience.groups.get_mut(group).map(|group| std::mem::take(&mut group.gathered))
            else {
                continue;
            };
            let batch = Batch::new(gathered, &self.meter);
            for &key in &self.audience.groups[group].live {
                let watcher = &self.watchers[key];
                let first = batch.count_below(watcher.next);
                let Some(event) = batch.events.get(first) else { continue };
                let outbox = &self.streams[watcher.stream.0].outbox;
                let fits = outbox.ends_with(&batch) || self.has_room(outbox, self.limits.stream_buffer_bytes_max);
                let watcher = &mut self.watchers[key];
                if fits {
                    self.streams[watcher.stream.0].deliver(watcher, &batch, first, Revision(0), &mut self.ready);
                } else {
                    watcher.next = event.revision();
                    overwhelmed.push(key);
                }
            }
        }
        overwhelmed.into_iter().for_each(|key| self.lag(key));
    }
}
