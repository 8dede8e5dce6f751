//! The order in which passwords are hashed.
//!
//! A flood of wrong passwords must lock nobody else out. So the next job is always that of the user and the connection
//! that have asked for least since the queue was last empty, and a full queue drops the job of those who asked for most.

use foldhash::HashMap;

use super::offload::Work;

/// At the default cost, about as many as one thread gets through in a request's lifetime.
const QUEUED_JOBS_MAX: usize = 128;
/// Past this many, those who have no job waiting start again from nothing.
const TALLIES_MAX: usize = 1 << 16;

/// The numbers of a user and of a connection. They only have to differ from others' most of the time.
pub type Askers = [u64; 2];

#[derive(Default)]
pub(super) struct LoginQueue {
    /// Oldest first.
    jobs: Vec<(Askers, Work)>,
    /// How many jobs each has brought.
    tallies: HashMap<u64, u64>,
}

impl LoginQueue {
    /// Each job's place, ordered by its turn.
    fn turns(&self) -> impl Iterator<Item = (u64, usize)> {
        self.jobs.iter().map(|(askers, _)| askers.iter().map(|asker| self.tallies[asker]).sum()).zip(0..)
    }

    /// `work` is dropped unrun if it is crowded out.
    pub fn push(&mut self, askers: Askers, work: Work) {
        if self.tallies.len() >= TALLIES_MAX {
            let waiting = self.jobs.iter().flat_map(|(askers, _)| askers);
            self.tallies = waiting.map(|asker| (*asker, self.tallies[asker])).collect();
        }
        askers.iter().for_each(|asker| *self.tallies.entry(*asker).or_default() += 1);
        self.jobs.push((askers, work));
        if self.jobs.len() > QUEUED_JOBS_MAX
            && let Some((_, last)) = self.turns().max()
        {
            drop(self.jobs.remove(last));
        }
    }

    pub fn pop(&mut self) -> Option<Work> {
        let Some((_, first)) = self.turns().min() else {
            self.tallies.clear();
            return None;
        };
        Some(self.jobs.remove(first).1)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_flood_against_one_user_or_from_one_connection_goes_last() {
        let floods: [fn(u64) -> Askers; 3] = [|_| [1, 2], |at| [1, 1000 + at], |at| [1000 + at, 2]];
        for flood in floods {
            let (mut queue, (done, seen)) = (LoginQueue::default(), mpsc::channel());
            (0..500).for_each(|at| queue.push(flood(at), Box::new(|| {})));
            queue.push([3, 4], Box::new(move || done.send(()).unwrap()));
            (500..1000).for_each(|at| queue.push(flood(at), Box::new(|| {})));
            assert_eq!(queue.jobs.len(), QUEUED_JOBS_MAX);
            queue.pop().unwrap()();
            assert_eq!(seen.try_recv(), Ok(()));
        }
    }
}
