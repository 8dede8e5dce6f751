//! Random values of every type on the wire.

use bytes::Bytes;
use fastrand::Rng;

use crate::api::*;
use crate::wire::{Info, Invocation};

pub trait Arbitrary {
    fn arbitrary(rng: &mut Rng) -> Self;
}

fn any<T: Arbitrary>(rng: &mut Rng) -> T {
    T::arbitrary(rng)
}

/// Each type is one of its alternatives, chosen evenly.
macro_rules! alternatives {
    ($rng:ident; $($type:ty => [$($value:expr),+ $(,)?];)*) => {$(
        impl Arbitrary for $type {
            fn arbitrary($rng: &mut Rng) -> Self {
                let alternatives: &[fn(&mut Rng) -> Self] = &[$(|$rng| { let _ = &$rng; $value }),+];
                alternatives[$rng.usize(..alternatives.len())]($rng)
            }
        }
    )*};
}

macro_rules! structs {
    ($($type:ident { $($field:tt)* })*) => {
        alternatives! { rng; $($type => [Self { $($field: any(rng)),* }];)* }
    };
}

impl<T: Arbitrary> Arbitrary for Vec<T> {
    fn arbitrary(rng: &mut Rng) -> Self {
        (0..rng.usize(..4)).map(|_| any(rng)).collect()
    }
}

impl<T: Arbitrary> Arbitrary for Option<T> {
    fn arbitrary(rng: &mut Rng) -> Self {
        rng.bool().then(|| any(rng))
    }
}

structs! {
    Revision { 0 } Term { 0 } LeaseId { 0 } WatchId { 0 } Secret { 0 }
    Span { key end }
    Stamp { create_revision mod_revision version lease }
    Range {
        span limit revision sort_order sort_target serializable min_revision keys_only count_only
        min_mod_revision max_mod_revision min_create_revision max_create_revision
    }
    RangeResult { kvs more count }
    Put { key value lease prev_kv ignore_value ignore_lease }
    PutResult { prev_kv }
    Delete { span prev_kv }
    DeleteResult { deleted prev_kvs }
    Add { key delta }
    AddResult { value }
    Compare { span operator target }
    Txn { compare success failure }
    TxnResult { succeeded steps }
    TxnStep { after_change result }
    Once { session call done_below retry_since }
    Invocation { request once }
    Header { cluster member revision term }
    Reply { header response }
    Info { header primary primary_urls shard_count request_bytes_max reply_bytes_max in_flight_max streams_max batch_calls_max core core_count origin token_ttl_seconds }
    LeaseInfo { id ttl_seconds granted_ttl_seconds keys }
    Member { id name peer_urls client_urls is_learner }
    MemberList { added members }
    Alarm { member kind }
    ReplicaHash { hash revision compact_revision }
    Status { version primary is_learner size_bytes quota_bytes seq compact_revision alarms shards catch_ups }
    CatchUp { member percent }
    ShardStatus { core term last_index commit_index applied_index keys size_bytes disk_bytes records_total batches_total }
    Permission { access span }
    WatchCreate { span start_revision id prev_kv no_puts no_deletes progress_notify fragment }
    Event { kv prev_kv }
}

