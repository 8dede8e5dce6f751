//! Plain HTTP, of either version: the JSON gateway and the pages.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Buf;
use futures::StreamExt;
use http::header::{self, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderValue, Response, StatusCode};
use hyper::body::{Frame, SizeHint};

use super::pages;
use crate::protocol::etcd::inbound::Body;
use crate::protocol::etcd::methods::Method;
use crate::protocol::etcd::outbound::{Chunk, Replies};
use crate::protocol::gateway;
use crate::serve::{HttpAccess, Service};

const JSON: &str = "application/json";

pub enum Content {
    /// Empty once it has been sent.
    Whole(Option<Chunk>),
    /// Each item is one message, and gets a chunk of the response to itself.
    Streamed(&'static Method, Replies),
}

fn gateway_path(head: &Parts) -> Option<&str> {
    ["/v3/", "/v3beta/"].iter().find_map(|prefix| head.uri.path().strip_prefix(prefix))
}

pub fn may_never_end(head: &Parts) -> bool {
    gateway_path(head).and_then(gateway::method_at).is_some_and(Method::may_never_end)
}

/// A page that has had its own name pointed at this node can make a browser call it, and the browser sends that name.
/// TLS prevents that by itself.
pub fn refuse_unlisted_host(HttpAccess { hosts, .. }: &HttpAccess, head: &Parts) -> Option<Response<Content>> {
    let named = head.headers.get(header::HOST).filter(|host| !host.is_empty() && !hosts.is_empty())?;
    let named = Authority::try_from(named.as_bytes()).ok();
    let named = named.as_ref().map(|authority| authority.host().trim_matches(['[', ']']));
    let is_listed = hosts.iter().any(|host| host == "*" || named.is_some_and(|named| named.eq_ignore_ascii_case(host)));
    let text = "The Host header is not in --host-whitelist, which guards against DNS rebinding. Add it, or use TLS.\n";
    (!is_listed)
        .then(|| response(StatusCode::MISDIRECTED_REQUEST, pages::TEXT, Content::Whole(Some(Vec::from(text).into()))))
}

/// With `pages_only`, as on a metrics port, the gateway doesn't exist.
pub async fn respond(service: &Rc<Service>, head: Parts, body: Body, pages_only: bool) -> Response<Content> {
    let access = &service.limits().http;
    let (status, content_type, content) = match gateway_path(&head).filter(|_| !pages_only && !access.is_gateway_off) {
        // Load balancers probe so, and browsers ask what they may send.
        _ if head.method == http::Method::OPTIONS => {
            (StatusCode::OK, pages::TEXT, Content::Whole(Some(Chunk::default())))
        }
        Some(path) => match gateway::call(service, path, &head, body).await {
            Ok(gateway::Output::One(chunk)) => (StatusCode::OK, JSON, Content::Whole(Some(chunk))),
            Ok(gateway::Output::Many(method, replies)) => (StatusCode::OK, JSON, Content::Streamed(method, replies)),
            Err((code, text)) => (code.http_status(), JSON, Content::Whole(Some(text.into()))),
        },
        None => {
            let page = pages::get(service, &head).await;
            let text = if head.method == http::Method::HEAD { Vec::new() } else { page.text.into_bytes() };
            (page.status, page.content_type, Content::Whole(Some(text.into())))
        }
    };
    let mut response = response(status, content_type, content);
    let is_listed = |origin: &&HeaderValue| access.origins.iter().any(|listed| listed == "*" || *origin == listed);
    if let Some(origin) = head.headers.get(header::ORIGIN).filter(is_listed) {
        response.headers_mut().extend([
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone()),
            (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("POST, GET, OPTIONS")),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, HeaderValue::from_static("accept, content-type, authorization")),
            (header::VARY, HeaderValue::from_static("origin")),
        ]);
    }
    response
}

fn response(status: StatusCode, content_type: &'static str, content: Content) -> Response<Content> {
    let mut response = Response::new(content);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

impl hyper::body::Body for Content {
    type Data = Chunk;
    type Error = std::borrow::Cow<'static, str>;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Chunk>, Self::Error>>> {
        match self.get_mut() {
            Self::Whole(chunk) => Poll::Ready(chunk.take().map(Frame::data).map(Ok)),
            Self::Streamed(_, replies) => {
                replies.poll_next_unpin(context).map_ok(Frame::data).map_err(|status| status.message)
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(chunk) => SizeHint::with_exact(chunk.as_ref().map_or(0, Chunk::remaining) as u64),
            Self::Streamed(..) => SizeHint::default(),
        }
    }
}
