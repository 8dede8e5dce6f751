//! Giving memory back, in steps: that of streams that have ended, and of large batches.

use std::rc::Rc;
use std::sync::Arc;

use super::event::{Batch, SharedBatch};
use super::queue::ResponseQueue;
use super::stream::Phase;
use super::{Hub, StreamId};
use crate::engine::account::Class;
use crate::engine::types::Moment;

impl Hub {
    /// The stream's watches get nothing more, and later pumps free them. Its id must not be used again.
    pub fn close(&mut self, id: StreamId) {
        self.end_stream(id, Phase::Closed);
    }

    /// True if the stream has lost its watches, because it held events that it didn't take while memory was short.
    /// Its client can only resume them on another.
    pub fn is_evicted(&self, id: StreamId) -> bool {
        self.streams[id.0].phase == Phase::Evicted
    }

    fn end_stream(&mut self, id: StreamId, phase: Phase) {
        let stream = &mut self.streams[id.0];
        stream.phase = phase;
        stream.outbox = ResponseQueue::new(&self.account);
        stream.pass = None;
        if let Some(moment) = stream.notify_at.take() {
            self.timers.remove(&(moment, id));
        }
        self.awaiting_feed.remove(&id);
        self.ending.insert(id);
    }

    /// While memory is short, ends the streams that have taken nothing since the sweep before.
    pub(super) fn evict_stalled(&mut self, now: Moment) {
        if now < self.next_eviction || !self.account.is_short(Class::Events) {
            return;
        }
        self.next_eviction = now + self.limits.eviction_interval;
        let stalled = self.streams.iter_mut().filter_map(|(id, stream)| {
            (!std::mem::take(&mut stream.has_moved) && !stream.outbox.is_empty()).then_some(StreamId(id))
        });
        for id in stalled.collect::<Vec<_>>() {
            self.end_stream(id, Phase::Evicted);
            self.ready.push(id);
        }
    }

    /// The hub keeps a large batch until nothing else does, so that no one step has to free all its events.
    pub(super) fn hold(&mut self, batch: Arc<SharedBatch>) -> Rc<Batch> {
        let batch = Rc::new(Batch(batch));
        if batch.events.len() > 4 * self.limits.step_work {
            self.large_batches.push(batch.clone());
        }
        batch
    }

    /// Takes one step. True if there is more to free.
    pub(super) fn release(&mut self) -> bool {
        let unused = self.large_batches.extract_if(.., |batch| Rc::strong_count(batch) == 1);
        self.unused_batches.extend(unused.filter_map(|batch| Arc::into_inner(Rc::into_inner(batch)?.0)));
        if let Some(events) = self.unused_batches.last_mut().map(|batch| &mut batch.gathered.events) {
            events.truncate(events.len().saturating_sub(4 * self.limits.step_work));
            self.unused_batches.pop_if(|batch| batch.gathered.events.is_empty());
        }
        for _ in 0..self.limits.step_work {
            let Some(&id) = self.ending.first() else { break };
            if let Some((_, &watcher)) = self.streams[id.0].watchers.last_key_value() {
                self.remove(watcher);
            } else if self.ending.remove(&id) && self.streams[id.0].phase == Phase::Closed {
                self.streams.remove(id.0);
            }
        }
        !self.ending.is_empty() || !self.unused_batches.is_empty()
    }
}
