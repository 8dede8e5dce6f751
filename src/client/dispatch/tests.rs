//! The dispatcher against scripted servers, in virtual time.

use std::task::Waker;

use super::*;
use crate::api::{self, *};
use crate::client::{Credentials, Error};
use crate::wire::{self, Deframer, Info, Invocation, Kind, WriteBuffer};

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
enum Got {
    Request(Invocation),
    Token(Vec<u8>),
    Watch(WatchRequest),
    Range(Range),
    Credit(u32),
    Close,
    AllowRepeats,
}

/// Answers handshakes and pings by itself, and keeps all else for the test.
struct Server {
    is_up: bool,
    is_frozen: bool,
    cluster: u64,
    connection: Option<(ConnectionId, Deframer, bool)>,
    got: VecDeque<(u64, Got)>,
}

struct World {
    dispatcher: Dispatcher,
    now: Instant,
    servers: [Server; 3],
    primary: Option<usize>,
    term: u64,
}

fn url(server: usize) -> String {
    format!("10.0.0.1:{server}")
}

fn put() -> Request {
    Request::Kv(Put::new("k", "v").into())
}

fn kv(key: &str, revision: i64) -> KeyValue {
    KeyValue::new(key.as_bytes(), b"", Stamp { mod_revision: Revision(revision), version: 1, ..Stamp::default() })
}

fn events(changes: &[(&str, i64)]) -> Vec<Event> {
    changes.iter().map(|&(key, revision)| Event { kv: kv(key, revision), prev_kv: None }).collect()
}

impl World {
    /// B is the primary.
    fn new(endpoints: &[usize], configure: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::new(endpoints.iter().copied().map(url)).unwrap();
        configure(&mut config);
        let now = Instant::now();
        let server = |_| Server { is_up: true, is_frozen: false, cluster: 1, connection: None, got: VecDeque::new() };
        Self {
            dispatcher: Dispatcher::new(config, 7, now),
            now,
            servers: std::array::from_fn(server),
            primary: Some(B),
            term: 1,
        }
    }

    /// With one call behind it, and so on the connection that it will keep.
    fn settled(endpoints: &[usize], configure: impl FnOnce(&mut Config)) -> Self {
        let mut world = Self::new(endpoints, configure);
        let key = world.call(Request::Status);
        world.run(10);
        for server in [A, B, C] {
            while let Some((id, _)) = world.servers[server].got.pop_front() {
                world.reply(server, id, Response::Done);
            }
        }
        assert!(world.outcome(key).unwrap().is_ok());
        world
    }

    fn header(&self, server: usize) -> Header {
        let cluster = ClusterId(self.servers[server].cluster);
        Header { cluster, member: MemberId(server as u64 + 1), revision: Revision(40), term: Term(self.term) }
    }

    fn put_info(&self, server: usize, out: &mut Vec<u8>) {
        let info = Info {
            header: self.header(server),
            primary: self.primary.map(|primary| MemberId(primary as u64 + 1)),
            primary_urls: self.primary.filter(|&primary| primary != server).map(url).into_iter().collect(),
            request_bytes_max: 1000,
            token_ttl_seconds: 3,
            ..Info::default()
        };
        wire::put_message(out, Kind::INFO, 0, &info);
    }

