//! The revision index: a partition's changes in order, each linked to the earlier changes of its key.
//!
//! A change holds the version that it replaced. So a key's state at a past revision is found in its first change
//! after that revision, an event has its previous value at hand, and discarding history is dropping the oldest changes.

use std::collections::VecDeque;

use super::Garbage;
use super::budget::meter;
use crate::api::{KeyValue, Revision};
use crate::prefetch::prefetch;

/// Changes are kept in pages of this many, so that growing never copies them.
const PAGE_CHANGES: u64 = 1024;

/// So many leaps may be unfinished, which gives the memory that each needs the time to arrive.
const SHORT_LEAPS_MAX: usize = 8;

/// Numbers a partition's changes from 1. It means nothing outside the partition.
pub type Place = u64;

/// Before every change that a history holds.
pub const FORGOTTEN: Place = 0;

pub struct Change {
    pub kv: KeyValue,
    /// The key as it was just before: `None` if it was absent, or if that state is discarded.
    pub replaced: Option<KeyValue>,
    /// The distance to the key's previous change, or 0.
    back: u32,
    /// The distance to an earlier change of the key, or 0. It passes over only changes of lesser [`height`], and once it
    /// is finished, over all up to the nearest taller one. These links make a key's changes a skip list.
    leap: u32,
}

fn height(place: Place) -> u64 {
    fastrand::Rng::with_seed(place).u64(..)
}

fn follow(place: Place, distance: u32) -> Place {
    if distance == 0 { FORGOTTEN } else { place - Place::from(distance) }
}

impl Change {
    /// The place of the key's previous change, given this one's.
    pub fn earlier(&self, place: Place) -> Place {
        follow(place, self.back)
    }

    pub fn prefetch_stamps(&self) {
        self.replaced.iter().chain([&self.kv]).for_each(|kv| kv.prefetch(0));
    }
}

/// Invariant: `pages` holds the places `start..end`, split at multiples of [`PAGE_CHANGES`], and no page is empty.
pub struct History {
    pages: VecDeque<VecDeque<Change>>,
    start: Place,
    end: Place,
    /// The places of the changes whose leaps are unfinished.
    short_leaps: VecDeque<Place>,
}

impl Default for History {
    fn default() -> Self {
        Self { pages: VecDeque::new(), start: FORGOTTEN + 1, end: FORGOTTEN + 1, short_leaps: VecDeque::new() }
    }
}

impl History {
    pub fn start(&self) -> Place {
        self.start
    }

    /// The place of the next change.
    pub fn end(&self) -> Place {
        self.end
    }

    pub fn size_bytes(&self) -> u64 {
        (self.end - self.start) * size_of::<Change>() as u64
    }

    fn locate(&self, place: Place) -> Option<(usize, usize)> {
        (self.start..self.end).contains(&place).then(|| {
            let page = place / PAGE_CHANGES;
            ((page - self.start / PAGE_CHANGES) as usize, (place - self.start.max(page * PAGE_CHANGES)) as usize)
        })
    }

    pub fn get(&self, place: Place) -> Option<&Change> {
        self.locate(place).map(|(page, at)| &self.pages[page][at])
    }

    pub fn get_mut(&mut self, place: Place) -> Option<&mut Change> {
        self.locate(place).map(|(page, at)| &mut self.pages[page][at])
    }

    pub fn last(&self) -> Option<&Change> {
        self.pages.back()?.back()
    }

    /// Appends a change of the key whose last change was at `earlier`, and returns its place.
    pub fn push(&mut self, kv: KeyValue, replaced: Option<KeyValue>, earlier: Place) -> Place {
        meter::touch();
        let place = self.end;
        let back = self.distance(place, earlier);
        let change = Change { kv, replaced, back, leap: back };
        if self.pages.is_empty() || place.is_multiple_of(PAGE_CHANGES) {
            self.pages.push_back(VecDeque::with_capacity(PAGE_CHANGES as usize));
        }
        self.pages.back_mut().expect("a page was just ensured").push_back(change);
        self.end += 1;
        self.note_leap(place, earlier);
        while self.short_leaps.len() > SHORT_LEAPS_MAX
            && let Some(short) = self.short_leaps.pop_front()
        {
            self.lengthen_leap(short);
        }
        place
    }

    fn distance(&self, from: Place, to: Place) -> u32 {
        if to < self.start { 0 } else { u32::try_from(from - to).expect("a shard holds under 2^32 changes") }
    }

