//! A contender in a [`LockQueue`], on behalf of a client of the Lock or Election service.

use std::future::poll_fn;

use bytes::Bytes;

use super::MISMATCH;
use crate::api::lock_queue::{LockQueue, found};
use crate::api::{
    Compare, CompareOperator, CompareTarget, Delete, Error, Header, KeyValue, LeaseId, LeaseRequest, Op, OpResult, Put,
    Range, Request, Response, Revision, Span, Txn, TxnResult, WatchCreate, WatchNotice, WatchRequest,
};
use crate::engine::types::Caller;
use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::status::{Code, Status};
use crate::serve::WatchStream;

/// The TTL of the lease that a contender gets if it names none.
const DEFAULT_TTL_SECONDS: i64 = 60;

/// etcd runs these services as a client of itself, which keeps an error's text and loses its code.
pub fn relayed(error: Error) -> Status {
    Status::new(Code::Unknown, error)
}

pub struct Queue {
    pub session: Session,
    pub keys: LockQueue,
}

/// A contender's key. `created` tells it from a later key of the same name.
#[derive(Clone)]
pub struct Place {
    pub key: Bytes,
    pub created: Revision,
    pub lease: LeaseId,
}

impl Place {
    /// A transaction that runs `then` only while the place is held.
    pub fn guard(&self, then: Op) -> Txn {
        let span = Span::key(self.key.clone());
        let held = Compare { span, operator: CompareOperator::Equal, target: CompareTarget::Create(self.created) };
        Txn { compare: vec![held], success: vec![then], failure: Vec::new() }
    }

    pub fn announce(&self, value: Bytes) -> Txn {
        self.guard(Op::Put(Put { key: self.key.clone(), value, lease: self.lease, ..Put::default() }))
    }

    pub fn leave(&self) -> Txn {
        self.guard(Op::Delete(Delete { span: Span::key(self.key.clone()), prev_kv: false }))
    }
}

pub async fn transact(session: &Session, txn: Txn) -> Result<(Header, TxnResult), Status> {
    let reply = session.call(Request::Kv(Op::Txn(txn))).await.map_err(relayed)?;
    let Response::Kv(OpResult::Txn(result)) = reply.response else { return Err(MISMATCH) };
    Ok((reply.header, result))
}

impl Queue {
    pub fn new(session: Session, name: &[u8]) -> Self {
        Self { session, keys: LockQueue::new(name) }
    }

    pub async fn head(&self) -> Result<(Header, Option<KeyValue>), Status> {
        let read = Txn { success: vec![Op::Range(self.keys.head())], ..Txn::default() };
        let (header, result) = transact(&self.session, read).await?;
        Ok((header, found(result)))
    }

    /// Takes a place at the back. If the lease has one already it is kept, and its key is returned too.
    pub async fn join(&self, lease: LeaseId, value: Bytes) -> Result<(Place, Option<KeyValue>), Status> {
        let lease = if lease == LeaseId::NONE { self.grant().await? } else { lease };
        let key = self.keys.key_of(lease);
        let vacant = Place { key: key.clone(), created: Revision(0), lease };
        let read = Op::Range(Range { span: Span::key(key), ..Range::default() });
        let (header, result) = transact(&self.session, Txn { failure: vec![read], ..vacant.announce(value) }).await?;
        let earlier = found(result);
        Ok((Place { created: earlier.as_ref().map_or(header.revision, KeyValue::create_revision), ..vacant }, earlier))
    }

    async fn grant(&self) -> Result<LeaseId, Status> {
        let grant = LeaseRequest::Grant { id: LeaseId::NONE, ttl_seconds: DEFAULT_TTL_SECONDS };
        let reply = self.session.call(Request::Lease(grant)).await.map_err(relayed)?;
        let Response::Lease(lease) = reply.response else { return Err(MISMATCH) };
        Ok(lease.id)
    }

    /// Waits until `place` is the oldest, or gives `None` as soon as its key is gone. One transaction sees both that
    /// the key lives and that none is older, so a contender whose lease died is never told that it won.
    pub async fn wait_until_first(&self, place: &Place) -> Result<Option<Header>, Status> {
        let mut departure = Departure { session: &self.session, place: None };
        loop {
            let older = self.keys.ahead_of(place.created);
            let (header, result) = transact(&self.session, place.guard(Op::Range(older))).await?;
            let is_held = result.succeeded;
            let Some(ahead) = found(result) else {
                departure.place = None;
                return Ok(is_held.then_some(header));
            };
            departure.place = Some(place);
            let deletions = [Bytes::copy_from_slice(ahead.key()), place.key.clone()]
                .map(|key| WatchCreate { no_puts: true, ..changes_after(header.revision, Span::key(key)) });
            next_events(&self.watch(deletions).await?).await?;
        }
    }

    pub async fn watch(&self, watches: impl IntoIterator<Item = WatchCreate>) -> Result<WatchStream, Status> {
        let stream = self.session.service.watch();
        for create in watches {
            stream.send(&self.session.caller, WatchRequest::Create(create)).await.map_err(relayed)?;
        }
        Ok(stream)
    }
}

pub fn changes_after(revision: Revision, span: Span) -> WatchCreate {
    WatchCreate { span, start_revision: revision.next(), ..WatchCreate::default() }
}

/// The next changes, or none if a compaction ended a watch: then the caller reads the present again.
pub async fn next_events(stream: &WatchStream) -> Result<Vec<KeyValue>, Status> {
    loop {
        match poll_fn(|context| stream.poll_next(context)).await.map_err(relayed)?.notice {
            WatchNotice::Created | WatchNotice::Progress => {}
            WatchNotice::Events { events, .. } => {
                return Ok(events.iter().map(|shared| shared.event.kv.clone()).collect());
            }
            WatchNotice::Canceled | WatchNotice::Compacted(_) => return Ok(Vec::new()),
            WatchNotice::Refused(error) => return Err(relayed(error)),
        }
    }
}

/// Gives up the place of a waiter whose call is canceled or fails, so that it doesn't hold up those behind it.
struct Departure<'a> {
    session: &'a Session,
    /// Set only once the contender is known to be waiting: a holder that asks again must not lose its turn.
    place: Option<&'a Place>,
}

impl Drop for Departure<'_> {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            // The waiter was allowed to write this key, and may be leaving because it no longer is.
            let (session, leave) = (Session { caller: Caller::Internal, ..self.session.clone() }, place.leave());
            // If this fails, the key still goes with its lease.
            self.session.service.spawn(async move { drop(transact(&session, leave).await) });
        }
    }
}
