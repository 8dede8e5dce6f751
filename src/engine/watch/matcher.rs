//! The node's one pass over new changes. Each is read from its shard and matched once, by whichever core gets here
//! first, and its events are posted to the cores that have watchers for them.
//!
//! No core follows the frontier for this: the one that has just moved it is awake, and takes the step.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::audience::{Audience, GroupKey, Interest};
use super::event::SharedBatch;
use super::feed::{Feed, Lost, Reading};
use crate::api::Revision;
use crate::engine::account::Account;
use crate::engine::mvcc::Replica;
use crate::engine::sync::{AtomicI64, AtomicU64, Mutex};

/// The cursor while nobody watches.
const UNWATCHED: i64 = i64::MAX;

/// A step locks every shard and may wake every core, so it does more work where there are more of them: up to this
/// many times more, which keeps it short.
const STEP_GROWTH_MAX: usize = 4;

/// What a core is sent.
#[derive(Clone)]
pub(super) enum Parcel {
    Events(GroupKey, Arc<SharedBatch>),
    /// A snapshot has replaced the history from `from` up to `mark` before it was read.
    Gap {
        from: Revision,
        mark: Revision,
    },
    /// The parcels before this one hold every event up to this revision.
    Complete(Revision),
}

pub struct Matcher {
    state: Mutex<State>,
    /// Every change up to here has been matched and posted.
    cursor: AtomicI64,
    /// The cores that have parcels to collect, a bit each. No step is taken until they have, so parcels never pile up,
    /// and batches grow while the watchers are the slower side.
    posted_to: AtomicU64,
    /// The cores to wake when the cursor next moves.
    awaiting: AtomicU64,
    wake: Box<dyn Fn(usize) + Send + Sync>,
}

struct State {
    feed: Feed,
    audience: Audience,
    /// The groups have gathered whole revisions, and some have yet to be posted.
    is_posting: bool,
    /// By core.
    inboxes: Vec<VecDeque<Parcel>>,
}

fn cores_in(mask: u64) -> impl Iterator<Item = usize> {
    let masks = std::iter::successors(Some(mask), |&mask| Some(mask & mask.wrapping_sub(1)));
    masks.take_while(|&mask| mask != 0).map(|mask| mask.trailing_zeros() as usize)
}

impl Matcher {
    /// `wake` has a core pump its hub soon.
    pub fn new(core_count: usize, wake: impl Fn(usize) + Send + Sync + 'static) -> Arc<Self> {
        let (feed, inboxes) = (Feed::after(Revision(0)), vec![VecDeque::new(); core_count]);
        Arc::new(Self {
            state: Mutex::new(State { feed, audience: Audience::default(), is_posting: false, inboxes }),
            cursor: AtomicI64::new(UNWATCHED),
            posted_to: AtomicU64::new(0),
            awaiting: AtomicU64::new(0),
            wake: Box::new(wake),
        })
    }

    /// History must be kept from here on. `None` if nobody watches.
    pub fn cursor(&self) -> Option<Revision> {
        Some(self.cursor.load(SeqCst)).filter(|&cursor| cursor != UNWATCHED).map(Revision)
    }

    /// From now on the core is posted the events of `interest` above the revision returned.
    pub(super) fn subscribe(
        &self,
        core: usize,
        interest: &Interest,
        present: Revision,
        rng: &mut fastrand::Rng,
    ) -> (GroupKey, Revision) {
        let state = &mut *self.state.lock();
        if state.audience.groups.is_empty() {
            state.feed = Feed::after(present.max(state.feed.begun()));
            state.is_posting = false;
            state.audience.gathering.clear();
            self.cursor.store(state.feed.complete().0, SeqCst);
        }
        (state.audience.join(interest, core, rng), state.feed.begun())
    }

    pub(super) fn unsubscribe(&self, core: usize, group: GroupKey) {
        let audience = &mut self.state.lock().audience;
        audience.leave(group, core);
        if audience.groups.is_empty() {
            self.cursor.store(UNWATCHED, SeqCst);
        }
    }

