//! Blocking access to a data directory.

use std::io;

/// Paths are relative to the data directory, which is `""`, and are separated by `/`.
///
/// Nothing is durable until it is synced: a file's contents with the file, and its name with its directory.
pub trait Files {
    /// The names in a directory, in any order, each with its size in bytes.
    fn list(&mut self, directory: &str) -> io::Result<Vec<(String, u64)>>;

    /// Reads from a block-aligned offset. Fewer than `bytes_max` come back only at the end of the file.
    fn read(&mut self, path: &str, offset: u64, bytes_max: usize) -> io::Result<&[u8]>;

    /// Says what is likely to be read after the next read, with nothing written in between. That may then be fetched
    /// while the caller works.
    fn expect_read(&mut self, _path: &str, _offset: u64, _bytes_max: usize) {}

    /// Succeeds if it exists already. Its parent must exist.
    fn create_directory(&mut self, path: &str) -> io::Result<()>;

    /// Makes a file that reads as `bytes` zeros, in place of any that has this name.
    fn create(&mut self, path: &str, bytes: u64) -> io::Result<()>;

    /// Writes into a file that exists, growing it if need be.
    fn write(&mut self, path: &str, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Syncs a file or a directory.
    fn sync(&mut self, path: &str) -> io::Result<()>;

    /// Renames atomically within one directory, replacing any file at `to`.
    fn rename(&mut self, from: &str, to: &str) -> io::Result<()>;

    /// Swaps two names of one directory atomically.
    fn exchange(&mut self, first: &str, second: &str) -> io::Result<()>;

    /// Removes a file, or a directory with all it holds.
    fn remove(&mut self, path: &str) -> io::Result<()>;

    /// A number that no client can guess, to tell a new shard's frames from look-alikes in stored values.
    fn entropy(&mut self) -> io::Result<u64>;
}
