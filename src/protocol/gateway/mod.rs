//! The JSON gateway: the same methods as gRPC, with each message turned to or from JSON by its descriptor.

#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod http1;
mod json;
mod pages;
mod splitter;
#[cfg(test)]
mod tests;
mod watch;
pub(super) mod web;

pub use http1::serve_http;

use std::rc::Rc;
use std::sync::LazyLock;

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use futures::future::ready;
use futures::stream::{self, StreamExt, TryStreamExt};
use http::request::Parts;
use prost_reflect::{DescriptorPool, MessageDescriptor};

use self::splitter::ObjectSplitter;
use crate::api::Outcome;
use crate::engine::account::Reservation;
use crate::engine::types::Caller;
use crate::protocol::etcd::call::{GATEWAY_NAMES, Metadata};
use crate::protocol::etcd::framing::{Deframer, PREFIX_BYTES};
use crate::protocol::etcd::inbound::{self, Body, message_bytes_max};
use crate::protocol::etcd::methods::{Handler, METHODS, Method, Translation};
use crate::protocol::etcd::outbound::{Chunk, Replies};
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::{Code, Status};
use crate::serve::replies::ReplyLimits;
use crate::serve::{Encoder, Job, Service, Shared};

/// How much longer than its protobuf form a request may be. Base64 takes 4 bytes for 3, and names take the rest.
const JSON_GROWTH_MAX: usize = 2;

/// An object, member or element takes far more memory than its text. A request may have one for each this many bytes
/// that it may have.
const ITEM_BYTES_MIN: usize = 24;

/// A message above this size takes too long to turn into JSON, or out of it, on a core.
const INLINE_BYTES_MAX: usize = 32 << 10;

/// About what a key takes in those three forms, besides its bytes.
const PARSED_KEY_BYTES: usize = 768;

/// What a stream's line has around its message.
const LINE_START: &str = "{\"result\":";
const LINE_END: &str = "}\n";

struct Route {
    method: &'static Method,
    input: MessageDescriptor,
    output: MessageDescriptor,
}

static ROUTES: LazyLock<HashMap<&str, Route>> = LazyLock::new(|| {
    let pool = DescriptorPool::decode(proto::DESCRIPTORS).expect("the build wrote the descriptors");
    let route = |method: &'static Method| {
        let method = if method.service == watch::METHOD.service { &watch::METHOD } else { method };
        let service = pool.get_service_by_name(method.service)?;
        let described = service.methods().find(|described| described.name() == method.name)?;
        Some(Route { method, input: described.input(), output: described.output() })
    };
    let paths = METHODS.iter().flat_map(|method| method.gateway_paths.iter().map(move |path| (*path, method)));
    paths.map(|(path, method)| (path, route(method).expect("every method is in the schema"))).collect()
});

