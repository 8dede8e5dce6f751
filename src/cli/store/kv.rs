//! `put`, `get`, `del` and `add`, alone or as the lines of a transaction.

use std::ffi::OsString;
use std::io::{self, Read};
use std::time::Duration;

use anyhow::{bail, ensure};
use bytes::Bytes;
use clap::{Args, Subcommand, ValueEnum};
use futures::TryStreamExt;
use serde_json::{Value, json};

use super::lease::parse_lease;
use super::{SpanArguments, bytes_of};
use crate::api::*;
use crate::cli::output::{Printer, header_json, hex, kv_json};
use crate::client::Client;

/// Far above any server's limit on a request, so that an endless input is an error.
const INPUT_BYTES_MAX: u64 = 256 << 20;

#[derive(Subcommand)]
pub enum KvCommand {
    /// Sets a key's value
    Put(PutArguments),
    /// Reads a key or a range
    Get(GetArguments),
    /// Deletes a key or a range
    Del {
        #[command(flatten)]
        span: SpanArguments,
        /// Print what was deleted
        #[arg(long)]
        prev_kv: bool,
    },
    /// Adds to a key that holds a decimal integer, atomically, and prints the sum
    Add {
        key: OsString,
        #[arg(allow_negative_numbers = true, default_value_t = 1)]
        delta: i64,
        /// Delete the key after this long, unless it has a time to live or a lease already
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        ttl: Option<Duration>,
    },
}

#[derive(Args)]
pub struct PutArguments {
    /// The key to set
    key: OsString,
    /// Read from standard input if it is left out
    #[arg(allow_negative_numbers = true, conflicts_with = "ignore_value")]
    value: Option<OsString>,
    /// Attach the key to this lease, given in hexadecimal
    #[arg(long, value_parser = parse_lease, conflicts_with = "ignore_lease")]
    lease: Option<LeaseId>,
    /// Delete the key after this long, such as 500ms or 1h
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[arg(conflicts_with_all = ["lease", "ignore_lease"])]
    ttl: Option<Duration>,
    /// Print the key's previous value
    #[arg(long)]
    prev_kv: bool,
    /// Keep the key's value
    #[arg(long)]
    ignore_value: bool,
    /// Keep the key's lease
    #[arg(long)]
    ignore_lease: bool,
}

