//! A slow client's connection to each core, which goes through the reply queue that the protocols use.

use super::{Address, Cluster, Input};
use crate::api::{Error, Outcome, Request};
use crate::engine::node::{Call, ClientId, Ticket};
use crate::serve::replies::{Next, ReplyLimits, ReplyQueue, Waiting};
use crate::testing::sim::coverage::Path;

/// It has room for a reply only at some of its core's polls.
pub const SLOW_CLIENT: ClientId = ClientId(u32::MAX);

const LIMITS: ReplyLimits = ReplyLimits {
    reply_bytes_max: 2000,
    small_bytes_max: 500,
    small_list_bytes_max: 8,
    bulky_keys_min: 6,
    list_bytes_max: 40,
    wide_calls_min: 1,
    ..ReplyLimits::DEFAULT
};

pub struct Connection {
    queue: ReplyQueue<(Ticket, Call)>,
    /// The wide calls in the engine's hands.
    wide: Vec<Ticket>,
    /// It is encoded by the next time that there is room.
    offloaded: Option<Waiting>,
}

impl Default for Connection {
    fn default() -> Self {
        Self { queue: ReplyQueue::new(LIMITS), wide: Vec::new(), offloaded: None }
    }
}

impl Connection {
    /// Keeps the slow client's wide calls, and gives back the others.
    pub fn sift(&mut self, mut calls: Vec<(Ticket, Call)>) -> Vec<(Ticket, Call)> {
        let is_new_and_wide = |(ticket, call): &mut (Ticket, Call)| {
            let is_wide = matches!(&call.request, Request::Kv(op) if op.has_wide_span());
            ticket.client() == SLOW_CLIENT && is_wide && !self.wide.contains(ticket)
        };
        calls.extract_if(.., is_new_and_wide).for_each(|call| self.queue.defer(call));
        calls
    }
}

impl Cluster {
    /// The engine has answered a call.
    pub(super) fn reply(&mut self, address: Address, ticket: Ticket, outcome: Outcome) {
        if ticket.client() != SLOW_CLIENT {
            return self.answer(ticket, outcome);
        }
        let process = self.machines[address.place].process.as_mut().expect("the process runs");
        let Connection { queue, wide, .. } = &mut process.cores[address.core].connection;
        if wide.extract_if(.., |wide| *wide == ticket).count() > 0 {
            queue.finish_wide(&outcome);
        }
        queue.push(ticket.0, outcome, &process.account);
    }

    pub(super) fn serve_slow_client(&mut self, address: Address) {
        let process = self.machines[address.place].process.as_mut().expect("the process runs");
        let Connection { queue, wide, offloaded } = &mut process.cores[address.core].connection;
        queue.retry();
        if !queue.has_work() && offloaded.is_none() || self.rng.u8(..3) != 0 {
            return;
        }
        let mut taken = Vec::from_iter(offloaded.take().inspect(|_| queue.finish_bulky()));
        while let Some(next) = queue.pop() {
            match next {
                Next::Encode(waiting) => taken.push(waiting),
                Next::Offload(waiting) => *offloaded = Some(waiting),
            }
        }
        // Each keeps its reservation until all are written.
        let mut encoded = Vec::new();
        for waiting in taken {
            let ticket = Ticket(waiting.tag);
            match waiting.reserve(&LIMITS, &process.account) {
                Ok(reserved) => encoded.push((ticket, reserved)),
                Err(waiting) => queue.retry_later(*waiting),
            }
        }
        let calls = Vec::from_iter(std::iter::from_fn(|| queue.next_call()));
        wide.extend(calls.iter().map(|(ticket, _)| *ticket));
        self.coverage.note_if(offloaded.is_some(), Path::BulkyReply);
        if !calls.is_empty() {
            self.schedule(self.now, address, Input::Submit(calls));
        }
        for (ticket, (outcome, _)) in encoded {
            self.coverage.note_if(outcome == Err(Error::ResponseTooLarge), Path::ReplyRefused);
            self.answer(ticket, outcome);
        }
    }
}
