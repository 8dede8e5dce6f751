//! The KV service: its requests.

use bytes::Bytes;
use futures::StreamExt;
use prost::Message;

use super::kv_replies::{OpReply, RangePiece};
use super::{Answer, MISMATCH};
use crate::api::{
    Compare, CompareOperator, CompareTarget, Delete, Error, LeaseId, Op, OpResult, Put, Range, RangeResult, Reply,
    Request, Response, Revision, SortOrder, SortTarget, Span, TXN_DEPTH_MAX, Txn,
};
use crate::engine::mvcc::txn_parts_max;
use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::outbound::{Chunk, Replies};
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::{Code, Status};

const FIRST_PIECE_KEYS: usize = 10;

pub fn put(message: Bytes) -> Result<Request, Status> {
    Ok(Request::Kv(put_op(Message::decode(message)?)))
}

pub fn range(message: Bytes) -> Result<Request, Status> {
    Ok(Request::Kv(Op::Range(range_of(Message::decode(message)?)?)))
}

pub fn delete(message: Bytes) -> Result<Request, Status> {
    Ok(Request::Kv(delete_op(Message::decode(message)?)))
}

/// A compare or an operation takes far more time and memory than its encoding, so too many are refused undecoded.
pub fn txn(message: Bytes, txn_ops_max: usize) -> Result<Request, Status> {
    Ok(Request::Kv(txn_op(message, 1, &mut txn_parts_max(txn_ops_max))?))
}

pub fn compact(message: Bytes) -> Result<Request, Status> {
    let proto::CompactionRequest { revision, physical } = Message::decode(message)?;
    Ok(Request::Compact { revision: Revision(revision), physical })
}

pub fn result(answer: Answer<'_>) -> Result<Chunk, Status> {
    let Response::Kv(result) = &answer.reply.response else { return Err(MISMATCH) };
    answer.encode(&OpReply::new(answer.reply.header, result))
}

pub fn range_stream(Session { service, caller }: Session, message: Bytes) -> Result<Replies, Status> {
    let range = range_of(Message::decode(message)?)?;
    let filters =
        [range.min_mod_revision, range.max_mod_revision, range.min_create_revision, range.max_create_revision];
    let is_key_order = range.sort_target == SortTarget::Key && range.sort_order != SortOrder::Descend;
    if range.span.key.is_empty() {
        return Err(Error::EmptyKey.into());
    } else if !is_key_order && range.sort_order != SortOrder::None {
        return Err(Status::fixed(Code::Unimplemented, "RangeStream does not support custom sort orders"));
    } else if filters != [Revision(0); 4] {
        return Err(Status::fixed(Code::Unimplemented, "RangeStream does not support revision filters"));
    }
    let pieces = if range.sort_target == SortTarget::Key {
        service.range_stream(caller, range).boxed_local()
    } else {
        // A target with no order sorts, as it does in a range, so the keys are read all at once.
        let call = Session { service: service.clone(), caller }.call(Request::Kv(Op::Range(range)));
        let piece = |reply: Reply| match reply.response {
            Response::Kv(OpResult::Range(result)) => Ok((reply.header, result)),
            _ => Err(Error::Unsupported),
        };
        futures::stream::once(call).map(move |outcome| outcome.and_then(piece)).boxed_local()
    };
    // As in etcd, the first piece is small, so that a client can start on it while the rest is encoded.
    let mut is_first = true;
    let pieces = pieces.flat_map(move |mut piece| {
        let first = piece
            .as_mut()
            .ok()
            .filter(|(_, result)| std::mem::take(&mut is_first) && result.kvs.len() > FIRST_PIECE_KEYS);
        let first = first.map(|(header, result)| {
            Ok((*header, RangeResult { kvs: result.kvs.drain(..FIRST_PIECE_KEYS).collect(), ..RangeResult::default() }))
        });
        futures::stream::iter(first.into_iter().chain([piece]))
    });
    let pieces = Box::pin(pieces.peekable());
    // Only the last piece has a header, so each waits until it is known whether another follows.
    let replies = futures::stream::unfold((service, pieces), |(service, mut pieces)| async move {
        let piece = pieces.next().await?;
        let is_last = pieces.as_mut().peek().await.is_none();
        let chunk = piece.map_err(Status::from).and_then(|(header, result)| {
            Chunk::reserving(service.account(), &RangePiece { header: is_last.then_some(header), result: &result })
        });
        Some((chunk, (service, pieces)))
    });
    Ok(replies.boxed_local())
}

fn put_op(request: proto::PutRequest) -> Op {
    let proto::PutRequest { key, value, lease, prev_kv, ignore_value, ignore_lease } = request;
    Op::Put(Put { key, value, lease: LeaseId(lease), prev_kv, ignore_value, ignore_lease })
}

fn delete_op(request: proto::DeleteRangeRequest) -> Op {
    Op::Delete(Delete { span: Span::between(request.key, request.range_end), prev_kv: request.prev_kv })
}

