//! Who sent a request.

use std::fmt;

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

/// What a request presented. Whether that is enough is decided where the request is evaluated.
#[derive(Clone, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Caller {
    #[default]
    Anonymous,
    /// The server itself, which no permission binds. No protocol may produce it.
    Internal,
    Token(Bytes),
    /// The common name of a verified client certificate.
    Certificate(Bytes),
    /// The token of a call that lasts, such as a stream, and can't present another. A fixed expiry is judged at the time
    /// given, and no other at all. Whether it has been revoked, and what it permits, are judged now.
    HeldToken {
        token: Bytes,
        since_unix_seconds: u64,
    },
}

impl Caller {
    /// For the rest of a call that has been admitted once: its token can be revoked, but no longer expires.
    #[must_use]
    pub fn held(&self) -> Self {
        match self {
            Self::Token(token) => Self::HeldToken { token: token.clone(), since_unix_seconds: 0 },
            other => other.clone(),
        }
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anonymous => formatter.write_str("Anonymous"),
            Self::Internal => formatter.write_str("Internal"),
            Self::Token(_) | Self::HeldToken { .. } => formatter.write_str("Token(<secret>)"),
            Self::Certificate(name) => write!(formatter, "Certificate({})", name.escape_ascii()),
        }
    }
}
