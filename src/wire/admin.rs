//! Leases, membership, alarms and the state of a node.

use flatbuffers::{Vector, WIPOffset};

use super::codec::{
    Builder, Source, encode_bytes, encode_each, encode_list, encode_text, encode_texts, translate, twin_enums,
};
use super::schema::{self, AlarmAction, LeaseAction, MemberAction};
use super::{Decode, Encode};
use crate::api::*;

twin_enums! {
    AlarmKind { NoSpace = NoSpace, Corrupt = Corrupt } else Unsupported;
}

translate!(LeaseRequest as LeaseRequest(LeaseRequestArgs) {
    encode(request, builder) {
        let about = |action, id: LeaseId| Args { action, id: id.0, ..Args::default() };
        match *request {
            Self::Grant { id, ttl_seconds } => Args { ttl_seconds, ..about(LeaseAction::Grant, id) },
            Self::Revoke { id } => about(LeaseAction::Revoke, id),
            Self::KeepAlive { id } => about(LeaseAction::KeepAlive, id),
            Self::TimeToLive { id, keys } => Args { keys, ..about(LeaseAction::TimeToLive, id) },
            Self::List => about(LeaseAction::List, LeaseId::NONE),
        }
    }
    decode(table, _) {
        let id = LeaseId(table.id());
        match table.action() {
            LeaseAction::Grant => Self::Grant { id, ttl_seconds: table.ttl_seconds() },
            LeaseAction::Revoke => Self::Revoke { id },
            LeaseAction::KeepAlive => Self::KeepAlive { id },
            LeaseAction::TimeToLive => Self::TimeToLive { id, keys: table.keys() },
            LeaseAction::List => Self::List,
            _ => return Err(Error::Unsupported),
        }
    }
});

translate!(LeaseInfo as LeaseInfo(LeaseInfoArgs) {
    encode(lease, builder) {
        let keys = encode_each(builder, &lease.keys, |key, builder| {
            let key = encode_bytes(builder, key);
            schema::LeasedKey::create(builder, &schema::LeasedKeyArgs { key })
        });
        Args { id: lease.id.0, ttl_seconds: lease.ttl_seconds, granted_ttl_seconds: lease.granted_ttl_seconds, keys }
    }
    decode(table, source) {
        Self {
            id: LeaseId(table.id()),
            ttl_seconds: table.ttl_seconds(),
            granted_ttl_seconds: table.granted_ttl_seconds(),
            keys: table.keys().iter().flatten().map(|leased| source.share(leased.key())).collect::<Result<_, _>>()?,
        }
    }
});

translate!(MemberRequest as MemberRequest(MemberRequestArgs) {
    encode(request, builder) {
        let mut about = |action, id: MemberId, urls: &[String]| {
            Args { action, id: id.0, peer_urls: encode_texts(builder, urls), ..Args::default() }
        };
        let nobody = MemberId::default();
        match request {
            Self::List { linearizable } => {
                Args { linearizable: *linearizable, ..about(MemberAction::List, nobody, &[]) }
            }
            Self::Add { peer_urls, is_learner } => {
                Args { is_learner: *is_learner, ..about(MemberAction::Add, nobody, peer_urls) }
            }
            Self::Remove { id } => about(MemberAction::Remove, *id, &[]),
            Self::Update { id, peer_urls } => about(MemberAction::Update, *id, peer_urls),
            Self::Promote { id } => about(MemberAction::Promote, *id, &[]),
        }
    }
    decode(table, source) {
        let (id, peer_urls) = (MemberId(table.id()), source.texts(table.peer_urls())?);
        match table.action() {
            MemberAction::List => Self::List { linearizable: table.linearizable() },
            MemberAction::Add => Self::Add { peer_urls, is_learner: table.is_learner() },
            MemberAction::Remove => Self::Remove { id },
            MemberAction::Update => Self::Update { id, peer_urls },
            MemberAction::Promote => Self::Promote { id },
            _ => return Err(Error::Unsupported),
        }
    }
});

translate!(Member as Member(MemberArgs) {
    encode(member, builder) {
        Args {
            id: member.id.0,
            name: encode_text(builder, &member.name),
            peer_urls: encode_texts(builder, &member.peer_urls),
            client_urls: encode_texts(builder, &member.client_urls),
            is_learner: member.is_learner,
        }
    }
    decode(table, source) {
        Self {
            id: MemberId(table.id()),
            name: source.text(table.name())?,
            peer_urls: source.texts(table.peer_urls())?,
            client_urls: source.texts(table.client_urls())?,
            is_learner: table.is_learner(),
        }
    }
});

translate!(MemberList as MemberList(MemberListArgs) {
    encode(list, builder) {
        let added = list.added.as_ref().map(|member| member.encode(builder));
        Args { members: encode_list(builder, &list.members), added }
    }
    decode(table, source) { Self { members: source.list(table.members())?, added: source.optional(table.added())? } }
});

