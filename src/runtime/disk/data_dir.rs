//! A data directory: its lock, whose it is, and how it comes to be.
//!
//! All is under `store/`, which is built under another name and then renamed, so a directory holds a whole member
//! or none. The directory itself may be a mount point.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::files::RealFiles;
use super::sealed;
use crate::api::{ClusterId, Member, MemberId, Term};
use crate::config::{Founding, urls};
use crate::engine::meta::Format;
use crate::engine::node::{self, Image, Salvage};
use crate::engine::storage::{ShardStorage, StorageError, replace_shards};
use crate::engine::types::{SHARDS_MAX, ShardSet};
use crate::runtime::peer::{Book, Invitation};
use crate::runtime::process::clock::random_bytes;

const STORE: &str = "store";
const UNFINISHED_STORE: &str = "store.new";
const IDENTITY: &str = "identity";
const PEERS: &str = "peers";
const ETCD_STORE: &str = "member";

/// Drawn at random when a store is made. Peers tell by it that a member has lost its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectoryId(u64);

/// Whose data a directory holds. It is stored, and shown to peers, with these fields' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberIdentity {
    pub cluster: u64,
    pub member: u64,
    pub shard_count: usize,
    pub directory: DirectoryId,
}

impl MemberIdentity {
    pub fn cluster(&self) -> ClusterId {
        ClusterId(self.cluster)
    }

    pub fn member(&self) -> MemberId {
        MemberId(self.member)
    }
}

/// The newest format that a store may hold. Every build reads the identity first, so it is stated there.
pub struct FormatMark {
    path: PathBuf,
    format: Format,
}

impl FormatMark {
    pub fn format(&self) -> Format {
        self.format
    }

    /// Once it returns, a build that doesn't read `format` refuses the store.
    pub fn raise(&mut self, format: Format) -> anyhow::Result<()> {
        if format > self.format {
            sealed::write_as(format, &self.path, &sealed::read::<MemberIdentity>(&self.path)?)?;
            self.format = format;
        }
        Ok(())
    }
}

/// No other process can have the directory while this lives.
pub struct DataDir {
    path: PathBuf,
    locked: File,
}

