//! The key index: a counted B+tree of each key's newest version, which may be a deletion.

mod builder;
mod locate;
mod walk;

use std::ops::{ControlFlow, Range};

pub use builder::Builder;
pub use walk::Direction;

use self::locate::Paths;
use super::history::{FORGOTTEN, Place};
use super::sorted::{Keyed, Sorted, fingerprint, shared_length, warm};
use super::{Budget, Garbage};
use crate::api::KeyValue;

/// The most slots in a leaf, and children of a branch. Tests use small nodes to get deep trees from few keys.
const WIDTH_MAX: usize = if cfg!(test) { 12 } else { 64 };
/// A node that shrinks below this joins a neighbour.
const WIDTH_MIN: usize = WIDTH_MAX / 4;
/// How full a node is left when keys arrive in order.
const WIDTH_PACKED: usize = WIDTH_MAX * 7 / 8;
/// A slot, its head, and its share of spare capacity, of the allocator's rounding and of the nodes.
const BYTES_PER_SLOT: u64 = 40;

pub struct Slot {
    pub kv: KeyValue,
    /// What searching and counting need without reading `kv`. From the top: the place of the key's last change, whether
    /// the key is live, and its fingerprint.
    summary: u64,
}

const LIVE: u64 = 1 << 8;
const PLACE_SHIFT: u32 = 9;

#[inline]
fn summary(kv: &KeyValue, place: Place, fingerprint: u8) -> u64 {
    place << PLACE_SHIFT | if kv.is_deletion() { 0 } else { LIVE } | u64::from(fingerprint)
}

impl Slot {
    pub fn new(kv: KeyValue, place: Place) -> Self {
        Self { summary: summary(&kv, place, fingerprint(kv.key())), kv }
    }

    /// Takes the key's next version.
    #[inline]
    pub fn replace(&mut self, kv: KeyValue, place: Place) -> Self {
        let summary = summary(&kv, place, self.summary as u8);
        std::mem::replace(self, Self { kv, summary })
    }

    pub fn place(&self) -> Place {
        self.summary >> PLACE_SHIFT
    }

    pub fn is_live(&self) -> bool {
        self.summary & LIVE != 0
    }

    pub fn live(&self) -> Option<&KeyValue> {
        self.is_live().then_some(&self.kv)
    }
}

impl Keyed for Slot {
    fn key(&self) -> &[u8] {
        self.kv.key()
    }

    fn prefetch_key(&self) {
        self.kv.prefetch_key();
    }

    fn fingerprint(&self) -> Option<u8> {
        Some(self.summary as u8)
    }
}

/// The keys from `start` on and below `end`. `None` is no bound.
#[derive(Clone, Copy, Default)]
pub struct Extent<'k> {
    pub start: Option<&'k [u8]>,
    pub end: Option<&'k [u8]>,
}

impl<'k> Extent<'k> {
    fn slots(self, slots: &Sorted<Slot>) -> Range<usize> {
        let low = self.start.map_or(0, |start| slots.count_below(start));
        low..self.end.map_or(slots.items().len(), |end| slots.count_below(end)).max(low)
    }

    fn children(self, separators: &Sorted<Separator>) -> Children<'k> {
        let low = self.start.map_or(0, |start| separators.count_through(start));
        let high = self.end.map_or(separators.items().len(), |end| separators.count_below(end));
        Children { extent: self, low, high, rest: low..high + 1 }
    }
}

/// The indexes of the children that overlap an extent, each with the bounds that cut through it.
struct Children<'k> {
    extent: Extent<'k>,
    low: usize,
    high: usize,
    rest: Range<usize>,
}

impl<'k> Children<'k> {
    fn take_from(&mut self, direction: Direction) -> Option<(usize, Extent<'k>)> {
        let at = direction.next(&mut self.rest)?;
        let Extent { start, end } = self.extent;
        Some((at, Extent { start: start.filter(|_| at == self.low), end: end.filter(|_| at == self.high) }))
    }
}

impl<'k> Iterator for Children<'k> {
    type Item = (usize, Extent<'k>);

    fn next(&mut self) -> Option<Self::Item> {
        self.take_from(Direction::Ascending)
    }
}

/// What to do after looking at a key's slot, or at its absence.
pub enum Edit {
    Done,
    Insert(Slot),
    Remove,
}

type Separator = Box<[u8]>;

enum Body {
    Leaf(Sorted<Slot>),
    /// Separator `i` is above the keys of child `i`, and at or below those of child `i + 1`.
    Branch(Sorted<Separator>, Vec<Node>),
}

struct Node {
    live: u64,
    /// No key in here was created or deleted at a later place, so `live` also holds for every state since.
    recounted: Place,
    body: Body,
}

/// What an edit did to one slot.
#[derive(Clone, Copy, Default)]
struct Edited {
    live: i64,
    slots: i64,
    place: Place,
    /// A slot was inserted after all others in its leaf.
    appended: bool,
}

fn separator(left: &[u8], right: &[u8]) -> Separator {
    right[..=shared_length(left, right)].into()
}

impl Node {
    fn leaf(slots: Vec<Slot>) -> Self {
        let live = slots.iter().filter(|slot| slot.is_live()).count() as u64;
        let recounted = slots.iter().map(Slot::place).max().unwrap_or(FORGOTTEN);
        Self { live, recounted, body: Body::Leaf(Sorted::new(slots)) }
    }

