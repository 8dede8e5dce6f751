//! Who watches what, on the whole node: groups of watchers that want the same events, found by key.

use std::collections::hash_map::Entry;

use bytes::Bytes;
use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::event::{Forms, Gathered};
use super::intervals::Intervals;
use crate::api::{Event, KeyValue, Span, WatchCreate};

pub type GroupKey = usize;
pub type WatcherKey = usize;

/// All that decides which events a watcher gets, and in what form.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Interest {
    pub span: Span,
    pub prev_kv: bool,
    no_puts: bool,
    no_deletes: bool,
}

impl Interest {
    /// The span is copied, so that a watch does not keep its connection's read buffer alive.
    pub fn new(create: &WatchCreate) -> Self {
        let key = if create.span.key.is_empty() { &[0] } else { &*create.span.key };
        let span = Span::between(Bytes::copy_from_slice(key), Bytes::copy_from_slice(&create.span.end));
        Self { span, prev_kv: create.prev_kv, no_puts: create.no_puts, no_deletes: create.no_deletes }
    }

    pub fn passes_filters(&self, kv: &KeyValue) -> bool {
        if kv.is_deletion() { !self.no_deletes } else { !self.no_puts }
    }
}

pub struct Group {
    interest: Interest,
    /// The cores that have watchers in it, a bit each.
    cores: u64,
    /// Held until the revision being read is complete.
    gathered: Gathered,
}

/// The hash maps are only looked up in, so their random order never shows.
#[derive(Default)]
struct Directory {
    exact: HashMap<Bytes, SmallVec<[GroupKey; 2]>>,
    ranges: Intervals,
}

impl Directory {
    fn find_map<B>(&self, key: &[u8], mut visit: impl FnMut(GroupKey) -> Option<B>) -> Option<B> {
        let exact = self.exact.get(key).and_then(|groups| groups.iter().copied().find_map(&mut visit));
        exact.or_else(|| self.ranges.find_map(key, visit))
    }
}

#[derive(Default)]
pub struct Audience {
    pub groups: Slab<Group>,
    by_interest: HashMap<Interest, GroupKey>,
    directory: Directory,
    /// The groups that have gathered something. One that has since ended may still be listed.
    pub gathering: Vec<GroupKey>,
}

impl Audience {
    /// Adds the core to the group of `interest`.
    pub fn join(&mut self, interest: &Interest, core: usize, rng: &mut fastrand::Rng) -> GroupKey {
        let key = *self.by_interest.entry(interest.clone()).or_insert_with(|| {
            let group = Group { interest: interest.clone(), cores: 0, gathered: Gathered::default() };
            let key = self.groups.insert(group);
            if interest.span.is_single_key() {
                self.directory.exact.entry(interest.span.key.clone()).or_default().push(key);
            } else {
                self.directory.ranges.insert(&interest.span, key, rng.u32(..));
            }
            key
        });
        self.groups[key].cores |= 1 << core;
        key
    }

    pub fn leave(&mut self, key: GroupKey, core: usize) {
        self.groups[key].cores &= !(1 << core);
        if self.groups[key].cores != 0 {
            return;
        }
        let Group { interest, .. } = self.groups.remove(key);
        self.by_interest.remove(&interest);
        if !interest.span.is_single_key() {
            self.directory.ranges.remove(&interest.span, key);
        } else if let Entry::Occupied(mut groups) = self.directory.exact.entry(interest.span.key) {
            groups.get_mut().retain(|group| *group != key);
            if groups.get().is_empty() {
                groups.remove();
            }
        }
    }

    /// True if a watcher wants the change.
    pub fn wants(&self, kv: &KeyValue) -> bool {
        let passes = |group: GroupKey| self.groups[group].interest.passes_filters(kv).then_some(());
        self.directory.find_map(kv.key(), passes).is_some()
    }

    /// Gives the event to each group that wants it. Returns how many groups were looked at.
    pub fn gather(&mut self, event: Event) -> usize {
        let kv = event.kv.clone();
        let mut forms = Forms::new(event);
        let mut work = 0;
        self.directory.find_map(kv.key(), |key| {
            let group = &mut self.groups[key];
            if group.interest.passes_filters(&kv) {
                if group.gathered.events.is_empty() {
                    self.gathering.push(key);
                }
                group.gathered.push(forms.get(group.interest.prev_kv));
            }
            work += 1;
            None::<()>
        });
        work
    }

    /// What some group has gathered, and the cores that want it.
    pub fn take_gathered(&mut self) -> Option<(GroupKey, u64, Gathered)> {
        loop {
            let key = self.gathering.pop()?;
            if let Some(group) = self.groups.get_mut(key).filter(|group| !group.gathered.events.is_empty()) {
                return Some((key, group.cores, std::mem::take(&mut group.gathered)));
            }
        }
    }
}