/// Encodes the reply of a direct method.
#[derive(Clone, Copy)]
struct Json(Translation, &'static Route);

impl Encoder for Json {
    type Encoded = Result<Chunk, Status>;
    /// The protobuf, its parsed form and the text are all in memory at once.
    const LIMITS: ReplyLimits = ReplyLimits {
        encoded_bytes: |response| 3 * response.size_bytes_with(PARSED_KEY_BYTES / 3),
        bulky_bytes_min: INLINE_BYTES_MAX,
        ..ReplyLimits::DEFAULT
    };

    fn encode(self, shared: &Shared, outcome: Outcome, reservation: Option<Reservation>) -> Self::Encoded {
        Ok(self.1.to_json(Encoder::encode(self.0, shared, outcome, None)?)?.holding(reservation))
    }
}

pub enum Output {
    One(Chunk),
    /// One line of JSON in each chunk. A failure is such a line too.
    Many(&'static Method, Replies),
}

pub fn method_at(path: &str) -> Option<&'static Method> {
    ROUTES.get(path).map(|route| route.method)
}

/// Calls the method at `path`. A failure before the first reply gives its code and the response's text.
pub async fn call(service: &Rc<Service>, path: &str, head: &Parts, body: Body) -> Result<Output, (Code, Vec<u8>)> {
    let failed = |status: Status| (status.code, json::failure(&status));
    let route = ROUTES.get(path).ok_or(Status::fixed(Code::NotFound, "Not Found")).map_err(failed)?;
    if head.method != http::Method::POST {
        return Err(failed(Status::fixed(Code::Unimplemented, "Method Not Allowed")));
    }
    // A certificate names no user here: a browser would present it for any page that posts to us.
    let metadata = Metadata::parse(&head.headers, &GATEWAY_NAMES, &Caller::Anonymous).map_err(failed)?;
    let mut replies = route.method.open(service, metadata, route.requests(service, body), |of| Json(of, route));
    let first = replies.next().await.transpose();
    if !route.method.streams_replies() {
        let chunk = first.map_err(failed)?.unwrap_or_default();
        let text = match route.method.handler {
            Handler::Direct(_) => Ok(chunk),
            _ => convert(service, chunk.remaining(), move || route.to_json(chunk)).await,
        };
        return text.map(Output::One).map_err(failed);
    }
    let first = first.map_err(|status| (status.code, json::failure_line(&status)))?;
    let replies = stream::iter(first.map(Ok)).chain(replies);
    if std::ptr::eq(route.method, &watch::METHOD) {
        let lines = replies.map(|line| Ok(line.unwrap_or_else(|status| json::failure_line(&status).into())));
        return Ok(Output::Many(route.method, lines.boxed_local()));
    }
    let service = Rc::clone(service);
    let to_lines = move |reply: Result<Chunk, Status>| {
        let (service, bytes) = (Rc::clone(&service), reply.as_ref().map_or(0, Chunk::remaining));
        async move { stream::iter(convert(&service, bytes, move || Vec::from_iter(route.lines(reply))).await) }
    };
    let lines = replies.then(to_lines).flatten();
    Ok(Output::Many(route.method, lines.map(|line| Ok(line.into())).boxed_local()))
}

/// Converts `bytes` between protobuf and JSON, off the core if that is much.
async fn convert<T: Send + 'static>(
    service: &Rc<Service>,
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes <= INLINE_BYTES_MAX {
        return work();
    }
    service.offload(Job::Encoding, work).await.expect("no encoding is crowded out")
}

impl Route {
    fn to_json(&self, reply: Chunk) -> Result<Chunk, Status> {
        reply.transcode(|framed| json::from_protobuf(&self.output, Bytes::from(framed).slice(PREFIX_BYTES..), "", ""))
    }

    fn requests(&'static self, service: &Rc<Service>, body: Body) -> inbound::Requests {
        let bytes_max = JSON_GROWTH_MAX * message_bytes_max(service);
        let splitter = ObjectSplitter::new(bytes_max, bytes_max / ITEM_BYTES_MIN);
        let objects = inbound::messages(Rc::clone(service), body, splitter);
        let service = Rc::clone(service);
        let requests = objects.and_then(move |object| {
            let (service, bytes) = (Rc::clone(&service), object.len());
            // The object holds the request's reservation.
            let parse = move || Ok(inbound::charged(json::to_protobuf(&self.input, &object)?, object));
            async move { convert(&service, bytes, parse).await }
        });
        match self.method.handler {
            Handler::BidiStream(_) => requests.boxed_local(),
            // An empty body is an empty message.
            _ => requests.chain(stream::once(ready(Ok(Bytes::new())))).boxed_local(),
        }
    }

    fn lines(&'static self, reply: Result<Chunk, Status>) -> impl Iterator<Item = Vec<u8>> {
        let mut deframer = Deframer::new(usize::MAX);
        let failure = reply.map(|mut chunk| deframer.push(chunk.copy_to_bytes(chunk.remaining()))).err();
        std::iter::from_fn(move || deframer.next_message().expect("our own replies are well framed"))
            .map(|message| json::from_protobuf(&self.output, message, LINE_START, LINE_END))
            .chain(failure.map(Err))
            .map(|line| line.unwrap_or_else(|status| json::failure_line(&status)))
    }
}
