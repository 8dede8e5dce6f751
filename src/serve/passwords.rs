//! Hashes and checks passwords before the engine sees a request.

use std::hash::BuildHasher;
use std::rc::Rc;

use bcrypt::Version;
use foldhash::quality::FixedState;

use super::Service;
use super::offload::Job;
use crate::api::{AuthRequest, AuthResponse, Error, Outcome, Password, Reply, Request, Response, Secret};
use crate::engine::node::{Call, ClientId};

/// bcrypt reads no further.
const PASSWORD_BYTES_MAX: usize = 72;
/// Starts the hashes of passwords that are known to be whole. Older releases and etcd, which wrote `$2b$` and `$2a$`,
/// cut longer ones short, and their users must still get in.
const WHOLE_HASH_PREFIX: &str = "$2y$";

/// True if the engine must not see the request as it is.
pub(super) fn has_password_work(request: &Request) -> bool {
    matches!(
        request,
        Request::Auth(
            AuthRequest::Authenticate { .. }
                | AuthRequest::UserAdd { password: Password::Plain(_), .. }
                | AuthRequest::UserChangePassword { password: Password::Plain(_), .. }
        )
    )
}

fn hash(password: &str, cost: u32) -> Result<Secret, Error> {
    if password.len() > PASSWORD_BYTES_MAX {
        return Err(Error::PasswordTooLong);
    }
    let parts = bcrypt::hash_with_result(password, cost).map_err(|_| Error::InvalidAuthManagement)?;
    Ok(Secret(parts.format_for_version(Version::TwoY)))
}

fn is_right(password: &str, hash: &str) -> bool {
    (password.len() <= PASSWORD_BYTES_MAX || !hash.starts_with(WHOLE_HASH_PREFIX))
        && bcrypt::verify(password, hash).unwrap_or(false)
}

impl Service {
    pub(super) async fn call_with_password(self: Rc<Self>, client: ClientId, mut call: Call) -> Outcome {
        // This node may lag behind the change of users that the client has just made.
        self.call_engine(Call::internal(Request::Auth(AuthRequest::Status))).await?;
        let auth = self.node().auth();
        auth.authorize(&call.caller, &call.request, super::unix_seconds())?;
        let numbers = FixedState::default();
        let connection = numbers.hash_one((self.index, client));
        match &mut call.request {
            Request::Auth(AuthRequest::Authenticate { user, password }) => {
                // The stored hash is the proof that the password matched, so one that a client sent never passes.
                // With no proof, the engine chooses the error.
                let stored = auth.password_hash(user).filter(|_| auth.is_enabled());
                if let (Password::Plain(plain), Some(hash)) = (std::mem::replace(password, Password::None), stored) {
                    let verify = move || is_right(&plain.0, &hash.0).then_some(hash);
                    let proof = self.offload(Job::Password([numbers.hash_one(&*user), connection]), verify).await?;
                    *password = Password::Hashed(proof.ok_or(Error::AuthFailed)?);
                }
            }
            Request::Auth(AuthRequest::UserAdd { password, .. } | AuthRequest::UserChangePassword { password, .. }) => {
                if let Password::Plain(Secret(plain)) = std::mem::replace(password, Password::None) {
                    // Not counted against the user, whose password may be changing just because of a flood.
                    let cost = self.limits().bcrypt_cost;
                    *password = Password::Hashed(
                        self.offload(Job::Password([connection; 2]), move || hash(&plain, cost)).await??,
                    );
                }
            }
            _ => unreachable!("only auth requests have password work"),
        }
        let Some((jwt, Request::Auth(AuthRequest::Authenticate { user, .. }))) =
            self.limits().jwt.clone().zip(Some(&call.request))
        else {
            return self.call_engine(call).await;
        };
        let (user, askers) = (user.clone(), [connection; 2]);
        let header = self.call_engine(call).await?.header;
        // Signing with RSA takes as long as a thousand puts.
        let token =
            self.offload(Job::Password(askers), move || jwt.issue(&auth, &user, super::unix_seconds())).await??;
        Ok(Reply { header, response: Response::Auth(AuthResponse::Token(token)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_password_is_ignored_unless_an_older_release_stored_it() {
        let (longest, longer) = ("p".repeat(72), "p".repeat(73));
        assert_eq!(hash(&longer, 4), Err(Error::PasswordTooLong));
        let stored = hash(&longest, 4).unwrap().0;
        assert_eq!([&longest[1..], &longest, &longer].map(|given| is_right(given, &stored)), [false, true, false]);
        assert!(is_right(&longer, &bcrypt::hash(&longer, 4).unwrap()));
    }
}
