//! Watching clients, each with a stream of its own on one core's hub.

use super::{Address, Cluster};
use crate::api::{Error, WatchCreate, WatchId, WatchNotice, WatchRequest};
use crate::engine::mvcc::Replica;
use crate::engine::types::Caller;
use crate::engine::watch::StreamId;
use crate::testing::sim::check::WatchCheck;
use crate::testing::sim::coverage::Path;

#[derive(Clone, Copy, Debug)]
pub struct WatcherId(usize);

pub struct Watcher {
    check: WatchCheck,
    stream: Option<(Address, StreamId)>,
    /// Requests that wait for the node to serve.
    requests: Vec<WatchRequest>,
    is_reading: bool,
}

impl Cluster {
    pub fn watch(&mut self, place: usize, create: WatchCreate) -> WatcherId {
        self.watch_as(Caller::Internal, place, create)
    }

    pub fn watch_as(&mut self, reader: Caller, place: usize, create: WatchCreate) -> WatcherId {
        let mut check = WatchCheck::new(create);
        check.reader = reader;
        self.watchers.push(Watcher { check, stream: None, requests: Vec::new(), is_reading: true });
        let id = WatcherId(self.watchers.len() - 1);
        self.move_watcher(id, place);
        id
    }

    pub fn watchers(&self) -> impl ExactSizeIterator<Item = WatcherId> + use<> {
        (0..self.watchers.len()).map(WatcherId)
    }

    /// What the watcher has received.
    pub fn watched(&self, id: WatcherId) -> &WatchCheck {
        &self.watchers[id.0].check
    }

    /// The machine that serves the watcher, unless its process has ended.
    pub fn watcher_place(&self, id: WatcherId) -> Option<usize> {
        self.watchers[id.0].stream.map(|(address, _)| address.place)
    }

    /// Closes the watcher's stream, and resumes its watch on a machine if that is up.
    pub fn move_watcher(&mut self, id: WatcherId, place: usize) {
        if let Some((address, stream)) = self.watchers[id.0].stream.take() {
            self.executor(address).hub.close(stream);
        }
        if self.watchers[id.0].check.compacted.is_none()
            && let Some(address) = self.some_core(place)
        {
            let stream = self.executor(address).hub.open();
            let watcher = &mut self.watchers[id.0];
            watcher.stream = Some((address, stream));
            watcher.requests = vec![WatchRequest::Create(watcher.check.resume())];
            self.poll_soon(address);
        }
    }

    pub fn request_progress(&mut self, id: WatcherId) {
        self.watchers[id.0].requests.push(WatchRequest::Progress);
    }

    /// A watcher that isn't reading leaves its responses with the server.
    pub fn set_reading(&mut self, id: WatcherId, is_reading: bool) {
        self.watchers[id.0].is_reading = is_reading;
    }

    pub(super) fn detach_watchers(&mut self, place: usize) {
        for watcher in &mut self.watchers {
            watcher.stream.take_if(|(address, _)| address.place == place);
        }
    }

    /// Returns whether the hub should be pumped again soon.
    pub(super) fn serve_watchers(&mut self, address: Address) -> bool {
        let clock = self.clock(address.place);
        let process = self.machines[address.place].process.as_mut().expect("the process runs");
        let (node, executor) = (&*process.node, &mut process.cores[address.core]);
        let mut has_more = executor.hub.pump(node, clock, &mut Vec::new());
        for watcher in &mut self.watchers {
            let Some((_, mut stream)) = watcher.stream.filter(|(at, _)| *at == address) else { continue };
            if watcher.is_reading && executor.hub.is_evicted(stream) {
                executor.hub.close(stream);
                stream = executor.hub.open();
                watcher.stream = Some((address, stream));
                watcher.requests = vec![WatchRequest::Create(watcher.check.resume())];
            }
            if node.present().is_some() {
                has_more |= !watcher.requests.is_empty();
                for request in watcher.requests.drain(..) {
                    let reader = &watcher.check.reader;
                    match if let WatchRequest::Create(create) = &request {
                        node.authorize_watch(reader, create)
                    } else {
                        Ok(())
                    } {
                        Ok(()) => executor.hub.handle(node, clock, stream, request, reader),
                        Err(error) => executor.hub.refuse(node, stream, error),
                    }
                }
            }
            while watcher.is_reading
                && let Some(response) = executor.hub.next(stream)
            {
                let response = response.map_events(|events| events.iter().map(|shared| shared.event.clone()).collect());
                let (id, notice) = (response.id, &response.notice);
                if *notice == WatchNotice::Refused(Error::TooManyRequests) {
                    watcher.requests.push(WatchRequest::Create(watcher.check.resume()));
                    continue;
                }
                self.coverage
                    .note_if(matches!(notice, WatchNotice::Refused(_)) && id != WatchId::NONE, Path::WatchRevoked);
                self.coverage.note_if(matches!(notice, WatchNotice::Compacted(_)), Path::WatchCompacted);
                self.coverage
                    .note_if(matches!(notice, WatchNotice::Events { fragment: true, .. }), Path::WatchFragment);
                watcher.check.receive(&self.history, response);
                has_more = true;
            }
        }
        has_more
    }
}
