//! A node with no data that it can use asks its peers who it is to be.
//!
//! | What it finds | What it does |
//! |---|---|
//! | The primary lists it, and it has never run | Joins under the listed id |
//! | The primary lists it, and it has run | Asks to be replaced, and joins under a new id |
//! | The primary doesn't list it | Fails: a removed member never returns by itself |
//! | No primary, but a peer with data, or one that is starting | Waits |
//! | No sign of a cluster | Founds one, if its flags and its directory allow |
//!
//! Only a working primary can say that a member has never run: its quorum holds all that is committed without it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use itertools::Itertools;

use super::Door;
use super::handshake::{Answer, Description, Hello, Refusal, is_silence};
use super::join::{Invitation, ask, invitation, listed_here};
use crate::api::MemberId;
use crate::config::{Address, Founding};
use crate::engine::node::Obstacle;

/// Long enough for an election, and for a primary to list a member that is just being added.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(100);
/// However many addresses its peers list.
const ADDRESSES_MAX: usize = 256;

pub struct Seeker<'a> {
    pub founding: &'a Founding,
    /// It is open, since the primary replaces only a member that it reaches.
    pub door: &'a Door,
    pub addresses: BTreeSet<Address>,
    pub may_found: bool,
    /// The directory holds a store that is not to be used.
    pub is_rebuilding: bool,
}

enum Verdict {
    Found,
    Join(Invitation),
    Wait(String),
    /// Unless a later round, within the patience, finds otherwise.
    Fail(anyhow::Error),
}

impl Seeker<'_> {
    /// `None` if the node is to found a cluster. It changes nothing on this node, and may wait for ever.
    pub fn seek(mut self, mut while_waiting: impl FnMut(Duration)) -> anyhow::Result<Option<Invitation>> {
        let (began, mut logged) = (Instant::now(), String::new());
        loop {
            match self.ask_around()? {
                Verdict::Found => return Ok(None),
                Verdict::Join(invitation) => return Ok(Some(invitation)),
                Verdict::Fail(error) if began.elapsed() > PATIENCE => return Err(error),
                Verdict::Wait(reason) if reason != logged => {
                    tracing::warn!(reason, "waiting to join the cluster");
                    logged = reason;
                }
                Verdict::Fail(_) | Verdict::Wait(_) => {}
            }
            while_waiting(began.elapsed());
            std::thread::sleep(PAUSE_BETWEEN_ROUNDS);
        }
    }

    fn ask_around(&mut self) -> anyhow::Result<Verdict> {
        let (mut descriptions, mut silent, mut failure) = (Vec::new(), None, None);
        for (address, answer) in self.ask_all()? {
            match answer {
                Ok(Answer::Description(description)) => descriptions.push((address, description)),
                Ok(Answer::Vacant(vacancy)) if vacancy.knows_of_data => self.door.note_data(),
                Ok(_) => {}
                Err(error) if is_silence(&error) => silent = Some(address),
                Err(error) => failure = Some(error.context(format!("can't ask {address}"))),
            }
        }
        descriptions.retain(|(_, description)| description.has_data());
        for (_, description) in &descriptions {
            self.door.note_data();
            if description.members.iter().any(|member| member.id == self.door.candidate.0) {
                return invitation(description, self.door.candidate).map(Verdict::Join);
            }
            let urls = description.members.iter().flat_map(|member| &member.peer_urls);
            let room = ADDRESSES_MAX.saturating_sub(self.addresses.len());
            self.addresses.extend(urls.filter_map(|url| url.parse().ok()).take(room));
        }
        // A build that doesn't say whether it is the primary is taken at its word, as its own joiners do.
        let primary = descriptions.iter().find(|(_, description)| description.is_primary() == Some(true));
        let primary =
            primary.or_else(|| descriptions.iter().find(|(_, description)| description.is_primary().is_none()));
        Ok(match (primary, silent) {
            (Some((address, description)), _) => return self.judge(address, description, &descriptions),
            _ if self.door.knows_of_data() => Verdict::Wait(
                "no primary answers, and only one can tell a member that never ran from one that lost its data. The \
                 other members need a quorum without this one: start them or, if a majority is lost for good, see \
                 docs/recovery.md"
                    .into(),
            ),
            (None, Some(address)) => Verdict::Wait(format!("{address} has yet to answer, and may hold data")),
            (None, None) if self.may_found => Verdict::Found,
            (None, None) => Verdict::Fail(failure.unwrap_or_else(|| anyhow!("none of its members has begun it"))),
        })
    }

    fn ask_all(&self) -> std::io::Result<Vec<(Address, anyhow::Result<Answer>)>> {
        std::thread::scope(|scope| {
            let threads = self.addresses.iter().map(|address| {
                let question = move || (address.clone(), ask(address, self.door.tls(), &Hello::Describe));
                std::thread::Builder::new().name("seek".into()).spawn_scoped(scope, question)
            });
            let threads: Vec<_> = threads.try_collect()?;
            Ok(threads.into_iter().map(|thread| thread.join().expect("a panic ends the process")).collect())
        })
    }

    fn judge(
        &self,
        address: &Address,
        primary: &Description,
        all: &[(Address, Description)],
    ) -> anyhow::Result<Verdict> {
        let Some(listed) = listed_here(self.founding, primary) else {
            let (name, urls) = (&self.founding.name, self.founding.peer_urls.iter().join(","));
            return Ok(Verdict::Fail(anyhow!(
                "it has no member at {urls}: first run `flotilla member add {name} --peer-urls {urls}`"
            )));
        };
        let mut mentions = all.iter().flat_map(|(_, description)| &description.members);
        if !self.is_rebuilding && !mentions.any(|member| member.id == listed.id && member.has_started) {
            return invitation(primary, MemberId(listed.id)).map(Verdict::Join);
        }
        if primary.is_primary().is_none() {
            bail!("{}. {}", Refusal::Wiped(listed.id), Obstacle::OldFormat);
        }
        let hello = Hello::Replace { member: listed.id, successor: self.door.candidate.0 };
        Ok(Verdict::Wait(match ask(address, self.door.tls(), &hello) {
            Ok(_) => format!("the primary is replacing member {}, which has lost its data", MemberId(listed.id)),
            Err(error) => format!("{error:#}"),
        }))
    }
}
