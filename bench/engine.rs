//! Times the engine alone: one node, no sockets, and a disk that completes every write at once. It also times the
//! parts that all cores share. Run it with `cargo bench --features testing --bench engine` on an idle machine.
//!
//! The node compacts as it goes. Otherwise the time would be the kernel's, in finding new memory.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flotilla::api::{ClusterId, Member, MemberId, Op, Put, Request, Revision, Term, Txn};
use flotilla::engine::node::{self, Core, Host, Identity, Image, Node, Output, Settings, Shard, Ticket};
use flotilla::engine::order::Sequencer;
use flotilla::engine::types::{Moment, Position, ShardId};
use flotilla::testing::sim::disk::FakeDisk;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const KEYS: usize = 100_000;
const IN_FLIGHT_PER_CORE: usize = 256;
const REVISIONS_PER_COMPACTION: i64 = 100_000;
const WARM_UP: Duration = Duration::from_secs(1);
const MEASURED: Duration = Duration::from_secs(5);
const STEPS_MEASURED: Duration = Duration::from_millis(250);
const RUNS: usize = 3;
static VALUE: [u8; 256] = [7; 256];

/// The cores poll without pause, so none needs waking.
struct Polling;

impl Host for Polling {
    fn wake(&self, _: usize) {}

    fn unix_seconds(&self) -> u64 {
        0
    }

    fn unix_micros(&self) -> u64 {
        0
    }

    fn entropy(&self) -> [u8; 32] {
        std::array::from_fn(|_| fastrand::u8(..))
    }
}

#[derive(Clone, Copy)]
struct Load {
    /// Several nodes have nothing to do with each other, and so show what the machine's cores can do side by side.
    nodes: usize,
    /// Of each node.
    cores: usize,
    shards: usize,
    /// Each core is given only the keys of its own shards.
    is_routed: bool,
    /// More than one makes a transaction, over as many shards as there are.
    keys_per_request: usize,
}

fn request(keys: &[Bytes], load: Load, rng: &mut fastrand::Rng) -> Request {
    let put = |key: &Bytes| Op::Put(Put { key: key.clone(), value: Bytes::from_static(&VALUE), ..Put::default() });
    Request::Kv(match &keys[rng.usize(..keys.len() - load.keys_per_request)..][..load.keys_per_request] {
        [key] => put(key),
        several => Op::Txn(Txn { success: several.iter().map(put).collect(), ..Txn::default() }),
    })
}

/// The core's keys, with neighbours on different shards.
fn keys_for(node: &Node, core: usize, load: Load) -> Vec<Bytes> {
    let mut candidates = (0..).map(|number| format!("key-{number:012}"));
    let mut key_on = |shard| candidates.find(|key| ShardId::of_key(key.as_bytes(), load.shards) == shard);
    let shards = (0..KEYS).map(|at| ShardId((at % load.shards) as u8));
    let keys = shards.filter_map(|shard| Some((shard, key_on(shard)?)));
    let own = keys.filter(|(shard, _)| !load.is_routed || node.identity().owner_of(*shard) == core);
    own.map(|(_, key)| Bytes::from_static(key.leak().as_bytes())).collect()
}

/// Returns how many requests were answered in the measured time.
fn drive(node: &Arc<Node>, index: usize, shards: Vec<Shard>, load: Load, start: &Barrier, stop: &AtomicBool) -> u64 {
    let keys = keys_for(node, index, load);
    let mut core = Core::new(node.clone(), index, shards, Moment(0), index as u64);
    let (mut rng, mut outputs) = (fastrand::Rng::with_seed(index as u64), Vec::new());
    let (mut in_flight, mut answered, mut compacted) = (0, 0, Revision(0));
    start.wait();
    let began = Instant::now();
    while !stop.load(Ordering::Relaxed) {
        let elapsed = began.elapsed();
        let now = Moment(0) + elapsed;
        let revision = node.header().revision;
        let compaction = (index == 0 && revision.0 >= compacted.0 + REVISIONS_PER_COMPACTION).then(|| {
            compacted = revision;
            Request::Compact { revision, physical: false }
        });
        let writes = (in_flight..IN_FLIGHT_PER_CORE).map(|_| request(&keys, load, &mut rng));
        let calls = writes.chain(compaction).inspect(|_| in_flight += 1).map(|request| (Ticket(0), request.into()));
        assert!(core.submit(now, calls).is_empty(), "a write waits for the disk");
        core.poll(now, &mut outputs);
        for output in outputs.drain(..) {
            match output {
                Output::Disk { shard, request } => core.handle_disk(shard, request.complete(Ok(()))),
                Output::Replies(answers) => {
                    assert!(answers.iter().all(|(_, outcome)| outcome.is_ok()), "every write succeeds");
                    in_flight -= answers.len();
                    answered += answers.len() as u64 * u64::from((WARM_UP..WARM_UP + MEASURED).contains(&elapsed));
                }
                _ => {}
            }
        }
        if elapsed >= WARM_UP + MEASURED {
            stop.store(true, Ordering::Relaxed);
        }
    }
    answered
}

