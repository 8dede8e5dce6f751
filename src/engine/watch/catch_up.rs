//! Lagging watchers: each stream in turn reads history for those of its watchers that are furthest behind.

use std::rc::Rc;

use super::audience::WatcherKey;
use super::event::Batch;
use super::feed::{Feed, Lost, Reading};
use super::queue::Notice;
use super::stream::{Cohort, Pass};
use super::{Hub, StreamId};
use crate::api::{Event, Revision};
use crate::engine::mvcc::Replica;

/// What a turn costs on each shard, however few changes it reads.
const WORK_PER_SHARD: usize = 8;

/// How many watches that the server has ended a stream remembers, to answer their cancels.
const OVERTAKEN_WATCHES_MAX: usize = 4096;

impl Hub {
    /// Catching up fills only half of a stream's buffer, or it would make the stream's live watchers lag.
    fn can_work(&self, id: StreamId) -> bool {
        self.streams.get(id.0).is_some_and(|stream| {
            (!stream.lagging.is_empty() || stream.progress_requests > 0)
                && self.has_room(&stream.outbox, self.limits.stream_buffer_bytes_max / 2)
        })
    }

    /// Gives the stream a turn if it can use one. One that has no room is scheduled when its client takes something.
    pub(super) fn schedule(&mut self, id: StreamId) {
        if self.can_work(id) && !std::mem::replace(&mut self.streams[id.0].scheduled, true) {
            self.scheduled.push_back(id);
        }
    }

    pub(super) fn serve_scheduled(&mut self, replica: &impl Replica, present: Revision) {
        let mut work = 0;
        while work <= self.limits.step_work
            && let Some(id) = self.scheduled.pop_front()
        {
            work += 1;
            let was_scheduled = self.streams.get_mut(id.0).is_some_and(|stream| std::mem::take(&mut stream.scheduled));
            if !was_scheduled || !self.can_work(id) {
                continue;
            }
            match self.streams[id.0].lagging.first_key_value() {
                Some((&cohort, _)) => {
                    work += self.catch_up(replica, present, id, cohort);
                    self.schedule(id);
                }
                None => self.answer_progress(id),
            }
        }
    }

    /// One step of the stream's pass, which begins for `furthest` if none is under way. Returns the work done.
    fn catch_up(&mut self, replica: &impl Replica, present: Revision, id: StreamId, furthest: Cohort) -> usize {
        let begin = || Pass { cohort: furthest, feed: Feed::after(furthest.next.previous()), gathered: Vec::new() };
        let mut pass = self.streams[id.0].pass.take().unwrap_or_else(begin);
        let (cohort, compacted) = (pass.cohort, replica.compacted());
        let interest = &self.audience.groups[cohort.group].interest;
        let reading = Reading { span: Some(&interest.span), present, compacted, work_max: self.limits.step_work };
        let wanted = |kv: &_| interest.passes_filters(kv) && interest.span.contains(kv.key());
        let read =
            if cohort.next < compacted { Err(Lost(compacted)) } else { pass.feed.read(replica, reading, wanted) };
        let haul = match read {
            Ok(haul) => haul,
            Err(Lost(mark)) => return self.report_compacted(id, cohort, mark.max(compacted)),
        };
        let work = haul.work + WORK_PER_SHARD * replica.shard_count();
        let whole = pass.feed.hand_out(haul, |Event { kv, prev_kv }| {
            pass.gathered.push(Rc::new(Event { kv, prev_kv: prev_kv.filter(|_| interest.prev_kv) }.into()));
            1
        });
        if !whole {
            self.streams[id.0].pass = Some(pass);
            return work;
        }
        work + self.deliver_pass(id, pass, present)
    }

    fn deliver_pass(&mut self, id: StreamId, pass: Pass, present: Revision) -> usize {
        let batch = Batch::new(pass.gathered, &self.meter);
        let members = self.streams[id.0].lagging.remove(&pass.cohort).unwrap_or_default();
        self.streams[id.0].progress_revision_min = present.max(self.streams[id.0].progress_revision_min);
        for &key in &members {
            let watcher = &mut self.watchers[key];
            if !batch.events.is_empty() {
                self.streams[id.0].deliver(watcher, &batch, 0, present, &mut self.ready);
            }
            watcher.next = pass.feed.complete().next();
            self.admit(key, present);
        }
        members.len()
    }

    /// As in etcd, the response's header has no revision.
    fn report_compacted(&mut self, id: StreamId, cohort: Cohort, mark: Revision) -> usize {
        let members = self.streams[id.0].lagging.remove(&cohort).unwrap_or_default();
        for &key in &members {
            self.end_unasked(key, Revision(0), Notice::Compacted(mark));
        }
        members.len()
    }

    pub(super) fn end_unasked(&mut self, key: WatcherKey, revision: Revision, notice: Notice) {
        let overtaken = &mut self.streams[self.watchers[key].stream.0].overtaken;
        if overtaken.len() >= OVERTAKEN_WATCHES_MAX {
            overtaken.pop_first();
        }
        overtaken.insert(self.watchers[key].id);
        self.end(key, revision, notice);
    }
}
