//! What the Rust client promises, against real nodes that die, freeze and restart.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use flotilla::api::{self, *};
use flotilla::client::{Client, Config, Credentials, Error, Wait};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, TryStreamExt};
use rustix::process::Signal;

use crate::support::{Cluster, Node, eventually, wait_until};

fn on_tokio<T>(config: Config, run: impl AsyncFnOnce(Client) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { run(Client::tokio(config)).await })
}

/// Work that goes on while the test does harm.
#[derive(Default)]
struct Work {
    is_over: AtomicBool,
    done: AtomicUsize,
}

impl Work {
    /// Runs `harm` beside `workers` threads, each of which must stop when the work is over.
    fn run(&self, workers: usize, worker: impl Fn() + Sync, harm: impl FnOnce()) {
        /// Ends the work when any of the threads ends, even by a panic.
        struct Ending<'a>(&'a Work);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.is_over.store(true, SeqCst);
            }
        }
        std::thread::scope(|scope| {
            for _ in 0..workers {
                scope.spawn(|| {
                    let _ending = Ending(self);
                    worker();
                });
            }
            let _ending = Ending(self);
            harm();
        });
    }

    fn goes_on(&self) -> bool {
        !self.is_over.load(SeqCst)
    }

    fn wait_for(&self, more: usize) {
        let goal = self.done.load(SeqCst) + more;
        wait_until("more work is done", || {
            assert!(self.goes_on(), "a worker has failed");
            self.done.load(SeqCst) >= goal
        });
    }
}

/// Kills the primary, lets `meanwhile` see the others take over, and brings it back.
fn kill_primary(cluster: &mut Cluster, meanwhile: impl FnOnce()) {
    let primary = cluster.primary();
    cluster[primary].kill();
    meanwhile();
    cluster.start_all();
}

fn freeze_primary(cluster: &Cluster, meanwhile: impl FnOnce()) {
    let primary = cluster.primary();
    cluster[primary].signal(Signal::STOP);
    meanwhile();
    cluster[primary].signal(Signal::CONT);
}

#[test]
fn sixty_four_clients_add_to_one_counter_exactly_once_through_primary_kills() {
    let (mut cluster, work, sums) = (Cluster::start(3, &[]), Work::default(), Mutex::new(Vec::new()));
    let config = cluster.client_config();
    let add_until_over = async |client: Client| {
        while work.goes_on() {
            let sum = client.add("counter", 1).await?;
            sums.lock().unwrap().push(sum);
            work.done.fetch_add(1, SeqCst);
        }
        Ok::<_, Error>(())
    };
    let clients = async |_| try_join_all((0..64).map(|_| add_until_over(Client::tokio(config.clone())))).await;
    work.run(
        1,
        || drop(on_tokio(config.clone(), clients).unwrap()),
        || {
            for _ in 0..4 {
                work.wait_for(300);
                kill_primary(&mut cluster, || work.wait_for(300));
            }
            freeze_primary(&cluster, || work.wait_for(300));
            work.wait_for(300);
        },
    );
    let mut sums = sums.into_inner().unwrap();
    sums.sort_unstable();
    assert!(sums.iter().copied().eq(1..=sums.len() as i64), "each call got a sum of its own, with none skipped");
    assert_eq!(cluster.client().add("counter", 0).wait(), Ok(sums.len() as i64));
}

#[test]
fn a_rolling_restart_fails_no_request() {
    let (mut cluster, work, workers) = (Cluster::start(3, &[]), Work::default(), AtomicUsize::new(0));
    let client = cluster.client();
    let worker = || {
        let key = format!("key/{}", workers.fetch_add(1, SeqCst));
        for round in (1..).take_while(|_| work.goes_on()) {
            let lease = client.grant(600).wait().unwrap().id;
            let unchanged = Compare::equal(key.clone(), CompareTarget::Version(round - 1));
            let put = Put::new(key.clone(), round.to_string());
            assert!(client.execute(Txn::when([unchanged]).then([put])).wait().unwrap().succeeded);
            assert_eq!(client.get(&key).wait().unwrap().unwrap().version(), round);
            assert_eq!(client.get_local(&key).wait().unwrap().unwrap().version(), round);
            client.keep_alive(lease).wait().unwrap();
            client.revoke(lease).wait().unwrap();
            work.done.fetch_add(1, SeqCst);
        }
    };
    work.run(8, worker, || {
        // Starting with the primary makes sure that one is among those stopped.
        for node in (0..3).cycle().skip(cluster.primary()).take(4) {
            work.wait_for(30);
            cluster[node].stop();
            work.wait_for(30);
            cluster.start_all();
        }
    });
    assert_eq!(client.leases().wait().unwrap().result, []);
}

