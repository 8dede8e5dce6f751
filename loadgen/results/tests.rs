use fastrand::Rng;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};

use super::merge::merge;
use super::timeline::INTERVALS_MAX;
use super::*;
use crate::tally::Operation;

fn interval(at_seconds: u64, tally: &Tally) -> Interval {
    Interval { at_seconds, summary: Summary::new(tally, 1.0), store_bytes: Some(1 << 20), server_resident_bytes: None }
}

/// A run with a second for each tally.
pub fn run_of(seconds: &[Tally]) -> Run {
    let (mut total, mut timeline) = (Tally::default(), Timeline::default());
    for (at_seconds, tally) in (0..).zip(seconds) {
        total.merge(tally);
        timeline.add(interval(at_seconds, tally)).unwrap();
    }
    Run::new(UNIX_EPOCH, &total, timeline, CpuTime::default())
}

/// As it comes back from its file.
pub fn report_of(run: Run) -> Report {
    let report = Report::new(Kind::Mixed, Protocol::Native, Origin::here(Settings::new(), None), run.into());
    serde_json::from_str(&serde_json::to_string(&report).unwrap()).unwrap()
}

pub fn tally_of(samples: &[(Operation, u64)]) -> Tally {
    let mut tally = Tally::default();
    samples.iter().for_each(|&(operation, latency_ns)| tally.record(operation, 1, latency_ns));
    tally
}

#[test]
fn merged_percentiles_equal_those_of_the_combined_samples() {
    let mut rng = Rng::with_seed(1);
    let mut samples = |count, latency_ns_max| {
        let sample = |_| (if rng.bool() { Operation::Get } else { Operation::Put }, rng.u64(1000..latency_ns_max));
        Vec::from_iter((0..count).map(sample))
    };
    let quick = [samples(9000, 2_000_000), samples(7000, 1_000_000)];
    let slow = [samples(300, 900_000_000), samples(500, 50_000_000)];
    let reports = [&quick, &slow].map(|seconds| report_of(run_of(&seconds.each_ref().map(|each| tally_of(each)))));
    let merged = merge(&reports).unwrap().findings.run;

    let combined = run_of(&[0, 1].map(|second| tally_of(&[&quick[second][..], &slow[second]].concat())));
    assert_eq!(serde_json::to_value(&merged).unwrap(), serde_json::to_value(&combined).unwrap());
    let mut sorted = Vec::from_iter(quick.iter().chain(&slow).flatten().map(|&(_, latency_ns)| latency_ns));
    sorted.sort_unstable();
    for (percentile, found_us) in merged.percentiles_us {
        let exact_ns = sorted[(percentile / 100.0 * sorted.len() as f64).ceil() as usize - 1];
        assert!((found_us * 1e3 / exact_ns as f64 - 1.0).abs() < 0.001, "p{percentile}");
    }
}

#[test]
fn a_result_is_not_merged_twice() {
    let [first, second] = [(); 2].map(|()| report_of(run_of(&[tally_of(&[(Operation::Put, 5000)])])));
    let pair = [first, second];
    let both = merge(&pair).unwrap();
    let [first, _] = pair;
    assert!(merge(&[both, first]).is_err_and(|error| error.to_string().contains("twice")));
}

#[test]
fn a_failover_that_one_generator_saw_is_in_the_merged_result() {
    let seeing = |changes| report_of(Run { primary_changes_at_seconds: changes, ..run_of(&[Tally::default()]) });
    let merged = merge(&[vec![], vec![0.5], vec![]].map(seeing)).unwrap();
    assert_eq!(merged.findings.run.primary_changes_at_seconds, [0.5]);
}

#[test]
fn unsent_requests_that_are_overdue_count_against_a_target() {
    let holds = |slow: usize, unsent: usize| {
        let latency_ns = |number| if number < slow { 9_000_000 } else { 1000 };
        let mut tally = tally_of(&Vec::from_iter((0..10_000 - unsent).map(|each| (Operation::Put, latency_ns(each)))));
        tally.incidents.unsent = unsent as u64;
        Run { rate: Some(10_000), ..run_of(&[tally]) }.holds(1000.0).unwrap()
    };
    assert_eq!([holds(95, 10), holds(15, 90), holds(25, 90), holds(105, 0)], [true, true, false, false]);
}

#[test]
fn a_long_run_has_longer_intervals_and_loses_nothing() {
    let (tally, mut timeline) = (tally_of(&[(Operation::Put, 5000)]), Timeline::default());
    for at_seconds in [0, 1, 2, 3, INTERVALS_MAX, INTERVALS_MAX + 1] {
        timeline.add(interval(at_seconds, &tally)).unwrap();
    }
    let found = timeline.intervals.iter().map(|each| (each.at_seconds, each.summary.seconds, each.summary.ops));
    assert_eq!(Vec::from_iter(found), [(0, 2.0, 2), (2, 2.0, 2), (INTERVALS_MAX, 2.0, 2)]);
}

#[test]
fn the_interval_log_has_all_operations_and_each() {
    let tally = tally_of(&[(Operation::Get, 1_000_000), (Operation::Put, 4_000_000)]);
    let log = run_of(&[tally.clone(), tally]).interval_log().unwrap();
    let lines = IntervalLogIterator::new(&log).filter_map(|entry| match entry.unwrap() {
        LogEntry::Interval(line) => {
            Some((line.start_timestamp().as_secs(), line.tag().map(|tag| tag.as_str()), line.max().round()))
        }
        _ => None,
    });
    let second = |at| [(at, None, 4.0), (at, Some("get"), 1.0), (at, Some("put"), 4.0)];
    assert_eq!(Vec::from_iter(lines), [second(0), second(1)].concat());
}
