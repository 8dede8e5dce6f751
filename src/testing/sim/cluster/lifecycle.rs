//! Processes start, join and end.

use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::machine::{Executor, FakeHost, Machine, Process};
use super::{Cluster, Input};
use crate::api::{ClusterId, Error, MemberId, Revision};
use crate::engine::account::Account;
use crate::engine::meta::Format;
use crate::engine::node::{Core, Halt, Identity, Node, Shard, Ticket};
use crate::engine::storage::{DiskRequest, FileName, ShardStorage, StorageError};
use crate::engine::types::{Moment, ShardId, ShardSet};
use crate::engine::watch::{self, Hub};
use crate::testing::sim::agenda::up_to;
use crate::testing::sim::coverage::Path;
use crate::testing::sim::disk::FakeDisk;

/// So small that memory is often short.
const ACCOUNT_BYTES: usize = 48 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crash {
    /// Peers see the connections close, and unsynced writes stay in the page cache.
    Kill,
    /// Peers notice nothing, and unsynced writes are lost or torn.
    PowerLoss,
}

impl Cluster {
    /// Starts a process on a machine that has none. Its clock starts from a new reading.
    pub fn start(&mut self, place: usize) -> Result<(), StorageError> {
        let shard_count = self.setup.shards;
        let core_count = self.rng.usize(1..=self.setup.cores_max.min(shard_count));
        tracing::debug!(time = self.now.0, place, core_count, "start");
        let machine = &mut self.machines[place];
        assert!(machine.process.is_none(), "one process runs on a machine");
        machine.life += 1;
        machine.halt = None;
        machine.clock_offset = up_to(&mut self.rng, Duration::from_secs(10));
        let now = self.now + machine.clock_offset;

        let identity = Identity {
            cluster: ClusterId(1),
            member: machine.member,
            name: format!("node{place}"),
            client_urls: vec![format!("http://node{place}:2379")],
            shard_count,
            core_count,
        };
        let host = Arc::new(FakeHost::new(self.rng.fork()));
        let node = Node::new(identity, self.setup.settings.clone(), host.clone());
        let mut owned: Vec<Vec<Shard>> = (0..core_count).map(|_| Vec::new()).collect();
        for id in ShardSet::all(shard_count).iter() {
            owned[id.index() % core_count].push(Shard::open(&node, id, &mut machine.disk, now)?);
        }
        assert!(machine.is_rolled_back || node.log_entries() >= machine.kept_entries, "node {place} seems rolled back");
        let account = Account::new(ACCOUNT_BYTES);
        let executor = |(index, shards)| Executor {
            core: Core::new(node.clone(), index, shards, now, self.rng.u64(..)),
            hub: Hub::new(watch::WatchLimits::tiny(), node.matcher(), index, account.clone(), self.rng.u64(..)),
            connection: Default::default(),
            poll_at: Moment(u64::MAX),
            busy_polls: 0,
            paused_until: Moment(0),
            halt: None,
        };
        let cores = owned.into_iter().enumerate().map(executor).collect();
        let floor = self.history.position();
        machine.process =
            Some(Process { node, host, account, cores, disk_requests: Slab::new(), floor, checked: None });
        self.cores(place).for_each(|address| self.poll_soon(address));
        self.shake_hands(place);
        self.check_memory(place);
        self.note_start_near_quota();
        Ok(())
    }

    /// From now on the machine says that it reads the newest format.
    pub fn upgrade(&mut self, place: usize) {
        let has_writes_of_old_format = self.history.revision() > Revision::FIRST;
        self.coverage.note_if(self.machines[place].format < Format::NEWEST && has_writes_of_old_format, Path::Upgrade);
        self.machines[place].format = Format::NEWEST;
        self.shake_hands(place);
    }

