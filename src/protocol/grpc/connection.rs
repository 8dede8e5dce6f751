//! One HTTP/2 connection: it takes calls, hands them to the store and sends their replies.
//!
//! A call that is one request to the store and arrives whole, as nearly all do, costs a slot in a table and no future
//! or timer of its own.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures::future::{FutureExt, LocalBoxFuture};
use futures::io::{AsyncRead, AsyncWrite};
use futures::stream::{FuturesUnordered, StreamExt};
use h2::RecvStream;
use http::header::CONTENT_TYPE;
use slab::Slab;

use super::liveness::Liveness;
use super::responder::{Backlog, Outgoing, Responder};
use super::socket::CoalescingSocket;
use super::streams::{EXCHANGE_BYTES, Exchange, body_of, poll_data};
use crate::api::Error;
use crate::engine::account::ROUGH_STEP_BYTES;
use crate::engine::node::Call;
use crate::engine::types::Caller;
use crate::metrics::GrpcCall;
use crate::protocol::etcd::STALL_TIMEOUT;
use crate::protocol::etcd::call::{GRPC_NAMES, Metadata};
use crate::protocol::etcd::framing::Deframer;
use crate::protocol::etcd::inbound::{self, message_bytes_max};
use crate::protocol::etcd::methods::{Handler, Method, Translation};
use crate::protocol::etcd::outbound::Chunk;
use crate::protocol::etcd::status::{Code, Status};
use crate::serve::{Pipeline, ReplySink, Service, Wait};

/// How often deadlines and the backlog are looked at, while there are any.
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);

/// About what a call in the store's hands takes, besides its message.
const SUBMITTED_BYTES: usize = 1 << 10;
/// About how much more a small call takes in h2 than on the wire, and the most that a connection's can take.
const UNACCEPTED_GROWTH: usize = 16;
const UNACCEPTED_BYTES_MAX: usize = 16 << 20;
/// While the node's memory is short, a connection that holds this much has its new calls refused.
const SHORT_HELD_BYTES_MAX: usize = 4 * ROUGH_STEP_BYTES;

pub struct Connection<S> {
    service: Rc<Service>,
    certificate: Caller,
    socket: CoalescingSocket<S>,
    /// How much had been read when h2 last had no call for us to take.
    accepted_bytes_total: u64,
    http2: h2::server::Connection<CoalescingSocket<S>, Outgoing>,
    /// The calls in the store's hands, by tag, and the size of their messages.
    submitted: Slab<StreamTask>,
    request_bytes: usize,
    pipeline: Pipeline<Translation>,
    sink: Rc<dyn ReplySink>,
    exchanges: FuturesUnordered<LocalBoxFuture<'static, Option<()>>>,
    /// Each exchange that is not a stream has a clone.
    brief: Rc<()>,
    backlog: Rc<Backlog>,
    /// When the client was last seen to keep up, and how much it had read by then.
    kept_up: (Instant, u64),
    next_sweep: Option<Wait>,
    liveness: Liveness,
}

/// It stays, emptied, if its call is given up before the reply.
struct StreamTask {
    call: Option<Submitted>,
    request_bytes: usize,
}

struct Submitted {
    responder: Responder,
    tally: GrpcCall,
    translation: Translation,
    deadline: Option<Instant>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub fn new(
        service: Rc<Service>,
        certificate: Caller,
        socket: CoalescingSocket<S>,
        mut http2: h2::server::Connection<CoalescingSocket<S>, Outgoing>,
    ) -> Self {
        let pipeline = Pipeline::new(Rc::clone(&service));
        let pings = http2.ping_pong().expect("only this takes the connection's pings");
        Self {
            liveness: Liveness::new(Rc::clone(&service), pings),
            service,
            certificate,
            socket,
            accepted_bytes_total: 0,
            http2,
            submitted: Slab::new(),
            request_bytes: 0,
            sink: Rc::clone(pipeline.inbox()) as Rc<dyn ReplySink>,
            pipeline,
            exchanges: FuturesUnordered::new(),
            brief: Rc::default(),
            backlog: Rc::default(),
            kept_up: (Instant::now(), 0),
            next_sweep: None,
        }
    }

    pub async fn run(mut self) -> Result<(), h2::Error> {
        poll_fn(|context| self.turn(context)).await
    }

