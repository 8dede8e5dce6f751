//! A queue in which clients take turns, so that one with much to do delays another by only one item.

use std::collections::{BTreeMap, VecDeque};

use crate::engine::node::ClientId;

pub(super) struct Line<T> {
    /// None is empty.
    queues: BTreeMap<ClientId, VecDeque<T>>,
    /// Each client that has a queue is here, once.
    turns: VecDeque<ClientId>,
    length: usize,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { queues: BTreeMap::new(), turns: VecDeque::new(), length: 0 }
    }
}

impl<T> Line<T> {
    pub fn length(&self) -> usize {
        self.length
    }

    pub fn has_any_of(&self, client: ClientId) -> bool {
        self.queues.contains_key(&client)
    }

    pub fn push(&mut self, client: ClientId, item: T) {
        let queue = self.queues.entry(client).or_default();
        self.turns.extend(queue.is_empty().then_some(client));
        queue.push_back(item);
        self.length += 1;
    }

    pub fn pop(&mut self) -> Option<T> {
        let client = self.turns.pop_front()?;
        let queue = self.queues.get_mut(&client).expect("a client in line has a queue");
        let item = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&client);
        } else {
            self.turns.push_back(client);
        }
        self.length -= 1;
        item
    }

    /// Takes from the front of each client's queue for as long as `is_due` holds.
    pub fn take_due(&mut self, is_due: impl Fn(&T) -> bool) -> Vec<T> {
        let mut due = Vec::new();
        self.queues.retain(|_, queue| {
            due.extend(std::iter::from_fn(|| queue.pop_front_if(|item| is_due(item))));
            !queue.is_empty()
        });
        self.turns.retain(|client| self.queues.contains_key(client));
        self.length -= due.len();
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An item's tens are its client.
    fn line_of(items: &[u32]) -> Line<u32> {
        let mut line = Line::default();
        items.iter().for_each(|&item| line.push(ClientId(item / 10), item));
        line
    }

    fn drain(line: &mut Line<u32>) -> Vec<u32> {
        std::iter::from_fn(|| line.pop()).collect()
    }

    #[test]
    fn clients_take_turns() {
        assert_eq!(drain(&mut line_of(&[10, 11, 12, 20, 21, 30])), [10, 20, 30, 11, 21, 12]);
    }

    #[test]
    fn items_that_are_due_leave_the_line() {
        let mut line = line_of(&[10, 11, 20, 30]);
        assert_eq!(line.take_due(|item| item % 10 == 0), [10, 20, 30]);
        assert_eq!((drain(&mut line), line.length()), (vec![11], 0));
    }
}
