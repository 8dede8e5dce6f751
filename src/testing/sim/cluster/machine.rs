//! A disk, a clock, and the process that may be running on them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use slab::Slab;

use super::replies::Connection;
use crate::api::MemberId;
use crate::engine::account::Account;
use crate::engine::meta::Format;
use crate::engine::node::{Core, Halt, Host, Node};
use crate::engine::storage::DiskRequest;
use crate::engine::types::{Moment, Position};
use crate::engine::watch::Hub;
use crate::testing::sim::disk::FakeDisk;

const UNIX_SECONDS_AT_START: u64 = 1_800_000_000;

pub struct Machine {
    pub member: MemberId,
    /// The newest that it says it reads.
    pub format: Format,
    pub disk: FakeDisk,
    /// An error or a full disk has been arranged, so the node may stop with a storage error.
    pub is_disk_faulty: bool,
    pub has_been_sent_a_snapshot: bool,
    pub is_rolled_back: bool,
    /// What its peers may have seen it keep.
    pub kept_entries: u64,
    /// Present once its data is lost: the id that it asks to come back under.
    pub successor: Option<MemberId>,
    /// For each shard, when its disk requests complete again.
    pub stalled_until: Vec<Moment>,
    /// How far the monotonic clock is ahead of true time.
    pub clock_offset: Duration,
    /// Counts the starts of a process.
    pub life: u64,
    pub process: Option<Process>,
    /// When the last process ended.
    pub ended: Moment,
    pub halt: Option<Halt>,
}

impl Machine {
    pub fn new(member: MemberId, disk: FakeDisk, shard_count: usize) -> Self {
        Self {
            member,
            format: Format::NEWEST,
            disk,
            is_disk_faulty: false,
            has_been_sent_a_snapshot: false,
            is_rolled_back: false,
            kept_entries: 0,
            successor: None,
            stalled_until: vec![Moment(0); shard_count],
            clock_offset: Duration::ZERO,
            life: 0,
            process: None,
            ended: Moment(0),
            halt: None,
        }
    }
}

pub struct Process {
    pub node: Arc<Node>,
    pub host: Arc<FakeHost>,
    pub account: Arc<Account>,
    pub cores: Vec<Executor>,
    /// The requests in flight.
    pub disk_requests: Slab<DiskRequest>,
    /// The history's position when the process started. The node may serve nothing older.
    pub floor: Position,
    /// How far the node's exposed history has been checked.
    pub checked: Option<Position>,
}

pub struct Executor {
    pub core: Core,
    pub hub: Hub,
    pub connection: Connection,
    pub poll_at: Moment,
    pub busy_polls: u32,
    pub paused_until: Moment,
    pub halt: Option<Halt>,
}

pub struct FakeHost {
    /// One bit for each core that has been woken.
    woken: AtomicU64,
    unix_seconds: AtomicU64,
    rng: Mutex<Rng>,
}

impl FakeHost {
    pub fn new(rng: Rng) -> Self {
        Self { woken: AtomicU64::new(0), unix_seconds: AtomicU64::new(UNIX_SECONDS_AT_START), rng: Mutex::new(rng) }
    }

    pub fn set_time(&self, now: Moment) {
        self.unix_seconds.store(UNIX_SECONDS_AT_START + (now - Moment(0)).as_secs(), Relaxed);
    }

    pub fn take_woken(&self) -> u64 {
        self.woken.swap(0, Relaxed)
    }
}

impl Host for FakeHost {
    fn wake(&self, core: usize) {
        self.woken.fetch_or(1 << core, Relaxed);
    }

    fn unix_seconds(&self) -> u64 {
        self.unix_seconds.load(Relaxed)
    }

    fn unix_micros(&self) -> u64 {
        self.unix_seconds() * 1_000_000
    }

    fn entropy(&self) -> [u8; 32] {
        let mut entropy = [0; 32];
        self.rng.lock().fill(&mut entropy);
        entropy
    }
}
