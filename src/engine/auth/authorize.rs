//! Who may send what.

use std::ops::Bound;

use super::role::{covers, reach_from};
use super::token::{Claims, TokenLife};
use super::{AuthState, User};
use crate::api::{Access, AlarmRequest, AuthRequest, Error, MemberRequest, Op, Request, Span};
use crate::engine::types::{Caller, End};

/// A caller whose credentials have been checked.
#[derive(Clone, Copy)]
enum Principal<'a> {
    /// The server itself, a holder of the root role, or anyone while auth is off.
    Unrestricted,
    Anonymous,
    /// A valid certificate whose common name is no user's.
    Stranger,
    User {
        name: &'a str,
        user: &'a User,
    },
}

impl Principal<'_> {
    fn require_login(self) -> Result<(), Error> {
        if matches!(self, Self::Anonymous) { Err(Error::UserNameEmpty) } else { Ok(()) }
    }

    fn require_root(self) -> Result<(), Error> {
        match self {
            Self::Unrestricted => Ok(()),
            Self::Anonymous => Err(Error::UserNameEmpty),
            Self::Stranger => Err(Error::UserNotFound),
            Self::User { .. } => Err(Error::PermissionDenied),
        }
    }
}

impl AuthState {
    /// The check for every request.
    ///
    /// A lease stands for its keys, which only the caller of this function can list. Unless
    /// [`AuthState::authorize_root`] passes, it must also give them to [`AuthState::authorize_keys`]: for writing on
    /// a revoke, a keepalive or a put that names the lease, and for reading on a time-to-live with keys or a list.
    pub fn authorize(&self, caller: &Caller, request: &Request, unix_seconds: u64) -> Result<(), Error> {
        // A client logs in again because its token has expired, and may well send that token along.
        if !self.is_enabled() || matches!(request, Request::Auth(AuthRequest::Authenticate { .. })) {
            return Ok(());
        }
        let principal = self.identify(caller, unix_seconds)?;
        match (request, principal) {
            (_, Principal::Unrestricted) | (Request::Auth(AuthRequest::Status), _) => Ok(()),
            (Request::Kv(op), _) => self.permit_op(principal, op),
            (Request::Take(span), _) => self.permit_span(principal, Access::ReadWrite, span),
            (Request::Expiring(expiring), _) => self.permit_op(principal, &expiring.write),
            (Request::Auth(AuthRequest::UserGet { user }), Principal::User { name, .. }) if user == name => Ok(()),
            (Request::Auth(AuthRequest::RoleGet { role }), Principal::User { user, .. })
                if user.roles.contains(role) =>
            {
                Ok(())
            }
            (
                Request::Lease(_)
                | Request::Status
                | Request::Member(MemberRequest::List { .. })
                | Request::Alarm(AlarmRequest::List),
                _,
            ) => principal.require_login(),
            _ => principal.require_root(),
        }
    }

    /// The check for a watch.
    pub fn authorize_span(&self, caller: &Caller, access: Access, span: &Span, unix_seconds: u64) -> Result<(), Error> {
        self.permit_span(self.identify(caller, unix_seconds)?, access, span)
    }

