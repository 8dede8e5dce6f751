//! From [`Contents`] to a snapshot that `etcdutl snapshot restore` takes.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use prost::Message;
use sha2::{Digest, Sha256};

use super::bolt_writer::{BoltWriter, Pair};
use super::schema::{self, RevisionKey};
use crate::api::{AuthRequest, AuthResponse, ETCD_VERSION, KeyValue, Revision, Stamp};
use crate::backup::Contents;
use crate::engine::meta::{Meta, MetaChange};
use crate::engine::mvcc::Order;

/// It names no release, so that etcd 3.4 and later all take it.
pub fn export(contents: &Contents, file: impl Write) -> io::Result<()> {
    write_file(contents, None, BufWriter::with_capacity(1 << 20, file))
}

/// What etcd's Snapshot call gives of a running store. `versions` are all that it holds, in any order.
pub fn export_store(revision: Revision, meta: Meta, mut versions: Vec<KeyValue>, file: impl Write) -> io::Result<()> {
    versions.sort_unstable_by(|left, right| Order::of(left).cmp(&Order::of(right)));
    let leases = Meta { leases: meta.leases, ..Meta::default() }.into_changes().filter_map(|change| match change {
        MetaChange::PutLease(id, lease) => Some((id, lease.ttl_seconds)),
        _ => None,
    });
    let contents = Contents {
        revision,
        compacted: meta.compacted,
        gaps: meta.lineage.gaps.to_vec(),
        versions,
        leases: leases.collect(),
        is_auth_enabled: meta.auth.is_enabled(),
        auth: meta.auth,
        ..Contents::default()
    };
    write_file(&contents, Some(ETCD_VERSION), file)
}

/// The first pages state where the last are, so the rest is laid out once to learn that, and again to write it.
fn write_file(contents: &Contents, release: Option<&str>, file: impl Write) -> io::Result<()> {
    let mut body = Hashing { file, hash: Sha256::new() };
    body.write_all(&write_pages(contents, release, io::sink())?)?;
    write_pages(contents, release, &mut body)?;
    body.file.write_all(&body.hash.finalize())?;
    body.file.flush()
}

struct Hashing<F> {
    file: F,
    hash: Sha256,
}

impl<F: Write> Write for Hashing<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).inspect(|count| self.hash.update(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Returns the first pages, and writes the rest.
fn write_pages(contents: &Contents, release: Option<&str>, file: impl Write) -> io::Result<Vec<u8>> {
    let mut database = BoltWriter::new(file)?;
    // etcd knows no gaps, and would answer for a lost revision.
    let compacted = contents.gaps.last().map_or(contents.compacted, |gap| gap.resumed.max(contents.compacted));
    database.bucket(schema::KEYS, versions(kept_from(compacted, &contents.versions)))?;
    let mark = RevisionKey { revision: compacted, sub_revision: 0, is_deletion: false }.encode();
    let marks = [schema::COMPACTION_FINISHED, schema::COMPACTION_BEGUN].map(|key| (key.to_vec(), mark.clone()));
    let release = release.map(|release| (schema::STORAGE_VERSION.to_vec(), release.into()));
    database.bucket(schema::META, marks.into_iter().filter(|_| compacted.0 > 0).chain(release))?;
    let leases = contents.leases.iter().map(|(id, &ttl_seconds)| {
        (id.0.to_be_bytes().to_vec(), schema::Lease { id: id.0, ttl_seconds }.encode_to_vec())
    });
    database.bucket(schema::LEASES, leases.collect::<BTreeMap<_, _>>())?;
    database.bucket(schema::USERS, contents.user_names().into_iter().map(|name| user(contents, name)))?;
    database.bucket(schema::ROLES, contents.role_names().into_iter().map(|name| role(contents, name)))?;
    let AuthResponse::Status { revision, .. } = contents.ask(&AuthRequest::Status) else { unreachable!() };
    let enabled = (schema::AUTH_ENABLED.to_vec(), vec![u8::from(contents.is_auth_enabled)]);
    database.bucket(schema::AUTH, [enabled, (schema::AUTH_REVISION.to_vec(), revision.to_be_bytes().to_vec())])?;
    for name in schema::CLUSTER_BUCKETS {
        database.bucket(name, [])?;
    }
    database.finish()
}

/// What a compaction at `mark` leaves.
fn kept_from(mark: Revision, versions: &[KeyValue]) -> impl Iterator<Item = &KeyValue> {
    let earlier = versions.iter().take_while(|kv| kv.mod_revision() <= mark);
    let newest: foldhash::HashMap<_, _> = earlier.map(|kv| (kv.key(), kv.mod_revision())).collect();
    versions
        .iter()
        .filter(move |kv| kv.mod_revision() >= mark || (!kv.is_deletion() && newest[kv.key()] == kv.mod_revision()))
}

/// Numbered anew within each revision, because etcd gives every change a number of its own.
fn versions<'a>(versions: impl Iterator<Item = &'a KeyValue>) -> impl Iterator<Item = Pair> {
    let mut last: Option<RevisionKey> = None;
    versions.map(move |kv| {
        let Stamp { create_revision, mod_revision, version, lease } = kv.stamp();
        let sub_revision =
            last.take().filter(|last| last.revision == mod_revision).map_or(0, |last| last.sub_revision + 1);
        let key = last.insert(RevisionKey { revision: mod_revision, sub_revision, is_deletion: kv.is_deletion() });
        let version = schema::Version {
            key: kv.key().to_vec(),
            create_revision: create_revision.0,
            mod_revision: if kv.is_deletion() { 0 } else { mod_revision.0 },
            version,
            value: kv.value().to_vec(),
            lease: lease.0,
        };
        (key.encode(), version.encode_to_vec())
    })
}

fn user(contents: &Contents, name: String) -> Pair {
    let AuthResponse::Names(roles) = contents.ask(&AuthRequest::UserGet { user: name.clone() }) else { unreachable!() };
    let hash = contents.auth.password_hash(&name);
    let options = Some(schema::UserOptions { has_no_password: hash.is_none() });
    let user = schema::User { name: name.clone(), password_hash: hash.unwrap_or_default().0, roles, options };
    (name.into_bytes(), user.encode_to_vec())
}

fn role(contents: &Contents, name: String) -> Pair {
    let AuthResponse::Permissions(granted) = contents.ask(&AuthRequest::RoleGet { role: name.clone() }) else {
        unreachable!()
    };
    let permissions = granted.into_iter().map(|permission| schema::Permission {
        access: schema::ACCESSES.iter().take_while(|&&access| access != permission.access).count() as u32,
        key: permission.span.key.into(),
        end: permission.span.end.into(),
    });
    let role = schema::Role { name: name.clone(), permissions: permissions.collect() };
    (name.into_bytes(), role.encode_to_vec())
}
