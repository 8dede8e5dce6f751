//! What the runtime does for a core: gives it inputs, polls it and carries out its outputs.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::machine::Executor;
use super::{Address, Cluster, Crash, Delivery, Input};
use crate::api::MemberId;
use crate::engine::node::{Call, Halt, Output, PeerMessage, PutBatch, Ticket};
use crate::engine::storage::DiskRequest;
use crate::engine::types::Moment;
use crate::testing::sim::agenda::latency;
use crate::testing::sim::network::Route;
use crate::wire::{BatchWriter, Deframer};

/// A core that asks to be polled again this many times in a row is spinning.
const BUSY_POLLS_MAX: u32 = 100_000;

/// The calls as a native client would send them, if they are several plain puts that fit in one batch.
fn in_columns(calls: &[(Ticket, Call)]) -> Option<PutBatch> {
    let [(_, first), _, ..] = calls else { return None };
    let session_of = |call: &Call| call.once.map(|once| once.session);
    let (mut writer, mut bytes, mut deframer) = (BatchWriter::default(), Vec::new(), Deframer::new(usize::MAX));
    for (ticket, call) in calls {
        let is_alike = call.caller == first.caller && session_of(call) == session_of(first);
        (is_alike && writer.push(ticket.0, &call.request, call.once)).then_some(())?;
    }
    writer.finish(&mut bytes);
    deframer.push(&bytes);
    let (puts, attempts) = deframer.next_frame()?.ok()?.batch(calls.len()).ok()?.as_puts()?;
    Some(PutBatch { caller: first.caller.clone(), puts, attempts })
}

impl Cluster {
    pub(super) fn executor(&mut self, address: Address) -> &mut Executor {
        &mut self.machines[address.place].process.as_mut().expect("the process runs").cores[address.core]
    }

    /// What the machine's monotonic clock reads.
    pub(super) fn clock(&self, place: usize) -> Moment {
        self.now + self.machines[place].clock_offset
    }

    pub(super) fn deliver(&mut self, Delivery { mut to, life, input }: Delivery) {
        let (now, clock) = (self.now, self.clock(to.place));
        let machine = &mut self.machines[to.place];
        let Some(process) = machine.process.as_mut().filter(|_| life.is_none_or(|life| life == machine.life)) else {
            return;
        };
        to.core %= process.cores.len();
        let executor = &mut process.cores[to.core];
        if executor.halt.is_some() || (matches!(input, Input::Poll) && executor.poll_at > now) {
            return;
        }
        let stalled_until = match input {
            Input::Disk(key) => machine.stalled_until[process.disk_requests[key].shard.index()],
            _ => now,
        };
        if executor.paused_until.max(stalled_until) > now {
            return self.agenda.schedule(executor.paused_until.max(stalled_until), Delivery { to, life, input });
        }

        let _span = tracing::debug_span!("on", time = now.0, place = to.place, core = to.core).entered();
        process.host.set_time(clock);
        self.trace = xxh3_64_with_seed(&[to.place as u8, to.core as u8], self.trace ^ now.0);
        match input {
            Input::Poll => return self.poll(to),
            Input::Submit(calls) => {
                let is_taken_whole =
                    in_columns(&calls).is_some_and(|puts| executor.core.submit_puts(clock, calls[0].0, puts));
                let answers = if is_taken_whole {
                    Vec::new()
                } else {
                    executor.core.submit(clock, executor.connection.sift(calls))
                };
                if !answers.is_empty() {
                    self.observe(to.place);
                }
                answers.into_iter().for_each(|(ticket, outcome)| self.reply(to, ticket, outcome));
            }
            Input::Message { from, bytes } => {
                self.trace = xxh3_64_with_seed(&bytes, self.trace);
                let message = PeerMessage::decode(bytes).expect("a peer's message decodes");
                tracing::trace!(%from, ?message);
                machine.has_been_sent_a_snapshot |= message.is_snapshot();
                executor.core.handle_peer(clock, from, message);
            }
            Input::PeerLost(peer) => executor.core.handle_peer_lost(clock, peer),
            Input::LinkMoved(peer) => executor.core.handle_link_moved(clock, peer),
            Input::Disk(key) => {
                let request = process.disk_requests.remove(key);
                let completion = machine.disk.execute(&request);
                if machine.disk.has_crashed() {
                    let crash = if self.rng.bool() { Crash::Kill } else { Crash::PowerLoss };
                    return self.crash(to.place, crash);
                }
                executor.core.handle_disk(request.shard, completion);
            }
            Input::Stop => executor.core.stop(clock),
        }
        self.poll_soon(to);
        self.poll_woken(to.place);
    }

