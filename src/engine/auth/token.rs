//! Tokens that any node can check with no shared table.
//!
//! A token is the URL-safe base64 of `tag (32) | expiry in Unix seconds (8, big-endian) | user name`. The tag is
//! HMAC-SHA-256, under the cluster's key, of the user's salt followed by the rest of the token.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, Mac};
use sha2::Sha256;
use smallvec::{SmallVec, smallvec};

use super::NAME_BYTES_MAX;
use crate::api::Secret;

const TAG_BYTES: usize = 32;
const HEAD_BYTES: usize = TAG_BYTES + size_of::<u64>();
const TEXT_BYTES_MAX: usize = (HEAD_BYTES + NAME_BYTES_MAX).div_ceil(3) * 4;

/// The signing key of a restored cluster until its first primary draws one. No token is issued or taken under it.
pub const UNDRAWN_KEY: [u8; 32] = [0; 32];

#[derive(Clone, Copy, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SigningKey(pub(super) [u8; 32]);

impl fmt::Debug for SigningKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

pub(super) struct Signer {
    pub key: SigningKey,
    /// Has absorbed the key already, which halves the hashing for each request.
    keyed: Hmac<Sha256>,
}

impl Signer {
    pub fn new(key: SigningKey) -> Self {
        Self { key, keyed: Hmac::new_from_slice(&key.0).expect("HMAC takes a key of any length") }
    }

    pub fn issue(&self, user: &str, salt: u64, expiry_unix_seconds: u64) -> Secret {
        let claims = [&expiry_unix_seconds.to_be_bytes(), user.as_bytes()].concat();
        let tag = self.digest(salt, &claims).finalize().into_bytes();
        Secret(URL_SAFE_NO_PAD.encode([&tag[..], &claims].concat()))
    }

    /// What `find` gave for the token's user, if the token is unexpired and was signed with the salt it gave too.
    pub fn verify<T>(&self, text: &[u8], unix_seconds: u64, find: impl FnOnce(&str) -> Option<(T, u64)>) -> Option<T> {
        if text.len() > TEXT_BYTES_MAX || self.key.0 == UNDRAWN_KEY {
            return None;
        }
        let mut buffer: SmallVec<[u8; 128]> = smallvec![0; base64::decoded_len_estimate(text.len())];
        let length = URL_SAFE_NO_PAD.decode_slice(text, &mut buffer).ok()?;
        let (tag, claims) = buffer[..length].split_at_checked(TAG_BYTES)?;
        let (expiry, name) = claims.split_first_chunk()?;
        let (found, salt) = find(str::from_utf8(name).ok()?)?;
        // `verify_slice` compares in constant time.
        self.digest(salt, claims).verify_slice(tag).ok()?;
        (unix_seconds <= u64::from_be_bytes(*expiry)).then_some(found)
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
