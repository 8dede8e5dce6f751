//! Users, roles and permissions.

use super::Span;

wire_types! {
    /// Answered by `Response::Auth`, with [`AuthResponse::Done`] unless stated.
    pub enum AuthRequest {
        Enable,
        Disable,
        /// Answered by [`AuthResponse::Status`].
        Status,
        /// Answered by [`AuthResponse::Token`].
        Authenticate { user: String, password: Password },
        UserAdd { user: String, password: Password },
        /// Answered by [`AuthResponse::Names`]: the user's roles.
        UserGet { user: String },
        /// Answered by [`AuthResponse::Names`].
        UserList,
        UserDelete { user: String },
        UserChangePassword { user: String, password: Password },
        UserGrantRole { user: String, role: String },
        UserRevokeRole { user: String, role: String },
        RoleAdd { role: String },
        /// Answered by [`AuthResponse::Permissions`].
        RoleGet { role: String },
        /// Answered by [`AuthResponse::Names`].
        RoleList,
        RoleDelete { role: String },
        RoleGrantPermission { role: String, permission: Permission },
        RoleRevokePermission { role: String, span: Span },
    }

    pub enum Password {
        /// The user logs in by certificate only.
        None,
        Plain(Secret),
        /// A bcrypt hash. It sets a password; no protocol may accept it as a login.
        Hashed(Secret),
    }

    pub struct Permission {
        pub access: Access,
        pub span: Span,
    }

    #[derive(Copy)]
    pub enum Access {
        Read,
        Write,
        ReadWrite,
    }

    pub enum AuthResponse {
        Done,
        Status { enabled: bool, revision: u64 },
        Token(Secret),
        Names(Vec<String>),
        Permissions(Vec<Permission>),
    }
}

/// Text that `Debug` hides, so that it can't reach a log.
#[derive(Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "engine", derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize))]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("<secret>")
    }
}
