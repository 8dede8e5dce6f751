//! The node's part in tokens and permissions: new tokens, their use, and calls that last.

use super::Node;
use super::shard_state::Policy;
use crate::api::{Access, Error, Span, WatchCreate};
use crate::engine::auth::{AuthState, TokenLife};
use crate::engine::meta::Format;
use crate::engine::types::Caller;

impl Node {
    pub(super) fn new_token_life(&self, policy: &Policy) -> TokenLife {
        if policy.format < Format::V2 {
            let expiry_unix_seconds = self.host.unix_seconds().saturating_add(self.settings.token_ttl.as_secs());
            return TokenLife::Fixed { expiry_unix_seconds };
        }
        let nonce = u64::from_le_bytes(*self.host.entropy().first_chunk().expect("32 bytes"));
        self.token_uses.new_life(&policy.auth, nonce)
    }

    /// Keeps the token of a caller whom `auth` has admitted alive.
    #[inline]
    pub(super) fn note_token_use(&self, auth: &AuthState, caller: &Caller) {
        self.token_uses.note(auth, caller);
    }

    /// The check for a new watch, and for each further part of a long read. The node must be serving.
    pub fn authorize_reader(&self, caller: &Caller, span: &Span) -> Result<(), Error> {
        let auth = self.auth();
        auth.authorize_span(caller, Access::Read, span, self.host.unix_seconds())?;
        self.note_token_use(&auth, caller);
        Ok(())
    }

    pub fn authorize_watch(&self, caller: &Caller, create: &WatchCreate) -> Result<(), Error> {
        // A watch reads an empty key as the lowest one.
        let key = if create.span.key.is_empty() { Span::all().key } else { create.span.key.clone() };
        self.authorize_reader(caller, &Span::between(key, create.span.end.clone()))
    }

    /// The check for each part of a backup. The node must be serving.
    pub fn authorize_root(&self, caller: &Caller) -> Result<(), Error> {
        let auth = self.auth();
        auth.authorize_root(caller, self.host.unix_seconds())?;
        self.note_token_use(&auth, caller);
        Ok(())
    }

    pub fn auth(&self) -> AuthState {
        self.meta().auth
    }
}