    /// The change at `to`, if the one at `from` may leap over it.
    #[inline]
    fn lower(&self, from: Place, to: Place) -> Option<&Change> {
        if height(to) < height(from) { self.get(to) } else { None }
    }

    #[inline]
    fn note_leap(&mut self, from: Place, to: Place) {
        if let Some(lower) = self.lower(from, to) {
            prefetch(&lower.leap);
            self.short_leaps.push_back(from);
        }
    }

    /// Since it was noted, the change may have been undone or discarded, and another may have taken its place.
    fn lengthen_leap(&mut self, from: Place) -> Option<()> {
        let passed = follow(from, self.get(from)?.leap);
        let to = follow(passed, self.lower(from, passed)?.leap);
        self.get_mut(from)?.leap = self.distance(from, to);
        self.note_leap(from, to);
        Some(())
    }

    pub fn pop_newest_if(&mut self, wanted: impl FnOnce(&Change) -> bool) -> Option<(Place, Change)> {
        let change = self.pages.back_mut()?.pop_back_if(|change| wanted(change))?;
        self.pages.pop_back_if(|page| page.is_empty());
        meter::touch();
        self.end -= 1;
        Some((self.end, change))
    }

    pub fn pop_oldest_if(&mut self, wanted: impl FnOnce(&Change) -> bool) -> Option<(Place, Change)> {
        let change = self.pages.front_mut()?.pop_front_if(|change| wanted(change))?;
        self.pages.pop_front_if(|page| page.is_empty());
        self.start += 1;
        Some((self.start - 1, change))
    }

    /// The place of the first change above `revision`.
    pub fn first_above(&self, revision: Revision) -> Place {
        self.first_where(|kv| kv.mod_revision() > revision)
    }

    /// The place from which on `is_late` holds. The search begins at the newest change, where most readers are.
    pub fn first_where(&self, is_late: impl Fn(&KeyValue) -> bool) -> Place {
        let is_above = |place| self.get(place).is_some_and(|change| is_late(&change.kv));
        let (mut high, mut stride) = (self.end, 1);
        while is_above(high.saturating_sub(stride)) {
            high -= stride;
            stride *= 2;
        }
        while stride > 1 {
            stride /= 2;
            if is_above(high.saturating_sub(stride)) {
                high -= stride;
            }
        }
        high
    }

    /// The earliest change at or after `cutoff` of the key that changed at `place`, itself at or after `cutoff`.
    pub fn first_since(&self, mut place: Place, cutoff: Place) -> (Place, &Change) {
        loop {
            let change = self.get(place).expect("changes from the cutoff on are held");
            match [change.leap, change.back].map(|link| follow(place, link)).into_iter().find(|&to| to >= cutoff) {
                Some(earlier) => place = earlier,
                None => return (place, change),
            }
        }
    }

    pub fn discard(self, garbage: &mut Garbage) {
        garbage.add(self.pages.into_iter().flatten());
    }

    /// The changes from `place` on.
    pub fn iter_from(&self, place: Place) -> impl Iterator<Item = (Place, &Change)> {
        (place.max(self.start)..).map_while(|place| Some((place, self.get(place)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Stamp;

    #[test]
    fn each_finished_leap_ends_at_the_nearest_taller_change_of_its_key() {
        let (mut history, mut rng) = (History::default(), fastrand::Rng::with_seed(1));
        let (kv, mut chains) = (KeyValue::new(b"", b"", Stamp::default()), [const { Vec::new() }; 3]);
        for _ in 0..5000 {
            if rng.u8(..4) > 0 {
                let chain = &mut chains[rng.usize(..3)];
                chain.push(history.push(kv.clone(), None, chain.last().copied().unwrap_or(FORGOTTEN)));
            } else if let Some((undone, _)) = history.pop_newest_if(|_| true) {
                chains.iter_mut().for_each(|chain| _ = chain.pop_if(|place| *place == undone));
            }
        }
        assert!(history.short_leaps.len() <= SHORT_LEAPS_MAX);
        for chain in chains {
            for (at, &place) in chain.iter().enumerate().filter(|(_, place)| !history.short_leaps.contains(place)) {
                let taller = chain[..at].iter().copied().rfind(|earlier| height(*earlier) >= height(place));
                assert_eq!(follow(place, history.get(place).unwrap().leap), taller.unwrap_or(FORGOTTEN));
            }
        }
    }
}
