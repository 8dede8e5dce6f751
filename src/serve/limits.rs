//! What clients may ask of a node, and the budgets of memory that they share.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct ServeLimits {
    pub request_bytes_max: usize,
    pub streams_per_connection_max: u32,
    /// Memory for large requests that are still arriving, on the whole node.
    pub request_budget_bytes: usize,
    /// Memory for large replies that are not yet written, on the whole node.
    pub reply_budget_bytes: usize,
    /// Memory for the small requests and replies of all connections. Past it, each may have only a little under way.
    pub connection_budget_bytes: usize,
    /// Memory for the open streams of etcd's API, which may last for ever.
    pub stream_budget_bytes: usize,
    pub bcrypt_cost: u32,
    /// Present if a login gives a JWT.
    pub jwt: Option<Arc<super::Jwt>>,
    /// A request that takes longer is logged.
    pub slow_request: Duration,
    pub http: HttpAccess,
}

/// Who may use plain HTTP, which a web page can make its visitor's browser send.
#[derive(Clone, Debug, Default)]
pub struct HttpAccess {
    pub is_gateway_off: bool,
    /// The origins whose pages may read the answers. `*` is any.
    pub origins: Vec<String>,
    /// If not empty, a request without TLS must name one of these hosts. `*` is any.
    pub hosts: Vec<String>,
}

impl ServeLimits {
    pub fn for_memory(available_bytes: u64) -> Self {
        let share = |divisor: u64, bytes_max: u64| (available_bytes / divisor).min(bytes_max) as usize;
        Self {
            request_bytes_max: 1536 << 10,
            streams_per_connection_max: 10_000,
            request_budget_bytes: share(16, 1 << 30),
            reply_budget_bytes: share(8, 2 << 30),
            connection_budget_bytes: share(16, 512 << 20),
            stream_budget_bytes: share(8, 4 << 30),
            bcrypt_cost: 10,
            jwt: None,
            slow_request: Duration::from_millis(300),
            http: HttpAccess::default(),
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

    /// Refuses unless `spare_bytes` would be left.
    pub fn take(self: &Arc<Self>, bytes: usize, spare_bytes: usize) -> Option<Permit> {
        let take = |free: usize| free.checked_sub(bytes).filter(|&left| left >= spare_bytes);
        self.free_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        Some(Permit { budget: self.clone(), bytes })
    }
}

/// A share of a budget, which dropping gives back.
#[must_use]
pub struct Permit {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.budget.free_bytes.fetch_add(self.bytes, Ordering::Relaxed);
    }
}

/// A [`Tab`] counts in whole steps of this size, so a connection that holds less touches nothing shared.
pub const TAB_STEP_BYTES: usize = 16 << 10;

/// What all connections hold for small requests and replies. Unlike a [`Budget`] it refuses nothing: those who hold
/// the memory see that it is short, and hold back.
pub(super) struct Tabs {
    steps: AtomicUsize,
    steps_max: usize,
}

impl Tabs {
    pub fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self { steps: AtomicUsize::new(0), steps_max: bytes / TAB_STEP_BYTES })
    }

    pub fn open(self: &Arc<Self>) -> Tab {
        Tab { tabs: self.clone(), steps: Cell::new(0), is_short: Cell::new(self.is_short()) }
    }

    #[inline]
    pub fn is_short(&self) -> bool {
        self.steps.load(Ordering::Relaxed) > self.steps_max
    }
}

/// One holder's part of that memory.
pub struct Tab {
    tabs: Arc<Tabs>,
    steps: Cell<usize>,
    is_short: Cell<bool>,
}

impl Tab {
    #[inline]
    pub fn set(&self, held_bytes: usize) {
        let steps = held_bytes / TAB_STEP_BYTES;
        let before = self.steps.replace(steps);
        if steps != before {
            self.tabs.steps.fetch_add(steps.wrapping_sub(before), Ordering::Relaxed);
        }
        self.is_short.set(self.tabs.is_short());
    }

    /// As of the last [`Tab::set`], so that it doesn't change between a holder's look and its going to sleep.
    #[inline]
    pub fn is_memory_short(&self) -> bool {
        self.is_short.get()
    }
}

impl Drop for Tab {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_refuses_what_it_lacks_until_a_permit_is_dropped() {
        let budget = Budget::new(100);
        let first = budget.take(60, 0).unwrap();
        assert!(budget.take(41, 0).is_none() && budget.take(40, 1).is_none());
        let _second = budget.take(40, 0).unwrap();
        drop(first);
        assert!(budget.take(60, 0).is_some());
    }

    #[test]
    fn memory_is_short_while_the_tabs_together_pass_the_limit() {
        let tabs = Tabs::new(10 * TAB_STEP_BYTES);
        let (first, second) = (tabs.open(), tabs.open());
        first.set(6 * TAB_STEP_BYTES);
        second.set(5 * TAB_STEP_BYTES);
        assert!(second.is_memory_short() && tabs.open().is_memory_short());
        second.set(4 * TAB_STEP_BYTES);
        assert!(!second.is_memory_short());
        drop(first);
        second.set(10 * TAB_STEP_BYTES);
        assert!(!second.is_memory_short());
    }
}
