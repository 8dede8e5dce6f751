//! Users, roles and permissions.

use super::codec::{encode_list, encode_span, encode_text, encode_texts, translate, twin_enums};
use super::schema::{AuthAction, AuthResultKind};
use crate::api::*;

twin_enums! {
    Access { Read = Read, Write = Write, ReadWrite = ReadWrite } else Unsupported;
}

translate!(Permission as Permission(PermissionArgs) {
    encode(permission, builder) {
        let (key, end) = encode_span(builder, &permission.span);
        Args { access: permission.access.into(), key, end }
    }
    decode(table, source) {
        Self { access: table.access().try_into()?, span: source.copy_span(table.key(), table.end())? }
    }
});

translate!(AuthRequest as AuthRequest(AuthRequestArgs) {
    encode(request, builder) {
        let (action, user, role) = match request {
            Self::Status => (AuthAction::Status, "", ""),
            Self::Enable => (AuthAction::Enable, "", ""),
            Self::Disable => (AuthAction::Disable, "", ""),
            Self::Authenticate { user, .. } => (AuthAction::Authenticate, &**user, ""),
            Self::UserAdd { user, .. } => (AuthAction::UserAdd, &**user, ""),
            Self::UserGet { user } => (AuthAction::UserGet, &**user, ""),
            Self::UserList => (AuthAction::UserList, "", ""),
            Self::UserDelete { user } => (AuthAction::UserDelete, &**user, ""),
            Self::UserChangePassword { user, .. } => (AuthAction::UserChangePassword, &**user, ""),
            Self::UserGrantRole { user, role } => (AuthAction::UserGrantRole, &**user, &**role),
            Self::UserRevokeRole { user, role } => (AuthAction::UserRevokeRole, &**user, &**role),
            Self::RoleAdd { role } => (AuthAction::RoleAdd, "", &**role),
            Self::RoleGet { role } => (AuthAction::RoleGet, "", &**role),
            Self::RoleList => (AuthAction::RoleList, "", ""),
            Self::RoleDelete { role } => (AuthAction::RoleDelete, "", &**role),
            Self::RoleGrantPermission { role, .. } => (AuthAction::RoleGrantPermission, "", &**role),
            Self::RoleRevokePermission { role, .. } => (AuthAction::RoleRevokePermission, "", &**role),
        };
        let (user, role) = (encode_text(builder, user), encode_text(builder, role));
        let mut args = Args { action, user, role, ..Args::default() };
        match request {
            Self::Authenticate { password, .. }
            | Self::UserAdd { password, .. }
            | Self::UserChangePassword { password, .. } => match password {
                Password::None => {}
                Password::Plain(plain) => args.password = Some(builder.create_string(&plain.0)),
                Password::Hashed(hash) => args.password_hash = Some(builder.create_string(&hash.0)),
            },
            Self::RoleGrantPermission { permission, .. } => args.permission = Some(permission.encode(builder)),
            Self::RoleRevokePermission { span, .. } => {
                args.permission = Some(Permission { access: Access::Read, span: span.clone() }.encode(builder));
            }
            _ => {}
        }
        args
    }
    decode(table, source) {
        let (user, role) = (source.text(table.user())?, source.text(table.role())?);
        let password = match (table.password(), table.password_hash()) {
            (None, None) => Password::None,
            (plain @ Some(_), None) => Password::Plain(Secret(source.text(plain)?)),
            (None, hash @ Some(_)) => Password::Hashed(Secret(source.text(hash)?)),
            (Some(_), Some(_)) => return Err(Error::Malformed),
        };
        let permission = source.optional::<Permission>(table.permission())?.ok_or(Error::PermissionNotGiven);
        match table.action() {
            AuthAction::Status => Self::Status,
            AuthAction::Enable => Self::Enable,
            AuthAction::Disable => Self::Disable,
            AuthAction::Authenticate if matches!(password, Password::Hashed(_)) => return Err(Error::AuthFailed),
            AuthAction::Authenticate => Self::Authenticate { user, password },
            AuthAction::UserAdd => Self::UserAdd { user, password },
            AuthAction::UserGet => Self::UserGet { user },
            AuthAction::UserList => Self::UserList,
            AuthAction::UserDelete => Self::UserDelete { user },
            AuthAction::UserChangePassword => Self::UserChangePassword { user, password },
            AuthAction::UserGrantRole => Self::UserGrantRole { user, role },
            AuthAction::UserRevokeRole => Self::UserRevokeRole { user, role },
            AuthAction::RoleAdd => Self::RoleAdd { role },
            AuthAction::RoleGet => Self::RoleGet { role },
            AuthAction::RoleList => Self::RoleList,
            AuthAction::RoleDelete => Self::RoleDelete { role },
            AuthAction::RoleGrantPermission => Self::RoleGrantPermission { role, permission: permission? },
            AuthAction::RoleRevokePermission => Self::RoleRevokePermission { role, span: permission?.span },
            _ => return Err(Error::Unsupported),
        }
    }
});

translate!(AuthResponse as AuthResult(AuthResultArgs) {
    encode(response, builder) {
        let of = |kind| Args { kind, ..Args::default() };
        match response {
            Self::Done => of(AuthResultKind::Done),
            Self::Status { enabled, revision } => {
                Args { enabled: *enabled, revision: *revision, ..of(AuthResultKind::Status) }
            }
            Self::Token(token) => Args { token: encode_text(builder, &token.0), ..of(AuthResultKind::Token) },
            Self::Names(names) => Args { names: encode_texts(builder, names), ..of(AuthResultKind::Names) },
            Self::Permissions(permissions) => {
                Args { permissions: encode_list(builder, permissions), ..of(AuthResultKind::Permissions) }
            }
        }
    }
    decode(table, source) {
        match table.kind() {
            AuthResultKind::Done => Self::Done,
            AuthResultKind::Status => Self::Status { enabled: table.enabled(), revision: table.revision() },
            AuthResultKind::Token => Self::Token(Secret(source.text(table.token())?)),
            AuthResultKind::Names => Self::Names(source.texts(table.names())?),
            AuthResultKind::Permissions => Self::Permissions(source.list(table.permissions())?),
            _ => return Err(Error::Unsupported),
        }
    }
});
