//! What a server's frames mean for the jobs.

use std::time::Instant;

use super::job::{Work, owner_of, prefetch_owner};
use super::{ConnectionId, Dispatcher, JobKey};
use crate::api::{Error, Header, Reply};
use crate::wire::{Deframer, Frame, Info, Kind, VERSION};

impl Dispatcher {
    pub fn handle_bytes(&mut self, now: Instant, id: ConnectionId, bytes: &[u8]) {
        self.now = now;
        let Some(connection) = self.router.get_mut(id) else { return };
        connection.hear(now);
        let mut deframer = std::mem::replace(&mut connection.deframer, Deframer::new(0));
        deframer.push(bytes);
        match self.handle_frames(id, &mut deframer) {
            Ok(()) => {
                if let Some(connection) = self.router.get_mut(id) {
                    connection.deframer = deframer;
                }
            }
            Err(reason) => self.handle_closed(now, id, &reason),
        }
        self.dispatch();
    }

    fn handle_frames(&mut self, id: ConnectionId, deframer: &mut Deframer) -> Result<(), String> {
        if let Some(connection) = self.router.get_mut(id).filter(|connection| !connection.has_preface) {
            match deframer.take_preface() {
                None => return Ok(()),
                Some(Ok(VERSION)) => connection.has_preface = true,
                Some(Ok(version)) => return Err(format!("it speaks protocol version {version}, not {VERSION}")),
                Some(Err(_)) => return Err("it does not speak Flotilla's protocol, or wants TLS".into()),
            }
        }
        while let Some(frame) = deframer.next_frame() {
            let frame = frame.map_err(|_| "it sent an oversized frame")?;
            let malformed = |_| "it sent a malformed frame";
            if frame.kind == Kind::INFO {
                let info: Info = frame.decode().map_err(malformed)?;
                let revision = info.header.revision;
                self.handle_info(id, frame.id, info)?;
                self.revision = self.revision.max(revision);
            } else if frame.kind == Kind::RESULTS {
                self.handle_results(id, &frame).map_err(malformed)?;
            } else if frame.kind == Kind::FAILURE && frame.id == 0 {
                return Err(frame.decode::<Error>().map_err(malformed)?.to_string());
            } else if matches!(frame.kind, Kind::WATCH_RESPONSE | Kind::REPEAT) {
                self.handle_watch_response(id, &frame).map_err(malformed)?;
            } else if let Some(key) = self.job_on(id, frame.id) {
                self.handle_answer(id, key, &frame).map_err(malformed)?;
            }
        }
        Ok(())
    }

    /// The job that awaits an answer to `attempt` on this connection.
    #[inline]
    pub(super) fn job_on(&self, id: ConnectionId, attempt: u64) -> Option<JobKey> {
        owner_of(&self.jobs, attempt).filter(|key| self.jobs[key.0].connection == Some(id))
    }

    fn handle_results(&mut self, id: ConnectionId, frame: &Frame<'_>) -> Result<(), Error> {
        let mut newest = Header::default();
        let results = frame.results()?;
        // With thousands of calls under way, their jobs have left the cache by the time that they are answered.
        results.clone().for_each(|(attempt, ..)| prefetch_owner(&self.jobs, attempt));
        for (attempt, header, result) in results {
            let Some(key) = self.job_on(id, attempt) else { continue };
            let Work::Call { request, .. } = &self.jobs[key.0].work else { return Err(Error::Malformed) };
            let response = result.to_response(request).ok_or(Error::Malformed)?;
            newest = Header { revision: newest.revision.max(header.revision), ..header };
            self.detach(key);
            self.finish(key, Ok(Reply { header, response }));
        }
        self.observe(id, newest);
        Ok(())
    }

    #[inline]
    fn handle_answer(&mut self, id: ConnectionId, key: JobKey, frame: &Frame<'_>) -> Result<(), Error> {
        match (frame.kind, &self.jobs[key.0].work) {
            (Kind::REPLY, Work::Call { .. }) => {
                let reply: Reply = frame.decode()?;
                self.observe(id, reply.header);
                self.detach(key);
                self.finish(key, Ok(reply));
            }
            (Kind::FAILURE, _) => self.handle_refusal(key, frame.decode()?),
            (_, Work::Stream(_)) => self.handle_bulk_frame(key, frame)?,
            _ => return Err(Error::Malformed),
        }
        Ok(())
    }

    #[inline]
    fn observe(&mut self, id: ConnectionId, header: Header) {
        self.revision = self.revision.max(header.revision);
        if let Some(connection) = self.router.get_mut(id)
            && connection.info.as_ref().is_some_and(|info| info.header.term < header.term)
        {
            connection.ping(self.now);
        }
    }

    pub(super) fn handle_refusal(&mut self, key: JobKey, error: Error) {
        let job = &mut self.jobs[key.0];
        let connection = job.connection.and_then(|id| self.router.get_mut(id));
        let earlier = job.refusal.replace(error);
        // A member of release 0.1.0 says only this of a change whose result was too large to send.
        job.in_doubt |= job.is_write() && (error.is_outcome_unknown() || error == Error::ResponseTooLarge);
        let may_repeat = job.is_repeatable() || job.is_write() && !job.in_doubt;
        let is_passing = match error {
            Error::NoPrimary | Error::Stopped | Error::TimedOut | Error::PrimaryLost | Error::ConnectionLost => true,
            Error::NotPrimary | Error::NotForLearner => self.config.follow_primary,
            _ => false,
        };
        if let Some(connection) = connection.filter(|_| is_passing) {
            connection.ping(self.now);
        }
        // With no token, which is how auth being turned on shows, the user's name is empty. So is it in `user add ""`.
        // A watch that was opened before then is ended for want of permission instead.
        let lacks_token = error == Error::UserNameEmpty
            || error == Error::PermissionDenied && job.is_watch() && !self.login.holds(job.login_number);
        let needs_login = self.config.credentials.is_some()
            && self.login.job != Some(key)
            && (error == Error::InvalidToken || lacks_token && earlier != Some(error));
        if needs_login {
            self.login.reject(job.login_number);
        }
        self.detach(key);
        if may_repeat && (is_passing || needs_login || error == Error::TooManyRequests) {
            self.retry(key, !needs_login || earlier == Some(error));
        } else {
            self.refuse(key, error);
        }
    }
}
