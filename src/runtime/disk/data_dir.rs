//! A data directory: its lock, whose it is, and how it comes to be.
//!
//! All is under `store/`, which is built under another name and then renamed, so a directory holds a whole member
//! or none. The directory itself may be a mount point.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::files::RealFiles;
use super::{forcing, sealed};
use crate::api::{ClusterId, MemberId, Term};
use crate::config::Founding;
use crate::engine::meta::Format;
use crate::engine::node::{self, Image};
use crate::engine::storage::{SHARDS_DIRECTORY, ShardStorage, StorageError};
use crate::engine::types::{SHARDS_MAX, ShardSet};
use crate::runtime::peer::{Book, Invitation};
use crate::runtime::process::clock::random_bytes;

const STORE: &str = "store";
const UNFINISHED_STORE: &str = "store.new";
/// Unlike the other, it stays after a failure, so that no empty cluster is founded in place of the restored one.
const UNFINISHED_RESTORE: &str = "store.restoring";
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

pub fn store_in(data_dir: &Path) -> PathBuf {
    data_dir.join(STORE)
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
        let directory = Self { path: path.to_owned(), locked };
        let shards = directory.store().join(SHARDS_DIRECTORY);
        if shards.exists() {
            wait_for_writes(&shards).with_context(|| format!("can't lock the files in {shards:?}"))?;
        }
        Ok(directory)
    }

    /// From now on the directory is served only once [`DataDir::found`] has succeeded. If `read` fails, this is undone.
    pub fn begin_restore<T>(path: &Path, read: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<(Self, T)> {
        let (is_new, directory) = (!path.exists(), Self::lock(path)?);
        directory.check_vacant()?;
        let (is_first, draft) = (!directory.is_restoring(), path.join(UNFINISHED_RESTORE));
        make_empty(&draft).with_context(|| format!("can't write in {path:?}"))?;
        directory.sync()?;
        let source = read();
        if source.is_err() && is_first {
            fs::remove_dir(&draft).and_then(|()| if is_new { fs::remove_dir(path) } else { Ok(()) }).ok();
        }
        Ok((directory, source?))
    }

    fn is_restoring(&self) -> bool {
        self.path.join(UNFINISHED_RESTORE).exists()
    }

    /// The root of the shards' files.
    pub fn store(&self) -> PathBuf {
        store_in(&self.path)
    }

    /// The space that this user may still fill on the directory's file system.
    pub fn free_bytes(&self) -> anyhow::Result<u64> {
        let space = rustix::fs::statvfs(&self.path).with_context(|| format!("can't measure {:?}", self.path))?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }

    /// `None` if the directory has no member yet.
    pub fn identity(&self) -> anyhow::Result<Option<MemberIdentity>> {
        if !self.store().try_exists().with_context(|| format!("can't read {:?}", self.path))? {
            ensure!(
                !self.is_restoring(),
                "a restore into {:?} did not finish: run `flotilla snapshot restore` again or, to do without its data, \
                 delete {UNFINISHED_RESTORE} there",
                self.path
            );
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
        // The first of these members to start would find no majority to hold a leftover flag back.
        let rules_out_forcing = self.is_restoring() && invitation.members.len() > 1;
        self.create(&invitation, image.meta.format, rules_out_forcing, |files| node::found(files, image, term))
    }

    /// Makes this the directory of a new member, whose shards are empty until the primary sends them.
    pub(in crate::runtime) fn join(
        &self,
        invitation: &Invitation,
        rules_out_forcing: bool,
    ) -> anyhow::Result<MemberIdentity> {
        let shards = ShardSet::all(invitation.shard_count);
        self.create(invitation, Format::V1, rules_out_forcing, |files| {
            shards.iter().try_for_each(|shard| ShardStorage::create(files, shard, None))
        })
    }

    /// Makes the member one of a cluster that has no other yet.
    pub(super) fn forget_peers(&self, identity: &MemberIdentity) -> anyhow::Result<()> {
        sealed::write_as(Format::NEWEST, &self.store().join(IDENTITY), identity)?;
        Book::create(self.store().join(PEERS), &[])
    }

    pub(in crate::runtime) fn book(&self) -> anyhow::Result<Book> {
        Book::open(self.store().join(PEERS))
    }

    pub(in crate::runtime) fn format_mark(&self) -> anyhow::Result<FormatMark> {
        let path = self.store().join(IDENTITY);
        Ok(FormatMark { format: sealed::read_with_format::<MemberIdentity>(&path)?.0, path })
    }

    /// True if `store`, which is elsewhere, is that of the member at `founding`'s URLs.
    pub(in crate::runtime) fn is_of_this_member(&self, store: &Path, founding: &Founding) -> bool {
        let (identity, book) = (sealed::read::<MemberIdentity>(&store.join(IDENTITY)), Book::open(store.join(PEERS)));
        let (Ok(identity), Ok(book)) = (identity, book) else { return false };
        let listed: Vec<_> = book.listed_urls(identity.member()).iter().flat_map(|url| url.parse()).collect();
        !self.is_restoring() && founding.peer_urls.iter().chain(&founding.listed_urls()).any(|it| listed.contains(it))
    }

    fn check_vacant(&self) -> anyhow::Result<()> {
        ensure!(!self.store().exists(), "{:?} holds a member's data, which is never overwritten", self.path);
        Ok(())
    }

    fn create(
        &self,
        invitation: &Invitation,
        format: Format,
        rules_out_forcing: bool,
        create_shards: impl FnOnce(&mut RealFiles) -> Result<(), StorageError>,
    ) -> anyhow::Result<MemberIdentity> {
        self.check_vacant()?;
        let identity = MemberIdentity {
            cluster: invitation.cluster.0,
            member: invitation.member.0,
            shard_count: invitation.shard_count,
            directory: DirectoryId(u64::from_le_bytes(random_bytes())),
        };
        let draft = self.path.join(if self.is_restoring() { UNFINISHED_RESTORE } else { UNFINISHED_STORE });
        let build = || {
            make_empty(&draft)?;
            create_shards(&mut RealFiles::new(&draft))?;
            Book::create(draft.join(PEERS), &invitation.members)?;
            sealed::write_as(format, &draft.join(IDENTITY), &identity)?;
            if rules_out_forcing {
                forcing::rule_out(&draft, &identity)?;
            }
            fs::rename(&draft, self.store())?;
            self.sync()
        };
        let created = build();
        if created.is_err() {
            make_empty(&draft).ok();
        }
        created.map(|()| identity).with_context(|| format!("can't create a store in {:?}", self.path))
    }

    fn sync(&self) -> anyhow::Result<()> {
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

/// The directory is never missing on the way.
fn make_empty(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    fs::set_permissions(directory, fs::Permissions::from_mode(0o700))?;
    fs::read_dir(directory)?.try_for_each(|entry| {
        let entry = entry?;
        if entry.file_type()?.is_dir() { fs::remove_dir_all(entry.path()) } else { fs::remove_file(entry.path()) }
    })
}

/// A killed process loses the directory's lock at once, and its writes may land later. Each keeps its file's descriptor
/// open until then, and with it the lock that the writer took.
pub(super) fn wait_for_writes(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| wait_for_writes(&entry?.path()));
    }
    if let Some(file) = path.is_file().then(|| File::open(path)).transpose()?
        && file.try_lock().is_err()
    {
        tracing::warn!(file = &*path.to_string_lossy(), "waiting for a write of an earlier process to end");
        file.lock()?;
    }
    Ok(())
}
