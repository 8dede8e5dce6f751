//! The limits on what one operation may return and on how long it may hold its shards.

use crate::api::{Error, KeyValue};

/// The most that a read may return, as [`result_bytes`] counts.
pub const READ_RESULT_BYTES_MAX: u64 = 1 << 30;

/// The most that an operation which may write can return. It is lower than a read's limit because the result may have
/// to be copied to the node that forwarded the request.
pub const WRITE_RESULT_BYTES_MAX: u64 = 512 << 20;

/// The most keys that a transaction's ranges, compares and `prev_kv`s may look at, all told.
pub const TXN_VISITS_MAX: usize = if cfg!(test) { 200_000 } else { 20_000_000 };

/// Covers a key's numbers and framing in any protocol but JSON.
pub const FRAMING_BYTES: u64 = 64;

/// What returning a key adds to a response.
pub fn result_bytes(kv: &KeyValue) -> u64 {
    (kv.key().len() + kv.value().len()) as u64 + FRAMING_BYTES
}

/// What an operation has left.
pub struct Allowance {
    pub result_bytes: u64,
    pub visits: usize,
}

impl Allowance {
    pub const READ: Self = Self { result_bytes: READ_RESULT_BYTES_MAX, visits: TXN_VISITS_MAX };
    pub const WRITE: Self = Self { result_bytes: WRITE_RESULT_BYTES_MAX, visits: TXN_VISITS_MAX };
    pub const ENDLESS: Self = Self { result_bytes: u64::MAX, visits: usize::MAX };

    pub fn spend(&mut self, result_bytes: u64) -> Result<(), Error> {
        self.result_bytes = self.result_bytes.checked_sub(result_bytes).ok_or(Error::ResponseTooLarge)?;
        Ok(())
    }

    pub fn visit(&mut self) -> Result<(), Error> {
        self.visits = self.visits.checked_sub(1).ok_or(Error::TooManyKeysRead)?;
        Ok(())
    }
}
