//! `auth`, `user` and `role`.

use std::io::{self, BufRead};

use anyhow::{Context, ensure};
use clap::{ArgAction, Args, Subcommand, ValueEnum};
use serde_json::{Value, json};

use super::SpanArguments;
use crate::api::{Access, AuthRequest, AuthResponse, Error, Header, Password, Permission, Secret, Span};
use crate::cli::connection::ask_password;
use crate::cli::output::{Printer, bytes_json, header_json};
use crate::client::{self, Answer, Cause, Client};

const ROOT: &str = "root";

#[derive(Subcommand)]
pub enum AuthCommand {
    /// Requires a login from now on. It needs a user named root, who gets the role root
    Enable,
    /// Lets everyone do anything
    Disable,
    /// Shows whether a login is required
    Status,
}

#[derive(Subcommand)]
pub enum UserCommand {
    /// Adds a user
    Add {
        #[arg(value_name = "NAME[:PASSWORD]")]
        name: String,
        /// The password; with it, the name may hold a colon
        #[arg(long, conflicts_with = "no_password")]
        new_user_password: Option<String>,
        /// The user logs in by certificate only
        #[arg(long)]
        no_password: bool,
        #[command(flatten)]
        input: PasswordInput,
    },
    /// Deletes a user
    Delete { name: String },
    /// Shows a user's roles
    Get {
        name: String,
        /// Show the roles' permissions too
        #[arg(long)]
        detail: bool,
    },
    /// Lists the users
    List,
    /// Changes a user's password
    Passwd {
        name: String,
        #[command(flatten)]
        input: PasswordInput,
    },
    /// Gives a user a role
    GrantRole { name: String, role: String },
    /// Takes a role from a user
    RevokeRole { name: String, role: String },
}

#[derive(Args)]
pub struct PasswordInput {
    /// With =false, read the password from standard input
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = true, default_missing_value = "true")]
    interactive: bool,
}

