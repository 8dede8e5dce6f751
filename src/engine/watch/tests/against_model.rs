//! Random writes, watches, compactions and slow readers. Each watch must get exactly the model's events.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use itertools::Itertools;

use crate::api::{Error, Event, LeaseId, Revision, WatchCreate, WatchId, WatchNotice, WatchRequest, WatchResponse};
use crate::engine::account::{Account, Class, Reservation};
use crate::engine::mvcc::{Replica, validate};
use crate::engine::types::{Caller, Moment};
use crate::engine::watch::{Events, Hub, Matcher, StreamId, WatchLimits};
use crate::testing::fixture::{Generator, Store, lease_exists};
use crate::testing::model::Model;

const SCARCE_BYTES: usize = 30_000;
const AMPLE_BYTES: usize = 1 << 30;

struct Watch {
    create: WatchCreate,
    /// Everything below has been received and checked.
    next: Revision,
    fragments: Vec<Event>,
}

impl Watch {
    fn owed(&self, model: &Model, through: Revision) -> Vec<Event> {
        let mut events = model.events(&self.create.span, self.next, through);
        events.retain(|event| if event.kv.is_deletion() { !self.create.no_deletes } else { !self.create.no_puts });
        events.iter_mut().filter(|_| !self.create.prev_kv).for_each(|event| event.prev_kv = None);
        events
    }

    fn check_events(&mut self, model: &Model) {
        let received = std::mem::take(&mut self.fragments);
        let through = received.last().unwrap().kv.mod_revision();
        let mut owed = self.owed(model, through);
        for (owed, received) in owed.iter_mut().zip(&received) {
            owed.prev_kv.take_if(|_| received.prev_kv.is_none() && owed.kv.mod_revision() <= model.compacted());
        }
        assert_eq!(received, owed);
        self.next = through.next();
    }

    fn check_progress(&mut self, model: &Model, revision: Revision) {
        assert!(revision >= self.create.start_revision && revision.next() >= self.next, "a notice went backwards");
        assert_eq!(self.owed(model, revision), [], "a notice overtook events");
        self.next = revision.next();
    }
}

struct Client {
    core: usize,
    stream: StreamId,
    /// The hub said that there is something to take, and it has not all been taken.
    woken: bool,
    may_be_refused: bool,
    unanswered: VecDeque<WatchCreate>,
    watches: BTreeMap<WatchId, Watch>,
    /// Ended by compaction. A cancel of each is still answered, once.
    overtaken: BTreeSet<WatchId>,
}

/// How often each rare path was reached.
#[derive(Debug, Default)]
struct Coverage {
    fragments: usize,
    compacted: usize,
    requested_notices: usize,
    timed_notices: usize,
    fell_back: usize,
    evicted: usize,
}

impl Client {
    fn open(hubs: &mut [Hub], core: usize) -> Self {
        Self {
            core,
            stream: hubs[core].open(),
            woken: false,
            may_be_refused: hubs[core].account.class_bytes_max() < AMPLE_BYTES / 2,
            unanswered: VecDeque::new(),
            watches: BTreeMap::new(),
            overtaken: BTreeSet::new(),
        }
    }

    fn check(&mut self, response: WatchResponse<Events>, model: &Model, coverage: &mut Coverage) {
        let WatchResponse { id, revision, notice } = response;
        match notice {
            WatchNotice::Created => {
                let create = self.unanswered.pop_front().unwrap();
                assert!(create.id.0 == 0 || create.id == id);
                self.overtaken.remove(&id);
                let next = if create.start_revision.0 == 0 { revision.next() } else { create.start_revision };
                assert!(self.watches.insert(id, Watch { create, next, fragments: Vec::new() }).is_none());
            }
            WatchNotice::Refused(error) => {
                let create = self.unanswered.pop_front().unwrap();
                assert!(match error {
                    Error::Compacted => create.start_revision.0 < 0,
                    Error::WatchRangeEmpty => create.span.is_empty(),
                    Error::TooManyRequests => self.may_be_refused,
                    _ => error == Error::DuplicateWatchId && self.watches.contains_key(&create.id),
                });
            }
            WatchNotice::Events { events, fragment } => {
                let watch = self.watches.get_mut(&id).unwrap();
                assert!(events.last().unwrap().event.kv.mod_revision() <= revision);
                assert!(watch.create.fragment || !fragment);
                watch.fragments.extend(events.iter().map(|shared| shared.event.clone()));
                coverage.fragments += usize::from(fragment);
                if !fragment {
                    watch.check_events(model);
                }
            }
            WatchNotice::Progress if id == WatchId::NONE => {
                self.watches.values_mut().for_each(|watch| watch.check_progress(model, revision));
                coverage.requested_notices += 1;
            }
            WatchNotice::Progress => {
                let watch = self.watches.get_mut(&id).unwrap();
                assert!(watch.create.progress_notify);
                watch.check_progress(model, revision);
                coverage.timed_notices += 1;
            }
            WatchNotice::Canceled if self.overtaken.remove(&id) => {}
            WatchNotice::Canceled => assert_eq!(self.watches.remove(&id).unwrap().fragments, []),
            WatchNotice::Compacted(mark) => {
                assert!(self.watches.remove(&id).unwrap().next < mark && mark <= model.compacted());
                self.overtaken.insert(id);
                coverage.compacted += 1;
            }
        }
    }
}

