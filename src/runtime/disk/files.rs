//! [`Files`] on the real file system. What it creates is private to the user.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FallocateFlags, RenameFlags};

use super::reader::{Extent, Reader};
use super::release;
use crate::engine::storage::Files;
use crate::runtime::net::descriptors::patiently;

const FILE_MODE: u32 = 0o600;
const DIRECTORY_MODE: u32 = 0o700;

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
            match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes) {
                // The file reads as zeros either way. A full disk then fails a later write instead.
                Err(rustix::io::Errno::OPNOTSUPP) => file.set_len(bytes)?,
                allocated => allocated?,
            }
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
        if fs::symlink_metadata(&path)?.is_dir() { fs::remove_dir_all(path) } else { release::remove_file(&path) }
    }

    fn entropy(&mut self) -> io::Result<u64> {
        Ok(getrandom::u64()?)
    }
}
