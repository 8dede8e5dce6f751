//! Opens and admits peer connections for all cores, and decides who is let in.

use std::collections::hash_map::Entry;
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::book::{Book, Recognition};
use super::handshake::{Answer, DescribedMember, Description, Hello, Refusal, Wire};
use super::repair;
use crate::api::{Member, MemberId};
use crate::config::Address;
use crate::engine::meta::Format;
use crate::engine::node::{Lane, Node};
use crate::runtime::disk::data_dir::{DataDir, DirectoryId, FormatMark, MemberIdentity};
use crate::runtime::net::semaphore::{Permit, Semaphore};
use crate::runtime::net::tls::{Certificate, Tls};
use crate::runtime::process::mail::{Letter, Mail, Report};

/// Each takes a thread. A member opens its connections one after another.
const HANDSHAKES_MAX: usize = 128;
const PAUSE_AFTER_NO_CONNECTION: Duration = Duration::from_millis(40);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(500);

pub struct Gate {
    pub(super) identity: MemberIdentity,
    /// From the flags, for as long as the member list lacks this member.
    urls: Vec<String>,
    pub(super) node: Arc<Node>,
    pub(super) mail: Mail,
    tls: Option<Arc<Tls>>,
    checks_address: bool,
    /// Held across durable writes, so no executor may take it.
    pub(super) book: Mutex<Book>,
    /// The same holds for this, which is taken after the book.
    format_mark: Mutex<FormatMark>,
    handshakes: Arc<Semaphore>,
    /// The connections that are asked for. A peer is in here exactly while a thread dials it.
    orders: Mutex<HashMap<MemberId, Vec<(usize, Lane)>>>,
    /// Why each peer last could not be reached, so that the log tells only of changes.
    troubles: Mutex<HashMap<MemberId, String>>,
}

impl Gate {
    pub fn new(
        identity: MemberIdentity,
        urls: Vec<String>,
        directory: &DataDir,
        node: Arc<Node>,
        mail: Mail,
        tls: Option<Arc<Tls>>,
        checks_address: bool,
    ) -> anyhow::Result<Arc<Self>> {
        let gate = Self {
            identity,
            urls,
            node,
            mail,
            tls,
            checks_address,
            book: Mutex::new(directory.book()?),
            format_mark: Mutex::new(directory.format_mark()?),
            handshakes: Semaphore::new("peer handshake", HANDSHAKES_MAX),
            orders: Mutex::default(),
            troubles: Mutex::default(),
        };
        gate.mark_format(&gate.book.lock(), gate.identity.member(), Format::NEWEST)?;
        Ok(Arc::new(gate))
    }

    /// Records the members' addresses, and has every core connect to them. It blocks.
    pub fn list(&self, members: &[Member]) -> anyhow::Result<()> {
        let peers = members.iter().filter(|member| member.id != self.identity.member());
        peers.clone().try_for_each(|peer| self.book.lock().list(peer))?;
        self.mark_format(&self.book.lock(), self.identity.member(), Format::NEWEST)?;
        self.mail.send_to_all(|| Letter::Peers(peers.clone().map(|peer| peer.id).collect()));
        Ok(())
    }

    /// Asks for a connection. `core` gets exactly one [`Letter::Dialed`] in return.
    pub fn order(self: &Arc<Self>, peer: MemberId, core: usize, lane: Lane) {
        match self.orders.lock().entry(peer) {
            Entry::Occupied(orders) => orders.into_mut().push((core, lane)),
            Entry::Vacant(place) => {
                place.insert(vec![(core, lane)]);
                // A thread started here would inherit this executor's one core.
                self.mail.report(Report::DialWanted(peer));
            }
        }
    }

