//! A socket that turns all that one turn of its task writes into one system call.
//!
//! h2 flushes after every frame of a few hundred bytes, and tries to read whenever it is polled.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures::io::{AsyncRead, AsyncWrite};

use super::authority::AuthorityMender;
use crate::engine::account::{ROUGH_STEP_BYTES, Reservation};
use crate::wire::WriteBuffer;

/// Output is written before the turn ends once it reaches this size, or one rough step while memory is short.
const OUTPUT_BYTES_MAX: usize = 256 << 10;

pub struct CoalescingSocket<S>(Rc<RefCell<State<S>>>);

struct State<S> {
    stream: S,
    mender: AuthorityMender,
    output: WriteBuffer,
    reservation: Reservation,
    read_bytes_total: u64,
    /// The stream has answered `Pending` in this turn, so it will wake the task and need not be asked again.
    reading_waits: bool,
    writing_waits: bool,
}

impl<S> Clone for CoalescingSocket<S> {
    fn clone(&self) -> Self {
        Self(Rc::clone(&self.0))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> CoalescingSocket<S> {
    pub fn new(stream: S, reservation: Reservation) -> Self {
        Self(Rc::new(RefCell::new(State {
            stream,
            mender: AuthorityMender::default(),
            output: WriteBuffer::default(),
            reservation,
            read_bytes_total: 0,
            reading_waits: false,
            writing_waits: false,
        })))
    }

    pub fn read_bytes_total(&self) -> u64 {
        self.0.borrow().read_bytes_total
    }

    /// Runs `user`, which alone reads and writes this socket, and sends its output after each turn.
    pub async fn drive(&self, mut user: Pin<&mut impl Future<Output = Result<(), h2::Error>>>) -> io::Result<()> {
        poll_fn(|context| {
            {
                let mut state = self.0.borrow_mut();
                (state.reading_waits, state.writing_waits) = (false, false);
            }
            let ending = user.as_mut().poll(context);
            let mut state = self.0.borrow_mut();
            _ = state.poll_drain(context)?;
            let held_bytes = state.output.held_bytes();
            state.reservation.set_roughly(held_bytes);
            ending.map_err(io::Error::other)
        })
        .await
    }
}

impl<S: AsyncWrite + Unpin> State<S> {
    fn poll_drain(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::replace(&mut self.writing_waits, true) {
            return Poll::Pending;
        }
        ready!(self.output.poll_write(&mut self.stream, context))?;
        self.writing_waits = false;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> tokio::io::AsyncRead for CoalescingSocket<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = &mut *self.0.borrow_mut();
        if std::mem::replace(&mut state.reading_waits, true) {
            return Poll::Pending;
        }
        let count = ready!(state.mender.poll_read(Pin::new(&mut state.stream), context, buffer.initialize_unfilled()))?;
        buffer.advance(count);
        state.read_bytes_total += count as u64;
        state.reading_waits = false;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> tokio::io::AsyncWrite for CoalescingSocket<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut state = self.0.borrow_mut();
        let bytes_max = if state.reservation.is_short() { ROUGH_STEP_BYTES } else { OUTPUT_BYTES_MAX };
        if state.writing_waits || state.output.held_bytes() >= bytes_max {
            ready!(state.poll_drain(context))?;
        }
        let taken = &bytes[..bytes.len().min(bytes_max)];
        state.output.buffer().extend_from_slice(taken);
        Poll::Ready(Ok(taken.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.borrow_mut();
        ready!(state.poll_drain(context))?;
        Pin::new(&mut state.stream).poll_close(context)
    }
}
