//! The tables that compare results: a column for each.

use std::collections::BTreeSet;

use html_escape::encode_text;
use itertools::Itertools;

use super::Entry;
use crate::options::name_of;
use crate::results::{Latencies, Origin, Report, Run};
use crate::terminal::{harmless, rate, time};

struct Table<'a> {
    entries: &'a [Entry],
    rows: String,
}

impl<'a> Table<'a> {
    fn new(entries: &'a [Entry]) -> Self {
        let head = |entry: &Entry| {
            let (red, green, blue) = (entry.colour.0, entry.colour.1, entry.colour.2);
            format!("<th style=\"border-color: rgb({red} {green} {blue})\">{}</th>", encode_text(&entry.name))
        };
        Self { entries, rows: format!("<tr class=\"names\"><td></td>{}</tr>\n", entries.iter().map(head).join("")) }
    }

    /// A row that no result has anything for is left out.
    fn row(&mut self, name: &str, cell: impl Fn(&Report) -> Option<String>) {
        let cells = self.entries.iter().map(|entry| cell(&entry.report)).collect_vec();
        if cells.iter().any(Option::is_some) {
            let cell = |text: Option<String>| format!("<td>{}</td>", encode_text(&harmless(text.unwrap_or_default())));
            self.rows += &format!("<tr><th>{}</th>{}</tr>\n", encode_text(name), cells.into_iter().map(cell).join(""));
        }
    }

    fn run_row(&mut self, name: &str, cell: impl Fn(&Run) -> Option<String>) {
        self.row(name, |report| cell(&report.findings.run));
    }

    fn html(self) -> String {
        format!("<table>\n{}</table>", self.rows)
    }
}

fn spread(latencies: Latencies) -> String {
    [latencies.p50_us, latencies.p99_us, latencies.p999_us, latencies.max_us].map(time).join(" · ")
}

pub fn figures(entries: &[Entry]) -> String {
    let mut table = Table::new(entries);
    let nonzero = |count: u64| (count > 0).then(|| count.to_string());
    table.row("Workload", |report| {
        let server = report.origin.server_version.clone().unwrap_or_else(|| name_of(report.protocol));
        Some(format!("{} on {server}", name_of(report.workload)))
    });
    table.row("Highest rate", |report| {
        let found = report.findings.found_rate.map_or("none".into(), |found| rate(found as f64));
        Some(format!("{found} with p99 ≤ {}", time(report.findings.target_p99_us?)))
    });
    table.run_row("Throughput", |run| {
        let offered =
            run.rate.map_or("in a closed loop".into(), |offered| format!("of {} offered", rate(offered as f64)));
        Some(format!("{} {offered}, for {}", rate(run.summary.ops_per_s), time(run.summary.seconds * 1e6)))
    });
    table.run_row("p50 · p99 · p99.9 · max", |run| Some(spread(run.summary.latencies)));
    let operations = BTreeSet::from_iter(entries.iter().flat_map(|entry| entry.tally.operations.keys()));
    for operation in operations.iter().filter(|_| operations.len() > 1) {
        table.run_row(&format!("… of {operation}"), |run| {
            Some(spread(run.summary.operations.get(operation)?.latencies))
        });
    }
    table.run_row("Longest stall", |run| Some(run.summary.incidents.stall_max_us).filter(|&us| us > 0.0).map(time));
    table.run_row("Errors", |run| Some(run.summary.errors.to_string()));
    table.run_row("First error", |run| run.summary.incidents.first_error.clone());
    table.run_row("Unsent", |run| nonzero(run.summary.incidents.unsent));
    table.run_row("Conflicts", |run| nonzero(run.summary.incidents.conflicts));
    table.run_row("Server CPU for each", |run| run.server_cpu_us_per_op.map(time));
    table.run_row("Client CPU for each", |run| run.client_cpu_us_per_op.map(time));
    table.run_row("The generator may be the limit", |run| run.bottleneck.clone());
    table.row("Failure", |report| report.findings.failure.clone());
    table.html()
}

pub fn settings(entries: &[Entry]) -> String {
    let mut table = Table::new(entries);
    table.run_row("Started", |run| Some(humantime::format_rfc3339_seconds(run.started()).to_string()));
    // Where merged generators differ, each one's value is shown.
    let each = |report: &Report, value: &dyn Fn(&Origin) -> Option<String>| {
        let values = report.origins().iter().filter_map(value).collect_vec();
        if values.iter().all_equal() { values.into_iter().next() } else { Some(values.join("; ")) }
    };
    table.row("Generators", |report| Some(report.origins().len().to_string()));
    table.row("Host", |report| each(report, &|origin| Some(origin.host.clone())));
    table.row("Generator's version", |report| each(report, &|origin| Some(origin.generator_version.clone())));
    let origins = entries.iter().flat_map(|entry| entry.report.origins());
    for name in BTreeSet::from_iter(origins.flat_map(|origin| origin.settings.keys())) {
        table.row(name, |report| each(report, &|origin| origin.settings.get(name).cloned()));
    }
    table.html()
}
