//! The Election service.

use std::collections::VecDeque;

use bytes::Bytes;
use futures::stream;
use prost::Message;

use super::queue::{Place, Queue, changes_after, next_events, transact};
use super::{header, only_header};
use crate::api::{Header, KeyValue, LeaseId, Revision, Span, WatchCreate};
use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::outbound::{Chunk, Fields, Replies, Writer, batched};
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::{Code, Status};
use crate::serve::WatchStream;

const NOT_LEADER: Status = Status::fixed(Code::Unknown, "election: not leader");

pub async fn campaign(session: Session, message: Bytes) -> Result<Chunk, Status> {
    let proto::CampaignRequest { name, lease, value } = Message::decode(message)?;
    let mut queue = Queue::new(session, &name);
    let (place, earlier) = queue.join(LeaseId(lease), value.clone()).await?;
    queue.session.hold_token();
    if earlier.is_some_and(|earlier| earlier.value() != value) {
        transact(&queue.session, place.announce(value)).await?;
    }
    let won = queue.wait_until_first(&place).await?.ok_or(NOT_LEADER)?;
    let leader = proto::LeaderKey { name, key: place.key, rev: place.created.0, lease: place.lease.0 };
    Ok(Chunk::small(&proto::CampaignResponse { header: header(won), leader: Some(leader) }))
}

pub async fn proclaim(session: Session, message: Bytes) -> Result<Chunk, Status> {
    let (place, value) = change_of(message)?;
    let (header, result) = transact(&session, place.announce(value)).await?;
    if result.succeeded { Ok(only_header(header)) } else { Err(NOT_LEADER) }
}

pub async fn resign(session: Session, message: Bytes) -> Result<Chunk, Status> {
    Ok(only_header(transact(&session, change_of(message)?.0.leave()).await?.0))
}

fn change_of(message: Bytes) -> Result<(Place, Bytes), Status> {
    let proto::LeaderChange { leader, value } = Message::decode(message)?;
    let leader = leader.ok_or(Status::fixed(Code::Unknown, "\"leader\" field must be provided"))?;
    Ok((Place { key: leader.key, created: Revision(leader.rev), lease: LeaseId(leader.lease) }, value))
}

pub async fn leader(session: Session, message: Bytes) -> Result<Chunk, Status> {
    let queue = Queue::new(session, &proto::LeaderRequest::decode(message)?.name);
    let (header, head) = queue.head().await?;
    let head = head.ok_or(Status::fixed(Code::Unknown, "election: no leader"))?;
    Chunk::reserving(queue.session.service.account(), &Leader(header, head))
}

pub fn observe(session: Session, message: Bytes) -> Result<Replies, Status> {
    let queue = Queue::new(session, &proto::LeaderRequest::decode(message)?.name);
    let account = queue.session.service.account().clone();
    let observer = Observer { queue, reign: None, unreported: VecDeque::new() };
    Ok(batched(
        account,
        stream::try_unfold(observer, |mut observer| async { Ok(Some((observer.next().await?, observer))) }),
    ))
}

/// A `LeaderResponse`.
struct Leader(Header, KeyValue);

impl Fields for Leader {
    fn write(&self, out: &mut impl Writer) {
        out.message(1, &self.0);
        out.message(2, &self.1);
    }
}

struct Observer {
    queue: Queue,
    /// A watch on the present leader's key.
    reign: Option<WatchStream>,
    unreported: VecDeque<KeyValue>,
}

impl Observer {
    /// The leader's next proclamation, or the next leader.
    async fn next(&mut self) -> Result<Leader, Status> {
        if let Some(reign) = &self.reign {
            if self.unreported.is_empty() {
                self.unreported = next_events(reign).await?.into();
            }
            if let Some(change) = self.unreported.pop_front().filter(|change| !change.is_deletion()) {
                return Ok(self.as_of_change(change));
            }
        }
        self.reign = None;
        self.unreported.clear();
        let leader = self.next_leader().await?;
        let changes = changes_after(leader.0.revision, Span::key(leader.1.key().to_vec()));
        self.reign = Some(self.queue.watch([changes]).await?);
        Ok(leader)
    }

    async fn next_leader(&mut self) -> Result<Leader, Status> {
        loop {
            let (header, head) = self.queue.head().await?;
            self.queue.session.hold_token();
            if let Some(head) = head {
                return Ok(Leader(header, head));
            }
            let arrivals =
                WatchCreate { no_deletes: true, ..changes_after(header.revision, self.queue.keys.span.clone()) };
            if let Some(first) = next_events(&self.queue.watch([arrivals]).await?).await?.into_iter().next() {
                return Ok(self.as_of_change(first));
            }
        }
    }

    fn as_of_change(&self, kv: KeyValue) -> Leader {
        Leader(Header { revision: kv.mod_revision(), ..self.queue.session.service.node().header() }, kv)
    }
}
