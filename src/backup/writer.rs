//! Streams a backup of a running node.

use bytes::BufMut;
use sha2::{Digest, Sha256};

use super::format::{Ancestry, Head, MAGIC, SavedLease, section};
use super::trailer::BODY_MULTIPLE_BYTES;
use crate::api::{ClusterId, Error, Revision};
use crate::engine::auth::AuthChange;
use crate::engine::meta::{Format, Meta, MetaChange};
use crate::engine::mvcc::{Replica, Versions};
use crate::engine::types::{Encode, ShardId, take_about};

/// About how much one step lists, encodes and hashes.
const STEP_BYTES: usize = 128 << 10;
const LEASES_PER_STEP: usize = STEP_BYTES / 64;

/// The bytes of a backup, in bounded steps, while the node goes on serving.
pub struct Writer {
    format: Format,
    revision: Revision,
    compacted: Revision,
    is_auth_enabled: bool,
    ancestry: Option<Ancestry>,
    auth: std::vec::IntoIter<AuthChange>,
    leases: Box<dyn Iterator<Item = SavedLease> + Send>,
    shard: usize,
    versions: Versions,
    /// `None` once the trailer is out.
    hash: Option<Sha256>,
    written_bytes: u64,
}

impl Writer {
    /// `meta` is as of `revision`. Both come from a `Pinned`, which the caller keeps until the last chunk.
    pub fn new(cluster: ClusterId, revision: Revision, meta: Meta) -> Self {
        let gaps = meta.lineage.gaps.iter().copied().filter(|gap| gap.resumed > meta.compacted).collect();
        let mut auth = meta.auth.to_changes();
        auth.retain(|change| !matches!(change, AuthChange::Enable(_)));
        let leases = Meta { leases: meta.leases, ..Meta::default() }.into_changes().filter_map(|change| match change {
            MetaChange::PutLease(id, lease) => Some(SavedLease { id, ttl_seconds: lease.ttl_seconds }),
            _ => None,
        });
        Self {
            format: meta.format,
            revision,
            compacted: meta.compacted,
            is_auth_enabled: meta.auth.is_enabled(),
            ancestry: (meta.format >= Format::V2).then_some(Ancestry { cluster, gaps }),
            auth: auth.into_iter(),
            leases: Box::new(leases),
            shard: 0,
            versions: Versions::new(revision, meta.compacted),
            hash: Some(Sha256::new()),
            written_bytes: 0,
        }
    }

    /// The next bytes, never none, until the file is complete. It fails with [`Error::Compacted`] if a snapshot has
    /// meanwhile replaced a shard with one that lacks the history.
    pub fn next_chunk(&mut self, replica: &impl Replica) -> Result<Option<Vec<u8>>, Error> {
        let Some(mut hash) = self.hash.take() else { return Ok(None) };
        let (mut chunk, is_last) = self.next_section(replica)?;
        hash.update(&chunk);
        self.written_bytes += chunk.len() as u64;
        if is_last {
            chunk.extend(hash.finalize());
        } else {
            self.hash = Some(hash);
        }
        Ok(Some(chunk))
    }

    /// With it, whether it ends the body.
    fn next_section(&mut self, replica: &impl Replica) -> Result<(Vec<u8>, bool), Error> {
        let Self { revision, compacted, is_auth_enabled, .. } = *self;
        if self.written_bytes == 0 {
            let head = Head { revision, compacted, shard_count: replica.shard_count() as u32, is_auth_enabled };
            return Ok((
                [MAGIC, &self.format.number().to_le_bytes()[..], &encode(section::HEAD, &head, 0)].concat(),
                false,
            ));
        }
        if let Some(ancestry) = self.ancestry.take() {
            return Ok((encode(section::ANCESTRY, &ancestry, 0), false));
        }
        let auth = take_about(&mut self.auth, STEP_BYTES, AuthChange::size_bytes);
        if !auth.is_empty() {
            return Ok((encode(section::AUTH, &auth, 0), false));
        }
        let leases: Vec<_> = self.leases.by_ref().take(LEASES_PER_STEP).collect();
        if !leases.is_empty() {
            return Ok((encode(section::LEASES, &leases, 0), false));
        }
        if self.shard < replica.shard_count() {
            let (mut listed, mut is_done) = (Vec::new(), Ok(false));
            let mut step = |partition: &_| is_done = self.versions.step(partition, STEP_BYTES, &mut listed);
            replica.inspect(ShardId(self.shard as u8), &mut step);
            if is_done? {
                (self.shard, self.versions) = (self.shard + 1, Versions::new(revision, compacted));
            }
            return Ok((encode(section::VERSIONS, &listed, STEP_BYTES + STEP_BYTES / 8), false));
        }
        let mut end = encode(section::END, &(), 0);
        let body_bytes = (self.written_bytes + end.len() as u64).next_multiple_of(BODY_MULTIPLE_BYTES);
        end.resize((body_bytes - self.written_bytes) as usize, 0);
        Ok((end, true))
    }
}

fn encode(kind: u32, content: &impl Encode, capacity_bytes: usize) -> Vec<u8> {
    let mut header = Vec::with_capacity(capacity_bytes);
    header.put_u32_le(kind);
    header.put_u32_le(0);
    let mut bytes = content.encode_onto(header);
    let length = u32::try_from(bytes.len() - 8).expect("an archive is under 2 GiB");
    bytes[4..8].copy_from_slice(&length.to_le_bytes());
    bytes
}
