//! [`Files`] on the real file system. What it creates is private to the user.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use rustix::fs::{CWD, FallocateFlags, RenameFlags};

use super::descriptors::patiently;
use super::reader::{Extent, Reader};
use crate::storage::Files;

const FILE_MODE: u32 = 0o600;
const DIRECTORY_MODE: u32 = 0o700;
/// A removed file's space is given back in steps of this size, each followed by a pause this many times as long.
const RELEASE_STEP_BYTES: u64 = 4 << 20;
const RELEASE_PAUSE_FACTOR: u32 = 3;

/// Keeps two buffers as large as its largest read, so drop it when start-up is over.
pub struct RealFiles {
    root: PathBuf,
    reader: Reader,
}

impl RealFiles {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), reader: Reader::default() }
    }
}

/// Freeing a large file at once can hold up the log's writes for a good part of a second, above all where the file
/// system discards what it frees. The name goes first, and durably, so that no crash shows a shortened file.
fn remove_gently(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path)?.len() <= RELEASE_STEP_BYTES {
        return fs::remove_file(path);
    }
    let file = patiently(|| OpenOptions::new().write(true).open(path))?;
    fs::remove_file(path)?;
    patiently(|| File::open(path.parent().expect("a file is in a directory")))?.sync_all()?;
    let metadata = file.metadata()?;
    // Another name for the file is someone's copy of it.
    let steps = if metadata.nlink() == 0 { metadata.len() / RELEASE_STEP_BYTES } else { 0 };
    for step in (1..=steps).rev() {
        let started = Instant::now();
        file.set_len(step * RELEASE_STEP_BYTES)?;
        file.sync_all()?;
        std::thread::sleep(started.elapsed() * RELEASE_PAUSE_FACTOR);
    }
    Ok(())
}

impl Files for RealFiles {
    fn list(&mut self, directory: &str) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok((entry.file_name().to_string_lossy().into_owned(), fs::metadata(entry.path())?.len()))
        };
        fs::read_dir(self.root.join(directory))?.map(describe).collect()
    }

    fn read(&mut self, path: &str, offset: u64, bytes_max: usize) -> io::Result<&[u8]> {
        self.reader.read(Extent { path: self.root.join(path), offset, bytes_max })
    }

    fn expect_read(&mut self, path: &str, offset: u64, bytes_max: usize) {
        self.reader.expect(Extent { path: self.root.join(path), offset, bytes_max });
    }

    fn create_directory(&mut self, path: &str) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(self.root.join(path))
    }

    fn create(&mut self, path: &str, bytes: u64) -> io::Result<()> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).mode(FILE_MODE);
        let file = patiently(|| options.open(self.root.join(path)))?;
        if bytes > 0 {
            rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes)?;
        }
        Ok(())
    }

    fn write(&mut self, path: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        OpenOptions::new().write(true).open(self.root.join(path))?.write_all_at(bytes, offset)
    }

    fn sync(&mut self, path: &str) -> io::Result<()> {
        patiently(|| File::open(self.root.join(path)))?.sync_all()
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.root.join(from), self.root.join(to))
    }

    fn exchange(&mut self, first: &str, second: &str) -> io::Result<()> {
        Ok(rustix::fs::renameat_with(CWD, self.root.join(first), CWD, self.root.join(second), RenameFlags::EXCHANGE)?)
    }

    fn remove(&mut self, path: &str) -> io::Result<()> {
        let path = self.root.join(path);
        if fs::symlink_metadata(&path)?.is_dir() { fs::remove_dir_all(path) } else { remove_gently(&path) }
    }

    fn entropy(&mut self) -> io::Result<u64> {
        Ok(getrandom::u64()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_a_large_file_leaves_a_hard_link_to_it_whole() {
        let directory = tempfile::tempdir().unwrap();
        let (mut files, bytes) = (RealFiles::new(directory.path()), 3 * RELEASE_STEP_BYTES);
        files.create("large", bytes).unwrap();
        fs::hard_link(directory.path().join("large"), directory.path().join("copy")).unwrap();
        files.remove("large").unwrap();
        assert_eq!(files.list("").unwrap(), [("copy".to_owned(), bytes)]);
        files.remove("copy").unwrap();
        assert_eq!(files.list("").unwrap(), []);
    }
}
