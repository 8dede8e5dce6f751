//! etcd's watch rules one by one, the faults that such stores have had, and the bounds on work and memory.

use std::time::Duration;

use itertools::Itertools;

use crate::api::{Error, Revision, Span, WatchCreate, WatchId, WatchNotice, WatchRequest};
use crate::engine::account::{Account, Class};
use crate::engine::types::{Caller, Moment};
use crate::engine::watch::queue::Response;
use crate::engine::watch::{Hub, Matcher, StreamId, WatchLimits};
use crate::testing::fixture::{Store, delete, put, txn};

struct Rig {
    store: Store,
    hub: Hub,
    stream: StreamId,
    now: Moment,
}

fn from(span: Span, start_revision: i64) -> WatchCreate {
    WatchCreate { span, start_revision: Revision(start_revision), ..WatchCreate::default() }
}

/// A put at revision 3 is `k=v@3`, a delete is `-k@3`, and `(old)` after either is the previous value.
fn describe(Response { id, revision, notice }: &Response) -> String {
    let WatchNotice::Events { events, fragment } = notice else { return format!("{id}: {notice:?} at {revision}") };
    let mut events = events.iter().map(|shared| {
        let kv = &shared.event.kv;
        let (key, value, at) = (kv.key().escape_ascii(), kv.value().escape_ascii(), kv.mod_revision());
        let old = shared.event.prev_kv.iter().map(|old| format!("({})", old.value().escape_ascii())).join("");
        if kv.is_deletion() { format!("-{key}@{at}{old}") } else { format!("{key}={value}@{at}{old}") }
    });
    format!("{id}: {}{}", events.join(" "), if *fragment { " ..." } else { "" })
}

fn revisions(responses: &[Response]) -> Vec<i64> {
    let of = |response: &Response| match &response.notice {
        WatchNotice::Events { events, .. } => events.iter().map(|shared| shared.revision().0).collect(),
        _ => Vec::new(),
    };
    responses.iter().flat_map(of).collect()
}

impl Rig {
    fn new(limits: WatchLimits) -> Self {
        Self::with_memory(limits, 1 << 30)
    }

    fn with_memory(limits: WatchLimits, account_bytes: usize) -> Self {
        let mut hub = Hub::new(limits, Matcher::new(1, drop), 0, Account::new(account_bytes), 1);
        Self { store: Store::new(3), stream: hub.open(), hub, now: Moment(0) }
    }

    fn buffered_bytes(&self) -> usize {
        self.hub.account.held_bytes(Class::Events)
    }

    fn send(&mut self, request: WatchRequest) {
        self.hub.handle(&self.store, self.now, self.stream, request, &Caller::Anonymous);
    }

    fn watch(&mut self, create: WatchCreate) {
        self.send(WatchRequest::Create(create));
    }

    fn pump(&mut self) -> bool {
        self.hub.pump(&self.store, self.now, &mut Vec::new())
    }

    fn drain(&mut self) -> Vec<Response> {
        let mut responses = Vec::new();
        loop {
            let more = self.pump();
            responses.extend(std::iter::from_fn(|| self.hub.next(self.stream)));
            if !more && !self.hub.has_work() {
                return responses;
            }
        }
    }

    #[track_caller]
    fn expect<const N: usize>(&mut self, expected: [&str; N]) {
        assert_eq!(self.drain().iter().map(describe).collect_vec(), expected);
    }
}

#[test]
fn ids_skip_those_in_use_and_a_refusal_leaves_the_stream_alive() {
    let mut rig = Rig::new(WatchLimits::default());
    for id in [1, 0, 0, 2] {
        rig.watch(WatchCreate { id: WatchId(id), ..from(Span::key("k"), 0) });
    }
    rig.watch(from(Span::between("b", "b"), 0));
    rig.watch(from(Span::key("k"), -1));
    rig.hub.refuse(&rig.store, rig.stream, Error::PermissionDenied);
    for id in [1, 2, 9] {
        rig.send(WatchRequest::Cancel(WatchId(id)));
    }
    rig.store.run(put("k", "v"));
    rig.expect([
        "1: Created at 1",
        "0: Created at 1",
        "2: Created at 1",
        "-1: Refused(DuplicateWatchId) at 1",
        "-1: Refused(WatchRangeEmpty) at 1",
        "-1: Refused(Compacted) at 1",
        "-1: Refused(PermissionDenied) at 1",
        "1: Canceled at 1",
        "2: Canceled at 1",
        "0: k=v@2",
    ]);
}

