//! `watch`.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, ensure};
use clap::Args;
use serde_json::{Value, json};

use super::SpanArguments;
use super::kv::Style;
use crate::api::{Event, Revision, WatchCreate};
use crate::cli::output::{Printer, kv_json};
use crate::client::{Changes, Client};

#[derive(Args)]
pub struct WatchArguments {
    #[command(flatten)]
    span: SpanArguments,
    /// Start at this revision
    #[arg(long, default_value_t, hide_default_value = true)]
    rev: i64,
    /// Print each key's previous value too
    #[arg(long)]
    prev_kv: bool,
    /// Print the server's notices that nothing has changed
    #[arg(long)]
    progress_notify: bool,
    /// Run for each event, with ETCD_WATCH_REVISION, ETCD_WATCH_EVENT_TYPE, ETCD_WATCH_KEY and ETCD_WATCH_VALUE set
    #[arg(last = true)]
    command: Vec<OsString>,
}

fn type_of(event: &Event) -> &'static str {
    if event.kv.is_deletion() { "DELETE" } else { "PUT" }
}

fn changes_json(changes: &Changes) -> Value {
    let events = changes.events.iter().map(|Event { kv, prev_kv }| {
        json!({ "type": u8::from(kv.is_deletion()), "kv": kv_json(kv), "prev_kv": prev_kv.as_ref().map(kv_json) })
    });
    json!({ "Header": { "revision": changes.revision.0 }, "Events": Value::from_iter(events) })
}

fn print_changes(changes: &Changes, out: &mut Printer) -> std::io::Result<()> {
    if changes.events.is_empty() {
        out.line(format_args!("progress notify: {}", changes.revision))?;
    }
    changes.events.iter().try_for_each(|event| {
        out.line(type_of(event))?;
        event.prev_kv.iter().chain([&event.kv]).try_for_each(|kv| Style::default().print_kv(kv, out))
    })
}

fn run_for(event: &Event, program: &OsString, arguments: &[OsString]) -> anyhow::Result<()> {
    let quoted = |bytes: &[u8]| format!("\"{}\"", bytes.escape_ascii());
    let status = Command::new(program)
        .args(arguments)
        .env("ETCD_WATCH_REVISION", event.kv.mod_revision().to_string())
        .env("ETCD_WATCH_EVENT_TYPE", quoted(type_of(event).as_bytes()))
        .env("ETCD_WATCH_KEY", quoted(event.kv.key()))
        .env("ETCD_WATCH_VALUE", quoted(event.kv.value()))
        .status()
        .with_context(|| format!("cannot run {program:?}"))?;
    ensure!(status.success(), "{program:?} ended with {status}");
    Ok(())
}

/// True if that is a change, which it reports.
pub fn report_staleness(was_stale: &mut bool, is_stale: bool) -> bool {
    let has_changed = std::mem::replace(was_stale, is_stale) != is_stale;
    if has_changed {
        eprintln!("flotilla: {}", if is_stale { "lost touch with the cluster" } else { "caught up with the cluster" });
    }
    has_changed
}

impl WatchArguments {
    pub async fn run(self, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
        let Self { span, rev, prev_kv, progress_notify, command } = self;
        let create = WatchCreate {
            span: span.into(),
            start_revision: Revision(rev),
            prev_kv,
            progress_notify,
            ..WatchCreate::default()
        };
        let mut watch = client.watch_with(create).await?;
        watch.notify_stale();
        let mut was_stale = false;
        loop {
            let changes = watch.changes().await?;
            if report_staleness(&mut was_stale, watch.is_stale()) {
                continue;
            }
            out.show(|| changes_json(&changes), |out| print_changes(&changes, out))?;
            if let [program, arguments @ ..] = &command[..] {
                changes.events.iter().try_for_each(|event| run_for(event, program, arguments))?;
            }
        }
    }
}
