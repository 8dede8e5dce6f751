//! A client's watch stream, on its core's hub.

use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;

use super::Service;
use crate::api::{Error, WatchRequest, WatchResponse};
use crate::engine::mvcc::Replica;
use crate::engine::node::Node;
use crate::engine::types::{Caller, Moment};
use crate::engine::watch::{Events, Hub, StreamId};

pub(super) struct Watches {
    pub hub: Hub,
    /// The streams whose readers found nothing.
    readers: HashMap<StreamId, Waker>,
    ready: Vec<StreamId>,
}

impl Watches {
    pub fn new(hub: Hub) -> Self {
        Self { hub, readers: HashMap::default(), ready: Vec::new() }
    }

    /// True if there is more to do.
    pub fn pump(&mut self, node: &Node, now: Moment) -> bool {
        let has_more = self.hub.pump(node, now, &mut self.ready);
        self.ready.drain(..).filter_map(|stream| self.readers.remove(&stream)).for_each(Waker::wake);
        has_more
    }
}

/// Dropping it cancels its watches.
pub struct WatchStream {
    service: Rc<Service>,
    id: StreamId,
}

impl Service {
    pub fn watch(self: &Rc<Self>) -> WatchStream {
        self.metrics.watch_streams.add(1);
        WatchStream { service: self.clone(), id: self.watches.borrow_mut().hub.open() }
    }
}

impl WatchStream {
    /// Waits until the node serves. A watch that `caller` may not have is refused on the stream, which lives on.
    pub async fn send(&self, caller: &Caller, request: WatchRequest) -> Result<(), Error> {
        let service = &self.service;
        let node: &Node = service.node();
        while node.present().is_none() {
            service.serving.until(service.now()).await;
        }
        let verdict = match &request {
            WatchRequest::Create(create) => node.authorize_watch(caller, create),
            WatchRequest::Cancel(_) | WatchRequest::Progress => Ok(()),
        };
        let mut watches = service.watches.borrow_mut();
        match verdict {
            Ok(()) => watches.hub.handle(node, service.now(), self.id, request, caller),
            Err(error) => watches.hub.refuse(node, self.id, error),
        }
        watches.ready.push(self.id);
        service.wake_driver();
        Ok(())
    }

    pub fn has_watches(&self) -> bool {
        self.service.watches.borrow().hub.has_watches(self.id)
    }

    /// Not polling is the backpressure: the stream's watches fall behind, and catch up later. The stream fails only
    /// if it is not polled while memory is short.
    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Result<WatchResponse<Events>, Error>> {
        let mut watches = self.service.watches.borrow_mut();
        if watches.hub.is_evicted(self.id) {
            return Poll::Ready(Err(Error::TooManyRequests));
        }
        if let Some(response) = watches.hub.next(self.id) {
            // The room that this makes may let a watch catch up.
            if watches.hub.has_work() {
                self.service.wake_driver();
            }
            return Poll::Ready(Ok(response));
        }
        watches.readers.insert(self.id, context.waker().clone());
        Poll::Pending
    }

    /// The next poll gives `response` again.
    pub fn put_back(&self, response: WatchResponse<Events>) {
        self.service.watches.borrow_mut().hub.put_back(self.id, response);
    }
}

impl Drop for WatchStream {
    fn drop(&mut self) {
        let mut watches = self.service.watches.borrow_mut();
        watches.hub.close(self.id);
        watches.readers.remove(&self.id);
        self.service.metrics.watch_streams.sub(1);
        self.service.wake_driver();
    }
}
