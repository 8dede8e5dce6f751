//! What a call brings besides its messages: who makes it, and on which terms.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::status::{Code, Status};
use crate::api::{Error, Outcome, Request};
use crate::engine::node::Call;
use crate::engine::types::Caller;
use crate::metrics::CLIENT_VERSIONS;
use crate::serve::Service;

/// The store, as one caller reaches it.
#[derive(Clone)]
pub struct Session {
    pub service: Rc<Service>,
    pub caller: Caller,
}

impl Session {
    pub fn begin(service: Rc<Service>, caller: Caller) -> Self {
        Self { caller: service.resolve(caller), service }
    }

    /// For a call that has been admitted, and may outlast its token: gRPC sends metadata only at a call's start.
    pub fn hold_token(&mut self) {
        self.caller = self.caller.held();
    }

    pub fn call(&self, request: Request) -> impl Future<Output = Outcome> + use<> {
        self.service.call(Call { request, caller: self.caller.clone(), once: None })
    }
}

/// The headers under which a transport carries a call's metadata.
pub struct MetadataNames {
    token: HeaderName,
    needs_primary: HeaderName,
    timeout: HeaderName,
    client_version: HeaderName,
}

pub static GRPC_NAMES: MetadataNames = MetadataNames {
    token: HeaderName::from_static("token"),
    needs_primary: HeaderName::from_static("hasleader"),
    client_version: HeaderName::from_static("client-api-version"),
    timeout: HeaderName::from_static("grpc-timeout"),
};

pub static GATEWAY_NAMES: MetadataNames = MetadataNames {
    token: HeaderName::from_static("grpc-metadata-token"),
    needs_primary: HeaderName::from_static("grpc-metadata-hasleader"),
    client_version: HeaderName::from_static("grpc-metadata-client-api-version"),
    timeout: HeaderName::from_static("grpc-timeout"),
};

#[derive(Debug, PartialEq)]
pub struct Metadata {
    pub caller: Caller,
    /// The call fails when there is no primary, rather than wait for one.
    pub needs_primary: bool,
    pub timeout: Option<Duration>,
    /// A place in [`CLIENT_VERSIONS`].
    pub client_version: usize,
}

impl Metadata {
    /// A token outranks the connection's `certificate`.
    pub fn parse(headers: &HeaderMap, names: &MetadataNames, certificate: &Caller) -> Result<Self, Status> {
        let token = headers.get(&names.token).or_else(|| headers.get(AUTHORIZATION)).map(HeaderValue::as_bytes);
        let token = token.map(|token| token.strip_prefix(b"Bearer ").unwrap_or(token));
        let timeout = headers.get(&names.timeout).map(|value| {
            parse_timeout(value.as_bytes()).ok_or(Status::fixed(Code::InvalidArgument, "malformed grpc-timeout"))
        });
        Ok(Self {
            caller: token.map_or_else(|| certificate.clone(), |token| Caller::Token(Bytes::copy_from_slice(token))),
            needs_primary: headers.get(&names.needs_primary).is_some_and(|value| value == "true"),
            timeout: timeout.transpose()?,
            client_version: headers
                .get(&names.client_version)
                .and_then(|version| CLIENT_VERSIONS.iter().position(|known| version == known))
                .unwrap_or_default(),
        })
    }

    pub fn admit(&self, service: &Service) -> Result<(), Status> {
        if self.needs_primary && service.node().primary().is_none() { Err(Error::NoPrimary.into()) } else { Ok(()) }
    }
}

/// Up to eight digits, then a unit.
fn parse_timeout(text: &[u8]) -> Option<Duration> {
    let (unit, digits) = text.split_last()?;
    if !(1..=8).contains(&digits.len()) || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let count = digits.iter().fold(0, |count, digit| count * 10 + u64::from(digit - b'0'));
    match unit {
        b'H' => Some(Duration::from_hours(count)),
        b'M' => Some(Duration::from_mins(count)),
        b'S' => Some(Duration::from_secs(count)),
        b'm' => Some(Duration::from_millis(count)),
        b'u' => Some(Duration::from_micros(count)),
        b'n' => Some(Duration::from_nanos(count)),
        _ => None,
    }
}
