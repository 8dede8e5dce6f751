//! gRPC's health service. It tells only that the process answers; `/readyz` tells whether the store does.

use bytes::Bytes;
use futures::{StreamExt, stream};
use prost::Message;

use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::outbound::{Chunk, Replies};
use crate::protocol::etcd::proto::{self, health_response::Health};
use crate::protocol::etcd::status::{Code, Status};

fn health_of(message: Bytes) -> Result<Health, Status> {
    let is_whole_server = proto::HealthRequest::decode(message)?.service.is_empty();
    Ok(if is_whole_server { Health::Serving } else { Health::ServiceUnknown })
}

fn report(health: Health) -> Chunk {
    Chunk::small(&proto::HealthResponse { status: health.into() })
}

pub async fn check(_: Session, message: Bytes) -> Result<Chunk, Status> {
    match health_of(message)? {
        Health::ServiceUnknown => Err(Status::fixed(Code::NotFound, "unknown service")),
        health => Ok(report(health)),
    }
}

pub fn watch(_: Session, message: Bytes) -> Result<Replies, Status> {
    Ok(stream::iter([Ok(report(health_of(message)?))]).chain(stream::pending()).boxed_local())
}
