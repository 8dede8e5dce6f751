//! The end of a stretch of keys, in a form that can be compared.

use std::ops::Bound;

use bytes::Bytes;

use crate::api::Span;

/// Where an interval stops, exclusively. The order of the variants is that of the keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Before(Bytes),
    Never,
}

/// The least key that is above `key`.
pub fn key_after(key: &[u8]) -> Bytes {
    [key, b"\0"].concat().into()
}

impl End {
    pub fn of(span: &Span) -> Self {
        match span.end_bound() {
            Bound::Included(key) => Self::Before(key_after(key)),
            Bound::Excluded(_) => Self::Before(span.end.clone()),
            Bound::Unbounded => Self::Never,
        }
    }

    pub fn key(&self) -> Option<&Bytes> {
        if let Self::Before(key) = self { Some(key) } else { None }
    }

    pub fn is_above(&self, key: &[u8]) -> bool {
        self.key().is_none_or(|end| key < end)
    }
}
