//! When a member takes a peer's word that it has no place in the cluster as what it is.
//!
//! A disk of another cluster may turn up at any peer's address, under the very ids that this one uses, since founders
//! derive theirs from their flags. What it says of this member is then true only of a namesake.

use anyhow::bail;

use super::Gate;
use super::handshake::{Description, Refusal};
use super::join::describe;
use crate::api::{Member, MemberId};
use crate::config::Address;
use crate::runtime::disk::data_dir::MemberIdentity;
use crate::runtime::disk::set_aside::Condemned;
use crate::runtime::process::mail::Report;

impl Gate {
    /// Stops this node, if the refusal by `peer` at `address` calls for that.
    pub(super) fn heed(&self, refusal: &Refusal, peer: MemberId, address: &Address) {
        use Refusal::{Cluster, OtherMember, Removed, ShardCount, Wiped};
        let is_of_identity = matches!(refusal, Cluster(..) | ShardCount(..) | OtherMember(..) | Removed(_) | Wiped(_));
        let Some(Ok(other)) = is_of_identity.then(|| describe(address, self.tls())) else { return };
        if self.node.meta().members.get(peer).is_some_and(|it| self.is_awaited(it)) && self.is_superseded_by(&other) {
            self.give_way_to(address);
        } else if self.is_credible(peer, &other) {
            match refusal {
                Wiped(_) => self.condemn(format!("member {peer} refuses this member: {}", Wiped(self.identity.member))),
                Removed(_) => self.mail.report(Report::Removed),
                _ => {}
            }
        }
    }

    /// A member of the earlier cluster that the flags don't name is dialed by nobody, and shows itself only by calling.
    /// That cluster must have been founded with the same flags: one that has added this address takes nothing over.
    pub(super) fn heed_caller(&self, from: MemberIdentity, urls: &[String], shown: Option<u64>) -> anyhow::Result<()> {
        let is_of_another_founding = from.cluster == self.identity.cluster
            && shown.zip(self.shown_cluster()).is_some_and(|(theirs, ours)| theirs != ours);
        if !is_of_another_founding {
            return Ok(());
        }
        let members = self.node.meta().members;
        let may_have_missed_it = match members.iter().find(|it| it.peer_urls.iter().any(|url| urls.contains(url))) {
            Some(listed_there) => self.is_awaited(listed_there),
            // One that has shrunk to a single member was not founded without asking anyone.
            None if members.iter().count() == 1 => !members.has_lost_any(),
            None => members.iter().any(|member| self.is_awaited(member)),
        };
        let is_earlier = |address: &Address| describe(address, self.tls()).is_ok_and(|it| self.is_superseded_by(&it));
        let mut addresses = urls.iter().filter(|_| may_have_missed_it).filter_map(|url| url.parse().ok());
        let Some(address) = addresses.find(is_earlier) else { return Ok(()) };
        // The flags may name no peer to be rebuilt from.
        self.book.lock().list(&Member { id: from.member(), peer_urls: urls.to_vec(), ..Member::default() })?;
        self.give_way_to(&address);
        bail!("this member is to be rebuilt")
    }

    /// True of a founder that has never been heard from, and so may hold data that the founding should have waited for.
    /// A member that an operator added has no name until it has run. Whatever its disk holds, this cluster is wanted.
    fn is_awaited(&self, member: &Member) -> bool {
        member.id != self.identity.member()
            && !member.name.is_empty()
            && member.client_urls.is_empty()
            && !self.book.lock().has_met_in_place_of(member)
    }

    /// True if this cluster was founded on empty directories while the other, which lists this node too, was out of
    /// reach. One that was restored or forced was asked for, and never gives way.
    fn is_superseded_by(&self, other: &Description) -> bool {
        let own = self.node.meta().lineage;
        let is_earlier = other.standing.map_or(0, |standing| standing.beginning) < own.beginning();
        own.began_empty && other.has_data() && is_earlier && other.lists_any(&self.own_urls())
    }

    /// One witness is enough, as long as it is of this member's cluster, or leads one that can take this member in.
    fn is_credible(&self, peer: MemberId, other: &Description) -> bool {
        let Some(standing) = other.standing else { return true };
        let met_in = self.book.lock().directory(peer);
        let is_of_this_cluster = match met_in {
            Some(directory) => standing.sighting.is_none_or(|sighting| sighting.directory == directory),
            None => self.node.lineage().is_none_or(|own| own.beginning() == standing.beginning),
        };
        is_of_this_cluster || standing.is_primary && self.node.primary().is_none() && other.lists_any(&self.own_urls())
    }

    fn give_way_to(&self, address: &Address) {
        self.condemn(format!("this member was founded empty, and {address} is of an earlier cluster that lists it"));
    }

    pub(super) fn condemn(&self, reason: String) {
        self.mail.report(Report::Failed(Condemned(reason).into()));
    }
}
