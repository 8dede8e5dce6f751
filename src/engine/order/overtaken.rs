//! The calls whose retry came before their first attempt, which may therefore still be on its way.
//!
//! A first attempt names no revision, so once its session is forgotten only this can tell it from a new call. Nothing
//! here is ever dropped. It only grows vaguer, and a new call that it suspects costs its client one retry.

use foldhash::HashMap;
use rkyv::{Archive, Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// What an entry of `sessions` takes.
pub(super) const ENTRY_BYTES: usize = 32;

#[derive(Default)]
pub struct Overtaken {
    /// Each session's highest overtaken call.
    sessions: HashMap<u64, u64>,
    /// The same for the sessions that found no room there, by bucket.
    buckets: HashMap<u16, u64>,
}

/// The form that a checkpoint stores.
#[derive(Archive, Serialize, Deserialize)]
pub struct SavedOvertaken {
    sessions: Vec<(u64, u64)>,
    buckets: Vec<(u16, u64)>,
}

fn bucket_of(session: u64) -> u16 {
    xxh3_64(&session.to_le_bytes()) as u16
}

fn raise(highest: &mut u64, call: u64) {
    *highest = call.max(*highest);
}

impl Overtaken {
    #[inline]
    pub(super) fn may_hold(&self, session: u64, call: u64) -> bool {
        let covers = |highest: Option<&u64>| highest.is_some_and(|highest| call <= *highest);
        covers(self.sessions.get(&session)) || !self.buckets.is_empty() && covers(self.buckets.get(&bucket_of(session)))
    }

    pub(super) fn insert(&mut self, session: u64, call: u64, sessions_max: usize) {
        raise(self.sessions.entry(session).or_default(), call);
        if self.sessions.len() > sessions_max {
            // The lowest numbers cast suspicion on the fewest calls of other sessions.
            let mut by_call: Vec<_> = self.sessions.iter().map(|(session, call)| (*call, *session)).collect();
            for &(call, session) in &*by_call.select_nth_unstable(sessions_max / 2).0 {
                self.sessions.remove(&session);
                raise(self.buckets.entry(bucket_of(session)).or_default(), call);
            }
        }
    }

    /// `None` if there is nothing to save.
    pub fn save(&self) -> Option<SavedOvertaken> {
        (!self.sessions.is_empty()).then(|| SavedOvertaken {
            sessions: itertools::sorted(self.sessions.clone()).collect(),
            buckets: itertools::sorted(self.buckets.clone()).collect(),
        })
    }
}

impl From<SavedOvertaken> for Overtaken {
    fn from(saved: SavedOvertaken) -> Self {
        Self { sessions: saved.sessions.into_iter().collect(), buckets: saved.buckets.into_iter().collect() }
    }
}