    pub(super) fn has_parcels_for(&self, core: usize) -> bool {
        self.posted_to.load(SeqCst) & 1 << core != 0
    }

    /// Moves the core's parcels to `parcels`, once it has delivered all of those.
    pub(super) fn collect(&self, core: usize, parcels: &mut VecDeque<Parcel>) {
        if parcels.is_empty() && self.has_parcels_for(core) {
            let mut state = self.state.lock();
            std::mem::swap(&mut state.inboxes[core], parcels);
            parcels.extend(self.cursor().map(Parcel::Complete));
            self.posted_to.fetch_and(!(1 << core), SeqCst);
        }
    }

    pub(super) fn wake_on_move(&self, core: usize) {
        self.awaiting.fetch_or(1 << core, SeqCst);
    }

    /// True if a step can be taken now. Whoever holds the lock or has parcels to collect asks again afterwards, so no
    /// change is left unmatched.
    pub(super) fn is_due(&self, replica: &impl Replica) -> bool {
        let Some(cursor) = self.cursor() else { return false };
        // Pairs with itself on another core: one has moved the frontier, and the other has let go of the lock.
        fence(SeqCst);
        replica.present().is_some_and(|present| cursor < present)
            && self.posted_to.load(SeqCst) == 0
            && !self.state.is_locked()
    }

    /// Does a step of matching and one of posting, unless another core is doing so.
    pub(super) fn step(&self, core: usize, replica: &impl Replica, account: &Arc<Account>, work_max: usize) {
        let Some(mut state) = self.is_due(replica).then(|| self.state.try_lock()).flatten() else { return };
        let Some(present) = replica.present().filter(|_| !state.audience.groups.is_empty()) else { return };
        let work_max = work_max * state.inboxes.len().min(STEP_GROWTH_MAX);
        let mut woken = if state.is_posting { 0 } else { state.read(replica, present, work_max) };
        if state.is_posting {
            woken |= state.post(account, work_max);
        }
        // Before the cursor moves, so that a core that sees it move also sees its parcels.
        if woken != 0 {
            self.posted_to.fetch_or(woken, SeqCst);
        }
        if !state.is_posting {
            self.cursor.store(state.feed.complete().0, SeqCst);
            if self.awaiting.load(SeqCst) != 0 {
                woken |= self.awaiting.swap(0, SeqCst);
            }
        }
        drop(state);
        cores_in(woken & !(1 << core)).for_each(&self.wake);
    }
}

/// Both return the cores that they posted to.
impl State {
    fn read(&mut self, replica: &impl Replica, present: Revision, work_max: usize) -> u64 {
        // The node keeps the history that the feed has yet to read, so a compaction costs live watchers nothing.
        let reading = Reading { span: None, present, compacted: Revision(0), work_max };
        match self.feed.read(replica, reading, |kv| self.audience.wants(kv)) {
            Ok(haul) => {
                self.is_posting = self.feed.hand_out(haul, |event| self.audience.gather(event));
                0
            }
            Err(Lost(mark)) => {
                let gap = Parcel::Gap { from: self.feed.complete().next(), mark };
                self.feed = Feed::after(mark.previous());
                while self.audience.take_gathered().is_some() {}
                self.inboxes.iter_mut().for_each(|inbox| inbox.push_back(gap.clone()));
                u64::MAX >> (u64::BITS as usize - self.inboxes.len())
            }
        }
    }

    fn post(&mut self, account: &Arc<Account>, work_max: usize) -> u64 {
        let mut posted_to = 0;
        for _ in 0..work_max {
            let Some((group, cores, gathered)) = self.audience.take_gathered() else { break };
            let batch = gathered.seal(account);
            cores_in(cores).for_each(|core| self.inboxes[core].push_back(Parcel::Events(group, batch.clone())));
            posted_to |= cores;
        }
        self.is_posting = !self.audience.gathering.is_empty();
        posted_to
    }
}
