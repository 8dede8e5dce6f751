//! Moving frames' bytes through a socket with few calls, and with no buffer for an idle connection.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::io::{AsyncRead, AsyncWrite};

/// The most that one read takes from a socket.
const READ_BYTES_MAX: usize = 128 << 10;
/// An empty buffer goes back to its thread, which keeps this many, of up to this size.
const SPARES_MAX: usize = 16;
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
            match ready!(Pin::new(&mut *socket).poll_write(context, &self.bytes[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => self.written += length,
            }
        }
        self.written = 0;
        let mut spare = std::mem::take(&mut self.bytes);
        if (1..=SPARE_BYTES_MAX).contains(&spare.capacity()) {
            spare.clear();
            SPARES.with_borrow_mut(|spares| spares.extend((spares.len() < SPARES_MAX).then_some(spare)));
        }
        if self.needs_flush {
            ready!(Pin::new(socket).poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}
