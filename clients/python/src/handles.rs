//! What outlives one call: streams, leases, locks and caches.

use std::sync::{Arc, Mutex};

use flotilla::api::{self, LeaseId, Txn};
use flotilla::client::{Cache, Client, Error, Lease, Lock, Result};
use futures::future::{BoxFuture, Shared};
use futures::stream::{AbortHandle, BoxStream, abortable};
use futures::{FutureExt, Stream, StreamExt};
use pyo3::prelude::*;

use crate::errors::{CLOSED, exception};
use crate::ops::{Compare, Data, Op, ops_of};
use crate::process::Process;
use crate::results::{CacheStatus, KeyValue, OpResult, key_values};
use crate::task::{Task, Value, locked, value};

/// The items of a watch or a scan, and then `None`.
#[pyclass(frozen, generic, module = "flotilla._native")]
pub struct Feed {
    items: Arc<futures::lock::Mutex<Option<BoxStream<'static, Result<Value>>>>>,
    abort: AbortHandle,
    process: Process,
}

impl Feed {
    pub fn new(items: impl Stream<Item = Result<Value>> + Send + 'static) -> Self {
        let (items, abort) = abortable(items);
        Self { items: Arc::new(Some(items.boxed()).into()), abort, process: Process::current() }
    }
}

#[pymethods]
impl Feed {
    /// Cancelling it loses no item.
    fn next(&self) -> PyResult<Task> {
        self.process.check()?;
        let items = self.items.clone();
        Ok(Task::of_value(async move {
            let mut items = items.lock().await;
            let next = if let Some(open) = items.as_mut() { open.next().await } else { None };
            items.take_if(|_| !matches!(next, Some(Ok(_))));
            next.unwrap_or_else(|| Ok(value(None::<bool>)))
        }))
    }

    /// If a task is waiting for an item, that is woken and drops the stream.
    fn close(&self) {
        self.abort.abort();
        self.items.try_lock().and_then(|mut items| items.take());
    }
}

/// Something that a lease keeps until it is given back, or lost.
struct Held<T> {
    client: Client,
    lease: LeaseId,
    process: Process,
    held: Arc<Mutex<Option<T>>>,
    lost: Shared<BoxFuture<'static, Error>>,
}

impl<T: Send + 'static> Held<T> {
    fn new(client: Client, lease: LeaseId, lost: impl Future<Output = Error> + Send + 'static, held: T) -> Self {
        Self {
            client,
            lease,
            process: Process::current(),
            held: Arc::new(Mutex::new(Some(held))),
            lost: lost.boxed().shared(),
        }
    }

    fn is_lost(&self) -> bool {
        self.process.check().is_err() || locked(&self.held).is_none() || self.lost.clone().now_or_never().is_some()
    }

    /// It is no error if the store has it no more, and it may be tried again after one.
    fn give_back<F: Future<Output = Result<()>> + Send + 'static>(&self, give_back: fn(T) -> F) -> PyResult<Task> {
        self.process.check()?;
        let (held, client, lease) = (locked(&self.held).take(), self.client.clone(), self.lease);
        Ok(Task::new(async move {
            match if let Some(held) = held { give_back(held).await } else { client.revoke(lease).await.map(drop) } {
                Ok(()) | Err(Error::Refused(api::Error::LeaseNotFound)) => Ok(None::<bool>),
                Err(error) => Err(error),
            }
        }))
    }
}

#[pyclass(frozen, module = "flotilla._native")]
pub struct LeaseCore {
    #[pyo3(get)]
    id: i64,
    lease: Held<Lease>,
}

impl LeaseCore {
    pub fn new(client: Client, lease: Lease) -> Self {
        Self { id: lease.id().0, lease: Held::new(client, lease.id(), lease.lost(), lease) }
    }
}

#[pymethods]
impl LeaseCore {
    fn is_lost(&self) -> bool {
        self.lease.is_lost()
    }

    fn revoke(&self) -> PyResult<Task> {
        self.lease.give_back(Lease::revoke)
    }
}

#[pyclass(frozen, module = "flotilla._native")]
pub struct LockCore {
    #[pyo3(get)]
    fence: i64,
    guard: api::Compare,
    lock: Held<Lock>,
}

impl LockCore {
    pub fn new(client: Client, lock: Lock) -> Self {
        Self { fence: lock.fence().0, guard: lock.guard(), lock: Held::new(client, lock.lease_id(), lock.lost(), lock) }
    }
}

#[pymethods]
impl LockCore {
    fn guard(&self) -> Compare {
        Compare(self.guard.clone())
    }

    fn is_lost(&self) -> bool {
        self.lock.is_lost()
    }

    fn execute(&self, ops: Vec<Py<Op>>) -> PyResult<Task> {
        self.lock.process.check()?;
        let (client, txn) = (self.lock.client.clone(), Txn::when([self.guard.clone()]).then(ops_of(&ops)));
        Ok(Task::new(async move {
            let answer = client.execute(txn).await?;
            match answer.succeeded {
                true => Ok(OpResult::new(answer.header.revision, api::OpResult::Txn(answer.result))),
                false => Err(api::Error::LeaseNotFound.into()),
            }
        }))
    }

    fn release(&self) -> PyResult<Task> {
        self.lock.give_back(Lock::release)
    }
}

#[pyclass(frozen, module = "flotilla._native")]
pub struct CacheCore {
    cache: Mutex<Option<Cache>>,
    process: Process,
}

impl CacheCore {
    pub fn new(cache: Cache) -> Self {
        Self { cache: Mutex::new(Some(cache)), process: Process::current() }
    }

    fn with<T>(&self, read: impl FnOnce(&Cache) -> T) -> PyResult<T> {
        self.process.check()?;
        let read = locked(&self.cache).as_ref().map(read);
        read.ok_or_else(|| exception(CLOSED))
    }
}

#[pymethods]
impl CacheCore {
    fn get(&self, key: Data) -> PyResult<Option<KeyValue>> {
        self.with(|cache| cache.get(key.0).map(KeyValue))
    }

    fn list(&self) -> PyResult<Vec<KeyValue>> {
        self.with(|cache| key_values(cache.list().0))
    }

    fn status(&self) -> PyResult<CacheStatus> {
        self.with(|cache| cache.status().into())
    }

    /// Ends at the first change after this call.
    fn changed(&self) -> PyResult<Task> {
        self.with(|cache| Task::new(cache.changed().map(|()| Ok(None::<bool>))))
    }

    fn close(&self) {
        locked(&self.cache).take();
    }
}
