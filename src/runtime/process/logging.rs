//! The server's log. Each place in the code may write only so often, so that a fault can't flood it.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context as _;
use foldhash::HashMap;
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::Value;
use tracing::callsite::Identifier;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, fmt};

use crate::config::{LogFormat, LogLevel, LogOptions};

const WINDOW: Duration = Duration::from_secs(10);
const EVENTS_PER_WINDOW_MAX: u32 = 20;

pub fn start(options: &LogOptions) -> anyhow::Result<()> {
    let level = match options.level {
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Info => Level::INFO,
        LogLevel::Warn => Level::WARN,
        LogLevel::Error => Level::ERROR,
    };
    let is_console = options.format.map_or(io::stderr().is_terminal(), |format| format == LogFormat::Console);
    let mut layers = Vec::new();
    for output in options.outputs.iter().unique() {
        let layer = fmt::layer().with_writer(writer(output)?).with_target(false).log_internal_errors(false);
        layers.push(if is_console { layer.boxed() } else { layer.event_format(JsonLine).boxed() });
    }
    // Libraries' debug events may hold what clients sent.
    let targets = Targets::new().with_target("flotilla", level).with_default(Level::ERROR);
    let subscriber = tracing_subscriber::registry().with(layers).with(RateLimit::default()).with(targets);
    Ok(tracing::subscriber::set_global_default(subscriber)?)
}

fn writer(output: &str) -> anyhow::Result<BoxMakeWriter> {
    Ok(match output {
        // systemd puts a service's standard error in the journal.
        "stderr" | "default" | "systemd/journal" => BoxMakeWriter::new(io::stderr),
        "stdout" => BoxMakeWriter::new(io::stdout),
        path => {
            let file = File::options().append(true).create(true).mode(0o600).open(path);
            BoxMakeWriter::new(file.with_context(|| format!("can't open the log file {path:?}"))?)
        }
    })
}

/// An object with etcd's `level`, `ts`, `caller` and `msg`, which log collectors look for, then the event's own fields.
struct JsonLine;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for JsonLine {
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> std::fmt::Result {
        let origin = event.metadata();
        let file = origin.file().unwrap_or_default().trim_start_matches("src/");
        let mut fields = Fields(vec![
            ("level", origin.level().as_str().to_lowercase().into()),
            ("ts", humantime::format_rfc3339_micros(SystemTime::now()).to_string().into()),
            ("caller", format!("{file}:{}", origin.line().unwrap_or_default()).into()),
        ]);
        event.record(&mut fields);
        let members = fields.0.iter().map(|(name, value)| format!("{}:{value}", Value::from(*name)));
        writeln!(out, "{{{}}}", members.format(","))
    }
}

struct Fields(Vec<(&'static str, Value)>);

impl Fields {
    fn add(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.push((if field.name() == "message" { "msg" } else { field.name() }, value.into()));
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.add(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }
}

#[derive(Default)]
struct RateLimit(Mutex<HashMap<Identifier, Window>>);

struct Window {
    start: Instant,
    events: u32,
}

impl Window {
    fn admit(&mut self, now: Instant) -> bool {
        if now - self.start >= WINDOW {
            *self = Self { start: now, events: 0 };
        }
        self.events = self.events.saturating_add(1);
        self.events <= EVENTS_PER_WINDOW_MAX
    }
}

impl<S: Subscriber> Layer<S> for RateLimit {
    fn event_enabled(&self, event: &Event<'_>, _context: Context<'_, S>) -> bool {
        let now = Instant::now();
        self.0.lock().entry(event.metadata().callsite()).or_insert(Window { start: now, events: 0 }).admit(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_off_until_the_next_window() {
        let start = Instant::now();
        let mut window = Window { start, events: 0 };
        assert_eq!((0..1000).filter(|_| window.admit(start)).count(), EVENTS_PER_WINDOW_MAX as usize);
        assert!(window.admit(start + WINDOW));
    }
}
