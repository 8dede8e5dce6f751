//! The files of one shard's directory.

use std::fmt;

use crate::engine::types::ShardId;

/// Holds one directory for each shard.
pub const SHARDS_DIRECTORY: &str = "shards";

pub fn shard_directory(shard: ShardId) -> String {
    format!("{SHARDS_DIRECTORY}/{:02}", shard.0)
}

/// A segment's name states its size, so that a truncated one is noticed and recycling is a rename alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    pub number: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileName {
    Manifest,
    PartialManifest,
    Segment(Segment),
    Checkpoint(u64),
    PartialCheckpoint(u64),
}

impl FileName {
    /// The path from the data directory.
    pub fn path(self, shard: ShardId) -> String {
        format!("{}/{self}", shard_directory(shard))
    }

    /// `None` for a name that we would not have written.
    pub fn parse(name: &str) -> Option<Self> {
        let (stem, extension) = name.split_once('.').unwrap_or((name, ""));
        let parsed = match (stem, extension) {
            ("manifest", "") => Self::Manifest,
            ("manifest", "partial") => Self::PartialManifest,
            (_, "checkpoint") => Self::Checkpoint(stem.parse().ok()?),
            (_, "checkpoint.partial") => Self::PartialCheckpoint(stem.parse().ok()?),
            (_, "wal") => {
                let (number, bytes) = stem.split_once('-')?;
                Self::Segment(Segment { number: number.parse().ok()?, bytes: bytes.parse().ok()? })
            }
            _ => return None,
        };
        (parsed.to_string() == name).then_some(parsed)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manifest => formatter.write_str("manifest"),
            Self::PartialManifest => formatter.write_str("manifest.partial"),
            Self::Segment(Segment { number, bytes }) => write!(formatter, "{number:012}-{bytes}.wal"),
            Self::Checkpoint(number) => write!(formatter, "{number:012}.checkpoint"),
            Self::PartialCheckpoint(number) => write!(formatter, "{number:012}.checkpoint.partial"),
        }
    }
}
