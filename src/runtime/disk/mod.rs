//! Carries out one executor's [`DiskRequest`]s.
//!
//! Writes go through a ring of their own to a file opened with O_DIRECT and O_DSYNC, so one completion means durable.
//! They run inside the task that polls [`Disk`], with no task or thread between. Changes to a directory are rare and
//! can block for long, so each gets a thread: removing a large checkpoint never delays the log's next segment.

pub(super) mod data_dir;
pub mod files;
pub(super) mod forcing;
mod reader;
pub(super) mod release;
pub(super) mod ring;
pub(super) mod sealed;
pub(super) mod set_aside;
pub(super) mod wal_dir;

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::future::LocalBoxFuture;
use futures::stream::{FuturesUnordered, StreamExt};
use glommio::io::{DmaFile, OpenOptions};
use rustix::fs::FlockOperation;

use self::files::RealFiles;
use self::ring::Ring;
use crate::engine::storage::{DiskCompletion, DiskOperation, DiskQueue, DiskRequest, FileName};
use crate::engine::types::{SHARDS_MAX, ShardId};
use crate::runtime::net::descriptors::{PAUSE_IN_SHORTAGE, is_shortage};

pub struct Finished {
    pub shard: ShardId,
    /// Its `queue` is [`DiskQueue::Log`] for a write that clients wait for.
    pub completion: DiskCompletion,
    pub latency: Duration,
}

/// The file that a queue wrote last.
type OpenFile = Option<(FileName, DmaFile)>;

#[derive(Default)]
struct Queue {
    /// The request in flight has it meanwhile.
    open: OpenFile,
    submitted: Option<Instant>,
}

pub struct Disk {
    root: Rc<Path>,
    ring: Rc<Ring>,
    queues: Vec<[Queue; DiskQueue::ALL.len()]>,
    in_flight: FuturesUnordered<LocalBoxFuture<'static, (ShardId, DiskCompletion, OpenFile)>>,
}

impl Disk {
    pub fn new(root: &Path) -> io::Result<Self> {
        let queues = std::iter::repeat_with(Default::default).take(SHARDS_MAX).collect();
        Ok(Self { root: root.into(), ring: Rc::new(Ring::new()?), queues, in_flight: FuturesUnordered::new() })
    }

    /// The request starts in the next [`Disk::poll_completions`], so call that before the task waits.
    pub fn submit(&mut self, request: DiskRequest) {
        let queue = &mut self.queues[request.shard.index()][request.queue as usize];
        assert!(queue.submitted.replace(Instant::now()).is_none(), "a queue has one request in flight");
        let (root, mut open) = (self.root.clone(), queue.open.take().filter(|(name, _)| *name == request.file));
        let ring = self.ring.clone();
        self.in_flight.push(Box::pin(async move {
            match request.operation {
                DiskOperation::Write(_) | DiskOperation::Zero { .. } => {
                    let written = write(&ring, &root, &request, &mut open).await;
                    (request.shard, request.complete(written), open)
                }
                _ => (request.shard, change_directory(&root, request).await, None),
            }
        }));
    }

    /// Starts what was submitted and appends what has finished. The task is woken when more has.
    pub fn poll_completions(&mut self, context: &mut Context<'_>, finished: &mut Vec<Finished>) {
        self.ring.reap(context);
        while let Poll::Ready(Some((shard, completion, open))) = self.in_flight.poll_next_unpin(context) {
            let queues = &mut self.queues[shard.index()];
            if completion.queue == DiskQueue::Remove {
                // An open file keeps its space, and an aborted checkpoint's is still open.
                queues[DiskQueue::Checkpoint as usize].open = None;
            }
            let queue = &mut queues[completion.queue as usize];
            queue.open = open;
            let latency = queue.submitted.take().expect("the request was submitted").elapsed();
            finished.push(Finished { shard, completion, latency });
        }
        // Writes that have just started must be waited for too.
        self.ring.reap(context);
    }

    /// The log write that has been in flight for longest, and since when: a stalled disk completes nothing to report.
    pub fn oldest_log_write(&self) -> Option<(Instant, ShardId)> {
        let shards = (0..).map(ShardId).zip(&self.queues);
        shards.filter_map(|(shard, queues)| Some((queues[DiskQueue::Log as usize].submitted?, shard))).min()
    }
}

async fn write(ring: &Ring, root: &Path, request: &DiskRequest, open: &mut OpenFile) -> io::Result<()> {
    let (_, file) = match open {
        Some(open) => open,
        None => {
            // Boxed, so that the future of every other write stays small.
            let file = Box::pin(open_durable(&root.join(request.file.path(request.shard)))).await?;
            open.insert((request.file, file))
        }
    };
    match &request.operation {
        DiskOperation::Write(frame) => {
            ring.write(file, frame.offset(), frame.bytes(), |buffer| frame.fill(buffer)).await
        }
        &DiskOperation::Zero { offset, bytes } => ring.write_zeros(file, offset, bytes as usize).await,
        other => unreachable!("{other:?} is not a write"),
    }
}

async fn open_durable(path: &Path) -> io::Result<DmaFile> {
    let mut options = OpenOptions::new();
    // Not rustix's `OFlags::DSYNC`, which is O_SYNC and would commit the file's times with every write.
    options.write(true).custom_flags(libc::O_DSYNC);
    loop {
        // glommio's own conversion to `io::Error` loses the number.
        let opened = options.dma_open(path).await;
        match opened.map_err(|error| error.raw_os_error().map_or_else(|| error.into(), io::Error::from_raw_os_error)) {
            opened if is_shortage(&opened) => glommio::timer::sleep(PAUSE_IN_SHORTAGE).await,
            opened => {
                let file = opened?;
                // The next process waits for this lock, which lasts as long as any write to the file is in flight.
                rustix::fs::flock(&file, FlockOperation::NonBlockingLockShared)?;
                return Ok(file);
            }
        }
    }
}

async fn change_directory(root: &Path, request: DiskRequest) -> DiskCompletion {
    loop {
        let (sender, receiver) = oneshot::channel();
        let (mut files, task) = (RealFiles::new(root), request.clone());
        let thread = std::thread::Builder::new().name("flotilla-files".into());
        match thread.spawn(move || sender.send(task.perform(&mut files))) {
            Ok(_) => {
                return receiver.await.unwrap_or_else(|canceled| request.complete(Err(io::Error::other(canceled))));
            }
            Err(error) => tracing::warn!(%error, "can't start a thread for the disk, and will try again"),
        }
        glommio::timer::sleep(PAUSE_IN_SHORTAGE).await;
    }
}

#[cfg(test)]
mod tests;
