//! One seeded run: clients under faults, then a healed majority that must make progress, then a whole cluster that
//! must agree. In a few runs a majority loses its data instead, and the rest must stop.

use std::time::Duration;

use fastrand::Rng;

use super::agenda::{Agenda, up_to};
use super::cluster::{Cluster, Crash, Setup};
use super::coverage::Coverage;
use super::nemesis::Nemesis;
use super::workload::{Mix, Workload, users};
use crate::engine::meta::Format;
use crate::engine::node::AutoCompaction;
use crate::engine::types::{Moment, ShardId, ShardSet};

const STORM: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// A digest of everything that happened.
    pub trace: u64,
    pub revisions: i64,
    pub elapsed: Duration,
    pub coverage: Coverage,
}

/// Runs one seed. It panics at the first broken promise.
pub fn run(seed: u64) -> Report {
    let mut rng = Rng::with_seed(seed);
    let (mut setup, mix) = (draw_setup(&mut rng), draw_mix(&mut rng));
    if mix.permissions {
        setup.users = users();
    }
    if let Some(bytes) = mix.memory_bytes {
        setup.limit_memory(bytes);
    } else if mix.quota {
        setup.settings.quota_bytes = rng.u64(4..96) << 10;
    }
    tracing::debug!(?setup, ?mix);
    let (mut cluster, mut workload) = (Cluster::new(setup), Workload::new(rng.fork(), mix));
    if rng.u8(..4) == 0 {
        cluster.network.delay = Duration::from_millis(rng.u64(..20));
        cluster.network.bytes_per_second = Some(50_000 << rng.u8(..6));
    }
    let loses_data = !mix.membership && rng.u8(..3) == 0;
    if loses_data && cluster.setup().nodes > 1 && rng.u8(..8) == 0 {
        storm(&mut cluster, &mut workload, loses_data, up_to(&mut rng, STORM), &mut rng);
        cluster.lose_majority();
    } else {
        storm(&mut cluster, &mut workload, loses_data, STORM, &mut rng);
        recover(&mut cluster, &mut workload, mix, loses_data, &mut rng);
    }
    let (trace, revisions, elapsed) = (cluster.trace(), cluster.history().revision().0, cluster.now() - Moment(0));
    Report { trace, revisions, elapsed, coverage: cluster.coverage }
}

fn recover(cluster: &mut Cluster, workload: &mut Workload, mix: Mix, loses_data: bool, rng: &mut Rng) {
    cluster.heal();
    if mix.quota {
        cluster.lift_quota();
    }
    if !mix.membership && !loses_data {
        let count = cluster.places().len();
        let left_down = rng.choose_multiple(0..count, count / 2);
        left_down.iter().for_each(|&place| cluster.crash(place, Crash::PowerLoss));
        cluster.insist_on_write(&left_down);
    }
    cluster.insist_on_write(&[]);
    if rng.u8(..32) == 0 {
        stall_primary(cluster, workload, rng);
    }
    cluster.insist("every retried call has an outcome", &[], |cluster| {
        workload.attend(cluster);
        workload.is_done()
    });
    cluster.converge();

    cluster.places().for_each(|place| cluster.crash(place, Crash::PowerLoss));
}

/// In the storm, some other fault nearly always deposes a stalled primary before it gives up by itself.
fn stall_primary(cluster: &mut Cluster, workload: &mut Workload, rng: &mut Rng) {
    const REQUESTS: u32 = 40;
    let Some(primary) = cluster.primary() else { return };
    let (shard, duration) = (rng.u8(..cluster.setup().shards as u8), cluster.setup().settings.stall_timeout() * 2);
    tracing::debug!(time = cluster.now().0, primary, shard, ?duration, "stall");
    cluster.stall_disk(primary, ShardSet::only(ShardId(shard)), duration);
    for _ in 0..REQUESTS {
        workload.act(cluster);
        cluster.run_for(duration / REQUESTS);
    }
}

