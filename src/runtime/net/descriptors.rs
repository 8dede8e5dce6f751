//! File descriptors: how they are shared out, and what happens if they run out all the same.

use std::io;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::io::Errno;
use rustix::process::Resource;

use crate::runtime::process::preflight::raise;

pub const PAUSE_IN_SHORTAGE: Duration = Duration::from_millis(20);

/// How many connections of each kind may be open, so that the log can always open its next file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptors {
    pub clients: usize,
    /// As many again are kept for connections that this node opens.
    pub peers: usize,
    pub metrics: usize,
}

impl Descriptors {
    pub fn plan(shard_count: usize, core_count: usize, clients_max: usize) -> anyhow::Result<Self> {
        let limit = raise(Resource::Nofile).context("can't raise the limit on open files")?;
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        let for_files = 32 + 8 * shard_count + 8 * core_count;
        let limit_min = for_files + 64;
        ensure!(
            limit >= limit_min,
            "the limit on open files is {limit}, and {limit_min} is the least: raise it with ulimit -n, or \
             LimitNOFILE= in a systemd unit"
        );
        let sockets = limit - for_files;
        let (peers, metrics) = ((sockets / 4).min(1024), (sockets / 16).min(64));
        Ok(Self { clients: (sockets - 2 * peers - metrics).min(clients_max), peers, metrics })
    }
}

/// True if an open failed only for want of a descriptor. It did nothing, so unlike any other failure of storage it
/// may be tried again, and meanwhile the disk merely looks slow.
pub fn is_shortage<T>(opened: &io::Result<T>) -> bool {
    let Err(error) = opened else { return false };
    let is_shortage = matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE));
    if is_shortage {
        tracing::warn!(%error, "storage waits for a file descriptor: raise the limit on open files");
    }
    is_shortage
}

/// Blocks until `open` has had its descriptor.
pub fn patiently<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match open() {
            opened if is_shortage(&opened) => std::thread::sleep(PAUSE_IN_SHORTAGE),
            opened => return opened,
        }
    }
}