    fn exchange(&mut self, server: usize) {
        let Some((id, mut deframer, mut has_preface)) = self.servers[server].connection.take() else { return };
        let (mut outbox, mut answer) = (WriteBuffer::default(), Vec::new());
        if !self.servers[server].is_frozen && self.dispatcher.take_output(id, &mut outbox) {
            deframer.push(outbox.buffer());
            if !std::mem::replace(&mut has_preface, true) {
                assert_eq!(deframer.take_preface(), Some(Ok(wire::VERSION)));
                wire::put_preface(&mut answer);
                self.put_info(server, &mut answer);
            }
        }
        while let Some(frame) = deframer.next_frame().map(Result::unwrap) {
            let got = match frame.kind {
                Kind::PING => {
                    self.put_info(server, &mut answer);
                    continue;
                }
                Kind::REQUEST => Got::Request(frame.decode().unwrap()),
                Kind::TOKEN => Got::Token(frame.body.into()),
                Kind::WATCH => Got::Watch(frame.decode().unwrap()),
                Kind::RANGE => Got::Range(frame.decode().unwrap()),
                Kind::CREDIT => Got::Credit(frame.number().unwrap()),
                Kind::CLOSE => Got::Close,
                Kind::ALLOW_REPEATS => Got::AllowRepeats,
                kind => panic!("{kind:?}"),
            };
            self.servers[server].got.push_back((frame.id, got));
        }
        if !answer.is_empty() {
            self.dispatcher.handle_bytes(self.now, id, &answer);
        }
        self.servers[server].connection = self.dispatcher.is_open(id).then_some((id, deframer, has_preface));
    }

    /// The dispatcher gets only the ticks that it asks for, and one after each input.
    fn run(&mut self, milliseconds: u64) {
        for step in 0..milliseconds {
            self.now += Duration::from_millis(1);
            if step == 0 || self.dispatcher.next_tick().is_some_and(|at| at <= self.now) {
                self.dispatcher.handle_tick(self.now);
            }
            while let Some((id, endpoint)) = self.dispatcher.poll_dial() {
                match &mut self.servers[usize::from(endpoint.port)] {
                    server if server.is_up => server.connection = Some((id, Deframer::new(1 << 20), false)),
                    _ => self.dispatcher.handle_closed(self.now, id, "refused"),
                }
            }
            [A, B, C].into_iter().for_each(|server| self.exchange(server));
        }
    }

    fn call(&mut self, request: Request) -> JobKey {
        let key = self.dispatcher.call(|| self.now, request, TIMEOUT);
        self.run(3);
        key
    }

    fn open(&mut self, source: Source) -> JobKey {
        let key = self.dispatcher.open(self.now, source, TIMEOUT);
        self.run(3);
        key
    }

    fn take(&mut self, server: usize) -> (u64, Got) {
        self.servers[server].got.pop_front().expect("the server got a frame")
    }

    fn take_request(&mut self, server: usize) -> (u64, Invocation) {
        let (id, Got::Request(invocation)) = self.take(server) else { panic!("not a request") };
        (id, invocation)
    }

    fn send(&mut self, server: usize, put: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = Vec::new();
        put(&mut bytes);
        self.dispatcher.handle_bytes(self.now, self.servers[server].connection.as_ref().unwrap().0, &bytes);
        self.run(5);
    }

    fn reply(&mut self, server: usize, id: u64, response: Response) {
        let reply = Reply { header: self.header(server), response };
        self.send(server, |out| wire::put_message(out, Kind::REPLY, id, &reply));
    }

    fn fail(&mut self, server: usize, id: u64, error: api::Error) {
        self.send(server, |out| wire::put_error(out, id, error));
    }

    fn notify(&mut self, server: usize, id: u64, notice: WatchNotice<Vec<Vec<u8>>>) {
        let response = WatchResponse { id: WatchId(0), revision: Revision(40), notice };
        self.send(server, |out| wire::put_watch_response(out, id, &response, |event| event.into()));
    }

    fn send_events(&mut self, server: usize, id: u64, events: &[Event], fragment: bool) {
        self.notify(
            server,
            id,
            WatchNotice::Events { events: events.iter().map(wire::encode_event).collect(), fragment },
        );
    }

    fn elect(&mut self, server: usize) {
        (self.primary, self.term) = (Some(server), self.term + 1);
    }

    fn kill(&mut self, server: usize) {
        self.servers[server].is_up = false;
        if let Some((id, ..)) = self.servers[server].connection.take() {
            self.dispatcher.handle_closed(self.now, id, "reset");
        }
    }

