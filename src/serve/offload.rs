//! Encoding a bulky reply takes long and can't be done in steps, so each core has a thread that does it instead.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::Entry;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;
use futures::channel::oneshot;

use super::waiting::Waiters;
use super::{Service, Shared};
use crate::engine::node::{ClientId, Node};

/// While this many replies wait for the thread, the core starts no long range that would add another.
const BACKLOG_MAX: u64 = 3;
/// The deepest transaction's reply is walked by recursion, with large frames in a debug build.
const STACK_BYTES: usize = 16 << 20;

type Job = Box<dyn FnOnce() + Send>;

/// Does its jobs in the order given.
pub(super) struct OffloadThread {
    jobs: Sender<Job>,
    finished: Arc<AtomicU64>,
}

impl OffloadThread {
    pub fn start(node: Arc<Node>, core: usize) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let offload = Self { jobs, finished: Arc::default() };
        let finished = offload.finished.clone();
        let run = move || {
            for job in queue {
                job();
                finished.fetch_add(1, Ordering::Release);
                node.wake(core);
            }
        };
        std::thread::Builder::new().name(format!("offload-{core}")).stack_size(STACK_BYTES).spawn(run)?;
        Ok(offload)
    }
}

/// The core's side. No task's waker may cross threads, so the driver's turns end the waits.
#[derive(Default)]
pub(super) struct Commissions {
    given: Cell<u64>,
    /// How many had been given when long ranges were last let in.
    given_then: Cell<u64>,
    waiters: Rc<Waiters<u64>>,
    /// The clients that have work under way or uncollected, each with its tasks that wait to give more.
    busy: RefCell<HashMap<ClientId, Vec<Waker>>>,
}

/// A client's right to have work with the offload thread.
struct Seat<'a>(&'a Commissions, ClientId);

impl Commissions {
    fn poll_seat(&self, client: ClientId, context: &Context<'_>) -> Poll<Seat<'_>> {
        match self.busy.borrow_mut().entry(client) {
            Entry::Vacant(entry) => {
                entry.insert(Vec::new());
                Poll::Ready(Seat(self, client))
            }
            Entry::Occupied(mut entry) => {
                entry.get_mut().push(context.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.busy.borrow_mut().remove(&self.1).into_iter().flatten().for_each(Waker::wake);
    }
}

impl Service {
    /// Runs `work` off this core, once the client has collected the result of its earlier work. Dropping the future
    /// skips work that has not begun.
    pub async fn off_core<T: Send + 'static>(self: Rc<Self>, work: impl FnOnce(&Shared) -> T + Send + 'static) -> T {
        let (commissions, client) = (&self.commissions, self.scheduler.client());
        let _seat = poll_fn(|context| commissions.poll_seat(client, context)).await;
        let (shared, (sender, mut receiver)) = (self.shared.clone(), oneshot::channel());
        let job = move || {
            if !sender.is_canceled() {
                sender.send(work(&shared)).ok();
            }
        };
        self.shared.offload_threads[self.index]
            .jobs
            .send(Box::new(job))
            .expect("an offload thread lives as long as its service");
        commissions.given.update(|given| given + 1);
        commissions.waiters.until(commissions.given.get()).await;
        receiver.try_recv().ok().flatten().expect("a finished job has sent its result")
    }

    /// Wakes those whose work is done. True if long ranges are to wait for the offload thread. They never wait for work
    /// that came later, or a steady flow of it would shut them out.
    pub(super) fn collect_offloaded(&self) -> bool {
        let finished = self.shared.offload_threads[self.index].finished.load(Ordering::Acquire);
        self.commissions.waiters.advance(finished);
        let is_behind = self.commissions.given_then.get() >= finished + BACKLOG_MAX;
        if !is_behind {
            self.commissions.given_then.set(self.commissions.given.get());
        }
        is_behind
    }
}
