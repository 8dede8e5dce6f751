//! A client's thread does not survive a fork, so all that rests on it must know which process made it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

static FORKS: AtomicU64 = AtomicU64::new(0);

#[pyfunction]
pub fn note_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// Known by how many forks lie between the first process and it.
#[derive(Clone, Copy)]
pub struct Process(u64);

impl Process {
    pub fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    pub fn check(self) -> PyResult<()> {
        if self.0 != FORKS.load(Relaxed) {
            return Err(PyRuntimeError::new_err("the client was made before a fork: make another in this process"));
        }
        Ok(())
    }
}