    /// B dies, and A takes over.
    fn fail_over(&mut self) {
        self.kill(B);
        self.elect(A);
        self.run(5);
    }

    fn outcome(&mut self, key: JobKey) -> Option<Result<Response>> {
        let Poll::Ready(outcome) = self.dispatcher.poll_call(key, &mut Context::from_waker(Waker::noop())) else {
            return None;
        };
        Some(outcome.map(|reply| reply.response))
    }

    fn item(&mut self, key: JobKey) -> Poll<Result<Option<Item>>> {
        self.dispatcher.poll_item(key, &mut Context::from_waker(Waker::noop()))
    }

    fn connected(&mut self) -> Vec<usize> {
        self.dispatcher.sleep(self.now, TIMEOUT);
        self.run(600);
        [A, B, C].into_iter().filter(|&server| self.servers[server].connection.is_some()).collect()
    }
}

#[test]
fn the_primary_is_found_even_if_it_is_not_listed_unless_the_client_is_told_to_stay() {
    assert_eq!(World::settled(&[A, B, C], |_| {}).connected(), [B]);
    assert_eq!(World::settled(&[C], |_| {}).connected(), [B]);
    assert_eq!(World::settled(&[C, B], |config| config.follow_primary = false).connected(), [C]);
}

#[test]
fn a_write_in_doubt_goes_to_the_next_primary_under_its_number() {
    let mut world = World::settled(&[A, B, C], |_| {});
    let (first, second) = (world.call(put()), world.call(put()));
    let (id, sent) = world.take_request(B);
    assert_eq!(sent.once, Some(Once { session: 7, call: 1, done_below: 1, retry_since: None }));
    world.reply(B, id, Response::Done);
    world.fail_over();
    let (id, resent) = world.take_request(A);
    assert_eq!(resent.once, Some(Once { session: 7, call: 2, done_below: 2, retry_since: Some(Revision(40)) }));
    world.reply(A, id, Response::Done);
    assert_eq!([world.outcome(first), world.outcome(second)], [const { Some(Ok(Response::Done)) }; 2]);
}

#[test]
fn an_unnumbered_write_is_resent_only_if_it_was_surely_not_applied() {
    let mut world = World::settled(&[A, B], |config| config.exactly_once = false);
    let key = world.call(put());
    let (id, _) = world.take_request(B);
    world.fail(B, id, api::Error::NoPrimary);
    assert_eq!(world.take_request(B).1.once, None);
    world.fail_over();
    assert!(matches!(world.outcome(key), Some(Err(Error::OutcomeUnknown(Cause::Connection(_))))));
    assert!(world.servers[A].got.is_empty());
}

#[test]
fn a_refusal_does_not_settle_a_write_that_an_earlier_attempt_left_in_doubt() {
    let mut world = World::settled(&[B], |_| {});
    let keys = [world.call(put()), world.call(put())];
    for error in [api::Error::NoSpace, api::Error::PrimaryLost, api::Error::NoSpace] {
        let (id, _) = world.take_request(B);
        world.fail(B, id, error);
    }
    assert_eq!(world.outcome(keys[0]), Some(Err(Error::Refused(api::Error::NoSpace))));
    assert_eq!(world.outcome(keys[1]), Some(Err(Error::OutcomeUnknown(Cause::Server(api::Error::NoSpace)))));
}

#[test]
fn a_deadline_says_whether_the_write_was_sent() {
    let mut world = World::settled(&[B], |_| {});
    let (write, read) = (world.call(put()), world.call(Request::Status));
    world.run(5020);
    assert_eq!(world.outcome(write), Some(Err(Error::OutcomeUnknown(Cause::Deadline))));
    assert_eq!(world.outcome(read), Some(Err(Error::NotApplied(Cause::Deadline))));
    world.kill(B);
    let unsent = world.call(put());
    world.run(5020);
    assert_eq!(
        world.outcome(unsent),
        Some(Err(Error::NotApplied(Cause::Connection("cannot reach 10.0.0.1:1: refused".into()))))
    );
}

