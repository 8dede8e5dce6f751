//! A member with no server behind it, for tests.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use bytes::Bytes;
use flotilla::api::{LeaseId, Revision, Span};

use super::{Connection, Dialer, ServerStatus, unsupported};
use crate::halt::Halt;
use crate::options::Task;
use crate::workload::Workload;

/// The workload of a command line.
pub fn workload(line: &str) -> Workload {
    let arguments = ["flotilla-loadgen"].into_iter().chain(line.split(' ')).map(Into::into);
    let Ok(Task::Measure(plan)) = Task::from_arguments(arguments) else { panic!("{line} measures nothing") };
    Workload::new(plan.options, plan.mix, Halt::default()).unwrap()
}

#[derive(Default)]
pub struct Fake {
    /// With `None` it never gives its status.
    pub primary: Cell<Option<u64>>,
    pub keys: RefCell<BTreeSet<Bytes>>,
}

impl Connection for Fake {
    async fn open(_: &Dialer, _: usize) -> anyhow::Result<Self> {
        unsupported("address")
    }

    async fn status(&self) -> anyhow::Result<ServerStatus> {
        let Some(primary) = self.primary.get() else { return std::future::pending().await };
        Ok(ServerStatus {
            version: String::new(),
            primary,
            is_primary: false,
            revision: Revision::default(),
            size_bytes: 0,
            quota_bytes: Some(1_000_000),
        })
    }

    async fn put(&self, _: Bytes, _: Bytes, _: LeaseId) -> anyhow::Result<()> {
        unsupported("values")
    }

    async fn put_all(&self, _: Vec<Bytes>, _: Bytes) -> anyhow::Result<Revision> {
        unsupported("values")
    }

    async fn get(&self, _: Bytes, _: bool) -> anyhow::Result<bool> {
        unsupported("values")
    }

    async fn delete(&self, span: Span) -> anyhow::Result<i64> {
        Ok(self.keys.borrow_mut().extract_if(.., |key| span.contains(key)).count() as i64)
    }
}
