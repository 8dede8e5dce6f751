//! Changes to users and roles: the primary evaluates a request once, and every replica applies the result.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use super::aging::{TokenDeadline, TokenTime};
use super::role::Role;
use super::token::{Signer, SigningKey};
use super::{
    AuthState, NAME_BYTES_MAX, PERMISSION_KEY_BYTES_MAX, PERMISSIONS_PER_ROLE_MAX, ROLES_MAX, ROLES_PER_USER_MAX, ROOT,
    USERS_MAX, User,
};
use crate::api::{AuthRequest, Error, Password, Permission, Secret, Span};

/// Part of the log and checkpoint formats: new variants go last.
#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum AuthChange {
    /// The request succeeded, and asked for what was so already.
    Nothing,
    Enable(SigningKey),
    Disable,
    SetUser {
        name: String,
        user: User,
    },
    DeleteUser {
        name: String,
    },
    SetRole {
        name: String,
        permissions: Vec<Permission>,
    },
    DeleteRole {
        name: String,
    },
    Grant {
        role: String,
        permission: Permission,
    },
    Revoke {
        role: String,
        span: Span,
    },
    /// Ends a checkpoint, whose changes are not those that built the state.
    SetChangeCount(u64),
    /// These tokens have new deadlines, and then the clock moves on. Only in format 2.
    AgeTokens {
        clock: TokenTime,
        prolonged: Vec<TokenDeadline>,
    },
}

impl AuthChange {
    /// About how much it takes, encoded.
    pub fn size_bytes(&self) -> usize {
        let role_bytes = |name: &String| size_of::<String>() + name.len();
        size_of::<ArchivedAuthChange>()
            + match self {
                Self::Nothing | Self::Enable(_) | Self::Disable | Self::SetChangeCount(_) => 0,
                Self::SetUser { name, user } => {
                    let hash_bytes = user.password_hash.as_ref().map_or(0, |hash| hash.0.len());
                    name.len() + hash_bytes + user.roles.iter().map(role_bytes).sum::<usize>()
                }
                Self::DeleteUser { name } | Self::DeleteRole { name } => name.len(),
                Self::SetRole { name, permissions } => {
                    name.len() + permissions.iter().map(Permission::size_bytes).sum::<usize>()
                }
                Self::Grant { role, permission: Permission { span, .. } } | Self::Revoke { role, span } => {
                    role.len() + span.key.len() + span.end.len()
                }
                Self::AgeTokens { prolonged, .. } => size_of_val(prolonged.as_slice()),
            }
    }
}

fn ensure(holds: bool, otherwise: Error) -> Result<(), Error> {
    holds.then_some(()).ok_or(otherwise)
}

/// A plain password is refused, so that none can reach the log.
fn hash_of(password: &Password) -> Result<Option<Secret>, Error> {
    match password {
        Password::None => Ok(None),
        Password::Plain(_) => Err(Error::Malformed),
        Password::Hashed(hash) => ensure(hash.0.len() <= NAME_BYTES_MAX, Error::AuthLimit).map(|()| Some(hash.clone())),
    }
}

/// A copy that doesn't keep the buffer of the request or of the log batch alive.
fn detached(Permission { access, span }: &Permission) -> Permission {
    Permission {
        access: *access,
        span: Span::between(Bytes::copy_from_slice(&span.key), Bytes::copy_from_slice(&span.end)),
    }
}

