//! Tokens that any node can check with no table of them.
//!
//! A token is the URL-safe base64 of `tag (32) | life (8 or 16, big-endian) | user name`. The tag is HMAC-SHA-256,
//! under the cluster's key, of the user's salt followed by the rest of the token. The life is an expiry in Unix
//! seconds, or a [`TokenId`] with the top bit set.

use std::cell::RefCell;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldhash::HashMap;
use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::NAME_BYTES_MAX;
use super::aging::{TokenId, TokenTime};
use crate::api::Secret;

const TAG_BYTES: usize = 32;
const TEXT_BYTES_MAX: usize = (TAG_BYTES + size_of::<TokenId>() + NAME_BYTES_MAX).div_ceil(3) * 4;
const SLIDING: u64 = 1 << 63;
/// How many verified tokens a thread remembers. Past it, it starts again.
const REMEMBERED_MAX: usize = 4096;

/// The signing key of a restored cluster until its first primary draws one. No token is issued or taken under it.
pub const UNDRAWN_KEY: [u8; 32] = [0; 32];

#[derive(Clone, Copy, Default, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SigningKey(pub(super) [u8; 32]);

impl fmt::Debug for SigningKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

#[derive(Clone, Copy, Debug)]
pub enum TokenLife {
    /// It ends at this time of day, used or not.
    Fixed { expiry_unix_seconds: u64 },
    /// It ends once it has gone unused for long enough. Only in format 2.
    Sliding(TokenId),
}

/// What a token says, once its tag has been found right for `salt`.
pub(super) struct Claims {
    pub user: Box<str>,
    pub salt: u64,
    pub life: TokenLife,
    /// Which node this thread last told of a use, and at what time.
    pub noted: Option<(u64, TokenTime)>,
}

/// Saves hashing a token for each request. It changes no verdict, and is the thread's own so that cores share nothing.
#[derive(Default)]
struct Remembered {
    key: SigningKey,
    claims: HashMap<Box<[u8]>, Claims>,
}

thread_local!(static REMEMBERED: RefCell<Remembered> = RefCell::default());

pub(super) struct Signer {
    pub key: SigningKey,
    keyed: Hmac<Sha256>,
}

impl Signer {
    pub fn new(key: SigningKey) -> Self {
        Self { key, keyed: Hmac::new_from_slice(&key.0).expect("HMAC takes a key of any length") }
    }

    pub fn issue(&self, user: &str, salt: u64, life: TokenLife) -> Secret {
        let life = match life {
            TokenLife::Fixed { expiry_unix_seconds } => expiry_unix_seconds.min(!SLIDING).to_be_bytes().to_vec(),
            TokenLife::Sliding(id) => [id.first_deadline.0 | SLIDING, id.nonce].map(u64::to_be_bytes).concat(),
        };
        let claims = [&life, user.as_bytes()].concat();
        let tag = self.digest(salt, &claims).finalize().into_bytes();
        Secret(URL_SAFE_NO_PAD.encode([&tag[..], &claims].concat()))
    }

    /// What `read` makes of the token's claims, if this key signed it. `salt_of` is asked only the first time, so
    /// `read` must compare the salt with the user's.
    #[inline]
    pub fn verify<T>(
        &self,
        text: &[u8],
        salt_of: impl FnOnce(&str) -> Option<u64>,
        read: impl FnOnce(&mut Claims) -> Option<T>,
    ) -> Option<T> {
        if text.len() > TEXT_BYTES_MAX {
            return None;
        }
        REMEMBERED.with_borrow_mut(|remembered| {
            if let Some(claims) = remembered.claims.get_mut(text).filter(|_| remembered.key == self.key) {
                return read(claims);
            }
            let claims = self.open(text, salt_of)?;
            if std::mem::replace(&mut remembered.key, self.key) != self.key || remembered.claims.len() >= REMEMBERED_MAX
            {
                remembered.claims.clear();
            }
            read(remembered.claims.entry(text.into()).or_insert(claims))
        })
    }

    #[cold]
    fn open(&self, text: &[u8], salt_of: impl FnOnce(&str) -> Option<u64>) -> Option<Claims> {
        let bytes = URL_SAFE_NO_PAD.decode(text).ok().filter(|_| self.key.0 != UNDRAWN_KEY)?;
        let (tag, signed) = bytes.split_at_checked(TAG_BYTES)?;
        let (first, rest) = signed.split_first_chunk()?;
        let (life, user) = match u64::from_be_bytes(*first) {
            expiry_unix_seconds @ ..SLIDING => (TokenLife::Fixed { expiry_unix_seconds }, rest),
            first => {
                let (nonce, user) = rest.split_first_chunk()?;
                let id = TokenId { first_deadline: TokenTime(first & !SLIDING), nonce: u64::from_be_bytes(*nonce) };
                (TokenLife::Sliding(id), user)
            }
        };
        let user = str::from_utf8(user).ok()?;
        let salt = salt_of(user)?;
        // `verify_slice` compares in constant time.
        self.digest(salt, signed).verify_slice(tag).ok()?;
        Some(Claims { user: user.into(), salt, life, noted: None })
    }

    fn digest(&self, salt: u64, claims: &[u8]) -> Hmac<Sha256> {
        self.keyed.clone().chain_update(salt.to_be_bytes()).chain_update(claims)
    }
}

impl PartialEq for Signer {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl fmt::Debug for Signer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.fmt(formatter)
    }
}
