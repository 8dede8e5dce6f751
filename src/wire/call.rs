//! The roots of frames: requests, replies, failures and what a server says of itself.

use flatbuffers::{UnionWIPOffset, WIPOffset};

use super::admin::{decode_alarms, encode_alarms};
use super::codec::{Builder, Source, encode_span, encode_text, encode_texts, put_built};
use super::kv::{decode_op_result, encode_op, encode_op_result};
use super::schema::{self, ReplyBody, RequestBody};
use super::{Decode, Encode, Kind};
use crate::api::*;

/// The body of a [`Kind::REQUEST`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invocation {
    pub request: Request,
    pub once: Option<Once>,
}

/// The body of a [`Kind::INFO`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Info {
    pub header: Header,
    pub primary: Option<MemberId>,
    /// Where the primary serves clients, if it is another member.
    pub primary_urls: Vec<String>,
    pub shard_count: u32,
    pub request_bytes_max: u32,
    pub reply_bytes_max: u32,
    pub in_flight_max: u32,
    pub streams_max: u32,
    /// 0 if the server takes no batch.
    pub batch_calls_max: u32,
    /// The core that serves the connection.
    pub core: u32,
    pub core_count: u32,
    /// The cluster that this one was restored or forced from.
    pub origin: Option<ClusterId>,
    pub token_ttl_seconds: u32,
}

pub fn put_request(out: &mut Vec<u8>, id: u64, request: &Request, once: Option<Once>) {
    put_built(out, Kind::REQUEST, id, |builder| {
        let (body_type, body) = encode_request(builder, request);
        let retry_since = once.and_then(|once| once.retry_since).map(|revision| revision.0);
        let once = once.map(|once| schema::Once::new(once.session, once.call, once.done_below));
        let args = schema::RequestArgs { body_type, body: Some(body), once: once.as_ref(), retry_since };
        schema::Request::create(builder, &args)
    });
}

#[inline]
fn encode_request(builder: &mut Builder, request: &Request) -> (RequestBody, WIPOffset<UnionWIPOffset>) {
    match request {
        Request::Kv(op) => encode_op(builder, op),
        Request::Lease(lease) => (RequestBody::LeaseRequest, lease.encode(builder).as_union_value()),
        Request::Member(member) => (RequestBody::MemberRequest, member.encode(builder).as_union_value()),
        Request::Alarm(alarm) => (RequestBody::AlarmRequest, alarm.encode(builder).as_union_value()),
        Request::Auth(auth) => (RequestBody::AuthRequest, auth.encode(builder).as_union_value()),
        Request::Compact { revision, physical } => {
            let args = schema::CompactArgs { revision: revision.0, physical: *physical };
            (RequestBody::Compact, schema::Compact::create(builder, &args).as_union_value())
        }
        Request::Take(span) => {
            let (key, end) = encode_span(builder, span);
            (RequestBody::Take, schema::Take::create(builder, &schema::TakeArgs { key, end }).as_union_value())
        }
        Request::Expiring(expiring) => {
            let write = Some(expiring.write.encode(builder));
            let args = schema::ExpiringArgs { write, ttl_milliseconds: expiring.ttl_milliseconds };
            (RequestBody::Expiring, schema::Expiring::create(builder, &args).as_union_value())
        }
        Request::Status => {
            let args = schema::StatusRequestArgs {};
            (RequestBody::StatusRequest, schema::StatusRequest::create(builder, &args).as_union_value())
        }
        Request::Hash { revision } => {
            let args = schema::HashRequestArgs { revision: revision.0 };
            (RequestBody::HashRequest, schema::HashRequest::create(builder, &args).as_union_value())
        }
        Request::MovePrimary { target } => {
            let args = schema::MovePrimaryArgs { target: target.0 };
            (RequestBody::MovePrimary, schema::MovePrimary::create(builder, &args).as_union_value())
        }
    }
}

impl Decode for Invocation {
    type Table<'a> = schema::Request<'a>;

