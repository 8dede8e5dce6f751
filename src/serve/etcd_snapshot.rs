//! An online backup in etcd's format.
//!
//! That format orders all shards' versions by revision, and states its size first. So the core lists pointers to the
//! versions, in steps, and a thread sorts and encodes them while the client reads. No key or value is copied before
//! it is sent.

use std::io::{self, BufWriter, Write};
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};

use bytes::Bytes;
use futures::{Stream, TryFutureExt};

use super::backup::yield_once;
use super::replies::reserve_reply;
use super::{Job, Service};
use crate::api::{AlarmRequest, Error, KeyValue, Request, Revision};
use crate::backup::etcd::export_store;
use crate::engine::account::Reservation;
use crate::engine::meta::Meta;
use crate::engine::mvcc::{Partition, Replica, Versions};
use crate::engine::node::Call;
use crate::engine::types::{Caller, ShardSet};

/// How much of the store one step lists, and how much of the file is one piece.
const STEP_BYTES: usize = 256 << 10;
const WAITING_PIECES_MAX: usize = 4;
/// For the pieces and the thread. It bounds how many snapshots run at once.
const FIXED_BYTES: usize = 8 << 20;
/// A version's pointer, with room to grow and sort the list and to find what a gap compacts.
const BYTES_PER_VERSION: usize = 32;
/// The file's index takes one byte of memory for this many of data.
const DATA_BYTES_PER_BYTE: usize = 32;

struct Listing {
    revision: Revision,
    meta: Meta,
    versions: Vec<KeyValue>,
    reservation: Reservation,
}

impl Service {
    /// The bytes of the file, its SHA-256 trailer included. It has every acknowledged write.
    pub fn etcd_snapshot(self: &Rc<Self>, caller: Caller) -> impl Stream<Item = Result<Bytes, Error>> + use<> {
        let service = self.clone();
        let begun = async move {
            let pieces = service.export(service.list_store(&caller).await?).await?;
            Ok(futures::stream::try_unfold((service, caller.held(), pieces), async |(service, caller, pieces)| {
                let piece = loop {
                    service.node().authorize_root(&caller)?;
                    match pieces.try_recv() {
                        Ok(piece) => break Some(piece),
                        Err(TryRecvError::Disconnected) => break None,
                        // The thread sets off a turn with every piece.
                        Err(TryRecvError::Empty) => service.next_turn().await,
                    }
                };
                Ok(piece.map(|piece| (piece, (service, caller, pieces))))
            }))
        };
        begun.try_flatten_stream()
    }

    async fn list_store(self: &Rc<Self>, caller: &Caller) -> Result<Listing, Error> {
        // After a linearizable read this node holds every acknowledged write. No alarm refuses this one.
        self.call(Call::internal(Request::Alarm(AlarmRequest::List))).await?;
        let node = self.node();
        let pinned = node.pin().ok_or(Error::NoPrimary)?;
        node.authorize_root(caller)?;
        let (mut versions, mut reservation) = (Vec::new(), reserve_reply(self.account(), FIXED_BYTES)?);
        for shard in ShardSet::all(node.shard_count()).iter() {
            let (mut lister, mut is_done) = (Versions::new(pinned.position.revision, pinned.meta.compacted), Ok(false));
            while !is_done? {
                yield_once().await;
                let before = versions.len();
                node.inspect(shard, &mut |partition: &Partition| {
                    is_done = lister.step(partition, STEP_BYTES, &mut versions)
                });
                let cost =
                    |kv: &KeyValue| BYTES_PER_VERSION + (kv.key().len() + kv.value().len()) / DATA_BYTES_PER_BYTE;
                reservation.try_grow(versions[before..].iter().map(cost).sum())?;
            }
        }
        Ok(Listing { revision: pinned.position.revision, meta: pinned.meta.clone(), versions, reservation })
    }

    async fn export(self: &Rc<Self>, listing: Listing) -> Result<Receiver<Bytes>, Error> {
        let Listing { revision, meta, versions, reservation } = listing;
        let (sender, pieces) = mpsc::sync_channel(WAITING_PIECES_MAX);
        let (node, core) = (self.node().clone(), self.core_index());
        let export = move || {
            let wake = || node.wake(core);
            let file = BufWriter::with_capacity(STEP_BYTES, Pieces { sender: &sender, wake });
            // It fails only once nobody reads.
            export_store(revision, meta, versions, file).ok();
            drop((sender, reservation));
            wake();
        };
        // A thread started on this core would inherit its pinning.
        let start = || std::thread::Builder::new().name("snapshot".into()).spawn(export).is_ok();
        if self.offload(Job::Encoding, start).await? { Ok(pieces) } else { Err(Error::TooManyRequests) }
    }
}

/// A write waits until the client has room, and fails once it is gone.
struct Pieces<'a, W> {
    sender: &'a SyncSender<Bytes>,
    wake: W,
}

impl<W: Fn()> Write for Pieces<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(STEP_BYTES)];
        self.sender.send(Bytes::copy_from_slice(piece)).or(Err(io::ErrorKind::BrokenPipe))?;
        (self.wake)();
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
