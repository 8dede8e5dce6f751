//! A disk in memory that keeps only the promises a real one makes.
//!
//! A power loss keeps, drops or tears (by 512-byte sectors) each unsynced write whatever became of the others, and
//! keeps any subset of a directory's unsynced changes. A killed process loses nothing, and makes nothing durable.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use fastrand::Rng;

use crate::engine::storage::{DiskCompletion, DiskRequest, Files};

const SECTOR_BYTES: usize = 512;
const ROOT: InodeId = 0;

type InodeId = u64;
type Entries = BTreeMap<String, InodeId>;

#[derive(Clone, Default)]
struct File {
    data: Vec<u8>,
    synced_bytes: usize,
    /// The offset of each unsynced write and what it overwrote, oldest first.
    overwritten: Vec<(usize, Vec<u8>)>,
}

#[derive(Clone, Default)]
struct Directory {
    entries: Entries,
    synced: Entries,
    /// Each change binds or unbinds its names atomically.
    changes: Vec<Vec<(String, Option<InodeId>)>>,
}

#[derive(Clone)]
pub struct FakeDisk {
    rng: Rng,
    files: BTreeMap<InodeId, File>,
    directories: BTreeMap<InodeId, Directory>,
    inode_last: InodeId,
    operation_count: u64,
    /// The first operation that the process doesn't live to make.
    crash_at: Option<u64>,
    error_at: Option<u64>,
    capacity_bytes: Option<u64>,
}