#[test]
fn a_revision_comes_in_operation_order_and_a_delete_in_key_order() {
    let mut rig = Rig::new(WatchLimits::default());
    rig.store.run(txn(["c", "a", "b"].map(|key| put(key, "old"))));
    rig.watch(WatchCreate { prev_kv: true, ..from(Span::from_key(""), 0) });
    rig.store.run(txn([put("z", "1"), put("b", "2"), delete(Span::from_key("a")), put("c", "3")]));
    rig.expect(["0: Created at 2", "0: z=1@3 b=2@3(old) -a@3(old) -b@3(old) -c@3(old) -z@3 c=3@3"]);
}

#[test]
fn a_watch_from_the_compacted_revision_gets_its_delete_and_one_from_below_is_told() {
    let mut rig = Rig::new(WatchLimits::default());
    let [_, deleted, _] = [put("k", "1"), delete(Span::key("k")), put("k", "2")].map(|op| rig.store.run(op));
    rig.store.compact(deleted);
    rig.watch(WatchCreate { prev_kv: true, ..from(Span::key("k"), 3) });
    rig.expect(["0: Created at 4", "0: -k@3 k=2@4"]);
    rig.watch(from(Span::key("k"), 2));
    rig.expect(["1: Created at 4", "1: Compacted(Revision(3)) at 0"]);
}

#[test]
fn a_delete_at_the_mark_survives_a_restart_at_any_stage_of_discarding() {
    for budget in 0..4 {
        let mut rig = Rig::new(WatchLimits::default());
        let [_, _, deleted] = [put("k", "1"), put("k", "2"), delete(Span::key("k"))].map(|op| rig.store.run(op));
        rig.store.compacted = deleted;
        for partition in &mut rig.store.partitions {
            partition.discard_step(deleted, budget);
        }
        rig.store.reload(1);
        rig.watch(from(Span::key("k"), 4));
        rig.expect(["0: Created at 4", "0: -k@4"]);
    }
}

#[test]
fn a_compaction_that_overtakes_the_pump_costs_a_live_watch_nothing() {
    let mut rig = Rig::new(WatchLimits::default());
    rig.watch(WatchCreate { prev_kv: true, ..from(Span::key("k"), 0) });
    rig.store.run(put("k", "1"));
    rig.store.compacted = rig.store.run(put("k", "2"));
    rig.expect(["0: Created at 1", "0: k=1@2 k=2@3(1)"]);
}

#[test]
fn a_notice_never_overtakes_an_event_of_a_slow_reader() {
    let mut rig = Rig::new(WatchLimits::tiny());
    rig.watch(from(Span::all(), 0));
    let mut responses = Vec::new();
    for number in 0..300 {
        rig.store.run(put(format!("{number}"), ""));
        rig.send(WatchRequest::Progress);
        rig.pump();
        responses.extend(rig.hub.next(rig.stream));
    }
    responses.extend(rig.drain());
    let notices = responses.iter().positions(|response| matches!(response.notice, WatchNotice::Progress)).collect_vec();
    assert_eq!(notices.len(), 300);
    for at in notices {
        assert_eq!(revisions(&responses[..at]), (2..=responses[at].revision.0).collect_vec());
    }
}

#[test]
fn a_quiet_watch_from_the_past_gets_a_notice_of_the_present() {
    let mut rig = Rig::new(WatchLimits::default());
    rig.send(WatchRequest::Progress);
    for _ in 0..9 {
        rig.store.run(put("other", ""));
    }
    rig.watch(from(Span::key("quiet"), 2));
    rig.send(WatchRequest::Progress);
    rig.expect(["0: Created at 10", "-1: Progress at 10"]);
}

