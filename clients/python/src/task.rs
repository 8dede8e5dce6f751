//! A call that is under way, and the two ways to wait for it.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use flotilla::client::Result;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::errors::{CLOSED, exception};

/// How soon a blocked thread notices a signal.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// A value that becomes a Python object once the interpreter is at hand.
pub type Value = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

pub fn value<T: for<'py> IntoPyObject<'py> + Send + 'static>(value: T) -> Value {
    Box::new(move |python| value.into_py_any(python))
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It starts when it is first polled, and is abandoned by `cancel`.
#[pyclass(frozen, generic, module = "flotilla._native")]
pub struct Task(Mutex<Option<BoxFuture<'static, Result<Value>>>>);

impl Task {
    pub fn new<T>(call: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::of_value(call.map_ok(value))
    }

    pub fn of_value(call: impl Future<Output = Result<Value>> + Send + 'static) -> Self {
        Self(Mutex::new(Some(call.boxed())))
    }

    fn poll_with(&self, waker: &Waker) -> Poll<Result<Value>> {
        let mut slot = locked(&self.0);
        let Some(call) = slot.as_mut() else { return Poll::Ready(Err(CLOSED)) };
        let outcome = call.poll_unpin(&mut Context::from_waker(waker));
        slot.take_if(|_| outcome.is_ready());
        outcome
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[pymethods]
impl Task {
    /// Blocks without the GIL. An exception from a signal's handler abandons the call.
    fn wait(&self, python: Python<'_>) -> PyResult<Py<PyAny>> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            let outcome = python.detach(|| {
                let outcome = self.poll_with(&waker);
                // Signals are handled before the next poll, which may take an item that an exception would lose.
                if outcome.is_pending() {
                    thread::park_timeout(SIGNAL_INTERVAL);
                }
                outcome
            });
            if let Poll::Ready(outcome) = outcome {
                return outcome.map_err(exception)?(python);
            }
            python.check_signals().inspect_err(|_| self.cancel())?;
        }
    }

    /// The result in a tuple, or `None`: then the doorbell gets the ticket when it is worth asking again.
    fn poll(&self, python: Python<'_>, doorbell: &Doorbell, ticket: u64) -> PyResult<Option<(Py<PyAny>,)>> {
        match self.poll_with(&Arc::new(Ringer(doorbell.0.clone(), ticket)).into()) {
            Poll::Ready(outcome) => Ok(Some((outcome.map_err(exception)?(python)?,))),
            Poll::Pending => Ok(None),
        }
    }

    fn cancel(&self) {
        locked(&self.0).take();
    }
}

/// Wakes an event loop once for all the tasks that have news.
#[pyclass(frozen, module = "flotilla._native")]
pub struct Doorbell(Arc<Bell>);

struct Bell {
    /// The socket holds one byte exactly while this is not empty, so neither end ever blocks.
    tickets: Mutex<Vec<u64>>,
    ringing: UnixStream,
    listening: UnixStream,
}

struct Ringer(Arc<Bell>, u64);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        let mut tickets = locked(&self.0.tickets);
        if tickets.is_empty() {
            (&self.0.ringing).write_all(&[0]).expect("the socket is empty, and its other end is open");
        }
        tickets.push(self.1);
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> io::Result<Self> {
        let (ringing, listening) = UnixStream::pair()?;
        Ok(Self(Arc::new(Bell { tickets: Mutex::default(), ringing, listening })))
    }

    fn fileno(&self) -> RawFd {
        self.0.listening.as_raw_fd()
    }

    fn take_tickets(&self) -> io::Result<Vec<u64>> {
        let mut tickets = locked(&self.0.tickets);
        if !tickets.is_empty() {
            (&self.0.listening).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut tickets))
    }
}