impl FakeDisk {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            files: BTreeMap::new(),
            directories: BTreeMap::from([(ROOT, Directory::default())]),
            inode_last: ROOT,
            operation_count: 0,
            crash_at: None,
            error_at: None,
            capacity_bytes: None,
        }
    }

    /// Carries a request out and makes it durable. Call it at the moment the request completes.
    pub fn execute(&mut self, request: &DiskRequest) -> DiskCompletion {
        request.perform(self)
    }

    /// For a request in flight at a crash: it may have reached the disk, and is not synced.
    pub fn interrupt(&mut self, request: &DiskRequest) {
        if self.rng.u8(..4) != 0 {
            // Nobody is left to hear of an error.
            let _ = request.change(self);
        }
    }

    /// The process is gone and another may start. Unsynced changes stay, and stay unsynced.
    pub fn restart(&mut self) {
        (self.crash_at, self.error_at) = (None, None);
    }

    pub fn power_loss(&mut self) {
        self.restart();
        for file in self.files.values_mut() {
            file.lose_unsynced(&mut self.rng);
        }
        for directory in self.directories.values_mut() {
            for change in std::mem::take(&mut directory.changes) {
                if self.rng.bool() {
                    bind(&mut directory.synced, &change);
                }
            }
            directory.entries = directory.synced.clone();
        }
        self.collect_garbage();
    }

    /// After `operations` more, every one fails and does nothing, until a restart or a power loss.
    pub fn crash_after(&mut self, operations: u64) {
        self.crash_at = Some(self.operation_count + operations);
    }

    pub fn has_crashed(&self) -> bool {
        self.crash_at.is_some_and(|at| at < self.operation_count)
    }

    /// After `operations` more, one fails. If it is a file's sync, the unsynced writes may be lost for good.
    pub fn fail_after(&mut self, operations: u64) {
        self.error_at = Some(self.operation_count + operations);
    }

    pub fn operation_count(&self) -> u64 {
        self.operation_count
    }

    /// Files cannot grow past this total.
    pub fn set_capacity(&mut self, bytes: Option<u64>) {
        self.capacity_bytes = bytes;
    }

    pub fn used_bytes(&self) -> u64 {
        self.files.values().map(|file| file.data.len() as u64).sum()
    }

    /// Every file's path, in order.
    pub fn paths(&self) -> Vec<String> {
        let (mut paths, mut unvisited) = (Vec::new(), vec![(String::new(), ROOT)]);
        while let Some((prefix, inode)) = unvisited.pop() {
            for (name, &inode) in &self.directories[&inode].entries {
                if self.files.contains_key(&inode) {
                    paths.push(format!("{prefix}{name}"));
                } else {
                    unvisited.push((format!("{prefix}{name}/"), inode));
                }
            }
        }
        paths.sort();
        paths
    }

    /// A file's bytes, to inspect or damage. It must exist.
    pub fn contents(&mut self, path: &str) -> &mut Vec<u8> {
        &mut self.file(path).expect("the file exists").data
    }

    pub fn flip_bit(&mut self, path: &str, offset: usize) {
        let bit = 1 << self.rng.u8(..8);
        self.contents(path)[offset] ^= bit;
    }

    /// Flips a bit that is likely to matter: one in a nonzero byte of some file. Returns where.
    pub fn flip_random_bit(&mut self) -> Option<(String, usize)> {
        let paths = self.paths();
        let path = self.rng.choice(paths)?;
        let used = self.contents(&path).iter().enumerate().filter(|(_, byte)| **byte != 0);
        let offsets: Vec<usize> = used.map(|(offset, _)| offset).collect();
        let offset = self.rng.choice(offsets)?;
        self.flip_bit(&path, offset);
        Some((path, offset))
    }

    fn begin_operation(&mut self) -> io::Result<()> {
        self.operation_count += 1;
        if self.has_crashed() {
            return Err(io::Error::other("simulated crash"));
        }
        match self.error_at.take_if(|at| *at < self.operation_count) {
            Some(_) => Err(io::Error::other("simulated I/O error")),
            None => Ok(()),
        }
    }

    fn reserve(&self, bytes: usize) -> io::Result<()> {
        match self.capacity_bytes {
            Some(capacity) if bytes > 0 && self.used_bytes() + bytes as u64 > capacity => {
                Err(ErrorKind::StorageFull.into())
            }
            _ => Ok(()),
        }
    }

    fn resolve(&self, path: &str) -> io::Result<InodeId> {
        let child = |inode, name| self.directories.get(&inode)?.entries.get(name).copied();
        Ok(path.split('/').filter(|name| !name.is_empty()).try_fold(ROOT, child).ok_or(ErrorKind::NotFound)?)
    }

    fn file(&mut self, path: &str) -> io::Result<&mut File> {
        let inode = self.resolve(path)?;
        Ok(self.files.get_mut(&inode).ok_or(ErrorKind::IsADirectory)?)
    }

    /// Binds or unbinds paths of one directory.
    fn change(&mut self, bindings: &[(&str, Option<InodeId>)]) -> io::Result<()> {
        let parent = split(bindings[0].0).0;
        assert!(bindings.iter().all(|(path, _)| split(path).0 == parent), "a rename stays in its directory");
        let parent = self.resolve(parent)?;
        let directory = self.directories.get_mut(&parent).ok_or(ErrorKind::NotADirectory)?;
        let change: Vec<_> = bindings.iter().map(|&(path, inode)| (split(path).1.to_owned(), inode)).collect();
        bind(&mut directory.entries, &change);
        directory.changes.push(change);
        Ok(())
    }

    fn new_inode(&mut self, path: &str) -> io::Result<InodeId> {
        self.inode_last += 1;
        self.change(&[(path, Some(self.inode_last))])?;
        Ok(self.inode_last)
    }

    /// Frees what no name reaches, or could reach after a power loss.
    fn collect_garbage(&mut self) {
        let (mut reached, mut unvisited) = (std::collections::BTreeSet::new(), vec![ROOT]);
        while let Some(inode) = unvisited.pop() {
            if reached.insert(inode)
                && let Some(directory) = self.directories.get(&inode)
            {
                unvisited.extend(directory.synced.values());
                unvisited.extend(directory.changes.iter().flatten().filter_map(|(_, inode)| *inode));
            }
        }
        self.files.retain(|inode, _| reached.contains(inode));
        self.directories.retain(|inode, _| reached.contains(inode));
    }
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

fn bind(entries: &mut Entries, change: &[(String, Option<InodeId>)]) {
    for (name, inode) in change {
        match inode {
            Some(inode) => entries.insert(name.clone(), *inode),
            None => entries.remove(name),
        };
    }
}

