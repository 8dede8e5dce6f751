//! Users, roles and tokens, and the one check that every request passes.
//!
//! Passwords arrive hashed: bcrypt is slow by design, so the service runs it off the executors.

mod aging;
mod authorize;
mod change;
mod role;
#[cfg(test)]
mod tests;
mod token;

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::OrdMap;
use subtle::ConstantTimeEq;

use self::aging::TokenAges;
pub use self::aging::{DEADLINES_PER_CHANGE_MAX, TokenDeadline, TokenUses};
pub use self::change::AuthChange;
use self::role::Role;
use self::token::Signer;
use crate::api::{Access, AuthRequest, AuthResponse, Error, Password, Permission, Secret, Span};
pub use token::{TokenLife, UNDRAWN_KEY};

/// The name of the user that must exist while auth is on, and of the role that may do anything.
pub const ROOT: &str = "root";

/// The longest name of a user or a role, and the longest password hash.
pub const NAME_BYTES_MAX: usize = 1024;
/// The longest start or end of a permission's span.
pub const PERMISSION_KEY_BYTES_MAX: usize = 4096;
pub const USERS_MAX: usize = 65_536;
pub const ROLES_MAX: usize = 65_536;
pub const ROLES_PER_USER_MAX: usize = 1024;
pub const PERMISSIONS_PER_ROLE_MAX: usize = 4096;

/// Everything that decides who may do what. A clone costs O(1), so every version can be kept for an undo.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AuthState {
    /// Present exactly while auth is enabled.
    signer: Option<Arc<Signer>>,
    users: OrdMap<String, Arc<User>>,
    roles: OrdMap<String, Arc<Role>>,
    /// etcd's auth revision, less the 1 that it starts at.
    change_count: u64,
    ages: TokenAges,
}

#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct User {
    /// `None` for a user who logs in by certificate only, and for good: a change of password leaves it so.
    password_hash: Option<Secret>,
    /// Signed into the user's tokens, and drawn anew with each password, so that older tokens stop verifying.
    token_salt: u64,
    /// Each is in `AuthState::roles`, but for [`ROOT`], which needs no definition.
    roles: BTreeSet<String>,
}

impl User {
    fn is_root(&self) -> bool {
        self.roles.contains(ROOT)
    }
}

impl AuthState {
    pub fn is_enabled(&self) -> bool {
        self.signer.is_some()
    }

    /// True from a restore until auth is enabled again, with real entropy.
    pub fn needs_signing_key(&self) -> bool {
        self.signer.as_ref().is_some_and(|signer| signer.key.0 == UNDRAWN_KEY)
    }

    /// True if two states of one history permit the same, though tokens may have aged.
    pub fn permits_as(&self, other: &Self) -> bool {
        self.change_count == other.change_count && self.signer == other.signer
    }

    /// etcd's auth revision.
    pub fn revision(&self) -> u64 {
        self.change_count + 1
    }

    /// A token for a user whom the caller has identified by other means.
    pub fn issue_token(&self, user: &str, life: TokenLife) -> Option<Secret> {
        Some(self.signer.as_ref()?.issue(user, self.salt_of(user)?, life))
    }

    fn salt_of(&self, user: &str) -> Option<u64> {
        self.users.get(user).map(|user| user.token_salt)
    }

    /// The bcrypt hash to check a login against.
    pub fn password_hash(&self, user: &str) -> Option<Secret> {
        self.users.get(user)?.password_hash.clone()
    }

    /// Answers a read-only request that [`AuthState::authorize`] has let through.
    ///
    /// `Authenticate` must carry the stored hash, as the service's proof that bcrypt matched this very password: if
    /// the password has changed since, the login fails.
    pub fn answer(&self, request: &AuthRequest, life: impl FnOnce() -> TokenLife) -> Result<AuthResponse, Error> {
        Ok(match request {
            AuthRequest::Status => AuthResponse::Status { enabled: self.is_enabled(), revision: self.revision() },
            AuthRequest::Authenticate { user, password } => AuthResponse::Token(self.log_in(user, password, life())?),
            AuthRequest::UserGet { user } => AuthResponse::Names(self.user(user)?.roles.iter().cloned().collect()),
            AuthRequest::UserList => AuthResponse::Names(self.users.keys().cloned().collect()),
            AuthRequest::RoleGet { role: name } => {
                let role = self.role(name)?;
                AuthResponse::Permissions(if name == ROOT {
                    vec![Permission { access: Access::ReadWrite, span: Span::from_key("") }]
                } else {
                    role.permissions().to_vec()
                })
            }
            AuthRequest::RoleList => AuthResponse::Names(self.roles.keys().cloned().collect()),
            _ => return Err(Error::Malformed),
        })
    }

    fn log_in(&self, name: &str, password: &Password, life: TokenLife) -> Result<Secret, Error> {
        let signer = self.signer.as_ref().ok_or(Error::AuthNotEnabled)?;
        if self.needs_signing_key() {
            return Err(Error::NoPrimary);
        }
        let user = self.users.get(name).ok_or(Error::AuthFailed)?;
        match (password, &user.password_hash) {
            (Password::Hashed(Secret(given)), Some(Secret(stored)))
                if !stored.is_empty() && bool::from(given.as_bytes().ct_eq(stored.as_bytes())) =>
            {
                Ok(signer.issue(name, user.token_salt, life))
            }
            _ => Err(Error::AuthFailed),
        }
    }

    fn user(&self, name: &str) -> Result<&User, Error> {
        self.users.get(name).map(Arc::as_ref).ok_or(Error::UserNotFound)
    }

    fn role(&self, name: &str) -> Result<&Role, Error> {
        self.roles.get(name).map(Arc::as_ref).ok_or(Error::RoleNotFound)
    }
}
