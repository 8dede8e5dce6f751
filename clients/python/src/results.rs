//! What calls and watches give. A key or a value becomes a Python object only when it is asked for.

use flotilla::api::{self, Revision};
use flotilla::client;
use pyo3::prelude::*;

/// One version of a key.
#[pyclass(frozen, eq, module = "flotilla")]
#[derive(Clone, PartialEq)]
pub struct KeyValue(pub api::KeyValue);

pub fn key_values(kvs: impl IntoIterator<Item = api::KeyValue>) -> Vec<KeyValue> {
    kvs.into_iter().map(KeyValue).collect()
}

#[pymethods]
impl KeyValue {
    #[getter]
    fn key(&self) -> &[u8] {
        self.0.key()
    }

    #[getter]
    fn value(&self) -> &[u8] {
        self.0.value()
    }

    #[getter]
    fn create_revision(&self) -> i64 {
        self.0.create_revision().0
    }

    #[getter]
    fn mod_revision(&self) -> i64 {
        self.0.mod_revision().0
    }

    #[getter]
    fn version(&self) -> i64 {
        self.0.version()
    }

    #[getter]
    fn lease(&self) -> i64 {
        self.0.lease().0
    }

    fn __repr__(&self) -> String {
        let (key, value) = (self.key().escape_ascii(), self.value().escape_ascii());
        format!("KeyValue(b'{key}', b'{value}', mod_revision={})", self.mod_revision())
    }
}

/// The answer to an `Op`. Only the attributes of that kind of operation are set.
#[pyclass(frozen, get_all, name = "Result", module = "flotilla")]
#[derive(Clone, Default)]
pub struct OpResult {
    /// The store's, after the whole request.
    revision: i64,
    /// A range's keys, or the previous versions that a put or a delete asked for.
    kvs: Vec<KeyValue>,
    /// The keys in a range's span, whatever its limit, or those that a delete removed.
    count: i64,
    more: bool,
    /// The value after an add.
    sum: i64,
    succeeded: bool,
    steps: Vec<OpResult>,
}

impl OpResult {
    pub fn new(revision: Revision, result: api::OpResult) -> Self {
        let empty = Self { revision: revision.0, ..Self::default() };
        match result {
            api::OpResult::Range(range) => {
                Self { kvs: key_values(range.kvs), count: range.count, more: range.more, ..empty }
            }
            api::OpResult::Put(put) => Self { kvs: key_values(put.prev_kv), ..empty },
            api::OpResult::Delete(delete) => Self { kvs: key_values(delete.prev_kvs), count: delete.deleted, ..empty },
            api::OpResult::Add(add) => Self { sum: add.value, ..empty },
            api::OpResult::Txn(txn) => {
                let steps = txn.steps.into_iter().map(|step| Self::new(revision, step.result)).collect();
                Self { succeeded: txn.succeeded, steps, ..empty }
            }
        }
    }
}

/// A put or a deletion of one key.
#[pyclass(frozen, get_all, module = "flotilla")]
#[derive(Clone)]
pub struct Event {
    kv: KeyValue,
    previous: Option<KeyValue>,
    is_deletion: bool,
}

/// Whole revisions of a watch's events, in order. With no events, it is a notice.
#[pyclass(frozen, get_all, module = "flotilla")]
pub struct Changes {
    /// Every event up to this one has now been delivered.
    revision: i64,
    events: Vec<Event>,
    /// The watch has lost touch with the cluster, or has yet to catch up.
    is_stale: bool,
}

impl Changes {
    pub fn new(changes: client::Changes, is_stale: bool) -> Self {
        let events = changes.events.into_iter().map(|api::Event { kv, prev_kv }| Event {
            is_deletion: kv.is_deletion(),
            kv: KeyValue(kv),
            previous: prev_kv.map(KeyValue),
        });
        Self { revision: changes.revision.0, events: events.collect(), is_stale }
    }
}

/// How current a cache is.
#[pyclass(frozen, get_all, module = "flotilla")]
pub struct CacheStatus {
    /// The span was, at this revision, as the cache shows it.
    revision: i64,
    /// The cache has lost touch with the cluster, or has yet to catch up.
    is_stale: bool,
    /// Why a stale cache must list again, or why it could not.
    error: Option<String>,
}

impl From<client::CacheStatus> for CacheStatus {
    fn from(status: client::CacheStatus) -> Self {
        Self {
            revision: status.revision.0,
            is_stale: status.is_stale,
            error: status.error.map(|error| error.to_string()),
        }
    }
}
