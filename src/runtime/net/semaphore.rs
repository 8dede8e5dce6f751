//! Counts what is open, up to a limit. It bounds descriptors and threads, as the account bounds memory.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub struct Semaphore {
    pub kind: &'static str,
    pub limit: usize,
    taken: AtomicUsize,
}

impl Semaphore {
    pub fn new(kind: &'static str, limit: usize) -> Arc<Self> {
        Arc::new(Self { kind, limit, taken: AtomicUsize::new(0) })
    }

    pub fn try_acquire(self: &Arc<Self>) -> Option<Permit> {
        let take_one = |taken| (taken < self.limit).then_some(taken + 1);
        self.taken.fetch_update(Relaxed, Relaxed, take_one).ok().map(|_| Permit(self.clone()))
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }
}

pub struct Permit(Arc<Semaphore>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Relaxed);
    }
}