#[derive(Args)]
pub struct GetArguments {
    #[command(flatten)]
    span: SpanArguments,
    /// Read the store as it was at this revision
    #[arg(long, default_value_t, hide_default_value = true)]
    rev: i64,
    /// Read from the endpoint alone, once it has reached this revision
    #[arg(long, default_value_t, hide_default_value = true)]
    min_rev: i64,
    #[arg(long, default_value = "l")]
    consistency: Consistency,
    /// The most keys to print
    #[arg(long, default_value_t, hide_default_value = true)]
    limit: i64,
    #[arg(long, ignore_case = true)]
    order: Option<Order>,
    #[arg(long, ignore_case = true)]
    sort_by: Option<SortBy>,
    /// Only keys last changed at or after this revision
    #[arg(long, default_value_t, hide_default_value = true)]
    min_mod_rev: i64,
    /// Only keys last changed at or before this revision
    #[arg(long, default_value_t, hide_default_value = true)]
    max_mod_rev: i64,
    /// Only keys created at or after this revision
    #[arg(long, default_value_t, hide_default_value = true)]
    min_create_rev: i64,
    /// Only keys created at or before this revision
    #[arg(long, default_value_t, hide_default_value = true)]
    max_create_rev: i64,
    /// Leave the values out
    #[arg(long, conflicts_with = "count_only")]
    keys_only: bool,
    /// Print only how many keys there are
    #[arg(long)]
    count_only: bool,
    /// Leave the keys out
    #[arg(long)]
    print_value_only: bool,
    /// Print every byte as \xNN
    #[arg(long)]
    hex: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Consistency {
    /// Linearizable
    L,
    /// Serializable: from the endpoint alone, perhaps stale
    S,
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    Ascend,
    Descend,
}

#[derive(Clone, Copy, ValueEnum)]
enum SortBy {
    Key,
    Version,
    Create,
    Modify,
    Value,
}

impl From<GetArguments> for Range {
    fn from(get: GetArguments) -> Self {
        Self {
            span: get.span.into(),
            limit: get.limit,
            revision: Revision(get.rev),
            sort_order: match get.order {
                None => SortOrder::None,
                Some(Order::Ascend) => SortOrder::Ascend,
                Some(Order::Descend) => SortOrder::Descend,
            },
            sort_target: match get.sort_by {
                None | Some(SortBy::Key) => SortTarget::Key,
                Some(SortBy::Version) => SortTarget::Version,
                Some(SortBy::Create) => SortTarget::Create,
                Some(SortBy::Modify) => SortTarget::Mod,
                Some(SortBy::Value) => SortTarget::Value,
            },
            serializable: get.consistency == Consistency::S,
            min_revision: Revision(get.min_rev),
            keys_only: get.keys_only,
            count_only: get.count_only,
            min_mod_revision: Revision(get.min_mod_rev),
            max_mod_revision: Revision(get.max_mod_rev),
            min_create_revision: Revision(get.min_create_rev),
            max_create_revision: Revision(get.max_create_rev),
        }
    }
}

/// How an operation's result is printed in the simple format.
#[derive(Clone, Copy, Default)]
pub struct Style {
    value_only: bool,
    count_only: bool,
    hex: bool,
}

impl Style {
    pub fn print_kv(self, kv: &KeyValue, out: &mut Printer) -> io::Result<()> {
        let parts = [kv.key(), kv.value()];
        let mut shown = parts.iter().skip(usize::from(self.value_only));
        shown.try_for_each(|part| if self.hex { out.line(hex(part)) } else { out.bytes(part) })
    }

    fn print_kvs(self, kvs: &[KeyValue], out: &mut Printer) -> io::Result<()> {
        kvs.iter().try_for_each(|kv| self.print_kv(kv, out))
    }

    pub fn print(self, result: &OpResult, out: &mut Printer) -> io::Result<()> {
        match result {
            OpResult::Range(range) if self.count_only => out.line(range.count),
            OpResult::Range(range) => self.print_kvs(&range.kvs, out),
            OpResult::Put(put) => out.line("OK").and_then(|()| self.print_kvs(put.prev_kv.as_slice(), out)),
            OpResult::Delete(delete) => out.line(delete.deleted).and_then(|()| self.print_kvs(&delete.prev_kvs, out)),
            OpResult::Add(add) => out.line(add.value),
            OpResult::Txn(txn) => out.line(if txn.succeeded { "SUCCESS" } else { "FAILURE" }),
        }
    }
}

pub fn result_json(header: Header, result: &OpResult) -> Value {
    let list = |kvs: &[KeyValue]| Value::from_iter(kvs.iter().map(kv_json));
    let mut value = match result {
        OpResult::Range(range) => json!({ "kvs": list(&range.kvs), "more": range.more, "count": range.count }),
        OpResult::Put(put) => json!({ "prev_kv": put.prev_kv.as_ref().map(kv_json) }),
        OpResult::Delete(delete) => json!({ "deleted": delete.deleted, "prev_kvs": list(&delete.prev_kvs) }),
        OpResult::Add(add) => json!({ "sum": add.value }),
        OpResult::Txn(txn) => {
            let responses = txn.steps.iter().map(|step| {
                let name = match step.result {
                    OpResult::Range(_) => "response_range",
                    OpResult::Put(_) => "response_put",
                    OpResult::Delete(_) => "response_delete_range",
                    OpResult::Add(_) => "response_add",
                    OpResult::Txn(_) => "response_txn",
                };
                let header = Header { revision: txn.revision_of(step, header.revision), ..Header::default() };
                json!({ "Response": { name: result_json(header, &step.result) } })
            });
            json!({ "succeeded": txn.succeeded, "responses": Value::from_iter(responses) })
        }
    };
    value["header"] = header_json(header);
    value
}

pub fn read_input() -> anyhow::Result<Vec<u8>> {
    let mut input = Vec::new();
    io::stdin().take(INPUT_BYTES_MAX + 1).read_to_end(&mut input)?;
    ensure!(input.len() as u64 <= INPUT_BYTES_MAX, Error::RequestTooLarge);
    Ok(input)
}

/// A range in plain key order may be of any size.
fn is_streamed(range: &Range) -> bool {
    let filters =
        [range.min_mod_revision, range.max_mod_revision, range.min_create_revision, range.max_create_revision];
    let is_in_key_order = range.sort_target == SortTarget::Key && range.sort_order != SortOrder::Descend;
    is_in_key_order && filters == [Revision(0); 4] && !range.span.is_single_key() && !range.count_only
}

async fn call(client: &Client, request: Request) -> anyhow::Result<(Header, OpResult)> {
    match client.call(request).await? {
        Reply { header, response: Response::Kv(result) } => Ok((header, result)),
        _ => bail!(crate::client::Cause::Protocol),
    }
}

/// Prints nothing if the span is empty.
pub async fn take(span: Span, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
    let (header, result) = call(client, Request::Take(span)).await?;
    let OpResult::Delete(taken) = &result else { bail!(crate::client::Cause::Protocol) };
    Ok(out.show(|| result_json(header, &result), |out| Style::default().print_kvs(&taken.prev_kvs, out))?)
}

impl KvCommand {
    pub fn is_local_read(&self) -> bool {
        matches!(self, Self::Get(get) if get.consistency == Consistency::S || get.min_rev > 0)
    }

