//! bcrypt, on a thread of its own so that it never stalls a shard.

use std::io;
use std::rc::Rc;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use super::Service;
use crate::api::{AuthRequest, Error, Outcome, Password, Request, Secret};
use crate::engine::node::Call;

/// At the default cost, about as many as one thread gets through in a request's lifetime.
const QUEUED_JOBS_MAX: usize = 128;
const RESULT_POLL_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct Hasher(SyncSender<Box<dyn FnOnce() + Send>>);

impl Hasher {
    pub fn start() -> io::Result<Self> {
        let (jobs, queue) = mpsc::sync_channel::<Box<dyn FnOnce() + Send>>(QUEUED_JOBS_MAX);
        std::thread::Builder::new().name("bcrypt".into()).spawn(move || queue.into_iter().for_each(|job| job()))?;
        Ok(Self(jobs))
    }
}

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

impl Service {
    pub(super) async fn call_with_password(self: Rc<Self>, mut call: Call) -> Outcome {
        // This node may lag behind the change of users that the client has just made.
        self.call_engine(Call::internal(Request::Auth(AuthRequest::Status))).await?;
        let auth = self.node().meta().auth;
        auth.authorize(&call.caller, &call.request, super::unix_seconds())?;
        match &mut call.request {
            Request::Auth(AuthRequest::Authenticate { user, password }) => {
                // The stored hash is the proof that the password matched, so one that a client sent never passes.
                // With no proof, the engine chooses the error.
                let stored = auth.password_hash(user).filter(|_| auth.is_enabled());
                if let (Password::Plain(plain), Some(hash)) = (std::mem::replace(password, Password::None), stored) {
                    let verify = move || bcrypt::verify(plain.0, &hash.0).unwrap_or(false).then_some(hash);
                    *password = Password::Hashed(self.off_thread(verify).await?.ok_or(Error::AuthFailed)?);
                }
            }
            Request::Auth(AuthRequest::UserAdd { password, .. } | AuthRequest::UserChangePassword { password, .. }) => {
                if let Password::Plain(Secret(plain)) = std::mem::replace(password, Password::None) {
                    let cost = self.limits().bcrypt_cost;
                    let hash = self.off_thread(move || bcrypt::hash(plain, cost)).await?;
                    *password = Password::Hashed(Secret(hash.map_err(|_| Error::InvalidAuthManagement)?));
                }
            }
            _ => unreachable!("only auth requests have password work"),
        }
        self.call_engine(call).await
    }

    /// Polls for the result, since the waker of a short-lived task must not go to another thread.
    async fn off_thread<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
        let (sender, result) = mpsc::channel();
        let job = Box::new(move || drop(sender.send(job())));
        self.shared.hasher.0.try_send(job).map_err(|_| Error::TooManyRequests)?;
        loop {
            self.sleep(RESULT_POLL_INTERVAL).await;
            if let Ok(result) = result.try_recv() {
                return Ok(result);
            }
        }
    }
}
