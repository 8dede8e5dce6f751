//! Work with an end of its own: preparing the store, and the workloads that run once.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use fastrand::Rng;
use flotilla::api::{LeaseId, Span, WatchCreate};
use futures::future::try_join_all;
use tokio::time::sleep;

use super::{LEASE_TTL_SECONDS, Workload};
use crate::backend::{Change, Connection, Observer};
use crate::keys::{number_of, numbered};
use crate::options::Kind;
use crate::report::{Clocks, Report};
use crate::tally::Tally;

const FILL_BATCH_KEYS_MAX: usize = 32;
const FILL_BATCH_BYTES_MAX: usize = 128 << 10;
const FILLS_IN_FLIGHT: usize = 64;
const GRANTS_IN_FLIGHT: usize = 512;
/// Servers lengthen a shorter TTL, which would show as a late expiry.
const TTL_MIN: Duration = Duration::from_secs(2);
/// How long to wait for one more lease to expire.
const EXPIRY_SILENCE_MAX: Duration = Duration::from_secs(30);

/// Runs the workload if it is one that runs once.
pub async fn run_once<C: Connection>(workload: &Workload, connections: &[C]) -> anyhow::Result<Option<Report>> {
    let options = &workload.options;
    let start = Clocks::read(&options.server_pids)?;
    let tally = match options.workload {
        Kind::Fill => fill(workload, connections).await?,
        Kind::Delete => delete(workload, &connections[0]).await?,
        Kind::LeaseExpiry => expire(workload, connections).await?,
        _ => return Ok(None),
    };
    Ok(Some(Report::new(options, tally, &start, &Clocks::read(&options.server_pids)?)))
}

/// Calls `task` with each number below `count`, `in_flight` at a time, until one fails.
async fn for_each_number<C>(
    connections: &[C],
    count: usize,
    in_flight: usize,
    task: impl AsyncFn(&C, usize) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let task = &task;
    let lanes = connections.iter().cycle().take(in_flight).enumerate().map(async |(lane, connection)| {
        for number in (lane..count).step_by(in_flight) {
            task(connection, number).await?;
        }
        anyhow::Ok(())
    });
    try_join_all(lanes).await.map(drop)
}

/// Writes every key once, in small transactions.
pub async fn fill<C: Connection>(workload: &Workload, connections: &[C]) -> anyhow::Result<Tally> {
    let keys = &workload.keys;
    let pair_bytes = keys.key(0).len() + workload.options.data.value_size;
    let batch_keys = (FILL_BATCH_BYTES_MAX / pair_bytes).clamp(1, FILL_BATCH_KEYS_MAX);
    let tally = RefCell::new(Tally { ops: keys.count() as u64, ..Tally::default() });
    eprintln!("writing {} keys", keys.count());
    let write = async |connection: &C, batch: usize| {
        let numbers = batch * batch_keys..keys.count().min((batch + 1) * batch_keys);
        let batch = numbers.clone().map(|number| keys.key(number)).collect();
        let started = Instant::now();
        let revision = connection.put_all(batch, workload.values.pick(&mut Rng::new())).await?;
        tally.borrow_mut().record(started.elapsed());
        workload.revisions.get(numbers).into_iter().flatten().for_each(|seen| seen.store(revision.0, Relaxed));
        Ok(())
    };
    let batches = keys.count().div_ceil(batch_keys);
    for_each_number(connections, batches, FILLS_IN_FLIGHT, write).await.context("can't write the keys")?;
    Ok(tally.take())
}

pub async fn grant_leases<C: Connection>(connections: &[C], count: usize) -> anyhow::Result<Vec<LeaseId>> {
    let leases = RefCell::new(Vec::with_capacity(count));
    let grant = async |connection: &C, _| {
        let lease = connection.grant(LEASE_TTL_SECONDS).await?;
        leases.borrow_mut().push(lease);
        Ok(())
    };
    for_each_number(connections, count, GRANTS_IN_FLIGHT, grant).await.context("can't grant the leases")?;
    Ok(leases.take())
}

async fn delete(workload: &Workload, connection: &impl Connection) -> anyhow::Result<Tally> {
    let started = Instant::now();
    let deleted = connection.delete(workload.keys.span_from(0)).await?;
    let mut tally = Tally { ops: deleted.try_into()?, ..Tally::default() };
    tally.record(started.elapsed());
    Ok(tally)
}

/// Leases on their way to expiry, each with one key.
struct Expiry {
    /// The earliest that each may expire, until it has: its TTL after its grant was sent.
    due: Vec<Option<Instant>>,
    tally: Tally,
    last_news: Instant,
}

impl Observer for Rc<RefCell<Expiry>> {
    fn observe(&mut self, now: Instant, change: Change<'_>) {
        let expiry = &mut *self.borrow_mut();
        let Some(due) = number_of(change.key).and_then(|number| expiry.due.get_mut(number)?.take()) else { return };
        expiry.last_news = expiry.last_news.max(now);
        match now.checked_duration_since(due) {
            Some(delay) => {
                expiry.tally.ops += 1;
                expiry.tally.record(delay);
            }
            None => expiry.tally.fail(&anyhow!("a lease expired {:?} early", due - now)),
        }
    }

    fn fail(&mut self, error: &anyhow::Error) {
        self.borrow_mut().tally.fail(error);
    }
}

/// A TTL is in whole seconds, so the leases fall due within the second that follows the deadline.
async fn expire<C: Connection>(workload: &Workload, connections: &[C]) -> anyhow::Result<Tally> {
    let options = &workload.options;
    let count = options.shape.leases;
    let deadline = Instant::now() + options.load.duration;
    let prefix = Bytes::from(format!("{}leased/", options.data.prefix));
    let expiry = Rc::new(RefCell::new(Expiry { due: vec![None; count], tally: Tally::default(), last_news: deadline }));
    let deletions = WatchCreate { span: Span::prefix(prefix.clone()), no_puts: true, ..WatchCreate::default() };
    connections[0].watch(deletions, Box::new(Rc::clone(&expiry))).await?;

    let grant = async |connection: &C, number: usize| {
        let now = Instant::now();
        let ttl = Duration::from_secs_f64(deadline.saturating_duration_since(now).as_secs_f64().ceil());
        ensure!(ttl >= TTL_MIN, "--duration is too short to grant {count} leases before they are due");
        expiry.borrow_mut().due[number] = Some(now + ttl);
        let lease = connection.grant(ttl.as_secs().cast_signed()).await?;
        connection.put(numbered(&prefix, number), workload.values.pick(&mut Rng::new()), lease).await
    };
    for_each_number(connections, count, GRANTS_IN_FLIGHT, grant).await?;

    let pending = || expiry.borrow().due.iter().flatten().count();
    while pending() > 0 && expiry.borrow().last_news.elapsed() < EXPIRY_SILENCE_MAX {
        sleep(Duration::from_millis(200)).await;
    }
    let mut tally = std::mem::take(&mut expiry.borrow_mut().tally);
    let overdue = anyhow!("a lease did not expire");
    (0..pending()).for_each(|_| tally.fail(&overdue));
    Ok(tally)
}
