//! Work with an end of its own: preparing the store, and the workloads that run once.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use fastrand::Rng;
use flotilla::api::{Span, WatchCreate};
use futures::future::join_all;
use tokio::time::sleep;

use super::{LEASE_TTL_SECONDS, Workload};
use crate::backend::{Change, Connection, Observer};
use crate::clock::{SECOND_NS, nanoseconds, now_ns};
use crate::keys::{number_of, numbered};
use crate::options::Kind;
use crate::tally::{Operation, Tally};
use crate::terminal::say;

const FILL_BATCH_KEYS_MAX: usize = 32;
const FILL_BATCH_BYTES_MAX: usize = 128 << 10;
const FILLS_IN_FLIGHT: usize = 64;
pub(super) const REQUESTS_IN_FLIGHT: usize = 512;
/// Servers lengthen a shorter TTL, which would show as a late expiry.
const TTL_SECONDS_MIN: u64 = 2;
/// How long to wait for one more lease to expire.
const EXPIRY_SILENCE_NS_MAX: u64 = 30 * SECOND_NS;

impl Workload {
    /// Gives the store the leases that the workload expects, and the keys if it `fills`.
    pub async fn prepare<C: Connection>(&self, connections: &[C], fills: bool) -> anyhow::Result<()> {
        let shape = &self.options.shape;
        let renewed = if self.mix.has_any(&[Operation::LeaseKeepalive]) { shape.leases } else { 0 };
        grant_leases(self, connections, shape.idle_leases + renewed).await?;
        self.renewed.get_or_init(|| self.granted.lock()[shape.idle_leases..].to_vec());
        if fills {
            fill(self, connections).await?;
        }
        Ok(())
    }

    pub async fn run_once<C: Connection>(&self, connections: &[C]) -> anyhow::Result<Tally> {
        match self.options.workload {
            Kind::Fill => fill(self, connections).await,
            Kind::Delete => delete(self, &connections[0]).await,
            Kind::LeaseExpiry => expire(self, connections).await,
            _ => unreachable!("the others are sustained"),
        }
    }
}

/// Calls `task` with each number below `count`, `in_flight` at a time, until one fails. Those that are under way
/// then finish, so that what they made is known.
pub(super) async fn for_each_number<C>(
    connections: &[C],
    count: usize,
    in_flight: usize,
    task: impl AsyncFn(&C, usize) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let failure = OnceCell::new();
    let lane = async |(lane, connection)| {
        for number in (lane..count).step_by(in_flight).take_while(|_| failure.get().is_none()) {
            if let Err(error) = task(connection, number).await {
                failure.get_or_init(|| error);
            }
        }
    };
    join_all(connections.iter().cycle().take(in_flight).enumerate().map(lane)).await;
    failure.into_inner().map_or(Ok(()), Err)
}

/// Writes every key once, in small transactions.
async fn fill<C: Connection>(workload: &Workload, connections: &[C]) -> anyhow::Result<Tally> {
    let keys = &workload.keys;
    let pair_bytes = keys.key(0).len() + workload.options.data.value_size.end();
    let batch_keys = (FILL_BATCH_BYTES_MAX / pair_bytes).clamp(1, FILL_BATCH_KEYS_MAX);
    let tally = RefCell::new(Tally::default());
    say(format_args!("writing {} keys", keys.count()));
    let write = async |connection: &C, batch: usize| {
        workload.halt.check()?;
        let numbers = batch * batch_keys..keys.count().min((batch + 1) * batch_keys);
        let batch = numbers.clone().map(|number| keys.key(number)).collect();
        let started_ns = now_ns();
        let revision = connection.put_all(batch, workload.values.pick(&mut Rng::new())).await?;
        tally.borrow_mut().record(Operation::Fill, numbers.len() as u64, now_ns() - started_ns);
        workload.revisions.get(numbers).into_iter().flatten().for_each(|seen| seen.store(revision.0, Relaxed));
        Ok(())
    };
    let batches = keys.count().div_ceil(batch_keys);
    for_each_number(connections, batches, FILLS_IN_FLIGHT, write).await.context("can't write the keys")?;
    Ok(tally.take())
}

