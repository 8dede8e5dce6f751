//! The handle that callers hold, and the futures and streams that wait on the dispatcher.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant, SystemTime};

use futures::FutureExt;
use futures::channel::oneshot;

use super::dispatch::{Dispatcher, Item, JobKey, Source};
use super::driver::Shared;
use super::{Config, Result};
use crate::api::{ClusterId, Reply, Request, Revision};

/// A connection to a cluster, made when it is first needed and made again whenever it must be.
///
/// Clones share the connection, on which all their calls are pipelined. It closes when the last clone, and all that
/// came from them, are dropped.
#[derive(Clone)]
pub struct Client {
    owner: Arc<Owner>,
    timeout: Duration,
}

/// Stops the driver when the last user is gone.
struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.change(|state| state.dispatcher.stop(), |_| true);
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Client").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

impl Client {
    pub(super) fn undriven(config: Config) -> (Self, Arc<Shared>) {
        // The hasher's keys come from the operating system.
        let session = RandomState::new().hash_one((std::process::id(), SystemTime::now()));
        let timeout = config.timeout;
        let shared = Shared::new(Dispatcher::new(config, session, Instant::now()));
        (Self { owner: Arc::new(Owner(shared.clone())), timeout }, shared)
    }

    /// The same connection, with another limit on how long each call may take.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { owner: self.owner.clone(), timeout }
    }

    /// Drops this handle, and resolves when the connection has closed: after the other clones are dropped, and the
    /// leases and locks that were dropped have been given back. A program awaits it before it exits.
    pub fn close(self) -> impl Future<Output = ()> + Send + use<> {
        let (sender, closed) = oneshot::channel();
        let mut state = self.owner.0.lock();
        if !state.dispatcher.is_stopped() {
            state.awaiting_close.push(sender);
        }
        closed.map(drop)
    }

    /// The highest revision that this client has seen, which covers every write that it has had answered.
    pub fn revision(&self) -> Revision {
        self.owner.0.lock().dispatcher.revision()
    }

    /// Starts any request at once, before the future is polled. Calls that overlap may apply in any order.
    #[inline]
    pub fn call(&self, request: Request) -> Pending {
        self.start(|dispatcher| dispatcher.call(Instant::now, request, self.timeout))
    }

    #[inline]
    fn start(&self, start: impl FnOnce(&mut Dispatcher) -> JobKey) -> Pending {
        let key = self.owner.0.change(|state| start(&mut state.dispatcher), |_| true);
        Pending { owner: self.owner.clone(), key: Some(key) }
    }

    /// A client with the same configuration and a thread of its own, for another cluster.
    pub(super) fn sibling_for(&self, cluster: ClusterId) -> std::io::Result<Self> {
        let config = self.owner.0.lock().dispatcher.config().clone();
        let sibling = Self::blocking(config)?.with_timeout(self.timeout);
        sibling.owner.0.lock().dispatcher.keep_to(cluster);
        Ok(sibling)
    }

    pub(super) fn open(&self, source: Source) -> Items {
        Items(self.start(|dispatcher| dispatcher.open(Instant::now(), source, self.timeout)))
    }

    /// Ends early if the client stops.
    pub(crate) fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + Unpin + use<> {
        self.start(|dispatcher| dispatcher.sleep(Instant::now(), duration)).map(drop)
    }

    /// Runs `task` beside the driver, unless that has stopped.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        // The task is dropped outside the lock, which its own handles take.
        let mut task = Some(task.boxed());
        self.owner.0.change(|state| state.spawned.extend(task.take_if(|_| !state.dispatcher.is_stopped())), |_| true);
    }
}

/// A call that is under way. Dropping it stops the retries, but a write that has been sent may still be applied.
#[must_use = "dropping a call abandons it"]
pub struct Pending {
    owner: Arc<Owner>,
    key: Option<JobKey>,
}

impl Future for Pending {
    type Output = Result<Reply>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let key = self.key.expect("a finished call is not polled");
        let outcome = ready!(self.owner.0.lock().dispatcher.poll_call(key, context));
        self.key = None;
        Poll::Ready(outcome)
    }
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.owner.0.change(|state| state.dispatcher.release(key), has_output);
        }
    }
}

fn has_output(dispatcher: &Dispatcher) -> bool {
    dispatcher.unwritten_bytes() > 0
}

/// An open stream.
pub(super) struct Items(Pending);

impl Items {
    fn with_core<T>(&self, act: impl FnOnce(&mut Dispatcher, JobKey) -> T) -> T {
        let key = self.0.key.expect("a stream keeps its job until it is dropped");
        self.0.owner.0.change(|state| act(&mut state.dispatcher, key), has_output)
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Item>>> {
        self.with_core(|dispatcher, key| dispatcher.poll_item(key, context))
    }

    pub fn notify_stale(&self) {
        self.with_core(Dispatcher::notify_stale);
    }

    pub fn request_progress(&self) {
        self.with_core(Dispatcher::request_progress);
    }
}
