//! Lagging watchers: each stream in turn reads history for those of its watchers that are furthest behind.

use std::sync::Arc;

use super::audience::WatcherKey;
use super::feed::{Lost, Reading};
use super::queue::Notice;
use super::stream::{Cohort, Pass};
use super::{Hub, StreamId};
use crate::api::{Event, Revision};
use crate::engine::account::Class;
use crate::engine::mvcc::Replica;

/// What a step costs on each shard, however few changes it reads.
const WORK_PER_SHARD: usize = 8;

/// How many watches that the server has ended a stream remembers, to answer their cancels.
const OVERTAKEN_WATCHES_MAX: usize = 4096;

impl Hub {
    /// Catching up fills only half of a stream's buffer, or it would make the stream's live watchers lag.
    fn can_work(&self, id: StreamId) -> bool {
        self.streams.get(id.0).is_some_and(|stream| {
            stream.is_open()
                && (!stream.lagging.is_empty() || stream.progress_requests > 0)
                && stream.outbox.has_room(self.limits.stream_buffer_bytes_max / 2)
        })
    }

    /// Gives the stream a step if it can use one. One that has no room is scheduled when its client takes something.
    pub(super) fn schedule(&mut self, id: StreamId) {
        if self.can_work(id) && !std::mem::replace(&mut self.streams[id.0].scheduled, true) {
            self.scheduled.push_back(id);
        }
    }

    pub(super) fn may_feed_starved(&self) -> bool {
        !self.starved.is_empty() && !self.account.is_short(Class::Events)
    }

    pub(super) fn serve_scheduled(&mut self, replica: &impl Replica, present: Revision) {
        let mut work = 0;
        if self.may_feed_starved() {
            self.scheduled.append(&mut self.starved);
        }
        while work <= self.limits.step_work
            && let Some(id) = self.scheduled.pop_front()
        {
            work += 1;
            let is_short = self.account.is_short(Class::Events);
            let Some(stream) = self.streams.get_mut(id.0).filter(|stream| stream.scheduled) else { continue };
            let furthest = stream.lagging.first_key_value().map(|(&cohort, _)| cohort);
            // While memory is short no pass begins, and those under way end one at a time.
            if is_short && furthest.is_some() && stream.pass.is_none() {
                self.starved.push_back(id);
                continue;
            }
            stream.scheduled = false;
            match furthest {
                _ if !self.can_work(id) => {}
                Some(cohort) => {
                    work += self.catch_up(replica, present, id, cohort);
                    self.schedule(id);
                    if is_short && self.streams[id.0].pass.is_some() {
                        self.scheduled.rotate_right(usize::from(self.streams[id.0].scheduled));
                    }
                }
                None => self.answer_progress(id),
            }
        }
    }

    /// One step of the stream's pass, which begins for `furthest` if none is under way. Returns the work done.
    fn catch_up(&mut self, replica: &impl Replica, present: Revision, id: StreamId, furthest: Cohort) -> usize {
        let mut pass = self.streams[id.0].pass.take().unwrap_or_else(|| Pass::new(furthest, &self.account));
        let (cohort, compacted) = (pass.cohort, replica.compacted());
        let interest = &self.groups[&cohort.group].interest;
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
            pass.gathered.push(Arc::new(Event { kv, prev_kv: prev_kv.filter(|_| interest.prev_kv) }.into()));
            1
        });
        if !whole {
            pass.reservation.set(pass.gathered.size_bytes);
            self.streams[id.0].pass = Some(pass);
            return work;
        }
        work + self.deliver_pass(id, pass, present)
    }

    fn deliver_pass(&mut self, id: StreamId, pass: Pass, present: Revision) -> usize {
        let batch = (!pass.gathered.events.is_empty()).then(|| self.hold(pass.gathered.seal(&self.account)));
        let members = self.streams[id.0].take_lagging(pass.cohort, self.limits.step_work);
        self.streams[id.0].progress_revision_min = present.max(self.streams[id.0].progress_revision_min);
        for &key in &members {
            let watcher = &mut self.watchers[key];
            if let Some(batch) = &batch {
                self.streams[id.0].deliver(watcher, batch, 0, present, &mut self.ready);
            }
            watcher.next = pass.feed.complete().next();
            self.admit(key);
        }
        members.len()
    }

    /// As in etcd, the response's header has no revision.
    fn report_compacted(&mut self, id: StreamId, cohort: Cohort, mark: Revision) -> usize {
        let members = self.streams[id.0].take_lagging(cohort, self.limits.step_work);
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
