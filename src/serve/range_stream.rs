//! A range of any size, read page by page at one revision.

use std::collections::VecDeque;
use std::rc::Rc;

use futures::Stream;

use super::Service;
use super::pin::StreamPin;
use crate::api::{
    Error, Header, KeyValue, Op, OpResult, Range, RangeResult, Request, Response, SortOrder, SortTarget, Span,
};
use crate::engine::node::Call;
use crate::engine::types::Caller;

/// A page shares its keys and values with the store, so it takes little memory whatever their size.
const PAGE_KEYS: i64 = 4096;
const CHUNK_BYTES: usize = 1 << 20;
/// About what a protocol adds to each key and value.
const KEY_OVERHEAD_BYTES: usize = 48;

impl Service {
    /// Chunks of about 1 MiB, all with one header. Only the last has `count` and `more`.
    pub fn range_stream(
        self: &Rc<Self>,
        caller: Caller,
        range: Range,
    ) -> impl Stream<Item = Result<(Header, RangeResult), Error>> + use<> {
        let keys_wanted = if range.limit > 0 { range.limit } else { i64::MAX };
        let pages = Pages {
            service: self.clone(),
            caller,
            span: range.span.clone(),
            range,
            keys_wanted,
            page_keys: PAGE_KEYS,
            first: None,
            pin: None,
            page: VecDeque::new(),
            has_more: true,
        };
        futures::stream::try_unfold(Some(pages), async |pages| {
            let Some(mut pages) = pages else { return Ok(None) };
            let chunk = pages.next_chunk().await?;
            Ok(Some((chunk, (!pages.is_finished()).then_some(pages))))
        })
    }
}

struct Pages {
    service: Rc<Service>,
    caller: Caller,
    span: Span,
    /// What is left to read.
    range: Range,
    keys_wanted: i64,
    /// Falls when a page of large values is more than the store returns at once.
    page_keys: i64,
    /// The header and the count that came with the first page.
    first: Option<(Header, i64)>,
    pin: Option<Rc<StreamPin>>,
    page: VecDeque<KeyValue>,
    has_more: bool,
}

impl Pages {
    fn is_finished(&self) -> bool {
        self.page.is_empty() && (!self.has_more || self.keys_wanted == 0)
    }

    async fn next_chunk(&mut self) -> Result<(Header, RangeResult), Error> {
        if self.page.is_empty() {
            self.read_page().await?;
        }
        self.service.node().authorize_reader(&self.caller.held(), &self.span)?;
        self.pin.iter().for_each(|pin| pin.note_progress());
        let (mut chunk, mut chunk_bytes) = (RangeResult::default(), 0);
        while let Some(kv) = self.page.pop_front_if(|_| chunk_bytes < CHUNK_BYTES) {
            chunk_bytes += kv.key().len() + kv.value().len() + KEY_OVERHEAD_BYTES;
            chunk.kvs.push(kv);
        }
        let (header, count) = self.first.expect("a page has been read");
        if self.is_finished() {
            (chunk.count, chunk.more) = (count, self.has_more);
        }
        Ok((header, chunk))
    }

    async fn read_page(&mut self) -> Result<(), Error> {
        let range = &mut self.range;
        let bounds =
            [range.min_mod_revision, range.max_mod_revision, range.min_create_revision, range.max_create_revision];
        if range.sort_target != SortTarget::Key
            || range.sort_order == SortOrder::Descend
            || bounds.iter().any(|bound| bound.0 != 0)
        {
            return Err(Error::Unsupported);
        }
        let pinned = self.first.is_none().then(|| self.service.node().pin()).flatten();
        let reply = loop {
            let request =
                Request::Kv(Op::Range(Range { limit: self.keys_wanted.min(self.page_keys), ..range.clone() }));
            // Only the server's own reads may use the history that the pin keeps. Each chunk is authorized as it leaves.
            let caller = if self.first.is_none() { self.caller.clone() } else { Caller::Internal };
            match self.service.call(Call { request, caller, once: None }).await {
                Err(Error::ResponseTooLarge) if self.page_keys > 1 => self.page_keys /= 2,
                outcome => break outcome?,
            }
        };
        let Response::Kv(OpResult::Range(page)) = reply.response else {
            unreachable!("a range is answered by a range")
        };
        if self.first.is_none() {
            self.first = Some((reply.header, page.count));
            self.pin = page.more.then(|| StreamPin::new(&self.service, pinned));
            range.revision = if range.revision.0 > 0 { range.revision } else { reply.header.revision };
            (range.min_revision, range.serializable) = (range.revision, true);
        }
        if let Some(last) = page.kvs.last() {
            range.span.key = [last.key(), b"\0"].concat().into();
        }
        self.keys_wanted -= page.kvs.len() as i64;
        (self.page, self.has_more) = (page.kvs.into(), page.more);
        Ok(())
    }
}
