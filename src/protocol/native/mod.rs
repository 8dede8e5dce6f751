//! The native protocol's server side: one task for each connection, and none for a request.
//!
//! Requests go into the engine as they are read. Their replies are encoded into one buffer as they come, in any
//! order, and leave in one write when the task next runs. A connection that is over any limit is not read.

mod replies;
mod streams;

use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use self::replies::{Batch, IN_FLIGHT_MAX, LARGE_BYTES, Replies, ReplyFrame};
use self::streams::{STREAMS_MAX, Streams};
use crate::api::Error;
use crate::engine::account::{Class, ROUGH_STEP_BYTES, Reservation};
use crate::engine::mvcc::Replica;
use crate::engine::node::{Call, PutBatch};
use crate::engine::types::{Caller, ShardId};
use crate::serve::{BATCH_CALLS_MAX, Pipeline, ReplySink, Service, Wait};
use crate::wire::{self, Deframer, Frame, Info, Invocation, Kind, Oversized, REPLY_BYTES_MAX, VERSION};

/// After this many frames, or reads, a connection lets the core's other tasks run.
const FRAMES_PER_TURN_MAX: usize = 1024;
const READS_PER_TURN_MAX: usize = 4;
/// A large frame holds a reservation, and so may take only this long to arrive.
const LARGE_FRAME_TIMEOUT: Duration = Duration::from_secs(30);
/// Pings are not read while too many requests are unanswered, so the server speaks up this often by itself. Otherwise
/// a client would take it for frozen, and send all those requests again.
const BUSY_NOTICE_INTERVAL: Duration = Duration::from_millis(250);
const TOKEN_BYTES_MAX: usize = 8 << 10;

/// A client's wish to be served by another core.
#[derive(Clone, Copy)]
pub struct Binding {
    pub core: usize,
    frame_id: u64,
}

/// Serves one connection to its end, or until it asks for another core. That core then passes the `binding` back in.
/// `certificate` is the caller while it presents no token.
pub async fn serve(
    service: Rc<Service>,
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    certificate: Caller,
    binding: Option<Binding>,
) -> io::Result<Option<Binding>> {
    let mut deframer = Deframer::new(service.limits().request_bytes_max);
    let pipeline = Pipeline::new(service.clone());
    let replies = Replies::new(pipeline.inbox().clone());
    let version = loop {
        if binding.is_some() {
            break Ok(VERSION);
        }
        if let Some(version) = deframer.take_preface() {
            replies.put(wire::put_preface);
            break version;
        }
        if !poll_fn(|context| poll_fill(socket, &mut deframer, context)).await? {
            return Ok(None);
        }
    };
    // A client keeps to the first cluster that it is told of, so a node that can't name its own takes none.
    let version = version.and_then(|version| service.node().lineage().map(|_| version).ok_or(Error::NoPrimary));
    if version == Ok(VERSION) {
        replies.put(|out| put_info(&service, out, binding.map_or(0, |binding| binding.frame_id)));
        let (streams, caller, sinks) = (Streams::default(), certificate.clone(), Default::default());
        let session = Session { service, pipeline, replies, streams, caller, certificate, token: None, sinks };
        let (large_frame, busy_notice, may_bind) = (None, None, binding.is_none());
        let mut connection =
            Connection { session, deframer, large_frame, busy_notice, may_bind, binding: None, has_ended: false };
        poll_fn(|context| connection.poll(socket, context)).await?;
        if connection.binding.is_some() {
            return Ok(connection.binding);
        }
    } else {
        replies.fail(0, version.err().unwrap_or(Error::Unsupported));
        poll_fn(|context| replies.poll_write(socket, context)).await?;
    }
    socket.close().await.map(|()| None)
}

/// False at the end of the stream.
fn poll_fill(
    socket: &mut (impl AsyncRead + Unpin),
    deframer: &mut Deframer,
    context: &mut Context<'_>,
) -> Poll<io::Result<bool>> {
    wire::poll_read_with(socket, context, |bytes| {
        deframer.push(bytes);
        !bytes.is_empty()
    })
}