    fn branch(separators: Vec<Separator>, children: Vec<Self>) -> Self {
        let live = children.iter().map(|child| child.live).sum();
        let recounted = children.iter().map(|child| child.recounted).max().unwrap_or(FORGOTTEN);
        Self { live, recounted, body: Body::Branch(Sorted::new(separators), children) }
    }

    fn width(&self) -> usize {
        match &self.body {
            Body::Leaf(slots) => slots.items().len(),
            Body::Branch(_, children) => children.len(),
        }
    }

    /// Moves the upper part to a new node, and returns that with the separator before it.
    fn split(&mut self, appending: bool) -> (Separator, Self) {
        let at = if appending { WIDTH_PACKED } else { self.width() / 2 };
        let (left, between, right) = match &mut self.body {
            Body::Leaf(slots) => {
                let mut left = slots.take();
                let right = left.split_off(at);
                let between = separator(left[at - 1].key(), right[0].key());
                (Self::leaf(left), between, Self::leaf(right))
            }
            Body::Branch(separators, children) => {
                let mut separators = separators.take();
                let right = Self::branch(separators.split_off(at), children.split_off(at));
                let between = separators.pop().expect("a split leaves children on both sides");
                children.shrink_to_fit();
                (Self::branch(separators, std::mem::take(children)), between, right)
            }
        };
        *self = left;
        (between, right)
    }

    fn join(&mut self, between: Separator, right: Self) {
        *self = match (&mut self.body, right.body) {
            (Body::Leaf(left), Body::Leaf(mut right)) => Self::leaf(itertools::concat([left.take(), right.take()])),
            (Body::Branch(separators, children), Body::Branch(mut right_separators, right_children)) => Self::branch(
                itertools::concat([separators.take(), vec![between], right_separators.take()]),
                itertools::concat([std::mem::take(children), right_children]),
            ),
            _ => unreachable!("all leaves are at one depth"),
        };
    }

    fn edit(&mut self, key: &[u8], decide: impl FnOnce(Option<&mut Slot>) -> Edit) -> Edited {
        let edited = match &mut self.body {
            Body::Leaf(slots) => edit_leaf(slots, key, decide),
            Body::Branch(separators, children) => {
                let mut at = separators.count_through(key);
                let edited = children[at].edit(key, decide);
                if edited.slots < 0 && children[at].width() < WIDTH_MIN && children.len() > 1 {
                    at = at.saturating_sub(1);
                    let right = children.remove(at + 1);
                    children[at].join(separators.remove(at), right);
                }
                if edited.slots != 0 && children[at].width() > WIDTH_MAX {
                    let appending = edited.appended && at + 1 == children.len();
                    let (between, right) = children[at].split(appending);
                    separators.insert(at, between);
                    children.reserve_exact(1);
                    children.insert(at + 1, right);
                }
                edited
            }
        };
        if edited.live != 0 {
            self.live = self.live.strict_add_signed(edited.live);
            self.recounted = self.recounted.max(edited.place);
        }
        edited
    }

    fn delete_live(&mut self, extent: Extent, budget: &mut Budget, delete: &mut impl FnMut(&mut Slot)) -> u64 {
        if self.live == 0 || budget.is_spent() {
            return 0;
        }
        let mut deleted = 0;
        match &mut self.body {
            Body::Leaf(slots) => {
                let within = extent.slots(slots);
                warm(&slots.items()[within.clone()]);
                for slot in slots.items_mut()[within].iter_mut().filter(|slot| slot.is_live()) {
                    delete(slot);
                    self.recounted = self.recounted.max(slot.place());
                    deleted += 1;
                    budget.spend(1, slot.key().len());
                    if budget.is_spent() {
                        break;
                    }
                }
            }
            Body::Branch(separators, children) => {
                for (at, extent) in extent.children(separators) {
                    deleted += children[at].delete_live(extent, budget, delete);
                    self.recounted = self.recounted.max(children[at].recounted);
                }
            }
        }
        self.live -= deleted;
        deleted
    }

