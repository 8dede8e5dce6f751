//! Moving frames' bytes through a socket with few calls, and with no buffer for an idle connection.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::io::{AsyncRead, AsyncWrite};

/// The most that one read takes from a socket.
const READ_BYTES_MAX: usize = 128 << 10;
/// An empty buffer goes back to its thread, which keeps this many, of up to this size together and each.
const SPARES_MAX: usize = 16;
const SPARES_BYTES_MAX: usize = 2 << 20;
const SPARE_BYTES_MAX: usize = 512 << 10;

thread_local! {
    static READ_BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BYTES_MAX].into());
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Reads once into this thread's buffer, and lends what came to `take`: nothing, at the end of the stream.
pub fn poll_read_with<T>(
    socket: &mut (impl AsyncRead + Unpin),
    context: &mut Context<'_>,
    take: impl FnOnce(&[u8]) -> T,
) -> Poll<io::Result<T>> {
    READ_BUFFER.with_borrow_mut(|buffer| {
        let length = ready!(Pin::new(socket).poll_read(context, buffer))?;
        Poll::Ready(Ok(take(&buffer[..length])))
    })
}

/// Bytes on their way to a socket.
#[derive(Debug, Default)]
pub struct WriteBuffer {
    bytes: Vec<u8>,
    written: usize,
    needs_flush: bool,
    /// A write has had to wait since the buffer was last empty.
    has_waited: bool,
}

fn keep_spare(mut spare: Vec<u8>) {
    if (1..=SPARE_BYTES_MAX).contains(&spare.capacity()) {
        spare.clear();
        SPARES.with_borrow_mut(|spares| {
            let bytes: usize = spares.iter().chain([&spare]).map(Vec::capacity).sum();
            spares.extend((spares.len() < SPARES_MAX && bytes <= SPARES_BYTES_MAX).then_some(spare));
        });
    }
}

impl WriteBuffer {
    /// The bytes held: those written are let go only when all are.
    pub fn held_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Where to append frames.
    #[inline]
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes = SPARES.with_borrow_mut(Vec::pop).unwrap_or_default();
        }
        &mut self.bytes
    }

    /// Ready when everything has been written.
    pub fn poll_write(
        &mut self,
        socket: &mut (impl AsyncWrite + Unpin),
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while self.written < self.bytes.len() {
            self.needs_flush = true;
            match Pin::new(&mut *socket).poll_write(context, &self.bytes[self.written..])? {
                Poll::Ready(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Poll::Ready(length) => self.written += length,
                Poll::Pending => {
                    self.give_back_room();
                    return Poll::Pending;
                }
            }
        }
        (self.written, self.has_waited) = (0, false);
        keep_spare(std::mem::take(&mut self.bytes));
        if self.needs_flush {
            ready!(Pin::new(socket).poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    /// The wait may be long, and thousands of connections may wait. Only the first wait copies, or a buffer that is
    /// given a little at a time would be copied for each.
    #[cold]
    fn give_back_room(&mut self) {
        if !std::mem::replace(&mut self.has_waited, true) && self.bytes.capacity() <= SPARE_BYTES_MAX {
            let exact = self.bytes.to_vec();
            keep_spare(std::mem::replace(&mut self.bytes, exact));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    /// Takes no more than it has room for.
    #[derive(Default)]
    struct Narrow {
        taken: Vec<u8>,
        room_bytes: usize,
    }

    impl AsyncWrite for Narrow {
        fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
            let length = bytes.len().min(self.room_bytes);
            self.room_bytes -= length;
            self.taken.extend(&bytes[..length]);
            if length == 0 { Poll::Pending } else { Poll::Ready(Ok(length)) }
        }

        fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }

        fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }
    }

    #[test]
    fn a_buffer_that_waits_for_its_socket_holds_only_its_bytes_and_loses_none() {
        let (mut outbox, mut socket, mut sent) = (WriteBuffer::default(), Narrow::default(), Vec::new());
        let context = &mut Context::from_waker(Waker::noop());
        for _ in 0..2 {
            for reply in (0..9).map(|number| [number; 15_000]) {
                outbox.buffer().extend(reply);
                sent.extend(reply);
            }
            socket.room_bytes = 1000;
            assert!(outbox.poll_write(&mut socket, context).is_pending());
            assert_eq!(outbox.bytes.capacity(), 9 * 15_000);

            socket.room_bytes = usize::MAX;
            assert!(matches!(outbox.poll_write(&mut socket, context), Poll::Ready(Ok(()))));
            assert_eq!(outbox.bytes.capacity(), 0);
        }
        assert!(socket.taken == sent);
    }
}
