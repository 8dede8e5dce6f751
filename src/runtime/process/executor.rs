//! One pinned executor: it recovers its shards, then runs their driver, its peer connections and its clients.
//!
//! Clients' tasks have a queue of their own. The scheduler runs one queue until it is empty or its time slice is
//! over, so the driver's turn comes after all the requests that were ready, and never later than one slice, however
//! many connections want the core.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Barrier, OnceLock};
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;
use glommio::{Latency, LocalExecutorBuilder, Placement, Shares};

use super::clients::serve_client;
use super::clock::{Doorbells, random_bytes};
use super::driver::Driver;
use super::mail::{Letter, Mail, Report};
use crate::config::available_memory_bytes;
use crate::engine::node::{Core, Shard};
use crate::engine::types::ShardId;
use crate::engine::watch;
use crate::metrics::{Families, Metrics};
use crate::runtime::disk::Disk;
use crate::runtime::disk::files::RealFiles;
use crate::runtime::peer::{Gate, Links};
use crate::serve::{Service, Shared};

/// The longest that tasks run before the executor submits and collects I/O.
const TIME_SLICE: Duration = Duration::from_micros(500);
const RING_DEPTH: usize = 256;

/// The deepest transaction is walked by recursion, with large frames in a debug build.
const STACK_BYTES: usize = 16 << 20;
/// An executor that is opening its shards has two read buffers, of up to a segment each. As many open at once as the
/// node has this much memory for, so that the buffers take an eighth of it at most.
const MEMORY_BYTES_PER_OPENER: u64 = 256 << 20;

/// What every executor is given.
pub struct Fleet {
    pub shared: Arc<Shared>,
    pub families: Arc<Families>,
    pub doorbells: Arc<Doorbells>,
    pub gate: Arc<Gate>,
    pub mail: Mail,
    pub store: PathBuf,
    pub shard_count: usize,
    pub watch_limits: watch::WatchLimits,
    pub client_cert_auth: bool,
    /// Set for each executor once its shards are open.
    pub opened: Vec<OnceLock<()>>,
    /// The engine wants every shard open before any core runs.
    pub all_open: Barrier,
}

/// Starts executor `index` on `cpu`. It runs until the process exits, and reports if it can't.
pub fn spawn(
    fleet: Arc<Fleet>,
    index: usize,
    cpu: Option<usize>,
    letters: UnboundedReceiver<Letter>,
) -> std::io::Result<()> {
    let run = move || {
        let made = make(cpu).with_context(|| format!("can't start executor {index}"));
        match made.and_then(|executor| Ok((executor, open_shards(&fleet, index)?))) {
            Ok((executor, shards)) => {
                fleet.opened[index].get_or_init(|| ());
                fleet.all_open.wait();
                fleet.doorbells.of(index).run(&executor, serve(&fleet, index, shards, letters));
            }
            Err(error) => fleet.mail.report(Report::Failed(error)),
        }
    };
    std::thread::Builder::new().name(format!("core-{index}")).stack_size(STACK_BYTES).spawn(run).map(drop)
}

/// An executor for this thread. The error says what to change.
pub fn make(cpu: Option<usize>) -> anyhow::Result<glommio::LocalExecutor> {
    let builder = LocalExecutorBuilder::new(cpu.map_or(Placement::Unbound, Placement::Fixed));
    let made = builder.preempt_timer(TIME_SLICE).ring_depth(RING_DEPTH).io_memory(0).make();
    made.map_err(|error| super::preflight::explain_io_uring(error.into()))
}

fn open_shards(fleet: &Fleet, index: usize) -> anyhow::Result<Vec<Shard>> {
    let openers_max = (available_memory_bytes() / MEMORY_BYTES_PER_OPENER).max(1) as usize;
    if let Some(earlier) = index.checked_sub(openers_max) {
        fleet.opened[earlier].wait();
    }
    let mut files = RealFiles::new(&fleet.store);
    let own = (index..fleet.shard_count).step_by(fleet.mail.core_count());
    let shards =
        own.map(|shard| Shard::open(fleet.shared.node(), ShardId(shard as u8), &mut files, fleet.shared.now()));
    shards.collect::<Result<_, _>>().with_context(|| format!("can't recover from {:?}", fleet.store))
}

async fn serve(fleet: &Fleet, index: usize, shards: Vec<Shard>, letters: UnboundedReceiver<Letter>) {
    let disk = match Disk::new(&fleet.store) {
        Ok(disk) => disk,
        Err(error) => {
            fleet.mail.report(Report::Failed(anyhow!("can't set up io_uring: {error}; see `flotilla doctor`")));
            // The clock holds this task's waker, so the task must last until the process exits.
            return std::future::pending().await;
        }
    };
    let clients = glommio::executor().create_task_queue(Shares::default(), Latency::NotImportant, "clients");
    let seed = || u64::from_le_bytes(random_bytes());
    let (matcher, account) = (fleet.shared.node().matcher(), fleet.shared.account().clone());
    let service = Service::new(
        fleet.shared.clone(),
        Core::new(fleet.shared.node().clone(), index, shards, fleet.shared.now(), seed()),
        watch::Hub::new(fleet.watch_limits.clone(), matcher, index, account, seed()),
        Metrics::new(fleet.families.clone(), index),
        Box::new(move |task| {
            drop(glommio::spawn_local_into(task, clients).expect("the queue is never removed").detach())
        }),
    );
    let links = Links::new(index, service.clone(), fleet.gate.clone());
    glommio::spawn_local(read_letters(
        letters,
        service.clone(),
        links.clone(),
        fleet.mail.clone(),
        fleet.client_cert_auth,
    ))
    .detach();
    fleet.mail.report(Report::Opened);
    Driver::new(service, links, fleet.doorbells.of(index), fleet.mail.clone(), &fleet.store, disk).run().await
}

async fn read_letters(
    mut letters: UnboundedReceiver<Letter>,
    service: Rc<Service>,
    links: Rc<Links>,
    mail: Mail,
    client_cert_auth: bool,
) {
    while let Some(letter) = letters.next().await {
        match letter {
            Letter::Client(connection) => {
                service.spawn(serve_client(service.clone(), mail.clone(), connection, client_cert_auth))
            }
            Letter::Accepted { peer, wire, permit } => {
                let receiving = links.clone().receive(peer, *wire);
                glommio::spawn_local(async move { (receiving.await, permit) }).detach();
            }
            Letter::Dialed { peer, lane, wire } => links.handle_dialed(peer, lane, wire.map(|wire| *wire)),
            Letter::Peers(peers) => links.set_peers(peers),
            Letter::Stop => {
                let service = service.clone();
                let stop = async move {
                    service.drain_clients().await;
                    service.feed(Core::stop);
                };
                glommio::spawn_local(stop).detach();
            }
        }
    }
}
