//! Watches as lines of JSON. An event is spelled once for all its watchers, so it doesn't go by way of protobuf.

use bytes::Bytes;

use super::{LINE_END, LINE_START, ROUTES, json};
use crate::api::{Event, KeyValue};
use crate::engine::watch::Encoding;
use crate::protocol::etcd::excerpt::Excerpt;
use crate::protocol::etcd::methods::{Handler, Method};
use crate::protocol::etcd::outbound::Writer;
use crate::protocol::etcd::services::watch::watch_in;
use crate::protocol::etcd::status::Status;
use crate::protocol::etcd::watch_writer::Layout;

/// Stands in for the Watch method. Its replies are lines already.
pub static METHOD: Method = Method {
    service: "etcdserverpb.Watch",
    name: "Watch",
    gateway_paths: &["watch"],
    handler: Handler::BidiStream(|session, requests| watch_in(&LINES, session, requests)),
};

/// Some clients take each chunk of HTTP for one message, so a line is split only if it is very long.
static LINES: Layout = Layout {
    encoding: Encoding::Json,
    head,
    event,
    excerpt: put_event,
    separator_bytes: 1,
    tail_after_events: b"]}}\n",
    chunk_bytes_max: 8 << 20,
    responses_share_chunks: false,
};

fn head(fields: &[u8], events_bytes: usize, out: &mut Vec<u8>) -> Result<(), Status> {
    let line = json::from_protobuf(&ROUTES["watch"].output, Bytes::copy_from_slice(fields), LINE_START, LINE_END)?;
    if events_bytes == 0 {
        out.extend(line);
    } else {
        out.extend_from_slice(&line[..line.len() - "}".len() - LINE_END.len()]);
        out.extend_from_slice(br#","events":["#);
    }
    Ok(())
}

pub(super) fn event(event: &Event) -> Vec<u8> {
    let mut out = Vec::new();
    Excerpt::take(0..usize::MAX, &mut out, |whole| put_event(event, whole));
    out
}

fn put_event(event: &Event, out: &mut Excerpt) {
    out.raw(if event.kv.is_deletion() { r#",{"type":"DELETE","kv":"# } else { r#",{"kv":"# }.as_bytes());
    put_kv(out, &event.kv);
    if let Some(prev_kv) = &event.prev_kv {
        out.raw(br#","prev_kv":"#);
        put_kv(out, prev_kv);
    }
    out.raw(b"}");
}

/// As in protobuf's mapping, numbers are strings, and a zero or empty field is left out. No key is empty.
fn put_kv(out: &mut Excerpt, kv: &KeyValue) {
    let number = |out: &mut Excerpt, name: &str, number: i64| {
        if number != 0 {
            out.raw(format!(r#","{name}":"{number}""#).as_bytes());
        }
    };
    let bytes = |out: &mut Excerpt, before: &str, bytes: &[u8]| {
        out.raw(before.as_bytes());
        out.base64(bytes);
        out.raw(b"\"");
    };
    bytes(out, r#"{"key":""#, kv.key());
    number(out, "create_revision", kv.create_revision().0);
    number(out, "mod_revision", kv.mod_revision().0);
    number(out, "version", kv.version());
    if !kv.value().is_empty() {
        bytes(out, r#","value":""#, kv.value());
    }
    number(out, "lease", kv.lease().0);
    out.raw(b"}");
}
