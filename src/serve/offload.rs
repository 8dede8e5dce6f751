//! The threads for work that takes long and can't be done in steps: encoding a bulky reply, parsing bulky JSON, and bcrypt.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures::channel::oneshot;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Service;
use super::logins::{Askers, LoginQueue};
use crate::api::Error;
use crate::engine::node::Node;

/// The deepest transaction's reply is walked by recursion, with large frames in a debug build.
const STACK_BYTES: usize = 16 << 20;

pub(super) type Work = Box<dyn FnOnce() + Send>;

pub enum Job {
    /// First come, first served. A connection has one at a time, and the account bounds their memory.
    Encoding,
    /// One at a time, so that a flood of logins takes one thread. It may be crowded out.
    Password(Askers),
}

#[derive(Default)]
struct Queues {
    encodings: VecDeque<Work>,
    logins: LoginQueue,
    is_hashing: bool,
}

pub(super) struct Offload {
    node: Arc<Node>,
    queues: Mutex<Queues>,
    filled: Condvar,
    /// By core, the waiters whose work has ended. No task's waker may cross threads, so its core wakes each.
    ended: Box<[Mutex<Vec<usize>>]>,
}

impl Offload {
    /// A thread for each core and one more, which last as long as the process.
    pub fn start(node: Arc<Node>) -> io::Result<Arc<Self>> {
        let core_count = node.identity().core_count;
        let ended = (0..core_count).map(|_| Mutex::default()).collect();
        let offload = Arc::new(Self { node, queues: Mutex::default(), filled: Condvar::new(), ended });
        for number in 0..=core_count {
            let (offload, name) = (offload.clone(), format!("offload-{number}"));
            std::thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(move || offload.run())?;
        }
        Ok(offload)
    }

    fn run(&self) {
        let mut queues = self.queues.lock();
        loop {
            if let Some(work) = (!queues.is_hashing).then(|| queues.logins.pop()).flatten() {
                queues.is_hashing = true;
                MutexGuard::unlocked(&mut queues, work);
                queues.is_hashing = false;
            } else if let Some(work) = queues.encodings.pop_front() {
                MutexGuard::unlocked(&mut queues, work);
            } else {
                self.filled.wait(&mut queues);
            }
        }
    }
}

/// Tells a core that a waiter's work has been done, or dropped.
struct Ending {
    offload: Arc<Offload>,
    core: usize,
    waiter: usize,
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.offload.ended[self.core].lock().push(self.waiter);
        self.offload.node.wake(self.core);
    }
}

/// Fails if the work was crowded out. Dropping it skips work that has not begun.
pub struct Offloaded<T> {
    service: Rc<Service>,
    waiter: usize,
    result: oneshot::Receiver<T>,
}

impl<T> Future for Offloaded<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.service.offload_waiters.borrow_mut()[self.waiter].clone_from(context.waker());
        let result = self.result.try_recv().or(Err(Error::TooManyRequests));
        result.transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Offloaded<T> {
    fn drop(&mut self) {
        self.service.offload_waiters.borrow_mut().remove(self.waiter);
    }
}

impl Service {
    pub fn offload<T: Send + 'static>(
        self: &Rc<Self>,
        job: Job,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Offloaded<T> {
        let (offload, waiter) = (&self.shared.offload, self.offload_waiters.borrow_mut().insert(Waker::noop().clone()));
        let (sender, result) = oneshot::channel();
        // A pair is dropped in order, so the waiter is woken only once there is something to find.
        let pair = (sender, Ending { offload: offload.clone(), core: self.index, waiter });
        let work = Box::new(move || {
            let (sender, _ending) = { pair };
            if !sender.is_canceled() {
                sender.send(work()).ok();
            }
        });
        match job {
            Job::Encoding => offload.queues.lock().encodings.push_back(work),
            Job::Password(askers) => offload.queues.lock().logins.push(askers, work),
        }
        offload.filled.notify_one();
        Offloaded { service: self.clone(), waiter, result }
    }

    /// A waiter that has gone may leave its number to another, which is then woken for nothing.
    pub(super) fn wake_offload_waiters(&self) {
        let waiters = self.offload_waiters.borrow();
        if !waiters.is_empty() {
            let ended = std::mem::take(&mut *self.shared.offload.ended[self.index].lock());
            ended.into_iter().filter_map(|waiter| waiters.get(waiter)).for_each(Waker::wake_by_ref);
        }
    }
}
