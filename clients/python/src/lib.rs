//! The Rust client, as the Python package needs it. Every call gives a [`task::Task`], on which the package's blocking
//! classes wait and which its asyncio classes poll. No Rust thread ever touches Python.

mod client;
mod errors;
mod handles;
mod ops;
mod process;
mod results;
mod task;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::client::Core;
    #[pymodule_export]
    use crate::handles::{CacheCore, Feed, LeaseCore, LockCore};
    #[pymodule_export]
    use crate::ops::{Compare, Op, Span};
    #[pymodule_export]
    use crate::process::note_fork;
    #[pymodule_export]
    use crate::results::{CacheStatus, Changes, Event, KeyValue, OpResult};
    #[pymodule_export]
    use crate::task::{Doorbell, Task};
}
