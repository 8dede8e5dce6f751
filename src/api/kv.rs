//! Reads, writes and transactions on keys.

use bytes::Bytes;

use super::{KeyValue, LeaseId, Revision, Span};

/// How deep transactions may nest. Decoders refuse more before they recurse.
pub const TXN_DEPTH_MAX: usize = 128;

wire_types! {
    #[derive(Default)]
    pub struct Range {
        pub span: Span,
        /// The most keys to return; 0 or less is no limit.
        pub limit: i64,
        /// The revision to read; 0 or less is the present.
        pub revision: Revision,
        pub sort_order: SortOrder,
        pub sort_target: SortTarget,
        /// Answer from this node's state with no quorum round, perhaps with stale data.
        pub serializable: bool,
        /// If positive: answer from this node's state, with no quorum round, once it has reached this revision.
        pub min_revision: Revision,
        pub keys_only: bool,
        pub count_only: bool,
        /// This and the next three are inclusive filters; 0 is no filter.
        pub min_mod_revision: Revision,
        pub max_mod_revision: Revision,
        pub min_create_revision: Revision,
        pub max_create_revision: Revision,
    }

    #[derive(Copy, Default)]
    pub enum SortOrder {
        #[default]
        None,
        Ascend,
        Descend,
    }

    #[derive(Copy, Default)]
    pub enum SortTarget {
        #[default]
        Key,
        Version,
        Create,
        Mod,
        Value,
    }

    #[derive(Default)]
    pub struct RangeResult {
        pub kvs: Vec<KeyValue>,
        /// The limit cut something.
        pub more: bool,
        /// Every key in the span, whatever the limit and the filters.
        pub count: i64,
    }

    #[derive(Default)]
    pub struct Put {
        pub key: Bytes,
        pub value: Bytes,
        pub lease: LeaseId,
        pub prev_kv: bool,
        /// Keep the key's value.
        pub ignore_value: bool,
        /// Keep the key's lease.
        pub ignore_lease: bool,
    }

    #[derive(Default)]
    pub struct PutResult {
        pub prev_kv: Option<KeyValue>,
    }

    #[derive(Default)]
    pub struct Delete {
        pub span: Span,
        pub prev_kv: bool,
    }

    #[derive(Default)]
    pub struct DeleteResult {
        pub deleted: i64,
        pub prev_kvs: Vec<KeyValue>,
    }

    /// Adds to a value that is a signed 64-bit integer in decimal text. A missing key counts as 0; an existing
    /// one keeps its lease.
    #[derive(Default)]
    pub struct Add {
        pub key: Bytes,
        pub delta: i64,
    }

    #[derive(Default)]
    pub struct AddResult {
        pub value: i64,
    }

    /// Holds if `stored <operator> target` is true of every key in the span.
    pub struct Compare {
        pub span: Span,
        pub operator: CompareOperator,
        pub target: CompareTarget,
    }

    #[derive(Copy)]
    pub enum CompareOperator {
        Equal,
        Greater,
        Less,
        NotEqual,
    }

    pub enum CompareTarget {
        Version(i64),
        Create(Revision),
        Mod(Revision),
        Value(Bytes),
        Lease(LeaseId),
    }

    #[derive(Default)]
    #[cfg_attr(feature = "engine", rkyv(
        serialize_bounds(__S: rkyv::ser::Writer + rkyv::ser::Allocator, __S::Error: rkyv::rancor::Source),
        deserialize_bounds(__D::Error: rkyv::rancor::Source),
        bytecheck(bounds(__C: rkyv::validation::ArchiveContext, __C::Error: rkyv::rancor::Source)),
    ))]
    pub struct Txn {
        pub compare: Vec<Compare>,
        #[cfg_attr(feature = "engine", rkyv(omit_bounds))]
        pub success: Vec<Op>,
        #[cfg_attr(feature = "engine", rkyv(omit_bounds))]
        pub failure: Vec<Op>,
    }

    #[derive(Default)]
    #[cfg_attr(feature = "engine", rkyv(
        serialize_bounds(__S: rkyv::ser::Writer + rkyv::ser::Allocator, __S::Error: rkyv::rancor::Source),
        deserialize_bounds(__D::Error: rkyv::rancor::Source),
        bytecheck(bounds(__C: rkyv::validation::ArchiveContext, __C::Error: rkyv::rancor::Source)),
    ))]
    pub struct TxnResult {
        pub succeeded: bool,
        #[cfg_attr(feature = "engine", rkyv(omit_bounds))]
        pub steps: Vec<TxnStep>,
    }

    /// The result of one operation of a transaction.
    pub struct TxnStep {
        /// Whether the transaction had changed a key by the end of this step. If not, the step saw the revision
        /// before the transaction's: see [`TxnResult::revision_of`].
        pub after_change: bool,
        pub result: OpResult,
    }

    /// An operation on keys, alone or inside a transaction.
    pub enum Op {
        Range(Range),
        Put(Put),
        Delete(Delete),
        Add(Add),
        Txn(Txn),
    }

    pub enum OpResult {
        Range(RangeResult),
        Put(PutResult),
        Delete(DeleteResult),
        Add(AddResult),
        Txn(TxnResult),
    }
}

impl TxnResult {
    /// The store's revision as `step` saw it, at any depth of this outermost transaction, whose reply has `revision`.
    pub fn revision_of(&self, step: &TxnStep, revision: Revision) -> Revision {
        let changed = self.steps.last().is_some_and(|last| last.after_change);
        if changed && !step.after_change { revision.previous() } else { revision }
    }
}

impl Op {
    /// True if no path through it can change a key.
    pub fn is_read_only(&self) -> bool {
        match self {
            Self::Range(_) => true,
            Self::Put(_) | Self::Delete(_) | Self::Add(_) => false,
            Self::Txn(txn) => txn.success.iter().chain(&txn.failure).all(Self::is_read_only),
        }
    }

    /// True if it may look at more keys than it names.
    pub fn has_wide_span(&self) -> bool {
        match self {
            Self::Range(Range { span, .. }) | Self::Delete(Delete { span, .. }) => !span.is_single_key(),
            Self::Txn(txn) => {
                txn.compare.iter().any(|compare| !compare.span.is_single_key())
                    || txn.success.iter().chain(&txn.failure).any(Self::has_wide_span)
            }
            Self::Put(_) | Self::Add(_) => false,
        }
    }

    /// Gives `visit` each key that the operation names, on any path through it. Of a wide span that is its start.
    #[inline]
    pub fn for_each_key<'a>(&'a self, visit: &mut impl FnMut(&'a [u8])) {
        match self {
            Self::Range(Range { span, .. }) | Self::Delete(Delete { span, .. }) => visit(&span.key),
            Self::Put(Put { key, .. }) | Self::Add(Add { key, .. }) => visit(key),
            Self::Txn(txn) => {
                txn.compare.iter().for_each(|compare| visit(&compare.span.key));
                txn.success.iter().chain(&txn.failure).for_each(|op| op.for_each_key(visit));
            }
        }
    }

    /// True if some path through it stores a value.
    pub fn may_store(&self) -> bool {
        match self {
            Self::Range(_) | Self::Delete(_) => false,
            Self::Put(_) | Self::Add(_) => true,
            Self::Txn(txn) => txn.success.iter().chain(&txn.failure).any(Self::may_store),
        }
    }
}
