//! Many plain puts in columns, as they come from a client and go to the log.

use bytes::Bytes;

use super::{LeaseId, Op, Put, Request};

wire_types! {
    /// Puts with no lease and no option. Each is a request of its own, and gets its own revision.
    #[derive(Default)]
    pub struct Puts {
        /// Of each key and its value.
        pub lengths: Vec<[u32; 2]>,
        /// The first key and its value, then the second's, and so on.
        pub data: Bytes,
    }
}

/// The first attempts of a session's writes, as many [`Once`](super::Once)s would name them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FirstAttempts {
    pub session: u64,
    pub done_below: u64,
    /// They ascend.
    pub calls: Vec<u64>,
}

/// Cuts `data` into keys and values, for as long as it lasts.
#[inline]
pub fn split_puts(lengths: impl Iterator<Item = [u32; 2]>, mut data: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    lengths.map_while(move |[key, value]| Some((data.split_off(..key as usize)?, data.split_off(..value as usize)?)))
}

impl Op {
    /// The key and the value of a put with no lease and no option.
    #[inline]
    pub fn as_plain_put(&self) -> Option<(&[u8], &[u8])> {
        let Self::Put(Put { key, value, lease, prev_kv, ignore_value, ignore_lease }) = self else { return None };
        (*lease == LeaseId::NONE && !(*prev_kv || *ignore_value || *ignore_lease)).then_some((key, value))
    }
}

impl Request {
    #[inline]
    pub fn as_plain_put(&self) -> Option<(&[u8], &[u8])> {
        if let Self::Kv(op) = self { op.as_plain_put() } else { None }
    }
}

impl Puts {
    /// Each key, with its value.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        split_puts(self.lengths.iter().copied(), &self.data)
    }
}