    /// The check for plain puts of these keys.
    pub fn authorize_puts<'k>(
        &self,
        caller: &Caller,
        mut keys: impl Iterator<Item = &'k [u8]>,
        unix_seconds: u64,
    ) -> Result<(), Error> {
        let principal = self.identify(caller, unix_seconds)?;
        keys.try_for_each(|key| self.permit_key(principal, Access::Write, key))
    }

    /// The check for the keys of a lease, of which `first_from` finds the first at or after any key. It skips over each
    /// permitted stretch, so its work is bounded by the caller's permissions, however many keys there are.
    pub fn authorize_keys<'k>(
        &self,
        caller: &Caller,
        access: Access,
        first_from: impl Fn(&[u8]) -> Option<&'k [u8]>,
        unix_seconds: u64,
    ) -> Result<(), Error> {
        let principal = self.identify(caller, unix_seconds)?;
        let mut from = Some(&[][..]);
        while let Some(key) = from.and_then(&first_from) {
            self.permit_key(principal, access, key)?;
            let Principal::User { user, .. } = principal else { break };
            let roles = user.roles.iter().filter_map(|name| self.roles.get(name));
            let readable = (access != Access::Write).then(|| reach_from(roles.clone().map(|role| &role.readable), key));
            let writable = (access != Access::Read).then(|| reach_from(roles.map(|role| &role.writable), key));
            from = [readable, writable].into_iter().flatten().flatten().min().and_then(End::key).map(|end| &end[..]);
        }
        Ok(())
    }

    /// The check for backups and other whole-store work.
    pub fn authorize_root(&self, caller: &Caller, unix_seconds: u64) -> Result<(), Error> {
        self.identify(caller, unix_seconds)?.require_root()
    }

    fn identify(&self, caller: &Caller, unix_seconds: u64) -> Result<Principal<'_>, Error> {
        let Some(signer) = &self.signer else { return Ok(Principal::Unrestricted) };
        let find = |name: &str| {
            let (name, user) = self.users.get_key_value(name)?;
            let principal = if user.is_root() { Principal::Unrestricted } else { Principal::User { name, user } };
            Some((principal, user.token_salt))
        };
        let (text, held_since) = match caller {
            Caller::Internal => return Ok(Principal::Unrestricted),
            Caller::Anonymous => return Ok(Principal::Anonymous),
            Caller::Certificate(name) => {
                let found = str::from_utf8(name).ok().and_then(find);
                return Ok(found.map_or(Principal::Stranger, |(principal, _)| principal));
            }
            Caller::Token(text) => (text, None),
            Caller::HeldToken { token, since_unix_seconds } => (token, Some(*since_unix_seconds)),
        };
        let bearer = |claims: &mut Claims| {
            let is_alive = match claims.life {
                TokenLife::Fixed { expiry_unix_seconds } => held_since.unwrap_or(unix_seconds) <= expiry_unix_seconds,
                TokenLife::Sliding(token) => held_since.is_some() || self.ages.is_alive(token),
            };
            let (principal, salt) = find(&claims.user)?;
            (is_alive && salt == claims.salt).then_some(principal)
        };
        signer.verify(text, |name| self.salt_of(name), bearer).ok_or(Error::InvalidToken)
    }

    /// Checks both branches of a transaction: which one runs depends on keys that the caller may not be able to see.
    fn permit_op(&self, principal: Principal, op: &Op) -> Result<(), Error> {
        let write = |returns_previous| if returns_previous { Access::ReadWrite } else { Access::Write };
        match op {
            Op::Range(range) => self.permit_span(principal, Access::Read, &range.span),
            Op::Put(put) => self.permit_key(principal, write(put.prev_kv), &put.key),
            Op::Delete(delete) => self.permit_span(principal, write(delete.prev_kv), &delete.span),
            Op::Add(add) => self.permit_key(principal, Access::ReadWrite, &add.key),
            Op::Txn(txn) => {
                txn.compare.iter().try_for_each(|compare| self.permit_span(principal, Access::Read, &compare.span))?;
                txn.success.iter().chain(&txn.failure).try_for_each(|op| self.permit_op(principal, op))
            }
        }
    }

    fn permit_key(&self, principal: Principal, access: Access, key: &[u8]) -> Result<(), Error> {
        self.permit(principal, access, key, Bound::Included(key))
    }

    fn permit_span(&self, principal: Principal, access: Access, span: &Span) -> Result<(), Error> {
        self.permit(principal, access, &span.key, span.end_bound())
    }

    fn permit(&self, principal: Principal, access: Access, start: &[u8], end: Bound<&[u8]>) -> Result<(), Error> {
        let user = match principal {
            Principal::Unrestricted => return Ok(()),
            Principal::Anonymous => return Err(Error::UserNameEmpty),
            Principal::Stranger => return Err(Error::PermissionDenied),
            Principal::User { user, .. } => user,
        };
        let roles = user.roles.iter().filter_map(|name| self.roles.get(name));
        let may_read = || covers(roles.clone().map(|role| &role.readable), start, end);
        let may_write = || covers(roles.clone().map(|role| &role.writable), start, end);
        let permitted = match access {
            Access::Read => may_read(),
            Access::Write => may_write(),
            Access::ReadWrite => may_read() && may_write(),
        };
        permitted.then_some(()).ok_or(Error::PermissionDenied)
    }
}
