//! Encoding only a part of an event. A large one is written in many chunks, and while memory is too short to keep its
//! encoding, making all of it for each would take the core from every other client.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::encoding::encode_varint;

use super::outbound::{Fields, Writer};

const VARINT_BYTES_MAX: usize = 10;

/// Is given a whole encoding, and appends only the bytes of `part`. The others cost next to nothing.
pub struct Excerpt<'a> {
    part: Range<usize>,
    out: &'a mut Vec<u8>,
    length: usize,
}

impl<'a> Excerpt<'a> {
    /// Returns the length of the whole.
    pub fn take(part: Range<usize>, out: &'a mut Vec<u8>, encode: impl FnOnce(&mut Self)) -> usize {
        let mut excerpt = Self { part, out, length: 0 };
        encode(&mut excerpt);
        excerpt.length
    }

    pub fn base64(&mut self, bytes: &[u8]) {
        // Each 3 bytes are spelled by themselves, as 4 letters.
        let wanted = self.advance(bytes.len().div_ceil(3) * 4);
        if !wanted.is_empty() {
            let letters =
                BASE64_STANDARD.encode(&bytes[wanted.start / 4 * 3..bytes.len().min(wanted.end.div_ceil(4) * 3)]);
            self.out.extend_from_slice(&letters.as_bytes()[wanted.start % 4..][..wanted.len()]);
        }
    }

    /// Which of the next `count` bytes are wanted.
    fn advance(&mut self, count: usize) -> Range<usize> {
        let [start, end] = [self.part.start, self.part.end].map(|at| at.saturating_sub(self.length).min(count));
        self.length += count;
        start..end
    }
}

impl Writer for Excerpt<'_> {
    fn varint(&mut self, value: u64) {
        let mut bytes = [0; VARINT_BYTES_MAX];
        let mut rest = &mut bytes[..];
        encode_varint(value, &mut rest);
        let length = VARINT_BYTES_MAX - rest.len();
        self.raw(&bytes[..length]);
    }

    fn raw(&mut self, bytes: &[u8]) {
        let wanted = self.advance(bytes.len());
        self.out.extend_from_slice(&bytes[wanted]);
    }

    fn measured(&mut self, message: &impl Fields, _: usize) {
        message.write(self);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_is_that_part_of_the_whole() {
        let whole = b"<MDEyMzQ1Njc=\xac\x02>";
        for (start, end) in (0..20).flat_map(|start| (start..20).map(move |end| (start, end))) {
            let mut part = Vec::new();
            let length = Excerpt::take(start..end, &mut part, |out| {
                out.raw(b"<");
                out.base64(b"01234567");
                out.varint(300);
                out.raw(b">");
            });
            assert_eq!((length, &part[..]), (whole.len(), &whole[start.min(length)..end.min(length)]));
        }
    }
}