    fn turn(&mut self, context: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        self.pipeline.inbox().set_task(None);
        let now = Instant::now();
        loop {
            self.settle();
            self.send_replies(context);
            while self.has_room() && !self.service.scheduler().is_out_of_time() {
                match self.http2.poll_accept(context) {
                    Poll::Ready(Some(stream)) => {
                        let (request, head) = stream?;
                        self.accept(context, now, request, Responder::new(head));
                        self.send_replies(context);
                    }
                    Poll::Ready(None) => return Poll::Ready(Ok(())),
                    Poll::Pending => {
                        self.accepted_bytes_total = self.socket.read_bytes_total();
                        break;
                    }
                }
            }
            self.service.run_arrived();
            self.send_replies(context);
            let (was_full, was_backed_up) = (!self.has_room(), !self.backlog.has_room());
            while let Poll::Ready(Some(_)) = self.exchanges.poll_next_unpin(context) {}
            if self.poll_sweep(context, now).is_ready() || self.liveness.poll_lost(context, &mut self.http2).is_ready()
            {
                return Poll::Ready(Ok(()));
            }
            if self.http2.poll_closed(context)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            self.settle();
            if self.service.scheduler().is_out_of_time() {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            // Writing may have made room for calls or replies that wait, and nothing else would wake us for those.
            let may_accept = was_full && self.has_room();
            let may_reply = self.backlog.has_room() && (was_backed_up || self.pipeline.has_work());
            if !may_accept && !may_reply {
                self.liveness
                    .note_calls(|| !was_full && self.submitted.is_empty() && Rc::strong_count(&self.brief) == 1);
                // Left running, the timer would wake a connection that makes few calls once more for each.
                if !self.needs_sweeps() {
                    self.next_sweep = None;
                }
                self.pipeline.inbox().set_task(Some(context.waker().clone()));
                return Poll::Pending;
            }
        }
    }

    /// True if a call is to be taken from h2. It stops counting a stream once that is reset, though the store may
    /// still hold the request. It also keeps every call that is not taken, so when memory is short they are all
    /// taken, to be refused.
    fn has_room(&self) -> bool {
        let calls_max = self.service.limits().streams_per_connection_max as usize;
        self.is_over_its_share()
            || self.submitted.len() + self.exchanges.len() < calls_max
                && (self.backlog.has_room() || self.pipeline.inbox().is_memory_short())
    }

    fn held_bytes(&self) -> usize {
        let calls_bytes = self.submitted.len() * SUBMITTED_BYTES + (Rc::strong_count(&self.brief) - 1) * EXCHANGE_BYTES;
        // h2 keeps the calls that we have no room to take, each in far more memory than it took to send.
        let read_bytes = (self.socket.read_bytes_total() - self.accepted_bytes_total) as usize;
        let unaccepted_bytes = if self.backlog.has_room() { 0 } else { read_bytes };
        let unaccepted_bytes = unaccepted_bytes.min(UNACCEPTED_BYTES_MAX / UNACCEPTED_GROWTH) * UNACCEPTED_GROWTH;
        unaccepted_bytes + calls_bytes + self.request_bytes + self.backlog.small_bytes()
    }

    fn is_over_its_share(&self) -> bool {
        self.pipeline.inbox().is_memory_short() && self.held_bytes() >= SHORT_HELD_BYTES_MAX
    }

    fn settle(&self) {
        self.pipeline.inbox().settle(self.held_bytes());
        self.backlog.set_memory_short(self.pipeline.inbox().is_memory_short());
    }

    fn accept(
        &mut self,
        context: &mut Context<'_>,
        now: Instant,
        request: http::Request<RecvStream>,
        responder: Responder,
    ) {
        let (head, mut body) = request.into_parts();
        let is_refused = self.is_over_its_share();
        if !head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
            if is_refused {
                return responder.refuse();
            }
            let body = body_of(Rc::clone(&self.service), body);
            return self.exchanges.push(self.exchange(responder).serve_web(head, body).boxed_local());
        }
        let (method, metadata) = match identify(&head, &self.certificate) {
            Ok(_) if is_refused => return responder.finish(Err(Error::TooManyRequests.into())).unwrap_or_default(),
            Ok(call) => call,
            Err(status) => return responder.finish(Err(status)).unwrap_or_default(),
        };
        let mut deframer = Deframer::new(message_bytes_max(&self.service));
        if let Handler::Direct(translation) = method.handler
            && let Poll::Ready(Some(Ok(data))) = poll_data(&self.service, &mut body, context)
        {
            deframer.push(data);
            if let Some(message) = deframer.next_message().transpose() {
                let tally = method.count_start(&self.service, &metadata);
                let deadline = metadata.timeout.map(|timeout| now + timeout);
                let call = Submitted { responder, tally, translation, deadline };
                return self.submit(call, metadata, message.map_err(Status::from));
            }
        }
        let body = body_of(Rc::clone(&self.service), body);
        let requests = inbound::messages(Rc::clone(&self.service), body, deframer);
        let replies = method.open(&self.service, metadata, requests, |translation| translation);
        self.exchanges.push(self.exchange(responder).serve_call(method, replies).boxed_local());
    }

