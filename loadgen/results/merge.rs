//! One result from those of generators that ran together.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use itertools::Itertools;

use super::{Findings, Report, Run, Timeline};
use crate::tally::Tally;
use crate::usage::CpuTime;

pub fn merge_files(paths: &[PathBuf]) -> anyhow::Result<Report> {
    let reports: Vec<_> = paths.iter().map(|path| Report::load(path)).try_collect()?;
    for (path, report) in paths.iter().zip(&reports) {
        check_fit(&reports[0], report).with_context(|| format!("can't merge {path:?}"))?;
    }
    merge(&reports)
}

fn check_fit(first: &Report, report: &Report) -> anyhow::Result<()> {
    let (ours, theirs) = (&first.findings.run, &report.findings.run);
    ensure!(report.findings.steps.is_empty(), "it is a search or a sweep");
    ensure!((report.workload, report.protocol) == (first.workload, first.protocol), "its workload or protocol differs");
    ensure!(theirs.started_unix_ms == ours.started_unix_ms, "it started at another time; give all the same --start-at");
    ensure!(theirs.rate.is_some() == ours.rate.is_some(), "one loop is open and another closed");
    Ok(())
}

pub(super) fn merge(reports: &[Report]) -> anyhow::Result<Report> {
    let merged_from = reports.iter().flat_map(Report::origins).cloned().collect_vec();
    ensure!(merged_from.iter().map(|origin| &origin.id).all_unique(), "one generator's result is given twice");

    let runs = || reports.iter().map(|report| &report.findings.run);
    let (mut tally, mut timeline) = (Tally::default(), Timeline::default());
    for run in runs() {
        tally.merge(&run.summary.tally()?);
        timeline.coarsen(run.timeline.interval_seconds)?;
        run.timeline.intervals.iter().try_for_each(|interval| timeline.add(interval.clone()))?;
    }
    // Each generator saw the servers' work for all of them.
    let in_all = |run: &Run, us_per_op: Option<f64>| Some(us_per_op? * run.summary.ops as f64);
    let cpu_time = CpuTime {
        client_us: runs().map(|run| in_all(run, run.client_cpu_us_per_op)).sum(),
        server_us: runs().filter_map(|run| in_all(run, run.server_cpu_us_per_op)).reduce(f64::max),
    };
    let first = &reports[0];
    let mut run = Run::new(first.findings.run.started(), &tally, timeline, cpu_time);
    run.rate = runs().filter_map(|run| run.rate).reduce(usize::saturating_add);
    run.set_busy_percent(runs().filter_map(|run| run.client_busy_percent).reduce(f64::max));
    // All watched one cluster, but some may have ended early or been unable to look.
    let changes = runs().map(|run| &run.primary_changes_at_seconds).max_by_key(|changes| changes.len());
    run.primary_changes_at_seconds = changes.cloned().unwrap_or_default();
    let failure = reports.iter().find_map(|report| report.findings.failure.clone());
    let report = Report::new(first.workload, first.protocol, first.origin.clone(), Findings { failure, ..run.into() });
    Ok(Report { label: first.label.clone(), merged_from, ..report })
}
