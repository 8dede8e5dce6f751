//! Reads a backup file.

use std::io::{Read, Seek, Take};

use super::error::ensure;
use super::format::{Ancestry, FORMAT_VERSION, Head, MAGIC, SavedLease, section};
use super::{BackupError, Contents, verify};
use crate::api::KeyValue;
use crate::engine::auth::AuthChange;
use crate::engine::types::{SHARDS_MAX, decode};

/// Nothing is decoded until the whole file's checksum holds.
pub fn read(file: &mut (impl Read + Seek)) -> Result<Contents, BackupError> {
    let body_bytes = verify(file)?;
    let mut body = file.take(body_bytes);
    if read_array(&mut body)? != *MAGIC {
        return Err(BackupError::Unrecognised);
    }
    let version = u32::from_le_bytes(read_array(&mut body)?);
    if version > FORMAT_VERSION {
        return Err(BackupError::NewerFormat(version));
    }

    let mut bytes = Vec::new();
    ensure(read_section(&mut body, &mut bytes)? == section::HEAD, "it has no head")?;
    let Head { revision, compacted, shard_count, is_auth_enabled } = decode(&bytes)?;
    ensure((1..=SHARDS_MAX).contains(&(shard_count as usize)), "its shard count is impossible")?;
    let shard_count = Some(shard_count as usize);
    let mut contents = Contents { revision, compacted, shard_count, is_auth_enabled, ..Contents::default() };
    loop {
        match read_section(&mut body, &mut bytes)? {
            section::ANCESTRY => {
                let Ancestry { cluster, gaps } = decode(&bytes)?;
                (contents.cluster, contents.gaps) = (Some(cluster), gaps);
            }
            section::AUTH => {
                for change in decode::<Vec<AuthChange>>(&bytes)? {
                    ensure(!matches!(change, AuthChange::Enable(_)), "it holds a key that signs tokens")?;
                    contents.auth.apply(&change);
                }
            }
            section::LEASES => {
                contents
                    .leases
                    .extend(decode::<Vec<SavedLease>>(&bytes)?.iter().map(|lease| (lease.id, lease.ttl_seconds)));
            }
            section::VERSIONS => contents.versions.extend(decode::<Vec<KeyValue>>(&bytes)?),
            section::END => return contents.checked(),
            _ => return Err(BackupError::Damaged("a section is of no known kind")),
        }
    }
}

const CUT_SHORT: &str = "it ends inside a section";

fn read_array<const N: usize>(body: &mut Take<impl Read>) -> Result<[u8; N], BackupError> {
    ensure(N as u64 <= body.limit(), CUT_SHORT)?;
    let mut array = [0; N];
    body.read_exact(&mut array)?;
    Ok(array)
}

/// Returns its kind.
fn read_section(body: &mut Take<impl Read>, bytes: &mut Vec<u8>) -> Result<u32, BackupError> {
    let (kind, length) = (u32::from_le_bytes(read_array(body)?), u32::from_le_bytes(read_array(body)?));
    ensure(u64::from(length) <= body.limit(), CUT_SHORT)?;
    bytes.clear();
    body.take(length.into()).read_to_end(bytes)?;
    Ok(kind)
}