#[test]
fn a_call_has_its_whole_timeout_though_its_thread_was_busy_since_the_call_before() {
    for busy in [Duration::from_millis(4), 2 * TIMEOUT] {
        let mut world = World::settled(&[B], |_| {});
        world.dispatcher.call(|| world.now, put(), TIMEOUT);
        world.now += busy;
        let key = world.dispatcher.call(|| world.now, put(), TIMEOUT);
        world.run(4999);
        assert_eq!(world.outcome(key), None);
        world.run(20);
        assert_eq!(world.outcome(key), Some(Err(Error::OutcomeUnknown(Cause::Deadline))));
    }
}

#[test]
fn a_frozen_primary_is_left_as_soon_as_it_has_a_successor() {
    let mut world = World::settled(&[A, B, C], |_| {});
    world.servers[B].is_frozen = true;
    world.call(put());
    world.run(400);
    assert!(world.servers.iter().all(|server| server.got.is_empty()), "the others could only forward to it");
    world.elect(C);
    world.run(20);
    assert!(world.servers.iter().any(|server| !server.got.is_empty()));
    assert_eq!(world.connected().last(), Some(&C));
}

#[test]
fn a_handover_is_followed_with_no_call_sent_twice() {
    let mut world = World::settled(&[A, B], |_| {});
    let keys = [world.call(put()), world.call(put())];
    world.elect(A);
    let (id, _) = world.take_request(B);
    world.reply(B, id, Response::Done);
    world.call(put());
    assert_eq!(world.take_request(A).1.once.unwrap().call, 3);
    let (id, _) = world.take_request(B);
    world.reply(B, id, Response::Done);
    assert_eq!(keys.map(|key| world.outcome(key)), [const { Some(Ok(Response::Done)) }; 2]);
    assert!(world.servers[A].got.is_empty());
}

#[test]
fn a_server_of_another_cluster_gets_no_request() {
    let mut world = World::settled(&[B, A], |config| config.follow_primary = false);
    world.servers[A].cluster = 2;
    world.fail_over();
    let key = world.call(put());
    world.run(5020);
    let replaced = Cause::Replaced { cluster: ClusterId(1), by: ClusterId(2), is_origin: false };
    assert_eq!(world.outcome(key), Some(Err(Error::NotApplied(replaced))));
    assert!(world.servers[A].got.is_empty());
}

#[test]
fn a_stray_endpoint_ends_no_call_during_an_election() {
    let mut world = World::settled(&[B, C, A], |config| config.follow_primary = false);
    world.servers[A].cluster = 2;
    world.fail_over();
    world.primary = None;
    let key = world.call(put());
    world.run(1000);
    assert_eq!(world.outcome(key), None);
}

#[test]
fn a_request_above_the_servers_limit_is_not_sent() {
    let mut world = World::settled(&[B], |_| {});
    let key = world.call(Request::Kv(Put::new("k", vec![0; 1000]).into()));
    assert_eq!(world.outcome(key), Some(Err(api::Error::RequestTooLarge.into())));
    world.call(put());
    assert_eq!(world.take_request(B).1.once.unwrap().done_below, 2);
}

#[test]
fn the_client_logs_in_first_and_again_when_its_token_expires() {
    let credentials = Credentials { user: "u".into(), password: Secret("p".into()) };
    let mut world = World::new(&[B], |config| config.credentials = Some(credentials));
    let key = world.call(put());
    let (id, _) = world.take_request(B);
    world.fail(B, id, api::Error::NoPrimary);
    let (id, login) = world.take_request(B);
    assert!(matches!(login.request, Request::Auth(AuthRequest::Authenticate { .. })));
    world.reply(B, id, Response::Auth(AuthResponse::Token(Secret("t".into()))));
    assert_eq!(world.take(B).1, Got::Token(b"t".into()));
    let (id, _) = world.take_request(B);
    world.fail(B, id, api::Error::InvalidToken);
    assert_eq!(world.take(B).1, Got::Token(Vec::new()));
    let (id, _) = world.take_request(B);
    world.fail(B, id, api::Error::AuthFailed);
    assert_eq!(world.outcome(key), Some(Err(api::Error::AuthFailed.into())));
}

