//! JSON Web Tokens, with etcd's options and claims.
//!
//! The engine never sees one. A JWT is checked where it arrives, and stands for one of the engine's own tokens with
//! the same expiry, so it too ends with its user or its password.

mod key;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use foldhash::HashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::key::Key;
use super::{Service, unix_seconds};
use crate::api::{Error, Secret};
use crate::engine::auth::{AuthState, TokenLife};
use crate::engine::types::Caller;

const TTL_DEFAULT: Duration = Duration::from_mins(5);
const TEXT_BYTES_MAX: usize = 8 << 10;
/// How many verified tokens a core remembers. Past it, it starts again.
const REMEMBERED_MAX: usize = 1024;

pub struct Jwt {
    method: String,
    key: Key,
    ttl: Duration,
    /// The options that were given and mean nothing.
    unknown_options: Vec<String>,
}

impl fmt::Debug for Jwt {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Jwt({}, {:?})", self.method, self.ttl)
    }
}

#[derive(Deserialize)]
struct Header {
    alg: String,
}

/// Its numbers may have fractions.
#[derive(Serialize, Deserialize)]
pub(super) struct Claims {
    username: String,
    /// The auth revision when it was signed.
    revision: serde_json::Number,
    exp: Option<serde_json::Number>,
    #[serde(skip_serializing)]
    nbf: Option<f64>,
    /// The engine's token, in a JWT that a member signed.
    grant: Option<String>,
}

fn whole(number: &serde_json::Number) -> u64 {
    number.as_f64().unwrap_or_default() as u64
}

fn decode<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(part).ok()?).ok()
}

fn encode(part: &impl Serialize) -> String {
    URL_SAFE_NO_PAD.encode(serde_json::to_vec(part).expect("texts and numbers can be written as JSON"))
}

impl Claims {
    /// One that was signed elsewhere says nothing of the password, so as in etcd any later change to auth ends it.
    fn engine_token(&self, auth: impl FnOnce() -> AuthState) -> Option<Bytes> {
        if let Some(grant) = &self.grant {
            return Some(Bytes::copy_from_slice(grant.as_bytes()));
        }
        let auth = Some(auth()).filter(|auth| whole(&self.revision) >= auth.revision())?;
        let life = TokenLife::Fixed { expiry_unix_seconds: self.exp.as_ref().map_or(u64::MAX, whole) };
        auth.issue_token(&self.username, life).map(|token| token.0.into())
    }
}

impl Jwt {
    /// Reads the value of `--auth-token`, and the files that it names. `None` for `simple`.
    pub fn from_option(text: &str, parse_duration: impl Fn(&str) -> Result<Duration>) -> Result<Option<Self>> {
        let mut parts = text.split(',');
        match parts.next() {
            Some("simple" | "") => return Ok(None),
            kind => ensure!(kind == Some("jwt"), "the kind of token must be `simple` or `jwt`"),
        }
        let mut options = HashMap::default();
        for part in parts {
            let (name, value) = part.split_once('=').with_context(|| format!("{part:?} is not NAME=VALUE"))?;
            ensure!(options.insert(name, value).is_none(), "{name:?} is given twice");
        }
        let mut take = |name| options.remove(name).filter(|value| !value.is_empty());
        let read = |path: &str| std::fs::read(path).with_context(|| format!("cannot read {path:?}"));
        let (private, public) = (take("priv-key").map(read).transpose()?, take("pub-key").map(read).transpose()?);
        let ttl = take("ttl").map_or(Ok(TTL_DEFAULT), parse_duration).context("ttl")?;
        let method = take("sign-method").unwrap_or_default().to_owned();
        let unknown_options = itertools::sorted(options.into_keys().map(String::from)).collect();
        Ok(Some(Self { key: Key::new(&method, private.as_deref(), public.as_deref())?, method, ttl, unknown_options }))
    }

    /// The option is read before there is a log.
    pub(super) fn warn_of_unknown_options(&self) {
        self.unknown_options.iter().for_each(|name| tracing::warn!(name, "--auth-token has an unknown option"));
    }

    /// For a user whose password has been checked against `auth`.
    pub(super) fn issue(&self, auth: &AuthState, user: &str, unix_seconds: u64) -> Result<Secret, Error> {
        let expiry_unix_seconds = unix_seconds.saturating_add(self.ttl.as_secs());
        let grant = auth.issue_token(user, TokenLife::Fixed { expiry_unix_seconds }).ok_or(Error::AuthFailed)?;
        let (revision, exp) = (auth.revision().into(), Some(expiry_unix_seconds.into()));
        self.sign(&Claims { username: user.into(), revision, exp, nbf: None, grant: Some(grant.0) })
    }

    fn sign(&self, claims: &impl Serialize) -> Result<Secret, Error> {
        let signed = format!("{}.{}", encode(&serde_json::json!({ "alg": self.method, "typ": "JWT" })), encode(claims));
        let signature = self.key.sign(signed.as_bytes()).ok_or(Error::VerifyOnlyKey)?.map_err(|error| {
            tracing::error!(%error, "cannot sign a token");
            Error::InvalidAuthManagement
        })?;
        Ok(Secret(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))))
    }

    /// The expiry is left to the engine. The header never chooses the method: it must name ours.
    fn verify(&self, text: &[u8], unix_seconds: u64) -> Option<Claims> {
        let (signed, signature) =
            str::from_utf8(text).ok().filter(|text| text.len() <= TEXT_BYTES_MAX)?.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        let is_ours = self.key.verify(signed.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).ok()?).ok()?
            && decode::<Header>(header)?.alg == self.method;
        is_ours
            .then(|| decode::<Claims>(claims))?
            .filter(|claims| claims.nbf.is_none_or(|nbf| nbf <= unix_seconds as f64))
    }
}

/// Saves checking a signature for each call.
pub(super) type VerifiedJwts = RefCell<HashMap<Bytes, Claims>>;

impl Service {
    /// What the engine is to see of the credentials that a client has presented.
    #[inline]
    pub fn resolve(&self, caller: Caller) -> Caller {
        match (&self.limits().jwt, &caller) {
            (Some(jwt), Caller::Token(text)) => self.engine_token(jwt, text).map_or(caller, Caller::Token),
            _ => caller,
        }
    }

    /// The least time for which a token is good after its login.
    pub fn token_ttl(&self) -> Duration {
        self.limits().jwt.as_ref().map_or(self.node().settings().token_ttl, |jwt| jwt.ttl)
    }

    fn engine_token(&self, jwt: &Jwt, text: &Bytes) -> Option<Bytes> {
        let mut verified = self.verified_jwts.borrow_mut();
        if !verified.contains_key(text) {
            let claims = jwt.verify(text, unix_seconds())?;
            if verified.len() >= REMEMBERED_MAX {
                verified.clear();
            }
            verified.insert(text.clone(), claims);
        }
        verified[text].engine_token(|| self.node().auth())
    }
}