struct World<'a> {
    random: Generator,
    model: Model,
    store: Store,
    hubs: Vec<Hub>,
    /// What the node's other clients hold. In some runs it now and then takes all that it can.
    traffic: Reservation,
    /// The cores that have asked for a pump, or have been woken for one, a bit each.
    due: Arc<AtomicU64>,
    now: Moment,
    clients: Vec<Client>,
    /// Watches repeat these, so that they form groups.
    recent: Vec<WatchCreate>,
    coverage: &'a mut Coverage,
}

impl World<'_> {
    fn present(&self) -> Revision {
        self.store.present().unwrap()
    }

    fn wake(&self, core: usize) {
        self.due.fetch_or(1 << core, Relaxed);
    }

    /// Any one core may be the one that does, and no other hears of it.
    fn move_frontier(&mut self) {
        let core = self.random.rng.usize(..self.hubs.len());
        self.wake(core);
    }

    fn write(&mut self) {
        let op = self.random.op(2);
        if self.random.one_in(40) {
            self.model.delete_leased(LeaseId(1));
            self.store.revoke(LeaseId(1));
        } else {
            let expected = validate(&op, 128).and_then(|()| self.model.execute(&op, &lease_exists));
            assert_eq!(self.store.execute(&op), expected);
        }
        self.random.newest = self.present();
        self.move_frontier();
    }

    /// Starts holding writes back, or commits or undoes those held.
    fn hold_or_release(&mut self) {
        match self.store.held_at.take() {
            None => self.store.held_at = Some(self.store.newest),
            Some(held_at) if self.random.rng.bool() => {
                self.store.undo_above(held_at);
                self.model.move_to(held_at);
            }
            Some(_) => self.move_frontier(),
        }
    }

    /// Discarding respects the hub's cursor, but a snapshot does not.
    fn compact(&mut self) {
        let mark = Revision(self.random.rng.i64(self.model.compacted().0..=self.present().0));
        self.model.compact(mark);
        self.store.compacted = mark;
        if self.random.one_in(3) {
            self.store.compact(mark);
            self.store.reload(1000);
        } else {
            let mark = self.hubs[0].matcher.cursor().map_or(mark, |cursor| cursor.min(mark));
            for partition in &mut self.store.partitions {
                partition.discard_step(mark, self.random.rng.usize(..100));
            }
        }
    }

    fn create(&mut self) -> WatchCreate {
        let random = &mut self.random;
        let fresh = WatchCreate {
            span: random.span(),
            start_revision: random.revision(2),
            id: WatchId(if random.one_in(5) { random.rng.i64(0..8) } else { 0 }),
            prev_kv: random.rng.bool(),
            no_puts: random.one_in(8),
            no_deletes: random.one_in(8),
            progress_notify: random.rng.bool(),
            fragment: random.rng.bool(),
        };
        let repeated = random.rng.choice(self.recent.iter().rev().take(3).collect_vec()).cloned();
        self.recent.push(repeated.filter(|_| random.rng.bool()).unwrap_or(fresh));
        self.recent.last().unwrap().clone()
    }

    fn request(&mut self, client: usize) {
        let request = match self.random.rng.u8(..4) {
            0 => WatchRequest::Progress,
            1 => WatchRequest::Cancel(
                self.random.rng.choice(self.clients[client].watches.keys()).copied().unwrap_or_default(),
            ),
            _ => WatchRequest::Create(self.create()),
        };
        if let WatchRequest::Create(create) = &request {
            self.clients[client].unanswered.push_back(create.clone());
        }
        let core = self.clients[client].core;
        self.wake(core);
        self.hubs[core].handle(&self.store, self.now, self.clients[client].stream, request, &Caller::Anonymous);
    }

    fn pump(&mut self, core: usize) {
        let (mut ready, hub) = (Vec::new(), &mut self.hubs[core]);
        let lagging = hub.lagging_count();
        self.due.fetch_and(!(1 << core), Relaxed);
        self.due.fetch_or(u64::from(hub.pump(&self.store, self.now, &mut ready)) << core, Relaxed);
        self.clients
            .iter_mut()
            .for_each(|client| client.woken |= client.core == core && ready.contains(&client.stream));
        self.coverage.fell_back += hub.lagging_count().saturating_sub(lagging);
    }

    fn reopen(&mut self, client: usize) {
        let Client { core, stream, .. } = self.clients[client];
        self.hubs[core].close(stream);
        self.wake(core);
        self.clients[client] = Client::open(&mut self.hubs, core);
    }

    fn take(&mut self, client: usize, responses_max: usize) {
        let Client { core, stream, woken, .. } = self.clients[client];
        if woken && self.hubs[core].is_evicted(stream) {
            self.coverage.evicted += 1;
            return self.reopen(client);
        }
        let (client, hub) = (&mut self.clients[client], &mut self.hubs[core]);
        for _ in 0..if client.woken { responses_max } else { 0 } {
            let Some(response) = hub.next(client.stream) else {
                client.woken = false;
                return;
            };
            self.due.fetch_or(u64::from(hub.has_work()) << core, Relaxed);
            assert!(response.revision <= self.store.present().unwrap(), "an uncommitted revision was shown");
            client.check(response, &self.model, self.coverage);
        }
    }

    /// With only the wake-ups that the hub asks for, every watch must get all that it is owed.
    fn settle(&mut self) {
        self.traffic.set(0);
        loop {
            (0..self.clients.len()).for_each(|client| self.take(client, usize::MAX));
            // A hub that waits for memory is not woken: it finds out at its next tick.
            let is_due = |core: &usize| self.due.load(Relaxed) & 1 << core != 0 || self.hubs[*core].may_feed_starved();
            let due = (0..self.hubs.len()).filter(is_due).collect_vec();
            let Some(core) = self.random.rng.choice(due) else { break };
            self.pump(core);
        }
        assert!(self.clients.iter().all(|client| client.unanswered.is_empty()));
        for watch in self.clients.iter().flat_map(|client| client.watches.values()) {
            assert_eq!(watch.owed(&self.model, self.present()), []);
        }
        assert!(self.hubs.iter().all(|hub| hub.lagging_count() == 0));
        for hub in &mut self.hubs {
            while hub.release() {}
        }
        assert_eq!(self.hubs[0].account.held_bytes(Class::Events), 0);
    }

    fn step(&mut self) {
        let client = self.random.rng.usize(..self.clients.len());
        self.now.0 += 1000;
        match self.random.rng.u16(..400) {
            0 => self.settle(),
            1 => self.reopen(client),
            2..=4 => self.compact(),
            5..=12 => self.hold_or_release(),
            13..=45 => self.request(client),
            46..=120 => {
                // The first client is the slowest.
                let responses_max = self.random.rng.usize(..2 + 8 * client);
                self.take(client, responses_max);
            }
            121..=270 => self.pump(client % self.hubs.len()),
            271..=274 => self.traffic.set(if self.traffic.bytes() == 0 { SCARCE_BYTES } else { 0 }),
            _ => self.write(),
        }
    }
}