#[derive(Subcommand)]
pub enum RoleCommand {
    /// Adds a role
    Add { role: String },
    /// Deletes a role
    Delete { role: String },
    /// Shows a role's permissions
    Get { role: String },
    /// Lists the roles
    List,
    /// Lets a role read or write a key or a range
    GrantPermission {
        role: String,
        #[arg(ignore_case = true)]
        access: AccessName,
        #[command(flatten)]
        span: SpanArguments,
    },
    /// Takes a permission from a role
    RevokePermission {
        role: String,
        #[command(flatten)]
        span: SpanArguments,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum AccessName {
    Read,
    Write,
    Readwrite,
}

impl PasswordInput {
    fn read(&self, user: &str) -> anyhow::Result<Password> {
        let password = if self.interactive {
            let password = ask_password(&format!("Password of {user}: "))?;
            let repeated = ask_password(&format!("Type password of {user} again for confirmation: "))?;
            ensure!(password == repeated, "the passwords differ");
            password
        } else {
            io::stdin().lock().lines().next().context("standard input has no password")??
        };
        ensure!(!password.is_empty(), "the password is empty");
        Ok(Password::Plain(Secret(password)))
    }
}

async fn change(client: &Client, request: AuthRequest, sentence: String, out: &mut Printer) -> anyhow::Result<()> {
    Ok(out.done(client.execute(request).await?.header, sentence)?)
}

async fn names(client: &Client, request: AuthRequest) -> anyhow::Result<(Header, Vec<String>)> {
    match client.execute(request).await? {
        Answer { header, result: AuthResponse::Names(names) } => Ok((header, names)),
        _ => Err(Cause::Protocol.into()),
    }
}

async fn list(client: &Client, request: AuthRequest, field: &str, out: &mut Printer) -> anyhow::Result<()> {
    let (header, names) = names(client, request).await?;
    let json = || json!({ "header": header_json(header), field: names });
    Ok(out.show(json, |out| names.iter().try_for_each(|name| out.line(name)))?)
}

fn span_text(span: &Span) -> Vec<u8> {
    let Span { key, end } = span;
    match &end[..] {
        [] => key.to_vec(),
        [0] => [b"[", &key[..], b", <open ended>"].concat(),
        _ if *span == Span::prefix(key.clone()) => [b"[", &key[..], b", ", end, b") (prefix ", key, b")"].concat(),
        _ => [b"[", &key[..], b", ", end, b")"].concat(),
    }
}

async fn show_role(client: &Client, role: String, out: &mut Printer) -> anyhow::Result<()> {
    let answer = client.execute(AuthRequest::RoleGet { role: role.clone() }).await?;
    let AuthResponse::Permissions(permissions) = &answer.result else { return Err(Cause::Protocol.into()) };
    let one = |Permission { access, span }: &Permission| json!({ "permType": *access as u8, "key": bytes_json(&span.key), "range_end": bytes_json(&span.end) });
    let json =
        || json!({ "header": header_json(answer.header), "perm": Value::from_iter(permissions.iter().map(one)) });
    let print = |out: &mut Printer| {
        out.line(format_args!("Role {role}"))?;
        for (title, other) in [("KV Read:", Access::Write), ("KV Write:", Access::Read)] {
            out.line(title)?;
            for permission in permissions.iter().filter(|permission| permission.access != other) {
                out.bytes(&[b"\t", &span_text(&permission.span)[..]].concat())?;
            }
        }
        Ok(())
    };
    Ok(out.show(json, print)?)
}

impl AuthCommand {
    pub async fn run(self, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
        match self {
            Self::Disable => change(client, AuthRequest::Disable, "Authentication Disabled".into(), out).await,
            Self::Enable => {
                let mut enabled = client.execute(AuthRequest::Enable).await;
                if enabled == Err(Error::RootRoleMissing.into()) {
                    match client.execute(AuthRequest::RoleAdd { role: ROOT.into() }).await {
                        Ok(_) | Err(client::Error::Refused(Error::RoleExists)) => {}
                        Err(error) => return Err(error.into()),
                    }
                    client.execute(AuthRequest::UserGrantRole { user: ROOT.into(), role: ROOT.into() }).await?;
                    enabled = client.execute(AuthRequest::Enable).await;
                }
                Ok(out.done(enabled?.header, "Authentication Enabled")?)
            }
            Self::Status => {
                let Answer { header, result } = client.execute(AuthRequest::Status).await?;
                let AuthResponse::Status { enabled, revision } = result else { return Err(Cause::Protocol.into()) };
                let json = || json!({ "header": header_json(header), "enabled": enabled, "authRevision": revision });
                let text = format!("Authentication Status: {enabled}\nAuthRevision: {revision}");
                Ok(out.show(json, |out| out.line(text))?)
            }
        }
    }
}

impl UserCommand {
    pub async fn run(self, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
        let (sentence, request) = match self {
            Self::List => return list(client, AuthRequest::UserList, "users", out).await,
            Self::Get { name, detail } => {
                let (header, roles) = names(client, AuthRequest::UserGet { user: name.clone() }).await?;
                let listed = String::from_iter(roles.iter().map(|role| format!(" {role}")));
                let text = if detail { format!("User: {name}\n") } else { format!("User: {name}\nRoles:{listed}") };
                out.show(|| json!({ "header": header_json(header), "roles": roles }), |out| out.line(text))?;
                for role in roles.into_iter().filter(|_| detail) {
                    show_role(client, role, out).await?;
                }
                return Ok(());
            }
            Self::Add { name, new_user_password, no_password, input } => {
                let (user, password) = match (new_user_password, name.split_once(':')) {
                    _ if no_password => (&*name, Password::None),
                    (Some(password), _) => (&*name, Password::Plain(Secret(password))),
                    (None, Some((user, password))) => (user, Password::Plain(Secret(password.into()))),
                    (None, None) => (&*name, input.read(&name)?),
                };
                (format!("User {user} created"), AuthRequest::UserAdd { user: user.into(), password })
            }
            Self::Delete { name } => (format!("User {name} deleted"), AuthRequest::UserDelete { user: name }),
            Self::Passwd { name, input } => (
                "Password updated".into(),
                AuthRequest::UserChangePassword { password: input.read(&name)?, user: name },
            ),
            Self::GrantRole { name, role } => {
                (format!("Role {role} is granted to user {name}"), AuthRequest::UserGrantRole { user: name, role })
            }
            Self::RevokeRole { name, role } => {
                (format!("Role {role} is revoked from user {name}"), AuthRequest::UserRevokeRole { user: name, role })
            }
        };
        change(client, request, sentence, out).await
    }
}

impl RoleCommand {
    pub async fn run(self, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
        let (sentence, request) = match self {
            Self::List => return list(client, AuthRequest::RoleList, "roles", out).await,
            Self::Get { role } => return show_role(client, role, out).await,
            Self::Add { role } => (format!("Role {role} created"), AuthRequest::RoleAdd { role }),
            Self::Delete { role } => (format!("Role {role} deleted"), AuthRequest::RoleDelete { role }),
            Self::GrantPermission { role, access, span } => {
                let access = match access {
                    AccessName::Read => Access::Read,
                    AccessName::Write => Access::Write,
                    AccessName::Readwrite => Access::ReadWrite,
                };
                let permission = Permission { access, span: span.into() };
                (format!("Role {role} updated"), AuthRequest::RoleGrantPermission { role, permission })
            }
            Self::RevokePermission { role, span } => {
                let span = Span::from(span);
                let (key, end) = (String::from_utf8_lossy(&span.key), String::from_utf8_lossy(&span.end));
                let what = match &*end {
                    "" => format!("key {key}"),
                    "\0" => format!("range [{key}, <open ended>"),
                    _ => format!("range [{key}, {end})"),
                };
                (
                    format!("Permission of {what} is revoked from role {role}"),
                    AuthRequest::RoleRevokePermission { role, span },
                )
            }
        };
        change(client, request, sentence, out).await
    }
}
