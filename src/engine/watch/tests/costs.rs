//! What watches cost: work that doesn't grow with the cores, no long step, and memory within the account.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use itertools::Itertools;

use crate::api::{Revision, Span, WatchCreate, WatchNotice, WatchRequest};
use crate::engine::account::{Account, Class};
use crate::engine::mvcc::{Partition, Replica};
use crate::engine::types::{Caller, Moment, ShardId};
use crate::engine::watch::{Encoding, Events, Hub, Matcher, StreamId, WatchLimits};
use crate::testing::fixture::{Store, delete, put};

const SHARDS: usize = 4;
const STEP_WORK: usize = 50;

struct Node {
    store: Store,
    hubs: Vec<Hub>,
    account: Arc<Account>,
    now: Moment,
    wakes: Arc<AtomicUsize>,
}

/// Counts the locks on shards.
struct Counted<'a>(&'a Store, Cell<usize>);

impl Replica for Counted<'_> {
    fn shard_count(&self) -> usize {
        self.0.shard_count()
    }

    fn present(&self) -> Option<Revision> {
        self.0.present()
    }

    fn compacted(&self) -> Revision {
        self.0.compacted()
    }

    fn inspect(&self, shard: ShardId, visit: &mut dyn FnMut(&Partition)) {
        self.1.update(|count| count + 1);
        self.0.inspect(shard, visit);
    }
}

impl Node {
    fn new(core_count: usize, account_bytes: usize) -> Self {
        let (account, wakes) = (Account::new(account_bytes), Arc::<AtomicUsize>::default());
        let counted = wakes.clone();
        let matcher = Matcher::new(core_count, move |_| _ = counted.fetch_add(1, Relaxed));
        let limits = WatchLimits { step_work: STEP_WORK, ..WatchLimits::default() };
        let hubs = (0..core_count).map(|core| Hub::new(limits.clone(), matcher.clone(), core, account.clone(), 1));
        Self { store: Store::new(SHARDS), hubs: hubs.collect(), account, now: Moment(0), wakes }
    }

    fn watch(&mut self, core: usize, spans: impl IntoIterator<Item = Span>) -> StreamId {
        let stream = self.hubs[core].open();
        for span in spans {
            let create = WatchCreate { span, prev_kv: true, progress_notify: true, ..WatchCreate::default() };
            self.hubs[core].handle(&self.store, self.now, stream, WatchRequest::Create(create), &Caller::Anonymous);
            assert_eq!(self.hubs[core].next(stream).unwrap().notice, WatchNotice::Created);
        }
        stream
    }

    fn pump(&mut self, core: usize) -> bool {
        self.hubs[core].pump(&self.store, self.now, &mut Vec::new())
    }

    fn settle(&mut self) {
        while (0..self.hubs.len()).filter(|&core| self.pump(core)).count() > 0 {}
    }

    fn events(&mut self, core: usize, stream: StreamId) -> Events {
        match self.hubs[core].next(stream).unwrap().notice {
            WatchNotice::Events { events, .. } => events,
            notice => panic!("{notice:?}"),
        }
    }
}

#[test]
fn a_change_locks_each_shard_once_and_wakes_only_the_core_that_watches_it() {
    for core_count in [2, 4, 16] {
        let mut node = Node::new(core_count, 1 << 30);
        let streams = (0..core_count).map(|core| node.watch(core, [Span::key(format!("{core}"))])).collect_vec();
        node.store.run(put("1", "v"));
        let counted = Counted(&node.store, Cell::new(0));
        node.hubs.iter_mut().for_each(|hub| assert!(!hub.pump(&counted, Moment(0), &mut Vec::new())));
        assert_eq!((counted.1.get(), node.wakes.load(Relaxed)), (SHARDS, 1));
        assert_eq!(node.events(1, streams[1]).len(), 1);
    }
}

