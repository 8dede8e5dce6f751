//! The Lease service.

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;
use futures::StreamExt;
use prost::Message;

use super::{Answer, MISMATCH};
use crate::api::{Header, LeaseId, LeaseInfo, LeaseRequest, Reply, Request, Response};
use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::inbound::Requests;
use crate::protocol::etcd::outbound::{Chunk, Fields, Replies, Writer, batched};
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::Status;

/// How many renewals of one stream are under way at once. They are answered in the order asked.
const RENEWALS_IN_FLIGHT_MAX: usize = 1024;

pub fn grant(message: Bytes) -> Result<Request, Status> {
    let proto::LeaseGrantRequest { id, ttl } = Message::decode(message)?;
    Ok(Request::Lease(LeaseRequest::Grant { id: LeaseId(id), ttl_seconds: ttl }))
}

pub fn revoke(message: Bytes) -> Result<Request, Status> {
    Ok(Request::Lease(LeaseRequest::Revoke { id: named_lease(message)? }))
}

pub fn time_to_live(message: Bytes) -> Result<Request, Status> {
    let proto::LeaseTimeToLiveRequest { id, keys } = Message::decode(message)?;
    Ok(Request::Lease(LeaseRequest::TimeToLive { id: LeaseId(id), keys }))
}

pub fn list(_: Bytes) -> Result<Request, Status> {
    Ok(Request::Lease(LeaseRequest::List))
}

pub fn keep_alive(mut session: Session, requests: Requests) -> Replies {
    let account = session.service.account().clone();
    let is_admitted = Rc::new(Cell::new(false));
    let renewals = requests.map(move |message| {
        if is_admitted.get() {
            session.hold_token();
        }
        let call = message.and_then(named_lease).map(|id| session.call(Request::Lease(LeaseRequest::KeepAlive { id })));
        let is_admitted = Rc::clone(&is_admitted);
        async move { Tenure::of(&call?.await?).inspect(|_| is_admitted.set(true)) }
    });
    batched(account, renewals.buffered(RENEWALS_IN_FLIGHT_MAX))
}

pub fn granted(answer: Answer<'_>) -> Result<Chunk, Status> {
    answer.encode(&Tenure::of(&answer.reply)?)
}

pub fn details(answer: Answer<'_>) -> Result<Chunk, Status> {
    let Response::Lease(lease) = &answer.reply.response else { return Err(MISMATCH) };
    answer.encode(&Details(Tenure::of(&answer.reply)?, lease))
}

pub fn listed(answer: Answer<'_>) -> Result<Chunk, Status> {
    let Response::Leases(leases) = &answer.reply.response else { return Err(MISMATCH) };
    answer.encode(&Listing(answer.reply.header, leases))
}

fn named_lease(message: Bytes) -> Result<LeaseId, Status> {
    Ok(LeaseId(proto::LeaseRef::decode(message)?.id))
}

/// A `LeaseResponse`. This and the next three follow the field numbers of `lease.proto`.
struct Tenure {
    header: Header,
    id: LeaseId,
    ttl_seconds: i64,
}

impl Tenure {
    fn of(reply: &Reply) -> Result<Self, Status> {
        let Response::Lease(lease) = &reply.response else { return Err(MISMATCH) };
        Ok(Self { header: reply.header, id: lease.id, ttl_seconds: lease.ttl_seconds })
    }
}

impl Fields for Tenure {
    fn write(&self, out: &mut impl Writer) {
        out.message(1, &self.header);
        out.signed(2, self.id.0);
        out.signed(3, self.ttl_seconds);
    }
}

/// A `LeaseTimeToLiveResponse`.
struct Details<'a>(Tenure, &'a LeaseInfo);

impl Fields for Details<'_> {
    fn write(&self, out: &mut impl Writer) {
        self.0.write(out);
        out.signed(4, self.1.granted_ttl_seconds);
        for key in &self.1.keys {
            out.bytes(5, key);
        }
    }
}

/// A `LeaseLeasesResponse`.
struct Listing<'a>(Header, &'a [LeaseId]);

impl Fields for Listing<'_> {
    fn write(&self, out: &mut impl Writer) {
        out.message(1, &self.0);
        out.messages(2, self.1);
    }
}

/// A `LeaseRef`.
impl Fields for LeaseId {
    fn write(&self, out: &mut impl Writer) {
        out.signed(1, self.0);
    }
}
