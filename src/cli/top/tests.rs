use super::*;
use crate::api::{CatchUp, Header, MemberId, Revision, ShardStatus, Term};

/// Member `id`, which follows member 1 and has taken `writes` writes, in batches of 4.
fn sample_of(id: u64, name: &str, writes: u64, taken: Instant) -> Sample {
    let shard = ShardStatus { keys: 7, records_total: writes, batches_total: writes / 4, ..ShardStatus::default() };
    let header = Header { member: MemberId(id), revision: Revision(writes as i64), term: Term(2), ..Header::default() };
    let result = Status {
        version: "1.0".into(),
        primary: Some(MemberId(1)),
        seq: writes,
        size_bytes: 250,
        quota_bytes: 1000,
        shards: vec![shard],
        ..Status::default()
    };
    let member = Member { id: MemberId(id), name: name.into(), client_urls: vec![name.into()], ..Member::default() };
    Sample { member, status: Ok(Answer { header, result }), round_trip: Duration::from_millis(1), taken }
}

fn assert_has_line(screen: &str, words: &str) {
    assert!(screen.lines().any(|line| line.split_whitespace().eq(words.split(' '))), "no {words:?} in\n{screen}");
}

#[test]
fn a_successor_that_has_yet_to_publish_its_urls_is_shown_as_rebuilding_with_its_progress() {
    let mut successor = Sample { status: Err("no client URL".into()), ..sample_of(3, "c", 0, Instant::now()) };
    successor.member.client_urls.clear();
    let mut samples = [successor, sample_of(1, "a", 9, Instant::now())];
    assert_has_line(&screen::render(&samples, &[]), "c rebuilding - - - - - -");
    samples[1].status.as_mut().unwrap().result.catch_ups.push(CatchUp { member: MemberId(3), percent: 42 });
    let screen = screen::render(&samples, &[]);
    assert_has_line(&screen, "c rebuilding 42% - - - - - -");
    assert!(!screen.contains('!'), "{screen}");
}

#[test]
fn rates_and_lag_come_from_two_rounds() {
    let (start, later) = (Instant::now(), Duration::from_secs(2));
    let earlier = [sample_of(1, "a", 100, start)];
    let down = Sample { status: Err("refused".into()), ..sample_of(3, "c", 0, start) };
    let screen =
        screen::render(&[sample_of(2, "b", 490, start), sample_of(1, "a", 500, start + later), down], &earlier);
    assert_has_line(&screen, "Revision 500 200 writes/s compacted at 0");
    assert_has_line(&screen, "b follower 1.0 10 250 B 25% 0 B 1.0 ms");
    assert_has_line(&screen, "c unreachable - - - - - -");
    assert_has_line(&screen, "! c: refused");
    assert_has_line(&screen, "Shards on a");
    assert_has_line(&screen, "0 0 7 0 B 0 B 200 4.0 0");
}

#[test]
fn a_restart_shows_no_rate() {
    let start = Instant::now();
    let screen =
        screen::render(&[sample_of(1, "a", 8, start + Duration::from_secs(1))], &[sample_of(1, "a", 100, start)]);
    assert_has_line(&screen, "0 0 7 0 B 0 B - - 0");
}

#[test]
fn a_name_cannot_drive_the_terminal() {
    let screen = screen::render(&[sample_of(1, "a\x1b[2J\nb", 1, Instant::now())], &[]);
    assert!(!screen.contains('\x1b'));
    assert_has_line(&screen, "Shards on a\\x1b[2J b");
}
