//! Valkey's protocol, RESP, pipelined: replies come in the order of the commands.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::Write;
use std::rc::Rc;

use anyhow::{Context, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use flotilla::api::{LeaseId, Revision, Span};
use futures::future::try_join;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, oneshot};

use super::{Connection, Dialer, ServerStatus, unsupported};

const READ_BYTES: usize = 16 << 10;

/// Whether the reply is other than nil or 0.
type Reply = anyhow::Result<bool>;

pub struct Valkey(Rc<Pipeline>);

#[derive(Default)]
struct Pipeline {
    unsent: RefCell<Vec<u8>>,
    has_unsent: Notify,
    /// A connection that asks for INFO sends no GET, so each string that it is answered with is kept in `info`.
    keeps_info: Cell<bool>,
    info: RefCell<String>,
    /// `None` once the connection has broken.
    waiting: RefCell<Option<VecDeque<oneshot::Sender<Reply>>>>,
}

impl Pipeline {
    async fn send(&self, mut socket: impl AsyncWrite + Unpin) -> anyhow::Result<()> {
        let mut batch = Vec::new();
        loop {
            self.has_unsent.notified().await;
            std::mem::swap(&mut batch, &mut self.unsent.borrow_mut());
            socket.write_all(&batch).await?;
            socket.flush().await?;
            batch.clear();
        }
    }

    async fn receive(&self, mut socket: impl AsyncRead + Unpin) -> anyhow::Result<()> {
        let mut input = BytesMut::new();
        loop {
            input.reserve(READ_BYTES);
            ensure!(socket.read_buf(&mut input).await? > 0, "the server closed the connection");
            while let Some((length, reply)) = parse_reply(&input)? {
                if self.keeps_info.get() && input.starts_with(b"$") {
                    self.info.replace(String::from_utf8_lossy(&input[..length]).into());
                }
                input.advance(length);
                let _ = self.next_waiter().context("a reply to no command")?.send(reply);
            }
        }
    }

    fn next_waiter(&self) -> Option<oneshot::Sender<Reply>> {
        self.waiting.borrow_mut().as_mut()?.pop_front()
    }
}

/// The length and meaning of the reply that `input` starts with, if all of it is there.
fn parse_reply(input: &[u8]) -> anyhow::Result<Option<(usize, Reply)>> {
    let Some(line_end) = input.iter().position(|&byte| byte == b'\n') else { return Ok(None) };
    let (length, reply) = match input[..line_end].trim_ascii_end() {
        [b'+', ..] => (0, Ok(true)),
        [b'-', message @ ..] => (0, Err(anyhow::anyhow!("{}", message.escape_ascii()))),
        b"$-1" | b":0" => (0, Ok(false)),
        [b':', ..] => (0, Ok(true)),
        [b'$', digits @ ..] => (str::from_utf8(digits)?.parse::<u32>()? as usize + 2, Ok(true)),
        _ => bail!("the server does not speak RESP"),
    };
    Ok(Some((line_end + 1 + length, reply)).filter(|(total, _)| *total <= input.len()))
}

impl Valkey {
    async fn command(&self, words: &[&[u8]]) -> Reply {
        let (waiter, reply) = oneshot::channel();
        self.0.waiting.borrow_mut().as_mut().context("the connection has broken")?.push_back(waiter);
        {
            let unsent = &mut *self.0.unsent.borrow_mut();
            if unsent.is_empty() {
                self.0.has_unsent.notify_one();
            }
            write!(unsent, "*{}\r\n", words.len())?;
            for word in words {
                write!(unsent, "${}\r\n", word.len())?;
                unsent.extend_from_slice(word);
                unsent.extend_from_slice(b"\r\n");
            }
        }
        reply.await.context("the connection has broken")?
    }
}

impl Connection for Valkey {
    async fn open(dialer: &Dialer, number: usize) -> anyhow::Result<Self> {
        let (reader, writer) = tokio::io::split(dialer.dial(number, None).await?);
        let pipeline = Rc::new(Pipeline { waiting: Some(VecDeque::new()).into(), ..Pipeline::default() });
        let valkey = Self(Rc::clone(&pipeline));
        tokio::task::spawn_local(async move {
            let ended = try_join(pipeline.send(writer), pipeline.receive(reader)).await;
            if let (Err(error), Some(first)) = (ended, pipeline.next_waiter()) {
                let _ = first.send(Err(error));
            }
            pipeline.waiting.take();
        });
        if let Some((user, password)) = dialer.credentials() {
            valkey.command(&[b"AUTH", user.as_bytes(), password.as_bytes()]).await?;
        }
        Ok(valkey)
    }

    async fn status(&self) -> anyhow::Result<ServerStatus> {
        self.0.keeps_info.set(true);
        self.command(&[b"INFO", b"server", b"memory", b"replication"]).await?;
        let info = self.0.info.borrow();
        let field = |name| info.lines().filter_map(|line| line.split_once(':')).find(|pair| pair.0 == name);
        let field = |name| field(name).map(|pair| pair.1).with_context(|| format!("INFO has no {name}"));
        Ok(ServerStatus {
            version: format!("Valkey {}", field("valkey_version").unwrap_or("of unknown version")),
            primary: 0,
            is_primary: field("role")? == "master",
            revision: Revision::default(),
            size_bytes: field("used_memory")?.parse()?,
            quota_bytes: Some(field("maxmemory")?.parse()?).filter(|&bytes| bytes > 0),
        })
    }

    async fn put(&self, key: Bytes, value: Bytes, _: LeaseId) -> anyhow::Result<()> {
        self.command(&[b"SET", &key, &value]).await.map(drop)
    }

    async fn put_all(&self, keys: Vec<Bytes>, value: Bytes) -> anyhow::Result<Revision> {
        let words: Vec<&[u8]> =
            [&b"MSET"[..]].into_iter().chain(keys.iter().flat_map(|key| [&**key, &*value])).collect();
        self.command(&words).await.map(|_| Revision::default())
    }

    async fn get(&self, key: Bytes, _: bool) -> anyhow::Result<bool> {
        self.command(&[b"GET", &key]).await
    }

    async fn increment(&self, key: Bytes, _: impl Fn()) -> anyhow::Result<()> {
        self.command(&[b"INCR", &key]).await.map(drop)
    }

    async fn delete(&self, span: Span) -> anyhow::Result<i64> {
        if span.end.is_empty() {
            self.command(&[b"DEL", &span.key]).await.map(i64::from)
        } else {
            unsupported("ranges")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(input: &[u8]) -> Option<(usize, Result<bool, String>)> {
        parse_reply(input).unwrap().map(|(length, reply)| (length, reply.map_err(|error| error.to_string())))
    }

    #[test]
    fn a_reply_is_taken_only_when_whole() {
        let reply = b"$3\r\na\nb\r\n";
        assert!((0..reply.len()).all(|length| parsed(&reply[..length]).is_none()));
        assert_eq!(parsed(b"$3\r\na\nb\r\n+OK\r\n"), Some((reply.len(), Ok(true))));
        assert_eq!(parsed(b"$-1\r\n"), Some((5, Ok(false))));
        assert_eq!([parsed(b":0\r\n"), parsed(b":7\r\n")], [Some((4, Ok(false))), Some((4, Ok(true)))]);
        assert_eq!(parsed(b"-ERR no\r\n"), Some((9, Err("ERR no".to_owned()))));
        assert!(parse_reply(b"HTTP/1.1 400\r\n").is_err());
    }
}
