//! Finds where each JSON object of a body ends, reading each byte once however the body is cut.

use bytes::{Buf, Bytes};

use crate::api::Error;
use crate::protocol::etcd::inbound::Splitter;
use crate::protocol::etcd::status::{Code, Status};

/// It only matches braces outside strings. Whether an object is valid is for the parser to say.
#[derive(Default)]
pub struct ObjectSplitter {
    object_bytes_max: usize,
    items_max: usize,
    /// The braces and commas of the object so far. Each stands for hundreds of bytes once it is parsed.
    item_count: usize,
    /// The start of an object whose end has not been found.
    partial: Vec<u8>,
    unread: Bytes,
    depth: usize,
    place: Place,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Structure,
    Text,
    Escape,
}

impl ObjectSplitter {
    pub fn new(object_bytes_max: usize, items_max: usize) -> Self {
        Self { object_bytes_max, items_max, ..Self::default() }
    }

    /// How much of `unread` it takes to end the object or to pass its limit on items, if that is enough.
    fn scan(&mut self) -> Option<usize> {
        let last = self.unread.iter().position(|byte| {
            match (self.place, byte) {
                (Place::Structure, b'{') => (self.depth, self.item_count) = (self.depth + 1, self.item_count + 1),
                (Place::Structure, b',') => self.item_count += 1,
                (Place::Structure, b'}') => self.depth -= 1,
                (Place::Structure, b'"') | (Place::Escape, _) => self.place = Place::Text,
                (Place::Text, b'"') => self.place = Place::Structure,
                (Place::Text, b'\\') => self.place = Place::Escape,
                _ => {}
            }
            self.depth == 0 || self.item_count > self.items_max
        });
        last.map(|last| last + 1)
    }
}

impl Splitter for ObjectSplitter {
    fn push(&mut self, data: Bytes) {
        assert!(self.unread.is_empty(), "objects are taken before more data is pushed");
        self.unread = data;
    }

    fn next_message(&mut self) -> Result<Option<Bytes>, Status> {
        if self.depth == 0 {
            self.item_count = 0;
            self.unread.advance(self.unread.len() - self.unread.trim_ascii_start().len());
            if self.unread.first().is_some_and(|&first| first != b'{') {
                return Err(Status::fixed(Code::InvalidArgument, "flotilla: a request must be a JSON object"));
            }
        }
        let end = self.scan();
        let piece = self.unread.split_to(end.unwrap_or(self.unread.len()));
        if self.partial.len() + piece.len() > self.object_bytes_max {
            let message = format_args!("flotilla: the request is larger than {} bytes of JSON", self.object_bytes_max);
            return Err(Status::new(Code::ResourceExhausted, message));
        }
        if self.item_count > self.items_max {
            return Err(Error::TooManyOps.into());
        }
        if end.is_some() && self.partial.is_empty() {
            return Ok(Some(piece));
        }
        self.partial.extend_from_slice(&piece);
        Ok(end.map(|_| std::mem::take(&mut self.partial).into()))
    }

    fn held_bytes(&self) -> usize {
        self.partial.len() + self.unread.len()
    }
}