/// How often a put of 1,000 bytes is encoded for 4 watchers on each of 3 cores, and what the account then holds.
fn encodings_and_bytes(account_bytes: usize) -> (usize, usize) {
    let mut node = Node::new(3, account_bytes);
    let spans = [Span::key("k"), Span::key("k"), Span::prefix("k"), Span::all()];
    let streams = (0..3).map(|core| node.watch(core, spans.clone())).collect_vec();
    node.store.run(put("k", vec![7; 1000]));
    node.settle();
    let (count, before) = (Cell::new(0), node.account.held_bytes(Class::Events));
    let taken = (0..12).map(|number| node.events(number % 3, streams[number % 3])).collect_vec();
    for (events, encoding) in taken.iter().cartesian_product([Encoding::Native, Encoding::Protobuf, Encoding::Json]) {
        let encoder = events.encoder(encoding, |event| {
            count.update(|count| count + 1);
            event.kv.value().to_vec()
        });
        assert_eq!(*encoder.encoded(&events[0]), [7; 1000]);
    }
    let kept_bytes = node.account.held_bytes(Class::Events) - before;
    drop(taken);
    assert_eq!(node.account.held_bytes(Class::Events), 0);
    (count.get(), kept_bytes)
}

#[test]
fn an_event_is_encoded_once_for_each_encoding_on_all_cores_and_is_kept_only_within_the_account() {
    assert_eq!(encodings_and_bytes(1 << 30), (3, 3000));
    assert_eq!(encodings_and_bytes(28_000), (36, 0));
}

#[test]
fn many_watches_are_served_notified_and_freed_in_steps() {
    const WATCHES: usize = 40 * STEP_WORK;
    let mut node = Node::new(1, 1 << 30);
    let own_keys = (0..WATCHES / 2).map(|number| Span::key(format!("{number}")));
    let stream = node.watch(0, own_keys.interleave(vec![Span::key("k"); WATCHES / 2]));
    let take_in_steps = |node: &mut Node| {
        let mut total = 0;
        loop {
            let has_more = node.pump(0);
            let step = std::iter::from_fn(|| node.hubs[0].next(stream)).count();
            assert!(step <= 2 * STEP_WORK, "{step}");
            total += step;
            if !has_more {
                return total;
            }
        }
    };
    node.store.run(put("k", ""));
    assert_eq!(take_in_steps(&mut node), WATCHES / 2);
    node.now = node.now + Duration::from_secs(700);
    assert_eq!(take_in_steps(&mut node), WATCHES / 2);

    node.hubs[0].close(stream);
    node.store.run(put("k", ""));
    let mut counts = vec![node.hubs[0].watcher_count()];
    while node.pump(0) {
        counts.push(node.hubs[0].watcher_count());
    }
    assert_eq!(counts, (0..=40).rev().map(|steps| steps * STEP_WORK).collect_vec());
    assert_eq!(Class::ALL.map(|class| node.account.held_bytes(class)), [0; _]);
}

#[test]
fn a_large_batch_is_freed_in_steps() {
    let mut node = Node::new(1, 1 << 30);
    (0..40 * STEP_WORK).for_each(|number| _ = node.store.run(put(format!("{number}"), "")));
    let stream = node.watch(0, [Span::all()]);
    node.store.run(delete(Span::all()));
    node.settle();
    assert_eq!(node.events(0, stream).len(), 40 * STEP_WORK);
    assert!(std::iter::repeat_with(|| node.pump(0)).take_while(|&has_more| has_more).count() >= 9);
    assert_eq!(node.account.held_bytes(Class::Events), 0);
}

#[test]
fn a_stream_that_takes_nothing_is_evicted_only_while_memory_is_short() {
    let mut node = Node::new(1, 100_000);
    let [idle, quiet, reading] = ["k", "other", "k"].map(|key| node.watch(0, [Span::key(key)]));
    for (value_bytes, is_evicted) in [(10, false), (100_000, true)] {
        node.store.run(put("k", vec![7; value_bytes]));
        for _ in 0..3 {
            node.now = node.now + Duration::from_secs(1);
            node.settle();
            let response = node.hubs[0].next(reading).unwrap();
            node.hubs[0].put_back(reading, response);
        }
        assert_eq!([idle, quiet, reading].map(|id| node.hubs[0].is_evicted(id)), [is_evicted, false, false]);
        assert_eq!(node.events(0, reading)[0].event.kv.value().len(), value_bytes);
    }
    assert_eq!(node.account.held_bytes(Class::Events), 0);
}
