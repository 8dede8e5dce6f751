//! Moments as plain numbers: an `Instant` is twice the size, and each subtraction of two costs a call.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub const SECOND_NS: u64 = 1_000_000_000;

/// The monotonic clock, which all threads share.
#[inline]
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * SECOND_NS + now.tv_nsec as u64
}

pub fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / SECOND_NS as f64
}

/// Zero once the moment has passed.
pub fn until(moment_ns: u64) -> Duration {
    Duration::from_nanos(moment_ns.saturating_sub(now_ns()))
}
