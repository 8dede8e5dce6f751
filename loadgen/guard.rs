//! Watches the store beside the load: stops the run before the store is full, and compacts if asked to.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytesize::ByteSize;
use flotilla::api::{Error, Revision};
use futures::future::{Either, select, select_ok};
use tokio::time::{sleep, timeout};

use crate::backend::{Connection, ServerStatus};
use crate::clock::now_ns;
use crate::tally::Operation;
use crate::terminal::{harmless, say};
use crate::workload::Workload;

const QUOTA_PERCENT: u64 = 80;
/// No store grows faster, so looks that are spaced by it can't miss the room running out.
const GROWTH_BYTES_PER_SECOND_MAX: f64 = 4e9;
const LOOK_INTERVAL_MIN: Duration = Duration::from_millis(5);
const LOOK_INTERVAL_MAX: Duration = Duration::from_millis(250);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one connection may be silent before the next is asked too.
const HEDGE_DELAY: Duration = Duration::from_millis(100);
const COMPACTION_INTERVAL: Duration = Duration::from_secs(10);

pub struct Guard<'a, C> {
    workload: &'a Workload,
    connections: &'a [C],
    /// Whether the run adds anything to the store.
    grows: bool,
    /// Which connection is asked first: the one that answered last.
    turn: Cell<usize>,
    latest: RefCell<Option<ServerStatus>>,
    /// The last member that was seen to lead, and when each new one was noticed.
    primary: Cell<u64>,
    primary_changes_ns: RefCell<Vec<u64>>,
    compacted_at: Cell<Instant>,
    /// The smallest size since then.
    floor_bytes: Cell<u64>,
}

impl<'a, C: Connection> Guard<'a, C> {
    /// Takes a first look, which halts a run that has no room.
    pub async fn new(workload: &'a Workload, connections: &'a [C], grows: bool) -> anyhow::Result<Self> {
        let guard = Self {
            workload,
            connections,
            grows,
            turn: Cell::new(0),
            latest: RefCell::default(),
            primary: Cell::new(0),
            primary_changes_ns: RefCell::default(),
            compacted_at: Cell::new(Instant::now()),
            floor_bytes: Cell::new(u64::MAX),
        };
        let care = &workload.options.care;
        match guard.status().await {
            Ok(status) if care.compact && guard.is_full(&status) => {
                guard.compact_all().await?;
                guard.note(guard.status().await?);
            }
            Ok(status) => guard.note(status),
            Err(error) if care.compact || care.size_limit.is_some() => {
                return Err(error.context("can't read the store's status"));
            }
            Err(error) => say(format_args!("can't read the store's size, so the run may fill it: {error:#}")),
        }
        workload.halt.check()?;
        Ok(guard)
    }

    /// Keeps watch until `work` is done.
    pub async fn beside<T>(&self, work: impl Future<Output = T>) -> T {
        match select(pin!(work), pin!(self.watch())).await {
            Either::Left((done, _)) => done,
            Either::Right((never, _)) => match never {},
        }
    }

    pub fn server_version(&self) -> Option<String> {
        self.latest.borrow().as_ref().map(|status| harmless(&status.version))
    }

    pub fn size_bytes(&self) -> Option<u64> {
        self.latest.borrow().as_ref().map(|status| status.size_bytes)
    }

    /// Looks once more, since the primary may have changed after the last look.
    pub async fn take_primary_changes_ns(&self) -> Vec<u64> {
        if let Ok(status) = self.status().await {
            self.note_primary(&status);
        }
        self.primary_changes_ns.take()
    }

    /// Returns when all history is gone.
    pub async fn compact_all(&self) -> anyhow::Result<()> {
        self.compact(self.status().await?.revision, true).await
    }

    async fn compact(&self, revision: Revision, physical: bool) -> anyhow::Result<()> {
        match self.connection().compact(revision, physical).await {
            Err(error) if error.to_string().contains(&Error::Compacted.to_string()) => Ok(()),
            outcome => outcome.context("can't compact"),
        }
    }

    fn connection(&self) -> &C {
        &self.connections[self.turn.get()]
    }

    /// Waiting for a dead member would hide both the failover and the store's growth.
    async fn status(&self) -> anyhow::Result<ServerStatus> {
        let (first, count) = (self.turn.get(), self.connections.len());
        let ask = async |place: usize| {
            sleep(HEDGE_DELAY * place as u32).await;
            let turn = (first + place) % count;
            self.connections[turn].status().await.inspect(|_| self.turn.set(turn))
        };
        Ok(timeout(REQUEST_TIMEOUT, select_ok((0..count).map(|place| Box::pin(ask(place))))).await??.0)
    }