    #[inline]
    fn decode(table: Self::Table<'_>, source: &Source<'_>) -> Result<Self, Error> {
        let request = match table.body_type() {
            RequestBody::LeaseRequest => Request::Lease(source.required(table.body_as_lease_request())?),
            RequestBody::MemberRequest => Request::Member(source.required(table.body_as_member_request())?),
            RequestBody::AlarmRequest => Request::Alarm(source.required(table.body_as_alarm_request())?),
            RequestBody::AuthRequest => Request::Auth(source.required(table.body_as_auth_request())?),
            RequestBody::Compact => {
                let compact = table.body_as_compact().ok_or(Error::Malformed)?;
                Request::Compact { revision: Revision(compact.revision()), physical: compact.physical() }
            }
            RequestBody::StatusRequest => Request::Status,
            RequestBody::HashRequest => {
                Request::Hash { revision: Revision(table.body_as_hash_request().ok_or(Error::Malformed)?.revision()) }
            }
            RequestBody::MovePrimary => Request::MovePrimary {
                target: MemberId(table.body_as_move_primary().ok_or(Error::Malformed)?.target()),
            },
            RequestBody::Take => {
                let take = table.body_as_take().ok_or(Error::Malformed)?;
                Request::Take(source.share_span(take.key(), take.end())?)
            }
            RequestBody::Expiring => {
                let expiring = table.body_as_expiring().ok_or(Error::Malformed)?;
                Expiring { write: source.required(expiring.write())?, ttl_milliseconds: expiring.ttl_milliseconds() }
                    .into()
            }
            _ => Request::Kv(Op::decode(table, source)?),
        };
        let once = table.once().map(|once| Once {
            session: once.session(),
            call: once.call(),
            done_below: once.done_below(),
            retry_since: table.retry_since().map(Revision),
        });
        Ok(Self { request, once })
    }
}

impl From<Header> for schema::Header {
    fn from(header: Header) -> Self {
        Self::new(header.cluster.0, header.member.0, header.revision.0, header.term.0)
    }
}

impl From<&schema::Header> for Header {
    fn from(header: &schema::Header) -> Self {
        Self {
            cluster: ClusterId(header.cluster()),
            member: MemberId(header.member()),
            revision: Revision(header.revision()),
            term: Term(header.term()),
        }
    }
}

impl Encode for Reply {
    type Table = schema::Reply<'static>;

    #[inline]
    fn encode(&self, builder: &mut Builder) -> WIPOffset<Self::Table> {
        let (body_type, body) = match &self.response {
            Response::Kv(result) => encode_op_result(builder, result),
            Response::Done => (ReplyBody::Done, schema::Done::create(builder, &schema::DoneArgs {}).as_union_value()),
            Response::Lease(lease) => (ReplyBody::LeaseInfo, lease.encode(builder).as_union_value()),
            Response::Members(members) => (ReplyBody::MemberList, members.encode(builder).as_union_value()),
            Response::Auth(auth) => (ReplyBody::AuthResult, auth.encode(builder).as_union_value()),
            Response::Status(status) => (ReplyBody::Status, status.encode(builder).as_union_value()),
            Response::Hash(hash) => (ReplyBody::ReplicaHash, hash.encode(builder).as_union_value()),
            Response::Leases(ids) => {
                let ids = Some(builder.create_vector_from_iter(ids.iter().map(|id| id.0)));
                let list = schema::LeaseList::create(builder, &schema::LeaseListArgs { ids });
                (ReplyBody::LeaseList, list.as_union_value())
            }
            Response::Alarms(alarms) => {
                let args = schema::AlarmListArgs { alarms: encode_alarms(builder, alarms) };
                (ReplyBody::AlarmList, schema::AlarmList::create(builder, &args).as_union_value())
            }
        };
        let header = self.header.into();
        let args = schema::ReplyArgs { body_type, body: Some(body), header: Some(&header), after_change: false };
        schema::Reply::create(builder, &args)
    }
}

impl Decode for Reply {
    type Table<'a> = schema::Reply<'a>;

