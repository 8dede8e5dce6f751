//! [`Files`] on the real file system. What it creates is private to the user.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FallocateFlags, OFlags, RenameFlags};
use rustix::io::Errno;

use super::descriptors::patiently;
use crate::storage::{BLOCK_BYTES, Files};

const FILE_MODE: u32 = 0o600;
const DIRECTORY_MODE: u32 = 0o700;

/// Keeps a buffer as large as its largest read, so drop it when start-up is over.
pub struct RealFiles {
    root: PathBuf,
    buffer: Vec<u8>,
}

impl RealFiles {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), buffer: Vec::new() }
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

    /// Reads past the page cache: that shows what the disk really holds, saves a copy, and leaves no pages for the
    /// log's direct writes to evict.
    fn read(&mut self, path: &str, offset: u64, bytes_max: usize) -> io::Result<&[u8]> {
        let file = File::open(self.root.join(path))?;
        match rustix::fs::fcntl_setfl(&file, OFlags::DIRECT) {
            // tmpfs has no direct I/O before Linux 6.6, and nothing behind its cache.
            Ok(()) | Err(Errno::INVAL) => {}
            Err(error) => return Err(error.into()),
        }
        let wanted = file.metadata()?.len().saturating_sub(offset).min(bytes_max as u64) as usize;
        let padded = wanted.next_multiple_of(BLOCK_BYTES);
        if self.buffer.len() < padded + BLOCK_BYTES {
            self.buffer = vec![0; padded + BLOCK_BYTES];
        }
        let aligned = self.buffer.as_ptr().align_offset(BLOCK_BYTES);
        let buffer = &mut self.buffer[aligned..aligned + padded];
        let mut filled = 0;
        while filled < wanted {
            match file.read_at(&mut buffer[filled..], offset + filled as u64)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => filled += count,
            }
        }
        Ok(&buffer[..wanted])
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
        if fs::symlink_metadata(&path)?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    }

    fn entropy(&mut self) -> io::Result<u64> {
        Ok(getrandom::u64()?)
    }
}
