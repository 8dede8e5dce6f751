//! The native protocol's rules, seen from a bare socket.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use flotilla::api::*;
use flotilla::client::Wait;
use flotilla::wire::{self, Decode, Deframer, Info, Kind, REPLY_BYTES_MAX, VERSION};

use crate::support::{Node, PATIENCE};

struct Wire {
    socket: TcpStream,
    deframer: Deframer,
}

impl Wire {
    /// Gives the server's version too.
    fn open(node: &Node, version: u32) -> (Self, u32) {
        let mut socket = TcpStream::connect(node.client_address()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(&[*wire::MAGIC, version.to_le_bytes()].concat()).unwrap();
        let (mut preface, mut deframer) = ([0; wire::PREFACE_BYTES], Deframer::new(REPLY_BYTES_MAX));
        socket.read_exact(&mut preface).unwrap();
        deframer.push(&preface);
        let version = deframer.take_preface().unwrap().unwrap();
        (Self { socket, deframer }, version)
    }

    fn greeted(node: &Node) -> (Self, Info) {
        let (mut wire, _) = Self::open(node, VERSION);
        let info = wire.expect(Kind::INFO, 0);
        (wire, info)
    }

    fn send(&mut self, put: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = Vec::new();
        put(&mut bytes);
        self.socket.write_all(&bytes).unwrap();
    }

    fn receive<T: Decode>(&mut self) -> Option<(Kind, u64, Result<T, Error>)> {
        loop {
            if let Some(frame) = self.deframer.next_frame().map(Result::unwrap) {
                return Some((frame.kind, frame.id, frame.decode()));
            }
            let mut buffer = vec![0; 1 << 16];
            match self.socket.read(&mut buffer).unwrap() {
                0 => return None,
                length => self.deframer.push(&buffer[..length]),
            }
        }
    }

    #[track_caller]
    fn expect<T: Decode>(&mut self, kind: Kind, id: u64) -> T {
        let (got_kind, got_id, body) = self.receive().expect("the connection is open");
        assert_eq!((got_kind, got_id), (kind, id));
        body.unwrap()
    }

    /// After a linearizable read, so that the server has had a turn in which to send anything else.
    fn expect_nothing_more(&mut self) {
        self.send(|out| wire::put_request(out, 99, &get("absent", 0), None));
        self.expect::<Reply>(Kind::REPLY, 99);
    }
}

fn get(key: &'static str, min_revision: i64) -> Request {
    Request::Kv(Range { min_revision: Revision(min_revision), ..Range::new(Span::key(key)) }.into())
}

fn put(key: &'static str) -> Request {
    Request::Kv(Put::new(key, "value").into())
}

#[test]
fn a_newer_version_is_refused_with_the_one_that_is_spoken() {
    let node = Node::alone(&[]);
    let (mut wire, version) = Wire::open(&node, VERSION + 1);
    assert_eq!((version, wire.expect(Kind::FAILURE, 0)), (VERSION, Error::Unsupported));
    assert!(wire.receive::<Error>().is_none());
}

#[test]
fn a_bad_frame_fails_alone() {
    let node = Node::alone(&["--shards=3"]);
    let (mut wire, info) = Wire::greeted(&node);
    assert_eq!((info.shard_count, info.primary), (3, Some(info.header.member)));
    for (kind, body, error) in [
        (Kind::REQUEST, vec![0xff; 40], Error::Malformed),
        (Kind::REQUEST, vec![0; info.request_bytes_max as usize + 1], Error::RequestTooLarge),
        (Kind::WATCH, Vec::new(), Error::Malformed),
        (Kind::CREDIT, vec![0; 3], Error::Malformed),
        (Kind::TOKEN, vec![b'a'; 10_000], Error::InvalidToken),
        (Kind::REPLY, Vec::new(), Error::Unsupported),
    ] {
        wire.send(|out| wire::put_frame(out, kind, 5, &body));
        assert_eq!(wire.expect::<Error>(Kind::FAILURE, 5), error);
        wire.expect_nothing_more();
    }
}

#[test]
fn a_waiting_request_is_overtaken_and_a_half_close_loses_no_reply() {
    let node = Node::alone(&[]);
    let (mut wire, _) = Wire::greeted(&node);
    wire.send(|out| wire::put_request(out, 1, &get("key", 2), None));
    wire.expect_nothing_more();
    // More than may be in flight, so the server must stop reading and start again.
    wire.send(|out| (2..=6000).for_each(|id| wire::put_request(out, id, &put("key"), None)));
    wire.socket.shutdown(Shutdown::Write).unwrap();
    let mut answered = Vec::from_iter(std::iter::from_fn(|| wire.receive::<Reply>()).map(|(kind, id, _)| (id, kind.0)));
    answered.retain(|&(_, kind)| kind != Kind::INFO.0);
    answered.sort_unstable();
    assert!(answered.into_iter().eq((1..=6000).map(|id| (id, Kind::REPLY.0))));
}

#[test]
fn a_server_that_has_stopped_reading_shows_that_it_lives() {
    let node = Node::alone(&[]);
    let (mut wire, info) = Wire::greeted(&node);
    let mut waiting = Vec::new();
    (1..=info.in_flight_max).for_each(|id| wire::put_request(&mut waiting, id.into(), &get("key", 2), None));
    wire.socket.write_all(&waiting).unwrap();
    wire.expect::<Info>(Kind::INFO, 0);
}

#[test]
fn a_stream_sends_only_while_it_has_credit() {
    let node = Node::alone(&[]);
    for key in ["a", "b", "c"] {
        node.client().put(key, vec![0; 1 << 20]).wait().unwrap();
    }
    let (mut wire, _) = Wire::greeted(&node);
    let credit = |bytes: u32| move |out: &mut Vec<u8>| wire::put_frame(out, Kind::CREDIT, 1, &bytes.to_le_bytes());
    wire.send(|out| wire::put_message(out, Kind::RANGE, 1, &Range::new(Span::all())));
    wire.expect::<Reply>(Kind::REPLY, 1);
    wire.send(credit(500_000));
    wire.expect_nothing_more();
    wire.send(credit(500_000));
    wire.expect::<Reply>(Kind::REPLY, 1);
    wire.send(|out| wire::put_frame(out, Kind::CLOSE, 1, &[]));
    wire.send(credit(u32::MAX));
    wire.expect_nothing_more();
}

#[test]
fn one_stream_carries_many_watches() {
    let node = Node::alone(&[]);
    let (mut wire, _) = Wire::greeted(&node);
    let mut ask = |request: WatchRequest| {
        wire.send(|out| wire::put_message(out, Kind::WATCH, 1, &request));
        let response: WatchResponse = wire.expect(Kind::WATCH_RESPONSE, 1);
        (response.id.0, response.notice)
    };
    let create = |id| WatchRequest::Create(WatchCreate { span: Span::all(), id: WatchId(id), ..Default::default() });
    assert_eq!(ask(create(7)), (7, WatchNotice::Created));
    assert_eq!(ask(create(8)), (8, WatchNotice::Created));
    assert_eq!(ask(create(8)), (-1, WatchNotice::Refused(Error::DuplicateWatchId)));
    assert_eq!(ask(WatchRequest::Cancel(WatchId(7))), (7, WatchNotice::Canceled));
    assert_eq!(ask(WatchRequest::Progress), (-1, WatchNotice::Progress));
    node.client().put("key", "value").wait().unwrap();
    assert_eq!(wire.expect::<WatchResponse>(Kind::WATCH_RESPONSE, 1).id, WatchId(8));
}

#[test]
fn a_response_for_several_streams_is_sent_once_if_the_client_allows_it_and_takes_the_credit_of_each() {
    let node = Node::alone(&[]);
    let (mut wire, _) = Wire::greeted(&node);
    for id in [1, 2] {
        let create = WatchRequest::Create(WatchCreate { span: Span::all(), ..Default::default() });
        wire.send(|out| wire::put_message(out, Kind::WATCH, id, &create));
        wire.expect::<WatchResponse>(Kind::WATCH_RESPONSE, id);
    }
    let kinds_after_put = |wire: &mut Wire| {
        node.client().put("key", vec![0; 100_000]).wait().unwrap();
        let [(first, one, _), (second, other, _)] = [(); 2].map(|()| wire.receive::<WatchResponse>().unwrap());
        assert_eq!((one.min(other), one.max(other)), (1, 2));
        [first, second]
    };
    assert_eq!(kinds_after_put(&mut wire), [Kind::WATCH_RESPONSE; 2]);
    wire.send(|out| wire::put_frame(out, Kind::ALLOW_REPEATS, 3, &[]));
    wire.expect_nothing_more();
    for _ in 0..2 {
        assert_eq!(kinds_after_put(&mut wire), [Kind::WATCH_RESPONSE, Kind::REPEAT]);
    }
    node.client().put("key", "no stream has credit for this").wait().unwrap();
    wire.expect_nothing_more();
}

#[test]
fn only_a_first_frame_binds_a_connection_to_a_shards_core() {
    let node = Node::alone(&["--shards=4"]);
    let bind = |shard: u32| move |out: &mut Vec<u8>| wire::put_frame(out, Kind::BIND, 7, &shard.to_le_bytes());
    for shard in 0..4 {
        let (mut wire, greeting) = Wire::greeted(&node);
        wire.send(bind(shard));
        assert_eq!(wire.expect::<Info>(Kind::INFO, 7).core, shard % greeting.core_count);
        wire.send(bind(0));
        assert_eq!(wire.expect::<Error>(Kind::FAILURE, 7), Error::Malformed);
        wire.send(|out| wire::put_request(out, 8, &Request::Kv(Put::new("key", "value").into()), None));
        assert_eq!(wire.expect::<Reply>(Kind::REPLY, 8).header.revision, Revision(2 + i64::from(shard)));
    }
    let (mut wire, _) = Wire::greeted(&node);
    wire.send(bind(4));
    assert_eq!(wire.expect::<Error>(Kind::FAILURE, 7), Error::Malformed);
}

#[test]
fn a_result_too_large_to_send_says_whether_anything_was_applied() {
    let node = Node::alone(&["--max-txn-ops=400"]);
    let (client, (mut wire, _)) = (node.client(), Wire::greeted(&node));
    client.put("large", vec![7; 1 << 20]).wait().unwrap();
    let reads = Txn::default().then((0..300).map(|_| Range::new(Span::key("large"))));
    let writes = reads.clone().then([Put::new("written", "")]);
    for (txn, is_applied) in [(reads, false), (writes, true)] {
        wire.send(|out| wire::put_request(out, 1, &Request::Kv(txn.clone().into()), None));
        let failure = wire.expect::<Error>(Kind::FAILURE, 1);
        assert_eq!(client.get("written").wait().unwrap().is_some(), is_applied);
        assert_eq!(failure.is_outcome_unknown(), is_applied, "{failure}");
        assert_eq!(failure, if is_applied { Error::ResultTooLarge } else { Error::ResponseTooLarge });

        let error = client.execute(txn).wait().unwrap_err();
        assert_eq!((error.server_error(), error.is_outcome_unknown()), (Some(failure), is_applied));
    }
}
