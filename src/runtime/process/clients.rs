//! A client's connection on an executor: its TLS handshake, its protocol, and its move to the core that it asks for.

use std::any::Any;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{Either, select};
use futures_rustls::TlsAcceptor;
use futures_rustls::server::TlsStream;

use super::mail::{Arrival, ClientConnection, Letter, Mail};
use crate::engine::types::Caller;
use crate::protocol;
use crate::runtime::net::socket::{Socket, Stream};
use crate::runtime::net::tls::{Certificate, Tls};
use crate::serve::Service;

const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const REVOCATION_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub async fn serve_client(service: Rc<Service>, mail: Mail, connection: ClientConnection, client_cert_auth: bool) {
    let ClientConnection { arrival, tls, is_for_pages_only, permits } = connection;
    let (remote, socket, session, binding) = match arrival {
        Arrival::Accepted(socket) => (socket.peer_addr().ok(), Socket::new(socket), None, None),
        Arrival::Moved(socket, session, binding) => (None, Socket::attach(socket), session, Some(binding)),
    };
    let remote = remote.map(|address| tracing::field::display(address.ip().to_canonical()));
    service.metrics().client_connections.inc();
    let opened = match &tls {
        Some(tls) => Box::pin(secure(&service, socket, tls, session)).await,
        None => Ok((Box::new(socket) as Stream, String::new(), Vec::new())),
    };
    match opened {
        Ok((stream, name, revocable)) => {
            let caller =
                if client_cert_auth && !name.is_empty() { Caller::Certificate(name.into()) } else { Caller::Anonymous };
            let entrance = protocol::Entrance { is_for_pages_only, is_tls: tls.is_some() };
            let moving = match select(
                pin!(protocol::serve(service.clone(), stream, caller, entrance, binding)),
                pin!(revocation(&service, tls.as_deref(), &revocable)),
            )
            .await
            {
                Either::Left((moving, _)) => moving,
                Either::Right(_) => {
                    tracing::warn!(remote, "closed a client's connection: its certificate has been revoked");
                    None
                }
            };
            if let Some((stream, binding)) = moving {
                let (socket, session) = take_apart(stream);
                let arrival = Arrival::Moved(socket.detach(), session, binding);
                mail.send(binding.core, Letter::Client(ClientConnection { arrival, tls, is_for_pages_only, permits }));
            }
        }
        Err(error) => tracing::warn!(remote, error = format!("{error:#}"), "refused a client's TLS handshake"),
    }
    service.metrics().client_connections.dec();
}

/// Ready once one of a connection's certificates is revoked.
async fn revocation(service: &Service, tls: Option<&Tls>, presented: &[Certificate]) {
    let Some(tls) = tls.filter(|_| !presented.is_empty()) else { return std::future::pending().await };
    while !presented.iter().any(|certificate| tls.revokes(certificate)) {
        service.sleep(REVOCATION_CHECK_INTERVAL).await;
    }
}

fn take_apart(stream: Stream) -> (Socket, Option<Box<rustls::ServerConnection>>) {
    match (stream as Box<dyn Any>).downcast::<TlsStream<Socket>>() {
        Ok(secured) => {
            let (socket, session) = secured.into_inner();
            (socket, Some(Box::new(session)))
        }
        Err(plain) => (*plain.downcast().expect("a client's stream is a socket, with or without TLS"), None),
    }
}

/// Makes the handshake, or goes on with a `session` that has made it on another core. Also gives the common name of
/// the client's certificate, which is empty if it has none, and what [`Tls::revocable`] gives.
async fn secure(
    service: &Service,
    socket: Socket,
    tls: &Tls,
    session: Option<Box<rustls::ServerConnection>>,
) -> anyhow::Result<(Stream, String, Vec<Certificate>)> {
    let resume = |fresh: &mut _| session.into_iter().for_each(|session| *fresh = *session);
    let handshake = pin!(TlsAcceptor::from(tls.accepting()).accept_with(socket, resume));
    let Either::Left((stream, _)) = select(handshake, service.sleep(TLS_HANDSHAKE_TIMEOUT)).await else {
        anyhow::bail!("it took more than {TLS_HANDSHAKE_TIMEOUT:?}");
    };
    let stream = stream?;
    let name = tls.admit(stream.get_ref().1)?.map(|certificate| certificate.common_name);
    let revocable = tls.revocable(stream.get_ref().1)?;
    Ok((Box::new(stream), name.unwrap_or_default(), revocable))
}