impl AuthState {
    /// Evaluates a request that is not read-only. `entropy` must be unpredictable: it may become the signing key.
    pub fn evaluate(&self, request: &AuthRequest, entropy: [u8; 32]) -> Result<AuthChange, Error> {
        let token_salt = u64::from_le_bytes(std::array::from_fn(|at| entropy[at])).wrapping_add(self.change_count);
        let ensure_root_survives = |is_root| ensure(!(self.is_enabled() && is_root), Error::InvalidAuthManagement);
        let set_user = |name: &String, user| AuthChange::SetUser { name: name.clone(), user };
        Ok(match request {
            AuthRequest::Enable if self.is_enabled() && !self.needs_signing_key() => AuthChange::Nothing,
            AuthRequest::Enable => {
                ensure(self.users.get(ROOT).ok_or(Error::RootUserMissing)?.is_root(), Error::RootRoleMissing)?;
                AuthChange::Enable(SigningKey(entropy))
            }
            AuthRequest::Disable if self.is_enabled() => AuthChange::Disable,
            AuthRequest::Disable => AuthChange::Nothing,
            AuthRequest::UserAdd { user: name, password } => {
                ensure(!name.is_empty(), Error::UserNameEmpty)?;
                ensure(!self.users.contains_key(name), Error::UserExists)?;
                ensure(name.len() <= NAME_BYTES_MAX && self.users.len() < USERS_MAX, Error::AuthLimit)?;
                set_user(name, User { password_hash: hash_of(password)?, token_salt, roles: BTreeSet::new() })
            }
            AuthRequest::UserDelete { user: name } => {
                ensure_root_survives(name == ROOT)?;
                self.user(name)?;
                AuthChange::DeleteUser { name: name.clone() }
            }
            AuthRequest::UserChangePassword { user: name, password } => {
                let user = self.user(name)?;
                // An empty hash matches no password, and unlike none at all it can be replaced.
                let password_hash = user.password_hash.as_ref().and(Some(hash_of(password)?.unwrap_or_default()));
                set_user(name, User { password_hash, token_salt, roles: user.roles.clone() })
            }
            AuthRequest::UserGrantRole { user: name, role } => {
                let mut user = self.user(name)?.clone();
                ensure(role == ROOT || self.roles.contains_key(role), Error::RoleNotFound)?;
                if !user.roles.insert(role.clone()) {
                    return Ok(AuthChange::Nothing);
                }
                ensure(user.roles.len() <= ROLES_PER_USER_MAX, Error::AuthLimit)?;
                set_user(name, user)
            }
            AuthRequest::UserRevokeRole { user: name, role } => {
                ensure_root_survives(name == ROOT && role == ROOT)?;
                let mut user = self.user(name)?.clone();
                ensure(user.roles.remove(role), Error::RoleNotGranted)?;
                set_user(name, user)
            }
            AuthRequest::RoleAdd { role } => {
                ensure(!role.is_empty(), Error::RoleNameEmpty)?;
                ensure(!self.roles.contains_key(role), Error::RoleExists)?;
                ensure(role.len() <= NAME_BYTES_MAX && self.roles.len() < ROLES_MAX, Error::AuthLimit)?;
                AuthChange::SetRole { name: role.clone(), permissions: Vec::new() }
            }
            AuthRequest::RoleDelete { role } => {
                ensure_root_survives(role == ROOT)?;
                self.role(role)?;
                AuthChange::DeleteRole { name: role.clone() }
            }
            AuthRequest::RoleGrantPermission { role: name, permission } => {
                let span = &permission.span;
                ensure(!span.key.is_empty() && !span.is_empty(), Error::InvalidAuthManagement)?;
                let role = self.role(name)?;
                ensure(span.key.len().max(span.end.len()) <= PERMISSION_KEY_BYTES_MAX, Error::AuthLimit)?;
                ensure(role.permissions().len() < PERMISSIONS_PER_ROLE_MAX || role.lists(span), Error::AuthLimit)?;
                AuthChange::Grant { role: name.clone(), permission: permission.clone() }
            }
            AuthRequest::RoleRevokePermission { role, span } => {
                ensure(self.role(role)?.lists(span), Error::PermissionNotGranted)?;
                AuthChange::Revoke { role: role.clone(), span: span.clone() }
            }
            AuthRequest::Status
            | AuthRequest::Authenticate { .. }
            | AuthRequest::UserGet { .. }
            | AuthRequest::UserList
            | AuthRequest::RoleGet { .. }
            | AuthRequest::RoleList => return Err(Error::Malformed),
        })
    }

    pub fn apply(&mut self, change: &AuthChange) {
        // As in etcd, enabling leaves the auth revision alone and disabling does not.
        self.change_count +=
            u64::from(!matches!(change, AuthChange::Nothing | AuthChange::Enable(_) | AuthChange::AgeTokens { .. }));
        match change {
            AuthChange::Nothing => {}
            AuthChange::Enable(key) => self.signer = Some(Arc::new(Signer::new(*key))),
            AuthChange::Disable => self.signer = None,
            AuthChange::SetUser { name, user } => drop(self.users.insert(name.clone(), Arc::new(user.clone()))),
            AuthChange::DeleteUser { name } => drop(self.users.remove(name)),
            AuthChange::SetRole { name, permissions } => {
                self.roles.insert(name.clone(), Arc::new(Role::new(permissions.iter().map(detached).collect())));
            }
            AuthChange::DeleteRole { name } => self.delete_role(name),
            AuthChange::Grant { role, permission } => self.replace_role(role, |role| role.with(&detached(permission))),
            AuthChange::Revoke { role, span } => self.replace_role(role, |role| role.without(span)),
            AuthChange::SetChangeCount(count) => self.change_count = *count,
            AuthChange::AgeTokens { clock, prolonged } => self.ages.apply(*clock, prolonged),
        }
    }

    /// The checkpoint form: applying these to the default state gives the same users, roles and key.
    pub fn to_changes(&self) -> Vec<AuthChange> {
        let roles = self
            .roles
            .iter()
            .map(|(name, role)| AuthChange::SetRole { name: name.clone(), permissions: role.permissions().to_vec() });
        let users =
            self.users.iter().map(|(name, user)| AuthChange::SetUser { name: name.clone(), user: User::clone(user) });
        let enable = self.signer.iter().map(|signer| AuthChange::Enable(signer.key));
        roles.chain(users).chain(enable).chain([AuthChange::SetChangeCount(self.change_count)]).collect()
    }

    fn replace_role(&mut self, name: &str, next: impl FnOnce(&Role) -> Role) {
        if let Some(role) = self.roles.get_mut(name) {
            *role = Arc::new(next(role));
        }
    }

    /// Takes it from its holders too, or a later role of the same name would be theirs.
    fn delete_role(&mut self, role: &str) {
        self.roles.remove(role);
        for (name, user) in self.users.clone().iter().filter(|(_, user)| user.roles.contains(role)) {
            let mut user = User::clone(user);
            user.roles.remove(role);
            self.users.insert(name.clone(), Arc::new(user));
        }
    }
}
