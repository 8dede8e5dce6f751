//! The Watch service.

use std::rc::Rc;
use std::task::Poll;

use bytes::Buf;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use prost::Message;

use crate::api::{
    Error, Event, Header, Revision, Span, WatchCreate, WatchId, WatchNotice, WatchRequest, WatchResponse,
};
use crate::engine::watch::{Encoding, Events};
use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::framing::put_prefix;
use crate::protocol::etcd::inbound::Requests;
use crate::protocol::etcd::outbound::{BATCH_BYTES, Chunk, Fields, Replies, Writer, checked_length};
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::{Code, Status};
use crate::protocol::etcd::watch_writer::{Layout, WatchWriter};

/// With this code etcd's clients resume their watches by themselves.
const EVICTED: Status = Status::fixed(Code::Unavailable, "flotilla: the watch was not read while memory was short");

const EVENTS_FIELD: u64 = 11;

static MESSAGES: Layout = Layout {
    encoding: Encoding::Protobuf,
    head: |fields, events_bytes, out| {
        put_prefix(checked_length(fields.len() + events_bytes)?, out);
        out.extend_from_slice(fields);
        Ok(())
    },
    event: encode_event,
    excerpt: |event, out| out.message(EVENTS_FIELD, event),
    separator_bytes: 0,
    tail_after_events: &[],
    chunk_bytes_max: BATCH_BYTES,
    responses_share_chunks: true,
};

pub fn watch(session: Session, requests: Requests) -> Replies {
    watch_in(&MESSAGES, session, requests)
}

pub fn watch_in(layout: &'static Layout, Session { service, caller }: Session, mut requests: Requests) -> Replies {
    let watches = Rc::new(service.watch());
    let sender = Rc::clone(&watches);
    let mut forwarding = async move {
        while let Some(message) = requests.try_next().await? {
            if let Some(request) = request_of(Message::decode(message)?) {
                sender.send(&caller, request).await?;
            }
        }
        Ok::<(), Status>(())
    }
    .boxed_local()
    .fuse();
    let (mut writer, mut fields) = (WatchWriter::default(), Vec::new());
    let next_chunk = stream::poll_fn(move |context| {
        // The watches outlive the end of the requests: the gateway's clients send one and only listen.
        let _ = forwarding.poll_unpin(context)?;
        let (header, account, mut chunk) = (service.node().header(), service.account(), Chunk::default());
        while (!chunk.has_remaining() || layout.responses_share_chunks && chunk.has_room(account))
            && let Poll::Ready(response) = watches.poll_next(context).map_err(|_| EVICTED)?
        {
            // etcd's clients drop the reason why one watch was canceled, but report the error that ends a stream.
            if let WatchNotice::Refused(error) = response.notice
                && response.id != WatchId::NONE
                && !watches.has_watches()
            {
                if !chunk.has_remaining() {
                    return Poll::Ready(Some(Err(error.into())));
                }
                watches.put_back(response);
                break;
            }
            let notice = Notice { header: Header { revision: response.revision, ..header }, response };
            fields.clear();
            notice.write(&mut fields);
            let WatchNotice::Events { events, .. } = &notice.response.notice else {
                (layout.head)(&fields, 0, chunk.buffer())?;
                continue;
            };
            if !writer.write(layout, &fields, events, &mut chunk, account)? {
                watches.put_back(notice.response);
                context.waker().wake_by_ref();
                break;
            }
        }
        if chunk.has_remaining() { Poll::Ready(Some(Ok(chunk))) } else { Poll::Pending }
    });
    next_chunk.boxed_local()
}

/// `None` for a kind of request that a later etcd may add.
fn request_of(request: proto::WatchRequest) -> Option<WatchRequest> {
    use proto::watch_create_request::FilterType;
    use proto::watch_request::RequestUnion;
    Some(match request.request_union? {
        RequestUnion::CreateRequest(create) => WatchRequest::Create(WatchCreate {
            // Copied, because a watch would keep the connection's whole read buffer alive.
            span: Span::between(create.key.to_vec(), create.range_end.to_vec()),
            start_revision: Revision(create.start_revision),
            id: WatchId(create.watch_id),
            prev_kv: create.prev_kv,
            no_puts: create.filters.contains(&FilterType::Noput.into()),
            no_deletes: create.filters.contains(&FilterType::Nodelete.into()),
            progress_notify: create.progress_notify,
            fragment: create.fragment,
        }),
        RequestUnion::CancelRequest(cancel) => WatchRequest::Cancel(WatchId(cancel.watch_id)),
        RequestUnion::ProgressRequest(_) => WatchRequest::Progress,
    })
}

/// A `WatchResponse` but for its events, by the field numbers of `watch.proto`.
struct Notice {
    header: Header,
    response: WatchResponse<Events>,
}

impl Fields for Notice {
    fn write(&self, out: &mut impl Writer) {
        const CREATED: u64 = 3;
        const CANCELED: u64 = 4;
        out.message(1, &self.header);
        out.signed(2, self.response.id.0);
        match &self.response.notice {
            WatchNotice::Events { fragment, .. } => out.flag(7, *fragment),
            WatchNotice::Progress => {}
            WatchNotice::Created => out.flag(CREATED, true),
            WatchNotice::Canceled => out.flag(CANCELED, true),
            WatchNotice::Compacted(revision) => {
                out.flag(CANCELED, true);
                out.signed(5, revision.0);
            }
            WatchNotice::Refused(error) => {
                out.flag(CREATED, self.response.id == WatchId::NONE);
                out.flag(CANCELED, true);
                out.bytes(6, refusal_text(*error).as_bytes());
            }
        }
    }
}

/// The Go client logs in again when it finds an auth error spelled as Go prints a status.
fn refusal_text(error: Error) -> String {
    match error {
        Error::PermissionDenied | Error::InvalidToken | Error::UserNameEmpty => {
            format!("rpc error: code = {:?} desc = {error}", Status::from(error).code)
        }
        _ => error.to_string(),
    }
}

impl Fields for Event {
    fn write(&self, out: &mut impl Writer) {
        out.flag(1, self.kv.is_deletion());
        out.message(2, &self.kv);
        out.messages(3, &self.prev_kv);
    }
}

/// As one of a response's `events`.
pub fn encode_event(event: &Event) -> Vec<u8> {
    let length = event.length();
    let mut bytes = Vec::with_capacity(1 + prost::length_delimiter_len(length) + length);
    bytes.message(EVENTS_FIELD, event);
    bytes
}
