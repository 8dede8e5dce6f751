//! Reading a request's body as messages, in bounded memory and time.

use std::pin::{Pin, pin};
use std::rc::Rc;

use bytes::Bytes;
use futures::future::{Either, select};
use futures::stream::{self, LocalBoxStream, StreamExt};

use super::STALL_TIMEOUT;
use super::framing::Deframer;
use super::status::{Code, Status};
use crate::engine::account::{Class, Reservation};
use crate::serve::Service;

/// An unfinished message has its reservation grown whenever it has grown by this much.
const RESERVED_STEP_BYTES: usize = 1 << 10;

/// How far a message may exceed the limit on requests and still be read, to be refused in etcd's words.
const MESSAGE_SLACK_BYTES: usize = 512 << 10;

pub const STALLED: Status = Status::fixed(Code::DeadlineExceeded, "flotilla: the request did not arrive in time");
pub const CUT_SHORT: Status = Status::fixed(Code::InvalidArgument, "flotilla: the request ends inside a message");

/// A request's body, cut wherever the transport cut it.
pub type Body = LocalBoxStream<'static, Result<Bytes, Status>>;

/// What a method is asked: protobuf messages, without their prefixes.
pub type Requests = LocalBoxStream<'static, Result<Bytes, Status>>;

pub fn message_bytes_max(service: &Service) -> usize {
    service.limits().request_bytes_max + MESSAGE_SLACK_BYTES
}

/// Finds the messages in a body.
pub trait Splitter {
    /// Called only once `next_message` has returned `None`.
    fn push(&mut self, data: Bytes);
    fn next_message(&mut self) -> Result<Option<Bytes>, Status>;
    fn held_bytes(&self) -> usize;
}

impl Splitter for Deframer {
    fn push(&mut self, data: Bytes) {
        self.push(data);
    }

    fn next_message(&mut self) -> Result<Option<Bytes>, Status> {
        Ok(self.next_message()?)
    }

    fn held_bytes(&self) -> usize {
        self.held_bytes()
    }
}

pub fn messages(service: Rc<Service>, body: Body, splitter: impl Splitter + 'static) -> Requests {
    stream::try_unfold((service, body, splitter), |(service, mut body, mut splitter)| async move {
        let message = next_message(&service, &mut body, &mut splitter).await?;
        Ok(message.map(|message| (message, (service, body, splitter))))
    })
    .boxed_local()
}

async fn next_message(
    service: &Service,
    body: &mut Body,
    splitter: &mut impl Splitter,
) -> Result<Option<Bytes>, Status> {
    // A stream may be silent between messages, so the clock starts with a message's first byte.
    let mut deadline = pin!(async { service.sleep(STALL_TIMEOUT).await });
    let mut reservation: Option<Reservation> = None;
    loop {
        if let Some(message) = splitter.next_message()? {
            return Ok(Some(if reservation.is_none() { message } else { charged(message, reservation) }));
        }
        let grown_bytes = splitter.held_bytes().saturating_sub(reservation.as_ref().map_or(0, Reservation::bytes));
        if grown_bytes >= RESERVED_STEP_BYTES {
            reservation.get_or_insert_with(|| service.account().open(Class::Requests)).try_grow(grown_bytes)?;
        }
        let data = match splitter.held_bytes() {
            0 => body.next().await,
            _ => Some(before(deadline.as_mut(), body.next()).await.ok_or(STALLED)?.ok_or(CUT_SHORT)?),
        };
        let Some(data) = data else { return Ok(None) };
        splitter.push(data?);
    }
}

/// Keeps `reservation` for as long as any part of `message` lives: a request's keys and values are slices of it.
pub fn charged(message: Bytes, reservation: impl Send + 'static) -> Bytes {
    struct Charged<P> {
        message: Bytes,
        _reservation: P,
    }
    impl<P> AsRef<[u8]> for Charged<P> {
        fn as_ref(&self) -> &[u8] {
            &self.message
        }
    }
    Bytes::from_owner(Charged { message, _reservation: reservation })
}

/// The result of `work`, or `None` if `deadline` comes first.
pub async fn before<T>(deadline: Pin<&mut impl Future<Output = ()>>, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), deadline).await {
        Either::Left((result, _)) => Some(result),
        Either::Right(_) => None,
    }
}

/// The result of `work`, or `None` if it waits longer than a client may stall. It sets no timer unless it waits.
pub async fn unless_stalled<T>(service: &Service, work: impl Future<Output = T>) -> Option<T> {
    before(pin!(async { service.sleep(STALL_TIMEOUT).await }), work).await
}
