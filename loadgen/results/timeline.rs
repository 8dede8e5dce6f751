//! A run, interval by interval.

use serde::{Deserialize, Serialize};

use super::Summary;

/// A longer run has longer intervals, so that its memory and its file stay small.
pub const INTERVALS_MAX: u64 = 1200;

#[derive(Clone, Serialize, Deserialize)]
pub struct Interval {
    /// When it starts.
    pub at_seconds: u64,
    #[serde(flatten)]
    pub summary: Summary,
    pub store_bytes: Option<u64>,
    pub server_resident_bytes: Option<u64>,
}

impl Interval {
    pub fn end_seconds(&self) -> f64 {
        self.at_seconds as f64 + self.summary.seconds
    }

    /// Takes in one that follows it, or that ran beside it.
    fn absorb(&mut self, other: &Self) -> anyhow::Result<()> {
        let mut tally = self.summary.tally()?;
        tally.merge(&other.summary.tally()?);
        self.summary = Summary::new(&tally, self.end_seconds().max(other.end_seconds()) - self.at_seconds as f64);
        self.store_bytes = self.store_bytes.max(other.store_bytes);
        self.server_resident_bytes = self.server_resident_bytes.max(other.server_resident_bytes);
        Ok(())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Timeline {
    /// A power of two. Every interval starts at a multiple of it.
    pub interval_seconds: u64,
    #[serde(rename = "timeline")]
    pub intervals: Vec<Interval>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { interval_seconds: 1, intervals: Vec::new() }
    }
}

impl Timeline {
    pub fn seconds(&self) -> f64 {
        self.intervals.last().map_or(0.0, Interval::end_seconds)
    }

    /// Intervals come in order, from each source.
    pub fn add(&mut self, interval: Interval) -> anyhow::Result<()> {
        self.coarsen((interval.at_seconds / INTERVALS_MAX + 1).next_power_of_two())?;
        let start = interval.at_seconds - interval.at_seconds % self.interval_seconds;
        match self.intervals.binary_search_by_key(&start, |each| each.at_seconds) {
            Ok(place) => self.intervals[place].absorb(&interval)?,
            Err(place) => self.intervals.insert(place, interval),
        }
        Ok(())
    }

    /// Makes the intervals at least this long.
    pub fn coarsen(&mut self, interval_seconds: u64) -> anyhow::Result<()> {
        if interval_seconds > self.interval_seconds {
            let fine = std::mem::replace(self, Self { interval_seconds, intervals: Vec::new() });
            fine.intervals.into_iter().try_for_each(|interval| self.add(interval))?;
        }
        Ok(())
    }
}
