//! Replacing all of a node's shards in one step.

use std::io::{self, ErrorKind};

use super::error::StorageError;
use super::files::Files;
use super::names::SHARDS_DIRECTORY;

/// Holds the new shards until the swap, and the old ones after it. Either way, nothing that is needed.
const SPARE_DIRECTORY: &str = "shards.spare";

/// Has `create` make shards as if there were none, and swaps them for the present ones. A crash or an error leaves
/// all the old shards or all the new.
pub fn replace_shards(
    files: &mut dyn Files,
    create: impl FnOnce(&mut dyn Files) -> Result<(), StorageError>,
) -> Result<(), StorageError> {
    let failed = StorageError::io(SPARE_DIRECTORY);
    // An earlier swap may not be durable yet, and its old shards must not come back half removed.
    files.sync("").map_err(&failed)?;
    match files.remove(SPARE_DIRECTORY) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(failed(error)),
        _ => create(&mut Aside(files))?,
    }
    files.exchange(SHARDS_DIRECTORY, SPARE_DIRECTORY).map_err(&failed)?;
    files.sync("").map_err(&failed)?;
    files.remove(SPARE_DIRECTORY).map_err(&failed)
}

/// Sends what is meant for the shards' directory to the spare one.
struct Aside<'a>(&'a mut dyn Files);

fn aside(path: &str) -> String {
    path.replacen(SHARDS_DIRECTORY, SPARE_DIRECTORY, 1)
}

impl Files for Aside<'_> {
    fn list(&mut self, directory: &str) -> io::Result<Vec<(String, u64)>> {
        self.0.list(&aside(directory))
    }

    fn read(&mut self, path: &str, offset: u64, bytes_max: usize) -> io::Result<&[u8]> {
        self.0.read(&aside(path), offset, bytes_max)
    }

    fn create_directory(&mut self, path: &str) -> io::Result<()> {
        self.0.create_directory(&aside(path))
    }

    fn create(&mut self, path: &str, bytes: u64) -> io::Result<()> {
        self.0.create(&aside(path), bytes)
    }

    fn write(&mut self, path: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write(&aside(path), offset, bytes)
    }

    fn sync(&mut self, path: &str) -> io::Result<()> {
        self.0.sync(&aside(path))
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.0.rename(&aside(from), &aside(to))
    }

    fn exchange(&mut self, first: &str, second: &str) -> io::Result<()> {
        self.0.exchange(&aside(first), &aside(second))
    }

    fn remove(&mut self, path: &str) -> io::Result<()> {
        self.0.remove(&aside(path))
    }

    fn entropy(&mut self) -> io::Result<u64> {
        self.0.entropy()
    }
}
