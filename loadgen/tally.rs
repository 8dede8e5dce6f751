//! What a run counts. Tallies add up exactly: over threads, over seconds and over generators.

use std::collections::BTreeMap;
use std::fmt;

use clap::ValueEnum;
use flotilla::api::Error;
use serde::{Deserialize, Serialize};

use crate::clock::SECOND_NS;
use crate::terminal::harmless;

const LATENCY_NS_MAX: u64 = 3600 * SECOND_NS;

/// Latencies in nanoseconds, to three digits.
pub type Histogram = hdrhistogram::Histogram<u64>;

pub fn histogram() -> Histogram {
    Histogram::new_with_max(LATENCY_NS_MAX, 3).expect("the bounds are valid")
}

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    Get,
    Put,
    Insert,
    Delete,
    Cas,
    ReadModifyWrite,
    Add,
    Txn,
    Range,
    Scan,
    List,
    Lease,
    LeaseKeepalive,
    Event,
    Expiry,
    Fill,
}

impl Operation {
    pub const COUNT: usize = Self::Fill as usize + 1;

    /// The others each belong to one workload.
    pub fn can_be_mixed(self) -> bool {
        !matches!(self, Self::Event | Self::Expiry | Self::Fill)
    }

    pub fn suits_valkey(self) -> bool {
        use Operation::*;
        matches!(self, Get | Put | Insert | Delete | ReadModifyWrite | Add | Txn | Fill)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.to_possible_value().expect("every operation has a name").get_name())
    }
}

#[derive(Clone)]
pub struct OperationTally {
    /// Those that succeeded while the run was measured.
    pub ops: u64,
    pub errors: u64,
    /// Of those, and of the ones still in flight at the end: a stall in the last moment must show too.
    pub latencies: Histogram,
}

impl Default for OperationTally {
    fn default() -> Self {
        Self { ops: 0, errors: 0, latencies: histogram() }
    }
}

impl OperationTally {
    fn merge(&mut self, other: &Self) {
        self.ops = self.ops.saturating_add(other.ops);
        self.errors = self.errors.saturating_add(other.errors);
        self.latencies += &other.latencies;
    }
}

/// What is not counted by operation.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Incidents {
    /// The errors that say "too many requests", after which a request may be sent again.
    pub refusals: u64,
    pub first_error: Option<String>,
    pub conflicts: u64,
    pub events: u64,
    pub unsent: u64,
    /// The longest time in which no operation succeeded.
    pub stall_max_us: f64,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub operations: BTreeMap<Operation, OperationTally>,
    pub incidents: Incidents,
}

impl Tally {
    pub fn of(&mut self, operation: Operation) -> &mut OperationTally {
        self.operations.entry(operation).or_default()
    }

    /// One request, which did `ops` operations.
    pub fn record(&mut self, operation: Operation, ops: u64, latency_ns: u64) {
        let tally = self.of(operation);
        tally.ops += ops;
        tally.latencies.saturating_record(latency_ns);
    }

    pub fn fail(&mut self, operation: Operation, error: &anyhow::Error) {
        let text = format!("{error:#}");
        self.of(operation).errors += 1;
        self.incidents.refusals += u64::from(text.contains(&Error::TooManyRequests.to_string()));
        self.incidents.first_error.get_or_insert_with(|| harmless(text));
    }

    pub fn merge(&mut self, other: &Self) {
        other.operations.iter().for_each(|(&operation, tally)| self.of(operation).merge(tally));
        let (ours, theirs) = (&mut self.incidents, &other.incidents);
        ours.refusals = ours.refusals.saturating_add(theirs.refusals);
        ours.first_error = ours.first_error.take().or_else(|| theirs.first_error.clone());
        ours.conflicts = ours.conflicts.saturating_add(theirs.conflicts);
        ours.events = ours.events.saturating_add(theirs.events);
        ours.unsent = ours.unsent.saturating_add(theirs.unsent);
        ours.stall_max_us = ours.stall_max_us.max(theirs.stall_max_us);
    }

    pub fn all_operations(&self) -> OperationTally {
        let mut all = OperationTally::default();
        self.operations.values().for_each(|tally| all.merge(tally));
        all
    }
}
