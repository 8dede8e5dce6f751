//! What a shard remembers of recent writes, so that a retry gets the first result and applies nothing.

use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::HashMap;
use rkyv::{Archive, Deserialize, Serialize};

use crate::api::{Error, Once, OpResult, PutResult, Response, Revision};
use crate::engine::types::{Encode, Position, decode};

const ANSWER_BYTES_MAX: usize = 2 << 20;
const SESSION_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Answer {
    /// The commonest result, which needs no bytes.
    PlainPut,
    Encoded(Bytes),
    TooLargeToKeep,
}

impl Answer {
    pub fn of(result: &Result<Response, Error>) -> Self {
        match result {
            Ok(Response::Kv(OpResult::Put(PutResult { prev_kv: None }))) => Self::PlainPut,
            Ok(response) if response.size_bytes() > ANSWER_BYTES_MAX => Self::TooLargeToKeep,
            _ => Self::Encoded(result.encode().into()),
        }
    }

    pub fn to_result(&self) -> Result<Response, Error> {
        match self {
            Self::PlainPut => Ok(Response::Kv(OpResult::Put(PutResult::default()))),
            Self::Encoded(bytes) => decode(bytes).unwrap_or(Err(Error::ReceiptLapsed)),
            Self::TooLargeToKeep => Err(Error::ReceiptLapsed),
        }
    }

    pub fn size_bytes(&self) -> usize {
        if let Self::Encoded(bytes) = self { bytes.len() } else { 0 }
    }
}

/// The part of a record that names the write and keeps its result.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct Receipt {
    pub session: u64,
    pub call: u64,
    pub done_below: u64,
    pub answer: Answer,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Earlier<'a> {
    NeverApplied,
    Applied(Position, &'a Answer),
    Forgotten,
}

#[derive(Clone, Archive, Serialize, Deserialize)]
struct Kept {
    call: u64,
    position: Position,
    answer: Answer,
}

impl Kept {
    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.answer.size_bytes()
    }
}

#[derive(Clone, Archive, Serialize, Deserialize)]
struct Session {
    done_below: u64,
    /// An earlier life of this session may have lost receipts up to this revision.
    forgotten: Revision,
    last_write: Position,
    /// In call order.
    calls: VecDeque<Kept>,
}

impl Session {
    fn size_bytes(&self) -> usize {
        SESSION_BYTES + self.calls.iter().map(Kept::size_bytes).sum::<usize>()
    }
}

/// Replicas need not forget the same sessions: each knows how far it has forgotten, and says so.
#[derive(Default)]
pub struct Receipts {
    sessions: HashMap<u64, Session>,
    forgotten: Revision,
    size_bytes: usize,
}

/// The form that a checkpoint stores.
#[derive(Archive, Serialize, Deserialize)]
pub struct SavedReceipts {
    sessions: Vec<(u64, Session)>,
    forgotten: Revision,
}

impl Receipts {
    pub fn find(&self, once: &Once) -> Earlier<'_> {
        let session = self.sessions.get(&once.session);
        if let Some(session) = session {
            if once.call < session.done_below {
                return Earlier::Forgotten;
            }
            if session.calls.back().is_some_and(|last| last.call >= once.call)
                && let Ok(at) = session.calls.binary_search_by_key(&once.call, |kept| kept.call)
            {
                return Earlier::Applied(session.calls[at].position, &session.calls[at].answer);
            }
        }
        let forgotten = session.map_or(self.forgotten, |session| session.forgotten);
        let may_be_lost = forgotten >= Revision::FIRST && once.retry_since.is_some_and(|since| since <= forgotten);
        if may_be_lost { Earlier::Forgotten } else { Earlier::NeverApplied }
    }

    /// Keeps the receipt, and forgets the longest idle sessions if all of them take more than `bytes_max`.
    pub fn keep(&mut self, position: Position, receipt: Receipt, bytes_max: usize) {
        let session = self.sessions.entry(receipt.session).or_insert_with(|| {
            self.size_bytes += SESSION_BYTES;
            Session { done_below: 0, forgotten: self.forgotten, last_write: position, calls: VecDeque::new() }
        });
        session.last_write = position;
        session.done_below = session.done_below.max(receipt.done_below);
        while let Some(done) = session.calls.pop_front_if(|kept| kept.call < session.done_below) {
            self.size_bytes -= done.size_bytes();
        }
        let kept = Kept { call: receipt.call, position, answer: receipt.answer };
        self.size_bytes += kept.size_bytes();
        if session.calls.back().is_none_or(|last| last.call < kept.call) {
            session.calls.push_back(kept);
        } else {
            session.calls.insert(session.calls.partition_point(|other| other.call < kept.call), kept);
        }
        if self.size_bytes > bytes_max {
            self.forget_down_to(bytes_max / 2);
        }
    }

    fn forget_down_to(&mut self, bytes_max: usize) {
        let mut by_age: Vec<_> = self.sessions.iter().map(|(id, session)| (session.last_write, *id)).collect();
        by_age.sort_unstable();
        // A session's results go before the session does, so that a first attempt still on its way is refused too.
        for (last_write, id) in by_age {
            if self.size_bytes <= bytes_max {
                break;
            }
            let mut session = self.sessions.remove(&id).expect("the session was just listed");
            self.size_bytes -= session.size_bytes();
            if self.sessions.len() * SESSION_BYTES >= bytes_max / 2 {
                self.forgotten = self.forgotten.max(last_write.revision);
                continue;
            }
            let after_last = std::mem::take(&mut session.calls).back().map(|last| last.call.saturating_add(1));
            session.done_below = session.done_below.max(after_last.unwrap_or(0));
            self.size_bytes += session.size_bytes();
            self.sessions.insert(id, session);
        }
    }

    pub fn undo_above(&mut self, kept: Position) {
        for session in self.sessions.values_mut().filter(|session| session.last_write > kept) {
            self.size_bytes -= session.size_bytes();
            session.calls.retain(|call| call.position <= kept);
            session.last_write = kept;
            self.size_bytes += session.size_bytes();
        }
    }

    pub fn save(&self, position: Position) -> SavedReceipts {
        let mut copy = Self { sessions: self.sessions.clone(), ..*self };
        copy.undo_above(position);
        let mut sessions: Vec<_> = copy.sessions.into_iter().collect();
        sessions.sort_unstable_by_key(|(id, _)| *id);
        SavedReceipts { sessions, forgotten: self.forgotten }
    }

    /// A table for a store whose writes up to `revision` left no receipts here, such as a restored one.
    pub fn forgotten_through(revision: Revision) -> Self {
        Self { forgotten: revision, ..Self::default() }
    }
}

