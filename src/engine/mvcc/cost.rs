//! What a write adds to the store and to a log. Either may be far more than its request.

use super::allowance::FRAMING_BYTES;
use crate::api::{Error, Span};

/// The most that one operation may log, so that its entries fit in a message to a peer of any release.
const LOGGED_BYTES_MAX: u64 = 192 << 20;
/// Covers a version's numbers, and its entries in the three indexes.
const VERSION_OVERHEAD_BYTES: u64 = 256;
/// The allocator rounds a version up by a quarter at most, and by no more than this.
const ROUNDING_BYTES_MAX: u64 = 64 << 10;

/// The most that a version whose key and value are this long adds to a partition's size.
#[inline]
pub fn version_bytes_max(content_bytes: usize) -> u64 {
    let bytes = content_bytes as u64;
    bytes + (bytes / 4).min(ROUNDING_BYTES_MAX) + VERSION_OVERHEAD_BYTES
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    /// Deletions are free, since they are the way to make room.
    pub memory_bytes: u64,
    logged_bytes: u64,
    kept_bytes: u64,
}

impl Cost {
    /// `given_bytes` are in the request, and `kept_bytes` come from the version that the put replaces.
    pub fn add_put(&mut self, given_bytes: usize, kept_bytes: usize) {
        self.memory_bytes += version_bytes_max(given_bytes + kept_bytes);
        self.logged_bytes += given_bytes as u64 + FRAMING_BYTES;
        self.kept_bytes += kept_bytes as u64;
    }

    pub fn add_delete(&mut self, span: &Span) {
        self.logged_bytes += (span.key.len() + span.end.len()) as u64 + FRAMING_BYTES;
    }

    /// Unless the log `keeps_values`, it takes a copy of each.
    pub fn check(self, room_bytes: u64, keeps_values: bool) -> Result<(), Error> {
        if self.logged_bytes + if keeps_values { 0 } else { self.kept_bytes } > LOGGED_BYTES_MAX {
            return Err(Error::RequestTooLarge);
        }
        if self.memory_bytes > room_bytes { Err(Error::NoSpace) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{LeaseId, Op, Put};
    use crate::testing::fixture::{Store, lease_exists, put, txn};

    #[test]
    fn a_put_never_adds_more_than_it_is_charged() {
        let lease = (1..).map(LeaseId).find(|lease| lease_exists(*lease)).unwrap();
        let mut store = Store::new(1);
        for bytes in (0..600).chain((10..22).flat_map(|bits| [(1 << bits) - 40, 1 << bits])) {
            let (key, before) = (bytes.to_string(), store.size_bytes());
            let charged = version_bytes_max(key.len() + bytes);
            store.run(Op::Put(Put { lease, ..Put::new(key, vec![0; bytes]) }));
            assert!(store.size_bytes() - before <= charged, "{bytes}");
        }
    }

    #[test]
    fn kept_values_are_charged_to_the_store_and_not_to_the_log() {
        let mut store = Store::new(1);
        store.run(txn(["a", "b"].map(|key| put(key, vec![7; 100_000]))));
        let keep = txn(["a", "b"].map(|key| Op::Put(Put { ignore_value: true, ..Put::new(key, "") })));
        store.room_bytes = 150_000;
        assert_eq!(store.execute(&keep), Err(Error::NoSpace));
        store.room_bytes = 300_000;
        store.run(keep);
        assert!(crate::engine::types::Encode::encode(&store.effects).len() < 200);
    }

    #[test]
    fn a_log_that_copies_kept_values_takes_no_more_than_a_peer_can_be_sent() {
        let mut cost = Cost::default();
        (0..280).for_each(|_| cost.add_put(8, 1 << 20));
        assert_eq!([false, true].map(|keeps| cost.check(u64::MAX, keeps)), [Err(Error::RequestTooLarge), Ok(())]);
    }
}
