//! Watches, streamed ranges and backups: their flow control, and where each resumes on another connection.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;

use super::connection::SharedResponse;
use super::job::Work;
use super::{ConnectionId, Dispatcher, JobKey};
use crate::api::{self, Event, OpResult, Range, RangeResult, Reply, Response, Revision};
use crate::api::{WatchCreate, WatchNotice, WatchRequest};
use crate::client::{Answer, Error, Result};
use crate::wire::{self, Frame, Kind, STREAM_CREDIT_BYTES};

/// Added at the start of a range or a backup, so that the server need not wait between chunks.
const BULK_CREDIT_BYTES: u32 = 4 << 20;
/// Credit goes back in amounts of at least this. It is below what a stream opens with, so the stream never starves.
const CREDIT_BATCH_BYTES: u32 = STREAM_CREDIT_BYTES / 4;

/// What a stream delivers. It is kept as the request for all that has not yet arrived.
pub(in crate::client) enum Source {
    Watch(WatchCreate),
    Range(Range),
    Backup { may_be_stale: bool },
}

#[derive(Debug, PartialEq)]
pub(in crate::client) enum Item {
    /// A watch's first item, with the revision that its events come after.
    Created(Revision),
    /// The revision that they reach, and events that other watches may share.
    Changes(Revision, Arc<Vec<Event>>),
    /// Whether a watch is stale from here on.
    Stale(bool),
    Chunk(Answer<RangeResult>),
    Data(Bytes),
}

/// What a frame means for its stream.
struct Arrival {
    item: Option<Item>,
    credit: u32,
    /// It shows that a watch has every event up to the server's present.
    has_caught_up: bool,
    is_last: bool,
}

pub(super) struct Stream {
    source: Source,
    /// With the credit that taking each gives back.
    items: VecDeque<(Item, u32)>,
    pub end: Option<Result<()>>,
    owed_bytes: u32,
    has_started: bool,
    /// The events of a watch's responses that were fragments.
    partial: Vec<Event>,
    awaits_progress: bool,
    /// A watch has lost touch, and no progress notice has shown since that it has caught up.
    is_stale: bool,
    notifies_stale: bool,
    /// The keys that a range has delivered in all, and before its present attempt.
    keys: i64,
    keys_earlier: i64,
}

