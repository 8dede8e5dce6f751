//! From a configuration to a serving node.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, OnceLock};
use std::time::Duration;

use anyhow::Context;
use itertools::Itertools;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::allocator::AllocatorPolicy;
use super::clock::Doorbells;
use super::establish::{establish, restart_to_rebuild};
use super::executor::{self, Fleet};
use super::mail::{Arrival, ClientConnection, Letter, Mail};
use super::preflight::Cores;
use super::supervisor::Supervisor;
use super::{logging, preflight};
use crate::config::{Config, TlsOptions, default_shard_count, urls};
use crate::engine::account::Account;
use crate::engine::node::{Identity, Node};
use crate::metrics::Families;
use crate::runtime::disk::data_dir::DataDir;
use crate::runtime::disk::wal_dir::WalDir;
use crate::runtime::net::descriptors::Descriptors;
use crate::runtime::net::listen::{self, Listener};
use crate::runtime::net::semaphore::Semaphore;
use crate::runtime::net::socket;
use crate::runtime::net::tls::{CLIENT_PROTOCOLS, METRICS_PROTOCOLS, Tls};
use crate::runtime::peer::{Door, Gate};
use crate::serve::{MemoryPlan, Shared};

/// How long a client may be gone before its connection is closed.
const CLIENT_PATIENCE: Duration = Duration::from_secs(30);

/// Runs a node until it is stopped, removed from its cluster, or fails. The process must then exit: the executors
/// are not joined, since what they have acknowledged is already durable.
pub fn serve(config: Config) -> anyhow::Result<()> {
    let (data_dir, has_force_flag) = (config.data_dir.clone(), config.force_new_cluster);
    run(config).map_err(|error| restart_to_rebuild(error, &data_dir, has_force_flag))
}

fn run(mut config: Config) -> anyhow::Result<()> {
    abort_on_panic();
    logging::start(&config.log)?;
    config.notes.iter().for_each(|note| tracing::warn!("{note}"));
    let allocator = AllocatorPolicy::start(config.memory_bytes);
    preflight::probe_io_uring()?;
    let Cores { numbers: mut cpus, are_own } = preflight::choose_cores(&config.cores)?;

    // Nothing is founded until all else that can go wrong at a first start has gone right.
    let directory = DataDir::lock(&config.data_dir)?;
    let load = |options: Option<&TlsOptions>, protocols| options.map(|options| Tls::load(options.clone(), protocols));
    let client_tls = load(config.client_tls.as_ref(), CLIENT_PROTOCOLS).transpose()?;
    let has_secure_metrics = config.listen_metrics.iter().any(|address| address.is_tls);
    let metrics_tls = load(config.client_tls.as_ref().filter(|_| has_secure_metrics), METRICS_PROTOCOLS).transpose()?;
    let peer_tls = load(config.peer_tls.as_ref(), &[]).transpose()?;
    let (mut listeners, door) = (Listeners::bind(&config)?, Door::new(peer_tls.clone()));
    // With its ports bound, no other process here runs as the member at these URLs.
    let may_rebuild = config.founding.others().next().is_some() && !config.force_new_cluster;
    let is_own = |store: &Path| may_rebuild && directory.is_of_this_member(store, &config.founding);
    let wal_dir = WalDir::check(directory.store(), config.wal_dir.as_deref(), is_own)?;
    // It may wait long for its peers, and as a container's first process it would otherwise ignore these signals.
    let is_starting = Arc::new(AtomicBool::new(true));
    for signal in [SIGTERM, SIGINT] {
        signal_hook::flag::register_conditional_shutdown(signal, 0, is_starting.clone())?;
    }
    let new_shard_count = default_shard_count(cpus.len(), !config.cores.is_empty());
    let open_door = || listeners.accept_peers(&door, Descriptors::plan(1, 1, config.connections_max)?);
    let identity = establish(&directory, wal_dir.orphan(), &config, new_shard_count, &door, open_door)?;
    // A rebuilt member has a new store, which is in the data directory.
    WalDir::check(directory.store(), config.wal_dir.as_deref(), |_| false)?.settle()?;
    let shard_count = identity.shard_count;
    // A lone executor has no other to keep apart from, so it runs wherever there is room unless told where.
    let is_pinned = are_own && shard_count > 1 || !config.cores.is_empty();
    cpus.drain(..cpus.len().saturating_sub(shard_count));
    let descriptors = Descriptors::plan(shard_count, cpus.len(), config.connections_max)?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        name = config.founding.name,
        member = %identity.member(),
        cluster = %identity.cluster(),
        shards = shard_count,
        cores = ?cpus,
        is_pinned,
        data_dir = &*config.data_dir.to_string_lossy(),
        quota_bytes = config.settings.quota_bytes,
        connections_max = descriptors.clients,
        "starting"
    );

    let plan = MemoryPlan::new(config.memory_bytes, config.settings.quota_bytes, cpus.len());
    let account = Account::new(plan.divide(&mut config.settings.limits, shard_count));
    let doorbells = Doorbells::new(cpus.len());
    let (mail, letters, reports) = Mail::new(cpus.len());
    let (cluster, member, client_urls) = (identity.cluster(), identity.member(), urls(&config.advertise_client));
    let named =
        Identity { cluster, member, name: config.founding.name, client_urls, shard_count, core_count: cpus.len() };
    let mut settings = config.settings;
    settings.limits.fit_storage(shard_count, config.memory_bytes, directory.free_bytes()?);
    let node = Node::new(named, settings, doorbells.clone());
    let fleet = Arc::new(Fleet {
        gate: Gate::new(
            identity,
            urls(&config.founding.peer_urls),
            &directory,
            node.clone(),
            mail.clone(),
            peer_tls.clone(),
            config.checks_peer_address,
        )?,
        shared: Arc::new(Shared::new(node, config.limits, account)?),
        families: Families::new(),
        doorbells,
        mail,
        store: directory.store(),
        shard_count,
        watch_limits: config.watch_limits,
        client_cert_auth: config.client_cert_auth,
        opened: cpus.iter().map(|_| OnceLock::new()).collect(),
        all_open: Barrier::new(cpus.len()),
    });
    fleet.doorbells.start_clock(fleet.shared.node().settings().heartbeat)?;
    for (index, (cpu, letters)) in cpus.into_iter().zip(letters).enumerate() {
        executor::spawn(fleet.clone(), index, is_pinned.then_some(cpu), letters)?;
    }
    // The lock must outlast the executors.
    std::mem::forget(directory);

    let certificates = [&client_tls, &metrics_tls, &peer_tls].into_iter().flatten().cloned().collect();
    Supervisor::new(&fleet, allocator, certificates).run(&reports, || {
        is_starting.store(false, Ordering::Relaxed);
        door.lead_to(fleet.gate.clone());
        let gate = fleet.gate.clone();
        std::thread::Builder::new().name("witness".into()).spawn(move || gate.witness_peers())?;
        listeners.accept_peers(&door, descriptors)?;
        listeners.accept(&fleet, descriptors, [client_tls, metrics_tls])?;
        tracing::info!(
            clients = config.listen_client.iter().join(","),
            peers = config.listen_peer.iter().join(","),
            "listening"
        );
        Ok(())
    })
}

