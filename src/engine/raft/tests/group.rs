//! A group whose network and disks the test drives by hand.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;

use crate::api::{MemberId, Term};
use crate::engine::raft::{Action, Config, Message, Raft, Role};
use crate::engine::types::{Configuration, Entry, EntryId, LogIndex, LogWrite, Moment, RecoveredLog};

pub const HEARTBEAT: Duration = Duration::from_millis(10);

pub fn id(place: usize) -> MemberId {
    MemberId(place as u64 + 1)
}

pub fn configuration(voters: &[usize], learners: &[usize]) -> Configuration {
    let ids = |places: &[usize]| places.iter().copied().map(id).collect();
    Configuration { voters: ids(voters), learners: ids(learners) }
}

pub fn to_wire(message: &Message) -> Vec<u8> {
    let mut payloads = Vec::new();
    let mut wire = message.encode(b"frame".to_vec(), &mut payloads).split_off(b"frame".len());
    payloads.iter().for_each(|payload| wire.extend_from_slice(payload));
    wire
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub from: usize,
    pub to: usize,
    pub message: Message,
}

#[derive(Clone, Default)]
pub struct Disk {
    log: RecoveredLog,
    configuration_at_base: Configuration,
    checkpoint: Option<(EntryId, Configuration)>,
}

impl Disk {
    fn write(&mut self, write: LogWrite) {
        self.log.hard_state = write.hard_state;
        if let Some(base) = write.reset {
            (self.log.base, self.log.entries) = (base, Vec::new());
        }
        if let Some(first) = write.entries.first() {
            self.log.entries.retain(|entry| entry.id.index < first.id.index);
        }
        self.log.entries.extend(write.entries);
        self.log.commit = write.commit;
    }

    fn recover(&mut self) {
        let Some((base, configuration)) = self.checkpoint.clone() else { return };
        let holds_base = self.log.base == base || self.log.entries.iter().any(|entry| entry.id == base);
        self.log.entries.retain(|entry| holds_base && entry.id.index > base.index);
        self.log.commit = if holds_base { self.log.commit.max(base.index) } else { base.index };
        if self.log.hard_state.term < base.term {
            self.log.hard_state.term = base.term;
            self.log.hard_state.vote = None;
        }
        (self.log.base, self.configuration_at_base) = (base, configuration);
    }
}

pub struct Member {
    pub raft: Raft,
    pub disk: Disk,
    pub unsynced: VecDeque<LogWrite>,
    pub is_stalled: bool,
    pub is_isolated: bool,
    /// The actions other than sends and writes.
    pub events: Vec<Action>,
}

pub struct Group {
    pub members: Vec<Member>,
    pub network: VecDeque<Packet>,
    pub now: Moment,
    pub entries_sent: usize,
    pub rejections: usize,
    pub committed: Vec<Entry>,
    pub leaders: BTreeMap<Term, usize>,
}

fn start(place: usize, disk: &mut Disk, now: Moment) -> Raft {
    let config = Config {
        id: id(place),
        heartbeat: HEARTBEAT,
        quorum_timeout: 10 * HEARTBEAT,
        append_bytes_max: 200,
        in_flight_bytes_max: 1000,
        in_flight_appends_max: 4,
    };
    disk.recover();
    Raft::new(config, disk.log.clone(), disk.configuration_at_base.clone(), now)
}

impl Group {
    pub fn new(size: usize, configuration: &Configuration) -> Self {
        let member = |place| {
            let mut disk = Disk { configuration_at_base: configuration.clone(), ..Disk::default() };
            let raft = start(place, &mut disk, Moment(0));
            Member { raft, disk, unsynced: VecDeque::new(), is_stalled: false, is_isolated: false, events: Vec::new() }
        };
        Self {
            members: (0..size).map(member).collect(),
            network: VecDeque::new(),
            now: Moment(0),
            entries_sent: 0,
            rejections: 0,
            committed: Vec::new(),
            leaders: BTreeMap::new(),
        }
    }

