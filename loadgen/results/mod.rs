//! What was measured, as it is saved. The names of the fields are those of the JSON.

mod files;
mod merge;
mod summary;
#[cfg(test)]
pub mod tests;
mod text;
mod timeline;

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

pub use self::merge::merge_files;
pub use self::summary::{Latencies, Summary, latency_us};
pub use self::text::Step;
pub use self::timeline::{Interval, Timeline};
use crate::options::{Kind, Protocol, Settings};
use crate::tally::Tally;
use crate::usage::CpuTime;

/// Rises only when a field changes its meaning.
const FORMAT: u32 = 1;
const PERCENTILES: [f64; 12] = [10.0, 25.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.5, 99.9, 99.95, 99.99, 100.0];
/// A load thread that has work for this much of the time holds requests up.
const BUSY_PERCENT_MAX: f64 = 90.0;

#[derive(Serialize, Deserialize)]
pub struct Report {
    format: u32,
    pub workload: Kind,
    pub protocol: Protocol,
    pub label: Option<String>,
    #[serde(flatten)]
    pub origin: Origin,
    /// If results were merged, where each came from. `origin` is then the first of them.
    pub merged_from: Vec<Origin>,
    #[serde(flatten)]
    pub findings: Findings,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    pub host: String,
    /// Tells one generator's result from another's.
    id: String,
    pub generator_version: String,
    pub server_version: Option<String>,
    pub settings: Settings,
}

#[derive(Serialize, Deserialize)]
pub struct Findings {
    /// Why the run was stopped, or the search came to nothing.
    pub failure: Option<String>,
    pub target_p99_us: Option<f64>,
    pub found_rate: Option<usize>,
    #[serde(flatten)]
    pub run: Run,
    /// Every run of a search or a sweep, in order.
    pub steps: Vec<Run>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub started_unix_ms: u64,
    /// `None` is a closed loop.
    pub rate: Option<usize>,
    /// Whether it held a search's target.
    pub held: Option<bool>,
    #[serde(flatten)]
    pub summary: Summary,
    /// Pairs of a percentile and its latency.
    pub percentiles_us: [(f64, f64); PERCENTILES.len()],
    pub client_cpu_us_per_op: Option<f64>,
    pub server_cpu_us_per_op: Option<f64>,
    /// Of the busiest load thread.
    pub client_busy_percent: Option<f64>,
    /// Why the generator may have been the limit.
    pub bottleneck: Option<String>,
    pub primary_changes_at_seconds: Vec<f64>,
    #[serde(flatten)]
    pub timeline: Timeline,
}

impl Report {
    pub fn new(workload: Kind, protocol: Protocol, origin: Origin, findings: Findings) -> Self {
        Self { format: FORMAT, workload, protocol, label: None, origin, merged_from: Vec::new(), findings }
    }

    /// One for each generator.
    pub fn origins(&self) -> &[Origin] {
        if self.merged_from.is_empty() { std::slice::from_ref(&self.origin) } else { &self.merged_from }
    }
}

impl Origin {
    pub fn here(settings: Settings, server_version: Option<String>) -> Self {
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            // The standard library's hasher has its keys from the operating system.
            id: format!("{:016x}", std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())),
            generator_version: env!("CARGO_PKG_VERSION").into(),
            server_version,
            settings,
        }
    }
}

impl From<Run> for Findings {
    fn from(run: Run) -> Self {
        Self { failure: None, target_p99_us: None, found_rate: None, run, steps: Vec::new() }
    }
}

impl Run {
    /// The tally is the timeline's sum, and the errors of the warm-up.
    pub fn new(started: SystemTime, tally: &Tally, timeline: Timeline, cpu_time: CpuTime) -> Self {
        let all = tally.all_operations();
        let per_op = |us: Option<f64>| us.filter(|_| all.ops > 0).map(|us| us / all.ops as f64);
        Self {
            started_unix_ms: started.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
            rate: None,
            held: None,
            summary: Summary::new(tally, timeline.seconds()),
            percentiles_us: PERCENTILES.map(|percentile| (percentile, latency_us(&all.latencies, percentile))),
            client_cpu_us_per_op: per_op(cpu_time.client_us),
            server_cpu_us_per_op: per_op(cpu_time.server_us),
            client_busy_percent: None,
            bottleneck: None,
            primary_changes_at_seconds: Vec::new(),
            timeline,
        }
    }

    pub fn started(&self) -> SystemTime {
        UNIX_EPOCH + std::time::Duration::from_millis(self.started_unix_ms)
    }

    pub fn set_busy_percent(&mut self, percent: Option<f64>) {
        self.client_busy_percent = percent;
        self.bottleneck = percent.filter(|&percent| percent >= BUSY_PERCENT_MAX).map(|percent| {
            format!(
                "a load thread ran or waited for its core {percent:.0}% of the time; give it more --cores of its own"
            )
        });
    }

    /// Whether an open loop was served with no error, and left at most 1% unsent.
    pub fn kept_up(&self) -> bool {
        let Summary { ops, errors, ref incidents, seconds, .. } = self.summary;
        let is_sent = |rate: usize| incidents.unsent as f64 <= rate as f64 * seconds / 100.0;
        self.rate.is_some_and(is_sent) && ops > 0 && errors == 0
    }

    /// Whether it kept up, and 99% of the requests that were due met the target. An unsent one has no latency on record,
    /// but has missed if it had waited that long by the end.
    pub fn holds(&self, target_us: f64) -> anyhow::Result<bool> {
        let (rate, summary) = (self.rate.unwrap_or(0) as f64, &self.summary);
        let overdue = (summary.incidents.unsent as f64 - rate * target_us / 1e6).max(0.0);
        let percentile = 99.0 / (1.0 - overdue / (rate * summary.seconds));
        Ok(self.kept_up() && latency_us(&summary.tally()?.all_operations().latencies, percentile) <= target_us)
    }
}
