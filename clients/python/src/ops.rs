//! Keys, spans, compares and operations, from Python's arguments.

use bytes::Bytes;
use flotilla::api::{self, CompareOperator, CompareTarget, LeaseId, Revision, SortOrder, SortTarget, TXN_DEPTH_MAX};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

/// A key or a value: `bytes`, or a `str` in UTF-8.
pub struct Data(pub Bytes);

impl FromPyObject<'_, '_> for Data {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = object.cast::<PyBytes>() {
            Ok(Self(Bytes::copy_from_slice(bytes.as_bytes())))
        } else if let Ok(text) = object.cast::<PyString>() {
            Ok(Self(Bytes::copy_from_slice(text.to_str()?.as_bytes())))
        } else {
            Err(PyTypeError::new_err(format!("expected bytes or str, not {}", object.get_type().name()?)))
        }
    }
}

/// A [`Span`], or one key.
pub struct Keys(pub api::Span);

impl FromPyObject<'_, '_> for Keys {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.cast::<Span>() {
            Ok(span) => Ok(Self(span.get().0.clone())),
            Err(_) => Ok(Self(api::Span::key(Data::extract(object)?.0))),
        }
    }
}

/// A set of keys. Wherever one is taken, a lone key will do.
#[pyclass(frozen, module = "flotilla")]
pub struct Span(api::Span);

#[pymethods]
impl Span {
    /// Every key that starts with the prefix.
    #[staticmethod]
    fn prefix(prefix: Data) -> Self {
        Self(api::Span::prefix(prefix.0))
    }

    /// From `start` up to but not including `end`, or with no end.
    #[staticmethod]
    #[pyo3(signature = (start, end=None))]
    fn between(start: Data, end: Option<Data>) -> Self {
        Self(match end {
            Some(end) => api::Span::between(start.0, end.0),
            None => api::Span::from_key(start.0),
        })
    }

    fn __repr__(&self) -> String {
        format!("Span({:?}, {:?})", self.0.key, self.0.end)
    }
}

fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|(name, _)| *name == word).map(|(_, choice)| *choice).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(name, _)| name));
        PyValueError::new_err(format!("{word:?} is not one of {names:?}"))
    })
}

/// A condition of a transaction, which holds if it is true of every key in its span.
#[pyclass(frozen, module = "flotilla")]
pub struct Compare(pub api::Compare);

fn compare(keys: Keys, operator: &str, target: CompareTarget) -> PyResult<Compare> {
    use CompareOperator::{Equal, Greater, Less, NotEqual};
    let operator = choose(operator, &[("==", Equal), ("!=", NotEqual), ("<", Less), (">", Greater)])?;
    Ok(Compare(api::Compare { span: keys.0, operator, target }))
}

#[pymethods]
impl Compare {
    #[staticmethod]
    fn missing(key: Data) -> Self {
        Self(api::Compare::missing(key.0))
    }

    #[staticmethod]
    fn value(keys: Keys, operator: &str, value: Data) -> PyResult<Self> {
        compare(keys, operator, CompareTarget::Value(value.0))
    }

    #[staticmethod]
    fn version(keys: Keys, operator: &str, version: i64) -> PyResult<Self> {
        compare(keys, operator, CompareTarget::Version(version))
    }

    #[staticmethod]
    fn create_revision(keys: Keys, operator: &str, revision: i64) -> PyResult<Self> {
        compare(keys, operator, CompareTarget::Create(Revision(revision)))
    }

    #[staticmethod]
    fn mod_revision(keys: Keys, operator: &str, revision: i64) -> PyResult<Self> {
        compare(keys, operator, CompareTarget::Mod(Revision(revision)))
    }

    #[staticmethod]
    fn lease(keys: Keys, operator: &str, lease: i64) -> PyResult<Self> {
        compare(keys, operator, CompareTarget::Lease(LeaseId(lease)))
    }
}

/// An operation on keys, for `execute` or inside a transaction.
#[pyclass(frozen, module = "flotilla")]
pub struct Op {
    pub op: api::Op,
    /// Of its transactions. It is bounded, since copying and encoding recurse.
    depth: usize,
}

fn single(op: impl Into<api::Op>) -> Op {
    Op { op: op.into(), depth: 0 }
}

pub fn ops_of(ops: &[Py<Op>]) -> Vec<api::Op> {
    ops.iter().map(|op| op.get().op.clone()).collect()
}

#[pymethods]
impl Op {
    #[staticmethod]
    #[pyo3(signature = (
        keys, *, limit=0, revision=0, serializable=false, keys_only=false, count_only=false, sort_by="key", descending=false
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn range(
        keys: Keys,
        limit: i64,
        revision: i64,
        serializable: bool,
        keys_only: bool,
        count_only: bool,
        sort_by: &str,
        descending: bool,
    ) -> PyResult<Self> {
        use SortTarget::{Create, Key, Mod, Value, Version};
        let targets =
            [("key", Key), ("version", Version), ("create_revision", Create), ("mod_revision", Mod), ("value", Value)];
        Ok(single(api::Range {
            limit,
            revision: Revision(revision),
            serializable,
            keys_only,
            count_only,
            sort_target: choose(sort_by, &targets)?,
            sort_order: if descending { SortOrder::Descend } else { SortOrder::Ascend },
            ..api::Range::new(keys.0)
        }))
    }

    #[staticmethod]
    #[pyo3(signature = (key, value, *, lease=0, previous=false, keep_lease=false))]
    fn put(key: Data, value: Data, lease: i64, previous: bool, keep_lease: bool) -> Self {
        let put = api::Put::new(key.0, value.0);
        single(api::Put { lease: LeaseId(lease), prev_kv: previous, ignore_lease: keep_lease, ..put })
    }

    #[staticmethod]
    #[pyo3(signature = (keys, *, previous=false))]
    fn delete(keys: Keys, previous: bool) -> Self {
        single(api::Delete { span: keys.0, prev_kv: previous })
    }

    #[staticmethod]
    fn add(key: Data, delta: i64) -> Self {
        single(api::Add { key: key.0, delta })
    }

    /// Runs `then` if every compare holds, and else `otherwise`, at one revision.
    #[staticmethod]
    #[pyo3(signature = (when=Vec::new(), then=Vec::new(), otherwise=Vec::new()))]
    fn txn(when: Vec<Py<Compare>>, then: Vec<Py<Self>>, otherwise: Vec<Py<Self>>) -> PyResult<Self> {
        let depth = 1 + then.iter().chain(&otherwise).map(|op| op.get().depth).max().unwrap_or(0);
        if depth > TXN_DEPTH_MAX {
            return Err(PyValueError::new_err(format!("transactions may nest {TXN_DEPTH_MAX} deep")));
        }
        let txn = api::Txn::when(when.iter().map(|compare| compare.get().0.clone()));
        Ok(Self { op: txn.then(ops_of(&then)).otherwise(ops_of(&otherwise)).into(), depth })
    }
}
