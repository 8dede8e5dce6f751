//! What a shard remembers of recent writes, so that a retry gets the first result and applies nothing.

use std::collections::VecDeque;

use foldhash::HashMap;
use rkyv::{Archive, Deserialize, Serialize};

use super::overtaken::{ENTRY_BYTES, Overtaken};
use super::{Answer, Mark};
use crate::api::{Error, FirstAttempts, Once, Revision};
use crate::engine::types::Position;

/// The overtaken calls take up to this fraction of what the receipts may, on top of it.
const OVERTAKEN_FRACTION: usize = 8;
const SESSION_BYTES: usize = 256;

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
    /// The attempt must not be applied, and has no result to be given.
    Refused(Error),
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
    pub overtaken: Overtaken,
}

/// The form that a checkpoint stores.
#[derive(Archive, Serialize, Deserialize)]
pub struct SavedReceipts {
    sessions: Vec<(u64, Session)>,
    forgotten: Revision,
}

impl Receipts {
    /// `mark` is that of the attempt, and is asked for only if the call has a receipt.
    #[inline]
    pub fn find(&self, once: &Once, mark: impl FnOnce() -> Mark) -> Earlier<'_> {
        let session = self.sessions.get(&once.session);
        if let Some(session) = session {
            if once.call < session.done_below {
                return Earlier::Refused(Error::ReceiptLapsed);
            }
            if session.calls.back().is_some_and(|last| last.call >= once.call)
                && let Ok(at) = session.calls.binary_search_by_key(&once.call, |kept| kept.call)
            {
                let Kept { position, answer, .. } = &session.calls[at];
                let is_same = answer.mark().is_none_or(|kept| kept.is_of_same_request(mark()));
                return if is_same { Earlier::Applied(*position, answer) } else { Earlier::Refused(Error::CallReused) };
            }
        }
        let forgotten = session.map_or(self.forgotten, |session| session.forgotten);
        match once.retry_since {
            _ if forgotten < Revision::FIRST => Earlier::NeverApplied,
            Some(since) if since <= forgotten => Earlier::Refused(Error::ReceiptLapsed),
            // If the call is new after all, its client sends it again, with the revision that settles the matter.
            None if self.overtaken.may_hold(once.session, once.call) => Earlier::Refused(Error::TimedOut),
            _ => Earlier::NeverApplied,
        }
    }

    /// True only if [`Receipts::find`] would say of each attempt that it was never applied.
    pub fn are_all_new(&self, FirstAttempts { session: id, calls, .. }: &FirstAttempts) -> bool {
        let session = self.sessions.get(id);
        let is_past = |session: &Session, first: u64| {
            first >= session.done_below && session.calls.back().is_none_or(|last| last.call < first)
        };
        let has_forgotten = session.map_or(self.forgotten, |session| session.forgotten) >= Revision::FIRST;
        session.zip(calls.first()).is_none_or(|(session, first)| is_past(session, *first))
            && !(has_forgotten && calls.iter().any(|call| self.overtaken.may_hold(*id, *call)))
    }

    /// Keeps the receipt, and forgets the longest idle sessions if all of them take more than `bytes_max`.
    pub fn keep(&mut self, position: Position, receipt: Receipt, bytes_max: usize) {
        if receipt.answer.mark().is_some_and(Mark::is_retry) {
            self.overtaken.insert(receipt.session, receipt.call, bytes_max / OVERTAKEN_FRACTION / ENTRY_BYTES);
        }
        let session = self.sessions.entry(receipt.session).or_insert_with(|| {
            self.size_bytes += SESSION_BYTES;
            Session { done_below: 0, forgotten: self.forgotten, last_write: position, calls: VecDeque::new() }
        });
        session.last_write = position;
        session.done_below = session.done_below.max(receipt.done_below);
        while let Some(done) = session.calls.pop_front_if(|kept| kept.call < session.done_below) {
            self.size_bytes -= done.size_bytes();
        }
        let mut keep = |kept: Kept| {
            self.size_bytes += kept.size_bytes();
            if session.calls.back().is_none_or(|last| last.call < kept.call) {
                session.calls.push_back(kept);
            } else {
                session.calls.insert(session.calls.partition_point(|other| other.call < kept.call), kept);
            }
        };
        match receipt.answer {
            Answer::Puts(puts) => {
                for (later, (call, mark)) in (0..puts.len() as i64).rev().zip(puts) {
                    let position =
                        Position { revision: Revision(position.revision.0.saturating_sub(later)), ..position };
                    keep(Kept { call, position, answer: Answer::MarkedPut(mark) });
                }
            }
            answer => keep(Kept { call: receipt.call, position, answer }),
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
        let mut copy = Self { sessions: self.sessions.clone(), overtaken: Overtaken::default(), ..*self };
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
        Self {
            sessions: saved.sessions.into_iter().collect(),
            forgotten: saved.forgotten,
            size_bytes,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::types::Seq;

    const LAPSED: Earlier = Earlier::Refused(Error::ReceiptLapsed);

    fn mark(is_retry: bool) -> Mark {
        Mark::of_put(b"k", b"v", is_retry)
    }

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
        assert_eq!(receipts.find(&retry(9, 1, 0), || mark(false)), Earlier::Applied(at(2), &Answer::PlainPut));
        assert_eq!(Receipts::from(receipts.save(at(1))).find(&retry(9, 1, 0), || mark(false)), Earlier::NeverApplied);
        assert_eq!(
            Receipts::from(receipts.save(at(1))).find(&retry(9, 2, 0), || mark(false)),
            receipts.find(&retry(9, 2, 0), || mark(false))
        );
        keep(&mut receipts, 3, 9, 3, 3);
        assert_eq!(receipts.find(&retry(9, 2, 0), || mark(false)), LAPSED);
    }

    #[test]
    fn a_late_first_attempt_is_refused_once_large_results_have_pushed_its_receipt_out() {
        let mut receipts = Receipts::default();
        keep(&mut receipts, 1, 9, 1, 0);
        let answer = Answer::Encoded(vec![0; 5000].into());
        receipts.keep(at(2), Receipt { session: 8, call: 1, done_below: 0, answer }, 4096);
        assert_eq!(receipts.find(&Once { retry_since: None, ..retry(9, 1, 0) }, || mark(false)), LAPSED);
        assert_eq!(receipts.find(&retry(9, 2, 0), || mark(false)), Earlier::NeverApplied);
    }

    #[test]
    fn a_late_first_attempt_is_never_applied_however_many_sessions_have_come_since() {
        let mut receipts = Receipts::default();
        for session in 1..=1000 {
            let answer = Answer::MarkedPut(mark(true));
            receipts.keep(at(session), Receipt { session, call: session % 7, done_below: 0, answer }, 4096);
        }
        let mut restarted = Receipts::from(receipts.save(at(1000)));
        restarted.overtaken = receipts.overtaken.save().unwrap().into();
        let first =
            |session, call| restarted.find(&Once { retry_since: None, ..retry(session, call, 0) }, || mark(false));
        assert!((1..=1000).all(|session| first(session, session % 7) != Earlier::NeverApplied));
        assert!((1..=1000).all(|session| first(session, 7) == Earlier::NeverApplied), "later calls are not held up");
        assert!((2000..3000).filter(|session| first(*session, 1) != Earlier::NeverApplied).count() < 30);
    }

    #[test]
    fn another_request_under_a_used_number_is_refused() {
        let (mut receipts, answer) = (Receipts::default(), Answer::MarkedPut(mark(false)));
        receipts.keep(at(1), Receipt { session: 9, call: 1, done_below: 0, answer: answer.clone() }, 4096);
        assert_eq!(receipts.find(&retry(9, 1, 0), || mark(true)), Earlier::Applied(at(1), &answer));
        for other in [Mark::of_put(b"k", b"w", true), Mark::of_put(b"kv", b"", false)] {
            assert_eq!(receipts.find(&retry(9, 1, 0), || other), Earlier::Refused(Error::CallReused));
        }
    }

    #[test]
    fn a_full_table_forgets_idle_sessions_and_says_so() {
        let mut receipts = Receipts::default();
        (1..=100).for_each(|seq| keep(&mut receipts, seq, seq, 1, 0));
        assert!(receipts.size_bytes <= 4096);
        assert_eq!(receipts.find(&retry(1, 1, 0), || mark(false)), LAPSED);
        keep(&mut receipts, 101, 1, 2, 0);
        assert_eq!(receipts.find(&retry(1, 1, 0), || mark(false)), LAPSED, "coming back doesn't restore what was lost");
        assert_eq!(receipts.find(&retry(200, 1, 101), || mark(false)), Earlier::NeverApplied);
        assert!(matches!(receipts.find(&retry(100, 1, 0), || mark(false)), Earlier::Applied(..)));
    }
}
