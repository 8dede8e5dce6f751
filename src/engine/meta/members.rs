//! The member list. Each Raft group's configuration follows it, one step behind.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::MetaChange;
use crate::api::{Error, Member, MemberId};

const MEMBERS_MAX: usize = 64;
const URLS_PER_MEMBER_MAX: usize = 16;
const URL_BYTES_MAX: usize = 2048;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members(Arc<Lists>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Lists {
    listed: BTreeMap<MemberId, Member>,
    /// Kept whole, because a group that still counts one needs its address.
    departing: BTreeMap<MemberId, Member>,
    gone: BTreeSet<MemberId>,
}

impl Members {
    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.0.listed.values()
    }

    pub fn get(&self, id: MemberId) -> Option<&Member> {
        self.0.listed.get(&id)
    }

    pub fn departing(&self) -> impl Iterator<Item = &Member> {
        self.0.departing.values()
    }

    /// True once the member's removal is complete in every group.
    pub fn is_gone(&self, id: MemberId) -> bool {
        self.0.gone.contains(&id)
    }

    pub fn has_lost_any(&self) -> bool {
        !self.0.departing.is_empty() || !self.0.gone.is_empty()
    }

    /// True if a new member may have this id.
    pub fn is_unused(&self, id: MemberId) -> bool {
        id.0 != 0 && self.get(id).is_none() && !self.0.departing.contains_key(&id) && !self.is_gone(id)
    }

    /// The member that an add would list. `random_id` supplies candidates for its id.
    pub fn admit(
        &self,
        peer_urls: &[String],
        is_learner: bool,
        learners_max: usize,
        mut random_id: impl FnMut() -> u64,
    ) -> Result<Member, Error> {
        self.check_urls(None, peer_urls)?;
        if is_learner && self.iter().filter(|member| member.is_learner).count() >= learners_max {
            return Err(Error::TooManyLearners);
        }
        if self.0.listed.len() >= MEMBERS_MAX {
            return Err(Error::TooManyRequests);
        }
        let id = std::iter::repeat_with(|| MemberId(random_id()))
            .find(|id| self.is_unused(*id))
            .expect("the supply of ids is endless");
        Ok(Member { id, peer_urls: peer_urls.to_vec(), is_learner, ..Member::default() })
    }

    /// The member as an update would leave it.
    pub fn readdressed(&self, id: MemberId, peer_urls: &[String]) -> Result<Member, Error> {
        let member = self.get(id).ok_or(Error::MemberNotFound)?;
        self.check_urls(Some(id), peer_urls)?;
        Ok(Member { peer_urls: peer_urls.to_vec(), ..member.clone() })
    }

    fn check_urls(&self, owner: Option<MemberId>, urls: &[String]) -> Result<(), Error> {
        if urls.is_empty() || urls.len() > URLS_PER_MEMBER_MAX || !urls.iter().all(|url| is_peer_url(url)) {
            return Err(Error::InvalidMemberUrls);
        }
        let mut taken = self.iter().filter(|member| Some(member.id) != owner).flat_map(|member| &member.peer_urls);
        if taken.any(|url| urls.contains(url)) { Err(Error::PeerUrlsExist) } else { Ok(()) }
    }

    pub(super) fn put(&mut self, member: Member) {
        Arc::make_mut(&mut self.0).listed.insert(member.id, member);
    }

    pub(super) fn depart(&mut self, id: MemberId) {
        let lists = Arc::make_mut(&mut self.0);
        lists.departing.extend(lists.listed.remove_entry(&id));
    }

    pub(super) fn forget(&mut self, id: MemberId) {
        let lists = Arc::make_mut(&mut self.0);
        lists.departing.remove(&id);
        lists.gone.insert(id);
    }

    pub(super) fn to_changes(&self) -> Vec<MetaChange> {
        let puts = self.iter().chain(self.departing()).cloned().map(MetaChange::PutMember);
        let departures = self.departing().map(|member| MetaChange::MemberDeparts(member.id));
        puts.chain(departures).chain(self.0.gone.iter().copied().map(MetaChange::MemberGone)).collect()
    }
}

/// A scheme, a host and a port, with no path. Or a Unix socket's path.
fn is_peer_url(url: &str) -> bool {
    if let Some(path) = url.strip_prefix("unix://").or_else(|| url.strip_prefix("unixs://")) {
        return !path.is_empty() && url.len() <= URL_BYTES_MAX && path.bytes().all(|byte| byte.is_ascii_graphic());
    }
    let address = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://"));
    let is_host = |host: &str| {
        !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]%".contains(&byte))
    };
    url.len() <= URL_BYTES_MAX
        && address
            .and_then(|address| address.rsplit_once(':'))
            .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok())
}