    /// `size` members that the first one leads.
    pub fn led(size: usize, configuration: &Configuration) -> Self {
        let mut group = Self::new(size, configuration);
        group.campaign(0);
        group.beat(1);
        assert_eq!(group.raft(0).role(), Role::Leader);
        group
    }

    pub fn raft(&mut self, place: usize) -> &mut Raft {
        &mut self.members[place].raft
    }

    pub fn campaign(&mut self, place: usize) {
        let (now, term) = (self.now, self.raft(place).term().next());
        self.raft(place).campaign(now, term);
        self.settle();
    }

    pub fn propose(&mut self, place: usize, data: &'static str) -> EntryId {
        let id = self.raft(place).propose(Bytes::from(data)).expect("it leads");
        self.poll(place);
        id
    }

    pub fn restart(&mut self, place: usize) {
        let member = &mut self.members[place];
        member.unsynced.clear();
        member.events.clear();
        member.raft = start(place, &mut member.disk, self.now);
    }

    pub fn poll(&mut self, from: usize) {
        let mut actions = Vec::new();
        self.members[from].raft.poll(self.now, &mut actions);
        for action in actions {
            match action {
                Action::Send { to, message } => {
                    assert_eq!(Message::decode(to_wire(&message).into()).as_ref(), Ok(&message));
                    self.entries_sent += message.entries.len();
                    self.rejections += usize::from(matches!(message.body, crate::engine::raft::Body::Rejected { .. }));
                    self.network.push_back(Packet { from, to: to.0 as usize - 1, message });
                }
                Action::Persist(write) => self.members[from].unsynced.push_back(write),
                event => self.members[from].events.push(event),
            }
        }
        self.check(from);
    }

    /// One leader a term, and one committed entry at each index.
    pub fn check(&mut self, place: usize) {
        let raft = &self.members[place].raft;
        if raft.role() == Role::Leader {
            assert_eq!(*self.leaders.entry(raft.term()).or_insert(place), place, "two leaders in a term");
        }
        for index in raft.base().index.0 + 1..=raft.commit().0 {
            let entry = raft.entry(LogIndex(index)).expect("committed entries are held");
            match self.committed.get(index as usize - 1) {
                Some(committed) => assert_eq!(committed, entry, "two entries committed at an index"),
                None => self.committed.push(entry.clone()),
            }
        }
    }

    pub fn deliver(&mut self, Packet { from, to, message }: Packet) {
        if !self.members[from].is_isolated && !self.members[to].is_isolated {
            self.members[to].raft.handle_message(self.now, id(from), message);
        }
    }

    pub fn sync_one(&mut self, place: usize) -> bool {
        let member = &mut self.members[place];
        let Some(write) = member.unsynced.pop_front() else { return false };
        member.raft.handle_durable(write.id);
        member.disk.write(write);
        true
    }

    /// Gives `to` a checkpoint of what `from` has committed.
    pub fn install_snapshot(&mut self, from: usize, to: usize) {
        self.check(from);
        let source = &self.members[from].raft;
        let base = source.id_at(source.commit()).expect("the commit index is held");
        let configuration = source.configuration_at(base.index).clone();
        let target = &mut self.members[to];
        if base.index > target.raft.commit() {
            target.disk.checkpoint = Some((base, configuration.clone()));
            target.raft.restore(base, configuration);
        }
    }

    /// Delivers and syncs until nothing moves.
    pub fn settle(&mut self) {
        loop {
            let mut has_synced = false;
            for place in 0..self.members.len() {
                self.poll(place);
                has_synced |= !self.members[place].is_stalled && self.sync_one(place);
            }
            if !has_synced && self.network.is_empty() {
                return;
            }
            std::mem::take(&mut self.network).into_iter().for_each(|packet| self.deliver(packet));
        }
    }

    pub fn tick(&mut self) {
        self.now = self.now + HEARTBEAT;
        self.members.iter_mut().for_each(|member| member.raft.handle_tick(self.now));
    }

    pub fn beat(&mut self, count: usize) {
        for _ in 0..count {
            self.settle();
            self.tick();
            self.settle();
        }
    }
}
