//! Messages on a peer connection: a 32-bit little-endian length, then that many bytes. An empty frame is a ping.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures::{AsyncRead, AsyncReadExt, AsyncWrite};

/// Above the largest entry that any log can hold.
pub const FRAME_BYTES_MAX: usize = (2 << 30) + (1 << 20);
pub(super) const LENGTH_BYTES: usize = 4;
/// A part smaller than this is cheaper to copy than to share.
const SHARED_PART_BYTES_MIN: usize = 4096;
const SLICES_PER_WRITE_MAX: usize = 64;
const BLOCK_BYTES: usize = 256 << 10;
/// With less room than this, a new block is worth more than a short read.
const READ_BYTES_MIN: usize = 16 << 10;

/// A frame up to this long gets its memory at once, and is never copied. A longer one gets it as it arrives.
const TRUSTED_BYTES_MAX: usize = 4 << 20;
const BLOCK_GROWTH: usize = 4;

/// Frames that wait to be written. Small parts are gathered, and large ones are never copied.
#[derive(Default)]
pub struct SendQueue {
    parts: VecDeque<Bytes>,
    /// It follows `parts`.
    gathered: BytesMut,
    bytes: usize,
    /// Of the frames pushed since the queue was last empty.
    longest_frame_bytes: usize,
}

impl SendQueue {
    /// What waits besides the longest frame, which must get through whatever its size.
    pub fn backlog_bytes(&self) -> usize {
        self.bytes.saturating_sub(self.longest_frame_bytes)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes what it keeps from `head` and `payloads`, and leaves both empty. False if the frame is too large.
    pub fn push(&mut self, head: &mut Vec<u8>, payloads: &mut Vec<Bytes>) -> bool {
        let frame_bytes = head.len() + payloads.iter().map(Bytes::len).sum::<usize>();
        if frame_bytes > FRAME_BYTES_MAX {
            (*head, *payloads) = (Vec::new(), Vec::new());
            return false;
        }
        self.longest_frame_bytes =
            if self.bytes == 0 { frame_bytes } else { self.longest_frame_bytes.max(frame_bytes) };
        self.bytes += LENGTH_BYTES + frame_bytes;
        self.gathered.extend_from_slice(&(frame_bytes as u32).to_le_bytes());
        if head.len() < SHARED_PART_BYTES_MIN {
            self.gathered.extend_from_slice(head);
            head.clear();
        } else {
            self.push_part(std::mem::take(head).into());
        }
        payloads.drain(..).for_each(|payload| self.push_part(payload));
        true
    }

    fn push_part(&mut self, part: Bytes) {
        if part.len() < SHARED_PART_BYTES_MIN {
            return self.gathered.extend_from_slice(&part);
        }
        if !self.gathered.is_empty() {
            self.parts.push_back(self.gathered.split().freeze());
        }
        self.parts.push_back(part);
    }

    /// Writes once, and says how much.
    pub fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        stream: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<usize>> {
        let written = if self.parts.is_empty() {
            ready!(Pin::new(stream).poll_write(context, &self.gathered))?
        } else {
            let parts = self.parts.iter().map(|part| &part[..]).chain([&self.gathered[..]]);
            let slices: smallvec::SmallVec<[_; SLICES_PER_WRITE_MAX]> =
                parts.take(SLICES_PER_WRITE_MAX).map(IoSlice::new).collect();
            ready!(Pin::new(stream).poll_write_vectored(context, &slices))?
        };
        if written == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        self.bytes -= written;
        let mut rest = written;
        while let Some(part) = self.parts.pop_front_if(|part| part.len() <= rest) {
            rest -= part.len();
        }
        match self.parts.front_mut() {
            Some(part) => part.advance(rest),
            None => self.gathered.advance(rest),
        }
        Poll::Ready(Ok(written))
    }
}

/// Reads into blocks that the frames then share.
#[derive(Default)]
pub struct Inbox {
    /// Initialized throughout, and holding data up to `filled`.
    block: BytesMut,
    filled: usize,
}

impl Inbox {
    /// True if some of a frame has arrived, after [`Inbox::next_frame`] has found no whole one.
    pub fn is_within_frame(&self) -> bool {
        self.filled > 0
    }

    /// The next frame that has wholly arrived.
    pub fn next_frame(&mut self) -> io::Result<Option<Bytes>> {
        let end = self.frame_end()?;
        if self.filled < end {
            return Ok(None);
        }
        self.filled -= end;
        self.block.advance(LENGTH_BYTES);
        Ok(Some(self.block.split_to(end - LENGTH_BYTES).freeze()))
    }

