//! A connection's watches, streamed ranges and backups. Each is polled only while it has credit, so a client that
//! takes nothing costs nothing more.

use std::cell::Cell;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use foldhash::HashMap;
use futures::stream::{self, LocalBoxStream, SelectAll};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt};

use super::replies::Replies;
use crate::api::{Error, OpResult, Range, Reply, Response, WatchNotice, WatchRequest, WatchResponse};
use crate::engine::account::{Class, Reservation};
use crate::engine::types::Caller;
use crate::engine::watch::{Encoding, Events};
use crate::serve::{Service, WatchStream};
use crate::wire::{self, HEADER_BYTES, Kind, REPEATED_BYTES_MAX, STREAM_CREDIT_BYTES};

pub(super) const STREAMS_MAX: usize = 1 << 17;
/// How many of them may be ranges or backups, each of which holds a page of the store.
const BULK_STREAMS_MAX: usize = 64;

/// About what a stream takes: one of watches, and a range or a backup.
const WATCH_STREAM_BYTES: usize = 2 << 10;
const BULK_STREAM_BYTES: usize = 64 << 10;

enum Item {
    Watch(WatchResponse<Events>),
    Chunk(Reply),
    Data(Bytes),
    End,
}

/// What a stream shares with the frames that steer it.
struct Flow {
    id: u64,
    /// Negative after a frame that was larger than the credit left.
    credit_bytes: Cell<i64>,
    is_closed: Cell<bool>,
    task: Cell<Option<Waker>>,
    watch: Option<WatchStream>,
    _reservation: Reservation,
}

impl Flow {
    fn wake(&self) {
        self.task.take().into_iter().for_each(Waker::wake);
    }
}

/// A stream's items, each with its flow.
type Gated = LocalBoxStream<'static, (Rc<Flow>, Result<Item, Error>)>;

#[derive(Default)]
pub(super) struct Streams {
    flows: HashMap<u64, Rc<Flow>>,
    bulk_count: usize,
    /// Made with the first stream.
    items: Option<SelectAll<Gated>>,
    may_repeat: bool,
}

impl Streams {
    /// `items` ends with an [`Item::End`] or an error, or never.
    fn open<S>(
        &mut self,
        service: &Service,
        id: u64,
        watch: Option<WatchStream>,
        items: impl FnOnce(Rc<Flow>) -> S,
    ) -> Result<Rc<Flow>, Error>
    where
        S: Stream<Item = Result<Item, Error>> + Unpin + 'static,
    {
        if self.flows.contains_key(&id) {
            return Err(Error::Malformed);
        }
        if self.flows.len() == STREAMS_MAX || watch.is_none() && self.bulk_count == BULK_STREAMS_MAX {
            return Err(Error::TooManyRequests);
        }
        let bytes = if watch.is_some() { WATCH_STREAM_BYTES } else { BULK_STREAM_BYTES };
        let reservation = service.account().reserve(Class::Streams, bytes)?;
        self.bulk_count += usize::from(watch.is_none());
        let flow = Rc::new(Flow {
            id,
            credit_bytes: Cell::new(STREAM_CREDIT_BYTES.into()),
            is_closed: Cell::new(false),
            task: Cell::new(None),
            watch,
            _reservation: reservation,
        });
        self.flows.insert(id, flow.clone());
        let (gate, mut items) = (flow.clone(), items(flow.clone()));
        let gated = stream::poll_fn(move |context| {
            if gate.is_closed.get() {
                return Poll::Ready(None);
            }
            let item = if gate.credit_bytes.get() > 0 { items.poll_next_unpin(context) } else { Poll::Pending };
            if item.is_pending() {
                gate.task.set(Some(context.waker().clone()));
            }
            item.map(|item| Some((gate.clone(), item?)))
        });
        self.items.get_or_insert_default().push(gated.boxed_local());
        Ok(flow)
    }

    fn open_bulk(
        &mut self,
        service: &Service,
        id: u64,
        items: impl Stream<Item = Result<Item, Error>> + 'static,
    ) -> Result<(), Error> {
        self.open(service, id, None, |_| Box::pin(items.chain(stream::iter([Ok(Item::End)])))).map(drop)
    }

    pub fn range(&mut self, service: &Rc<Service>, caller: &Caller, id: u64, range: Range) -> Result<(), Error> {
        let chunk = |(header, result)| Item::Chunk(Reply { header, response: Response::Kv(OpResult::Range(result)) });
        self.open_bulk(service, id, service.range_stream(caller.clone(), range).map_ok(chunk))
    }

