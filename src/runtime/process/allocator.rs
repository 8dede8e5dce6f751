//! Lets the allocator trade memory for speed only while there is plenty.
//!
//! With huge pages, and freed memory kept for reuse, a busy node's resident set can be twice what it has allocated.
//! The memory account leaves no room for that, so both end well before the limit is near.

use std::time::{Duration, Instant};

use libmimalloc_sys::{mi_collect, mi_option_set, mi_option_t};

/// `mi_option_purge_delay`, which the bindings don't name.
const PURGE_DELAY_OPTION: mi_option_t = 15;
/// How often freed memory goes back to the kernel. What one compaction frees, the writes up to the next need, and
/// Kubernetes compacts every five minutes. Faulting it in again can take as long as the writes themselves.
const PURGE_INTERVAL: Duration = Duration::from_secs(600);
/// How much the resident set may grow between two looks at it.
const GROWTH_BYTES_MAX: u64 = 512 << 20;

pub struct AllocatorPolicy {
    limit_bytes: u64,
    /// For the rest of the process's life.
    is_frugal: bool,
    purged: Instant,
}

impl AllocatorPolicy {
    pub fn start(limit_bytes: u64) -> Self {
        let mut policy = Self { limit_bytes, is_frugal: false, purged: Instant::now() };
        policy.purge();
        policy.review();
        policy
    }

    /// To be called a few times a second.
    pub fn review(&mut self) {
        if self.is_frugal {
            return;
        }
        // It can't be read while descriptors have run out.
        let resident = procfs::process::Process::myself().and_then(|process| process.statm());
        let resident_bytes = resident.map_or(0, |pages| pages.resident * procfs::page_size());
        if is_scarce(resident_bytes, self.limit_bytes) {
            self.is_frugal = true;
            tracing::info!(
                resident_bytes,
                self.limit_bytes,
                "memory is scarce, so what is freed is given back at once"
            );
            if let Err(error) = rustix::thread::disable_transparent_huge_pages(true) {
                tracing::warn!(%error, "can't turn huge pages off");
            }
        }
        if self.is_frugal || self.purged.elapsed() >= PURGE_INTERVAL {
            self.purge();
        }
    }

    /// mimalloc's own timer is set never to run out. It would purge gigabytes on whichever executor next freed a page.
    fn purge(&mut self) {
        purge_and_set_delay(if self.is_frugal { Duration::ZERO } else { 2 * PURGE_INTERVAL });
        self.purged = Instant::now();
    }
}

/// The default quota and the account together take about two thirds of the limit.
fn is_scarce(resident_bytes: u64, limit_bytes: u64) -> bool {
    resident_bytes + GROWTH_BYTES_MAX > limit_bytes / 3 * 2
}

/// What is waiting out the former delay goes back first, since with no delay mimalloc never looks for any.
#[expect(unsafe_code, reason = "the allocator has no safe way to set an option")]
fn purge_and_set_delay(delay: Duration) {
    // SAFETY: the option exists, and is one aligned word. A thread that reads it meanwhile may act on either value.
    unsafe {
        mi_collect(true);
        mi_option_set(PURGE_DELAY_OPTION, delay.as_millis() as std::ffi::c_long);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_node_is_frugal_from_its_start_and_a_large_one_as_it_fills() {
        assert!(is_scarce(0, 256 << 20) && is_scarce(0, 512 << 20));
        assert!(!is_scarce(4 << 30, 8 << 30) && is_scarce(5 << 30, 8 << 30));
    }
}
