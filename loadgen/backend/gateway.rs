//! etcd's JSON gateway.

use std::cell::{Cell, RefCell};
use std::io::BufRead;
use std::num::ParseIntError;
use std::str::FromStr;

use anyhow::{Context, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use flotilla::api::{LeaseId, Revision, Span, WatchCreate};
use futures::{AsyncBufReadExt, Stream, StreamExt, TryStreamExt};
use http::header::{AUTHORIZATION, HOST};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use super::{Change, Connection, Dialer, EtcdStatus, Observer, Page, PageRequest, ServerStatus, Swap};
use crate::clock::now_ns;

/// HTTP/1.1 carries one request at a time, so this is a pool that grows to the number in flight.
pub struct Gateway {
    dialer: Dialer,
    number: Cell<usize>,
    idle: RefCell<Vec<Sender>>,
    token: Option<String>,
}

type Sender = SendRequest<Full<Bytes>>;

fn encode(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}

fn decode(field: &Value) -> anyhow::Result<Vec<u8>> {
    Ok(BASE64_STANDARD.decode(field.as_str().unwrap_or_default())?)
}

/// The gateway spells integers as strings, and leaves zeros out.
fn integer<T: FromStr<Err = ParseIntError>>(field: &Value) -> anyhow::Result<T> {
    Ok(field.as_str().unwrap_or("0").parse()?)
}

fn revision_of(answer: &Value) -> anyhow::Result<Revision> {
    integer(&answer["header"]["revision"]).map(Revision)
}

fn list(field: &Value) -> &[Value] {
    field.as_array().map_or(&[], Vec::as_slice)
}

/// Unwraps one message of a stream.
fn streamed(mut message: Value) -> anyhow::Result<Value> {
    message.get_mut("result").map(Value::take).with_context(|| message["error"]["message"].to_string())
}

impl Gateway {
    async fn dial(&self) -> anyhow::Result<Sender> {
        let number = self.number.get();
        let socket = self.dialer.dial(number, Some(b"http/1.1")).await;
        let socket = socket.inspect_err(|_| self.number.set(self.dialer.after(number)))?;
        let (sender, driver) = handshake(TokioIo::new(socket)).await?;
        tokio::task::spawn_local(driver);
        Ok(sender)
    }

    async fn send(&self, sender: &mut Sender, path: &'static str, request: &Value) -> anyhow::Result<Incoming> {
        let mut head = http::Request::post(path).header(HOST, self.dialer.authority(self.number.get()));
        if let Some(token) = &self.token {
            head = head.header(AUTHORIZATION, token);
        }
        sender.ready().await?;
        let response = sender.send_request(head.body(Full::from(serde_json::to_vec(request)?))?).await?;
        let (head, body) = response.into_parts();
        if !head.status.is_success() {
            let text = body.collect().await?.to_bytes();
            bail!("{}: {}", head.status, BufRead::lines(&*text).next().transpose()?.unwrap_or_default());
        }
        Ok(body)
    }

    async fn call(&self, path: &'static str, request: Value) -> anyhow::Result<Value> {
        let idle = self.idle.borrow_mut().pop().filter(|sender| !sender.is_closed());
        let mut sender = match idle {
            Some(sender) => sender,
            None => Box::pin(self.dial()).await?,
        };
        let body = self.send(&mut sender, path, &request).await?.collect().await?.to_bytes();
        self.idle.borrow_mut().push(sender);
        Ok(serde_json::from_slice(&body)?)
    }
}

impl Connection for Gateway {
    async fn open(dialer: &Dialer, number: usize) -> anyhow::Result<Self> {
        let mut gateway = Self { dialer: dialer.clone(), number: number.into(), idle: RefCell::default(), token: None };
        gateway.idle = vec![gateway.dial().await?].into();
        if let Some((name, password)) = dialer.credentials() {
            let answer = gateway.call("/v3/auth/authenticate", json!({ "name": name, "password": password })).await?;
            gateway.token = Some(answer["token"].as_str().context("the login gave no token")?.to_owned());
        }
        Ok(gateway)
    }

    async fn status(&self) -> anyhow::Result<ServerStatus> {
        let status = self.call("/v3/maintenance/status", json!({})).await?;
        Ok(ServerStatus::from(EtcdStatus {
            version: status["version"].as_str().unwrap_or_default(),
            member: integer(&status["header"]["member_id"])?,
            leader: integer(&status["leader"])?,
            revision: revision_of(&status)?,
            in_use_bytes: integer(&status["dbSizeInUse"])?,
            quota_bytes: integer(&status["dbSizeQuota"])?,
        }))
    }

    async fn put(&self, key: Bytes, value: Bytes, lease: LeaseId) -> anyhow::Result<()> {
        let put = json!({ "key": encode(&key), "value": encode(&value), "lease": lease.0 });
        self.call("/v3/kv/put", put).await.map(drop)
    }

    async fn put_all(&self, keys: Vec<Bytes>, value: Bytes) -> anyhow::Result<Revision> {
        let value = encode(&value);
        let puts: Value =
            keys.iter().map(|key| json!({ "request_put": { "key": encode(key), "value": value } })).collect();
        revision_of(&self.call("/v3/kv/txn", json!({ "success": puts })).await?)
    }

    async fn get(&self, key: Bytes, serializable: bool) -> anyhow::Result<bool> {
        let found = self.call("/v3/kv/range", json!({ "key": encode(&key), "serializable": serializable })).await?;
        Ok(!list(&found["kvs"]).is_empty())
    }

    async fn read(&self, key: Bytes) -> anyhow::Result<Option<(Revision, Bytes)>> {
        let found = self.call("/v3/kv/range", json!({ "key": encode(&key) })).await?;
        let parts = |kv: &Value| Ok((Revision(integer(&kv["mod_revision"])?), decode(&kv["value"])?.into()));
        list(&found["kvs"]).first().map(parts).transpose()
    }

    async fn swap(&self, key: Bytes, expected: Revision, value: Bytes) -> anyhow::Result<Swap> {
        let key = encode(&key);
        let txn = json!({
            "compare": [{ "key": key, "target": "MOD", "result": "EQUAL", "mod_revision": expected.0 }],
            "success": [{ "request_put": { "key": key, "value": encode(&value) } }],
            "failure": [{ "request_range": { "key": key } }],
        });
        let answer = self.call("/v3/kv/txn", txn).await?;
        if answer["succeeded"] == true {
            return Ok(Swap::Done(revision_of(&answer)?));
        }
        Ok(Swap::Conflict(Revision(integer(&answer["responses"][0]["response_range"]["kvs"][0]["mod_revision"])?)))
    }

    async fn page(&self, request: PageRequest) -> anyhow::Result<Page> {
        let range = json!({
            "key": encode(&request.span.key),
            "range_end": encode(&request.span.end),
            "limit": request.limit,
            "revision": request.revision.0,
            "serializable": request.serializable,
        });
        let page = self.call("/v3/kv/range", range).await?;
        let kvs = list(&page["kvs"]);
        let last_key = kvs.last().map(|kv| decode(&kv["key"]).map(Bytes::from)).transpose()?;
        Ok(Page { revision: revision_of(&page)?, length: kvs.len(), count: integer(&page["count"])?, last_key })
    }

    async fn delete(&self, span: Span) -> anyhow::Result<i64> {
        let delete = json!({ "key": encode(&span.key), "range_end": encode(&span.end) });
        integer(&self.call("/v3/kv/deleterange", delete).await?["deleted"])
    }

    async fn compact(&self, revision: Revision, physical: bool) -> anyhow::Result<()> {
        self.call("/v3/kv/compaction", json!({ "revision": revision.0, "physical": physical })).await.map(drop)
    }

    async fn revoke(&self, lease: LeaseId) -> anyhow::Result<()> {
        self.call("/v3/lease/revoke", json!({ "ID": lease.0 })).await.map(drop)
    }

    async fn grant(&self, ttl_seconds: i64) -> anyhow::Result<LeaseId> {
        integer(&self.call("/v3/lease/grant", json!({ "TTL": ttl_seconds })).await?["ID"]).map(LeaseId)
    }

    async fn keep_alive(&self, lease: LeaseId) -> anyhow::Result<i64> {
        integer(&streamed(self.call("/v3/lease/keepalive", json!({ "ID": lease.0 })).await?)?["TTL"])
    }

    async fn watch(&self, create: WatchCreate, mut observer: Box<dyn Observer>) -> anyhow::Result<()> {
        let request = json!({ "create_request": {
            "key": encode(&create.span.key),
            "range_end": encode(&create.span.end),
            "prev_kv": create.prev_kv,
            "progress_notify": create.progress_notify,
            "filters": create.no_puts.then_some("NOPUT").as_slice(),
        }});
        let body = self.send(&mut self.dial().await?, "/v3/watch", &request).await?;
        let mut lines = body.into_data_stream().map_err(std::io::Error::other).into_async_read().lines();
        next_notice(&mut lines).await?;
        tokio::task::spawn_local(async move {
            let error = loop {
                if let Err(error) = next_notice(&mut lines).await.and_then(|notice| deliver(&notice, &mut *observer)) {
                    break error;
                }
            };
            observer.fail(&error);
        });
        Ok(())
    }
}

async fn next_notice(lines: &mut (impl Stream<Item = std::io::Result<String>> + Unpin)) -> anyhow::Result<Value> {
    let line = lines.next().await.ok_or_else(|| anyhow!("the server ended a watch"))??;
    let notice = streamed(serde_json::from_str(&line)?)?;
    ensure!(notice["canceled"] != true, "a watch was canceled: {notice}");
    Ok(notice)
}

fn deliver(notice: &Value, observer: &mut dyn Observer) -> anyhow::Result<()> {
    let now = now_ns();
    for kv in list(&notice["events"]).iter().map(|event| &event["kv"]) {
        let revision = Revision(integer(&kv["mod_revision"])?);
        observer.observe(now, Change { revision, key: &decode(&kv["key"])?, value: &decode(&kv["value"])? });
    }
    Ok(())
}
