//! From an etcd snapshot to [`Contents`].

use std::io::{Read, Seek};

use prost::Message;

use super::bolt_reader::BoltReader;
use super::schema::{self, RevisionKey};
use crate::api::{AuthRequest, KeyValue, LeaseId, Password, Permission, Revision, Secret, Span, Stamp};
use crate::backup::error::ensure;
use crate::backup::{BackupError, Contents};
use crate::engine::auth::AuthChange;
use crate::engine::types::Undecodable;

fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M, Undecodable> {
    M::decode(bytes).map_err(|_| Undecodable)
}

/// The database's pages have no checksums, so [`crate::backup::verify`] the file first.
pub fn import(file: impl Read + Seek) -> Result<Contents, BackupError> {
    let mut database = BoltReader::open(file)?;
    if !database.has_bucket(schema::KEYS) || !database.has_bucket(schema::META) {
        return Err(BackupError::Unrecognised);
    }
    let mut contents = Contents { revision: Revision::FIRST, ..Contents::default() };

    database.take_bucket(schema::KEYS, |key, value| {
        let key = RevisionKey::decode(key).ok_or(Undecodable)?;
        contents.revision = contents.revision.max(key.revision);
        // A restore with `--bump-revision` leaves an empty record, which stands only for its revision.
        if !value.is_empty() {
            contents.versions.push(version(key, decode(value)?)?);
        }
        Ok(())
    })?;
    database.take_bucket(schema::META, |key, value| {
        if matches!(key, schema::COMPACTION_BEGUN | schema::COMPACTION_FINISHED) {
            contents.compacted = contents.compacted.max(RevisionKey::decode(value).ok_or(Undecodable)?.revision);
        }
        Ok(())
    })?;
    // A compaction may have dropped the last change, if that was a deletion.
    contents.revision = contents.revision.max(contents.compacted);
    database.take_bucket(schema::LEASES, |_, value| {
        let lease: schema::Lease = decode(value)?;
        contents.leases.insert(LeaseId(lease.id), lease.ttl_seconds);
        Ok(())
    })?;
    import_auth(&mut database, &mut contents)?;
    contents.checked()
}

fn version(key: RevisionKey, version: schema::Version) -> Result<KeyValue, BackupError> {
    let stamp = Stamp {
        create_revision: Revision(version.create_revision),
        mod_revision: key.revision,
        version: version.version,
        lease: LeaseId(version.lease),
    };
    let is_sound =
        if key.is_deletion { stamp.version == 0 } else { stamp.version > 0 && version.mod_revision == key.revision.0 };
    ensure(is_sound, "a key's version disagrees with its revision")?;
    let sub_revision = u32::try_from(key.sub_revision).map_err(|_| Undecodable)?;
    Ok(KeyValue::with_sub_revision(&version.key, &version.value, stamp, sub_revision))
}

fn import_auth(database: &mut BoltReader<impl Read + Seek>, contents: &mut Contents) -> Result<(), BackupError> {
    let auth = &mut contents.auth;
    let mut perform = |kind: &str, name: &str, request| {
        // The entropy only salts tokens. What keeps them unguessable is the signing key, which a restore draws.
        let refused = |cause| BackupError::Refused { subject: format!("{kind} {name:?}"), cause };
        auth.apply(&auth.evaluate(&request, [0; 32]).map_err(refused)?);
        Ok::<_, BackupError>(())
    };
    database.take_bucket(schema::ROLES, |_, value| {
        let schema::Role { name, permissions } = decode(value)?;
        perform("role", &name, AuthRequest::RoleAdd { role: name.clone() })?;
        for schema::Permission { access, key, end } in permissions {
            let access = *schema::ACCESSES.get(access as usize).ok_or(Undecodable)?;
            // Old versions of etcd stored an empty key for "from the first key", and spans that hold no key at all.
            let key = if key.is_empty() && !end.is_empty() { vec![0] } else { key };
            let permission = Permission { access, span: Span::between(key, end) };
            if !permission.span.key.is_empty() && !permission.span.is_empty() {
                perform("role", &name, AuthRequest::RoleGrantPermission { role: name.clone(), permission })?;
            }
        }
        Ok(())
    })?;
    database.take_bucket(schema::USERS, |_, value| {
        let schema::User { name, password_hash, roles, options } = decode(value)?;
        let has_password = !options.is_some_and(|options| options.has_no_password);
        let password = if has_password { Password::Hashed(Secret(password_hash)) } else { Password::None };
        perform("user", &name, AuthRequest::UserAdd { user: name.clone(), password })?;
        roles
            .into_iter()
            .try_for_each(|role| perform("user", &name, AuthRequest::UserGrantRole { user: name.clone(), role }))
    })?;
    database.take_bucket(schema::AUTH, |key, value| {
        match key {
            schema::AUTH_ENABLED => contents.is_auth_enabled = value == [1],
            schema::AUTH_REVISION => {
                let revision = u64::from_be_bytes(value.try_into().map_err(|_| Undecodable)?);
                contents.auth.apply(&AuthChange::SetChangeCount(revision.saturating_sub(1)));
            }
            _ => {}
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;
    use crate::backup::etcd::bolt_writer::BoltWriter;

    #[test]
    fn the_empty_record_of_a_bumped_restore_gives_its_revision_and_no_key() {
        let at = |revision| RevisionKey { revision: Revision(revision), sub_revision: 0, is_deletion: false }.encode();
        let put = schema::Version {
            key: b"key".into(),
            create_revision: 2,
            mod_revision: 2,
            version: 1,
            ..Default::default()
        };
        let mut rest = Vec::new();
        let mut database = BoltWriter::new(&mut rest).unwrap();
        database.bucket(schema::KEYS, [(at(2), put.encode_to_vec()), (at(1002), Vec::new())]).unwrap();
        database.bucket(schema::META, [(schema::COMPACTION_BEGUN.to_vec(), at(1002))]).unwrap();
        let head = database.finish().unwrap();

        let contents = import(Cursor::new([head, rest].concat())).unwrap();
        assert_eq!((contents.revision, contents.compacted), (Revision(1002), Revision(1002)));
        assert_eq!((contents.key_count(), contents.version_count()), (1, 1));
    }
}