#[test]
fn a_watch_has_no_gap_or_repeat_across_failovers() {
    let (mut cluster, work) = (Cluster::start(3, &[]), Work::default());
    let (writer, watcher) = (cluster.client(), cluster.client());
    let mut watch = watcher.watch(Span::all()).wait().unwrap();
    let write = || {
        while work.goes_on() {
            writer.execute(Txn::default().then(["a", "b", "c"].map(|key| Put::new(key, "")))).wait().unwrap();
        }
    };
    let mut next = Revision::FIRST.next();
    let mut follow_past_the_present = || {
        let goal = Revision(writer.revision().0 + 30);
        while next <= goal {
            for events in watch.changes().wait().unwrap().events.chunks(3) {
                let seen = Vec::from_iter(events.iter().map(|event| (event.kv.key(), event.kv.mod_revision())));
                assert_eq!(seen, [(&b"a"[..], next), (b"b", next), (b"c", next)]);
                next = next.next();
            }
        }
    };
    work.run(2, write, || {
        follow_past_the_present();
        kill_primary(&mut cluster, &mut follow_past_the_present);
        freeze_primary(&cluster, &mut follow_past_the_present);
        kill_primary(&mut cluster, &mut follow_past_the_present);
    });
}

#[test]
fn a_former_holder_never_writes_under_pauses_and_failovers() {
    let (mut cluster, work) = (Cluster::start(3, &[]), Work::default());
    let (config, highest_fence, wants_pause) = (cluster.client_config(), AtomicI64::new(0), AtomicBool::new(false));
    let (accepted, refused) = (Mutex::new(Vec::new()), AtomicUsize::new(0));
    let take_turn = async |client: &Client| {
        let lock = client.lock("counter-lock", 2).await?;
        highest_fence.fetch_max(lock.fence().0, SeqCst);
        let count = client.get("counter").await?.map_or(0, |kv| kv.version());
        let pauses = wants_pause.swap(false, SeqCst);
        if pauses {
            // Blocking the runtime's only thread stops the whole client, renewals and all.
            wait_until("the lock has another holder", || highest_fence.load(SeqCst) > lock.fence().0);
        }
        let write = lock.execute([Put::new("counter", "").into()]).await;
        if pauses {
            assert_eq!(write, Err(api::Error::LeaseNotFound.into()));
            refused.fetch_add(1, SeqCst);
        }
        accepted.lock().unwrap().push((write?.header.revision, lock.fence(), count));
        work.done.fetch_add(1, SeqCst);
        Ok::<_, Error>(())
    };
    let contend = async |client| {
        while work.goes_on() {
            // A short lease may be lost on a busy machine, but no write is ever left in doubt.
            assert!(!take_turn(&client).await.is_err_and(|error| error.is_outcome_unknown()));
        }
    };
    work.run(
        3,
        || on_tokio(config.clone(), contend),
        || {
            for pauses in 1..=2 {
                work.wait_for(5);
                wants_pause.store(true, SeqCst);
                kill_primary(&mut cluster, || {
                    wait_until("the paused holder is refused", || refused.load(SeqCst) == pauses)
                });
            }
            work.wait_for(5);
        },
    );
    let mut accepted = accepted.into_inner().unwrap();
    accepted.sort_unstable();
    assert!(accepted.is_sorted_by(|earlier, later| earlier.1 < later.1), "fences rise: {accepted:?}");
    assert!(accepted.iter().map(|write| write.2).eq(0..accepted.len() as i64), "no update is lost: {accepted:?}");
}