    pub(super) fn poll_soon(&mut self, address: Address) {
        let at = self.now + latency(&mut self.rng, self.setup.poll_latency);
        self.poll_by(at, address);
    }

    fn poll_by(&mut self, at: Moment, address: Address) {
        let executor = self.executor(address);
        if at < executor.poll_at {
            executor.poll_at = at;
            self.schedule(at, address, Input::Poll);
        }
    }

    fn poll_woken(&mut self, place: usize) {
        let woken = self.machines[place].process.as_ref().map_or(0, |process| process.host.take_woken());
        self.cores(place)
            .filter(|address| woken & (1 << address.core) != 0)
            .for_each(|address| self.poll_soon(address));
    }

    fn poll(&mut self, address: Address) {
        let (clock, mut outputs) = (self.clock(address.place), Vec::new());
        let executor = self.executor(address);
        executor.poll_at = Moment(u64::MAX);
        let has_more = executor.core.poll(clock, &mut outputs);
        executor.busy_polls = if has_more { executor.busy_polls + 1 } else { 0 };
        assert!(executor.busy_polls < BUSY_POLLS_MAX, "{address:?} never runs out of work");
        self.observe(address.place);
        self.check_memory(address.place);
        if has_more | self.serve_watchers(address) {
            self.poll_soon(address);
        } else {
            self.poll_by(self.now + self.setup.tick, address);
        }
        self.poll_woken(address.place);

        for output in outputs {
            match output {
                Output::Replies(answers) => {
                    answers.into_iter().for_each(|(ticket, outcome)| self.reply(address, ticket, outcome))
                }
                Output::PutReplies(answers) => {
                    answers.iter().for_each(|(ticket, outcome)| self.reply(address, ticket, outcome))
                }
                Output::Send { to, message } => self.send(address, to, &message),
                Output::Disk { request, .. } => self.begin_disk_request(address, request),
                Output::Members(_) => {}
                Output::Halt(halt @ Halt::Storage(_)) => return self.exit(address.place, halt),
                Output::Halt(halt) => self.executor(address).halt = Some(halt),
            }
        }
        self.serve_slow_client(address);
        if let Some(halt) = self.executor(address).halt.clone()
            && self.cores(address.place).all(|address| self.executor(address).halt.is_some())
        {
            self.exit(address.place, halt);
        }
    }

    fn send(&mut self, source: Address, to: MemberId, message: &PeerMessage) {
        let Some(to) = self.place_of(to).filter(|&to| self.machines[to].process.is_some()) else { return };
        let route = Route { from: source.place, core: source.core, to, lane: message.lane() };
        let mut payloads = Vec::new();
        let mut bytes = message.encode(Vec::with_capacity(256), &mut payloads);
        self.check_entries(&payloads);
        payloads.iter().for_each(|payload| bytes.extend_from_slice(payload));
        let (from, bytes) = (self.member(source.place), Bytes::from(bytes));
        let transit = self.network.carry(&mut self.rng, self.now, route, bytes.len());
        transit.moves.into_iter().for_each(|at| self.schedule(at, source, Input::LinkMoved(self.member(to))));
        for at in transit.arrivals {
            let input = Input::Message { from, bytes: bytes.clone() };
            self.agenda.schedule(at, Delivery { to: Address { place: to, core: source.core }, life: None, input });
        }
    }

    fn begin_disk_request(&mut self, address: Address, request: DiskRequest) {
        let process = self.machines[address.place].process.as_mut().expect("the process runs");
        let key = process.disk_requests.insert(request);
        let at = self.now + latency(&mut self.rng, self.setup.disk_latency);
        self.schedule(at, address, Input::Disk(key));
    }
}
