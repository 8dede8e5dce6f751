//! Operations on keys, and their results.

use flatbuffers::{UnionWIPOffset, WIPOffset};

use super::Encode;
use super::codec::{Builder, Source, encode_bytes, encode_list, encode_span, translate, twin_enums};
use super::schema::{self, ReplyBody, RequestBody};
use crate::api::*;

twin_enums! {
    SortOrder { None = Unsorted, Ascend = Ascend, Descend = Descend } else InvalidSortOption;
    SortTarget { Key = Key, Version = Version, Create = Create, Mod = Mod, Value = Value } else InvalidSortOption;
    CompareOperator { Equal = Equal, Greater = Greater, Less = Less, NotEqual = NotEqual } else Unsupported;
}

impl Encode for KeyValue {
    type Table = schema::KeyValue<'static>;

    #[inline]
    fn encode(&self, builder: &mut Builder) -> WIPOffset<Self::Table> {
        let stamp = schema::Stamp::from(self.stamp());
        let (key, value) = (encode_bytes(builder, self.key()), encode_bytes(builder, self.value()));
        schema::KeyValue::create(builder, &schema::KeyValueArgs { key, value, stamp: Some(&stamp) })
    }
}

impl From<Stamp> for schema::Stamp {
    #[inline]
    fn from(Stamp { create_revision, mod_revision, version, lease }: Stamp) -> Self {
        Self::new(create_revision.0, mod_revision.0, version, lease.0)
    }
}

impl From<&schema::Stamp> for Stamp {
    #[inline]
    fn from(stamp: &schema::Stamp) -> Self {
        Self {
            create_revision: Revision(stamp.create_revision()),
            mod_revision: Revision(stamp.mod_revision()),
            version: stamp.version(),
            lease: LeaseId(stamp.lease()),
        }
    }
}

impl super::Decode for KeyValue {
    type Table<'a> = schema::KeyValue<'a>;

    #[inline]
    fn decode(table: Self::Table<'_>, source: &Source<'_>) -> Result<Self, Error> {
        let stamp = table.stamp().into();
        Ok(Self::new(source.borrow(table.key())?, source.borrow(table.value())?, stamp))
    }
}

translate!(Range as RangeRequest(RangeRequestArgs) {
    encode(range, builder) {
        let (key, end) = encode_span(builder, &range.span);
        Args {
            key,
            end,
            limit: range.limit,
            revision: range.revision.0,
            serializable: range.serializable,
            min_revision: range.min_revision.0,
            keys_only: range.keys_only,
            count_only: range.count_only,
            sort_order: range.sort_order.into(),
            sort_target: range.sort_target.into(),
            min_mod_revision: range.min_mod_revision.0,
            max_mod_revision: range.max_mod_revision.0,
            min_create_revision: range.min_create_revision.0,
            max_create_revision: range.max_create_revision.0,
        }
    }
    decode(table, source) {
        Self {
            span: source.share_span(table.key(), table.end())?,
            limit: table.limit(),
            revision: Revision(table.revision()),
            serializable: table.serializable(),
            min_revision: Revision(table.min_revision()),
            keys_only: table.keys_only(),
            count_only: table.count_only(),
            sort_order: table.sort_order().try_into()?,
            sort_target: table.sort_target().try_into()?,
            min_mod_revision: Revision(table.min_mod_revision()),
            max_mod_revision: Revision(table.max_mod_revision()),
            min_create_revision: Revision(table.min_create_revision()),
            max_create_revision: Revision(table.max_create_revision()),
        }
    }
});

translate!(RangeResult as RangeResult(RangeResultArgs) {
    encode(result, builder) { Args { kvs: encode_list(builder, &result.kvs), count: result.count, more: result.more } }
    decode(table, source) { Self { kvs: source.list(table.kvs())?, count: table.count(), more: table.more() } }
});

translate!(Put as Put(PutArgs) {
    encode(put, builder) {
        Args {
            key: encode_bytes(builder, &put.key),
            value: encode_bytes(builder, &put.value),
            lease: put.lease.0,
            prev_kv: put.prev_kv,
            ignore_value: put.ignore_value,
            ignore_lease: put.ignore_lease,
        }
    }
    decode(table, source) {
        Self {
            key: source.share(table.key())?,
            value: source.share(table.value())?,
            lease: LeaseId(table.lease()),
            prev_kv: table.prev_kv(),
            ignore_value: table.ignore_value(),
            ignore_lease: table.ignore_lease(),
        }
    }
});

translate!(PutResult as PutResult(PutResultArgs) {
    encode(result, builder) { Args { prev_kv: result.prev_kv.as_ref().map(|kv| kv.encode(builder)) } }
    decode(table, source) { Self { prev_kv: source.optional(table.prev_kv())? } }
});

translate!(Delete as Delete(DeleteArgs) {
    encode(delete, builder) {
        let (key, end) = encode_span(builder, &delete.span);
        Args { key, end, prev_kv: delete.prev_kv }
    }
    decode(table, source) { Self { span: source.share_span(table.key(), table.end())?, prev_kv: table.prev_kv() } }
});

translate!(DeleteResult as DeleteResult(DeleteResultArgs) {
    encode(result, builder) { Args { deleted: result.deleted, prev_kvs: encode_list(builder, &result.prev_kvs) } }
    decode(table, source) { Self { deleted: table.deleted(), prev_kvs: source.list(table.prev_kvs())? } }
});

translate!(Add as Add(AddArgs) {
    encode(add, builder) { Args { key: encode_bytes(builder, &add.key), delta: add.delta } }
    decode(table, source) { Self { key: source.share(table.key())?, delta: table.delta() } }
});

