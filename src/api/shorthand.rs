//! Short ways to write the common operations. Set any other option with `..`: `Put { lease, ..Put::new(k, v) }`.

use bytes::Bytes;

use super::{Add, Compare, CompareOperator, CompareTarget, Delete, Op, Put, Range, Span, Txn};

impl Range {
    pub fn new(span: Span) -> Self {
        Self { span, ..Self::default() }
    }
}

impl Put {
    pub fn new(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        Self { key: key.into(), value: value.into(), ..Self::default() }
    }
}

impl Delete {
    pub fn new(span: Span) -> Self {
        Self { span, prev_kv: false }
    }
}

impl Compare {
    pub fn equal(key: impl Into<Bytes>, target: CompareTarget) -> Self {
        Self { span: Span::key(key), operator: CompareOperator::Equal, target }
    }

    /// Holds if the key does not exist.
    pub fn missing(key: impl Into<Bytes>) -> Self {
        Self::equal(key, CompareTarget::Version(0))
    }
}

impl Txn {
    pub fn when(compare: impl IntoIterator<Item = Compare>) -> Self {
        Self { compare: Vec::from_iter(compare), ..Self::default() }
    }

    #[must_use]
    pub fn then(mut self, operations: impl IntoIterator<Item = impl Into<Op>>) -> Self {
        self.success.extend(operations.into_iter().map(Into::into));
        self
    }

    #[must_use]
    pub fn otherwise(mut self, operations: impl IntoIterator<Item = impl Into<Op>>) -> Self {
        self.failure.extend(operations.into_iter().map(Into::into));
        self
    }
}

macro_rules! ops {
    ($($name:ident),*) => {$(
        impl From<$name> for Op {
            fn from(operation: $name) -> Self {
                Self::$name(operation)
            }
        }
    )*};
}
ops!(Range, Put, Delete, Add, Txn);
