//! The node's memory account: what clients make it hold, besides the data.
//!
//! Each class of use has a floor that no other can take. What a class holds above its floor comes from a pool that all
//! share. So one class can use most of the account, and can never shut another out.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::api::Error;
use crate::engine::sync::AtomicUsize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// What a connection takes while it is idle.
    Connections,
    /// Open streams, watches and waits for locks, which may last for ever.
    Streams,
    /// Small requests and replies on their way. Their holders hold back while it is short.
    Traffic,
    /// Large requests, from their first byte to their answer.
    Requests,
    /// Results that are not yet encoded, and large replies that are not yet written.
    Replies,
    /// The same, when so large that a few would shut the others out.
    BulkyReplies,
    /// Watch events that wait for their clients. Watches fall behind while it is short.
    Events,
}

impl Class {
    pub const ALL: [Self; 7] = [
        Self::Connections,
        Self::Streams,
        Self::Traffic,
        Self::Requests,
        Self::Replies,
        Self::BulkyReplies,
        Self::Events,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Streams => "streams",
            Self::Traffic => "traffic",
            Self::Requests => "requests",
            Self::Replies => "replies",
            Self::BulkyReplies => "bulky_replies",
            Self::Events => "events",
        }
    }
}

/// A class's floor is this fraction of the account.
const FLOOR_DIVISOR: usize = 16;
/// What changes with every request is counted in whole steps of this size. A connection reserves one as it opens.
pub const ROUGH_STEP_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Account {
    floor_bytes: usize,
    pool_bytes: usize,
    held_bytes: [AtomicUsize; Class::ALL.len()],
}

impl Account {
    pub fn new(total_bytes: usize) -> Arc<Self> {
        let floor_bytes = total_bytes / FLOOR_DIVISOR;
        let pool_bytes = total_bytes - floor_bytes * Class::ALL.len();
        Arc::new(Self { floor_bytes, pool_bytes, held_bytes: Default::default() })
    }

    /// The most that one class can ever be granted.
    pub fn class_bytes_max(&self) -> usize {
        self.floor_bytes + self.pool_bytes
    }

    pub fn held_bytes(&self, class: Class) -> usize {
        self.held_bytes[class as usize].load(SeqCst)
    }

    /// What is left of the class's floor and of the pool.
    pub fn free_bytes(&self, class: Class) -> usize {
        self.floor_bytes.saturating_sub(self.held_bytes(class)) + self.pool_bytes.saturating_sub(self.pooled_bytes())
    }

    /// A reservation of nothing, to be grown.
    pub fn open(self: &Arc<Self>, class: Class) -> Reservation {
        Reservation { account: self.clone(), class, bytes: 0 }
    }

    pub fn reserve(self: &Arc<Self>, class: Class, bytes: usize) -> Result<Reservation, Error> {
        let mut reservation = self.open(class);
        reservation.try_grow(bytes).map(|()| reservation)
    }

    /// True if the class is past its floor, and the pool is overdrawn.
    #[inline]
    pub fn is_short(&self, class: Class) -> bool {
        self.held_bytes(class) > self.floor_bytes && self.pooled_bytes() > self.pool_bytes
    }

    /// True if half of the class's floor, or of the pool, would still be free. Memory that only makes things faster is
    /// taken only then.
    pub fn can_spare(&self, class: Class, bytes: usize) -> bool {
        self.held_bytes(class) + bytes <= self.floor_bytes / 2 || self.pooled_bytes() + bytes <= self.pool_bytes / 2
    }

    fn pooled_bytes(&self) -> usize {
        Class::ALL.iter().map(|&class| self.held_bytes(class).saturating_sub(self.floor_bytes)).sum()
    }
}

/// A part of the account, which dropping gives back.
#[must_use]
#[derive(Debug)]
pub struct Reservation {
    account: Arc<Account>,
    class: Class,
    bytes: usize,
}

impl Reservation {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    #[inline]
    pub fn is_short(&self) -> bool {
        self.account.is_short(self.class)
    }

    /// For memory that is yet to be taken.
    pub fn try_grow(&mut self, bytes: usize) -> Result<(), Error> {
        // Adding first means that of two that race for the last bytes, at least one sees the other.
        self.grow(bytes);
        if self.is_short() {
            self.set(self.bytes - bytes);
            return Err(Error::TooManyRequests);
        }
        Ok(())
    }

    /// For memory that is already taken. It may overdraw the account, so the holder must heed [`Self::is_short`].
    pub fn grow(&mut self, bytes: usize) {
        self.set(self.bytes + bytes);
    }

    /// As [`Self::grow`], up or down. It touches nothing shared unless the size changes.
    #[inline]
    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let held = &self.account.held_bytes[self.class as usize];
        if bytes > before {
            held.fetch_add(bytes - before, SeqCst);
        } else if bytes < before {
            held.fetch_sub(before - bytes, Relaxed);
        }
    }

    /// As [`Self::set`], rounded down to a whole step so that the account is seldom touched. True if it is short.
    #[inline]
    pub fn set_roughly(&mut self, bytes: usize) -> bool {
        self.set(bytes - bytes % ROUGH_STEP_BYTES);
        self.is_short()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_class_may_take_the_pool_and_the_others_keep_their_floors() {
        let account = Account::new(1600);
        assert_eq!(account.reserve(Class::Streams, 1001).err(), Some(Error::TooManyRequests));
        let greedy = account.reserve(Class::Streams, 1000).unwrap();
        let others = Class::ALL.into_iter().filter(|&class| class != Class::Streams);
        let mut floors: Vec<_> = others.map(|class| account.reserve(class, 100).unwrap()).collect();
        assert!(floors.iter_mut().all(|floor| floor.try_grow(1).is_err()));
        assert_eq!(Class::ALL.map(|class| account.held_bytes(class)).iter().sum::<usize>(), 1600);
        assert_eq!(account.free_bytes(Class::Events), 0);
        drop(greedy);
        assert_eq!([Class::Streams, Class::Events].map(|class| account.free_bytes(class)), [1000, 900]);
        assert_eq!(floors[0].try_grow(900), Ok(()));
    }

    #[test]
    fn an_overdraft_makes_short_only_the_classes_that_are_past_their_floors() {
        let account = Account::new(1600);
        let (mut traffic, mut events) = (account.open(Class::Traffic), account.open(Class::Events));
        traffic.set(550);
        assert!(account.can_spare(Class::Events, 50) && !account.can_spare(Class::Events, 51));
        traffic.set(1001);
        events.set(100);
        assert!(traffic.is_short() && !events.is_short());
        events.grow(1);
        traffic.set(1000);
        assert!(traffic.is_short() && events.is_short());
        drop(events);
        assert!(!traffic.is_short());
    }
}