translate!(AddResult as AddResult(AddResultArgs) {
    encode(result, builder) { Args { value: result.value } }
    decode(table, _) { Self { value: table.value() } }
});

translate!(Compare as Compare(CompareArgs) {
    encode(compare, builder) {
        let (key, end) = encode_span(builder, &compare.span);
        let (target, number, value) = match &compare.target {
            CompareTarget::Version(version) => (schema::CompareTarget::Version, *version, None),
            CompareTarget::Create(revision) => (schema::CompareTarget::Create, revision.0, None),
            CompareTarget::Mod(revision) => (schema::CompareTarget::Mod, revision.0, None),
            CompareTarget::Value(value) => (schema::CompareTarget::Value, 0, encode_bytes(builder, value)),
            CompareTarget::Lease(lease) => (schema::CompareTarget::Lease, lease.0, None),
        };
        Args { key, end, operator: compare.operator.into(), target, number, value }
    }
    decode(table, source) {
        let target = match table.target() {
            schema::CompareTarget::Version => CompareTarget::Version(table.number()),
            schema::CompareTarget::Create => CompareTarget::Create(Revision(table.number())),
            schema::CompareTarget::Mod => CompareTarget::Mod(Revision(table.number())),
            schema::CompareTarget::Value => CompareTarget::Value(source.share(table.value())?),
            schema::CompareTarget::Lease => CompareTarget::Lease(LeaseId(table.number())),
            _ => return Err(Error::Unsupported),
        };
        Self { span: source.share_span(table.key(), table.end())?, operator: table.operator().try_into()?, target }
    }
});

translate!(Txn as Txn(TxnArgs) {
    encode(txn, builder) {
        Args {
            compare: encode_list(builder, &txn.compare),
            success: encode_list(builder, &txn.success),
            failure: encode_list(builder, &txn.failure),
        }
    }
    decode(table, source) {
        source.within_txn(|| {
            Ok(Self {
                compare: source.list(table.compare())?,
                success: source.list(table.success())?,
                failure: source.list(table.failure())?,
            })
        })?
    }
});

translate!(TxnResult as TxnResult(TxnResultArgs) {
    encode(result, builder) { Args { succeeded: result.succeeded, steps: encode_list(builder, &result.steps) } }
    decode(table, source) {
        Self { succeeded: table.succeeded(), steps: source.within_txn(|| source.list(table.steps()))? }
    }
});

translate!(Op as Request(RequestArgs) {
    encode(op, builder) {
        let (body_type, body) = encode_op(builder, op);
        Args { body_type, body: Some(body), ..Args::default() }
    }
    decode(table, source) {
        match table.body_type() {
            RequestBody::RangeRequest => Self::Range(source.required(table.body_as_range_request())?),
            RequestBody::Put => Self::Put(source.required(table.body_as_put())?),
            RequestBody::Delete => Self::Delete(source.required(table.body_as_delete())?),
            RequestBody::Add => Self::Add(source.required(table.body_as_add())?),
            RequestBody::Txn => Self::Txn(source.required(table.body_as_txn())?),
            RequestBody::NONE => return Err(Error::Malformed),
            _ => return Err(Error::Unsupported),
        }
    }
});

translate!(TxnStep as Reply(ReplyArgs) {
    encode(step, builder) {
        let (body_type, body) = encode_op_result(builder, &step.result);
        Args { body_type, body: Some(body), header: None, after_change: step.after_change }
    }
    decode(table, source) { Self { after_change: table.after_change(), result: decode_op_result(table, source)? } }
});

#[inline]
pub(super) fn encode_op(builder: &mut Builder, op: &Op) -> (RequestBody, WIPOffset<UnionWIPOffset>) {
    match op {
        Op::Range(range) => (RequestBody::RangeRequest, range.encode(builder).as_union_value()),
        Op::Put(put) => (RequestBody::Put, put.encode(builder).as_union_value()),
        Op::Delete(delete) => (RequestBody::Delete, delete.encode(builder).as_union_value()),
        Op::Add(add) => (RequestBody::Add, add.encode(builder).as_union_value()),
        Op::Txn(txn) => (RequestBody::Txn, txn.encode(builder).as_union_value()),
    }
}

#[inline]
pub(super) fn encode_op_result(builder: &mut Builder, result: &OpResult) -> (ReplyBody, WIPOffset<UnionWIPOffset>) {
    match result {
        OpResult::Range(range) => (ReplyBody::RangeResult, range.encode(builder).as_union_value()),
        OpResult::Put(put) => (ReplyBody::PutResult, put.encode(builder).as_union_value()),
        OpResult::Delete(delete) => (ReplyBody::DeleteResult, delete.encode(builder).as_union_value()),
        OpResult::Add(add) => (ReplyBody::AddResult, add.encode(builder).as_union_value()),
        OpResult::Txn(txn) => (ReplyBody::TxnResult, txn.encode(builder).as_union_value()),
    }
}

#[inline]
pub(super) fn decode_op_result(table: schema::Reply<'_>, source: &Source<'_>) -> Result<OpResult, Error> {
    Ok(match table.body_type() {
        ReplyBody::RangeResult => OpResult::Range(source.required(table.body_as_range_result())?),
        ReplyBody::PutResult => OpResult::Put(source.required(table.body_as_put_result())?),
        ReplyBody::DeleteResult => OpResult::Delete(source.required(table.body_as_delete_result())?),
        ReplyBody::AddResult => OpResult::Add(source.required(table.body_as_add_result())?),
        ReplyBody::TxnResult => OpResult::Txn(source.required(table.body_as_txn_result())?),
        _ => return Err(Error::Unsupported),
    })
}