#[test]
fn the_client_renews_its_token_beside_its_calls_and_never_sends_one_that_may_have_expired() {
    let credentials = Credentials { user: "u".into(), password: Secret("p".into()) };
    let mut world = World::new(&[B], |config| config.credentials = Some(credentials));
    let give_token = |world: &mut World, token: &str| {
        let (id, login) = world.take_request(B);
        assert!(matches!(login.request, Request::Auth(AuthRequest::Authenticate { .. })));
        world.reply(B, id, Response::Auth(AuthResponse::Token(Secret(token.into()))));
    };
    let answer_call = |world: &mut World| {
        let (id, call) = world.take_request(B);
        assert_eq!(call.request, Request::Status);
        world.reply(B, id, Response::Done);
    };
    world.call(Request::Status);
    give_token(&mut world, "first");
    assert_eq!(world.take(B).1, Got::Token(b"first".into()));
    answer_call(&mut world);

    world.run(2500);
    world.call(Request::Status);
    answer_call(&mut world);
    give_token(&mut world, "second");

    world.run(3500);
    world.call(Request::Status);
    assert_eq!(world.take(B).1, Got::Token(Vec::new()));
    give_token(&mut world, "third");
    assert_eq!(world.take(B).1, Got::Token(b"third".into()));
    answer_call(&mut world);
}

#[test]
fn a_watch_resumes_after_its_last_whole_revision() {
    let mut world = World::settled(&[A, B], |_| {});
    let key = world.open(Source::Watch(WatchCreate::default()));
    let (id, _) = world.take(B);
    world.notify(B, id, WatchNotice::Created);
    world.send_events(B, id, &events(&[("a", 41)]), false);
    world.send_events(B, id, &events(&[("a", 42)]), true);
    world.fail_over();
    let (id, Got::Watch(WatchRequest::Create(create))) = world.take(A) else { panic!("not a watch") };
    assert_eq!(create.start_revision, Revision(42));
    world.notify(A, id, WatchNotice::Created);
    world.send_events(A, id, &events(&[("a", 42)]), true);
    world.send_events(A, id, &events(&[("b", 42)]), false);
    world.notify(A, id, WatchNotice::Compacted(Revision(50)));
    let changes = |revision, of| Ok(Some(Item::Changes(Revision(revision), events(of).into())));
    let expected = [
        Ok(Some(Item::Created(Revision(40)))),
        changes(41, &[("a", 41)]),
        changes(42, &[("a", 42), ("b", 42)]),
        Err(Error::Compacted(Revision(50))),
    ];
    for item in expected {
        assert_eq!(world.item(key), Poll::Ready(item));
    }
    assert_eq!(world.take(A), (id, Got::Close));
}