    /// Fills the orders for `peer` until there are none. One failure answers them all, so that a dead peer costs
    /// the same however many cores want it.
    pub fn dial_while_wanted(&self, peer: MemberId) {
        while let Some((core, lane)) = self.next_order(peer) {
            let result = self.dial(peer, core);
            self.log_change(peer, result.as_ref().err());
            let error = match result {
                Ok(wire) => {
                    self.mail.send(core, Letter::Dialed { peer, lane, wire: Some(Box::new(wire)) });
                    continue;
                }
                Err(error) => error,
            };
            let others = self.orders.lock().get_mut(&peer).map(std::mem::take).unwrap_or_default();
            for (core, lane) in others.into_iter().chain([(core, lane)]) {
                self.mail.send(core, Letter::Dialed { peer, lane, wire: None });
            }
            let is_down = error.downcast_ref::<std::io::Error>().is_some_and(|error| error.raw_os_error().is_some());
            std::thread::sleep(if is_down { PAUSE_AFTER_NO_CONNECTION } else { PAUSE_AFTER_REFUSAL });
        }
    }

    fn next_order(&self, peer: MemberId) -> Option<(usize, Lane)> {
        let mut orders = self.orders.lock();
        let order = orders.get_mut(&peer)?.pop();
        if order.is_none() {
            orders.remove(&peer);
        }
        order
    }

    fn log_change(&self, peer: MemberId, error: Option<&anyhow::Error>) {
        let mut troubles = self.troubles.lock();
        match error.map(|error| format!("{error:#}")) {
            Some(error) if troubles.insert(peer, error.clone()).as_ref() != Some(&error) => {
                tracing::warn!(%peer, error, "can't connect to a member");
            }
            None if troubles.remove(&peer).is_some() => tracing::info!(%peer, "connected to a member"),
            _ => {}
        }
    }

    fn dial(&self, peer: MemberId, core: usize) -> anyhow::Result<Wire> {
        let addresses = self.book.lock().addresses(peer);
        let mut result = Err(anyhow!("no address of it is known"));
        for address in addresses {
            result = result.or_else(|_| self.dial_at(&address, peer, core).context(address));
        }
        result
    }

    fn dial_at(&self, address: &Address, peer: MemberId, core: usize) -> anyhow::Result<Wire> {
        let mut wire = Wire::dial(address, self.tls())?;
        let (urls, sighting) = (self.own_urls(), self.book.lock().sighting(peer));
        let (reads, shown_cluster) = (Some(Format::NEWEST.number()), self.shown_cluster());
        wire.say(&Hello::Link { from: self.identity, urls, to: peer.0, core, reads, shown_cluster, sighting })?;
        match wire.hear()? {
            Answer::Welcome(directory) => self.recognize(peer, directory, &[], Format::V1)??,
            Answer::Admitted { directory, reads, sighting } => {
                self.heed_sighting(peer, sighting)?;
                self.recognize(peer, directory, &[], Format::shared_with(reads))??
            }
            Answer::Refused(refusal) => {
                self.heed(&refusal, peer, address);
                bail!(refusal);
            }
            // It is dialed again as soon as one that is down.
            Answer::Vacant(_) => return Err(std::io::Error::from(Errno::CONNREFUSED)).context("it has no data yet"),
            Answer::Description(_) | Answer::Replacing => bail!("it answered another question"),
        }
        Ok(wire)
    }

    pub(super) fn tls(&self) -> Option<&Tls> {
        self.tls.as_deref()
    }

    pub(super) fn own_urls(&self) -> Vec<String> {
        self.node.meta().members.get(self.identity.member()).map_or(&self.urls, |own| &own.peer_urls).clone()
    }

    pub(super) fn shown_cluster(&self) -> Option<u64> {
        self.node.lineage().map(|lineage| lineage.cluster.map_or(self.identity.cluster, |cluster| cluster.0))
    }

