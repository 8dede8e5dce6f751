use super::story::{millis, story};
use crate::api::{Request, Revision, Span, WatchCreate};
use crate::engine::node::Call;
use crate::testing::sim::Crash;
use crate::testing::sim::requests::{delete, put};

#[test]
fn a_watch_from_the_compaction_mark_gets_the_delete_made_there() {
    story(3, |cluster| {
        cluster.write(put("k", "first"));
        let deleted = cluster.write(delete(Span::key("k")));
        let again = cluster.write(put("k", "second"));
        cluster.compact(deleted);
        cluster.settle();
        for place in cluster.places() {
            let watcher = cluster.watch_from(place, Span::key("k"), deleted);
            assert_eq!(cluster.revisions_watched(watcher), [deleted, again]);
        }
    });
}

#[test]
fn a_delete_at_the_mark_survives_a_crash_during_compaction_and_a_checkpoint_after_it() {
    story(1, |cluster| {
        (0..30).for_each(|_| _ = cluster.write(put("k", "old")));
        let deleted = cluster.write(delete(Span::key("k")));
        cluster.submit(0, Call::internal(Request::Compact { revision: deleted, physical: true }));
        cluster.run_to(|cluster| cluster.history().meta().compacted == deleted);
        for _ in 0..2 {
            cluster.restart(0, Crash::PowerLoss);
            let watcher = cluster.watch_from(0, Span::key("k"), deleted);
            assert_eq!(cluster.revisions_watched(watcher), [deleted]);
            cluster.outrun_logs();
        }
    });
}

#[test]
fn progress_notices_never_overtake_the_events_of_a_slow_reader() {
    story(3, |cluster| {
        let [primary, follower, _] = cluster.roles();
        let watcher = cluster.watch_from(follower, Span::all(), Revision(2));
        for round in 0..60 {
            cluster.set_reading(watcher, round % 10 == 9);
            cluster.begin(primary, put(cluster.key(round % 4, "k"), vec![round; 600]));
            cluster.request_progress(watcher);
            cluster.run_for(millis(1));
        }
        cluster.run_to(|cluster| cluster.history().revision() == Revision(61));
        assert_eq!(cluster.revisions_watched(watcher).len(), 60);
        cluster.run_to(|cluster| cluster.watched(watcher).progress.is_some());
    });
}

#[test]
fn a_quiet_watch_is_told_of_progress_although_most_shards_are_idle() {
    story(3, |cluster| {
        let [_, follower, _] = cluster.roles();
        let watcher = cluster.watch_from(follower, Span::key(cluster.key(1, "quiet")), Revision::FIRST);
        for _ in 0..5 {
            let revision = cluster.write(put(cluster.key(2, "busy"), "x"));
            cluster.run_for(millis(100));
            cluster.request_progress(watcher);
            cluster.run_for(millis(50));
            assert_eq!(cluster.watched(watcher).progress, Some(revision));
        }
    });
}

#[test]
fn a_snapshot_neither_repeats_nor_skips_a_watchers_events() {
    story(3, |cluster| {
        let [_, follower, _] = cluster.roles();
        let watcher = cluster.watch_from(follower, Span::key("k"), Revision::FIRST);
        let mut written = vec![cluster.write(put("k", "before"))];
        assert_eq!(cluster.revisions_watched(watcher), written);
        cluster.force_snapshot(follower, |cluster| written.push(cluster.write(put("k", "missed"))));
        written.push(cluster.write(put("k", "after")));
        assert_eq!(cluster.revisions_watched(watcher), written);
    });
}

#[test]
fn a_watcher_is_told_when_a_snapshot_lacks_the_history_that_it_missed() {
    story(3, |cluster| {
        let [_, follower, _] = cluster.roles();
        let watcher = cluster.watch_from(follower, Span::key("k"), Revision::FIRST);
        cluster.run_for(millis(50));
        cluster.force_snapshot(follower, |cluster| {
            cluster.write(put("k", "missed"));
            let mark = cluster.write(put("k", "kept"));
            cluster.compact(mark);
        });
        assert_eq!(cluster.revisions_watched(watcher), []);
        assert_eq!(cluster.watched(watcher).compacted, Some(Revision(3)));
    });
}

#[test]
fn a_watch_of_the_future_gets_nothing_earlier_from_a_snapshot() {
    story(3, |cluster| {
        let ([_, follower, _], start) = (cluster.roles(), Revision(30));
        let create =
            WatchCreate { span: Span::all(), start_revision: start, progress_notify: true, ..Default::default() };
        let watcher = cluster.watch(follower, create);
        cluster.request_progress(watcher);
        cluster.force_snapshot(follower, |cluster| cluster.request_progress(watcher));
        assert!(cluster.history().revision() < start.previous());
        assert_eq!((cluster.watched(watcher).events.len(), cluster.watched(watcher).progress), (0, None));
        while cluster.write(put("k", "x")) < start {}
        assert_eq!(cluster.revisions_watched(watcher), [start]);
    });
}