#[test]
fn a_repeat_stands_for_the_last_response_even_of_a_closed_watch_and_gives_its_credit_back() {
    let mut world = World::settled(&[B], |_| {});
    let [closed, open] = [(); 2].map(|()| world.open(Source::Watch(WatchCreate::default())));
    let [(closed_id, _), (allowing_id, allowing), (open_id, _)] = [(); 3].map(|()| world.take(B));
    assert_eq!(allowing, Got::AllowRepeats);
    let repeat = |world: &mut World| world.send(B, |out| wire::put_frame(out, Kind::REPEAT, open_id, &[]));
    world.notify(B, closed_id, WatchNotice::Created);
    repeat(&mut world);
    assert_eq!(world.item(open), Poll::Ready(Ok(Some(Item::Created(Revision(40))))));

    world.dispatcher.release(closed);
    let stamp = Stamp { mod_revision: Revision(41), version: 1, ..Stamp::default() };
    let events =
        Vec::from([b"a", b"b"].map(|key| Event { kv: KeyValue::new(key, &[0; 50_000], stamp), prev_kv: None }));
    for (part, fragment) in [(&events[..1], true), (&events[1..], false)] {
        world.send_events(B, closed_id, part, fragment);
        repeat(&mut world);
    }
    assert_eq!(world.item(open), Poll::Ready(Ok(Some(Item::Changes(Revision(41), events.into())))));
    world.run(1);
    assert_eq!(world.take(B), (closed_id, Got::Close));
    assert!(matches!(world.take(B), (id, Got::Credit(100_000..101_000)) if id == open_id));

    // As from a server that doesn't know the frame.
    world.fail(B, allowing_id, api::Error::Unsupported);
    assert!(world.servers[B].got.is_empty() && world.item(open).is_pending());
}

#[test]
fn a_range_gets_credit_only_as_it_is_taken_and_resumes_at_its_revision() {
    let mut world = World::settled(&[A, B], |_| {});
    let key = world.open(Source::Range(Range { limit: 5, ..Range::new(Span::all()) }));
    let (id, _) = world.take(B);
    assert!(matches!(world.take(B).1, Got::Credit(_)));
    let chunk = |kv, count| Response::Kv(OpResult::Range(RangeResult { kvs: vec![kv], more: false, count }));
    world.reply(B, id, chunk(KeyValue::new(b"a", &[0; 100_000], Stamp::default()), 0));
    assert!(world.servers[B].got.is_empty());
    assert!(world.item(key).is_ready());
    world.run(1);
    assert!(matches!(world.take(B).1, Got::Credit(100_000..101_000)));
    world.fail_over();
    let (id, resumed) = world.take(A);
    assert_eq!(resumed, Got::Range(Range { limit: 4, revision: Revision(40), ..Range::new(Span::from_key("a\0")) }));
    world.reply(A, id, chunk(kv("b", 2), 1));
    assert!(matches!(world.item(key), Poll::Ready(Ok(Some(Item::Chunk(last)))) if last.count == 2));
    assert_eq!(world.item(key), Poll::Ready(Ok(None)));
}

#[test]
fn reads_take_turns_at_the_followers_and_leave_one_that_dies() {
    let mut world = World::settled(&[A, B, C], |config| config.read_from_followers = true);
    let get = || Request::Kv(Range::new(Span::key("k")).into());
    for request in [get(), get(), put()] {
        world.call(request);
    }
    assert_eq!(world.servers.each_ref().map(|server| server.got.len()), [1, 1, 1]);
    assert_eq!(world.take_request(B).1.request, put());
    world.kill(A);
    world.run(5);
    assert_eq!(world.servers[C].got.len(), 2);
    world.servers[C].is_frozen = true;
    world.run(300);
    assert_eq!([world.take_request(B).1.request, world.take_request(B).1.request], [get(), get()]);
}

#[test]
fn a_watch_is_stale_from_when_it_loses_touch_until_it_has_caught_up() {
    let mut world = World::settled(&[B], |_| {});
    let key = world.open(Source::Watch(WatchCreate::default()));
    let (id, _) = world.take(B);
    world.notify(B, id, WatchNotice::Created);
    world.dispatcher.notify_stale(key);
    assert_eq!(world.item(key), Poll::Ready(Ok(Some(Item::Created(Revision(40))))));
    world.primary = None;
    world.run(1500);
    assert_eq!(world.item(key), Poll::Ready(Ok(Some(Item::Stale(true)))));
    world.elect(B);
    world.run(1500);
    assert_eq!((world.take(B), world.item(key)), ((id, Got::Close), Poll::Pending));
    let (id, _) = world.take(B);
    world.notify(B, id, WatchNotice::Created);
    assert_eq!(world.item(key), Poll::Ready(Ok(Some(Item::Stale(false)))));
}
