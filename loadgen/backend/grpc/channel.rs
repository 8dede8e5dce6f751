//! gRPC calls over one HTTP/2 connection.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::{Bytes, BytesMut};
use flotilla::protocol::etcd::framing::{Deframer, put_message};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::header::{CONTENT_TYPE, TE};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use prost::Message;

use crate::backend::Dialer;
use crate::backend::dial::Socket;

const STREAM_WINDOW_BYTES: u32 = 16 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;
const FRAME_BYTES_MAX: u32 = 1 << 20;
const MESSAGE_BYTES_MAX: usize = i32::MAX as usize;
const REDIAL_INTERVAL: Duration = Duration::from_millis(50);

static TOKEN: HeaderName = HeaderName::from_static("token");
static STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// An index into [`PATHS`].
#[derive(Clone, Copy)]
pub enum Method {
    Put,
    Range,
    Txn,
    Delete,
    Compact,
    Grant,
    Revoke,
    KeepAlive,
    Watch,
    Status,
    Authenticate,
}

const PATHS: [&str; 11] = [
    "/etcdserverpb.KV/Put",
    "/etcdserverpb.KV/Range",
    "/etcdserverpb.KV/Txn",
    "/etcdserverpb.KV/DeleteRange",
    "/etcdserverpb.KV/Compact",
    "/etcdserverpb.Lease/LeaseGrant",
    "/etcdserverpb.Lease/LeaseRevoke",
    "/etcdserverpb.Lease/LeaseKeepAlive",
    "/etcdserverpb.Watch/Watch",
    "/etcdserverpb.Maintenance/Status",
    "/etcdserverpb.Auth/Authenticate",
];

type Driver = h2::client::Connection<Socket>;

pub struct Channel {
    /// Replaced when the connection breaks. Until then, calls fail at once.
    sender: Rc<RefCell<SendRequest<Bytes>>>,
    uris: Vec<Uri>,
    pub token: Option<HeaderValue>,
}

impl Channel {
    pub async fn open(dialer: &Dialer, number: usize) -> anyhow::Result<Self> {
        let (sender, driver) = shake_hands(dialer, number).await?;
        let sender = Rc::new(RefCell::new(sender));
        tokio::task::spawn_local(stay_connected(dialer.clone(), number, driver, Rc::downgrade(&sender)));
        // Parts that are static cost nothing to clone for each call.
        let scheme = if dialer.config.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
        let authority = Authority::from_maybe_shared(Bytes::from_static(dialer.authority(number).leak().as_bytes()))?;
        let base = || Uri::builder().scheme(scheme.clone()).authority(authority.clone());
        let uri = |path| base().path_and_query(PathAndQuery::from_static(path)).build();
        Ok(Self { sender, uris: PATHS.into_iter().map(uri).collect::<Result<_, _>>()?, token: None })
    }

    pub fn start(&self, method: Method) -> anyhow::Result<(SendStream<Bytes>, ResponseFuture)> {
        let mut request = Request::new(());
        *request.method_mut() = http::Method::POST;
        *request.uri_mut() = self.uris[method as usize].clone();
        let headers = request.headers_mut();
        headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
        headers.insert(TE, const { HeaderValue::from_static("trailers") });
        if let Some(token) = &self.token {
            headers.insert(&TOKEN, token.clone());
        }
        // One handle refuses a second call while the server's limit holds its first back; a new handle queues it.
        let (response, body) = self.sender.borrow().clone().send_request(request, false)?;
        Ok((body, response))
    }

    pub async fn call<A: Message + Default>(&self, method: Method, request: impl Message) -> anyhow::Result<A> {
        let (mut body, response) = self.start(method)?;
        body.send_data(frame(&request), true)?;
        let mut answers = Answers::begin(response).await?;
        let answer = answers.next().await?.context("the call ended with no answer")?;
        answers.next::<A>().await?;
        Ok(answer)
    }
}

pub fn frame(message: &impl Message) -> Bytes {
    let mut framed = BytesMut::new();
    put_message(message, &mut framed);
    framed.freeze()
}

async fn shake_hands(dialer: &Dialer, number: usize) -> anyhow::Result<(SendRequest<Bytes>, Driver)> {
    let mut settings = h2::client::Builder::new();
    settings.initial_window_size(STREAM_WINDOW_BYTES).initial_connection_window_size(CONNECTION_WINDOW_BYTES);
    settings.max_frame_size(FRAME_BYTES_MAX).enable_push(false);
    Ok(settings.handshake(dialer.dial(number, Some(b"h2")).await?).await?)
}

async fn stay_connected(dialer: Dialer, mut number: usize, driver: Driver, sender: Weak<RefCell<SendRequest<Bytes>>>) {
    // The calls that a broken connection carried report its error.
    let _ = driver.await;
    while sender.strong_count() > 0 {
        tokio::time::sleep(REDIAL_INTERVAL).await;
        if let Ok((next, driver)) = shake_hands(&dialer, number).await {
            sender.upgrade().map(|sender| sender.replace(next));
            let _ = driver.await;
        } else {
            number = dialer.after(number);
        }
    }
}

/// The messages that a call is answered with.
pub struct Answers {
    body: RecvStream,
    deframer: Deframer,
}

impl Answers {
    pub async fn begin(response: ResponseFuture) -> anyhow::Result<Self> {
        let (head, body) = response.await?.into_parts();
        if body.is_end_stream() {
            check_status(&head.headers)?;
        }
        Ok(Self { body, deframer: Deframer::new(MESSAGE_BYTES_MAX) })
    }

    /// `None` once the call has ended well.
    pub async fn next<A: Message + Default>(&mut self) -> anyhow::Result<Option<A>> {
        loop {
            if let Some(message) = self.deframer.next_message()? {
                return Ok(Some(A::decode(message)?));
            }
            let Some(data) = self.body.data().await.transpose()? else {
                return check_status(&self.body.trailers().await?.unwrap_or_default()).map(|()| None);
            };
            self.body.flow_control().release_capacity(data.len())?;
            self.deframer.push(data);
        }
    }
}

fn check_status(headers: &HeaderMap) -> anyhow::Result<()> {
    match (headers.get(&STATUS), headers.get("grpc-message")) {
        (Some(status), _) if status == "0" => Ok(()),
        (Some(_), Some(message)) => bail!("{}", message.as_bytes().escape_ascii()),
        (Some(status), None) => bail!("gRPC status {status:?}"),
        (None, _) => bail!("the call ended with no gRPC status"),
    }
}