/// `vec![0; n]` and a copy stay quick in unoptimized builds, where `resize` does not.
fn grow(data: &mut Vec<u8>, bytes: usize) {
    data.extend_from_slice(&vec![0; bytes.saturating_sub(data.len())]);
}

impl File {
    fn lose_unsynced(&mut self, rng: &mut Rng) {
        for (offset, old) in std::mem::take(&mut self.overwritten).into_iter().rev() {
            let lost_percent = [0, 10, 50, 100][rng.usize(..4)];
            for (sector, old) in self.data[offset..].chunks_mut(SECTOR_BYTES).zip(old.chunks(SECTOR_BYTES)) {
                if rng.u8(..100) < lost_percent {
                    sector[..old.len()].copy_from_slice(old);
                }
            }
        }
        if self.synced_bytes < self.data.len() && rng.bool() {
            self.data.truncate(rng.usize(self.synced_bytes..self.data.len()));
        }
        self.synced_bytes = self.data.len();
    }
}

impl Files for FakeDisk {
    fn list(&mut self, directory: &str) -> io::Result<Vec<(String, u64)>> {
        self.begin_operation()?;
        let directory = self.directories.get(&self.resolve(directory)?).ok_or(ErrorKind::NotADirectory)?;
        let size = |inode| self.files.get(inode).map_or(0, |file| file.data.len() as u64);
        let mut names: Vec<_> = directory.entries.iter().map(|(name, inode)| (name.clone(), size(inode))).collect();
        self.rng.shuffle(&mut names);
        Ok(names)
    }

    fn read(&mut self, path: &str, offset: u64, bytes_max: usize) -> io::Result<&[u8]> {
        self.begin_operation()?;
        let rest = self.file(path)?.data.get(offset as usize..).unwrap_or_default();
        Ok(&rest[..rest.len().min(bytes_max)])
    }

    fn create_directory(&mut self, path: &str) -> io::Result<()> {
        self.begin_operation()?;
        if self.resolve(path).is_err() {
            let inode = self.new_inode(path)?;
            self.directories.insert(inode, Directory::default());
        }
        Ok(())
    }

    fn create(&mut self, path: &str, bytes: u64) -> io::Result<()> {
        self.begin_operation()?;
        self.reserve(bytes as usize)?;
        let inode = self.new_inode(path)?;
        self.files.insert(inode, File { data: vec![0; bytes as usize], ..File::default() });
        Ok(())
    }

    fn write(&mut self, path: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.begin_operation()?;
        let range = offset as usize..offset as usize + bytes.len();
        let growth = range.end.saturating_sub(self.file(path)?.data.len());
        self.reserve(growth)?;
        let file = self.file(path)?;
        grow(&mut file.data, range.end);
        file.overwritten.push((range.start, file.data[range.clone()].to_vec()));
        file.data[range].copy_from_slice(bytes);
        Ok(())
    }

    fn sync(&mut self, path: &str) -> io::Result<()> {
        let outcome = self.begin_operation();
        if self.has_crashed() {
            return outcome;
        }
        let inode = self.resolve(path)?;
        if let Some(file) = self.files.get_mut(&inode) {
            if outcome.is_err() {
                file.lose_unsynced(&mut self.rng);
            }
            file.overwritten.clear();
            file.synced_bytes = file.data.len();
        } else if let (Ok(()), Some(directory)) = (&outcome, self.directories.get_mut(&inode)) {
            for change in std::mem::take(&mut directory.changes) {
                bind(&mut directory.synced, &change);
            }
            self.collect_garbage();
        }
        outcome
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.begin_operation()?;
        self.change(&[(from, None), (to, Some(self.resolve(from)?))])
    }

    fn exchange(&mut self, first: &str, second: &str) -> io::Result<()> {
        self.begin_operation()?;
        self.change(&[(first, Some(self.resolve(second)?)), (second, Some(self.resolve(first)?))])
    }

    fn remove(&mut self, path: &str) -> io::Result<()> {
        self.begin_operation()?;
        self.resolve(path)?;
        self.change(&[(path, None)])
    }

    fn entropy(&mut self) -> io::Result<u64> {
        Ok(self.rng.u64(..))
    }
}
