//! The watchers that run beside the requests.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::anyhow;
use flotilla::api::{LeaseId, Revision, Span, WatchCreate};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;

use super::Workload;
use crate::backend::{Change, Connection, Observer};
use crate::clock::now_ns;
use crate::keys::numbered;
use crate::options::Kind;
use crate::recorder::Recorder;
use crate::tally::Operation;
use crate::worker::Share;

const CREATES_IN_FLIGHT: usize = 64;

/// What the requests and the watchers of one thread share.
pub struct Local {
    pub recorder: Recorder,
    /// The numbers of the keys whose inserts were acknowledged here, latest first, and no more than `--keys`.
    pub(super) inserted: RefCell<VecDeque<usize>>,
    pub(super) granted: RefCell<Vec<LeaseId>>,
    /// How many watchers here get every write, and the events that they have had.
    audience: u64,
    delivered: Cell<u64>,
    /// Writers, in order, each with the value of `delivered` that it waits for.
    writers: RefCell<VecDeque<(u64, oneshot::Sender<()>)>>,
}

impl Local {
    /// Waits until the watchers here have had as many events as `writes` writes cause. That closes the loop over
    /// delivery: writers that only waited for their replies would leave the watchers ever further behind.
    pub async fn wait_for_events(&self, writes: u64) {
        let wanted = writes * self.audience;
        if self.delivered.get() < wanted {
            let (sender, receiver) = oneshot::channel();
            self.writers.borrow_mut().push_back((wanted, sender));
            receiver.await.expect("the sender is kept until it is used");
        }
    }

    fn deliver(&self) {
        let delivered = self.delivered.get() + 1;
        self.delivered.set(delivered);
        if let Some((_, writer)) = self.writers.borrow_mut().pop_front_if(|(wanted, _)| *wanted <= delivered) {
            // The writer may have timed out.
            let _ = writer.send(());
        }
    }
}

struct Watcher {
    local: Rc<Local>,
    /// Events are the workload's operations, and their values start with the time of the write.
    is_timed: bool,
    revision: Revision,
}

impl Observer for Watcher {
    fn observe(&mut self, now_ns: u64, change: Change<'_>) {
        let recorder = &self.local.recorder;
        if change.revision <= self.revision {
            let error = anyhow!("an event at revision {} followed one at {}", change.revision, self.revision);
            recorder.fail(Operation::Event, &error, now_ns);
        }
        self.revision = change.revision;
        match change.value.first_chunk().filter(|_| self.is_timed) {
            Some(&stamp) => {
                recorder.succeed(Operation::Event, u64::from_le_bytes(stamp), now_ns);
                self.local.deliver();
            }
            None => recorder.count_event(),
        }
    }

    fn fail(&mut self, error: &anyhow::Error) {
        self.local.recorder.fail(Operation::Event, error, now_ns());
    }
}

struct Deaf;

impl Observer for Deaf {
    fn observe(&mut self, _: u64, _: Change<'_>) {}

    fn fail(&mut self, _: &anyhow::Error) {}
}

impl Workload {
    fn watch_everything(&self) -> WatchCreate {
        WatchCreate { span: Span::prefix(self.options.data.prefix.clone()), ..WatchCreate::default() }
    }

    /// Opens this thread's share of the watchers.
    pub async fn attach<C: Connection>(
        &self,
        connections: &[C],
        share: Share,
        recorder: Recorder,
    ) -> anyhow::Result<Rc<Local>> {
        let (kind, shape) = (self.options.workload, &self.options.shape);
        let audience = share.of(if kind == Kind::Watch { shape.watchers } else { 0 });
        let local = Rc::new(Local {
            recorder,
            inserted: RefCell::default(),
            granted: RefCell::default(),
            audience: audience.len() as u64,
            delivered: Cell::default(),
            writers: RefCell::default(),
        });
        let resources = share.of(if kind == Kind::Kubernetes { self.keys.prefixes().len() } else { 0 }).map(|index| {
            let span = Span::prefix(self.keys.prefixes()[index].clone());
            WatchCreate { span, prev_kv: true, progress_notify: true, ..WatchCreate::default() }
        });
        // Each lies just after a written key, so that telling them apart takes a real search.
        let idle = share.of(shape.idle_watchers).map(|number| {
            let key = [&numbered(self.options.data.prefix.as_bytes(), number)[..], b"/idle"].concat();
            let span = if number % 2 == 0 { Span::key(key) } else { Span::prefix(key) };
            WatchCreate { span, ..WatchCreate::default() }
        });
        let creates = audience.map(|_| self.watch_everything()).chain(resources).chain(idle);
        let is_timed = kind == Kind::Watch;
        let watches = creates.zip(connections.iter().cycle()).map(|(create, connection)| {
            connection.watch(create, Box::new(Watcher { local: Rc::clone(&local), is_timed, revision: Revision(0) }))
        });
        stream::iter(watches).buffer_unordered(CREATES_IN_FLIGHT).try_collect::<()>().await?;
        Ok(local)
    }

    /// Takes over the leases that a thread has been granted.
    pub fn detach(&self, local: &Local) {
        self.granted.lock().append(&mut local.granted.borrow_mut());
    }

    pub async fn open_stalled_watchers(&self, connection: &impl Connection) -> anyhow::Result<()> {
        for _ in 0..self.options.shape.stalled_watchers {
            connection.watch(self.watch_everything(), Box::new(Deaf)).await?;
        }
        Ok(())
    }
}