#[test]
fn failovers_neither_shorten_a_lease_nor_start_it_again_and_a_renewed_one_lives_on() {
    let mut cluster = Cluster::start(3, &[]);
    let (client, started) = (cluster.client(), Instant::now());
    let (unrenewed, renewed) = (client.grant(12).wait().unwrap().id, client.lease(9).wait().unwrap());
    for (key, lease) in [("unrenewed", unrenewed), ("renewed", renewed.id())] {
        client.execute(Put { lease, ..Put::new(key, "") }).wait().unwrap();
    }
    let mut deletions = client.watch(Span::all()).wait().unwrap();
    let left = || client.time_to_live(unrenewed, false).wait().unwrap().ttl_seconds;
    for at_most in [8, 4] {
        let before = eventually("the lease has aged", || Some(left()).filter(|&left| left <= at_most).ok_or(()));
        kill_primary(&mut cluster, || assert!(left() <= before + 2, "the allowance is 2 s for a failover"));
    }
    assert_eq!(deletions.changes().wait().unwrap().events[0].kv.key(), b"unrenewed");
    println!("the 12 s lease ended after {:?}", started.elapsed());
    assert!(started.elapsed() >= Duration::from_secs(12));

    assert_eq!(renewed.lost().now_or_never(), None);
    let lost = renewed.lost();
    client.revoke(renewed.id()).wait().unwrap();
    assert_eq!(lost.wait(), api::Error::LeaseNotFound.into());
}

#[test]
fn a_streamed_range_resumes_at_its_revision_after_a_failover() {
    let mut cluster = Cluster::start(3, &[]);
    let client = cluster.client();
    let keys = Vec::from_iter((0..40).map(|index| format!("key/{index:02}")));
    for key in &keys {
        client.put(key, vec![7; 200_000]).wait().unwrap();
    }
    let mut chunks = client.range_stream(Range::new(Span::all()));
    let first = chunks.try_next().wait().unwrap().unwrap();
    kill_primary(&mut cluster, || assert_eq!(client.delete(Span::all()).wait(), Ok(40)));
    let rest: Vec<_> = chunks.try_collect().wait().unwrap();
    assert_eq!(rest.last().unwrap().count, 40);
    let read = [&first].into_iter().chain(&rest).flat_map(|chunk| &chunk.kvs).map(KeyValue::key);
    assert!(read.eq(keys.iter().map(String::as_bytes)));
}

#[test]
fn watches_on_one_connection_each_get_their_own_events_whether_or_not_those_are_the_same() {
    let node = Node::alone(&[]);
    let client = node.client();
    let kinds = [("a", false), ("a", false), ("a", true), ("b", false), ("a", false), ("b", false)];
    let create = |(key, prev_kv)| WatchCreate { span: Span::key(key), prev_kv, ..Default::default() };
    let watches = kinds.map(|kind| client.watch_with(create(kind)).wait().unwrap());
    for value in 0..20 {
        let success = ["a", "b"].map(|key| Put::new(key, vec![value]).into()).into();
        client.execute(Txn { success, ..Txn::default() }).wait().unwrap();
    }
    for ((key, prev_kv), mut watch) in kinds.into_iter().zip(watches) {
        let events = std::iter::repeat_with(|| watch.changes().wait().unwrap().events).flatten();
        for (value, event) in (0..20).zip(events) {
            assert_eq!((event.kv.key(), event.kv.value()), (key.as_bytes(), &[value][..]));
            assert_eq!(event.prev_kv.is_some(), prev_kv && value > 0);
        }
    }
}

#[test]
fn a_watch_that_is_not_read_holds_up_nothing_and_loses_nothing() {
    let node = Node::alone(&[]);
    let client = node.client();
    let (listed, mut unread) = client.list_and_watch(Span::all()).wait().unwrap();
    assert_eq!(listed, []);
    // One revision that takes several frames, each far above the stream's credit.
    try_join_all((0..8).map(|key| client.put([key], vec![key; 700_000]))).wait().unwrap();
    let mut with_values =
        client.watch_with(WatchCreate { span: Span::all(), prev_kv: true, ..Default::default() }).wait().unwrap();
    client.delete(Span::all()).wait().unwrap();
    assert_eq!(with_values.changes().wait().unwrap().events.len(), 8);
    let mut events = 0;
    while unread.revision() < client.revision() {
        events += unread.changes().wait().unwrap().events.len();
    }
    assert_eq!(events, 16);

    client.compact(client.revision()).wait().unwrap();
    let too_old = WatchCreate { span: Span::all(), start_revision: Revision(2), ..Default::default() };
    assert_eq!(
        client.watch_with(too_old).wait().unwrap().collect::<Vec<_>>().wait(),
        [Err(Error::Compacted(client.revision()))]
    );
}

