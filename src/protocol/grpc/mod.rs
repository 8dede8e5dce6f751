//! gRPC over HTTP/2. One task serves a connection and all its calls.

mod authority;
mod connection;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;

mod liveness;
mod responder;
mod socket;
mod streams;

use std::pin::pin;
use std::rc::Rc;

use futures::FutureExt;
use futures::io::{AsyncRead, AsyncWrite};

use self::connection::Connection;
use self::socket::CoalescingSocket;
use crate::engine::account::Class;
use crate::engine::types::Caller;
use crate::protocol::etcd::HEADER_BYTES_MAX;
use crate::protocol::etcd::inbound::unless_stalled;
use crate::serve::Service;

/// How much a client may send that no call has read yet, on one stream and on all.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
const CONNECTION_WINDOW_BYTES: u32 = 4 << 20;

/// h2 charges up to 256 bytes for each small unread frame, and closes the connection past this. It lets a client fill
/// several streams' windows with renewals, which take a frame each.
const SMALL_FRAMES_BYTES_MAX: usize = 32 << 20;

/// A streaming call produces nothing more while this much of it is unsent.
const STREAM_UNSENT_BYTES_MAX: usize = 128 << 10;

/// Serves a connection that speaks HTTP/2, until it ends. `certificate` is who makes the calls that bring no token.
pub async fn serve_grpc<S>(service: Rc<Service>, stream: S, certificate: Caller)
where
    S: AsyncRead + AsyncWrite + Unpin + 'static,
{
    // A client sends no call before the server's settings, so it takes them all to another member.
    if service.stopping().now_or_never().is_some() {
        return;
    }
    let streams_max = service.limits().streams_per_connection_max;
    let socket = CoalescingSocket::new(stream, service.account().open(Class::Traffic));
    let handshake = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .data_frame_budget(SMALL_FRAMES_BYTES_MAX)
        .max_header_list_size(HEADER_BYTES_MAX as u32)
        .max_concurrent_streams(streams_max)
        // A client that gives up on all its calls at once is no flood.
        .max_pending_accept_reset_streams(streams_max as usize)
        .max_send_buffer_size(STREAM_UNSENT_BYTES_MAX)
        .handshake(socket.clone());
    let serving = pin!(async {
        match unless_stalled(&service, handshake).await {
            Some(http2) => Connection::new(Rc::clone(&service), certificate, socket.clone(), http2?).run().await,
            None => Ok(()),
        }
    });
    if let Err(error) = socket.drive(serving).await {
        tracing::debug!(%error, "an HTTP/2 connection failed");
    }
}
