//! `--wal-dir`: the store lives in another directory, and the data directory links to it.
//!
//! Logs and checkpoints are replaced together by one rename, so they stay on one file system. A store is always made
//! in the data directory, and moved in three durable steps: it is copied under a draft's name, the original is swapped
//! for a link to the final name, and the draft takes that name. A crash before the second leaves the original in
//! force, and the next start finishes from any later point. The link keeps a start without the flag on the same data.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{CWD, RenameFlags};

use super::data_dir::wait_for_writes;
use super::set_aside;

const STORE: &str = "flotilla-store";
const DRAFT: &str = "flotilla-store.new";
/// In the data directory: the link before the swap, and the original after it.
const SWAPPED: &str = "store.moved";
/// In the data directory: where the disk of the store was last mounted.
const MOUNT_POINT: &str = "store.mount";

pub struct WalDir {
    /// The data directory's own name for its store.
    store: PathBuf,
    wanted: Option<PathBuf>,
    orphan: Option<PathBuf>,
}

impl WalDir {
    /// Finishes a move that was cut short, and refuses two directories that don't belong together. The data directory
    /// is locked. If it is empty, a store that `is_own` is left as it is, and becomes the [`WalDir::orphan`].
    pub fn check(store: PathBuf, wanted: Option<&Path>, is_own: impl FnOnce(&Path) -> bool) -> anyhow::Result<Self> {
        let data_dir = std::path::absolute(parent(&store))?;
        // Within the data directory it would be no other disk, unless one is mounted there.
        let wanted =
            wanted.map(std::path::absolute).transpose()?.filter(|path| path.exists() || !path.starts_with(&data_dir));
        if let Ok(target) = fs::read_link(&store).map(|target| data_dir.join(target)) {
            finish(&store, &target).with_context(|| format!("can't finish moving {store:?} to {target:?}"))?;
            // With the flag, and a disk mounted where the old one was, the member is rebuilt there.
            let is_replaced = || {
                let noted = fs::read(store.with_file_name(MOUNT_POINT));
                noted.is_ok_and(|noted| mount_point(&target).is_ok_and(|it| it.as_os_str().as_bytes() == noted))
            };
            // A rebuild that was cut short may have set the store aside, and yet left the link.
            let was_set_aside = || set_aside::count(&target) > 0;
            if let Some(wanted) = &wanted {
                let is_same = |one: &Path, other: &Path| {
                    one == other || one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|it| it == one))
                };
                let named = wanted.join(STORE);
                ensure!(
                    is_same(&named, &target) || target.ends_with(STORE) && is_same(wanted, parent(&target)),
                    "{store:?} links to {target:?}, and --wal-dir is {wanted:?}: move the store there and correct the \
                     link, or, if the store is lost, remove the link"
                );
            }
            ensure!(target.exists() || was_set_aside() || wanted.is_some() && is_replaced(), "{}", missing(&store));
            if wanted.is_some() && target.exists() {
                note_mount_point(&store, &target).with_context(|| format!("can't write in {data_dir:?}"))?;
            }
            return Ok(Self { store, wanted: None, orphan: None });
        }
        let orphan = wanted.as_ref().map(|wanted| wanted.join(STORE)).filter(|target| target.exists());
        if let Some(wanted) = &wanted {
            let target = wanted.join(STORE);
            ensure!(
                orphan.is_none() || !store.exists() && is_own(&target),
                "--wal-dir {wanted:?} holds a member's data that {data_dir:?} doesn't link to: use that member's \
                 --data-dir, link {store:?} to {target:?} to serve it again, or move it away"
            );
            let created = DirBuilder::new().recursive(true).mode(0o700).create(wanted);
            created
                .and_then(|()| tempfile::tempfile_in(wanted))
                .and_then(|_| set_aside::link_former(&target, &store))
                .with_context(|| format!("can't use {wanted:?} as --wal-dir"))?;
        }
        Ok(Self { store, wanted, orphan })
    }

    /// This member's store, if the data directory that linked to it has been emptied. It is neither served nor asked who
    /// its peers are: the operator may want the node in another cluster, and it would bring the old one back.
    pub fn orphan(&self) -> Option<&Path> {
        self.orphan.as_deref()
    }

    /// Moves the store, which exists and is not open, unless it is where it should be.
    pub fn settle(self) -> anyhow::Result<()> {
        let Self { store, wanted: Some(wanted), .. } = self else { return Ok(()) };
        let (draft, target, swapped) = (wanted.join(DRAFT), wanted.join(STORE), store.with_file_name(SWAPPED));
        let moved = || {
            remove(&draft)?;
            copy(&store, &draft)?;
            wanted
                .ancestors()
                .map_while(|directory| File::open(directory).ok())
                .take(2)
                .try_for_each(|file| file.sync_all())?;
            remove(&swapped)?;
            symlink(&target, &swapped)?;
            rustix::fs::renameat_with(CWD, &swapped, CWD, &store, RenameFlags::EXCHANGE)?;
            finish(&store, &target)?;
            note_mount_point(&store, &target)
        };
        moved().with_context(|| format!("can't move {store:?} to --wal-dir {wanted:?}"))
    }
}

