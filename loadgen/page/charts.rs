//! What each chart shows.

use bytesize::ByteSize;
use itertools::Itertools;

use super::Entry;
use super::plot::{Axis, Chart, Line, Rule, Scale, Stroke};
use crate::options::ChartKind;
use crate::results::{Interval, Run, latency_us};
use crate::tally::Histogram;
use crate::terminal::{rate, time};

const LATENCY: Axis = Axis { scale: Scale::Logarithmic, label: time };
const RATE: Axis = Axis { scale: Scale::Linear, label: rate };
const SECONDS: Axis = Axis { scale: Scale::Linear, label: |seconds| format!("{} s", (seconds * 1e3).round() / 1e3) };
const BYTES: Axis = Axis { scale: Scale::Linear, label: |bytes| ByteSize(bytes as u64).display().si().to_string() };
/// A percentile stands at the number of requests of which one is slower.
const PERCENTILE: Axis =
    Axis { scale: Scale::Decades, label: |one_in| format!("p{}", (1e8 - 1e8 / one_in).round() / 1e6) };
const POINTS_PER_DECADE: f64 = 16.0;

type Points = Vec<(f64, f64)>;

impl Entry {
    fn line(&self, what: &str, stroke: Stroke, points: Points) -> Line {
        let name = if what.is_empty() { self.name.clone() } else { format!("{}, {what}", self.name) };
        Line { name, colour: self.colour, stroke, points }
    }

    /// Each interval stands at its end.
    fn over_time(&self, value: impl Fn(&Interval) -> Option<f64>) -> Points {
        let intervals = &self.report.findings.run.timeline.intervals;
        intervals.iter().filter_map(|interval| Some((interval.end_seconds(), value(interval)?))).collect()
    }

    /// Each rate's last run, which in a search is the one that decided.
    fn over_rates(&self, latency_us: impl Fn(&Run) -> f64) -> Points {
        let steps = self.report.findings.steps.iter().rev().filter(|step| step.summary.ops > 0);
        let points = steps.filter_map(|step| Some((step.rate?, latency_us(step)))).unique_by(|point| point.0);
        points.sorted_by_key(|point| point.0).map(|(rate, latency_us)| (rate as f64, latency_us)).collect()
    }

    fn percentile_lines(&self) -> Vec<Line> {
        match self.tally.operations.len() {
            2 | 3 => {
                let each = self.tally.operations.iter().zip([Stroke::Solid, Stroke::Dashed, Stroke::Dotted]);
                each.map(|((name, tally), stroke)| self.line(&name.to_string(), stroke, curve(&tally.latencies)))
                    .collect()
            }
            _ => vec![self.line("", Stroke::Solid, curve(&self.tally.all_operations().latencies))],
        }
    }
}

/// From the median to the highest percentile that the samples can tell.
fn curve(latencies: &Histogram) -> Points {
    let places = (0..).map(|step| 2.0 * 10_f64.powf(f64::from(step) / POINTS_PER_DECADE));
    let places = places.take_while(|&one_in| one_in <= latencies.len().min(1_000_000) as f64);
    places.map(|one_in| (one_in, latency_us(latencies, 100.0 - 100.0 / one_in))).collect()
}

fn lines(kind: ChartKind, entry: &Entry) -> Vec<Line> {
    let positive = |value: f64| Some(value).filter(|&value| value > 0.0);
    let over_time =
        |what, stroke, value: &dyn Fn(&Interval) -> Option<f64>| entry.line(what, stroke, entry.over_time(value));
    match kind {
        ChartKind::Rates => vec![
            entry.line("p99", Stroke::Solid, entry.over_rates(|step| step.summary.latencies.p99_us)),
            entry.line("p50", Stroke::Dashed, entry.over_rates(|step| step.summary.latencies.p50_us)),
        ],
        ChartKind::Percentiles => entry.percentile_lines(),
        ChartKind::Throughput => {
            // A short last interval's rate would be mostly noise.
            let is_telling = |each: &Interval| each.summary.seconds >= 0.25 || each.at_seconds == 0;
            let per_second = |each: &Interval, count: u64| {
                positive(each.summary.seconds).filter(|_| is_telling(each)).map(|seconds| count as f64 / seconds)
            };
            let errors = entry.over_time(|each| per_second(each, each.summary.errors));
            let errors = errors.iter().any(|point| point.1 > 0.0).then(|| entry.line("errors", Stroke::Dotted, errors));
            [over_time("", Stroke::Solid, &|each| is_telling(each).then_some(each.summary.ops_per_s))]
                .into_iter()
                .chain(errors)
                .collect()
        }
        ChartKind::Latency => vec![
            over_time("p99", Stroke::Solid, &|each| positive(each.summary.latencies.p99_us)),
            over_time("p50", Stroke::Dashed, &|each| positive(each.summary.latencies.p50_us)),
            over_time("max", Stroke::Dotted, &|each| positive(each.summary.latencies.max_us)),
        ],
        ChartKind::Stalls => vec![over_time("", Stroke::Solid, &|each| positive(each.summary.incidents.stall_max_us))],
        ChartKind::Memory => vec![
            over_time("store", Stroke::Solid, &|each| Some(each.store_bytes? as f64)),
            over_time("resident", Stroke::Dashed, &|each| Some(each.server_resident_bytes? as f64)),
        ],
    }
}

/// `None` if the results have nothing for it.
pub fn chart(kind: ChartKind, entries: &[Entry]) -> Option<Chart> {
    let (title, x, y) = match kind {
        ChartKind::Rates => ("Latency against the rate offered", Axis { scale: Scale::Logarithmic, ..RATE }, LATENCY),
        ChartKind::Percentiles => ("Latency by percentile", PERCENTILE, LATENCY),
        ChartKind::Throughput => ("Throughput over time", SECONDS, RATE),
        ChartKind::Latency => ("Latency over time", SECONDS, LATENCY),
        ChartKind::Stalls => ("Longest time with no success", SECONDS, Axis { scale: Scale::Linear, ..LATENCY }),
        ChartKind::Memory => ("Size of the store", SECONDS, BYTES),
    };
    let failovers = entries.iter().flat_map(|entry| {
        let moments = entry.report.findings.run.primary_changes_at_seconds.iter();
        moments.map(|&at| Rule::AtX(at, "new primary", entry.colour))
    });
    let targets = entries.iter().filter_map(|entry| entry.report.findings.target_p99_us).dedup();
    let rules = match kind {
        ChartKind::Rates => targets.map(|target| Rule::AtY(target, "target")).collect(),
        ChartKind::Percentiles => Vec::new(),
        _ => failovers.collect(),
    };
    let lines =
        entries.iter().flat_map(|entry| lines(kind, entry)).filter(|line| !line.points.is_empty()).collect_vec();
    (!lines.is_empty()).then_some(Chart { title: title.into(), x, y, lines, rules })
}