#[test]
fn the_timer_notifies_only_watches_that_asked_and_had_no_event() {
    let mut rig = Rig::new(WatchLimits::default());
    for (key, progress_notify, start) in [("busy", true, 0), ("quiet", true, 0), ("quiet", false, 0), ("k", true, 99)] {
        rig.watch(WatchCreate { progress_notify, ..from(Span::key(key), start) });
    }
    rig.store.run(put("busy", ""));
    rig.now = rig.now + Duration::from_secs(599);
    assert_eq!(rig.drain().len(), 5);
    rig.now = rig.now + Duration::from_secs(61);
    rig.expect(["1: Progress at 2"]);
    rig.now = rig.now + Duration::from_secs(660);
    rig.expect(["0: Progress at 2", "1: Progress at 2"]);
}

#[test]
fn a_snapshot_repeats_nothing_and_skips_nothing_silently() {
    let mut rig = Rig::new(WatchLimits::default());
    rig.watch(from(Span::key("k"), 0));
    rig.store.run(put("k", "1"));
    rig.expect(["0: Created at 1", "0: k=1@2"]);
    let mark = rig.store.run(put("k", "2"));
    rig.store.compact(mark);
    rig.store.reload(100);
    rig.expect(["0: k=2@3"]);
    let [_, mark] = [put("k", "3"), put("k", "4")].map(|op| rig.store.run(op));
    rig.store.compact(mark);
    rig.store.reload(100);
    rig.expect(["0: Compacted(Revision(5)) at 0"]);
}

#[test]
fn a_future_watch_hears_nothing_before_its_start_even_across_a_snapshot() {
    let mut rig = Rig::new(WatchLimits::default());
    rig.watch(from(Span::key("k"), 6));
    let [.., mark] = ["1", "2", "3"].map(|value| rig.store.run(put("k", value)));
    rig.store.compact(mark);
    rig.store.reload(100);
    rig.send(WatchRequest::Progress);
    rig.expect(["0: Created at 1"]);
    rig.store.run(put("k", "4"));
    rig.store.run(put("k", "5"));
    rig.send(WatchRequest::Progress);
    rig.expect(["0: k=5@6", "-1: Progress at 6"]);
}

#[test]
fn catching_up_takes_small_steps_and_bounded_memory() {
    let mut rig = Rig::new(WatchLimits { stream_buffer_bytes_max: 100_000, step_work: 100, ..WatchLimits::default() });
    for number in 0..20_000 {
        rig.store.run(put(format!("{}", number % 500), ""));
    }
    rig.watch(from(Span::all(), 1));
    let mut buffered = vec![0];
    while rig.pump() {
        buffered.push(rig.buffered_bytes());
    }
    assert!(buffered.iter().tuple_windows().all(|(before, after)| after - before < 40_000));
    assert!(rig.buffered_bytes() < 100_000);
    assert_eq!(revisions(&rig.drain()), (2..20_002).collect_vec());
}

#[test]
fn a_watch_half_a_million_revisions_behind_catches_up_in_steps_between_which_writes_go_on() {
    let limits = WatchLimits::default();
    let mut rig = Rig::new(limits.clone());
    for number in 0..500_000 {
        rig.store.run(put(format!("{}", number % 8), ""));
    }
    rig.watch(from(Span::all(), 1));
    let mut next = 2;
    while rig.hub.lagging_count() > 0 {
        rig.store.run(put("meanwhile", ""));
        rig.pump();
        assert!(rig.buffered_bytes() < limits.stream_buffer_bytes_max);
        let step = revisions(&std::iter::from_fn(|| rig.hub.next(rig.stream)).collect_vec());
        assert!((1..=3 * limits.step_work).contains(&step.len()), "{}", step.len());
        assert!(step.iter().copied().eq(next..next + step.len() as i64));
        next += step.len() as i64;
    }
    assert_eq!(rig.store.run(put("live", "")), Revision(next));
    assert_eq!(revisions(&rig.drain()), [next]);
}

#[test]
fn a_watch_from_a_revision_that_the_feed_has_half_read_gets_all_of_it() {
    let mut rig = Rig::new(WatchLimits { step_work: 3, ..WatchLimits::default() });
    rig.watch(from(Span::key("idle"), 0));
    rig.store.run(txn((0..30).map(|number| put(format!("{number}"), ""))));
    assert!(rig.pump());
    rig.watch(from(Span::all(), 2));
    assert_eq!(revisions(&rig.drain()), [2; 30]);
}