/// Runs `work` on each of the first `count` cores, pinned, and adds up what it returns.
fn on_cores<T: Send>(inputs: Vec<T>, work: impl Fn(usize, T) -> u64 + Sync) -> u64 {
    let cpus = core_affinity::get_core_ids().expect("the core list is readable");
    std::thread::scope(|scope| {
        let spawn = |((index, input), cpu)| {
            let work = &work;
            scope.spawn(move || {
                assert!(core_affinity::set_for_current(cpu), "the thread is pinned");
                work(index, input)
            })
        };
        assert!(inputs.len() <= cpus.len(), "the machine has enough cores");
        let threads: Vec<_> = inputs.into_iter().enumerate().zip(cpus).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("no core panics")).sum()
    })
}

/// What each core of a new node is given: the node, its place there, and its shards.
fn new_cores(load: Load) -> Vec<(Arc<Node>, usize, Vec<Shard>)> {
    let (cluster, member) = (ClusterId(1), MemberId(1));
    let (name, client_urls) = Default::default();
    let identity = Identity { cluster, member, name, client_urls, shard_count: load.shards, core_count: load.cores };
    let node = Node::new(identity, Settings { quota_bytes: u64::MAX, ..Settings::default() }, Arc::new(Polling));
    let mut disk = FakeDisk::new(0);
    let image = Image::empty(load.shards, vec![Member { id: member, ..Member::default() }]);
    node::found(&mut disk, &image, Term(1)).expect("the fake disk works");
    let mut open = |shard| Shard::open(&node, ShardId(shard as u8), &mut disk, Moment(0)).expect("the fake disk works");
    let shards = (0..load.cores).map(|core| (core..load.shards).step_by(load.cores).map(&mut open).collect());
    shards.enumerate().map(|(index, shards)| (node.clone(), index, shards)).collect()
}

fn requests_per_second(load: Load) -> f64 {
    let cores: Vec<_> = (0..load.nodes).flat_map(|_| new_cores(load)).collect();
    let (start, stop) = (Barrier::new(cores.len()), AtomicBool::new(false));
    let answered = on_cores(cores, |_, (node, index, shards)| drive(&node, index, shards, load, &start, &stop));
    answered as f64 / MEASURED.as_secs_f64()
}

/// How often `cores` cores together can do `step` on one sequencer.
fn steps_per_second(cores: usize, shards: usize, step: impl Fn(&Sequencer) -> Position + Sync) -> f64 {
    let sequencer = Sequencer::new(Position::ORIGIN, shards);
    let steps = on_cores(vec![(); cores], |_, ()| {
        let began = Instant::now();
        let rounds = (0..).take_while(|_| began.elapsed() < STEPS_MEASURED);
        rounds.flat_map(|_| 0..1000).inspect(|_| _ = black_box(step(&sequencer))).count() as u64
    });
    steps as f64 / STEPS_MEASURED.as_secs_f64()
}

type Row<'a> = (&'a str, &'a dyn Fn() -> f64);

/// The rows take turns, since the machine's speed drifts. Each gain is over the first.
fn report(rows: &[Row]) {
    let is_chosen = |name: &str| std::env::args().skip(1).all(|word| word == "--bench" || name.contains(&word));
    let mut rows: Vec<_> = rows.iter().filter(|(name, _)| is_chosen(name)).map(|row| (row, Vec::new())).collect();
    for _ in 0..RUNS {
        rows.iter_mut().for_each(|((_, measure), rates)| rates.push(measure()));
    }
    let mut first = None;
    for ((name, _), mut rates) in rows {
        rates.sort_by(f64::total_cmp);
        let rate = rates[RUNS / 2];
        println!("| {name} | {:.2}M/s | {:.2}x |", rate / 1e6, rate / *first.get_or_insert(rate));
    }
}

fn main() {
    println!("| Work | Rate | Gain |\n| --- | --- | --- |");
    let put = |cores, shards, is_routed| Load { nodes: 1, cores, shards, is_routed, keys_per_request: 1 };
    let rate = |load| move || requests_per_second(load);
    report(&[
        ("put, 1 core, 1 shard", &rate(put(1, 1, false))),
        ("put, 1 core, 2 shards", &rate(put(1, 2, false))),
        ("put, 2 cores, 2 shards, each key on its owner", &rate(put(2, 2, true))),
        ("put, 2 cores, 2 shards, any key on any core", &rate(put(2, 2, false))),
        ("put, 2 separate nodes of 1 core and 1 shard", &rate(Load { nodes: 2, ..put(1, 1, false) })),
    ]);
    report(&[
        ("4 puts on 4 shards, 1 core", &rate(Load { keys_per_request: 4, ..put(1, 4, false) })),
        ("4 puts on 4 shards, 2 cores", &rate(Load { keys_per_request: 4, ..put(2, 4, false) })),
    ]);
    let take = |sequencer: &Sequencer| sequencer.take(std::iter::empty(), true);
    report(&[
        ("taking a number, 1 core", &|| steps_per_second(1, 1, take)),
        ("taking a number, 2 cores contending", &|| steps_per_second(2, 2, take)),
    ]);
    let scan = |sequencer: &Sequencer| {
        sequencer.raise_bound(ShardId(fastrand::u8(..32)), None);
        sequencer.committed()
    };
    report(&[("finding the frontier of 32 shards, 2 cores contending", &|| steps_per_second(2, 32, scan))]);
}