impl Stream {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            items: VecDeque::new(),
            end: None,
            owed_bytes: 0,
            has_started: false,
            partial: Vec::new(),
            awaits_progress: false,
            is_stale: false,
            notifies_stale: false,
            keys: 0,
            keys_earlier: 0,
        }
    }

    pub fn is_watch(&self) -> bool {
        matches!(self.source, Source::Watch(_))
    }

    pub fn reads_keys(&self) -> bool {
        matches!(self.source, Source::Watch(_) | Source::Range(_))
    }

    /// True if that is news for the owner. A change that is undone before it is taken is dropped, which bounds the items.
    pub fn set_stale(&mut self, is_stale: bool) -> bool {
        let is_news = std::mem::replace(&mut self.is_stale, is_stale) != is_stale && self.notifies_stale;
        if is_news && self.items.pop_back_if(|(item, _)| matches!(item, Item::Stale(_))).is_none() {
            self.items.push_back((Item::Stale(is_stale), 0));
        }
        is_news
    }

    fn must_catch_up(&self) -> bool {
        self.is_stale && self.notifies_stale
    }

    pub fn is_resumable(&self) -> bool {
        !(self.has_started && matches!(self.source, Source::Backup { .. }))
    }

    pub fn put_opening(&self, out: &mut Vec<u8>, id: u64) {
        match &self.source {
            Source::Watch(create) => {
                // Notices move a quiet watch's place, so that a compaction doesn't overtake it.
                let create = WatchCreate { progress_notify: true, ..create.clone() };
                wire::put_message(out, Kind::WATCH, id, &WatchRequest::Create(create));
                if self.awaits_progress || self.must_catch_up() {
                    wire::put_message(out, Kind::WATCH, id, &WatchRequest::Progress);
                }
                return;
            }
            Source::Range(range) => wire::put_message(out, Kind::RANGE, id, range),
            Source::Backup { may_be_stale } => {
                wire::put_frame(out, Kind::BACKUP, id, if *may_be_stale { wire::STALE_BACKUP } else { &[] });
            }
        }
        wire::put_frame(out, Kind::CREDIT, id, &BULK_CREDIT_BYTES.to_le_bytes());
    }

    /// Forgets what belonged to the last attempt.
    pub fn rewind(&mut self) {
        self.partial.clear();
        self.owed_bytes = 0;
        self.items.iter_mut().for_each(|(_, credit)| *credit = 0);
        self.keys_earlier = self.keys;
    }

    fn accept_notice(&mut self, response: SharedResponse) -> Result<Option<Item>> {
        let Source::Watch(create) = &mut self.source else { return Ok(None) };
        let (revision, events) = match response.notice {
            WatchNotice::Created => {
                if create.start_revision == Revision(0) {
                    create.start_revision = response.revision.next();
                }
                return Ok((!self.has_started).then(|| Item::Created(create.start_revision.previous())));
            }
            WatchNotice::Events { mut events, fragment } => {
                if fragment || !self.partial.is_empty() {
                    self.partial.append(&mut Arc::unwrap_or_clone(events));
                    events = Arc::new(if fragment { Vec::new() } else { std::mem::take(&mut self.partial) });
                }
                let Some(last) = events.last() else { return Ok(None) };
                (last.kv.mod_revision(), events)
            }
            WatchNotice::Progress => (response.revision, Arc::default()),
            WatchNotice::Refused(error) => return Err(error.into()),
            WatchNotice::Canceled => return Err(api::Error::Stopped.into()),
            WatchNotice::Compacted(revision) => return Err(Error::Compacted(revision)),
        };
        create.start_revision = create.start_revision.max(revision.next());
        let is_wanted = !events.is_empty() || std::mem::take(&mut self.awaits_progress) || create.progress_notify;
        Ok(is_wanted.then_some(Item::Changes(revision, events)))
    }

    fn accept_chunk(&mut self, reply: Reply) -> Result<Item, api::Error> {
        let (Source::Range(range), Response::Kv(OpResult::Range(mut result))) = (&mut self.source, reply.response)
        else {
            return Err(api::Error::Malformed);
        };
        if range.revision <= Revision(0) {
            range.revision = reply.header.revision;
        }
        if result.count > 0 || result.kvs.is_empty() && self.keys_earlier > 0 {
            result.more |= range.count_only && self.keys_earlier > 0 && result.count > 0;
            result.count += self.keys_earlier;
        }
        if let Some(last) = result.kvs.last() {
            let length = result.kvs.len() as i64;
            range.span.key = [last.key(), b"\0"].concat().into();
            range.count_only = range.limit == length;
            range.limit -= length;
            self.keys += length;
        }
        Ok(Item::Chunk(Answer { header: reply.header, result }))
    }
}

impl Dispatcher {
    fn stream(&mut self, key: JobKey) -> &mut Stream {
        let Work::Stream(stream) = &mut self.jobs[key.0].work else { unreachable!("the key is a stream's") };
        stream
    }

    pub(super) fn handle_watch_response(&mut self, id: ConnectionId, frame: &Frame<'_>) -> Result<(), api::Error> {
        let Some(connection) = self.router.get_mut(id) else { return Ok(()) };
        let (response, credit) = connection.decode_watch_response(frame)?;
        let Some(key) = self.job_on(id, frame.id) else { return Ok(()) };
        let Work::Stream(stream) = &mut self.jobs[key.0].work else { return Err(api::Error::Malformed) };
        let Source::Watch(create) = &stream.source else { return Err(api::Error::Malformed) };
        let has_caught_up = match response.notice {
            WatchNotice::Created => create.start_revision > response.revision,
            _ => matches!(response.notice, WatchNotice::Progress),
        };
        match stream.accept_notice(response) {
            Ok(item) => self.deliver(key, Arrival { item, credit: credit as u32, has_caught_up, is_last: false }),
            Err(error) => self.close_watch(key, error),
        }
        Ok(())
    }

    /// A frame of a range or a backup.
    pub(super) fn handle_bulk_frame(&mut self, key: JobKey, frame: &Frame<'_>) -> Result<(), api::Error> {
        let stream = self.stream(key);
        let item = match (frame.kind, &stream.source) {
            (Kind::REPLY, Source::Range(_)) => Some(stream.accept_chunk(frame.decode()?)?),
            (Kind::DATA, Source::Backup { .. }) => Some(Item::Data(frame.shared_body())),
            (Kind::END, Source::Range(_) | Source::Backup { .. }) => None,
            _ => return Err(api::Error::Malformed),
        };
        // Only a range's last chunk has a count. Ending there means that a lost END can't make it resume.
        let is_last = frame.kind == Kind::END || matches!(&item, Some(Item::Chunk(chunk)) if chunk.count > 0);
        self.deliver(key, Arrival { item, credit: frame.body.len() as u32, has_caught_up: false, is_last });
        Ok(())
    }

