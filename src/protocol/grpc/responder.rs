//! The sending half of one HTTP/2 stream.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Buf;
use h2::SendStream;
use h2::server::SendResponse;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::engine::account::ROUGH_STEP_BYTES;
use crate::protocol::etcd::outbound::Chunk;
use crate::protocol::etcd::status::Status;

static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
static GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const ESCAPED_IN_MESSAGE: &AsciiSet = &CONTROLS.add(b'%');

/// No call starts and no one-piece reply is encoded while this much of earlier ones is unread: or one rough step,
/// while memory is short.
const BACKLOG_BYTES_MAX: u64 = 4 << 20;

/// The one-piece replies of a connection that wait for its client to read.
#[derive(Default)]
pub struct Backlog {
    queued_bytes_total: Cell<u64>,
    left_bytes_total: Cell<u64>,
    small_bytes: Cell<usize>,
    is_memory_short: Cell<bool>,
    is_reply_coming: Cell<bool>,
    waiting: RefCell<Vec<Waker>>,
}

impl Backlog {
    pub fn bytes(&self) -> u64 {
        self.queued_bytes_total.get() - self.left_bytes_total.get()
    }

    pub fn has_room(&self) -> bool {
        self.bytes() < if self.is_memory_short.get() { ROUGH_STEP_BYTES as u64 } else { BACKLOG_BYTES_MAX }
    }

    /// For a reply that is being encoded off the core. It may fill the backlog, so [`Self::poll_room`] waits for it.
    pub fn expect_reply(self: &Rc<Self>) -> ComingReply {
        self.is_reply_coming.set(true);
        ComingReply(Rc::clone(self))
    }

    /// What has no reservation of its own.
    pub fn small_bytes(&self) -> usize {
        self.small_bytes.get()
    }

    pub fn set_memory_short(&self, is_short: bool) {
        if self.is_memory_short.replace(is_short) && !is_short {
            self.wake_if_room();
        }
    }

    fn wake_if_room(&self) {
        if self.has_room() {
            self.waiting.take().into_iter().for_each(Waker::wake);
        }
    }

    pub fn poll_room(&self, context: &Context<'_>) -> Poll<()> {
        if self.has_room() && !self.is_reply_coming.get() {
            return Poll::Ready(());
        }
        self.waiting.borrow_mut().push(context.waker().clone());
        Poll::Pending
    }

    pub fn left_bytes_total(&self) -> u64 {
        self.left_bytes_total.get()
    }
}

pub struct ComingReply(Rc<Backlog>);

impl Drop for ComingReply {
    fn drop(&mut self) {
        self.0.is_reply_coming.set(false);
        self.0.wake_if_room();
    }
}

/// A chunk in h2's hands.
pub struct Outgoing {
    chunk: Chunk,
    backlog: Option<Rc<Backlog>>,
}

impl Buf for Outgoing {
    fn remaining(&self) -> usize {
        self.chunk.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.chunk.chunk()
    }

    fn advance(&mut self, count: usize) {
        let small_bytes = count.min(self.chunk.unreserved_bytes());
        self.chunk.advance(count);
        if let Some(backlog) = &self.backlog {
            backlog.small_bytes.update(|total| total - small_bytes);
            backlog.left_bytes_total.update(|total| total + count as u64);
            backlog.wake_if_room();
        }
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        self.advance(self.remaining());
    }
}

/// Its methods fail only if the client has reset the stream or left, and then there is nobody to tell.
pub struct Responder {
    head: SendResponse<Outgoing>,
    body: Option<SendStream<Outgoing>>,
}

impl Responder {
    pub fn new(head: SendResponse<Outgoing>) -> Self {
        Self { head, body: None }
    }

    pub fn begin(&mut self, head: Response<()>) -> Option<()> {
        self.body = Some(self.head.send_response(head, false).ok()?);
        Some(())
    }

    /// Sends `chunk`, after gRPC's headers if none have gone. It counts in `backlog` until it has left.
    pub fn send(&mut self, chunk: Chunk, backlog: Option<&Rc<Backlog>>) -> Option<()> {
        if self.body.is_none() {
            self.begin(grpc_head())?;
        }
        if let Some(backlog) = backlog {
            backlog.queued_bytes_total.update(|total| total + chunk.remaining() as u64);
            backlog.small_bytes.update(|total| total + chunk.unreserved_bytes());
        }
        self.body.as_mut()?.send_data(Outgoing { chunk, backlog: backlog.cloned() }, false).ok()
    }

    /// Turns away a request that is not gRPC, in the way that tells its client that it may try again.
    pub fn refuse(mut self) {
        self.head.send_reset(h2::Reason::REFUSED_STREAM);
    }

    /// Ends a response that is not gRPC.
    pub fn end(self) -> Option<()> {
        self.body?.send_data(Outgoing { chunk: Chunk::default(), backlog: None }, true).ok()
    }

    /// Ends a gRPC call. With no reply sent, the status goes in the headers, which lets a client retry safely.
    pub fn finish(mut self, ending: Result<(), Status>) -> Option<()> {
        match &mut self.body {
            Some(body) => body.send_trailers(with_status(HeaderMap::with_capacity(2), ending)).ok(),
            None => {
                let (mut head, ()) = grpc_head().into_parts();
                head.headers = with_status(head.headers, ending);
                self.head.send_response(Response::from_parts(head, ()), true).ok().map(drop)
            }
        }
    }

    /// Ready once the client has reset the stream or left.
    pub fn poll_canceled(&mut self, context: &mut Context<'_>) -> Poll<()> {
        match &mut self.body {
            Some(body) => body.poll_reset(context).map(drop),
            None => self.head.poll_reset(context).map(drop),
        }
    }

    /// Ready once the client's window holds all that was sent, with room to spare.
    pub fn poll_room(&mut self, context: &mut Context<'_>) -> Poll<Option<()>> {
        if let Some(body) = &mut self.body {
            body.reserve_capacity(1);
            while body.capacity() == 0 {
                if !matches!(ready!(body.poll_capacity(context)), Some(Ok(_))) {
                    return Poll::Ready(None);
                }
            }
        }
        Poll::Ready(Some(()))
    }
}

fn grpc_head() -> Response<()> {
    let mut head = Response::new(());
    head.headers_mut().insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
    head
}

fn with_status(mut headers: HeaderMap, ending: Result<(), Status>) -> HeaderMap {
    match ending {
        Ok(()) => {
            headers.insert(&GRPC_STATUS, const { HeaderValue::from_static("0") });
        }
        Err(status) => {
            let message = utf8_percent_encode(&status.message, ESCAPED_IN_MESSAGE).to_string();
            headers.insert(&GRPC_STATUS, HeaderValue::from(status.code as u16));
            headers.insert(&GRPC_MESSAGE, message.try_into().expect("escaped text is a valid header"));
        }
    }
    headers
}
