//! The table of etcd's methods, and how each kind is run whatever the transport.

use std::pin::pin;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::Poll;

use bytes::Bytes;
use foldhash::HashMap;
use futures::future::{self, FutureExt, LocalBoxFuture, OptionFuture};
use futures::stream::{self, StreamExt, TryStreamExt};

use super::call::{Metadata, Session};
use super::inbound::{Requests, STALLED, unless_stalled};
use super::outbound::{Chunk, MESSAGE_BYTES_MAX, Replies};
use super::services::{Answer, auth, cluster, election, health, kv, lease, lock, maintenance, watch};
use super::status::{Code, Status};
use crate::api::{Error, Op, Outcome, Range, Request};
use crate::engine::account::Reservation;
use crate::engine::node::Call;
use crate::metrics::GrpcCall;
use crate::serve::replies::ReplyLimits;
use crate::serve::{Encoder, Pipeline, Service, Shared};

/// A method that is exactly one request to the store.
#[derive(Clone, Copy)]
pub struct Translation {
    /// It is also given the limit on a transaction's operations.
    pub parse: fn(Bytes, usize) -> Result<Request, Status>,
    pub encode: fn(Answer<'_>) -> Result<Chunk, Status>,
}

impl Translation {
    pub fn decode(self, service: &Service, message: Bytes) -> Result<Request, Status> {
        let is_large = message.len() > service.limits().request_bytes_max;
        let request = (self.parse)(message, service.node().settings().txn_ops_max)?;
        let suits_a_learner =
            matches!(&request, Request::Status | Request::Kv(Op::Range(Range { serializable: true, .. })));
        if !suits_a_learner && service.is_learner() {
            return Err(Error::NotForLearner.into());
        }
        if is_large && !request.is_read_only() { Err(Error::RequestTooLarge.into()) } else { Ok(request) }
    }
}

impl Encoder for Translation {
    type Encoded = Result<Chunk, Status>;
    const LIMITS: ReplyLimits = ReplyLimits { reply_bytes_max: MESSAGE_BYTES_MAX, ..ReplyLimits::DEFAULT };

