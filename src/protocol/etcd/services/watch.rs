//! The Watch service.

use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use futures::{FutureExt, TryStreamExt, stream};
use prost::Message;

use crate::api::{
    Error, Event, Header, Revision, Span, WatchCreate, WatchId, WatchNotice, WatchRequest, WatchResponse,
};
use crate::engine::watch::{Encoding, SharedEvent};
use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::inbound::Requests;
use crate::protocol::etcd::outbound::{Fields, Replies, Writer, batched};
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::Status;

/// The client's requests and the node's header are read once for a run of this many ready responses.
const RUN_RESPONSES_MAX: u32 = 256;

pub fn watch(Session { service, caller }: Session, mut requests: Requests) -> Replies {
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
    let (mut header, mut run_left) = (Header::default(), 0);
    batched(stream::poll_fn(move |context| {
        loop {
            let is_new_run = run_left == 0;
            if is_new_run {
                // The watches outlive the end of the requests: the gateway's clients send one and only listen.
                if let Poll::Ready(Err(status)) = forwarding.poll_unpin(context) {
                    return Poll::Ready(Some(Err(status)));
                }
                (header, run_left) = (service.node().header(), RUN_RESPONSES_MAX);
            }
            if let Poll::Ready(response) = watches.poll_next(context) {
                // etcd's clients drop the reason why one watch was canceled, but report the error that ends a stream.
                if let WatchNotice::Refused(error) = response.notice
                    && response.id != WatchId::NONE
                    && !watches.has_watches()
                {
                    return Poll::Ready(Some(Err(error.into())));
                }
                run_left -= 1;
                return Poll::Ready(Some(Ok(Notice {
                    header: Header { revision: response.revision, ..header },
                    response,
                })));
            }
            run_left = 0;
            if is_new_run {
                return Poll::Pending;
            }
        }
    }))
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

/// A `WatchResponse`, by the field numbers of `watch.proto`.
struct Notice {
    header: Header,
    response: WatchResponse<Rc<SharedEvent>>,
}

impl Fields for Notice {
    fn write(&self, out: &mut impl Writer) {
        const CREATED: u64 = 3;
        const CANCELED: u64 = 4;
        out.message(1, &self.header);
        out.signed(2, self.response.id.0);
        match &self.response.notice {
            WatchNotice::Events { events, fragment } => {
                out.flag(7, *fragment);
                for event in events {
                    out.bytes(11, event.encoded(Encoding::Protobuf, encode_event));
                }
            }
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

fn encode_event(event: &Event) -> Bytes {
    let mut bytes = Vec::with_capacity(event.length());
    event.write(&mut bytes);
    bytes.into()
}
