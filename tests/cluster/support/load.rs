//! Puts, and transfers between accounts on different shards, with a check of all that the store acknowledged.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use bytes::Bytes;
use flotilla::api::{Add, KeyValue, Op, Put, Range, Request, Revision, Span, Txn, WatchCreate};
use flotilla::client::{Client, Config, Error, Wait};

use super::{Cluster, wait_until};

const ACCOUNTS: usize = 16;
const WRITERS: u64 = 2;
const WRITES_IN_FLIGHT: usize = 8;
const WRITES_PER_PROGRESS: usize = 100;
/// Bounds the history that a slow test has to check.
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(3);

#[derive(Default)]
struct Ledger {
    is_over: AtomicBool,
    /// The keys that each acknowledged write changed.
    acknowledged: Mutex<BTreeMap<Revision, Vec<Bytes>>>,
    failures: Mutex<Vec<Error>>,
}

/// It must be the only writer.
pub struct Load {
    /// The revision of its first write.
    first: Revision,
    ledger: Arc<Ledger>,
    writers: Vec<JoinHandle<()>>,
}

impl Load {
    pub fn start(config: &Config) -> Self {
        let ledger = Arc::<Ledger>::default();
        let before = Client::blocking(config.clone()).unwrap().execute(Range::new(Span::key("end"))).wait().unwrap();
        let writer = |seed| {
            let (client, ledger) = (Client::blocking(config.clone()).unwrap(), ledger.clone());
            std::thread::spawn(move || write_until_over(&client, &ledger, seed))
        };
        let load = Self { first: before.header.revision.next(), writers: (0..WRITERS).map(writer).collect(), ledger };
        load.wait_for_progress();
        load
    }

    /// Waits until more writes have been acknowledged than were in flight.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let count = || self.ledger.acknowledged.lock().unwrap().len();
        let goal = count() + WRITES_PER_PROGRESS;
        wait_until("writes are acknowledged", || {
            assert!(!self.writers.iter().any(JoinHandle::is_finished), "a writer has failed");
            count() >= goal
        });
    }

    /// Stops writing. On every node, the history must have no gap, no half of a transfer, and every acknowledged
    /// write at its revision.
    pub fn finish_and_check(mut self, cluster: &Cluster) {
        self.ledger.is_over.store(true, Ordering::Relaxed);
        self.writers.drain(..).for_each(|writer| writer.join().unwrap());
        let last = cluster.client().put("end", "").wait().unwrap();
        for node in &cluster.nodes {
            let client = node.client();
            assert_sum_holds(&client.list(Span::prefix("account/")).wait().unwrap());
            let history = history(&client, self.first, last);
            assert!(
                history.keys().map(|revision| revision.0).eq(self.first.0..=last.0),
                "{}'s revisions have a gap",
                node.name
            );
            assert!(history.values().all(|keys| keys.len() == if keys[0].starts_with(b"account/") { 2 } else { 1 }));
            for (revision, keys) in self.ledger.acknowledged.lock().unwrap().iter() {
                assert_eq!(history.get(revision), Some(keys), "{} at revision {revision}", node.name);
            }
        }
        cluster.assert_replicas_agree(last);
    }

    /// The same, and no request may have failed.
    pub fn finish_and_check_without_failure(self, cluster: &Cluster) {
        let ledger = self.ledger.clone();
        self.finish_and_check(cluster);
        assert_eq!(*ledger.failures.lock().unwrap(), []);
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.ledger.is_over.store(true, Ordering::Relaxed);
    }
}

fn write_until_over(client: &Client, ledger: &Ledger, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    while !ledger.is_over.load(Ordering::Relaxed) {
        let writes = std::iter::repeat_with(|| random_write(&mut random)).take(WRITES_IN_FLIGHT);
        let calls: Vec<_> = writes.map(|(op, keys)| (client.call(Request::Kv(op)), keys)).collect();
        let accounts = client.execute(Range { span: Span::prefix("account/"), ..Range::default() }).wait();
        accounts.iter().for_each(|accounts| assert_sum_holds(&accounts.kvs));
        ledger.failures.lock().unwrap().extend(accounts.err());
        for (call, keys) in calls {
            match call.wait() {
                Ok(reply) => assert_eq!(ledger.acknowledged.lock().unwrap().insert(reply.header.revision, keys), None),
                Err(Error::Refused(error)) => panic!("{error}"),
                Err(error) => ledger.failures.lock().unwrap().push(error),
            }
        }
        std::thread::sleep(PAUSE_BETWEEN_ROUNDS);
    }
}

fn random_write(random: &mut fastrand::Rng) -> (Op, Vec<Bytes>) {
    if random.bool() {
        let key = Bytes::from(format!("put/{}", random.u64(..)));
        return (Op::Put(Put { key: key.clone(), value: vec![7; 256].into(), ..Put::default() }), vec![key]);
    }
    let (from, amount) = (random.usize(..ACCOUNTS), random.i64(1..100));
    let keys =
        [from, (from + random.usize(1..ACCOUNTS)) % ACCOUNTS].map(|index| Bytes::from(format!("account/{index}")));
    let success =
        keys.iter().zip([-amount, amount]).map(|(key, delta)| Op::Add(Add { key: key.clone(), delta })).collect();
    (Op::Txn(Txn { success, ..Txn::default() }), keys.to_vec())
}

fn assert_sum_holds(accounts: &[KeyValue]) {
    let balance = |account: &KeyValue| str::from_utf8(account.value()).unwrap().parse::<i64>().unwrap();
    assert_eq!(accounts.iter().map(balance).sum::<i64>(), 0, "{accounts:?}");
}

fn history(client: &Client, first: Revision, last: Revision) -> BTreeMap<Revision, Vec<Bytes>> {
    let everything = WatchCreate { span: Span::all(), start_revision: first, ..WatchCreate::default() };
    let mut watch = client.watch_with(everything).wait().unwrap();
    let mut history = BTreeMap::<_, Vec<_>>::new();
    while history.last_key_value().is_none_or(|(revision, _)| *revision < last) {
        for event in watch.changes().wait().unwrap().events {
            history.entry(event.kv.mod_revision()).or_default().push(Bytes::copy_from_slice(event.kv.key()));
        }
    }
    history.split_off(&last.next());
    history
}
