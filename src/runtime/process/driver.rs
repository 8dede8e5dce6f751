//! The task that takes one core's turns: it polls the engine, and carries out what the engine asks for.

use std::future::poll_fn;
use std::path::Path;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::clock::Doorbell;
use super::mail::{Mail, Report};
use crate::engine::node::{Halt, Output};
use crate::engine::storage::DiskQueue;
use crate::runtime::disk::set_aside::Condemned;
use crate::runtime::disk::{Disk, Finished};
use crate::runtime::peer::Links;
use crate::serve::Service;

const CHORE_INTERVAL: Duration = Duration::from_millis(250);
const STALLED_WRITE: Duration = Duration::from_secs(1);

pub struct Driver<'a> {
    service: Rc<Service>,
    links: Rc<Links>,
    doorbell: &'a Doorbell,
    mail: Mail,
    store: &'a Path,
    disk: Disk,
    finished: Vec<Finished>,
    outputs: Vec<Output>,
    chores_due: Instant,
    /// Since the last chores, the core has served a client, written to disk or lacked a primary.
    has_worked: bool,
    /// When the write that was last logged as stalled began.
    stalled_since: Option<Instant>,
}

impl<'a> Driver<'a> {
    pub fn new(
        service: Rc<Service>,
        links: Rc<Links>,
        doorbell: &'a Doorbell,
        mail: Mail,
        store: &'a Path,
        disk: Disk,
    ) -> Self {
        let chores_due = Instant::now();
        let (finished, outputs) = (Vec::new(), Vec::new());
        Self {
            service,
            links,
            doorbell,
            mail,
            store,
            disk,
            finished,
            outputs,
            chores_due,
            has_worked: true,
            stalled_since: None,
        }
    }

    pub async fn run(mut self) -> ! {
        self.service.set_driver(poll_fn(|context| Poll::Ready(context.waker().clone())).await);
        loop {
            poll_fn(|context| if self.take_turn(context) { Poll::Ready(()) } else { Poll::Pending }).await;
            glommio::executor().yield_task_queue_now().await;
        }
    }

    /// True if there is more to do at once.
    fn take_turn(&mut self, context: &mut Context<'_>) -> bool {
        self.doorbell.answer();
        let Self { service, links, mail, store, disk, finished, outputs, .. } = self;
        disk.poll_completions(context, finished);
        let mut has_submitted = false;
        let has_more = service.poll_engine(
            |core| {
                for Finished { shard, completion, latency } in finished.drain(..) {
                    match completion.queue {
                        DiskQueue::Log => service.metrics().observe_log_write(shard, latency),
                        DiskQueue::Checkpoint => service.metrics().observe_checkpoint_write(latency),
                        DiskQueue::Prepare | DiskQueue::Remove => {}
                    }
                    core.handle_disk(shard, completion);
                }
            },
            outputs,
            |output| match output {
                Output::Send { to, message } => links.send(to, &message),
                Output::Disk { request, .. } => {
                    disk.submit(request);
                    has_submitted = true;
                }
                Output::Members(members) => mail.report(Report::Members(members)),
                Output::Halt(Halt::Stopped) => mail.report(Report::Halted { is_removed: false }),
                Output::Halt(Halt::Removed) => mail.report(Report::Halted { is_removed: true }),
                Output::Halt(Halt::Unsound(why)) => mail.report(Report::Failed(Condemned(why.to_string()).into())),
                Output::Halt(Halt::Storage(error)) => {
                    mail.report(Report::Failed(
                        anyhow::Error::new(error).context(format!("storage failed in {store:?}")),
                    ));
                }
                Output::Replies(_) | Output::PutReplies(_) => unreachable!("the service delivers replies"),
            },
        );
        if has_submitted {
            disk.poll_completions(context, finished);
        }
        if self.service.take_was_called() | has_submitted | has_more || self.service.node().primary().is_none() {
            self.has_worked = true;
            self.doorbell.set_idle(false);
        }
        self.do_chores();
        has_more || !self.finished.is_empty()
    }

    fn do_chores(&mut self) {
        let now = Instant::now();
        if now < self.chores_due {
            return;
        }
        self.chores_due = now + CHORE_INTERVAL;
        self.doorbell.set_idle(!std::mem::take(&mut self.has_worked));
        self.service.flush_metrics(glommio::executor().executor_stats().executor_runtime());
        if let Some((since, shard)) = self.disk.oldest_log_write()
            && now - since > STALLED_WRITE
            && self.stalled_since.replace(since) != Some(since)
        {
            tracing::warn!(shard = shard.0, waited = ?(now - since), directory = &*self.store.to_string_lossy(), "the disk has stalled a log write");
        }
    }
}