#[test]
fn a_watch_canceled_inside_a_revision_leaves_nothing_to_the_next() {
    let mut rig = Rig::new(WatchLimits { step_work: 3, ..WatchLimits::default() });
    rig.store.run(txn((0..30).map(|number| put(format!("{number}"), ""))));
    rig.watch(from(Span::all(), 2));
    assert!(rig.pump());
    rig.send(WatchRequest::Cancel(WatchId(0)));
    rig.watch(from(Span::key("7"), 2));
    rig.expect(["0: Created at 2", "0: Canceled at 2", "1: Created at 2", "1: 7=@2"]);
}

#[test]
fn a_notice_is_never_below_an_event_that_came_by_catching_up_ahead_of_the_feed() {
    let mut rig = Rig::new(WatchLimits { step_work: 3, ..WatchLimits::default() });
    rig.watch(from(Span::key("idle"), 0));
    rig.watch(from(Span::key("k"), 1));
    rig.send(WatchRequest::Progress);
    for _ in 0..50 {
        rig.store.run(put("other", ""));
    }
    rig.store.run(put("k", "v"));
    rig.expect(["0: Created at 1", "1: Created at 1", "1: k=v@52", "-1: Progress at 52"]);
}

#[test]
fn a_narrow_watch_catches_up_without_reading_the_changes_of_other_keys() {
    let mut rig = Rig::new(WatchLimits { step_work: 100, ..WatchLimits::default() });
    for number in 2..5000 {
        rig.store.run(put(if number == 2500 { "a/1" } else { "b" }, ""));
    }
    rig.watch(from(Span::prefix("a/"), 1));
    assert!(!rig.pump());
    rig.expect(["0: Created at 4999", "0: a/1=@2500"]);
}

#[test]
fn a_stream_that_is_not_read_stops_growing_and_holds_no_other_back() {
    let mut rig = Rig::new(WatchLimits::tiny());
    rig.watch(from(Span::key("k"), 0));
    let stalled = std::mem::replace(&mut rig.stream, rig.hub.open());
    rig.watch(from(Span::key("k"), 0));
    for revision in 2..1000 {
        rig.store.run(put("k", ""));
        assert_eq!(revisions(&rig.drain()), [revision]);
    }
    assert!(rig.buffered_bytes() < WatchLimits::tiny().stream_buffer_bytes_max);
    rig.store.compact(Revision(500));
    rig.stream = stalled;
    let responses = rig.drain();
    let received = revisions(&responses);
    assert_eq!(received, (2..2 + received.len() as i64).collect_vec());
    assert_eq!(responses.last().map(describe).unwrap(), "0: Compacted(Revision(500)) at 0");
}

#[test]
fn only_a_watch_that_asked_gets_a_large_revision_in_fragments() {
    let mut rig = Rig::new(WatchLimits { fragment_bytes: 250, ..WatchLimits::default() });
    rig.watch(WatchCreate { fragment: true, ..from(Span::all(), 0) });
    rig.watch(from(Span::all(), 0));
    rig.drain();
    rig.store.run(put("a", ""));
    rig.store.run(txn(["b", "c", "d"].map(|key| put(key, ""))));
    rig.expect(["0: a=@2", "0: b=@3 c=@3 ...", "0: d=@3", "1: a=@2", "1: b=@3 c=@3 d=@3"]);
}

#[test]
fn watches_past_a_limit_are_refused_and_unread_answers_stop_growing() {
    let mut rig = Rig::with_memory(WatchLimits { watches_per_stream_max: 2, ..WatchLimits::default() }, 5600);
    for key in ["a", &"long".repeat(400), "b", "c"] {
        rig.watch(from(Span::key(key.to_owned()), 0));
    }
    let refused = "-1: Refused(TooManyRequests) at 1";
    rig.expect(["0: Created at 1", refused, "1: Created at 1", refused]);
    for id in 1..1000 {
        rig.send(WatchRequest::Cancel(WatchId(id)));
        rig.watch(from(Span::key("k"), 0));
    }
    assert!(rig.hub.streams[rig.stream.0].outbox.notice_count() < 10);
    let answers = rig.drain().into_iter().filter(|response| !matches!(response.notice, WatchNotice::Canceled));
    assert_eq!(answers.count(), 999);
}
