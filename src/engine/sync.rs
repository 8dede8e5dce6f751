//! The locks and atomics that cores share. The engine takes them from here, so that the `testing` feature can count
//! their uses. Without it they are the libraries' own types.

#[cfg(not(any(test, fuzzing, feature = "testing")))]
pub use {
    parking_lot::{Mutex, RwLock},
    portable_atomic::AtomicU128,
    std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize},
};

#[cfg(any(test, fuzzing, feature = "testing"))]
pub use self::counted::*;

/// Each type wraps the real one, and counts a use whenever a method is called through it.
#[cfg(any(test, fuzzing, feature = "testing"))]
mod counted {
    use std::cell::Cell;
    use std::ops::Deref;
    use std::sync::atomic::{self, Ordering};

    thread_local! {
        static LOCKS: Cell<u64> = const { Cell::new(0) };
        static ATOMIC_WRITES: Cell<u64> = const { Cell::new(0) };
        static ATOMIC_READS: Cell<u64> = const { Cell::new(0) };
    }

    /// This thread's locks, atomic writes and atomic reads, since this was last asked.
    pub fn take_uses() -> [u64; 3] {
        [LOCKS.take(), ATOMIC_WRITES.take(), ATOMIC_READS.take()]
    }

    macro_rules! counted {
        ($name:ident $(<$generic:ident>)?, $real:ty, $value:ty, $uses:ident) => {
            #[derive(Debug, Default)]
            pub struct $name$(<$generic>)?($real);

            impl$(<$generic>)? $name$(<$generic>)? {
                pub const fn new(value: $value) -> Self {
                    Self(<$real>::new(value))
                }
            }

            impl$(<$generic>)? Deref for $name$(<$generic>)? {
                type Target = $real;

                fn deref(&self) -> &$real {
                    $uses.with(|uses| uses.set(uses.get() + 1));
                    &self.0
                }
            }
        };
        ($name:ident, $real:ty, $value:ty) => {
            counted!($name, $real, $value, ATOMIC_WRITES);

            impl $name {
                pub fn load(&self, order: Ordering) -> $value {
                    ATOMIC_READS.with(|uses| uses.set(uses.get() + 1));
                    self.0.load(order)
                }
            }
        };
    }

    counted!(Mutex<T>, parking_lot::Mutex<T>, T, LOCKS);
    counted!(RwLock<T>, parking_lot::RwLock<T>, T, LOCKS);
    counted!(AtomicBool, atomic::AtomicBool, bool);
    counted!(AtomicI64, atomic::AtomicI64, i64);
    counted!(AtomicU64, atomic::AtomicU64, u64);
    counted!(AtomicUsize, atomic::AtomicUsize, usize);
    counted!(AtomicU128, portable_atomic::AtomicU128, u128);
}