    /// Requests that are in flight when the run stops still land.
    fn limit_bytes(&self, status: &ServerStatus) -> Option<u64> {
        let options = &self.workload.options;
        let values = if self.workload.mix.has_any(&[Operation::Txn]) { options.shape.txn_keys } else { 1 };
        let in_flight_bytes = (options.load.in_flight * values) as u64 * *options.data.value_size.end() as u64;
        let below = |quota: u64| (quota / 100 * QUOTA_PERCENT).min(quota - in_flight_bytes.min(quota / 2));
        options.care.size_limit.or(status.quota_bytes.map(below))
    }

    fn is_full(&self, status: &ServerStatus) -> bool {
        self.grows && self.limit_bytes(status).is_some_and(|limit| status.size_bytes >= limit)
    }

    fn note(&self, status: ServerStatus) {
        if self.is_full(&status) {
            let (size, limit) = (ByteSize(status.size_bytes), ByteSize(self.limit_bytes(&status).unwrap_or(0)));
            let has_history = !self.workload.options.care.compact && status.revision != Revision::default();
            let remedy = if has_history { "pass --compact to discard its history" } else { "write less" };
            let reason = format!("the store holds {size}, and the limit is {limit}: {remedy}, or set --size-limit");
            self.workload.halt.fail(reason);
        }
        self.note_primary(&status);
        self.floor_bytes.update(|floor| floor.min(status.size_bytes));
        self.latest.replace(Some(status));
    }

    fn note_primary(&self, status: &ServerStatus) {
        if status.primary != 0 && ![0, status.primary].contains(&self.primary.replace(status.primary)) {
            say(format_args!("member {:x} is the new primary", status.primary));
            self.primary_changes_ns.borrow_mut().push(now_ns());
        }
    }

    fn look_interval(&self) -> Duration {
        let room = |status: &ServerStatus| Some(self.limit_bytes(status)?.saturating_sub(status.size_bytes));
        let room_bytes = self.latest.borrow().as_ref().filter(|_| self.grows).and_then(room).unwrap_or(u64::MAX);
        let shortest = Duration::from_secs_f64(room_bytes as f64 / GROWTH_BYTES_PER_SECOND_MAX);
        shortest.clamp(LOOK_INTERVAL_MIN, LOOK_INTERVAL_MAX)
    }

    /// By the clock, or sooner when half of the room has gone.
    fn is_compaction_due(&self, status: &ServerStatus) -> bool {
        let is_tight = |limit: u64| status.size_bytes > self.floor_bytes.get().midpoint(limit);
        self.workload.options.care.compact
            && (self.compacted_at.get().elapsed() >= COMPACTION_INTERVAL
                || self.limit_bytes(status).is_some_and(is_tight))
    }

    async fn watch(&self) -> std::convert::Infallible {
        loop {
            sleep(self.look_interval()).await;
            // The load reports a server that is down.
            let Ok(status) = self.status().await else { continue };
            // The revision of the look before spares the lists and watchers that are a moment behind.
            let earlier = self.latest.borrow().as_ref().map(|earlier| earlier.revision);
            let (due, size_bytes) = (earlier.filter(|_| self.is_compaction_due(&status)), status.size_bytes);
            self.note(status);
            if let Some(revision) = due {
                self.compacted_at.set(Instant::now());
                self.floor_bytes.set(size_bytes);
                if let Ok(Err(error)) = timeout(REQUEST_TIMEOUT, self.compact(revision, false)).await {
                    say(format_args!("{error:#}"));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::fake::{Fake, workload};
    use crate::worker::event_loop;

    #[test]
    fn a_new_primary_is_seen_at_the_last_moment_and_past_a_dead_member() {
        let (workload, members) = (workload("put"), [Fake::default(), Fake::default()]);
        event_loop().unwrap().block_on(async {
            members[0].primary.set(Some(1));
            let guard = Guard::new(&workload, &members, false).await.unwrap();
            assert!(guard.take_primary_changes_ns().await.is_empty());
            members[0].primary.set(None);
            members[1].primary.set(Some(2));
            assert_eq!(guard.take_primary_changes_ns().await.len(), 1);
        });
    }

    #[test]
    fn room_is_left_for_every_value_in_flight() {
        let members = [Fake { primary: Some(1).into(), ..Fake::default() }];
        let limit_bytes = |line| {
            let workload = workload(line);
            let guard = event_loop().unwrap().block_on(Guard::new(&workload, &members, false)).unwrap();
            guard.limit_bytes(&guard.latest.take().unwrap()).unwrap()
        };
        assert_eq!(limit_bytes("put --in-flight 10 --value-size 10kB"), 800_000);
        assert_eq!(limit_bytes("txn --in-flight 10 --value-size 10kB --txn-keys 4 --keys 100"), 600_000);
    }
}
