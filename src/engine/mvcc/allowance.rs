//! The limits on what one operation may return and on how much it may read.

use crate::api::{Error, KeyValue};

/// The most that a read may return, as [`result_bytes`] counts.
pub const READ_RESULT_BYTES_MAX: u64 = 1 << 30;

/// The most that an operation which may write can return. It is lower than a read's limit because the result may have
/// to be copied to the node that forwarded the request.
pub const WRITE_RESULT_BYTES_MAX: u64 = 512 << 20;

/// The most keys that a transaction's ranges, compares and `prev_kv`s may look at, all told. It bounds how
/// long one keeps its place among a core's long requests.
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
}

impl Allowance {
    pub const READ: Self = Self { result_bytes: READ_RESULT_BYTES_MAX };
    pub const WRITE: Self = Self { result_bytes: WRITE_RESULT_BYTES_MAX };

    pub fn spend(&mut self, result_bytes: u64) -> Result<(), Error> {
        self.result_bytes = self.result_bytes.checked_sub(result_bytes).ok_or(Error::ResponseTooLarge)?;
        Ok(())
    }
}
