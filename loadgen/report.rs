//! The result of a run, for people and as JSON.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Context;
use procfs::process::Process;
use serde::Serialize;

use crate::options::{Kind, Options, Protocol};
use crate::tally::Tally;

const PERCENTILES: [f64; 12] = [10.0, 25.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.5, 99.9, 99.95, 99.99, 100.0];

/// The time, and the CPU time used so far by this process and by the servers.
pub struct Clocks {
    pub wall: Instant,
    client_cpu_seconds: f64,
    server_cpu_seconds: f64,
}

impl Clocks {
    pub fn read(server_pids: &[i32]) -> anyhow::Result<Self> {
        let cpu_seconds = |&pid: &i32| {
            let stat = Process::new(pid).and_then(|process| process.stat());
            let stat = stat.with_context(|| format!("can't read the CPU time of process {pid}"))?;
            anyhow::Ok((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
        };
        Ok(Self {
            client_cpu_seconds: cpu_seconds(&std::process::id().cast_signed())?,
            server_cpu_seconds: server_pids.iter().map(cpu_seconds).sum::<anyhow::Result<_>>()?,
            wall: Instant::now(),
        })
    }
}

#[derive(Serialize)]
pub struct Report {
    workload: Kind,
    protocol: Protocol,
    seconds: f64,
    pub ops: u64,
    ops_per_s: f64,
    pub errors: u64,
    refusals: u64,
    first_error: Option<String>,
    conflicts: u64,
    events: u64,
    unsent: u64,
    p50_us: f64,
    p99_us: f64,
    p999_us: f64,
    max_us: f64,
    stall_max_us: f64,
    /// Pairs of a percentile and its latency.
    percentiles_us: [(f64, f64); PERCENTILES.len()],
    client_cpu_us_per_op: Option<f64>,
    server_cpu_us_per_op: Option<f64>,
}

impl Report {
    pub fn new(options: &Options, tally: Tally, start: &Clocks, end: &Clocks) -> Self {
        let seconds = (end.wall - start.wall).as_secs_f64();
        let latency_us = |percentile| tally.latencies_ns.value_at_percentile(percentile) as f64 / 1e3;
        let us_per_op = |cpu_seconds: f64| (tally.ops > 0).then(|| cpu_seconds * 1e6 / tally.ops as f64);
        Self {
            workload: options.workload,
            protocol: options.target.protocol,
            seconds,
            ops: tally.ops,
            ops_per_s: tally.ops as f64 / seconds,
            errors: tally.errors,
            refusals: tally.refusals,
            conflicts: tally.conflicts,
            events: tally.events,
            unsent: tally.unsent,
            p50_us: latency_us(50.0),
            p99_us: latency_us(99.0),
            p999_us: latency_us(99.9),
            max_us: latency_us(100.0),
            stall_max_us: tally.stall_max.as_secs_f64() * 1e6,
            percentiles_us: PERCENTILES.map(|percentile| (percentile, latency_us(percentile))),
            client_cpu_us_per_op: us_per_op(end.client_cpu_seconds - start.client_cpu_seconds),
            server_cpu_us_per_op: us_per_op(end.server_cpu_seconds - start.server_cpu_seconds)
                .filter(|_| !options.server_pids.is_empty()),
            first_error: tally.first_error,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |us: f64| format!("{:.2?}", Duration::from_secs_f64(us / 1e6));
        writeln!(out, "throughput  {:.0}/s ({} in {:.2} s)", self.ops_per_s, self.ops, self.seconds)?;
        let [p50, p99, p999, max] = [self.p50_us, self.p99_us, self.p999_us, self.max_us].map(time);
        writeln!(out, "latency     p50 {p50}, p99 {p99}, p99.9 {p999}, max {max}")?;
        for (name, us_per_op) in [("client CPU", self.client_cpu_us_per_op), ("server CPU", self.server_cpu_us_per_op)]
        {
            us_per_op.map_or(Ok(()), |us| writeln!(out, "{name:<12}{} for each", time(us)))?;
        }
        let counts = [
            ("conflicts", self.conflicts),
            ("events", self.events),
            ("unsent", self.unsent),
            ("refusals", self.refusals),
        ];
        for (name, count) in counts.into_iter().filter(|&(_, count)| count > 0) {
            writeln!(out, "{name:<12}{count}")?;
        }
        write!(out, "errors      {}", self.errors)?;
        self.first_error.as_ref().map_or(Ok(()), |error| write!(out, ", the first: {error}"))
    }
}
