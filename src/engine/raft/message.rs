//! What the members of a group say to each other, and its form on the wire.

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

use super::RoundId;
use crate::api::Term;
use crate::engine::types::{Configuration, Encode, Entry, EntryId, EntryKind, LogIndex, Undecodable, access, decode};

/// No honest peer counts this high, and below it no arithmetic on a term or an index overflows.
const NUMBER_MAX: u64 = 1 << 62;

const LENGTH_BYTES: usize = size_of::<u32>();

/// Counts the times that a leader has changed its mind about where a follower's log ends. One gap makes the follower
/// reject every append in flight, and the leader must act on only the first of those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) struct Attempt(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub(super) enum Body {
    /// Would you vote for a log that ends at `last`? It changes nothing at the receiver, not even the term.
    PreVote {
        last: EntryId,
    },
    PreVoteReply {
        is_granted: bool,
    },
    Vote {
        last: EntryId,
    },
    VoteGranted,
    VoteRefusedForLongerLog,
    /// The message's entries follow `previous`. With none it is a probe, which asks whether `previous` has arrived.
    Append {
        previous: EntryId,
        commit: LogIndex,
        attempt: Attempt,
    },
    /// The sender's log is durable up to `last`.
    Accepted {
        last: EntryId,
    },
    /// The sender lacks an append's `previous`, and `hint` is its last entry that may still match.
    Rejected {
        hint: EntryId,
        attempt: Attempt,
    },
    /// `commit` names its term because a heartbeat may overtake the entries that it speaks of.
    Heartbeat {
        commit: EntryId,
        round: RoundId,
    },
    /// `last` is where the sender's log ends in memory, and promises nothing.
    HeartbeatReply {
        last: LogIndex,
        round: RoundId,
    },
    /// The answer to a request from an earlier term.
    Outdated,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub(super) term: Term,
    pub(super) body: Body,
    /// Empty except in an append.
    pub(super) entries: Vec<Entry>,
}

/// On the wire a message is the head's length as a little-endian `u32`, the head, and then each entry's data.
#[derive(Archive, Serialize, Deserialize)]
struct Head {
    term: Term,
    body: Body,
    entries: Vec<EntryHead>,
}

#[derive(Archive, Serialize, Deserialize)]
struct EntryHead {
    term: Term,
    kind: EntryKind,
    data_bytes: u32,
}

impl Message {
    pub(super) const fn new(term: Term, body: Body) -> Self {
        Self { term, body, entries: Vec::new() }
    }

    /// The sender's term.
    pub fn term(&self) -> Term {
        self.term
    }

    /// Whether it belongs on the connection for data. A probe does: it tells lost appends from slow ones only because
    /// it travels behind them.
    pub fn is_bulk(&self) -> bool {
        matches!(self.body, Body::Append { .. })
    }

    /// Appends a self-delimiting head to `head`. The entries' data, which must follow it, go to `payloads` uncopied.
    pub fn encode(&self, mut head: Vec<u8>, payloads: &mut Vec<Bytes>) -> Vec<u8> {
        let length_of = |bytes: usize| u32::try_from(bytes).expect("entries and heads are under 4 GiB");
        let describe = |entry: &Entry| EntryHead {
            term: entry.id.term,
            kind: entry.kind,
            data_bytes: length_of(entry.data.len()),
        };
        let entries = self.entries.iter().map(describe).collect();
        head.extend_from_slice(&[0; LENGTH_BYTES]);
        let start = head.len();
        let mut head = Head { term: self.term, body: self.body, entries }.encode_onto(head);
        let length = length_of(head.len() - start);
        head[start - LENGTH_BYTES..start].copy_from_slice(&length.to_le_bytes());
        payloads.extend(self.entries.iter().filter(|entry| !entry.data.is_empty()).map(|entry| entry.data.clone()));
        head
    }

    /// Reads a head and its payloads. The entries share `bytes`.
    pub fn decode(mut bytes: Bytes) -> Result<Self, Undecodable> {
        let (length, rest) = bytes.split_first_chunk().ok_or(Undecodable)?;
        let head_bytes = u32::from_le_bytes(*length) as usize;
        let Head { term, body, entries: heads } = decode(rest.get(..head_bytes).ok_or(Undecodable)?)?;
        bytes::Buf::advance(&mut bytes, LENGTH_BYTES + head_bytes);

        let mut previous = match body {
            Body::Append { previous, .. } => previous,
            _ if heads.is_empty() => EntryId::default(),
            _ => return Err(Undecodable),
        };
        if term.0 > NUMBER_MAX || previous.index.0 > NUMBER_MAX {
            return Err(Undecodable);
        }
        let mut entries = Vec::with_capacity(heads.len());
        for head in heads {
            if !(previous.term..=term).contains(&head.term) || head.data_bytes as usize > bytes.len() {
                return Err(Undecodable);
            }
            let data = bytes.split_to(head.data_bytes as usize);
            if head.kind == EntryKind::Configuration {
                access::<Configuration>(&data)?;
            }
            previous = EntryId { term: head.term, index: previous.index.next() };
            entries.push(Entry { id: previous, kind: head.kind, data });
        }
        if bytes.is_empty() { Ok(Self { term, body, entries }) } else { Err(Undecodable) }
    }
}
