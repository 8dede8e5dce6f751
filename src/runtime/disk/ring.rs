//! An io_uring for one executor's writes.
//!
//! glommio hands a write to the kernel only when its tasks are idle or their time slice ends, which under load adds
//! a whole slice to every commit. This ring submits at once, and its completions are read with no system call.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use glommio::io::{PollState, PollableFd};
use io_uring::{IoUring, opcode, types};
use slab::Slab;

use crate::engine::storage::{BLOCK_BYTES, DiskQueue};
use crate::engine::types::SHARDS_MAX;

const WRITES_IN_FLIGHT_MAX: u32 = (SHARDS_MAX * DiskQueue::ALL.len()) as u32;
/// Each is at most a frame, and is likely to be in the cache when it is used again.
const SPARE_BUFFERS_MAX: usize = 4;

/// Memory that is aligned for direct I/O.
struct Buffer(Box<[u8]>);

impl Buffer {
    fn zeroed(bytes: usize) -> Rc<Self> {
        Rc::new(Self(vec![0; bytes.next_power_of_two() + BLOCK_BYTES].into()))
    }

    fn holds(&self, bytes: usize) -> bool {
        bytes + BLOCK_BYTES <= self.0.len()
    }

    fn aligned(&self, bytes: usize) -> std::ops::Range<usize> {
        let start = self.0.as_ptr().align_offset(BLOCK_BYTES);
        start..start + bytes
    }
}

struct Write {
    buffer: Rc<Buffer>,
    waker: Option<Waker>,
    result: Option<i32>,
}

pub struct Ring(RefCell<State>);

struct State {
    ring: PollableFd<IoUring>,
    readiness: PollState,
    writes: Slab<Write>,
    spares: Vec<Rc<Buffer>>,
    zeros: Rc<Buffer>,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let ring = PollableFd::new(IoUring::builder().setup_cqsize(WRITES_IN_FLIGHT_MAX).build(4)?)?;
        let (readiness, writes, spares) = Default::default();
        Ok(Self(RefCell::new(State { ring, readiness, writes, spares, zeros: Buffer::zeroed(0) })))
    }

    /// Writes what `fill` makes, and returns how many bytes the file took.
    pub async fn write(
        &self,
        file: &impl AsRawFd,
        offset: u64,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> io::Result<usize> {
        let spare = self.0.borrow_mut().spares.pop();
        let mut buffer = spare.filter(|spare| spare.holds(bytes)).unwrap_or_else(|| Buffer::zeroed(bytes));
        let aligned = buffer.aligned(bytes);
        fill(&mut Rc::get_mut(&mut buffer).expect("a spare is in no write").0[aligned]);
        let written = self.submit(file, offset, bytes, buffer.clone()).await?;
        let spares = &mut self.0.borrow_mut().spares;
        spares.extend((spares.len() < SPARE_BUFFERS_MAX).then_some(buffer));
        Ok(written)
    }

    pub async fn write_zeros(&self, file: &impl AsRawFd, offset: u64, bytes: usize) -> io::Result<usize> {
        if !self.0.borrow().zeros.holds(bytes) {
            self.0.borrow_mut().zeros = Buffer::zeroed(bytes);
        }
        let zeros = self.0.borrow().zeros.clone();
        self.submit(file, offset, bytes, zeros).await
    }

    async fn submit(&self, file: &impl AsRawFd, offset: u64, bytes: usize, buffer: Rc<Buffer>) -> io::Result<usize> {
        let key = self.0.borrow_mut().submit(file, offset, bytes, buffer)?;
        let result = poll_fn(|context| {
            let write = &mut self.0.borrow_mut().writes[key];
            write.waker = Some(context.waker().clone());
            write.result.map_or(Poll::Pending, Poll::Ready)
        });
        let result = result.await;
        self.0.borrow_mut().writes.remove(key);
        usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
    }

    /// Wakes the writes that have completed, and has the task woken when more have.
    pub fn reap(&self, context: &mut Context<'_>) {
        let state = &mut *self.0.borrow_mut();
        loop {
            state.take_completions();
            if !state.has_writes_in_flight() || state.ring.poll_readable(context, &mut state.readiness).is_pending() {
                return;
            }
        }
    }
}

impl State {
    #[expect(unsafe_code)]
    fn submit(&mut self, file: &impl AsRawFd, offset: u64, bytes: usize, buffer: Rc<Buffer>) -> io::Result<usize> {
        let start = buffer.0[buffer.aligned(bytes)].as_ptr();
        let key = self.writes.insert(Write { buffer, waker: None, result: None });
        let entry = opcode::Write::new(types::Fd(file.as_raw_fd()), start, bytes as u32).offset(offset).build();
        // SAFETY: the kernel only reads `bytes` from `start`, until it posts the completion. `writes` shares the buffer
        // until then, so nothing frees or changes it, and dropping the ring leaks any that is still being read.
        unsafe { self.ring.get_mut().submission().push(&entry.user_data(key as u64)) }.map_err(io::Error::other)?;
        self.ring.get_ref().submit().map(|_| key)
    }

    fn take_completions(&mut self) {
        for completion in self.ring.get_mut().completion() {
            let write = &mut self.writes[completion.user_data() as usize];
            write.result = Some(completion.result());
            write.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    fn has_writes_in_flight(&self) -> bool {
        self.writes.iter().any(|(_, write)| write.result.is_none())
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.writes.drain().filter(|write| write.result.is_none()).for_each(|write| std::mem::forget(write.buffer));
    }
}