    fn count<'a>(&'a self, extent: Extent, tally: &mut Tally<impl Fn(&Slot) -> bool>) -> ControlFlow<&'a [u8]> {
        let settled = self.recounted < tally.cutoff;
        if settled && (self.live == 0 || extent.start.is_none() && extent.end.is_none()) {
            tally.count += self.live;
            return ControlFlow::Continue(());
        }
        match &self.body {
            Body::Leaf(slots) => slots.items()[extent.slots(slots)].iter().try_for_each(|slot| {
                let live = if settled || slot.place() < tally.cutoff {
                    slot.is_live()
                } else if tally.budget > 0 {
                    tally.budget -= 1;
                    (tally.was_live)(slot)
                } else {
                    return ControlFlow::Break(slot.key());
                };
                tally.count += u64::from(live);
                ControlFlow::Continue(())
            }),
            Body::Branch(separators, children) => {
                extent.children(separators).try_for_each(|(at, extent)| children[at].count(extent, tally))
            }
        }
    }
}

fn edit_leaf(slots: &mut Sorted<Slot>, key: &[u8], decide: impl FnOnce(Option<&mut Slot>) -> Edit) -> Edited {
    let found = slots.search(key);
    let was_live = i64::from(found.is_ok_and(|at| slots.items()[at].is_live()));
    let left_as =
        |slot: &Slot| Edited { live: i64::from(slot.is_live()) - was_live, place: slot.place(), ..<_>::default() };
    match (decide(found.ok().map(|at| &mut slots.items_mut()[at])), found) {
        (Edit::Done, Ok(at)) => left_as(&slots.items()[at]),
        (Edit::Remove, Ok(at)) => {
            slots.remove(at);
            Edited { live: -was_live, slots: -1, ..Edited::default() }
        }
        (Edit::Insert(slot), Err(at)) => {
            let edited = Edited { slots: 1, appended: at == slots.items().len(), ..left_as(&slot) };
            slots.insert(at, slot);
            edited
        }
        (Edit::Done | Edit::Remove, Err(_)) => Edited::default(),
        (Edit::Insert(_), Ok(_)) => unreachable!("a key has one slot"),
    }
}

/// A count of the keys that were live before the change at `cutoff`.
pub struct Tally<F> {
    pub cutoff: Place,
    /// Answers for a slot that has changed since the cutoff.
    pub was_live: F,
    /// How many more times `was_live` may be asked.
    pub budget: usize,
    pub count: u64,
}

pub struct KeyIndex {
    root: Node,
    slots: u64,
    paths: Paths,
}

impl Default for KeyIndex {
    fn default() -> Self {
        Self { root: Node::leaf(Vec::new()), slots: 0, paths: Paths::default() }
    }
}

impl KeyIndex {
    pub fn live_count(&self) -> u64 {
        self.root.live
    }

    pub fn size_bytes(&self) -> u64 {
        self.slots * BYTES_PER_SLOT
    }

    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<&Slot> {
        self.located(key).or_else(|| self.search(key))
    }

    fn search(&self, key: &[u8]) -> Option<&Slot> {
        let leaf = self.leaf_of(key);
        leaf.search(key).ok().map(|at| &leaf.items()[at])
    }

    fn leaf_of(&self, key: &[u8]) -> &Sorted<Slot> {
        let mut node = &self.root;
        loop {
            match &node.body {
                Body::Leaf(slots) => return slots,
                Body::Branch(separators, children) => node = &children[separators.count_through(key)],
            }
        }
    }

    /// Looks at, changes, inserts or removes the slot of `key`, in one descent.
    pub fn edit(&mut self, key: &[u8], decide: impl FnOnce(Option<&mut Slot>) -> Edit) {
        let edited = self.root.edit(key, decide);
        self.slots = self.slots.strict_add_signed(edited.slots);
        if self.root.width() > WIDTH_MAX {
            let (between, right) = self.root.split(edited.appended);
            let left = std::mem::replace(&mut self.root, Node::leaf(Vec::new()));
            self.root = Node::branch(vec![between], vec![left, right]);
        } else if let Body::Branch(_, children) = &mut self.root.body
            && children.len() == 1
        {
            self.root = children.remove(0);
        }
    }

    /// Has `delete` turn each live slot of the extent into a deletion, in key order, until the budget is spent.
    /// Nodes with no live slot are passed over, so the same call again goes on from there.
    pub fn delete_live(&mut self, extent: Extent, budget: &mut Budget, mut delete: impl FnMut(&mut Slot)) {
        self.root.delete_live(extent, budget, &mut delete);
    }

    pub fn discard(self, garbage: &mut Garbage) {
        let mut nodes = vec![self.root];
        let slots = std::iter::from_fn(move || match nodes.pop()?.body {
            Body::Leaf(mut slots) => Some(slots.take()),
            Body::Branch(_, children) => {
                nodes.extend(children);
                Some(Vec::new())
            }
        });
        garbage.add(slots.flatten());
    }

    /// Adds the extent's keys to the tally. If the budget runs out, returns the first key not counted.
    pub fn count(&self, extent: Extent, tally: &mut Tally<impl Fn(&Slot) -> bool>) -> Option<&[u8]> {
        self.root.count(extent, tally).break_value()
    }
}