fn range_of(request: proto::RangeRequest) -> Result<Range, Error> {
    use proto::range_request::SortTarget as Target;
    let invalid = if request.key.is_empty() { Error::EmptyKey } else { Error::InvalidSortOption };
    Ok(Range {
        span: Span::between(request.key, request.range_end),
        limit: request.limit,
        revision: Revision(request.revision),
        sort_order: match proto::SortOrder::try_from(request.sort_order).or(Err(invalid))? {
            proto::SortOrder::None => SortOrder::None,
            proto::SortOrder::Ascend => SortOrder::Ascend,
            proto::SortOrder::Descend => SortOrder::Descend,
        },
        sort_target: match Target::try_from(request.sort_target).or(Err(invalid))? {
            Target::Key => SortTarget::Key,
            Target::Version => SortTarget::Version,
            Target::Create => SortTarget::Create,
            Target::Mod => SortTarget::Mod,
            Target::Value => SortTarget::Value,
        },
        serializable: request.serializable,
        min_revision: Revision(0),
        keys_only: request.keys_only,
        count_only: request.count_only,
        min_mod_revision: Revision(request.min_mod_revision),
        max_mod_revision: Revision(request.max_mod_revision),
        min_create_revision: Revision(request.min_create_revision),
        max_create_revision: Revision(request.max_create_revision),
    })
}

/// `TxnRequest` with its parts left encoded. Decoding one level at a time puts the depth under our own limit
/// (prost's allows only 49 levels), and stops at the first bad part before the rest has taken memory.
#[derive(Message)]
struct ShallowTxn {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    compare: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    success: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    failure: Vec<Bytes>,
}

/// `RequestOp`, likewise.
#[derive(Message)]
struct ShallowOp {
    #[prost(oneof = "ShallowRequest", tags = "1, 2, 3")]
    request: Option<ShallowRequest>,
    /// Kept out of the oneof, where a later field would replace it and its bytes would never be checked.
    #[prost(bytes = "bytes", repeated, tag = "4")]
    txns: Vec<Bytes>,
}

#[derive(prost::Oneof)]
enum ShallowRequest {
    #[prost(message, tag = "1")]
    Range(proto::RangeRequest),
    #[prost(message, tag = "2")]
    Put(proto::PutRequest),
    #[prost(message, tag = "3")]
    Delete(proto::DeleteRangeRequest),
}

fn txn_op(message: Bytes, depth: usize, parts_left: &mut usize) -> Result<Op, Status> {
    if depth > TXN_DEPTH_MAX {
        return Err(Error::TooManyOps.into());
    }
    let ShallowTxn { compare, success, failure } = Message::decode(message)?;
    *parts_left = parts_left.checked_sub(compare.len() + success.len() + failure.len()).ok_or(Error::TooManyOps)?;
    let mut branch = |ops: Vec<Bytes>| {
        let mut branch = Vec::with_capacity(ops.len());
        for op in ops {
            branch.push(branch_op(op, depth, parts_left)?);
        }
        Ok::<_, Status>(branch)
    };
    Ok(Op::Txn(Txn {
        compare: compare.into_iter().map(compare_of).collect::<Result<_, _>>()?,
        success: branch(success)?,
        failure: branch(failure)?,
    }))
}

fn branch_op(message: Bytes, depth: usize, parts_left: &mut usize) -> Result<Op, Status> {
    let ShallowOp { request, txns } = Message::decode(message)?;
    match (request, &txns[..]) {
        (Some(ShallowRequest::Range(request)), []) => Ok(Op::Range(range_of(request)?)),
        (Some(ShallowRequest::Put(request)), []) => Ok(put_op(request)),
        (Some(ShallowRequest::Delete(request)), []) => Ok(delete_op(request)),
        (None, [txn]) => txn_op(txn.clone(), depth + 1, parts_left),
        (None, []) => Err(Error::KeyNotFound.into()),
        _ => Err(Error::Malformed.into()),
    }
}

fn compare_of(message: Bytes) -> Result<Compare, Status> {
    use proto::compare::{CompareResult, CompareTarget as Target, TargetUnion as Operand};
    let proto::Compare { result, target, key, range_end, target_union } = Message::decode(message)?;
    if key.is_empty() {
        return Err(Error::EmptyKey.into());
    }
    let operator = match CompareResult::try_from(result).or(Err(Error::Malformed))? {
        CompareResult::Equal => CompareOperator::Equal,
        CompareResult::Greater => CompareOperator::Greater,
        CompareResult::Less => CompareOperator::Less,
        CompareResult::NotEqual => CompareOperator::NotEqual,
    };
    let target = Target::try_from(target).or(Err(Error::Malformed))?;
    let (number, value) = match (target, target_union) {
        (Target::Version, Some(Operand::Version(number)))
        | (Target::Create, Some(Operand::CreateRevision(number)))
        | (Target::Mod, Some(Operand::ModRevision(number)))
        | (Target::Lease, Some(Operand::Lease(number))) => (number, Bytes::new()),
        (Target::Value, Some(Operand::Value(value))) => (0, value),
        _ => (0, Bytes::new()),
    };
    let target = match target {
        Target::Version => CompareTarget::Version(number),
        Target::Create => CompareTarget::Create(Revision(number)),
        Target::Mod => CompareTarget::Mod(Revision(number)),
        Target::Lease => CompareTarget::Lease(LeaseId(number)),
        Target::Value => CompareTarget::Value(value),
    };
    Ok(Compare { span: Span::between(key, range_end), operator, target })
}
