//! Messages for the properties of the peer protocol.

use bytes::Bytes;
use fastrand::Rng;

use super::message::{Attempt, Body};
use super::{Message, RoundId};
use crate::api::{MemberId, Term};
use crate::engine::types::{Configuration, Encode, Entry, EntryId, EntryKind, LogIndex};

/// Most are appends, which carry `command`.
pub fn example(rng: &mut Rng, command: Bytes) -> Message {
    let (term, attempt, round) = (Term(rng.u64(1..9)), Attempt(rng.u64(..9)), RoundId(rng.u64(..9)));
    let last = EntryId { term, index: LogIndex(rng.u64(..99)) };
    let body = match rng.u8(..16) {
        0 => Body::PreVote { last },
        1 => Body::Vote { last },
        2 => Body::Accepted { last },
        3 => Body::Rejected { hint: last, attempt },
        4 => Body::Heartbeat { commit: last, round },
        5 => Body::HeartbeatReply { last: last.index, round },
        _ => Body::Append { previous: last, commit: last.index, attempt },
    };
    let mut message = Message::new(term, body);
    if message.is_bulk() {
        let configuration = Configuration { voters: vec![MemberId(1)], learners: vec![MemberId(2)] }.encode();
        let contents = [
            (EntryKind::Blank, Bytes::new()),
            (EntryKind::Configuration, configuration.into()),
            (EntryKind::Command, command),
        ];
        let entry = |((kind, data), index)| Entry { id: EntryId { term, index: LogIndex(index) }, kind, data };
        message.entries.extend(contents.into_iter().skip(rng.usize(..3)).zip(last.index.0 + 1..).map(entry));
    }
    message
}

/// The data of its entries that are for the layer above.
pub fn commands(message: &Message) -> impl Iterator<Item = &Bytes> {
    message.entries.iter().filter(|entry| entry.kind == EntryKind::Command).map(|entry| &entry.data)
}