impl DataDir {
    /// Creates the directory if it is missing.
    pub fn lock(path: &Path) -> anyhow::Result<Self> {
        let opened = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| File::open(path));
        let locked = opened.with_context(|| format!("can't use {path:?} as --data-dir"))?;
        match locked.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                bail!("the data directory {path:?} is locked by another process: stop it, or choose another --data-dir")
            }
            Err(TryLockError::Error(error)) => return Err(error).context(format!("can't lock {path:?}")),
        }
        ensure!(
            !path.join(ETCD_STORE).exists(),
            "{path:?} holds etcd's files, which Flotilla can't run from. To move the data, take a snapshot of the \
             running etcd with `etcdctl snapshot save FILE`, run `flotilla snapshot restore FILE --data-dir NEW`, \
             and serve from NEW"
        );
        Ok(Self { path: path.to_owned(), locked })
    }

    /// The root of the shards' files.
    pub fn store(&self) -> PathBuf {
        self.path.join(STORE)
    }

    /// `None` if the directory has no member yet.
    pub fn identity(&self) -> anyhow::Result<Option<MemberIdentity>> {
        if !self.store().try_exists().with_context(|| format!("can't read {:?}", self.path))? {
            return Ok(None);
        }
        let identity: MemberIdentity = sealed::read(&self.store().join(IDENTITY))?;
        ensure!((1..=SHARDS_MAX).contains(&identity.shard_count), "{:?} has an impossible shard count", self.path);
        Ok(Some(identity))
    }

    /// Makes this the directory of a founder. `image` lists `founding.members()`, and its logs begin in `term`.
    pub fn found(&self, founding: &Founding, image: &Image, term: Term) -> anyhow::Result<MemberIdentity> {
        founding.check()?;
        let invitation = Invitation {
            cluster: founding.cluster_id(image),
            member: founding.member_id(),
            shard_count: image.partitions.len(),
            members: founding.members(),
        };
        self.create(&invitation, |files| node::found(files, image, term))
    }

    /// Makes this the directory of a new member, whose shards are empty until the primary sends them.
    pub(in crate::runtime) fn join(&self, invitation: &Invitation) -> anyhow::Result<MemberIdentity> {
        let shards = ShardSet::all(invitation.shard_count);
        self.create(invitation, |files| shards.iter().try_for_each(|shard| ShardStorage::create(files, shard, None)))
    }

    /// Gives the member a cluster of its own, with all the data that is complete on its disk. If there is none, or a
    /// file is damaged, nothing is changed.
    pub(in crate::runtime) fn force_new_cluster(
        &self,
        identity: MemberIdentity,
        founding: &Founding,
    ) -> anyhow::Result<MemberIdentity> {
        let (name, peer_urls) = (founding.name.clone(), urls(&founding.peer_urls));
        let member = Member { id: identity.member(), name, peer_urls, ..Member::default() };
        let (files, failure) =
            (&mut RealFiles::new(&self.store()), || format!("can't force a new cluster from {:?}", self.store()));
        let Salvage { image, term } = node::salvage(files, identity.shard_count, member).with_context(failure)?;

        // The cluster's id changes first: a member that has become its own quorum must never reach its former peers.
        let identity = MemberIdentity { cluster: u64::from_le_bytes(random_bytes()).max(1), ..identity };
        sealed::write_as(Format::NEWEST, &self.store().join(IDENTITY), &identity)?;
        Book::create(self.store().join(PEERS), &[])?;
        replace_shards(files, |files| node::found(files, &image, term)).with_context(failure)?;
        tracing::warn!(
            revision = %image.position.revision,
            "forced a new cluster of this member alone; remove --force-new-cluster, or the next start does so again"
        );
        Ok(identity)
    }

    pub(in crate::runtime) fn book(&self) -> anyhow::Result<Book> {
        Book::open(self.store().join(PEERS))
    }

    pub(in crate::runtime) fn format_mark(&self) -> anyhow::Result<FormatMark> {
        let path = self.store().join(IDENTITY);
        Ok(FormatMark { format: sealed::read_with_format::<MemberIdentity>(&path)?.0, path })
    }

    fn create(
        &self,
        invitation: &Invitation,
        create_shards: impl FnOnce(&mut RealFiles) -> Result<(), StorageError>,
    ) -> anyhow::Result<MemberIdentity> {
        ensure!(!self.store().exists(), "{:?} holds a member's data, which is never overwritten", self.path);
        let identity = MemberIdentity {
            cluster: invitation.cluster.0,
            member: invitation.member.0,
            shard_count: invitation.shard_count,
            directory: DirectoryId(u64::from_le_bytes(random_bytes())),
        };
        let draft = self.path.join(UNFINISHED_STORE);
        let created = self.build(&draft, identity, &invitation.members, create_shards);
        if created.is_err() {
            fs::remove_dir_all(&draft).ok();
        }
        created.map(|()| identity).with_context(|| format!("can't create a store in {:?}", self.path))
    }

    fn build(
        &self,
        draft: &Path,
        identity: MemberIdentity,
        members: &[Member],
        create_shards: impl FnOnce(&mut RealFiles) -> Result<(), StorageError>,
    ) -> anyhow::Result<()> {
        fs::remove_dir_all(draft)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        DirBuilder::new().mode(0o700).create(draft)?;
        create_shards(&mut RealFiles::new(draft))?;
        Book::create(draft.join(PEERS), members)?;
        sealed::write(&draft.join(IDENTITY), &identity)?;
        fs::rename(draft, self.store())?;
        self.locked.sync_all()?;
        // Its parents may be new too. One that this user can't open was not made here.
        for parent in self.path.canonicalize()?.ancestors().skip(1).map_while(|parent| File::open(parent).ok()) {
            if parent.metadata()?.dev() == self.locked.metadata()?.dev() {
                parent.sync_all()?;
            }
        }
        Ok(())
    }
}