fn put_info(service: &Service, out: &mut Vec<u8>, id: u64) {
    let node = service.node();
    let (header, primary) = (node.header(), node.primary());
    let other = primary.filter(|&primary| primary != header.member);
    let primary_urls = other.and_then(|id| Some(node.meta().members.get(id)?.client_urls.clone()));
    let info = Info {
        header,
        primary,
        primary_urls: primary_urls.unwrap_or_default(),
        shard_count: node.shard_count() as u32,
        request_bytes_max: service.limits().request_bytes_max.try_into().unwrap_or(u32::MAX),
        reply_bytes_max: REPLY_BYTES_MAX as u32,
        in_flight_max: IN_FLIGHT_MAX as u32,
        streams_max: STREAMS_MAX as u32,
        batch_calls_max: BATCH_CALLS_MAX as u32,
        core: service.core_index() as u32,
        core_count: node.identity().core_count as u32,
        origin: node.lineage().and_then(|lineage| lineage.origin),
        token_ttl_seconds: service.token_ttl().as_secs().try_into().unwrap_or(u32::MAX),
    };
    wire::put_message(out, Kind::INFO, id, &info);
}

struct Connection {
    session: Session,
    deframer: Deframer,
    /// The room for the large frame that is arriving, and its deadline.
    large_frame: Option<(Reservation, Wait)>,
    busy_notice: Option<Wait>,
    /// No frame has come yet.
    may_bind: bool,
    binding: Option<Binding>,
    /// The client has closed its side, or is moving to another core. It still gets the replies to its requests.
    has_ended: bool,
}