fn draw_setup(rng: &mut Rng) -> Setup {
    let mut setup = Setup {
        nodes: [1, 3, 3, 3, 3, 5][rng.usize(..6)],
        shards: [1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7][rng.usize(..12)],
        cores_max: rng.usize(1..=3),
        format: if rng.u8(..4) == 0 { Format::V1 } else { Format::NEWEST },
        // Idle polls and heartbeats are most of what a run costs.
        tick: Duration::from_millis(40),
        poll_latency: Duration::from_micros(10 << rng.u8(..7)),
        network_latency: Duration::from_micros(100 << rng.u8(..6)),
        disk_latency: Duration::from_micros(100 << rng.u8(..7)),
        ..Setup::new(rng.u64(..))
    };
    setup.settings.heartbeat = Duration::from_millis(80);
    setup.settings.election_timeout = Duration::from_millis(320);
    setup.settings.request_timeout = Duration::from_millis(rng.u64(500..2000));
    setup.settings.hash_check_interval = Duration::from_millis(rng.u64(200..5000));
    // Results are crowded out. So are whole sessions, in the format that still recognizes a late first attempt then.
    let receipt_bytes_min = if setup.format == Format::V1 { 5120 } else { 1024 };
    setup.settings.limits.receipt_bytes_per_shard_max = receipt_bytes_min << rng.u8(..6);
    setup.settings.auto_compaction = (rng.u8(..8) == 0).then(|| AutoCompaction::Revisions(rng.i64(1..20)));
    setup
}

fn draw_mix(rng: &mut Rng) -> Mix {
    let memory_bytes = (rng.u8(..8) == 0).then(|| rng.usize(128..512) << 10);
    Mix {
        retries: rng.bool(),
        watches: rng.bool(),
        leases: rng.u8(..3) == 0,
        compaction: rng.u8(..3) != 0,
        membership: rng.u8(..3) == 0,
        handover: rng.u8(..3) == 0,
        permissions: rng.u8(..3) == 0,
        quota: rng.u8(..5) == 0 || memory_bytes.is_some(),
        memory_bytes,
    }
}

enum Step {
    /// Schedules a burst of requests, with perhaps a fault in its midst, and the next wave.
    Wave,
    Request,
    Fault,
    Upgrade(usize),
}

fn storm(cluster: &mut Cluster, workload: &mut Workload, loses_data: bool, length: Duration, rng: &mut Rng) {
    let mut nemesis = Nemesis::new(rng.fork(), loses_data);
    let (fault_percent, burst_max) = (rng.u8(10..60), rng.usize(4..20));
    let mut agenda = Agenda::default();
    agenda.schedule(Moment(0), Step::Wave);
    // Some upgrades fall due after the storm, so those runs stay on the old format.
    for place in cluster.places() {
        agenda.schedule(Moment(0) + up_to(rng, STORM * 9 / 8), Step::Upgrade(place));
    }
    while let Some((now, step)) = agenda.take_due(Moment(0) + length) {
        cluster.run_until(now);
        match step {
            Step::Request => workload.act(cluster),
            Step::Fault => nemesis.strike(cluster),
            Step::Upgrade(place) => cluster.upgrade(place),
            Step::Wave => {
                nemesis.mend(cluster);
                let length = (cluster.setup().network_latency + cluster.setup().disk_latency) * rng.u32(1..8);
                for _ in 0..rng.usize(..=burst_max) {
                    agenda.schedule(now + up_to(rng, length), Step::Request);
                }
                // A second fault may catch the cluster while it recovers from the first.
                let mut at = now;
                while rng.u8(..100) < fault_percent {
                    at = at + up_to(rng, 2 * length);
                    agenda.schedule(at, Step::Fault);
                }
                agenda.schedule(now + up_to(rng, STORM / 15), Step::Wave);
            }
        }
    }
}