    /// Reads once, after [`Inbox::next_frame`] has found nothing, and says how much. The stream's end is an error.
    pub async fn fill(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<usize> {
        let end = self.frame_end()?;
        let is_cramped = self.filled == 0 && self.block.len() < READ_BYTES_MIN;
        let trusted_bytes = TRUSTED_BYTES_MAX.max(BLOCK_GROWTH * self.filled);
        let needed_bytes = if end <= trusted_bytes { end } else { self.filled + 1 };
        if self.block.len() < needed_bytes || is_cramped {
            let mut block = BytesMut::zeroed(end.clamp(BLOCK_BYTES, trusted_bytes));
            block[..self.filled].copy_from_slice(&self.block[..self.filled]);
            self.block = block;
        }
        match stream.read(&mut self.block[self.filled..]).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            count => {
                self.filled += count;
                Ok(count)
            }
        }
    }

    /// Where the first frame ends, or its length does if that has not all arrived.
    fn frame_end(&self) -> io::Result<usize> {
        let length = self.block[..self.filled].first_chunk().map_or(0, |length| u32::from_le_bytes(*length) as usize);
        if length > FRAME_BYTES_MAX {
            return Err(io::Error::other(format!("a frame of {length} bytes is over the limit of {FRAME_BYTES_MAX}")));
        }
        Ok(LENGTH_BYTES + length)
    }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    #[test]
    fn frames_survive_any_split_into_writes_and_reads() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut part = || {
            let bytes_max = [1, 100, 10_000, 400_000][random.usize(..4)];
            let mut part = vec![0; random.usize(..bytes_max)];
            random.fill(&mut part);
            part
        };
        let (mut outbox, mut sent) = (SendQueue::default(), Vec::new());
        for _ in 0..60 {
            let (mut head, payloads) = (part(), [part(), part()]);
            sent.push([&head[..], &payloads.concat()].concat());
            assert!(outbox.push(&mut head, &mut payloads.map(Bytes::from).to_vec()));
        }
        let (mut inbox, mut received) = (Inbox::default(), Vec::new());
        while outbox.bytes() > 0 {
            let bytes_max = [3, 50_000][random.usize(..2)];
            let mut wire = vec![0; random.usize(1..=bytes_max)];
            let mut writer = futures::io::Cursor::new(&mut wire[..]);
            let written = block_on(std::future::poll_fn(|context| outbox.poll_write(context, &mut writer))).unwrap();
            let mut reader = &wire[..written];
            while !reader.is_empty() {
                block_on(inbox.fill(&mut reader)).unwrap();
                received.extend(std::iter::from_fn(|| inbox.next_frame().unwrap()));
            }
        }
        assert!(received == sent);
    }

    #[test]
    fn a_long_frame_gets_its_memory_as_it_arrives() {
        let mut frame = vec![0; 5 * TRUSTED_BYTES_MAX];
        frame.iter_mut().step_by(4093).for_each(|byte| *byte = 7);
        let wire = [&(frame.len() as u32).to_le_bytes()[..], &frame].concat();
        let mut inbox = Inbox::default();
        for mut piece in wire.chunks(100_000) {
            while !piece.is_empty() {
                block_on(inbox.fill(&mut piece)).unwrap();
                assert!(inbox.block.len() <= TRUSTED_BYTES_MAX.max(BLOCK_GROWTH * inbox.filled));
            }
        }
        assert!(inbox.next_frame().unwrap().unwrap() == frame);
    }

    /// The first release could log an entry of this size, and then never send it.
    #[test]
    fn a_frame_of_280_mb_arrives_and_leaves_room_for_what_follows_it() {
        const ENTRY_BYTES: usize = 280_000_000;
        let (mut outbox, mut inbox) = (SendQueue::default(), Inbox::default());
        assert!(outbox.push(&mut vec![1], &mut vec![vec![0; ENTRY_BYTES].into()]));
        assert!(outbox.push(&mut vec![2], &mut Vec::new()));
        assert_eq!(outbox.backlog_bytes(), 2 * LENGTH_BYTES + 1);

        let (mut wire, mut received) = (vec![0; 1 << 20], Vec::new());
        while outbox.bytes() > 0 {
            let mut writer = futures::io::Cursor::new(&mut wire[..]);
            let written = block_on(std::future::poll_fn(|context| outbox.poll_write(context, &mut writer))).unwrap();
            let mut reader = &wire[..written];
            while !reader.is_empty() {
                block_on(inbox.fill(&mut reader)).unwrap();
                received.extend(std::iter::from_fn(|| inbox.next_frame().unwrap()).map(|it| (it[0], it.len())));
            }
        }
        assert_eq!(received, [(1, 1 + ENTRY_BYTES), (2, 1)]);
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_bytes_arrive() {
        let mut inbox = Inbox::default();
        block_on(inbox.fill(&mut &u32::MAX.to_le_bytes()[..])).unwrap();
        assert!(inbox.next_frame().is_err());
    }
}