/// Returns where the `orphan` of `store` now is.
pub fn set_orphan_aside(orphan: &Path, store: &Path) -> anyhow::Result<PathBuf> {
    wait_for_writes(orphan).with_context(|| format!("can't lock the files in {orphan:?}"))?;
    set_aside::mark(orphan, "its data directory was lost")?;
    set_aside::set_aside_from(orphan, store)
}

/// Says so, if the data directory links to a store that is not there.
pub fn loss(store: &Path) -> Option<String> {
    (store.is_symlink() && !store.exists()).then(|| missing(store))
}

fn missing(store: &Path) -> String {
    let target = fs::read_link(store).unwrap_or_default();
    format!("{store:?} links to {target:?}, which is missing: the disk of --wal-dir is lost, or is not mounted")
}

/// Of the file system that holds `path`, or would.
fn mount_point(path: &Path) -> io::Result<PathBuf> {
    let existing = path.ancestors().find(|it| it.exists()).unwrap_or(path).canonicalize()?;
    let device = existing.metadata()?.dev();
    let on_device = existing.ancestors().take_while(|it| it.metadata().is_ok_and(|it| it.dev() == device));
    Ok(on_device.last().unwrap_or(&existing).to_owned())
}

/// It is not synced. If a crash loses it, a missing store is only refused.
fn note_mount_point(store: &Path, target: &Path) -> io::Result<()> {
    let (note, mount_point) = (store.with_file_name(MOUNT_POINT), mount_point(target)?);
    let bytes = mount_point.as_os_str().as_bytes();
    if fs::read(&note).is_ok_and(|noted| noted == bytes) { Ok(()) } else { fs::write(note, bytes) }
}

fn parent(path: &Path) -> &Path {
    path.parent().expect("a store is in a directory")
}

fn finish(link: &Path, target: &Path) -> io::Result<()> {
    let (draft, original) = (target.with_file_name(DRAFT), link.with_file_name(SWAPPED));
    if !target.exists() && draft.exists() && original.exists() {
        File::open(parent(link))?.sync_all()?;
        fs::rename(draft, target)?;
    }
    if target.exists() && original.exists() {
        File::open(parent(target))?.sync_all()?;
        remove(&original)?;
    }
    Ok(())
}