async fn grant_leases<C: Connection>(workload: &Workload, connections: &[C], count: usize) -> anyhow::Result<()> {
    let grant = async |connection: &C, _| {
        workload.halt.check()?;
        let lease = connection.grant(LEASE_TTL_SECONDS).await?;
        workload.granted.lock().push(lease);
        Ok(())
    };
    for_each_number(connections, count, REQUESTS_IN_FLIGHT, grant).await.context("can't grant the leases")
}

async fn delete(workload: &Workload, connection: &impl Connection) -> anyhow::Result<Tally> {
    let started_ns = now_ns();
    let deleted = connection.delete(workload.keys.span_from(0)).await?;
    let mut tally = Tally::default();
    tally.record(Operation::Delete, deleted.try_into()?, now_ns() - started_ns);
    Ok(tally)
}

/// Leases on their way to expiry, each with one key.
struct Expiry {
    /// The earliest that each may expire, until it has: its TTL after its grant was sent.
    due_ns: Vec<Option<u64>>,
    tally: Tally,
    last_news_ns: u64,
}

impl Observer for Rc<RefCell<Expiry>> {
    fn observe(&mut self, now_ns: u64, change: Change<'_>) {
        let expiry = &mut *self.borrow_mut();
        let due_ns = number_of(change.key).and_then(|number| expiry.due_ns.get_mut(number)?.take());
        let Some(due_ns) = due_ns else { return };
        expiry.last_news_ns = expiry.last_news_ns.max(now_ns);
        match now_ns.checked_sub(due_ns) {
            Some(delay_ns) => expiry.tally.record(Operation::Expiry, 1, delay_ns),
            None => {
                let error = anyhow!("a lease expired {:?} early", Duration::from_nanos(due_ns - now_ns));
                expiry.tally.fail(Operation::Expiry, &error);
            }
        }
    }

    fn fail(&mut self, error: &anyhow::Error) {
        self.borrow_mut().tally.fail(Operation::Expiry, error);
    }
}

/// A TTL is in whole seconds, so the leases fall due within the second that follows the deadline.
async fn expire<C: Connection>(workload: &Workload, connections: &[C]) -> anyhow::Result<Tally> {
    let options = &workload.options;
    let count = options.shape.leases;
    let deadline_ns = now_ns() + nanoseconds(options.load.duration);
    let prefix = Bytes::from(format!("{}leased/", options.data.prefix));
    let expiry = Expiry { due_ns: vec![None; count], tally: Tally::default(), last_news_ns: deadline_ns };
    let expiry = Rc::new(RefCell::new(expiry));
    let deletions = WatchCreate { span: Span::prefix(prefix.clone()), no_puts: true, ..WatchCreate::default() };
    connections[0].watch(deletions, Box::new(Rc::clone(&expiry))).await?;

    let idle_count = workload.granted.lock().len();
    let grant = async |connection: &C, number: usize| {
        workload.halt.check()?;
        let sent_ns = now_ns();
        let ttl_seconds = deadline_ns.saturating_sub(sent_ns).div_ceil(SECOND_NS);
        ensure!(ttl_seconds >= TTL_SECONDS_MIN, "--duration is too short to grant {count} leases before they are due");
        expiry.borrow_mut().due_ns[number] = Some(sent_ns + ttl_seconds * SECOND_NS);
        let lease = connection.grant(ttl_seconds.cast_signed()).await?;
        workload.granted.lock().push(lease);
        connection.put(numbered(&prefix, number), workload.values.pick(&mut Rng::new()), lease).await
    };
    for_each_number(connections, count, REQUESTS_IN_FLIGHT, grant).await?;

    let pending = || expiry.borrow().due_ns.iter().flatten().count();
    while pending() > 0 && now_ns() < expiry.borrow().last_news_ns + EXPIRY_SILENCE_NS_MAX {
        workload.halt.check()?;
        sleep(Duration::from_millis(200)).await;
    }
    if pending() == 0 {
        workload.granted.lock().truncate(idle_count);
    }
    let mut tally = std::mem::take(&mut expiry.borrow_mut().tally);
    let overdue = anyhow!("a lease did not expire");
    (0..pending()).for_each(|_| tally.fail(Operation::Expiry, &overdue));
    Ok(tally)
}