    pub fn backup(&mut self, service: &Rc<Service>, caller: &Caller, id: u64, may_be_stale: bool) -> Result<(), Error> {
        self.open_bulk(service, id, service.backup(caller.clone(), may_be_stale).map_ok(Item::Data))
    }

    pub fn watch(
        &mut self,
        service: &Rc<Service>,
        caller: &Caller,
        id: u64,
        request: WatchRequest,
    ) -> Result<(), Error> {
        let flow = match (self.flows.get(&id), &request) {
            (Some(flow), _) => flow.clone(),
            (None, WatchRequest::Create(_)) => self.open(service, id, Some(service.watch()), |flow| {
                stream::poll_fn(move |context| {
                    let watch = flow.watch.as_ref().expect("the flow was opened with a watch");
                    watch.poll_next(context).map(|response| Some(response.map(Item::Watch)))
                })
            })?,
            // The stream has ended, and the client has yet to hear of it.
            (None, _) => return Ok(()),
        };
        // Sending waits only for a node that doesn't serve yet. The client does better to try another.
        flow.watch.as_ref().ok_or(Error::Malformed)?.send(caller, request).now_or_never().ok_or(Error::NoPrimary)?
    }

    pub fn allow_repeats(&mut self) {
        self.may_repeat = true;
    }

    pub fn credit(&self, id: u64, bytes: u32) {
        if let Some(flow) = self.flows.get(&id) {
            flow.credit_bytes.update(|credit| credit.saturating_add(bytes.into()));
            flow.wake();
        }
    }

    pub fn close(&mut self, id: u64) {
        if let Some(flow) = self.flows.remove(&id) {
            self.bulk_count -= usize::from(flow.watch.is_none());
            flow.is_closed.set(true);
            flow.wake();
        }
    }

    /// Encodes the streams' items, taking turns, while there is room.
    pub fn poll(&mut self, service: &Service, replies: &Replies, context: &mut Context<'_>) {
        let mut previous = None;
        while replies.has_room()
            && let Some(Poll::Ready(Some((flow, item)))) =
                self.items.as_mut().map(|items| items.poll_next_unpin(context))
        {
            let (is_end, mut body_bytes) = (matches!(item, Ok(Item::End)), 0);
            match item.and_then(|item| {
                let put = |out: &mut _| body_bytes = put_item(out, flow.id, item, &mut previous, self.may_repeat);
                replies.put_reserving(service.account(), put)
            }) {
                Ok(()) if !is_end => flow.credit_bytes.update(|credit| credit - body_bytes as i64),
                Ok(()) => self.close(flow.id),
                Err(error) => {
                    previous = None;
                    replies.fail(flow.id, error);
                    self.close(flow.id);
                }
            }
        }
    }
}

/// A watch response, and where in the outbox its frame is.
type Framed = (WatchResponse<Events>, std::ops::Range<usize>);

/// Returns the credit that the item takes. Watches of the same keys get the same response one after another, so it is
/// often the `previous`.
fn put_item(out: &mut Vec<u8>, id: u64, item: Item, previous: &mut Option<Framed>, may_repeat: bool) -> usize {
    let start = out.len();
    match item {
        Item::Watch(response) => match previous.as_ref().filter(|(same, _)| *same == response) {
            Some((_, frame)) if may_repeat && frame.len() - HEADER_BYTES <= REPEATED_BYTES_MAX => {
                wire::put_frame(out, Kind::REPEAT, id, &[]);
                return frame.len() - HEADER_BYTES;
            }
            Some((_, frame)) => wire::copy_frame(out, frame.clone(), id),
            None => {
                let encoder = match &response.notice {
                    WatchNotice::Events { events, .. } => Some(events.encoder(Encoding::Native, wire::encode_event)),
                    _ => None,
                };
                wire::put_watch_response(out, id, &response, |event| {
                    encoder.as_ref().expect("the response has events").encoded(event)
                });
                drop(encoder);
                *previous = Some((response, start..out.len()));
            }
        },
        Item::Chunk(reply) => wire::put_message(out, Kind::REPLY, id, &reply),
        Item::Data(bytes) => wire::put_frame(out, Kind::DATA, id, &bytes),
        Item::End => wire::put_frame(out, Kind::END, id, &[]),
    }
    out.len() - start - HEADER_BYTES
}