    /// Runs the handshake on a thread of its own, then gives the connection to a core.
    pub fn accept(self: &Arc<Self>, socket: TcpStream, is_tls: bool, permit: Permit) {
        let remote = socket.peer_addr().ok().map(|address| tracing::field::display(address.ip().to_canonical()));
        let Some(handshake) = self.handshakes.try_acquire() else {
            return tracing::warn!(remote, "refused a peer connection: too many handshakes are under way");
        };
        let gate = self.clone();
        let greet = move || {
            if let Err(error) = gate.greet(socket, gate.tls().filter(|_| is_tls), permit) {
                tracing::warn!(remote, error = format!("{error:#}"), "refused a peer connection");
            }
            drop(handshake);
        };
        if let Err(error) = std::thread::Builder::new().name("handshake".into()).spawn(greet) {
            tracing::warn!(%error, "can't start a thread for a peer's handshake");
        }
    }

    fn greet(&self, socket: TcpStream, tls: Option<&Tls>, permit: Permit) -> anyhow::Result<()> {
        let mut wire = Wire::accept(socket, tls)?;
        let hello = wire.hear().map_err(|error| Refusal::Unreadable(format!("{error:#}")));
        let hello = hello.and_then(|hello| match self.check_certificate(&wire, tls, &hello) {
            Ok(()) => Ok(hello),
            Err(error) => Err(Refusal::Certificate(format!("{error:#}"))),
        });
        let refusal = match hello {
            Ok(Hello::Describe) => return wire.say(&Answer::Description(self.describe())),
            Ok(Hello::Replace { member, successor }) => {
                let asked = repair::replace(&self.node, self.tls(), MemberId(member), MemberId(successor));
                // The asker logs the reason, once, and asks again until it no longer holds.
                let postponed = |error: anyhow::Error| Answer::Refused(Refusal::Postponed(error.to_string()));
                return wire.say(&asked.map_or_else(postponed, |()| Answer::Replacing));
            }
            Ok(Hello::Link { from, urls, to, core, reads, shown_cluster, sighting }) => {
                self.heed_caller(from, &urls, shown_cluster)?;
                match self.judge(from, &urls, to, reads, shown_cluster)? {
                    Ok(()) => {
                        self.heed_sighting(from.member(), sighting)?;
                        let (directory, sighting) = (self.identity.directory, self.book.lock().sighting(from.member()));
                        wire.say(&match reads {
                            Some(_) => Answer::Admitted { directory, reads: Format::NEWEST.number(), sighting },
                            None => Answer::Welcome(directory),
                        })?;
                        self.mail.send(
                            core % self.mail.core_count(),
                            Letter::Accepted { peer: from.member(), wire: Box::new(wire), permit },
                        );
                        return Ok(());
                    }
                    Err(refusal) => refusal,
                }
            }
            Err(refusal) => refusal,
        };
        let error = anyhow!("{refusal}");
        wire.say(&Answer::Refused(refusal)).ok();
        Err(error)
    }

    fn check_certificate(&self, wire: &Wire, tls: Option<&Tls>, hello: &Hello) -> anyhow::Result<()> {
        let Some(certificate) = wire.admit(tls)?.filter(|_| self.checks_address) else { return Ok(()) };
        let urls = if let Hello::Link { urls, .. } = hello { &urls[..] } else { &self.listed_urls() };
        let Some(remote) = wire.remote()?.map(|remote| remote.ip().to_canonical()) else { return Ok(()) };
        anyhow::ensure!(
            names_address(&certificate, urls, remote),
            "it does not name {remote}, which it came from: add that address, or set --peer-skip-client-san-verification"
        );
        Ok(())
    }

    fn listed_urls(&self) -> Vec<String> {
        self.node.meta().members.iter().flat_map(|member| member.peer_urls.clone()).collect()
    }