alternatives! { rng;
    bool => [true, false];
    i64 => [0, rng.i64(..)];
    u64 => [0, rng.u64(..)];
    u8 => [0, rng.u8(..)];
    u32 => [0, rng.u32(..)];
    ClusterId => [Self(rng.u64(1..))];
    MemberId => [Self(rng.u64(1..))];
    Bytes => [Self::new(), (0..rng.usize(..20)).map(|_| rng.u8(..)).collect()];
    String => [Self::new(), (0..rng.usize(..8)).map(|_| rng.char(..)).collect()];
    Error => [*rng.choice(Self::ALL).unwrap()];
    KeyValue => [Self::new(&any::<Bytes>(rng), &any::<Bytes>(rng), any(rng))];
    SortOrder => [Self::None, Self::Ascend, Self::Descend];
    SortTarget => [Self::Key, Self::Version, Self::Create, Self::Mod, Self::Value];
    CompareOperator => [Self::Equal, Self::Greater, Self::Less, Self::NotEqual];
    CompareTarget => [
        Self::Version(any(rng)), Self::Create(any(rng)), Self::Mod(any(rng)), Self::Value(any(rng)), Self::Lease(any(rng)),
    ];
    Op => [Self::Range(any(rng)), Self::Put(any(rng)), Self::Delete(any(rng)), Self::Add(any(rng)), Self::Txn(any(rng))];
    OpResult => [Self::Range(any(rng)), Self::Put(any(rng)), Self::Delete(any(rng)), Self::Add(any(rng)), Self::Txn(any(rng))];
    Request => [
        Self::Kv(any(rng)), Self::Kv(Op::Txn(any(rng))), Self::Compact { revision: any(rng), physical: any(rng) },
        Self::Lease(any(rng)), Self::Member(any(rng)), Self::Alarm(any(rng)), Self::Auth(any(rng)), Self::Status,
        Self::Hash { revision: any(rng) }, Self::MovePrimary { target: any(rng) },
    ];
    Response => [
        Self::Done, Self::Kv(any(rng)), Self::Lease(any(rng)), Self::Leases(any(rng)), Self::Members(any(rng)),
        Self::Alarms(any(rng)), Self::Auth(any(rng)), Self::Status(any(rng)), Self::Hash(any(rng)),
    ];
    LeaseRequest => [
        Self::Grant { id: any(rng), ttl_seconds: any(rng) }, Self::Revoke { id: any(rng) },
        Self::KeepAlive { id: any(rng) }, Self::TimeToLive { id: any(rng), keys: any(rng) }, Self::List,
    ];
    MemberRequest => [
        Self::Add { peer_urls: any(rng), is_learner: any(rng) }, Self::Remove { id: any(rng) },
        Self::Update { id: any(rng), peer_urls: any(rng) }, Self::Promote { id: any(rng) },
        Self::List { linearizable: any(rng) },
    ];
    AlarmKind => [Self::NoSpace, Self::Corrupt];
    AlarmRequest => [Self::List, Self::Raise(any(rng)), Self::Disarm(any(rng))];
    Access => [Self::Read, Self::Write, Self::ReadWrite];
    Password => [Self::None, Self::Plain(any(rng)), Self::Hashed(any(rng))];
    AuthRequest => [
        Self::Enable, Self::Disable, Self::Status, Self::UserList, Self::RoleList,
        Self::Authenticate { user: any(rng), password: Password::Plain(any(rng)) },
        Self::UserAdd { user: any(rng), password: any(rng) }, Self::UserGet { user: any(rng) },
        Self::UserDelete { user: any(rng) }, Self::UserChangePassword { user: any(rng), password: any(rng) },
        Self::UserGrantRole { user: any(rng), role: any(rng) }, Self::UserRevokeRole { user: any(rng), role: any(rng) },
        Self::RoleAdd { role: any(rng) }, Self::RoleGet { role: any(rng) }, Self::RoleDelete { role: any(rng) },
        Self::RoleGrantPermission { role: any(rng), permission: any(rng) },
        Self::RoleRevokePermission { role: any(rng), span: any(rng) },
    ];
    AuthResponse => [
        Self::Done, Self::Status { enabled: any(rng), revision: any(rng) }, Self::Token(any(rng)),
        Self::Names(any(rng)), Self::Permissions(any(rng)),
    ];
    WatchRequest => [Self::Create(WatchCreate { fragment: true, ..any(rng) }), Self::Cancel(any(rng)), Self::Progress];
    WatchResponse => [Self { id: any(rng), revision: Revision(rng.i64(1..)), notice: any(rng) }];
    WatchNotice => [
        Self::Created, Self::Refused(any(rng)), Self::Events { events: any(rng), fragment: any(rng) }, Self::Progress,
        Self::Canceled, Self::Compacted(any(rng)),
    ];
}
