//! A store that must not be served again is marked, and is moved aside once its member has been replaced. None is
//! ever deleted: it may hold the only right copy of something.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// In the store. It says why, in plain text.
const MARK: &str = "rebuild";
/// The extension of a store that has been set aside, which a number follows.
const ASIDE: &str = "aside-";

/// The error with which a node stops so as to be rebuilt.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Condemned(pub String);

pub fn mark_path(store: &Path) -> PathBuf {
    store.join(MARK)
}

pub fn mark(store: &Path, reason: &str) -> anyhow::Result<()> {
    let write = || {
        let mut file = File::create(mark_path(store))?;
        writeln!(file, "{reason}")?;
        file.sync_all()?;
        File::open(store)?.sync_all()
    };
    write().with_context(|| format!("can't mark {store:?} to be rebuilt"))
}

/// Why the store is marked, if it is.
pub fn reason(store: &Path) -> anyhow::Result<Option<String>> {
    match fs::read(mark_path(store)) {
        Ok(reason) => Ok(Some(String::from_utf8_lossy(&reason).trim_end().to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("can't read {store:?}")),
    }
}

/// Returns where it now is. A store on another disk stays there, and a link beside `store` leads to it.
pub fn set_aside(store: &Path) -> anyhow::Result<PathBuf> {
    if !store.is_symlink() {
        return set_aside_from(store, store);
    }
    let real = store.canonicalize().with_context(|| format!("can't follow the link {store:?}"))?;
    let aside = set_aside_from(&real, store)?;
    fs::remove_file(store).with_context(|| format!("can't remove the link {store:?}"))?;
    Ok(aside)
}

/// As [`set_aside`], for the files of `store` that are at `real`. The link comes first, so a crash loses no sight
/// of them.
pub fn set_aside_from(real: &Path, store: &Path) -> anyhow::Result<PathBuf> {
    let moved = || -> io::Result<PathBuf> {
        let mut names = (1..).map(|number| [store, real].map(|path| path.with_extension(format!("{ASIDE}{number}"))));
        let is_free = |path: &PathBuf| path.symlink_metadata().is_err();
        let [link, aside] = names.find(|paths| paths.iter().all(is_free)).expect("the numbers are endless");
        if link != aside {
            symlink(&aside, &link)?;
            sync_parent(&link)?;
        }
        fs::rename(real, &aside)?;
        sync_parent(&aside).map(|()| aside)
    };
    moved().with_context(|| format!("can't set {real:?} aside"))
}

/// Links `store` again to the former stores beside `real`, if its directory has been emptied since.
pub fn link_former(real: &Path, store: &Path) -> io::Result<()> {
    for aside in former(real) {
        let link = store.with_extension(aside.extension().unwrap_or_default());
        if link.symlink_metadata().is_err() {
            symlink(&aside, &link)?;
        }
    }
    Ok(())
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// How many former stores lie beside this one.
pub fn count(store: &Path) -> usize {
    former(store).count()
}

pub(super) fn former(store: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = store.parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let is_aside = |path: &PathBuf| {
        path.file_stem() == store.file_name()
            && path.extension().is_some_and(|it| it.as_encoded_bytes().starts_with(ASIDE.as_bytes()))
    };
    entries.map(|entry| entry.path()).filter(move |path| is_aside(path) && path.exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_store_is_kept_whole_with_its_mark_on_whichever_disk_it_is() {
        let [data, other_disk] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (store, elsewhere) = (data.path().join("store"), other_disk.path().join("logs"));
        fs::create_dir(&store).unwrap();
        mark(&store, "first").unwrap();
        let first = set_aside(&store).unwrap();
        fs::create_dir(&elsewhere).unwrap();
        symlink(&elsewhere, &store).unwrap();
        mark(&store, "second").unwrap();
        let second = set_aside(&store).unwrap();

        let reasons = [&first, &second, &store].map(|store| reason(store).unwrap());
        assert_eq!(reasons, [Some("first".into()), Some("second".into()), None]);
        assert!(!elsewhere.exists() && !store.is_symlink());
        assert_eq!(count(&store), 2);
        fs::remove_dir_all(second).unwrap();
        assert_eq!(count(&store), 1);
    }
}
