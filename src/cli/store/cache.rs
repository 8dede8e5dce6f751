//! `cache`.

use serde_json::{Value, json};

use super::kv::Style;
use super::watch::report_staleness;
use crate::api::Span;
use crate::cli::output::{Printer, kv_json, printable};
use crate::client::Client;

pub async fn run(span: Span, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
    let cache = client.cache(span).await?;
    let (mut shown, mut was_stale, mut last_error) = (None, false, None);
    loop {
        let changed = cache.changed();
        let (kvs, status) = cache.list();
        report_staleness(&mut was_stale, status.is_stale);
        if let Some(error) = status.error.as_ref().filter(|_| status.error != last_error) {
            eprintln!("flotilla: listing again after: {}", printable(error.to_string().as_bytes()));
        }
        if shown.as_ref() != Some(&kvs) {
            let json = || json!({ "header": { "revision": status.revision.0 }, "kvs": Value::from_iter(kvs.iter().map(kv_json)) });
            out.show(json, |out| {
                out.line(format_args!("revision {}: {} keys", status.revision, kvs.len()))?;
                kvs.iter().try_for_each(|kv| Style::default().print_kv(kv, out))
            })?;
        }
        (shown, last_error) = (Some(kvs), status.error);
        changed.await;
    }
}
