//! A tally as it is saved: the figures that people read, and the histograms that give the tally back.

use std::collections::BTreeMap;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use hdrhistogram::serialization::{Deserializer, Serializer, V2DeflateSerializer};
use serde::{Deserialize, Serialize};

use crate::tally::{Histogram, Incidents, Operation, OperationTally, Tally, histogram};

pub fn latency_us(latencies: &Histogram, percentile: f64) -> f64 {
    latencies.value_at_percentile(percentile) as f64 / 1e3
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latencies {
    pub p50_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
}

impl Latencies {
    fn of(latencies: &Histogram) -> Self {
        let [p50_us, p99_us, p999_us, max_us] = [50.0, 99.0, 99.9, 100.0].map(|each| latency_us(latencies, each));
        Self { p50_us, p99_us, p999_us, max_us }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OperationSummary {
    pub ops: u64,
    pub errors: u64,
    #[serde(flatten)]
    pub latencies: Latencies,
    /// Of nanoseconds, in HdrHistogram's compressed form and base64.
    histogram: String,
}

impl OperationSummary {
    fn new(tally: &OperationTally) -> Self {
        let mut bytes = Vec::new();
        V2DeflateSerializer::new().serialize(&tally.latencies, &mut bytes).expect("counts fit 63 bits");
        let (latencies, histogram) = (Latencies::of(&tally.latencies), BASE64_STANDARD.encode(bytes));
        Self { ops: tally.ops, errors: tally.errors, latencies, histogram }
    }

    fn tally(&self) -> anyhow::Result<OperationTally> {
        /// Far more than a run can make, and few enough that sums can't overflow.
        const SAMPLES_MAX: u64 = 1 << 50;
        let saved: Histogram = Deserializer::new().deserialize(&mut &*BASE64_STANDARD.decode(&self.histogram)?)?;
        anyhow::ensure!(saved.len() <= SAMPLES_MAX, "it has too many samples");
        let mut latencies = histogram();
        latencies.add(saved)?;
        Ok(OperationTally { ops: self.ops, errors: self.errors, latencies })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Summary {
    pub seconds: f64,
    pub ops: u64,
    pub ops_per_s: f64,
    pub errors: u64,
    #[serde(flatten)]
    pub incidents: Incidents,
    #[serde(flatten)]
    pub latencies: Latencies,
    pub operations: BTreeMap<Operation, OperationSummary>,
}

impl Summary {
    pub fn new(tally: &Tally, seconds: f64) -> Self {
        let all = tally.all_operations();
        Self {
            seconds,
            ops: all.ops,
            ops_per_s: if seconds > 0.0 { all.ops as f64 / seconds } else { 0.0 },
            errors: all.errors,
            incidents: tally.incidents.clone(),
            latencies: Latencies::of(&all.latencies),
            operations: tally.operations.iter().map(|(&name, tally)| (name, OperationSummary::new(tally))).collect(),
        }
    }

    pub fn tally(&self) -> anyhow::Result<Tally> {
        let mut tally = Tally { incidents: self.incidents.clone(), ..Tally::default() };
        for (&operation, summary) in &self.operations {
            let restored = summary.tally().with_context(|| format!("a histogram of {operation} is damaged"))?;
            tally.operations.insert(operation, restored);
        }
        Ok(tally)
    }
}