    fn exchange(&self, responder: Responder) -> Exchange {
        Exchange {
            service: Rc::clone(&self.service),
            backlog: Rc::clone(&self.backlog),
            responder,
            brief: Some(Rc::clone(&self.brief)),
        }
    }

    fn submit(&mut self, call: Submitted, metadata: Metadata, message: Result<Bytes, Status>) {
        let request_bytes = message.as_ref().map_or(0, Bytes::len);
        match metadata.admit(&self.service).and_then(|()| call.translation.decode(&self.service, message?)) {
            Ok(request) => {
                let tag = self.submitted.insert(StreamTask { call: Some(call), request_bytes });
                self.request_bytes += request_bytes;
                let caller = self.service.resolve(metadata.caller);
                self.pipeline.submit(Call { request, caller, once: None }, &self.sink, tag as u64);
            }
            Err(status) => call.finish(&self.backlog, Err(status)),
        }
    }

    fn send_replies(&mut self, context: &mut Context<'_>) {
        while self.backlog.has_room()
            && let Poll::Ready((tag, reply)) =
                self.pipeline.poll_next(context, |tag| Some(self.submitted[tag as usize].call.as_ref()?.translation))
        {
            let StreamTask { call, request_bytes } = self.submitted.remove(tag as usize);
            self.request_bytes -= request_bytes;
            if let Some((call, reply)) = call.zip(reply) {
                self.service.metrics().grpc_sent(reply.as_ref().map_or(0, Chunk::remaining));
                call.finish(&self.backlog, reply);
            }
        }
    }

    fn needs_sweeps(&self) -> bool {
        !self.submitted.is_empty() || self.backlog.bytes() > 0
    }

    /// Ends the calls whose deadlines have passed. Ready if the client has stopped reading its replies.
    fn poll_sweep(&mut self, context: &mut Context<'_>, now: Instant) -> Poll<()> {
        if self.backlog.bytes() == 0 || self.next_sweep.is_none() || self.backlog.left_bytes_total() != self.kept_up.1 {
            self.kept_up = (now, self.backlog.left_bytes_total());
        }
        while self.needs_sweeps() {
            let sweep = self.next_sweep.get_or_insert_with(|| self.service.sleep(SWEEP_INTERVAL));
            std::task::ready!(sweep.poll_unpin(context));
            self.next_sweep = None;
            if now - self.kept_up.0 > STALL_TIMEOUT {
                return Poll::Ready(());
            }
            for (_, slot) in &mut self.submitted {
                if let Some(late) = slot.call.take_if(|call| call.deadline.is_some_and(|deadline| deadline <= now)) {
                    late.finish(&self.backlog, Err(Status::DEADLINE_EXCEEDED));
                }
            }
        }
        Poll::Pending
    }
}

impl Submitted {
    fn finish(mut self, backlog: &Rc<Backlog>, reply: Result<Chunk, Status>) {
        let number = Status::number_of(&reply);
        let ending = reply.map(|chunk| self.responder.send(chunk, Some(backlog)).unwrap_or_default());
        // A call that the client has reset counts as canceled.
        if self.responder.finish(ending).is_some() {
            self.tally.finish(number);
        }
    }
}

fn identify(head: &http::request::Parts, certificate: &Caller) -> Result<(&'static Method, Metadata), Status> {
    let path = head.uri.path();
    let unknown = || Status::new(Code::Unimplemented, format_args!("unknown method {path:.200}"));
    Ok((Method::at_grpc_path(path).ok_or_else(unknown)?, Metadata::parse(&head.headers, &GRPC_NAMES, certificate)?))
}