#[test]
fn every_watch_gets_the_events_of_the_model_once_and_in_order() {
    let mut coverage = Coverage::default();
    for seed in 0..48 {
        println!("seed {seed}");
        let limits = if seed % 4 == 0 { WatchLimits::default() } else { WatchLimits::tiny() };
        let (core_count, due) = (1 + seed as usize / 3 % 3, Arc::<AtomicU64>::default());
        let account = Account::new(if seed % 4 == 1 { SCARCE_BYTES } else { AMPLE_BYTES });
        let woken = due.clone();
        let matcher = Matcher::new(core_count, move |core| _ = woken.fetch_or(1 << core, Relaxed));
        let hub = |core| Hub::new(limits.clone(), matcher.clone(), core, account.clone(), seed);
        let mut hubs = (0..core_count).map(hub).collect_vec();
        let clients = (0..3).map(|client| Client::open(&mut hubs, client % core_count)).collect();
        let mut world = World {
            random: Generator::new(seed, 5 + seed as usize),
            model: Model::default(),
            store: Store::new([1, 2, 7][seed as usize % 3]),
            hubs,
            traffic: account.open(Class::Traffic),
            due,
            now: Moment(0),
            clients,
            recent: Vec::new(),
            coverage: &mut coverage,
        };
        (0..1500).for_each(|_| world.step());
        world.settle();
        (0..world.clients.len()).for_each(|client| world.reopen(client));
        world.settle();
        assert_eq!((matcher.cursor(), account.held_bytes(Class::Streams)), (None, 0));
        assert!(world.hubs.iter().all(|hub| hub.groups.is_empty() && hub.timers.is_empty() && hub.streams.len() <= 3));
    }
    let Coverage { fragments, compacted, requested_notices, timed_notices, fell_back, evicted } = coverage;
    assert!(evicted > 0);
    assert!(
        [fragments, compacted, requested_notices, timed_notices, fell_back].iter().all(|&n| n > 20),
        "{coverage:?}"
    );
}