    /// The machine's process and every running one, itself too, tell each other what they read.
    fn shake_hands(&self, place: usize) {
        for (listener, speaker) in self.places().flat_map(|peer| [(place, peer), (peer, place)]) {
            if let (Some(node), Some(_)) = (self.node(listener), self.node(speaker)) {
                node.note_format_of(self.member(speaker), self.machines[speaker].format);
            }
        }
    }

    /// Makes an empty machine for a member that has been added, without starting it.
    pub(super) fn provision(&mut self, member: MemberId) -> usize {
        let mut disk = FakeDisk::new(self.rng.u64(..));
        for shard in (0..self.setup.shards).map(|shard| ShardId(shard as u8)) {
            ShardStorage::create(&mut disk, shard, None).expect("a new disk works");
        }
        self.coverage.note_if(true, Path::MemberJoined);
        self.machines.push(Machine::new(member, disk, self.setup.shards));
        self.machines.len() - 1
    }

    /// Ends the machine's process, if it has one. Power can fail without one too.
    pub fn crash(&mut self, place: usize, crash: Crash) {
        tracing::debug!(time = self.now.0, place, ?crash, "crash");
        let machine = &mut self.machines[place];
        let process = machine.process.take();
        for (_, request) in process.iter().flat_map(|process| &process.disk_requests) {
            machine.disk.interrupt(request);
        }
        if let Some(process) = &process {
            machine.kept_entries = machine.kept_entries.max(process.node.kept_entries());
            let is_writing = crash == Crash::PowerLoss && !process.disk_requests.is_empty();
            let is_partial = |(_, request): (_, &DiskRequest)| matches!(request.file, FileName::PartialCheckpoint(_));
            self.coverage.note_if(is_writing, Path::PowerLossInWrite);
            self.coverage.note_if(process.disk_requests.iter().any(is_partial), Path::CrashInCheckpoint);
            self.coverage.note_if(self.history.meta().members.departing().next().is_some(), Path::CrashInRemoval);
            self.coverage.collect(&process.node);
        }
        match crash {
            Crash::Kill => machine.disk.restart(),
            Crash::PowerLoss => machine.disk.power_loss(),
        }
        if process.is_none() {
            return;
        }
        self.machines[place].ended = self.now;
        self.detach_watchers(place);
        let orphans = self.unanswered.iter().filter(|(_, (at, _))| *at == place).map(|(ticket, _)| Ticket(*ticket));
        for ticket in orphans.collect::<Vec<_>>() {
            self.answer(ticket, Err(Error::ConnectionLost));
        }
        if crash == Crash::Kill {
            self.places().for_each(|peer| self.close_connections(peer, place));
        }
    }

    /// Asks the process to hand over and exit, as SIGTERM does.
    pub fn stop(&mut self, place: usize) {
        tracing::debug!(time = self.now.0, place, "stop");
        for address in self.cores(place) {
            let at = self.now + up_to(&mut self.rng, self.setup.poll_latency);
            self.schedule(at, address, Input::Stop);
        }
    }

    /// The process exits by itself.
    pub(super) fn exit(&mut self, place: usize, halt: Halt) {
        tracing::debug!(time = self.now.0, place, ?halt, "exit");
        let machine = &self.machines[place];
        match &halt {
            Halt::Storage(error) => assert!(machine.is_disk_faulty, "node {place} blames a working disk: {error}"),
            Halt::Removed => {
                assert!(
                    self.history.meta().members.get(machine.member).is_none(),
                    "node {place} left while it is listed"
                );
            }
            Halt::Unsound(why) => {
                assert!(machine.is_rolled_back, "node {place} is sound: {why}");
                self.await_replacement(place);
            }
            Halt::Stopped => {}
        }
        let path = match halt {
            Halt::Storage(_) => Path::StorageHalt,
            Halt::Removed => Path::MemberRemoved,
            Halt::Stopped | Halt::Unsound(_) => Path::GracefulStop,
        };
        self.coverage.note_if(true, path);
        self.crash(place, Crash::Kill);
        self.machines[place].halt = Some(halt);
    }
}
