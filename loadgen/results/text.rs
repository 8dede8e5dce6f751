//! Results for a terminal.

use std::fmt::{self, Display, Formatter};

use super::{Findings, Interval, Latencies, Report, Run, Summary};
use crate::terminal::{harmless, rate, time};

impl Display for Latencies {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let [p50, p99, p999, max] = [self.p50_us, self.p99_us, self.p999_us, self.max_us].map(time);
        write!(out, "p50 {p50}, p99 {p99}, p99.9 {p999}, max {max}")
    }
}

/// The columns that seconds and steps share.
fn columns(summary: &Summary, out: &mut Formatter<'_>) -> fmt::Result {
    let Latencies { p50_us, p99_us, max_us, .. } = summary.latencies;
    let [p50, p99, max, stall] = [p50_us, p99_us, max_us, summary.incidents.stall_max_us].map(time);
    write!(out, "{:>8}  p50 {p50:>7}  p99 {p99:>7}  max {max:>7}  stall {stall:>7}", rate(summary.ops_per_s))?;
    for (operation, each) in summary.operations.iter().filter(|_| summary.operations.len() > 1) {
        write!(out, "  {operation} p99 {:>7}", time(each.latencies.p99_us))?;
    }
    let counts = [(summary.errors, "errors"), (summary.incidents.unsent, "unsent")];
    counts.iter().filter(|(count, _)| *count > 0).try_for_each(|(count, name)| write!(out, "  {count} {name}"))
}

impl Display for Interval {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "{:>4} s  ", self.at_seconds + 1)?;
        columns(&self.summary, out)
    }
}

/// One run of a search or a sweep, in a line.
pub struct Step<'a>(pub &'a Run);

impl Display for Step<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self(run) = self;
        write!(out, "{:<12}", run.rate.map_or("closed loop".into(), |offered| format!("at {}", rate(offered as f64))))?;
        columns(&run.summary, out)?;
        run.held.map_or(Ok(()), |held| write!(out, "  {}", if held { "holds" } else { "misses" }))?;
        run.bottleneck.as_ref().map_or(Ok(()), |_| write!(out, "  (generator busy)"))
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Findings { run, steps, target_p99_us, found_rate, .. } = &self.findings;
        let Run { summary, .. } = run;
        let mut line = |name: &str, text: &dyn Display| writeln!(out, "{name:<11} {}", harmless(text));
        match (target_p99_us, found_rate) {
            (Some(target), Some(found)) => line("found", &format_args!("{found}/s holds p99 to {}", time(*target)))?,
            (None, _) => steps.iter().try_for_each(|step| line("step", &Step(step)))?,
            (Some(_), None) => {}
        }
        let Summary { ops, ops_per_s, seconds, incidents, .. } = summary;
        line("throughput", &format_args!("{ops_per_s:.0}/s ({ops} in {seconds:.2} s)"))?;
        line("latency", &summary.latencies)?;
        for (operation, each) in summary.operations.iter().filter(|_| summary.operations.len() > 1) {
            let text = format_args!("{} ({} done, {} errors)", each.latencies, each.ops, each.errors);
            line(&format!("  {operation}"), &text)?;
        }
        if incidents.stall_max_us > 0.0 {
            line("stall", &format_args!("{} with no success, at the longest", time(incidents.stall_max_us)))?;
        }
        for at in &run.primary_changes_at_seconds {
            line("failover", &format_args!("a new primary was seen at {at:.1} s"))?;
        }
        for (name, us_per_op) in [("client CPU", run.client_cpu_us_per_op), ("server CPU", run.server_cpu_us_per_op)] {
            us_per_op.map_or(Ok(()), |us| line(name, &format_args!("{} for each", time(us))))?;
        }
        let counts = [
            ("conflicts", incidents.conflicts),
            ("events", incidents.events),
            ("unsent", incidents.unsent),
            ("refusals", incidents.refusals),
        ];
        counts.iter().filter(|(_, count)| *count > 0).try_for_each(|(name, count)| line(name, count))?;
        if let Some(reason) = &run.bottleneck {
            line("bottleneck", &format_args!("the generator may be the limit: {reason}"))?;
        }
        let first = incidents.first_error.as_ref().map(|error| format!(", the first: {error}"));
        line("errors", &format_args!("{}{}", summary.errors, first.unwrap_or_default()))
    }
}