/// A panic would end only its own thread, and leave a node that serves with part of it gone.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

struct Listeners {
    clients: Vec<Listener>,
    metrics: Vec<Listener>,
    peers: Vec<Listener>,
}

impl Listeners {
    fn bind(config: &Config) -> anyhow::Result<Self> {
        Ok(Self {
            clients: listen::bind(&config.listen_client, "--listen-client-urls")?,
            metrics: listen::bind(&config.listen_metrics, "--listen-metrics-urls")?,
            peers: listen::bind(&config.listen_peer, "--listen-peer-urls")?,
        })
    }

    /// Does nothing the second time.
    fn accept_peers(&mut self, door: &Arc<Door>, descriptors: Descriptors) -> anyhow::Result<()> {
        let open = Semaphore::new("peer", descriptors.peers);
        for listener in self.peers.drain(..) {
            let door = door.clone();
            listener.accept_forever(open.clone(), move |socket, is_tls, permit| door.accept(socket, is_tls, permit))?;
        }
        Ok(())
    }

    fn accept(self, fleet: &Fleet, descriptors: Descriptors, tls: [Option<Arc<Tls>>; 2]) -> anyhow::Result<()> {
        let [client_tls, metrics_tls] = tls;
        let cores: Arc<[_]> = (0..fleet.mail.core_count()).map(|_| Semaphore::new("core", usize::MAX)).collect();
        // Probes have permits of their own, so that a node that is full of clients is not taken for dead.
        let clients = (self.clients, Semaphore::new("client", descriptors.clients), client_tls, false);
        for (listeners, open, tls, is_for_pages_only) in
            [clients, (self.metrics, Semaphore::new("metrics", descriptors.metrics), metrics_tls, true)]
        {
            for listener in listeners {
                let (mail, cores, tls) = (fleet.mail.clone(), cores.clone(), tls.clone().filter(|_| listener.is_tls));
                assert_eq!(tls.is_some(), listener.is_tls, "the configuration has TLS for every https listener");
                let give_to_emptiest_core = move |socket, is_tls, permit| {
                    let tls = tls.clone().filter(|_| is_tls);
                    let core = cores.iter().position_min_by_key(|open| open.taken()).expect("there is a core");
                    if let (Ok(()), Some(core_permit)) =
                        (socket::configure_for_client(&socket, CLIENT_PATIENCE), cores[core].try_acquire())
                    {
                        let permits = [permit, core_permit];
                        let arrival = Arrival::Accepted(socket);
                        mail.send(core, Letter::Client(ClientConnection { arrival, tls, is_for_pages_only, permits }));
                    }
                };
                listener.accept_forever(open.clone(), give_to_emptiest_core).context("can't start a thread")?;
            }
        }
        Ok(())
    }
}