    fn encode(self, shared: &Shared, outcome: Outcome, reservation: Option<Reservation>) -> Self::Encoded {
        Ok((self.encode)(Answer { shared, reply: outcome? })?.holding(reservation))
    }
}

pub trait ChunkEncoder: Encoder<Encoded = Result<Chunk, Status>> + Copy {}

impl<E: Encoder<Encoded = Result<Chunk, Status>> + Copy> ChunkEncoder for E {}

#[derive(Clone, Copy)]
pub enum Handler {
    Direct(Translation),
    Unary(fn(Session, Bytes) -> LocalBoxFuture<'static, Result<Chunk, Status>>),
    ServerStream(fn(Session, Bytes) -> Result<Replies, Status>),
    BidiStream(fn(Session, Requests) -> Replies),
}

pub struct Method {
    /// With its package.
    pub service: &'static str,
    pub name: &'static str,
    /// The gateway's paths for it, after `/v3/`.
    pub gateway_paths: &'static [&'static str],
    pub handler: Handler,
}

macro_rules! methods {
    ($($service:literal { $($name:ident $paths:tt => $kind:ident($($function:path),+);)* })*) => {
        &[$($(Method {
            service: $service,
            name: stringify!($name),
            gateway_paths: &$paths,
            handler: methods!(@$kind $($function),+),
        },)*)*]
    };
    (@direct $decode:path, $encode:path) => {
        Handler::Direct(Translation { parse: |message, _| $decode(message), encode: $encode })
    };
    (@direct_limited $decode:path, $encode:path) => { Handler::Direct(Translation { parse: $decode, encode: $encode }) };
    (@unary $run:path) => { Handler::Unary(|session, message| $run(session, message).boxed_local()) };
    (@server_stream $open:path) => { Handler::ServerStream($open) };
    (@bidi_stream $open:path) => { Handler::BidiStream($open) };
}

pub static METHODS: &[Method] = methods! {
    "etcdserverpb.KV" {
        Put ["kv/put"] => direct(kv::put, kv::result);
        Range ["kv/range"] => direct(kv::range, kv::result);
        RangeStream [] => server_stream(kv::range_stream);
        DeleteRange ["kv/deleterange"] => direct(kv::delete, kv::result);
        Txn ["kv/txn"] => direct_limited(kv::txn, kv::result);
        Compact ["kv/compaction"] => direct(kv::compact, super::services::done);
    }
    "etcdserverpb.Watch" {
        Watch ["watch"] => bidi_stream(watch::watch);
    }
    "etcdserverpb.Lease" {
        LeaseGrant ["lease/grant"] => direct(lease::grant, lease::granted);
        LeaseKeepAlive ["lease/keepalive"] => bidi_stream(lease::keep_alive);
        LeaseRevoke ["lease/revoke", "kv/lease/revoke"] => direct(lease::revoke, super::services::done);
        LeaseTimeToLive ["lease/timetolive", "kv/lease/timetolive"] => direct(lease::time_to_live, lease::details);
        LeaseLeases ["lease/leases", "kv/lease/leases"] => direct(lease::list, lease::listed);
    }
    "etcdserverpb.Cluster" {
        MemberList ["cluster/member/list"] => direct(cluster::list, cluster::members);
        MemberAdd ["cluster/member/add"] => direct(cluster::add, cluster::members);
        MemberPromote ["cluster/member/promote"] => direct(cluster::promote, cluster::members);
        MemberUpdate ["cluster/member/update"] => direct(cluster::update, cluster::members);
        MemberRemove ["cluster/member/remove"] => direct(cluster::remove, cluster::members);
    }
    "etcdserverpb.Maintenance" {
        Status ["maintenance/status"] => direct(maintenance::status, maintenance::reported);
        Alarm ["maintenance/alarm"] => unary(maintenance::alarm);
        Hash ["maintenance/hash"] => direct(maintenance::hash_present, maintenance::hashed_present);
        HashKV ["maintenance/hashkv"] => unary(maintenance::hash);
        Snapshot ["maintenance/snapshot"] => server_stream(maintenance::snapshot);
        MoveLeader ["maintenance/transfer-leadership"] => direct(maintenance::move_primary, maintenance::moved);
        Defragment ["maintenance/defragment"] => unary(maintenance::defragment);
        Downgrade ["maintenance/downgrade"] => unary(maintenance::downgrade);
    }
    "etcdserverpb.Auth" {
        AuthStatus ["auth/status"] => direct(auth::status, auth::answer);
        AuthEnable ["auth/enable"] => direct(auth::enable, auth::answer);
        AuthDisable ["auth/disable"] => direct(auth::disable, auth::answer);
        Authenticate ["auth/authenticate"] => direct(auth::authenticate, auth::answer);
        UserList ["auth/user/list"] => direct(auth::user_list, auth::answer);
        UserGet ["auth/user/get"] => direct(auth::user_get, auth::answer);
        UserAdd ["auth/user/add"] => direct(auth::user_add, auth::answer);
        UserChangePassword ["auth/user/changepw"] => direct(auth::user_change_password, auth::answer);
        UserGrantRole ["auth/user/grant"] => direct(auth::user_grant_role, auth::answer);
        UserRevokeRole ["auth/user/revoke"] => direct(auth::user_revoke_role, auth::answer);
        UserDelete ["auth/user/delete"] => direct(auth::user_delete, auth::answer);
        RoleList ["auth/role/list"] => direct(auth::role_list, auth::answer);
        RoleGet ["auth/role/get"] => direct(auth::role_get, auth::answer);
        RoleAdd ["auth/role/add"] => direct(auth::role_add, auth::answer);
        RoleGrantPermission ["auth/role/grant"] => direct(auth::role_grant_permission, auth::answer);
        RoleRevokePermission ["auth/role/revoke"] => direct(auth::role_revoke_permission, auth::answer);
        RoleDelete ["auth/role/delete"] => direct(auth::role_delete, auth::answer);
    }
    "v3lockpb.Lock" {
        Lock ["lock/lock"] => unary(lock::lock);
        Unlock ["lock/unlock"] => unary(lock::unlock);
    }
    "v3electionpb.Election" {
        Campaign ["election/campaign"] => unary(election::campaign);
        Proclaim ["election/proclaim"] => unary(election::proclaim);
        Resign ["election/resign"] => unary(election::resign);
        Leader ["election/leader"] => unary(election::leader);
        Observe ["election/observe"] => server_stream(election::observe);
    }
    "grpc.health.v1.Health" {
        Check [] => unary(health::check);
        Watch [] => server_stream(health::watch);
    }
};

static BY_GRPC_PATH: LazyLock<HashMap<String, &Method>> =
    LazyLock::new(|| METHODS.iter().map(|method| (format!("/{}/{}", method.service, method.name), method)).collect());

impl Method {
    pub fn at_grpc_path(path: &str) -> Option<&'static Self> {
        BY_GRPC_PATH.get(path).copied()
    }

    pub fn streams_replies(&self) -> bool {
        matches!(self.handler, Handler::ServerStream(_) | Handler::BidiStream(_))
    }