impl From<SavedReceipts> for Receipts {
    fn from(saved: SavedReceipts) -> Self {
        let size_bytes = saved.sessions.iter().map(|(_, session)| session.size_bytes()).sum();
        Self { sessions: saved.sessions.into_iter().collect(), forgotten: saved.forgotten, size_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::types::Seq;

    fn at(seq: u64) -> Position {
        Position { seq: Seq(seq), revision: Revision(seq as i64) }
    }

    fn keep(receipts: &mut Receipts, seq: u64, session: u64, call: u64, done_below: u64) {
        receipts.keep(at(seq), Receipt { session, call, done_below, answer: Answer::PlainPut }, 4096);
    }

    fn retry(session: u64, call: u64, since: i64) -> Once {
        Once { session, call, done_below: 0, retry_since: Some(Revision(since)) }
    }

    #[test]
    fn a_retry_finds_its_receipt_until_it_is_undone_or_done_with() {
        let mut receipts = Receipts::default();
        keep(&mut receipts, 1, 9, 2, 0);
        keep(&mut receipts, 2, 9, 1, 0);
        assert_eq!(receipts.find(&retry(9, 1, 0)), Earlier::Applied(at(2), &Answer::PlainPut));
        assert_eq!(Receipts::from(receipts.save(at(1))).find(&retry(9, 1, 0)), Earlier::NeverApplied);
        assert_eq!(Receipts::from(receipts.save(at(1))).find(&retry(9, 2, 0)), receipts.find(&retry(9, 2, 0)));
        keep(&mut receipts, 3, 9, 3, 3);
        assert_eq!(receipts.find(&retry(9, 2, 0)), Earlier::Forgotten);
    }

    #[test]
    fn a_late_first_attempt_is_refused_once_large_results_have_pushed_its_receipt_out() {
        let mut receipts = Receipts::default();
        keep(&mut receipts, 1, 9, 1, 0);
        let answer = Answer::Encoded(vec![0; 5000].into());
        receipts.keep(at(2), Receipt { session: 8, call: 1, done_below: 0, answer }, 4096);
        assert_eq!(receipts.find(&Once { retry_since: None, ..retry(9, 1, 0) }), Earlier::Forgotten);
        assert_eq!(receipts.find(&retry(9, 2, 0)), Earlier::NeverApplied);
    }

    #[test]
    fn a_full_table_forgets_idle_sessions_and_says_so() {
        let mut receipts = Receipts::default();
        (1..=100).for_each(|seq| keep(&mut receipts, seq, seq, 1, 0));
        assert!(receipts.size_bytes <= 4096);
        assert_eq!(receipts.find(&retry(1, 1, 0)), Earlier::Forgotten);
        keep(&mut receipts, 101, 1, 2, 0);
        assert_eq!(receipts.find(&retry(1, 1, 0)), Earlier::Forgotten, "coming back doesn't restore what was lost");
        assert_eq!(receipts.find(&retry(200, 1, 101)), Earlier::NeverApplied);
        assert!(matches!(receipts.find(&retry(100, 1, 0)), Earlier::Applied(..)));
    }
}