/// A link is removed, not followed.
fn remove(path: &Path) -> io::Result<()> {
    fs::remove_dir_all(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_dir() {
        DirBuilder::new().mode(0o700).create(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy(&from.join(&name), &to.join(name))?;
        }
    } else {
        fs::copy(from, to)?;
    }
    File::open(to)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_that_is_cut_short_at_any_step_is_finished_by_the_next_start() {
        for steps_done in 0..=4 {
            let root = tempfile::tempdir().unwrap();
            let (store, wal) = (root.path().join("data/store"), root.path().join("wal"));
            let swapped = store.with_file_name(SWAPPED);
            fs::create_dir_all(store.join("shards")).unwrap();
            fs::create_dir_all(wal.join(DRAFT)).unwrap();
            fs::write(store.join("shards/log"), "data").unwrap();
            let steps: [&dyn Fn() -> io::Result<()>; 4] = [
                &|| copy(&store.join("shards"), &wal.join(DRAFT).join("shards")),
                &|| symlink(wal.join(STORE), &swapped),
                &|| Ok(rustix::fs::renameat_with(CWD, &swapped, CWD, &store, RenameFlags::EXCHANGE)?),
                &|| fs::rename(wal.join(DRAFT), wal.join(STORE)),
            ];
            steps[..steps_done].iter().for_each(|step| step().unwrap());
            WalDir::check(store.clone(), Some(&wal), |_| false).unwrap().settle().unwrap();
            assert_eq!(fs::read_to_string(store.join("shards/log")).unwrap(), "data");
            assert_eq!(fs::read_link(&store).unwrap(), wal.join(STORE));
            assert_eq!([&wal, parent(&store)].map(|directory| fs::read_dir(directory).unwrap().count()), [1, 2]);
        }
    }

    #[test]
    fn a_store_that_was_set_aside_is_known_however_often_the_data_directory_is_emptied() {
        let wal = tempfile::tempdir().unwrap();
        fs::create_dir(wal.path().join(STORE)).unwrap();
        for is_first in [true, false] {
            let data_dir = tempfile::tempdir().unwrap();
            let store = data_dir.path().join("store");
            let checked = WalDir::check(store.clone(), Some(wal.path()), |_| true).unwrap();
            assert_eq!(checked.orphan().map(|orphan| set_orphan_aside(orphan, &store).unwrap()).is_some(), is_first);
            assert_eq!((set_aside::count(&store), store.is_symlink()), (1, false));
        }
    }

    #[test]
    fn a_link_to_a_store_that_was_just_set_aside_is_a_loss_and_no_refusal() {
        let [data_dir, disk] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (store, wal) = (data_dir.path().join("store"), disk.path().join("wal"));
        fs::create_dir(&store).unwrap();
        WalDir::check(store.clone(), Some(&wal), |_| false).unwrap().settle().unwrap();
        set_aside::set_aside_from(&wal.join(STORE), &store).unwrap();
        let same_place = disk.path().join("wal/../wal");
        for flag in [None, Some(&*wal), Some(&*same_place)] {
            assert!(WalDir::check(store.clone(), flag, |_| false).is_ok() && loss(&store).is_some());
        }
        // The flag names another place, so the store may have been moved there, and the link not corrected.
        let moved = WalDir::check(store, Some(&disk.path().join("elsewhere")), |_| false);
        assert!(moved.is_err_and(|error| error.to_string().contains("correct the link")));
    }

    #[test]
    fn a_disk_that_is_not_mounted_is_not_taken_for_an_empty_one() {
        let (root, disk) = (tempfile::tempdir().unwrap(), tempfile::tempdir_in("/dev/shm").unwrap());
        let (store, wal) = (root.path().join("store"), root.path().join("wal"));
        let check = || WalDir::check(store.clone(), Some(&wal), |_| false);
        fs::create_dir(&store).unwrap();
        symlink(disk.path(), &wal).unwrap();
        check().unwrap().settle().unwrap();

        fs::remove_dir_all(wal.join(STORE)).unwrap();
        assert!(check().is_ok() && loss(&store).is_some());
        fs::remove_file(&wal).unwrap();
        fs::create_dir(&wal).unwrap();
        assert!(check().is_err_and(|error| error.to_string().contains("is not mounted")));
    }
}
