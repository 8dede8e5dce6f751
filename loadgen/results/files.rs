//! Saving and loading results.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::{FORMAT, Report, Run};
use crate::options::Output;

/// The start of the year 10000, which no calendar here can write.
const UNIX_MS_MAX: u64 = 253_402_300_800_000;

impl Output {
    /// Finds out before a run, not after it, that its result could not be saved. Changes no file.
    pub fn check(&self) -> anyhow::Result<()> {
        for path in self.output.iter().chain(&self.hdr_log) {
            let attempt = match File::create_new(path) {
                Ok(_) => fs::remove_file(path),
                Err(_) if path.exists() => File::options().append(true).open(path).map(drop),
                Err(error) => Err(error),
            };
            attempt.with_context(|| format!("can't write {path:?}"))?;
        }
        Ok(())
    }
}

impl Report {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let attempt = || {
            let report: Self = serde_json::from_reader(std::io::BufReader::new(File::open(path)?))
                .context("it is not a result of this version of flotilla-loadgen")?;
            ensure!(report.format == FORMAT, "it has format {}, and this program reads {FORMAT}", report.format);
            ensure!(report.findings.run.started_unix_ms < UNIX_MS_MAX, "its start is not a date");
            Ok(report)
        };
        attempt().with_context(|| format!("can't read {path:?}"))
    }

    /// The files come first, since standard output may be closed.
    pub fn publish(mut self, output: &Output) -> anyhow::Result<()> {
        self.label = output.label.clone().or(self.label);
        let json = serde_json::to_string(&self)? + "\n";
        let save = |path, bytes: &[u8]| fs::write(path, bytes).with_context(|| format!("can't write {path:?}"));
        if let Some(path) = &output.output {
            save(path, json.as_bytes())?;
        }
        if let Some(path) = &output.hdr_log {
            save(path, &self.findings.run.interval_log()?)?;
        }
        Ok(std::io::stdout().write_all(if output.json { json } else { self.to_string() }.as_bytes())?)
    }
}

impl Run {
    /// For each interval, a line with no tag for all operations, and a tagged one for each if there are several.
    pub(super) fn interval_log(&self) -> anyhow::Result<Vec<u8>> {
        let (mut bytes, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
        let mut log = IntervalLogWriterBuilder::new()
            .add_comment("[Histogram log format version 1.3]")
            .with_start_time(self.started())
            .with_base_time(self.started())
            // The column of maxima is in milliseconds by custom.
            .with_max_value_divisor(1e6)
            .begin_log_with(&mut bytes, &mut serializer)?;
        for interval in &self.timeline.intervals {
            let (tally, start) = (interval.summary.tally()?, Duration::from_secs(interval.at_seconds));
            let length = Duration::try_from_secs_f64(interval.summary.seconds)?;
            log.write_histogram(&tally.all_operations().latencies, start, length, None)?;
            for (operation, tally) in tally.operations.iter().filter(|_| self.summary.operations.len() > 1) {
                log.write_histogram(&tally.latencies, start, length, Tag::new(&operation.to_string()))?;
            }
        }
        Ok(bytes)
    }
}
