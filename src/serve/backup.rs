//! An online backup.

use std::rc::Rc;
use std::task::Poll;

use bytes::Bytes;
use futures::Stream;

use super::pin::StreamPin;
use super::{Permit, Service, unix_seconds};
use crate::api::{Error, Op, Range, Request, Span};
use crate::backup::Writer;
use crate::engine::node::Call;
use crate::engine::types::Caller;

/// What a backup takes of the budget for replies, which bounds how many run at once.
const RESERVED_BYTES: usize = 2 << 20;

struct Backup {
    writer: Writer,
    pin: Rc<StreamPin>,
    _permit: Permit,
}

impl Service {
    /// The bytes of a backup file, its SHA-256 trailer included. This node keeps its history while the stream is read.
    pub fn backup(self: &Rc<Self>, caller: Caller) -> impl Stream<Item = Result<Bytes, Error>> + use<> {
        futures::stream::try_unfold((self.clone(), caller, None), async |(service, caller, backup)| {
            let mut backup = match backup {
                Some(backup) => backup,
                None => service.begin_backup(&caller).await?,
            };
            yield_once().await;
            service.node().authorize_root(&caller.held())?;
            backup.pin.note_progress();
            let chunk = backup.writer.next_chunk(&**service.node())?;
            Ok(chunk.map(|chunk| (chunk.into(), (service, caller, Some(backup)))))
        })
    }

    async fn begin_backup(self: &Rc<Self>, caller: &Caller) -> Result<Backup, Error> {
        if self.node().primary().is_some() {
            // After a linearizable read this node holds every acknowledged write. If the read fails the backup goes
            // ahead all the same, since a cluster that has lost its quorum is just when one is wanted.
            let read = Request::Kv(Op::Range(Range { span: Span::key("\0"), count_only: true, ..Range::default() }));
            self.call(Call { request: read, caller: Caller::Internal, once: None }).await.ok();
        }
        let pinned = self.node().pin().ok_or(Error::NoPrimary)?;
        pinned.meta.auth.authorize_root(caller, unix_seconds())?;
        let permit = self.shared.reserve_reply(RESERVED_BYTES)?;
        Ok(Backup {
            writer: Writer::new(pinned.position.revision, pinned.meta.clone()),
            pin: StreamPin::new(self, Some(pinned)),
            _permit: permit,
        })
    }
}

/// Lets the core's other tasks run between two steps, however fast the client reads.
async fn yield_once() {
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
