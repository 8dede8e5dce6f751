//! How much one step may do before its core returns to other work.

/// Visiting or changing a key costs as much as copying or comparing this many bytes.
const KEY_BYTES: usize = 1024;
/// A step may search an index, or start an operation, this many times.
const SEEKS_PER_STEP: usize = 256;

/// Work is charged after it is done, so a fresh budget always allows some, and a step overshoots by at most one key.
pub struct Budget {
    whole_bytes: usize,
    left_bytes: usize,
    #[cfg(any(test, feature = "testing"))]
    touched_before: u64,
}

impl Budget {
    pub fn of_keys(keys: usize) -> Self {
        let whole_bytes = keys.max(1).saturating_mul(KEY_BYTES);
        Self {
            whole_bytes,
            left_bytes: whole_bytes,
            #[cfg(any(test, feature = "testing"))]
            touched_before: meter::keys_touched(),
        }
    }

    /// For work that has a bound of its own, or that nothing waits behind.
    pub fn endless() -> Self {
        Self::of_keys(usize::MAX)
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.left_bytes == 0
    }

    pub fn keys_left(&self) -> usize {
        self.left_bytes.div_ceil(KEY_BYTES)
    }

    pub fn keys_spent(&self) -> usize {
        (self.whole_bytes - self.left_bytes).div_ceil(KEY_BYTES)
    }

    #[inline]
    pub fn spend(&mut self, keys: usize, bytes: usize) {
        self.left_bytes = self.left_bytes.saturating_sub(keys * KEY_BYTES + bytes);
    }

    pub fn spend_seek(&mut self) {
        self.spend(0, (self.whole_bytes / SEEKS_PER_STEP).min(SEEKS_PER_STEP * KEY_BYTES));
    }
}

/// Counts the keys that the indexes really touch, apart from what their callers charge, so that tests can hold the
/// one against the other. In the server it does nothing.
pub mod meter {
    #[cfg(any(test, feature = "testing"))]
    thread_local!(static TOUCHED: std::cell::Cell<u64> = const { std::cell::Cell::new(0) });

    #[inline]
    pub(in crate::engine::mvcc) fn touch() {
        #[cfg(any(test, feature = "testing"))]
        TOUCHED.set(TOUCHED.get() + 1);
    }

    /// By this thread, since it began.
    #[cfg(any(test, feature = "testing"))]
    pub fn keys_touched() -> u64 {
        TOUCHED.get()
    }

    #[cfg(any(test, feature = "testing"))]
    impl Drop for super::Budget {
        fn drop(&mut self) {
            let (touched, allowed) = (keys_touched() - self.touched_before, self.whole_bytes / super::KEY_BYTES);
            assert!(
                touched <= allowed as u64 + 1 || std::thread::panicking(),
                "a step touched {touched} keys on a budget of {allowed}"
            );
        }
    }
}
