//! Asking other members about their cluster: who this node is to be, and whether the cluster still runs.

use anyhow::{bail, ensure};
use itertools::Itertools;

use super::Book;
use super::handshake::{Answer, DescribedMember, Description, Hello, Wire};
use crate::api::{ClusterId, Member, MemberId};
use crate::config::{Address, Founding, are_same_listeners};
use crate::engine::types::SHARDS_MAX;
use crate::runtime::disk::data_dir::MemberIdentity;
use crate::runtime::net::tls::Tls;

pub struct Invitation {
    pub cluster: ClusterId,
    pub member: MemberId,
    pub shard_count: usize,
    pub members: Vec<Member>,
}

/// True if the other members that answer are a majority of the cluster, as one of them lists it.
pub fn has_running_majority(own: &MemberIdentity, book: &Book, tls: Option<&Tls>) -> bool {
    // A member that was replaced has left its address to its successor, so each answer is counted by its address.
    let others = book.members().filter(|member| *member != own.member()).map(|member| book.addresses(member));
    let answer = |addresses: Vec<Address>| {
        addresses.into_iter().find_map(|address| Some((describe(&address, tls).ok()?, address)))
    };
    let answers = others.filter_map(answer).filter(|(description, _)| description.cluster == own.cluster);
    let sizes = answers.unique_by(|(_, address)| address.to_string()).map(|(it, _)| it.members.len()).collect_vec();
    sizes.iter().any(|size| (1..2 * sizes.len()).contains(size))
}

/// One question on a connection of its own. A refusal is an error.
pub(super) fn ask(address: &Address, tls: Option<&Tls>, hello: &Hello) -> anyhow::Result<Answer> {
    let mut wire = Wire::dial(address, tls)?;
    wire.say(hello)?;
    match wire.hear()? {
        Answer::Refused(refusal) => bail!(refusal),
        answer => Ok(answer),
    }
}

pub(super) fn describe(address: &Address, tls: Option<&Tls>) -> anyhow::Result<Description> {
    match ask(address, tls, &Hello::Describe)? {
        Answer::Description(description) => Ok(description),
        _ => bail!("it is not a member"),
    }
}

/// Finds this node in the cluster's member list by its peer URLs.
pub(super) fn listed_here<'a>(founding: &Founding, description: &'a Description) -> Option<&'a DescribedMember> {
    let addresses =
        |member: &DescribedMember| member.peer_urls.iter().flat_map(|url| url.parse()).sorted().collect_vec();
    let own_urls = [founding.peer_urls.iter().cloned().sorted().collect(), founding.listed_urls()];
    let is_spelt_alike = |member: &&DescribedMember| own_urls[0] == addresses(member);
    let leads_here = |member: &&DescribedMember| {
        own_urls.iter().any(|own| are_same_listeners(own, &addresses(member)).unwrap_or(false))
    };
    description.members.iter().find(is_spelt_alike).or_else(|| description.members.iter().find(leads_here))
}

pub(super) fn invitation(description: &Description, member: MemberId) -> anyhow::Result<Invitation> {
    let Description { cluster, shard_count, ref members, .. } = *description;
    ensure!(
        (1..=SHARDS_MAX).contains(&shard_count),
        "the cluster has {shard_count} shards, which this build can't run"
    );
    let members = members.iter().map(|member| Member {
        id: MemberId(member.id),
        peer_urls: member.peer_urls.clone(),
        ..Member::default()
    });
    Ok(Invitation { cluster: ClusterId(cluster), member, shard_count, members: members.collect() })
}
