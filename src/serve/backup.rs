//! An online backup.

use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use futures::Stream;

use super::pin::StreamPin;
use super::replies::reserve_reply;
use super::{Service, unix_seconds};
use crate::api::{AlarmRequest, Error, Request};
use crate::backup::Writer;
use crate::engine::account::Reservation;
use crate::engine::node::Call;
use crate::engine::types::Caller;

/// What a backup takes of the memory for replies, which bounds how many run at once.
const RESERVED_BYTES: usize = 2 << 20;

struct Backup {
    writer: Writer,
    pin: Rc<StreamPin>,
    _reservation: Reservation,
}

impl Service {
    /// The bytes of a backup file, its SHA-256 trailer included. This node keeps its history while the stream is read.
    /// It has every acknowledged write, unless it `may_be_stale`.
    pub fn backup(
        self: &Rc<Self>,
        caller: Caller,
        may_be_stale: bool,
    ) -> impl Stream<Item = Result<Bytes, Error>> + use<> {
        futures::stream::try_unfold((self.clone(), caller, None), move |(service, caller, backup)| async move {
            let mut backup = match backup {
                Some(backup) => backup,
                None => service.begin_backup(&caller, may_be_stale).await?,
            };
            yield_once().await;
            service.node().authorize_root(&caller.held())?;
            backup.pin.note_progress();
            let chunk = backup.writer.next_chunk(&**service.node())?;
            Ok(chunk.map(|chunk| (chunk.into(), (service, caller, Some(backup)))))
        })
    }

    async fn begin_backup(self: &Rc<Self>, caller: &Caller, may_be_stale: bool) -> Result<Backup, Error> {
        if !may_be_stale {
            // After a linearizable read this node holds every acknowledged write. No alarm refuses this one.
            self.call(Call::internal(Request::Alarm(AlarmRequest::List))).await?;
        }
        let pinned = self.node().pin().ok_or(Error::NoPrimary)?;
        pinned.meta.auth.authorize_root(caller, unix_seconds())?;
        let reservation = reserve_reply(self.account(), RESERVED_BYTES)?;
        Ok(Backup {
            writer: Writer::new(self.node().header().cluster, pinned.position.revision, pinned.meta.clone()),
            pin: StreamPin::new(self, Some(pinned)),
            _reservation: reservation,
        })
    }
}

/// Lets the core's other tasks run between two steps, however fast the client reads.
pub(super) async fn yield_once() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