    #[inline]
    fn deliver(&mut self, key: JobKey, Arrival { item, credit, has_caught_up, is_last }: Arrival) {
        let connection = self.jobs[key.0].connection.and_then(|id| self.router.get_mut(id));
        let is_out_of_touch = connection.expect("the frame came on it").is_out_of_touch;
        let stream = self.stream(key);
        stream.has_started = true;
        let is_stale = is_out_of_touch || stream.is_stale && !has_caught_up;
        let has_news = stream.set_stale(is_stale) || is_last || item.is_some();
        if is_last {
            stream.end = Some(Ok(()));
        }
        match item {
            Some(item) => stream.items.push_back((item, credit)),
            None => self.give_credit(key, credit),
        }
        let job = &mut self.jobs[key.0];
        (job.deadline, job.started, job.refusal) = (None, self.now, None);
        self.woken.extend(job.waker.take_if(|_| has_news));
        if is_last {
            self.detach(key);
        }
    }

    /// The watch is over on this server, whose stream would stay open.
    fn close_watch(&mut self, key: JobKey, error: Error) {
        let job = &self.jobs[key.0];
        if let Some(connection) = job.connection.and_then(|id| self.router.get_mut(id)) {
            wire::put_frame(connection.output(), Kind::CLOSE, job.attempt, &[]);
        }
        if let Error::Refused(error) = error {
            return self.handle_refusal(key, error);
        }
        self.detach(key);
        self.finish(key, Err(error));
    }

    fn give_credit(&mut self, key: JobKey, bytes: u32) {
        let stream = self.stream(key);
        stream.owed_bytes += bytes;
        if stream.owed_bytes >= CREDIT_BATCH_BYTES {
            let owed = std::mem::take(&mut stream.owed_bytes);
            self.send_on_stream(key, |out, id| wire::put_frame(out, Kind::CREDIT, id, &owed.to_le_bytes()));
        }
    }

    fn send_on_stream(&mut self, key: JobKey, put: impl FnOnce(&mut Vec<u8>, u64)) {
        let job = &self.jobs[key.0];
        if let Some(connection) = job.connection.and_then(|id| self.router.get_mut(id)) {
            put(connection.output(), job.attempt);
        }
    }

    pub fn request_progress(&mut self, key: JobKey) {
        self.stream(key).awaits_progress = true;
        self.send_on_stream(key, |out, id| wire::put_message(out, Kind::WATCH, id, &WatchRequest::Progress));
    }

    pub fn notify_stale(&mut self, key: JobKey) {
        let stream = self.stream(key);
        if !std::mem::replace(&mut stream.notifies_stale, true) && std::mem::take(&mut stream.is_stale) {
            stream.set_stale(true);
            self.catch_up(key);
        }
    }

    /// The watch's connection has lost touch with the cluster, or is in touch again.
    pub(super) fn tell_touch(&mut self, key: JobKey, is_out_of_touch: bool) {
        if is_out_of_touch && self.stream(key).set_stale(true) {
            self.woken.extend(self.jobs[key.0].waker.take());
        } else if !is_out_of_touch && self.stream(key).must_catch_up() {
            self.catch_up(key);
        }
    }

    /// A watch that starts above the present gets no progress notice, so it is made anew: its creation shows that case.
    fn catch_up(&mut self, key: JobKey) {
        if self.jobs[key.0].connection.is_some() {
            self.abandon_attempt(key);
            self.retry(key, false);
            self.dispatch();
        }
    }

    /// After an error, every later call gives it again.
    pub fn poll_item(&mut self, key: JobKey, context: &mut Context<'_>) -> Poll<Result<Option<Item>>> {
        let stream = self.stream(key);
        if let Some((item, credit)) = stream.items.pop_front() {
            self.give_credit(key, credit);
            return Poll::Ready(Ok(Some(item)));
        }
        if let Some(end) = stream.end.clone() {
            return Poll::Ready(end.map(|()| None));
        }
        self.jobs[key.0].listen(context);
        Poll::Pending
    }
}