    fn judge(
        &self,
        from: MemberIdentity,
        urls: &[String],
        to: u64,
        reads: Option<u32>,
        shown_cluster: Option<u64>,
    ) -> anyhow::Result<Result<(), Refusal>> {
        let own = self.identity;
        Ok(Err(if from.cluster != own.cluster {
            Refusal::Cluster(from.cluster, own.cluster)
        } else if let Some((theirs, ours)) = shown_cluster.zip(self.shown_cluster())
            && theirs != ours
            // One that has been met is told that it has lost its data, if it has.
            && !self.book.lock().has_met(from.member())
        {
            Refusal::Cluster(theirs, ours)
        } else if from.shard_count != own.shard_count {
            Refusal::ShardCount(from.shard_count, own.shard_count)
        } else if to != own.member || from.member == own.member {
            Refusal::OtherMember(to, own.member)
        } else if self.node.meta().members.is_gone(from.member()) {
            Refusal::Removed(from.member)
        } else {
            return self.recognize(from.member(), from.directory, urls, reads.map_or(Format::V1, Format::shared_with));
        }))
    }

    /// The outer error is a failed write, which stops the node.
    fn recognize(
        &self,
        peer: MemberId,
        directory: DirectoryId,
        urls: &[String],
        reads: Format,
    ) -> anyhow::Result<Result<(), Refusal>> {
        let mut book = self.book.lock();
        let used = self.format_mark.lock().format();
        if reads < used {
            return Ok(Err(Refusal::outdated(peer, reads, used)));
        }
        let recognition = book.recognize(peer, directory, urls).and_then(|recognition| {
            if recognition == Recognition::Accepted {
                self.mark_format(&book, peer, reads)?;
            }
            Ok(recognition)
        });
        match recognition {
            Ok(Recognition::Accepted) => Ok(Ok(())),
            Ok(Recognition::OtherDirectory) => Ok(Err(Refusal::Wiped(peer.0))),
            Ok(Recognition::BookFull) => Ok(Err(Refusal::TooManyMembers)),
            Err(error) => {
                self.mail.report(Report::Failed(error));
                bail!("the member can't be recorded")
            }
        }
    }

    /// Tells the engine what `member` reads. If that may set off the step to a newer format, the store is marked first.
    fn mark_format(&self, book: &Book, member: MemberId, reads: Format) -> anyhow::Result<()> {
        let meta = self.node.meta();
        let others = book.members().filter(|other| *other != member && !meta.members.is_gone(*other));
        self.format_mark.lock().raise(self.node.format_read_by(others).min(reads).max(meta.format))?;
        self.node.note_format_of(member, reads);
        Ok(())
    }

    fn describe(&self) -> Description {
        let book = self.book.lock();
        let describe = |member: &Member| DescribedMember {
            id: member.id.0,
            peer_urls: member.peer_urls.clone(),
            has_started: book.has_met(member.id) || !member.client_urls.is_empty(),
        };
        let members = self.node.meta().members.iter().map(describe).collect();
        Description {
            cluster: self.identity.cluster,
            shard_count: self.identity.shard_count,
            members,
            standing: Some(repair::standing(&self.node, self.own_sighting())),
        }
    }
}

/// As etcd does, lets a certificate that names no host come from anywhere. `urls` supply names for its wildcards.
fn names_address(certificate: &Certificate, urls: &[String], remote: IpAddr) -> bool {
    let hosts = urls.iter().filter_map(|url| url.parse::<Address>().ok()).map(|address| address.host().to_owned());
    let mut names = hosts.filter(|host| certificate.is_valid_for(host)).chain(certificate.dns_names.iter().cloned());
    let resolves_to_remote =
        |name: String| (name, 0).to_socket_addrs().is_ok_and(|mut all| all.any(|one| one.ip() == remote));
    // Here etcd lets a wildcard stand for several labels.
    let has_name = |name: String| {
        let covers = |own: &String| own.strip_prefix('*').is_some_and(|domain| name.ends_with(domain));
        certificate.is_valid_for(&name) || certificate.dns_names.iter().any(covers)
    };
    certificate.names_no_host()
        || certificate.is_valid_for(&remote.to_string())
        || names.any(resolves_to_remote)
        || !certificate.dns_names.is_empty() && dns_lookup::lookup_addr(&remote).is_ok_and(has_name)
}