    #[inline]
    fn decode(table: Self::Table<'_>, source: &Source<'_>) -> Result<Self, Error> {
        let response = match table.body_type() {
            ReplyBody::Done => Response::Done,
            ReplyBody::LeaseInfo => Response::Lease(source.required(table.body_as_lease_info())?),
            ReplyBody::MemberList => Response::Members(source.required(table.body_as_member_list())?),
            ReplyBody::AuthResult => Response::Auth(source.required(table.body_as_auth_result())?),
            ReplyBody::Status => Response::Status(source.required(table.body_as_status())?),
            ReplyBody::ReplicaHash => Response::Hash(source.required(table.body_as_replica_hash())?),
            ReplyBody::LeaseList => {
                let ids = table.body_as_lease_list().and_then(|list| list.ids());
                Response::Leases(ids.iter().flatten().map(LeaseId).collect())
            }
            ReplyBody::AlarmList => {
                Response::Alarms(decode_alarms(table.body_as_alarm_list().and_then(|list| list.alarms()))?)
            }
            _ => Response::Kv(decode_op_result(table, source)?),
        };
        Ok(Self { header: table.header().ok_or(Error::Malformed)?.into(), response })
    }
}

/// More than a table, its vtable, its padding and the offset to it take, besides its vectors' contents.
const TABLE_BYTES_BOUND: usize = 96;

/// At least the length of the parts of a reply that grow with the store, found without encoding it.
pub fn reply_bytes_bound(response: &Response) -> usize {
    response.size_bytes_with(TABLE_BYTES_BOUND) + TABLE_BYTES_BOUND
}

pub fn put_error(out: &mut Vec<u8>, id: u64, error: Error) {
    put_built(out, Kind::FAILURE, id, |builder| {
        let message = encode_text(builder, &error.to_string());
        // The two share a code, and differ in the flag.
        let code = if error == Error::ResultTooLarge { Error::ResponseTooLarge } else { error }.code();
        let args = schema::FailureArgs { code, outcome_unknown: error.is_outcome_unknown(), message };
        schema::Failure::create(builder, &args)
    });
}

impl Decode for Error {
    type Table<'a> = schema::Failure<'a>;

    /// A newer server's code becomes a known one that says the same about the outcome.
    fn decode(table: Self::Table<'_>, _: &Source<'_>) -> Result<Self, Error> {
        let stand_in = if table.outcome_unknown() { Self::ConnectionLost } else { Self::Unsupported };
        Ok(match Self::from_code(table.code()) {
            Some(Self::ResponseTooLarge) if table.outcome_unknown() => Self::ResultTooLarge,
            known => known.unwrap_or(stand_in),
        })
    }
}

impl Encode for Info {
    type Table = schema::Info<'static>;

    fn encode(&self, builder: &mut Builder) -> WIPOffset<Self::Table> {
        let header = self.header.into();
        let args = schema::InfoArgs {
            header: Some(&header),
            primary: self.primary.unwrap_or_default().0,
            primary_urls: encode_texts(builder, &self.primary_urls),
            shard_count: self.shard_count,
            request_bytes_max: self.request_bytes_max,
            reply_bytes_max: self.reply_bytes_max,
            in_flight_max: self.in_flight_max,
            streams_max: self.streams_max,
            batch_calls_max: self.batch_calls_max,
            core: self.core,
            core_count: self.core_count,
            origin: self.origin.unwrap_or_default().0,
            token_ttl_seconds: self.token_ttl_seconds,
        };
        schema::Info::create(builder, &args)
    }
}

impl Decode for Info {
    type Table<'a> = schema::Info<'a>;

    fn decode(table: Self::Table<'_>, source: &Source<'_>) -> Result<Self, Error> {
        Ok(Self {
            header: table.header().into(),
            primary: (table.primary() != 0).then(|| MemberId(table.primary())),
            primary_urls: source.texts(table.primary_urls())?,
            shard_count: table.shard_count(),
            request_bytes_max: table.request_bytes_max(),
            reply_bytes_max: table.reply_bytes_max(),
            in_flight_max: table.in_flight_max(),
            streams_max: table.streams_max(),
            batch_calls_max: table.batch_calls_max(),
            core: table.core(),
            core_count: table.core_count(),
            origin: (table.origin() != 0).then(|| ClusterId(table.origin())),
            token_ttl_seconds: table.token_ttl_seconds(),
        })
    }
}
