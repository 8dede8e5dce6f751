//! Keeps history for a stream, but not for one whose client has stopped reading.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use super::Service;
use crate::engine::node::Pinned;

/// A stream that takes nothing for this long, or for twice as long at most, may find its history compacted.
const IDLE_MAX: Duration = Duration::from_secs(60);

pub(super) struct StreamPin {
    pinned: RefCell<Option<Pinned>>,
    has_progressed: Cell<bool>,
}

impl StreamPin {
    pub fn new(service: &Rc<Service>, pinned: Option<Pinned>) -> Rc<Self> {
        let pin = Rc::new(Self { pinned: RefCell::new(pinned), has_progressed: Cell::new(false) });
        let (watched, timer) = (Rc::downgrade(&pin), service.clone());
        service.spawn(async move {
            loop {
                timer.sleep(IDLE_MAX).await;
                match watched.upgrade() {
                    Some(pin) if pin.has_progressed.take() => {}
                    Some(pin) => break drop(pin.pinned.take()),
                    None => break,
                }
            }
        });
        pin
    }

    pub fn note_progress(&self) {
        self.has_progressed.set(true);
    }
}