    /// True if a call may stay open for as long as its client likes.
    pub fn may_never_end(&self) -> bool {
        self.streams_replies() || matches!(self.name, "Lock" | "Campaign")
    }

    /// For its metrics.
    pub fn labels(&self) -> [&'static str; 3] {
        let kind = match self.handler {
            Handler::Direct(_) | Handler::Unary(_) => "unary",
            Handler::ServerStream(_) => "server_stream",
            Handler::BidiStream(_) => "bidi_stream",
        };
        [kind, self.service, self.name]
    }

    pub fn count_start(&self, service: &Service, metadata: &Metadata) -> GrpcCall {
        service.metrics().grpc_started(self.labels(), !self.may_never_end(), metadata.client_version)
    }

    /// As in etcd, a learner sends clients on to other members. [`Translation::decode`] judges the direct methods.
    fn admit(&self, service: &Service) -> Result<(), Status> {
        let is_refused = !matches!(self.handler, Handler::Direct(_)) && self.name != "Snapshot" && service.is_learner();
        if is_refused { Err(Error::NotForLearner.into()) } else { Ok(()) }
    }

    /// Runs one call, on the terms of its metadata. Dropping the replies cancels it. The reply of a direct
    /// method is encoded by what `encoder_of` makes of its translation.
    pub fn open<E: ChunkEncoder>(
        &self,
        service: &Rc<Service>,
        metadata: Metadata,
        requests: Requests,
        encoder_of: impl FnOnce(Translation) -> E,
    ) -> Replies {
        let mut tally = Some(self.count_start(service, &metadata));
        let mut interruption = self.interruption(service, &metadata).boxed_local();
        let mut replies = match self.admit(service).and_then(|()| metadata.admit(service)) {
            Ok(()) => self.handler.run(Session::begin(Rc::clone(service), metadata.caller), requests, encoder_of),
            Err(refusal) => stream::iter([Err(refusal)]).boxed_local(),
        };
        let streams_replies = self.streams_replies();
        let next_reply = stream::poll_fn(move |context| {
            if tally.is_none() {
                return Poll::Ready(None);
            }
            let reply = match interruption.poll_unpin(context) {
                Poll::Ready(status) => Some(Err(status)),
                Poll::Pending => std::task::ready!(replies.poll_next_unpin(context)),
            };
            if let Some(tally) = tally.take_if(|_| !(streams_replies && matches!(reply, Some(Ok(_))))) {
                tally.finish(reply.as_ref().map_or(0, Status::number_of));
            }
            Poll::Ready(reply)
        });
        next_reply.boxed_local()
    }

    /// Resolves when the call must end although its work has not.
    fn interruption(&self, service: &Service, metadata: &Metadata) -> impl Future<Output = Status> + use<> {
        async fn when(event: Option<impl Future<Output = ()>>, status: impl FnOnce() -> Status) -> Status {
            match OptionFuture::from(event).await {
                Some(()) => status(),
                None => future::pending().await,
            }
        }
        let deadline = metadata.timeout.map(|timeout| service.sleep(timeout));
        let primary_lost = (metadata.needs_primary && self.streams_replies()).then(|| service.primary_lost());
        async move {
            let deadline = pin!(when(deadline, || Status::DEADLINE_EXCEEDED));
            let primary_lost = pin!(when(primary_lost, || Error::NoPrimary.into()));
            future::select(deadline, primary_lost).await.factor_first().0
        }
    }
}

impl Handler {
    fn run<E: ChunkEncoder>(
        self,
        session: Session,
        requests: Requests,
        encoder_of: impl FnOnce(Translation) -> E,
    ) -> Replies {
        match self {
            Self::Direct(translation) => {
                let encoder = encoder_of(translation);
                let reply = async move {
                    let request = translation.decode(&session.service, only_message(&session, requests).await?)?;
                    Pipeline::call(session.service, Call { request, caller: session.caller, once: None }, encoder).await
                };
                stream::once(reply).boxed_local()
            }
            Self::Unary(run) => {
                stream::once(async move { run(session.clone(), only_message(&session, requests).await?).await })
                    .boxed_local()
            }
            Self::ServerStream(open) => {
                stream::once(async move { open(session.clone(), only_message(&session, requests).await?) })
                    .try_flatten()
                    .boxed_local()
            }
            Self::BidiStream(open) => open(session, requests),
        }
    }
}

async fn only_message(session: &Session, mut requests: Requests) -> Result<Bytes, Status> {
    const MISSING: Status = Status::fixed(Code::Internal, "grpc: the call has no request message");
    unless_stalled(&session.service, requests.next()).await.ok_or(STALLED)?.ok_or(MISSING)?
}
