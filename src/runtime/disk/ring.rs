//! An io_uring for one executor's writes.
//!
//! glommio hands a write to the kernel only when its tasks are idle or their time slice ends, which under load adds
//! a whole slice to every commit. This ring submits at once, and its completions are read with no system call.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use glommio::io::{PollState, PollableFd};
use io_uring::{IoUring, opcode, types};
use slab::Slab;

use crate::engine::storage::{BLOCK_BYTES, DiskQueue};
use crate::engine::types::SHARDS_MAX;

const WRITES_IN_FLIGHT_MAX: u32 = (SHARDS_MAX * DiskQueue::ALL.len()) as u32;
/// Each is at most a frame, and is likely to be in the cache when it is used again.
const SPARE_BUFFERS_MAX: usize = 4;
/// Before the kernel is asked again for what it had no resources for.
const PAUSE_BEFORE_RETRY: Duration = Duration::from_millis(1);

/// True if the kernel has not attempted the write. It cancels one for which it can't start a worker.
fn is_passing(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EBUSY | libc::EINTR | libc::ECANCELED))
}

/// Memory that is aligned for direct I/O.
struct Buffer(Box<[u8]>);

impl Buffer {
    fn zeroed(bytes: usize) -> Rc<Self> {
        Rc::new(Self(vec![0; bytes.next_power_of_two() + BLOCK_BYTES].into()))
    }

    fn holds(&self, bytes: usize) -> bool {
        bytes + BLOCK_BYTES <= self.0.len()
    }

    fn aligned(&self, bytes: usize) -> Range<usize> {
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
    /// The system call that hands queued writes over.
    enter: fn(&IoUring) -> io::Result<usize>,
    readiness: PollState,
    writes: Slab<Write>,
    spares: Vec<Rc<Buffer>>,
    zeros: Rc<Buffer>,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let ring = PollableFd::new(IoUring::builder().setup_cqsize(WRITES_IN_FLIGHT_MAX).build(4)?)?;
        let (readiness, writes, spares) = Default::default();
        Ok(Self(RefCell::new(State {
            ring,
            enter: IoUring::submit,
            readiness,
            writes,
            spares,
            zeros: Buffer::zeroed(0),
        })))
    }

    /// Writes all that `fill` makes.
    pub async fn write(
        &self,
        file: &impl AsRawFd,
        offset: u64,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> io::Result<()> {
        let spare = self.0.borrow_mut().spares.pop();
        let mut buffer = spare.filter(|spare| spare.holds(bytes)).unwrap_or_else(|| Buffer::zeroed(bytes));
        let aligned = buffer.aligned(bytes);
        fill(&mut Rc::get_mut(&mut buffer).expect("a spare is in no write").0[aligned]);
        self.write_all(file, offset, bytes, &buffer).await?;
        let spares = &mut self.0.borrow_mut().spares;
        spares.extend((spares.len() < SPARE_BUFFERS_MAX).then_some(buffer));
        Ok(())
    }

    pub async fn write_zeros(&self, file: &impl AsRawFd, offset: u64, bytes: usize) -> io::Result<()> {
        if !self.0.borrow().zeros.holds(bytes) {
            self.0.borrow_mut().zeros = Buffer::zeroed(bytes);
        }
        let zeros = self.0.borrow().zeros.clone();
        self.write_all(file, offset, bytes, &zeros).await
    }

    /// A short write is no failure. If it was cut short by one, such as a full disk, the rest of it says so.
    async fn write_all(
        &self,
        file: &impl AsRawFd,
        mut offset: u64,
        bytes: usize,
        buffer: &Rc<Buffer>,
    ) -> io::Result<()> {
        let mut rest = buffer.aligned(bytes);
        while !rest.is_empty() {
            self.hand_over().await?;
            let key = self.0.borrow_mut().queue(file, offset, buffer.clone(), rest.clone());
            self.hand_over().await?;
            match self.completion(key).await {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => (offset, rest.start) = (offset + written as u64, rest.start + written),
                Err(error) if is_passing(&error) => glommio::timer::sleep(PAUSE_BEFORE_RETRY).await,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns once the kernel has taken every queued write. One that it refuses stays queued.
    async fn hand_over(&self) -> io::Result<()> {
        while !self.0.borrow_mut().try_hand_over()? {
            glommio::timer::sleep(PAUSE_BEFORE_RETRY).await;
        }
        Ok(())
    }

    async fn completion(&self, key: usize) -> io::Result<usize> {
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
    fn queue(&mut self, file: &impl AsRawFd, offset: u64, buffer: Rc<Buffer>, part: Range<usize>) -> usize {
        let (bytes, start) = (part.len(), buffer.0[part].as_ptr());
        let key = self.writes.insert(Write { buffer, waker: None, result: None });
        let entry = opcode::Write::new(types::Fd(file.as_raw_fd()), start, bytes as u32).offset(offset).build();
        // SAFETY: the kernel only reads `bytes` from `start`, until it posts the completion. `writes` shares the buffer
        // until then, so nothing frees or changes it, and dropping the ring leaks any that is still being read.
        unsafe { self.ring.get_mut().submission().push(&entry.user_data(key as u64)) }.expect("the queue was emptied");
        key
    }

    fn try_hand_over(&mut self) -> io::Result<bool> {
        if !self.ring.get_mut().submission().is_empty() {
            (self.enter)(self.ring.get_ref()).or_else(|error| if is_passing(&error) { Ok(0) } else { Err(error) })?;
        }
        Ok(self.ring.get_mut().submission().is_empty())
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

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::pin::pin;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::future::try_join_all;

    use super::*;

    fn run<T>(enter: fn(&IoUring) -> io::Result<usize>, writing: impl AsyncFnOnce(&Ring) -> T) -> T {
        glommio::LocalExecutor::default().run(async {
            let ring = Ring::new().unwrap();
            ring.0.borrow_mut().enter = enter;
            let mut writing = pin!(writing(&ring));
            poll_fn(|context| {
                let progress = writing.as_mut().poll(context);
                ring.reap(context);
                progress
            })
            .await
        })
    }

    #[test]
    fn writes_that_the_kernel_has_no_resources_for_are_submitted_again() {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let enter = |ring: &IoUring| match CALLS.fetch_add(1, Ordering::Relaxed) {
            call @ ..30 => Err(io::Error::from_raw_os_error([libc::EAGAIN, libc::EBUSY, libc::EINTR][call % 3])),
            _ => ring.submit(),
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        run(enter, async |ring| {
            let write = |number: u8| ring.write(&file, number.into(), 1, move |buffer| buffer.fill(number));
            try_join_all((0..10).map(write)).await.unwrap()
        });
        assert_eq!(std::fs::read(&file).unwrap(), Vec::from_iter(0..10));
    }

    /// A pipe takes only as much as it has room for.
    #[test]
    fn a_short_write_is_continued_and_a_failed_one_is_reported() {
        let content: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
        let (mut output, input) = io::pipe().unwrap();
        let reading = std::thread::spawn(move || {
            let mut read = vec![0; 1 << 20];
            output.read_exact(&mut read).map(|()| read)
        });
        let fill = |buffer: &mut [u8]| buffer.copy_from_slice(&content);
        run(IoUring::submit, async |ring| ring.write(&input, 0, content.len(), fill).await).unwrap();
        drop(input);
        assert!(reading.join().unwrap().unwrap() == content);

        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        let failed = run(IoUring::submit, async |ring| ring.write_zeros(&full, 0, 1).await);
        assert_eq!(failed.unwrap_err().kind(), io::ErrorKind::StorageFull);
    }
}
