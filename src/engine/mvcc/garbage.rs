//! Frees large structures in steps. Dropping a million keys at once would take as long as reading them.

use std::collections::VecDeque;

use super::Budget;

/// Freeing an item costs a fraction of visiting a key, so garbage goes faster than steps can make it.
const ITEM_BYTES: usize = 128;

#[derive(Default)]
pub struct Garbage(VecDeque<Box<dyn Iterator<Item = ()> + Send>>);

impl Garbage {
    pub fn add<I: IntoIterator<Item: 'static, IntoIter: Send + 'static>>(&mut self, items: I) {
        let items = items.into_iter();
        if items.size_hint().1 != Some(0) {
            self.0.push_back(Box::new(items.map(drop)));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn step(&mut self, budget: &mut Budget) {
        while !budget.is_spent()
            && let Some(items) = self.0.front_mut()
        {
            if items.next().is_none() {
                self.0.pop_front();
            }
            budget.spend(0, ITEM_BYTES);
        }
    }
}
