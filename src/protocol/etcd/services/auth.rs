//! The Auth service.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use prost::Message;

use super::{Answer, MISMATCH, header};
use crate::api::{Access, AuthRequest, AuthResponse, Error, Password, Permission, Request, Response, Secret, Span};
use crate::protocol::etcd::outbound::Chunk;
use crate::protocol::etcd::proto;
use crate::protocol::etcd::status::Status;

/// Each line is a method's decoder: the message that it reads, and the request that it makes of it.
macro_rules! decoders {
    ($($name:ident: $message:ident $fields:tt => $request:expr;)*) => {$(
        pub fn $name(message: Bytes) -> Result<Request, Status> {
            let proto::$message $fields = Message::decode(message)?;
            Ok(Request::Auth($request))
        }
    )*};
}

decoders! {
    status: Empty {} => AuthRequest::Status;
    enable: Empty {} => AuthRequest::Enable;
    disable: Empty {} => AuthRequest::Disable;
    authenticate: LoginRequest { name, password } =>
        AuthRequest::Authenticate { user: name, password: Password::Plain(Secret(password)) };
    user_list: Empty {} => AuthRequest::UserList;
    user_get: NameRef { name } => AuthRequest::UserGet { user: name };
    user_add: UserAddRequest { name, password, options, hashed_password } => AuthRequest::UserAdd {
        user: name,
        password: match options {
            Some(options) if options.no_password => Password::None,
            _ => given_password(password, &hashed_password)?.unwrap_or(Password::Plain(Secret::default())),
        },
    };
    user_change_password: PasswordChangeRequest { name, password, hashed_password } =>
        AuthRequest::UserChangePassword {
            user: name,
            password: given_password(password, &hashed_password)?.unwrap_or(Password::None),
        };
    user_grant_role: RoleGrantRequest { user, role } => AuthRequest::UserGrantRole { user, role };
    user_revoke_role: RoleRevokeRequest { name, role } => AuthRequest::UserRevokeRole { user: name, role };
    user_delete: NameRef { name } => AuthRequest::UserDelete { user: name };
    role_list: Empty {} => AuthRequest::RoleList;
    role_get: RoleRef { role } => AuthRequest::RoleGet { role };
    role_add: NameRef { name } => AuthRequest::RoleAdd { role: name };
    role_grant_permission: PermissionGrantRequest { name, perm } =>
        AuthRequest::RoleGrantPermission { role: name, permission: permission_of(perm)? };
    role_revoke_permission: PermissionRevokeRequest { role, key, range_end } =>
        AuthRequest::RoleRevokePermission { role, span: Span::between(key, range_end) };
    role_delete: RoleRef { role } => AuthRequest::RoleDelete { role };
}

fn given_password(plain: String, hash_base64: &str) -> Result<Option<Password>, Error> {
    if !plain.is_empty() {
        return Ok(Some(Password::Plain(Secret(plain))));
    }
    let hash = BASE64_STANDARD.decode(hash_base64).ok().and_then(|hash| String::from_utf8(hash).ok());
    let hash = hash.ok_or(Error::Malformed)?;
    Ok((!hash.is_empty()).then_some(Password::Hashed(Secret(hash))))
}

fn permission_of(permission: Option<proto::Permission>) -> Result<Permission, Error> {
    let proto::Permission { perm_type, key, range_end } = permission.ok_or(Error::PermissionNotGiven)?;
    let access = match proto::permission::Access::try_from(perm_type).or(Err(Error::Malformed))? {
        proto::permission::Access::Read => Access::Read,
        proto::permission::Access::Write => Access::Write,
        proto::permission::Access::Readwrite => Access::ReadWrite,
    };
    // Copied, because a role would keep the whole request alive.
    Ok(Permission { access, span: Span::between(key.to_vec(), range_end.to_vec()) })
}

fn permission_message(Permission { access, span }: Permission) -> proto::Permission {
    let access = match access {
        Access::Read => proto::permission::Access::Read,
        Access::Write => proto::permission::Access::Write,
        Access::ReadWrite => proto::permission::Access::Readwrite,
    };
    proto::Permission { perm_type: access.into(), key: span.key, range_end: span.end }
}

pub fn answer(answer: Answer<'_>) -> Result<Chunk, Status> {
    let Response::Auth(response) = answer.reply.response else { return Err(MISMATCH) };
    let header = header(answer.reply.header);
    Ok(match response {
        AuthResponse::Done => Chunk::small(&proto::Done { header }),
        AuthResponse::Status { enabled, revision } => {
            Chunk::small(&proto::AuthStatusResponse { header, enabled, auth_revision: revision })
        }
        AuthResponse::Token(token) => Chunk::small(&proto::LoginResponse { header, token: token.0 }),
        // A `UsersResponse` has the same bytes.
        AuthResponse::Names(roles) => Chunk::small(&proto::RolesResponse { header, roles }),
        AuthResponse::Permissions(permissions) => {
            let perm = permissions.into_iter().map(permission_message).collect();
            Chunk::small(&proto::PermissionsResponse { header, perm })
        }
    })
}