#[test]
fn leaders_follow_one_another_in_the_order_that_they_asked() {
    let node = Node::alone(&[]);
    let client = node.client();
    let first = client.campaign("chief", "ada", 600).wait().unwrap();
    let mut leaders = client.observe("chief").map_ok(|leader| leader.value().to_vec());
    let mut next_leader = || leaders.try_next().wait().unwrap().unwrap();
    assert_eq!(next_leader(), b"ada");
    first.proclaim("ada again").wait().unwrap();
    assert_eq!(next_leader(), b"ada again");

    let queue_length = || client.list(Span::prefix("chief/")).wait().unwrap().len();
    let mut waiting = Vec::new();
    for value in ["quitter", "grace"] {
        let mut campaign = Box::pin(client.campaign("chief", value, 600));
        wait_until("it has joined", || (&mut campaign).now_or_never().is_none() && queue_length() == waiting.len() + 2);
        waiting.push(campaign);
    }
    let (second, first_fence) = (waiting.pop().unwrap(), first.fence());
    drop((waiting, first));
    let second = second.wait().unwrap();
    assert!(second.fence() > first_fence);
    assert_eq!(client.leader("chief").wait().unwrap().unwrap().value(), b"grace");
}

#[test]
fn a_client_logs_in_when_auth_is_turned_on_and_again_when_its_token_is_void() {
    let node = Node::alone(&["--bcrypt-cost=4"]);
    let mut config = node.client_config();
    config.credentials = Some(Credentials { user: "root".into(), password: Secret("secret".into()) });
    let client = Client::blocking(config).unwrap();
    let (user, role, password) = (String::from("root"), String::from("root"), Password::Plain(Secret("secret".into())));
    for request in [
        AuthRequest::UserAdd { user: user.clone(), password: password.clone() },
        AuthRequest::RoleAdd { role: role.clone() },
        AuthRequest::UserGrantRole { user: user.clone(), role },
        AuthRequest::Enable,
        AuthRequest::UserChangePassword { user, password },
    ] {
        client.execute(request).wait().unwrap();
    }
    let mut watch = client.watch(Span::key("key")).wait().unwrap();
    let revision = client.put("key", "value").wait().unwrap();
    assert_eq!(watch.changes().wait().unwrap().revision, revision);
    assert_eq!(node.client().watch(Span::key("key")).wait().err(), Some(api::Error::UserNameEmpty.into()));
}

#[test]
fn the_client_runs_on_glommio_and_fails_its_calls_once_its_runtime_is_gone() {
    let node = Node::alone(&[]);
    let executor = glommio::LocalExecutorBuilder::default().io_memory(1 << 16).make().unwrap();
    let sums = executor.run(async {
        let client = Client::glommio(node.client_config());
        try_join_all((0..100).map(|_| client.add("counter", 1))).await.unwrap()
    });
    assert_eq!(sums.iter().sum::<i64>(), 5050);
    let orphan = on_tokio(node.client_config(), async |client| client);
    assert_eq!(orphan.put("key", "").wait(), Err(Error::NotApplied(flotilla::client::Cause::Stopped)));
}

#[test]
fn a_client_that_is_aimed_at_an_etcd_says_so() {
    use std::io::{BufRead, BufReader, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let config = Config::new([listener.local_addr().unwrap().to_string()]).unwrap();
    // Like an etcd, it says nothing until it has a whole request of HTTP.
    let serve = |socket: std::net::TcpStream| {
        if BufReader::new(&socket).lines().map_while(Result::ok).any(|line| line.is_empty()) {
            _ = (&socket).write_all(b"HTTP/1.0 200 OK\r\n\r\n{\"etcdserver\":\"3.7.5\"}");
        }
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|socket| drop(std::thread::spawn(move || serve(socket))))
    });
    let client = Client::blocking(config).unwrap().with_timeout(Duration::from_secs(1));
    wait_until("it says so", || client.get("key").wait().unwrap_err().to_string().contains("it is an etcd"));
}
