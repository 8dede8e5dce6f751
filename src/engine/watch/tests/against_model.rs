//! Random writes, watches, compactions and slow readers. Each watch must get exactly the model's events.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use itertools::Itertools;

use crate::api::{Error, Event, LeaseId, Revision, WatchCreate, WatchId, WatchNotice, WatchRequest, WatchResponse};
use crate::engine::mvcc::{Replica, validate};
use crate::engine::types::{Caller, Moment};
use crate::engine::watch::{Hub, SharedEvent, StreamId, WatchLimits};
use crate::testing::fixture::{Generator, Store, lease_exists};
use crate::testing::model::Model;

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
    stream: StreamId,
    /// The hub said that there is something to take, and it has not all been taken.
    woken: bool,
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
}

impl Client {
    fn open(hub: &mut Hub) -> Self {
        Self {
            stream: hub.open(),
            woken: false,
            unanswered: VecDeque::new(),
            watches: BTreeMap::new(),
            overtaken: BTreeSet::new(),
        }
    }

    fn check(&mut self, response: WatchResponse<Rc<SharedEvent>>, model: &Model, coverage: &mut Coverage) {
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
    hub: Hub,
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
    }

    /// Starts holding writes back, or commits or undoes those held.
    fn hold_or_release(&mut self) {
        match self.store.held_at.take() {
            None => self.store.held_at = Some(self.store.newest),
            Some(held_at) if self.random.rng.bool() => {
                self.store.undo_above(held_at);
                self.model.move_to(held_at);
            }
            Some(_) => {}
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
            let mark = self.hub.cursor().map_or(mark, |cursor| cursor.min(mark));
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
        self.hub.handle(&self.store, self.now, self.clients[client].stream, request, &Caller::Anonymous);
    }

    fn pump(&mut self) -> bool {
        let (mut ready, lagging) = (Vec::new(), self.hub.lagging_count());
        let more = self.hub.pump(&self.store, self.now, &mut ready);
        self.clients.iter_mut().for_each(|client| client.woken |= ready.contains(&client.stream));
        self.coverage.fell_back += self.hub.lagging_count().saturating_sub(lagging);
        more
    }

    fn take(&mut self, client: usize, responses_max: usize) {
        let client = &mut self.clients[client];
        for _ in 0..if client.woken { responses_max } else { 0 } {
            let Some(response) = self.hub.next(client.stream) else {
                client.woken = false;
                return;
            };
            assert!(response.revision <= self.store.present().unwrap(), "an uncommitted revision was shown");
            client.check(response, &self.model, self.coverage);
        }
    }

    /// With only the wake-ups that the hub asks for, every watch must get all that it is owed.
    fn settle(&mut self) {
        loop {
            let more = self.pump();
            (0..self.clients.len()).for_each(|client| self.take(client, usize::MAX));
            if !more && !self.hub.has_work() {
                break;
            }
        }
        assert!(self.clients.iter().all(|client| client.unanswered.is_empty()));
        for watch in self.clients.iter().flat_map(|client| client.watches.values()) {
            assert_eq!(watch.owed(&self.model, self.present()), []);
        }
        assert_eq!((self.hub.lagging_count(), self.hub.buffered_bytes()), (0, 0));
    }

    fn step(&mut self) {
        let client = self.random.rng.usize(..self.clients.len());
        self.now.0 += 1000;
        match self.random.rng.u16(..400) {
            0 => self.settle(),
            1 => {
                self.hub.close(self.clients[client].stream);
                self.clients[client] = Client::open(&mut self.hub);
            }
            2..=4 => self.compact(),
            5..=12 => self.hold_or_release(),
            13..=45 => self.request(client),
            46..=120 => {
                // The first client is the slowest.
                let responses_max = self.random.rng.usize(..2 + 8 * client);
                self.take(client, responses_max);
            }
            121..=270 => drop(self.pump()),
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
        let mut hub = Hub::new(limits, seed);
        let clients = (0..3).map(|_| Client::open(&mut hub)).collect();
        let mut world = World {
            random: Generator::new(seed, 5 + seed as usize),
            model: Model::default(),
            store: Store::new([1, 2, 7][seed as usize % 3]),
            hub,
            now: Moment(0),
            clients,
            recent: Vec::new(),
            coverage: &mut coverage,
        };
        (0..1500).for_each(|_| world.step());
        world.settle();
        world.clients.iter().for_each(|client| world.hub.close(client.stream));
        assert_eq!((world.hub.cursor(), world.hub.audience.groups.len(), world.hub.timers.len()), (None, 0, 0));
    }
    let Coverage { fragments, compacted, requested_notices, timed_notices, fell_back } = coverage;
    assert!(
        [fragments, compacted, requested_notices, timed_notices, fell_back].iter().all(|&n| n > 20),
        "{coverage:?}"
    );
}