    fn ttl(&mut self) -> Option<&mut Option<Duration>> {
        if let Self::Put(PutArguments { ttl, .. }) | Self::Add { ttl, .. } = self { Some(ttl) } else { None }
    }

    /// `missing_value` supplies the value of a put that has none.
    pub fn into_op(mut self, missing_value: impl FnOnce() -> anyhow::Result<Vec<u8>>) -> anyhow::Result<(Op, Style)> {
        ensure!(self.ttl().is_none_or(|ttl| ttl.is_none()), "--ttl can't be used in a transaction");
        let mut style = Style::default();
        let op = match self {
            Self::Put(put) => Op::Put(Put {
                key: bytes_of(put.key),
                value: match put.value {
                    Some(value) => bytes_of(value),
                    None if put.ignore_value => Bytes::new(),
                    None => missing_value()?.into(),
                },
                lease: put.lease.unwrap_or_default(),
                prev_kv: put.prev_kv,
                ignore_value: put.ignore_value,
                ignore_lease: put.ignore_lease,
            }),
            Self::Get(get) => {
                style = Style { value_only: get.print_value_only, count_only: get.count_only, hex: get.hex };
                Op::Range(get.into())
            }
            Self::Del { span, prev_kv } => Op::Delete(Delete { span: span.into(), prev_kv }),
            Self::Add { key, delta, .. } => Op::Add(Add { key: bytes_of(key), delta }),
        };
        Ok((op, style))
    }

    pub async fn run(mut self, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
        let ttl = self.ttl().and_then(Option::take);
        let (op, style) = self.into_op(read_input)?;
        let (header, result) = match op {
            Op::Range(range) if is_streamed(&range) => {
                let (mut chunks, mut header, mut whole) =
                    (client.range_stream(range), Header::default(), RangeResult::default());
                while let Some(mut chunk) = chunks.try_next().await? {
                    (header, whole.count, whole.more) = (chunk.header, chunk.count, chunk.more);
                    if out.is_json() {
                        whole.kvs.append(&mut chunk.result.kvs);
                    } else {
                        style.print_kvs(&chunk.kvs, out)?;
                    }
                }
                (header, OpResult::Range(whole))
            }
            op => match ttl {
                Some(ttl) => call(client, Expiring::new(op, ttl).into()).await?,
                None => call(client, Request::Kv(op)).await?,
            },
        };
        Ok(out.show(|| result_json(header, &result), |out| style.print(&result, out))?)
    }
}