fn encode_alarm(alarm: &Alarm) -> schema::Alarm {
    schema::Alarm::new(alarm.member.0, alarm.kind.into())
}

fn decode_alarm(alarm: &schema::Alarm) -> Result<Alarm, Error> {
    Ok(Alarm { member: MemberId(alarm.member()), kind: alarm.kind().try_into()? })
}

pub(super) fn encode_alarms(
    builder: &mut Builder,
    alarms: &[Alarm],
) -> Option<WIPOffset<Vector<'static, schema::Alarm>>> {
    (!alarms.is_empty()).then(|| builder.create_vector_from_iter(alarms.iter().map(encode_alarm)))
}

pub(super) fn decode_alarms(alarms: Option<Vector<'_, schema::Alarm>>) -> Result<Vec<Alarm>, Error> {
    alarms.iter().flatten().map(decode_alarm).collect()
}

impl Encode for AlarmRequest {
    type Table = schema::AlarmRequest<'static>;

    fn encode(&self, builder: &mut Builder) -> WIPOffset<Self::Table> {
        let (action, alarm) = match self {
            Self::List => (AlarmAction::List, None),
            Self::Raise(alarm) => (AlarmAction::Raise, Some(encode_alarm(alarm))),
            Self::Disarm(alarm) => (AlarmAction::Disarm, Some(encode_alarm(alarm))),
        };
        schema::AlarmRequest::create(builder, &schema::AlarmRequestArgs { action, alarm: alarm.as_ref() })
    }
}

impl Decode for AlarmRequest {
    type Table<'a> = schema::AlarmRequest<'a>;

    fn decode(table: Self::Table<'_>, _: &Source<'_>) -> Result<Self, Error> {
        let alarm = || decode_alarm(table.alarm().ok_or(Error::Malformed)?);
        match table.action() {
            AlarmAction::List => Ok(Self::List),
            AlarmAction::Raise => alarm().map(Self::Raise),
            AlarmAction::Disarm => alarm().map(Self::Disarm),
            _ => Err(Error::Unsupported),
        }
    }
}

translate!(ReplicaHash as ReplicaHash(ReplicaHashArgs) {
    encode(hash, builder) {
        Args { hash: hash.hash, revision: hash.revision.0, compact_revision: hash.compact_revision.0 }
    }
    decode(table, _) {
        let (revision, compact_revision) = (Revision(table.revision()), Revision(table.compact_revision()));
        Self { hash: table.hash(), revision, compact_revision }
    }
});

translate!(ShardStatus as ShardStatus(ShardStatusArgs) {
    encode(shard, builder) {
        Args {
            core: shard.core,
            term: shard.term.0,
            last_index: shard.last_index,
            commit_index: shard.commit_index,
            applied_index: shard.applied_index,
            keys: shard.keys,
            size_bytes: shard.size_bytes,
            disk_bytes: shard.disk_bytes,
            records_total: shard.records_total,
            batches_total: shard.batches_total,
        }
    }
    decode(table, _) {
        Self {
            core: table.core(),
            term: Term(table.term()),
            last_index: table.last_index(),
            commit_index: table.commit_index(),
            applied_index: table.applied_index(),
            keys: table.keys(),
            size_bytes: table.size_bytes(),
            disk_bytes: table.disk_bytes(),
            records_total: table.records_total(),
            batches_total: table.batches_total(),
        }
    }
});

translate!(CatchUp as CatchUp(CatchUpArgs) {
    encode(catch_up, builder) {
        Args { member: catch_up.member.0, percent: catch_up.percent }
    }
    decode(table, _) {
        Self { member: MemberId(table.member()), percent: table.percent() }
    }
});

translate!(Status as Status(StatusArgs) {
    encode(status, builder) {
        Args {
            version: encode_text(builder, &status.version),
            primary: status.primary.unwrap_or_default().0,
            is_learner: status.is_learner,
            size_bytes: status.size_bytes,
            quota_bytes: status.quota_bytes,
            seq: status.seq,
            compact_revision: status.compact_revision.0,
            alarms: encode_alarms(builder, &status.alarms),
            shards: encode_list(builder, &status.shards),
            catch_ups: encode_list(builder, &status.catch_ups),
        }
    }
    decode(table, source) {
        Self {
            version: source.text(table.version())?,
            primary: (table.primary() != 0).then(|| MemberId(table.primary())),
            is_learner: table.is_learner(),
            size_bytes: table.size_bytes(),
            quota_bytes: table.quota_bytes(),
            seq: table.seq(),
            compact_revision: Revision(table.compact_revision()),
            alarms: decode_alarms(table.alarms())?,
            shards: source.list(table.shards())?,
            catch_ups: source.list(table.catch_ups())?,
        }
    }
});
