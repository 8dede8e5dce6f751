//! Lets in the Go clients whose `:authority` is no authority.
//!
//! etcdctl 3.4 sends its endpoint's whole URL there for `endpoint status` and the like, and the 3.5.0 client sends
//! `#initially=[…]` on every call. etcd ignores the field. h2 refuses such a call and has no setting for it, so the
//! field is renamed before h2 sees it. A connection whose first call needs nothing is read directly from then on.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::io::AsyncRead;

const PREFACE_BYTES: usize = 24;
const FRAME_HEAD_BYTES: usize = 9;
/// HTTP/2's default, which we never raise.
const FRAME_PAYLOAD_BYTES_MAX: usize = 16 << 10;
pub(super) const HEADERS_FRAME: u8 = 1;
const PADDED_OR_PRIORITY_FLAGS: u8 = 0x28;

/// HPACK's "add a field with this name to the table", for two names of equal length: so both ends' tables go on
/// evicting in step.
pub(super) const NEW_AUTHORITY: u8 = 0x40 | 1;
pub(super) const NEW_USER_AGENT: u8 = 0x40 | 58;

/// How the values start, as text and in HPACK's Huffman code.
const BAD_STARTS: [(&[u8], &[u8]); 3] =
    [(b"http://", b"\x9d\x29\xae\xe3\x0c"), (b"https://", b"\x9d\x29\xad\x17\x18"), (b"#i", b"\xff\xa3")];

#[derive(Default)]
pub struct AuthorityMender {
    phase: Phase,
    /// Read from the stream and not yet passed on. The first `checked` bytes may go.
    held: Vec<u8>,
    checked: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Preface,
    BeforeFirstCall,
    Mending,
    Unneeded,
}

impl AuthorityMender {
    pub fn poll_read(
        &mut self,
        mut stream: Pin<&mut impl AsyncRead>,
        context: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        while self.checked == 0 {
            let count = ready!(stream.as_mut().poll_read(context, out))?;
            if self.phase == Phase::Unneeded || count == 0 {
                return Poll::Ready(Ok(count));
            }
            self.held.extend_from_slice(&out[..count]);
            while self.check_next_frame().is_some() {}
        }
        let count = self.checked.min(out.len());
        out[..count].copy_from_slice(&self.held[..count]);
        (self.held, self.checked) = (self.held.split_off(count), self.checked - count);
        Poll::Ready(Ok(count))
    }

    /// `None` once nothing whole is left to check.
    fn check_next_frame(&mut self) -> Option<()> {
        let rest = &mut self.held[self.checked..];
        self.checked += match self.phase {
            Phase::Unneeded => Some(rest.len()).filter(|&length| length > 0)?,
            Phase::Preface => {
                rest.get(..PREFACE_BYTES)?;
                self.phase = Phase::BeforeFirstCall;
                PREFACE_BYTES
            }
            Phase::BeforeFirstCall | Phase::Mending => {
                let (&mut [high, middle, low, kind, flags, ..], rest) =
                    rest.split_first_chunk_mut::<FRAME_HEAD_BYTES>()?;
                let length = u32::from_be_bytes([0, high, middle, low]) as usize;
                if length > FRAME_PAYLOAD_BYTES_MAX {
                    self.phase = Phase::Unneeded;
                    return Some(());
                }
                let payload = rest.get_mut(..length)?;
                if kind == HEADERS_FRAME {
                    match bad_authority_in(payload).filter(|_| flags & PADDED_OR_PRIORITY_FLAGS == 0) {
                        Some(index) => (payload[index], self.phase) = (NEW_USER_AGENT, Phase::Mending),
                        None if self.phase == Phase::BeforeFirstCall => self.phase = Phase::Unneeded,
                        None => {}
                    }
                }
                FRAME_HEAD_BYTES + length
            }
        };
        Some(())
    }
}

/// Go sends `:method`, `:scheme`, `:path` and then `:authority`, so an ordinary field may take the last one's place.
fn bad_authority_in(block: &[u8]) -> Option<usize> {
    let [0x83, 0x86 | 0x87, path @ ..] = block else { return None };
    let authority = match path {
        [0x80..=0xff, ..] => after_integer(path)?,
        [0x44 | 0x45, length, rest @ ..] if length & 0x7f < 0x7f => rest.get(usize::from(length & 0x7f)..)?,
        _ => return None,
    };
    let value = authority.strip_prefix(&[NEW_AUTHORITY])?;
    let (is_coded, start) = (value.first()? & 0x80 != 0, after_integer(value)?);
    let is_bad = BAD_STARTS.iter().any(|(text, coded)| start.starts_with(if is_coded { coded } else { text }));
    is_bad.then_some(block.len() - authority.len())
}

/// Skips an HPACK integer that starts in the low seven bits of the first byte.
fn after_integer(bytes: &[u8]) -> Option<&[u8]> {
    let (first, rest) = bytes.split_first()?;
    if first & 0x7f < 0x7f { Some(rest) } else { Some(&rest[rest.iter().position(|byte| byte & 0x80 == 0)? + 1..]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::grpc::fuzzing::{mend, opening};

    #[test]
    fn only_a_bad_authority_is_renamed_however_the_stream_is_cut() {
        let (bad, good) = (["http://host:2379", "#initially=[host:2379]"], ["http:2379", "host"]);
        for piece_bytes in 1..120 {
            assert_eq!(mend(&opening(NEW_AUTHORITY, &bad), piece_bytes), opening(NEW_USER_AGENT, &bad));
            assert_eq!(mend(&opening(NEW_AUTHORITY, &good), piece_bytes), opening(NEW_AUTHORITY, &good));
        }
    }
}
