//! The one history that the nodes expose: each revision as the first node to expose it showed it.

use std::collections::BTreeMap;

use crate::api::{Event, KeyValue, LeaseId, Revision};
use crate::engine::meta::Meta;
use crate::engine::types::{Moment, Position, Seq};

/// How far the history had got at some instant.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub position: Position,
    pub compacted: Revision,
    /// True time plus every forward jump of any clock, which is the most that a lease timer may have counted.
    pub time: Moment,
}

#[derive(Clone, Copy, Debug)]
pub struct LeaseLife {
    pub born: Seq,
    /// The last position seen with the lease, and the first mark without it.
    pub died: Option<(Position, Mark)>,
}

pub struct History {
    position: Position,
    events: Vec<Event>,
    live: BTreeMap<Vec<u8>, KeyValue>,
    metas: BTreeMap<Seq, Meta>,
    /// The revision at each `seq` of `metas`.
    revisions: BTreeMap<Seq, Revision>,
    leases: BTreeMap<LeaseId, LeaseLife>,
}

impl History {
    pub fn new(meta: Meta) -> Self {
        let position = Position::ORIGIN;
        let metas = BTreeMap::from([(position.seq, meta)]);
        Self {
            position,
            events: Vec::new(),
            live: BTreeMap::new(),
            metas,
            revisions: BTreeMap::from([(position.seq, position.revision)]),
            leases: BTreeMap::new(),
        }
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn revision(&self) -> Revision {
        self.position.revision
    }

    pub fn meta(&self) -> &Meta {
        &self.metas[&self.position.seq]
    }

    /// The states that some node has exposed together with `revision`, newest first.
    pub fn metas_since(&self, revision: Revision) -> impl Iterator<Item = &Meta> {
        self.revisions.iter().rev().take_while(move |(_, at)| **at >= revision).map(|(seq, _)| &self.metas[seq])
    }

    pub fn mark(&self, time: Moment) -> Mark {
        Mark { position: self.position, compacted: self.meta().compacted, time }
    }

    pub fn lease(&self, id: LeaseId) -> Option<LeaseLife> {
        self.leases.get(&id).copied()
    }

    /// The events of the revisions `from..=to`.
    pub fn events(&self, from: Revision, to: Revision) -> &[Event] {
        let start = self.events.partition_point(|event| event.kv.mod_revision() < from);
        let later = &self.events[start..];
        &later[..later.partition_point(|event| event.kv.mod_revision() <= to)]
    }

    /// The keys as they are now.
    pub fn live(&self) -> impl Iterator<Item = &KeyValue> {
        self.live.values()
    }

    /// A node exposes `position`, with `changes` in the revisions since `from`. What is known must be the same, and
    /// what is new must follow it with no gap.
    pub fn observe(&mut self, time: Moment, position: Position, meta: Meta, from: Revision, changes: Vec<KeyValue>) {
        let (known, new) = changes.split_at(changes.partition_point(|kv| kv.mod_revision() <= self.revision()));
        let expected = self.events(from, position.revision).iter().map(|event| &event.kv);
        assert!(
            expected.clone().eq(known),
            "replicas differ in revisions {from} to {}:\n{known:#?}\nbut before\n{:#?}",
            position.revision,
            expected.collect::<Vec<_>>()
        );
        self.revisions.insert(position.seq, position.revision);
        if position.seq <= self.position.seq {
            assert!(position.revision <= self.revision(), "{position:?} contradicts {:?}", self.position);
            assert_eq!(*self.metas.entry(position.seq).or_insert_with(|| meta.clone()), meta, "replicas differ");
            return;
        }
        let before = self.position;
        new.iter().for_each(|kv| self.append(kv.clone()));
        assert_eq!(self.revision(), position.revision, "the exposed revision has no events");
        assert!(meta.compacted >= self.metas[&before.seq].compacted, "the compaction mark fell");
        self.position = position;
        self.metas.insert(position.seq, meta);
        self.observe_leases(before, time);
    }

    fn append(&mut self, kv: KeyValue) {
        let revision = kv.mod_revision();
        assert!(revision <= self.revision().next(), "revision {} is missing", self.revision().next());
        self.position.revision = revision;
        let prev_kv =
            if kv.is_deletion() { self.live.remove(kv.key()) } else { self.live.insert(kv.key().to_vec(), kv.clone()) };
        self.events.push(Event { kv, prev_kv });
    }

    fn observe_leases(&mut self, before: Position, time: Moment) {
        let (mark, leases) = (self.mark(time), &self.metas[&self.position.seq].leases);
        for (id, _) in leases.iter() {
            let life = self.leases.entry(id).or_insert(LeaseLife { born: mark.position.seq, died: None });
            assert!(life.died.is_none(), "lease {id} came back");
        }
        for (_, life) in self.leases.iter_mut().filter(|(id, _)| leases.get(**id).is_none()) {
            life.died.get_or_insert((before, mark));
        }
        let is_orphan = |kv: &&KeyValue| kv.lease() != LeaseId::NONE && leases.get(kv.lease()).is_none();
        assert_eq!(self.live.values().find(is_orphan), None, "a key outlived its lease");
    }
}
