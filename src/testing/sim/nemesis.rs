//! The faults of a seeded run, and the operator who restarts what has stopped.

use std::time::Duration;

use fastrand::Rng;

use super::agenda::up_to;
use super::cluster::{Cluster, Crash, peer_urls};
use super::coverage::Path;
use super::network::{Cut, Noise};
use crate::engine::meta::Format;
use crate::engine::node::Lane;
use crate::engine::types::{Moment, ShardId, ShardSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Crash,
    CrashOfAll,
    /// Between two steps of whatever the disk is doing: a log write, a checkpoint or a snapshot's installation.
    CrashInDiskWork,
    CrashInRecovery,
    GracefulStop,
    Pause,
    PauseOfOneCore,
    ClockJump,
    DiskError,
    DiskFull,
    DiskStall,
    Isolation,
    /// Random links, each in one direction.
    Partition,
    /// One core's or one lane's connections, which leaves the shards' logs uneven.
    PartitionOfSomeConnections,
    ConnectionReset,
    Noise,
    /// Of an address in a minority that is fixed for the run, so that the rest can always rebuild it.
    Wipe,
    Damage,
}

impl Fault {
    const ALL: [Self; 16] = [
        Self::Crash,
        Self::CrashOfAll,
        Self::CrashInDiskWork,
        Self::CrashInRecovery,
        Self::GracefulStop,
        Self::Pause,
        Self::PauseOfOneCore,
        Self::ClockJump,
        Self::DiskError,
        Self::DiskFull,
        Self::DiskStall,
        Self::Isolation,
        Self::Partition,
        Self::PartitionOfSomeConnections,
        Self::ConnectionReset,
        Self::Noise,
    ];
}

pub struct Nemesis {
    rng: Rng,
    /// The kinds that this run has. With all of them at once, little would get far enough to go wrong.
    faults: Vec<Fault>,
    noise_until: Moment,
}

impl Nemesis {
    pub fn new(mut rng: Rng, loses_data: bool) -> Self {
        let count = rng.usize(2..10);
        let mut faults = rng.choose_multiple(Fault::ALL, count);
        faults.extend([Fault::Wipe, Fault::Damage].into_iter().filter(|_| loses_data));
        tracing::debug!(?faults);
        Self { rng, faults, noise_until: Moment(0) }
    }

    /// From an instant to a few election timeouts, and now and then past the stall timeout.
    pub fn duration(&mut self, cluster: &Cluster) -> Duration {
        let most = cluster.setup().settings.election_timeout
            * [3, 3, 30, 30, 150, 150, 300, 300, 900][self.rng.usize(..9)]
            / 100;
        up_to(&mut self.rng, most)
    }

    fn crash(&mut self) -> Crash {
        if self.rng.bool() { Crash::Kill } else { Crash::PowerLoss }
    }

    fn victim(&mut self, cluster: &mut Cluster) -> Option<usize> {
        cluster.member_places();
        let address = peer_urls(self.rng.choice(0..cluster.setup().nodes / 2)?);
        let meta = Some(cluster.history().meta()).filter(|meta| meta.format >= Format::V2)?;
        let member = meta.members.iter().find(|member| member.peer_urls == address)?;
        cluster.place_of(member.id).filter(|&place| !cluster.is_lost(place))
    }

    pub fn strike(&mut self, cluster: &mut Cluster) {
        let fault = self.faults[self.rng.usize(..self.faults.len())];
        let anywhere = self.rng.usize(cluster.places());
        let place = cluster.primary().filter(|_| self.rng.bool()).unwrap_or(anywhere);
        let duration = self.duration(cluster);
        tracing::debug!(time = cluster.now().0, ?fault, place, ?duration);
        let until = cluster.now() + duration;
        let cut = Cut { until, is_delay: self.rng.u8(..3) == 0, ..Cut::between(place, place) };
        match fault {
            Fault::Crash => cluster.crash(place, self.crash()),
            Fault::CrashOfAll => cluster.places().for_each(|place| cluster.crash(place, self.crash())),
            Fault::CrashInDiskWork => cluster.faulty_disk(place).crash_after(self.rng.u64(..60)),
            Fault::CrashInRecovery => {
                cluster.crash(place, self.crash());
                let operations = self.rng.u64(..25 * cluster.setup().shards as u64);
                cluster.faulty_disk(place).crash_after(operations);
                if cluster.start(place).is_err() {
                    cluster.coverage.note_if(true, Path::CrashInRecovery);
                    cluster.crash(place, self.crash());
                }
            }
            Fault::Wipe => self.victim(cluster).into_iter().for_each(|place| cluster.wipe(place)),
            Fault::Damage => self.victim(cluster).into_iter().for_each(|place| cluster.damage(place)),
            Fault::GracefulStop => cluster.stop(place),
            Fault::Pause => cluster.pause(place, duration),
            Fault::PauseOfOneCore => cluster.pause_one_core(place, duration),
            Fault::ClockJump => cluster.jump_clock(place, duration * self.rng.u32(1..8)),
            Fault::DiskError => cluster.faulty_disk(place).fail_after(self.rng.u64(..30)),
            Fault::DiskFull => {
                let disk = cluster.faulty_disk(place);
                disk.set_capacity(Some(disk.used_bytes()));
            }
            Fault::DiskStall => {
                let count = cluster.setup().shards;
                let one = ShardSet::only(ShardId(self.rng.u8(..count as u8)));
                cluster.stall_disk(place, if self.rng.u8(..4) == 0 { ShardSet::all(count) } else { one }, duration);
            }
            Fault::Isolation => cluster.places().for_each(|to| cluster.network.cut_both_ways(Cut { to, ..cut })),
            Fault::Partition => {
                for _ in 0..self.rng.usize(1..=2 * cluster.places().len()) {
                    let (from, to) = (self.rng.usize(cluster.places()), self.rng.usize(cluster.places()));
                    cluster.network.cut(Cut { from, to, ..cut });
                }
            }
            Fault::PartitionOfSomeConnections => {
                for to in cluster.places() {
                    let core = self.rng.bool().then(|| self.rng.usize(..cluster.setup().cores_max));
                    let lane = [Some(Lane::Bulk), Some(Lane::Bulk), Some(Lane::Control), None][self.rng.usize(..4)];
                    cluster.network.cut(Cut { to, core, lane, ..cut });
                }
            }
            Fault::ConnectionReset => {
                cluster.close_connections(anywhere, place);
                cluster.close_connections(place, anywhere);
            }
            Fault::Noise => {
                let mut percent = || self.rng.u8(..30).saturating_sub(8);
                let (loss_percent, repeat_percent, straggle_percent) = (percent(), percent(), percent());
                let lateness_max = self.duration(cluster);
                cluster.network.noise = Noise { loss_percent, repeat_percent, straggle_percent, lateness_max };
                self.noise_until = until + duration;
            }
        }
    }

    /// Ends noise that has had its time, and starts some of the machines that are down.
    pub fn mend(&mut self, cluster: &mut Cluster) {
        if self.noise_until <= cluster.now() {
            cluster.network.noise = Noise::default();
        }
        for place in cluster.members_down() {
            if self.rng.u8(..3) == 0 {
                if self.rng.u8(..4) == 0 {
                    cluster.verify_salvage(place);
                }
                cluster.revive(place);
            }
        }
    }
}