impl Connection {
    fn poll(
        &mut self,
        socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let replies = self.session.replies.clone();
        // Writing first makes room for the rest, and sends the engine's answers with no read before them.
        let mut written = replies.poll_write(socket, context)?;
        replies.settle();
        if replies.has_room() {
            replies.pull(&mut self.session.pipeline, context);
            let has_more = !self.has_ended && self.poll_frames(socket, context)?.is_ready();
            replies.pull(&mut self.session.pipeline, context);
            self.session.streams.poll(&self.session.service, &replies, context);
            // Whatever stopped for lack of room has registered no waker.
            let was_full = !replies.has_room();
            written = replies.poll_write(socket, context)?;
            replies.settle();
            let has_spoken = self.poll_busy_notice(context);
            if has_spoken
                || has_more && replies.takes_requests()
                || (was_full || self.session.pipeline.has_work()) && replies.has_room()
            {
                context.waker().wake_by_ref();
            }
        }
        if self.large_frame.as_mut().is_some_and(|(_, deadline)| deadline.poll_unpin(context).is_ready()) {
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "a large frame stopped arriving")));
        }
        if self.has_ended && written.is_ready() && replies.is_idle() {
            return Poll::Ready(Ok(()));
        }
        replies.inbox.set_task(Some(context.waker().clone()));
        Poll::Pending
    }

    /// True if it has put a notice in the outbox.
    fn poll_busy_notice(&mut self, context: &mut Context<'_>) -> bool {
        let Session { service, replies, .. } = &self.session;
        if !replies.is_saturated() {
            self.busy_notice = None;
            return false;
        }
        let notice = self.busy_notice.get_or_insert_with(|| service.sleep(BUSY_NOTICE_INTERVAL));
        let is_due = notice.poll_unpin(context).is_ready();
        if is_due {
            self.busy_notice = None;
            replies.put(|out| put_info(service, out, 0));
        }
        is_due
    }

    /// Ready if it has stopped, at the end of its turn or at a limit, with more to read.
    fn poll_frames(
        &mut self,
        socket: &mut (impl AsyncRead + Unpin),
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(token) = &self.session.token {
            self.session.caller = self.session.service.resolve(token.clone());
        }
        let polled = self.poll_batches(socket, context);
        self.session.service.run_arrived();
        self.session.sinks = Default::default();
        let reserved_bytes = self.large_frame.as_ref().map_or(0, |(reservation, _)| reservation.bytes());
        self.session.replies.undecoded_bytes.set(self.deframer.held_bytes().saturating_sub(reserved_bytes));
        polled
    }

    fn poll_batches(
        &mut self,
        socket: &mut (impl AsyncRead + Unpin),
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let (mut frames, mut reads) = (0, 0);
        while frames < FRAMES_PER_TURN_MAX
            && reads < READS_PER_TURN_MAX
            && self.session.replies.takes_requests()
            && !self.session.service.scheduler().is_out_of_time()
        {
            frames += 1;
            match self.deframer.next_frame() {
                Some(Ok(frame)) if std::mem::take(&mut self.may_bind) && frame.kind == Kind::BIND => {
                    let (frame_id, shard) = (frame.id, frame.number());
                    let identity = self.session.service.node().identity();
                    // Bytes that came after it could not move with the connection.
                    match shard
                        .ok()
                        .filter(|shard| (*shard as usize) < identity.shard_count && self.deframer.is_empty())
                    {
                        Some(shard) => {
                            self.binding = Some(Binding { core: identity.owner_of(ShardId(shard as u8)), frame_id });
                            self.has_ended = true;
                            return Poll::Pending;
                        }
                        None => self.session.replies.fail(frame_id, Error::Malformed),
                    }
                }
                Some(Ok(frame)) => {
                    let reservation = self.large_frame.take().map(|(reservation, _)| reservation);
                    if let Err(error) = self.session.handle(&frame, reservation) {
                        self.session.streams.close(frame.id);
                        self.session.replies.fail(frame.id, error);
                    }
                }
                Some(Err(Oversized { id })) => self.session.replies.fail(id, Error::RequestTooLarge),
                None => {
                    self.session.sinks = Default::default();
                    self.admit_large_frame();
                    reads += 1;
                    if !ready!(poll_fill(socket, &mut self.deframer, context))? {
                        (self.has_ended, self.session.streams) = (true, Streams::default());
                        return Poll::Pending;
                    }
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn admit_large_frame(&mut self) {
        let Session { service, replies, .. } = &self.session;
        let small_bytes_max = if replies.inbox.is_memory_short() { ROUGH_STEP_BYTES } else { LARGE_BYTES };
        if let Some(bytes) =
            self.deframer.arriving_bytes().filter(|&bytes| bytes > small_bytes_max && self.large_frame.is_none())
        {
            match service.account().reserve(Class::Requests, bytes) {
                Ok(reservation) => self.large_frame = Some((reservation, service.sleep(LARGE_FRAME_TIMEOUT))),
                Err(error) => replies.fail(self.deframer.skip_arriving(), error),
            }
        }
    }
}

/// What frames act on.
struct Session {
    service: Rc<Service>,
    pipeline: Pipeline<ReplyFrame>,
    replies: Rc<Replies>,
    streams: Streams,
    caller: Caller,
    certificate: Caller,
    /// As the client presented it. What it stands for may change, so `caller` is made from it at each turn.
    token: Option<Caller>,
    /// For the calls that are being read: those with frames of their own, and those in batches.
    sinks: [Option<Rc<dyn ReplySink>>; 2],
}

impl Session {
    /// `reservation` comes only with the first frame of a read, since only that one can have been arriving.
    #[inline]
    fn handle(&mut self, frame: &Frame<'_>, reservation: Option<Reservation>) -> Result<(), Error> {
        let Self { service, pipeline, replies, streams, caller, .. } = self;
        let is_columnar = frame.kind == Kind::BATCH;
        let (sink, new_sink) = (&mut self.sinks[usize::from(is_columnar)], || {
            Rc::new(Batch::new(replies, frame.backing_bytes(), reservation, is_columnar)) as Rc<dyn ReplySink>
        });
        match frame.kind {
            Kind::REQUEST => {
                let Invocation { request, once } = frame.decode()?;
                replies.expect(1);
                pipeline.submit(
                    Call { request, caller: caller.clone(), once },
                    sink.get_or_insert_with(new_sink),
                    frame.id,
                );
            }
            Kind::BATCH => {
                let (batch, sink) = (frame.batch(BATCH_CALLS_MAX)?, sink.get_or_insert_with(new_sink));
                replies.expect(batch.ids().len());
                let whole = batch.as_puts().map(|(puts, attempts)| PutBatch { caller: caller.clone(), puts, attempts });
                if whole.is_some_and(|puts| service.submit_puts(puts, sink, batch.ids())) {
                    return Ok(());
                }
                for (id, Invocation { request, once }) in batch.calls() {
                    pipeline.submit(Call { request, caller: caller.clone(), once }, sink, id);
                }
            }
            Kind::BIND => return Err(Error::Malformed),
            Kind::PING => replies.put(|out| put_info(service, out, frame.id)),
            Kind::TOKEN => {
                // A token that is refused must not leave the one before it in force.
                (*caller, self.token) = (self.certificate.clone(), None);
                if frame.body.len() > TOKEN_BYTES_MAX {
                    return Err(Error::InvalidToken);
                } else if !frame.body.is_empty() {
                    *caller =
                        service.resolve(self.token.insert(Caller::Token(Bytes::copy_from_slice(frame.body))).clone());
                }
            }
            Kind::WATCH => streams.watch(service, caller, frame.id, frame.decode()?)?,
            Kind::RANGE => streams.range(service, caller, frame.id, frame.decode()?)?,
            Kind::BACKUP => streams.backup(service, caller, frame.id, frame.body == wire::STALE_BACKUP)?,
            Kind::ALLOW_REPEATS => streams.allow_repeats(),
            Kind::CREDIT => streams.credit(frame.id, frame.number()?),
            Kind::CLOSE => streams.close(frame.id),
            _ => return Err(Error::Unsupported),
        }
        Ok(())
    }
}
