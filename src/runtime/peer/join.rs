//! Asking other members about their cluster: who this node is to be, and whether the cluster still runs.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use itertools::Itertools;

use super::Book;
use super::handshake::{Answer, DescribedMember, Description, Hello, Refusal, Wire};
use crate::api::{ClusterId, Member, MemberId};
use crate::config::{Address, Founding, are_same_listeners};
use crate::engine::types::SHARDS_MAX;
use crate::runtime::disk::data_dir::MemberIdentity;
use crate::runtime::net::tls::Tls;

/// Long enough for every member to have heard of an add, and for an election.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE_BETWEEN_ROUNDS: Duration = Duration::from_millis(100);

pub struct Invitation {
    pub cluster: ClusterId,
    pub member: MemberId,
    pub shard_count: usize,
    pub members: Vec<Member>,
}

/// Finds this node in the cluster's member list by its peer URLs.
pub fn ask_to_join(founding: &Founding, tls: Option<&Tls>) -> anyhow::Result<Invitation> {
    let deadline = Instant::now() + PATIENCE;
    let mut trouble =
        anyhow!("--initial-cluster names no other member: give the value that `flotilla member add` printed");
    let mut has_heard = false;
    for address in founding.others().collect_vec().into_iter().cycle() {
        match describe(address, tls).with_context(|| format!("can't ask {address}")) {
            Ok(description) => {
                if let Some(invitation) = invitation(founding, description)? {
                    return Ok(invitation);
                }
                let urls = founding.peer_urls.iter().join(",");
                trouble = anyhow!(
                    "it has no member at {urls}: first run `flotilla member add {} --peer-urls {urls}`",
                    founding.name
                );
                has_heard = true;
            }
            Err(error) if !has_heard => trouble = error,
            Err(_) => {}
        }
        if Instant::now() > deadline && founding.others().last() == Some(address) {
            break;
        }
        std::thread::sleep(PAUSE_BETWEEN_ROUNDS);
    }
    Err(trouble.context("can't join the cluster"))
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

fn describe(address: &Address, tls: Option<&Tls>) -> anyhow::Result<Description> {
    let mut wire = Wire::dial(address, tls)?;
    wire.say(&Hello::Describe)?;
    match wire.hear()? {
        Answer::Description(description) => Ok(description),
        Answer::Refused(refusal) => bail!(refusal),
        Answer::Welcome(_) | Answer::Admitted { .. } => bail!("it answered another question"),
    }
}

fn invitation(founding: &Founding, description: Description) -> anyhow::Result<Option<Invitation>> {
    let Description { cluster, shard_count, members } = description;
    ensure!(
        (1..=SHARDS_MAX).contains(&shard_count),
        "the cluster has {shard_count} shards, which this build can't run"
    );
    let addresses =
        |member: &DescribedMember| member.peer_urls.iter().flat_map(|url| url.parse()).sorted().collect_vec();
    let own_urls = [founding.peer_urls.iter().cloned().sorted().collect(), founding.listed_urls()];
    let is_spelt_alike = |member: &&DescribedMember| own_urls[0] == addresses(member);
    let leads_here = |member: &&DescribedMember| {
        own_urls.iter().any(|own| are_same_listeners(own, &addresses(member)).unwrap_or(false))
    };
    let Some(own) = members.iter().find(is_spelt_alike).or_else(|| members.iter().find(leads_here)) else {
        return Ok(None);
    };
    ensure!(!own.has_started, Refusal::Wiped(own.id));
    let member = MemberId(own.id);
    let members = members.into_iter().map(|member| Member {
        id: MemberId(member.id),
        peer_urls: member.peer_urls,
        ..Member::default()
    });
    Ok(Some(Invitation { cluster: ClusterId(cluster), member, shard_count, members: members.collect() }))
}
