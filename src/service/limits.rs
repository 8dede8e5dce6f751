//! What clients may ask of a node, and the budgets of memory that they share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Limits {
    pub request_bytes_max: usize,
    pub streams_per_connection_max: u32,
    /// Memory for large requests that are still arriving, on the whole node.
    pub request_budget_bytes: usize,
    /// Memory for large replies that are not yet written, on the whole node.
    pub reply_budget_bytes: usize,
    pub bcrypt_cost: u32,
    /// A request that takes longer is logged.
    pub slow_request: Duration,
}

impl Limits {
    pub fn for_memory(available_bytes: u64) -> Self {
        let share = |divisor: u64, bytes_max: u64| (available_bytes / divisor).min(bytes_max) as usize;
        Self {
            request_bytes_max: 1536 << 10,
            streams_per_connection_max: 10_000,
            request_budget_bytes: share(16, 1 << 30),
            reply_budget_bytes: share(8, 2 << 30),
            bcrypt_cost: 10,
            slow_request: Duration::from_millis(300),
        }
    }
}

pub(super) struct Budget {
    free_bytes: AtomicUsize,
}

impl Budget {
    pub fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self { free_bytes: AtomicUsize::new(bytes) })
    }

    pub fn take(self: &Arc<Self>, bytes: usize) -> Option<Permit> {
        self.free_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |free| free.checked_sub(bytes)).ok()?;
        Some(Permit { budget: self.clone(), bytes })
    }
}

/// A share of a budget, which dropping gives back.
#[must_use]
pub struct Permit {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.budget.free_bytes.fetch_add(self.bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_refuses_what_it_lacks_until_a_permit_is_dropped() {
        let budget = Budget::new(100);
        let first = budget.take(60).unwrap();
        assert!(budget.take(41).is_none());
        let _second = budget.take(40).unwrap();
        drop(first);
        assert!(budget.take(60).is_some());
    }
}
