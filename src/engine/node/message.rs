//! What nodes say to one another. Any message may be lost, repeated or overtaken.

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

use super::{Call, Unsound};
use crate::api::{Outcome, ReplicaHash, Revision, Term};
use crate::engine::auth::TokenDeadline;
use crate::engine::order::Notice;
use crate::engine::raft;
use crate::engine::types::{Encode, EntryId, LogIndex, SHARDS_MAX, ShardId, Undecodable, decode};

/// Each lane has its own connection, so that heartbeats and votes never wait behind data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    Control,
    Bulk,
}

#[derive(Clone, Debug)]
pub struct PeerMessage(pub(super) Body);

#[derive(Clone, Debug)]
pub(super) enum Body {
    Raft(ShardId, raft::Message),
    Note(Note),
}

/// One core in one life of a process. Replies to another life's requests must not be taken for this one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub(super) struct Sender {
    pub core: u8,
    pub life: u64,
}

#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub(super) enum Note {
    /// The sender leads groups in this term: all of them, as a working primary, if there is a notice.
    Heartbeat {
        term: Term,
        notice: Option<Notice>,
        /// For each shard, how much of the log every member has, so that no one need keep it in memory.
        held_by_all: Vec<LogIndex>,
    },
    Frontier(Notice),
    /// Campaign in every group at this term, without a pre-vote.
    CampaignNow(Term),
    /// Asks the primary for a frontier, confirmed after this arrives.
    AskFrontier {
        sender: Sender,
        number: u64,
    },
    ConfirmedFrontier {
        sender: Sender,
        number: u64,
        notice: Notice,
    },
    /// Calls for the primary of `term`, numbered in ascending order.
    Forward {
        sender: Sender,
        term: Term,
        calls: Vec<(u64, Call)>,
    },
    /// No outcome means that the call was not evaluated. The notice covers what was.
    Answers {
        sender: Sender,
        answers: Vec<(u64, Option<Outcome>)>,
        notice: Option<Notice>,
    },
    Snapshot {
        shard: ShardId,
        part: SnapshotPart,
    },
    /// The sender's entry in the member list lacks these.
    Publish {
        name: String,
        client_urls: Vec<String>,
    },
    AskHash(Revision),
    Hash(ReplicaHash),
    /// The receiver is no longer a member.
    Removed,
    /// Sent only by 0.1.0, before a large delete, and ignored.
    Lull {
        micros: u64,
    },
    /// The sender's clients have used these tokens. Only in format 2.
    TokensUsed(Vec<TokenDeadline>),
    /// The receiver must be rebuilt. Not in format 1.
    Condemned(Unsound),
    /// The entry is committed, and the primary wants to know when it is applied. Not in format 1.
    AskApplied {
        shard: ShardId,
        entry: EntryId,
    },
    Applied {
        shard: ShardId,
        index: LogIndex,
    },
}

/// A transfer has a number that no other shares, and its chunks count from 0.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub(super) enum SnapshotPart {
    /// No data marks the end.
    Chunk { term: Term, transfer: u64, number: u64, data: Option<Bytes> },
    /// Every chunk before `next` has been taken.
    Ack { transfer: u64, next: u64 },
    /// The snapshot is installed, or not wanted.
    Over { transfer: u64 },
}

/// A message starts with the number of its Raft group, or with this.
const NOTE_TAG: u8 = u8::MAX;

impl PeerMessage {
    pub fn lane(&self) -> Lane {
        let is_bulk = match &self.0 {
            Body::Raft(_, message) => message.is_bulk(),
            Body::Note(note) => matches!(
                note,
                Note::Frontier(_)
                    | Note::Forward { .. }
                    | Note::Answers { .. }
                    | Note::Snapshot { part: SnapshotPart::Chunk { .. }, .. }
            ),
        };
        if is_bulk { Lane::Bulk } else { Lane::Control }
    }

    pub fn is_snapshot(&self) -> bool {
        matches!(self.0, Body::Note(Note::Snapshot { part: SnapshotPart::Chunk { .. }, .. }))
    }

    /// Appends the message's head to `head`. On the wire it is followed by what this adds to `payloads`.
    pub fn encode(&self, mut head: Vec<u8>, payloads: &mut Vec<Bytes>) -> Vec<u8> {
        match &self.0 {
            Body::Raft(shard, message) => {
                head.push(shard.0);
                message.encode(head, payloads)
            }
            Body::Note(note) => {
                head.push(NOTE_TAG);
                note.encode_onto(head)
            }
        }
    }

    pub fn decode(bytes: Bytes) -> Result<Self, Undecodable> {
        match bytes.first().copied() {
            Some(NOTE_TAG) => decode::<Note>(&bytes[1..]).map(Self::from),
            Some(shard) if usize::from(shard) < SHARDS_MAX => {
                Ok(Self(Body::Raft(ShardId(shard), raft::Message::decode(bytes.slice(1..))?)))
            }
            _ => Err(Undecodable),
        }
    }
}

impl From<Note> for PeerMessage {
    fn from(note: Note) -> Self {
        Self(Body::Note(note))
    }
}
