//! What a stream has yet to take. Events wait as references to shared batches, and become responses only when taken.

use std::collections::VecDeque;
use std::rc::Rc;

use super::event::{Batch, SharedEvent};
use crate::api::{Revision, WatchId, WatchNotice, WatchResponse};

pub type Notice = WatchNotice<Rc<SharedEvent>>;
pub type Response = WatchResponse<Rc<SharedEvent>>;

/// A batch, from one of its events on, for one watch.
pub struct Delivery {
    pub id: WatchId,
    pub batch: Rc<Batch>,
    pub first: usize,
    pub may_fragment: bool,
    /// The header states this, or the revision of the response's last event if that is higher.
    pub header_revision: Revision,
}

enum Queued {
    Events(Delivery),
    /// A response, and how many times it is to be sent.
    Notice(Response, u64),
}

#[derive(Default)]
pub struct ResponseQueue {
    queue: VecDeque<Queued>,
    /// A run of deliveries of one batch counts it once.
    batch_bytes: usize,
    notice_count: usize,
}

/// An emptied queue keeps room for at most this many entries.
const SPARE_ENTRIES_MAX: usize = 4096;

fn delivers(queued: Option<&Queued>, batch: &Rc<Batch>) -> bool {
    matches!(queued, Some(Queued::Events(delivery)) if Rc::ptr_eq(&delivery.batch, batch))
}

impl ResponseQueue {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.batch_bytes + self.queue.len() * size_of::<Queued>()
    }

    pub fn notice_count(&self) -> usize {
        self.notice_count
    }

    pub fn ends_with(&self, batch: &Rc<Batch>) -> bool {
        delivers(self.queue.back(), batch)
    }

    pub fn push_events(&mut self, delivery: Delivery) {
        if !self.ends_with(&delivery.batch) {
            self.batch_bytes += delivery.batch.size_bytes;
        }
        self.queue.push_back(Queued::Events(delivery));
    }

    /// Equal refusals in a row take one entry, so a client that sends and never reads costs no more memory.
    pub fn push_notice(&mut self, id: WatchId, revision: Revision, notice: Notice, times: u64) {
        if let (Some(Queued::Notice(last, last_times)), Notice::Refused(error)) = (self.queue.back_mut(), &notice)
            && matches!(last.notice, Notice::Refused(last_error) if last_error == *error)
            && last.id == id
        {
            *last_times += times;
            return;
        }
        self.queue.push_back(Queued::Notice(Response { id, revision, notice }, times));
        self.notice_count += 1;
    }

    pub fn pop(&mut self, response_bytes: usize) -> Option<Response> {
        let (response, is_last) = match self.queue.front_mut()? {
            Queued::Events(delivery) => {
                (delivery.take_response(response_bytes), delivery.first == delivery.batch.events.len())
            }
            Queued::Notice(response, times) => {
                *times -= 1;
                (response.clone(), *times == 0)
            }
        };
        if is_last {
            match self.queue.pop_front()? {
                Queued::Events(done) if delivers(self.queue.front(), &done.batch) => {}
                Queued::Events(done) => self.batch_bytes -= done.batch.size_bytes,
                Queued::Notice(..) => self.notice_count -= 1,
            }
            if self.queue.is_empty() {
                self.queue.shrink_to(SPARE_ENTRIES_MAX);
            }
        }
        Some(response)
    }
}

impl Delivery {
    fn take_response(&mut self, response_bytes: usize) -> Response {
        let rest = &self.batch.events[self.first..];
        let (length, fragment) = if self.batch.size_bytes <= response_bytes {
            (rest.len(), false)
        } else {
            cut(rest, response_bytes, self.may_fragment)
        };
        self.first += length;
        let revision = self.header_revision.max(rest[length - 1].revision());
        Response { id: self.id, revision, notice: Notice::Events { events: rest[..length].to_vec(), fragment } }
    }
}

/// How many of `events` go in the next response, and whether that splits a revision.
fn cut(events: &[Rc<SharedEvent>], response_bytes: usize, may_fragment: bool) -> (usize, bool) {
    let mut bytes = 0;
    let fits = |event: &&Rc<SharedEvent>| {
        bytes += event.size_bytes();
        bytes <= response_bytes
    };
    let fitting = events.iter().take_while(fits).count().max(1);
    let Some(split) = events.get(fitting).map(|left_out| left_out.revision()) else { return (fitting, false) };
    match events.partition_point(|event| event.revision() < split) {
        0 if may_fragment => (fitting, true),
        0 => (events.partition_point(|event| event.revision() == split), false),
        whole => (whole, false),
    }
}
