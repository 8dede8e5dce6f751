//! What this node knows of other members: where they are, and which data directory each one runs from.

use std::collections::BTreeMap;
use std::path::PathBuf;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::handshake::Sighting;
use crate::api::{Member, MemberId};
use crate::config::Address;
use crate::runtime::disk::data_dir::DirectoryId;
use crate::runtime::disk::sealed;

/// No peer is forgotten, since a stale member list may lack it. Members that the list names are always taken in.
const PAGES_MAX: usize = 4096;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Page {
    /// From the flags, and later from the member list.
    listed_urls: Vec<String>,
    /// From its own handshake. They reach a member that was added or moved while this node was away.
    claimed_urls: Vec<String>,
    directory: Option<DirectoryId>,
    /// The most that this directory has been seen to keep.
    #[serde(skip_serializing_if = "Option::is_none")]
    kept_entries: Option<u64>,
}

/// Every change is durable before it takes effect.
pub struct Book {
    path: PathBuf,
    pages: BTreeMap<u64, Page>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Recognition {
    Accepted,
    /// The member has lost the votes and entries that it promised to keep.
    OtherDirectory,
    BookFull,
}

impl Book {
    pub fn create(path: PathBuf, members: &[Member]) -> anyhow::Result<()> {
        let page = |member: &Member| Page { listed_urls: member.peer_urls.clone(), ..Page::default() };
        sealed::write(&path, &members.iter().map(|member| (member.id.0, page(member))).collect::<BTreeMap<_, _>>())
    }

    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        Ok(Self { pages: sealed::read(&path)?, path })
    }

    pub fn list(&mut self, member: &Member) -> anyhow::Result<()> {
        self.change(member.id, |page| page.listed_urls = member.peer_urls.clone())
    }

    /// Must accept a member before any Raft message passes to or from it. `urls` are empty if it named none.
    pub fn recognize(
        &mut self,
        member: MemberId,
        directory: DirectoryId,
        urls: &[String],
    ) -> anyhow::Result<Recognition> {
        match self.pages.get(&member.0) {
            Some(page) if page.directory.is_some_and(|known| known != directory) => {
                return Ok(Recognition::OtherDirectory);
            }
            None if self.pages.len() >= PAGES_MAX => return Ok(Recognition::BookFull),
            _ => {}
        }
        self.change(member, |page| {
            page.directory = Some(directory);
            if !urls.is_empty() {
                page.claimed_urls = urls.to_vec();
            }
        })?;
        Ok(Recognition::Accepted)
    }

    pub fn members(&self) -> impl Iterator<Item = MemberId> {
        self.pages.keys().copied().map(MemberId)
    }

    pub fn has_met(&self, member: MemberId) -> bool {
        self.directory(member).is_some()
    }

    /// The member, or one that it has replaced.
    pub fn has_met_in_place_of(&self, member: &Member) -> bool {
        let is_at_its_urls = |page: &Page| page.listed_urls.iter().any(|url| member.peer_urls.contains(url));
        self.pages.iter().any(|(id, page)| page.directory.is_some() && (*id == member.id.0 || is_at_its_urls(page)))
    }

    pub fn directory(&self, member: MemberId) -> Option<DirectoryId> {
        self.pages.get(&member.0)?.directory
    }

    /// The URLs that the member was last listed with.
    pub fn listed_urls(&self, member: MemberId) -> &[String] {
        self.pages.get(&member.0).map_or(&[], |page| &page.listed_urls)
    }

    /// A sighting of another directory than the member was met in is ignored.
    pub(super) fn note(&mut self, member: MemberId, sighting: Sighting) -> anyhow::Result<()> {
        if self.directory(member) != Some(sighting.directory) {
            return Ok(());
        }
        self.change(member, |page| page.kept_entries = page.kept_entries.max(Some(sighting.kept_entries)))
    }

    pub(super) fn sighting(&self, member: MemberId) -> Option<Sighting> {
        let page = self.pages.get(&member.0)?;
        Some(Sighting { directory: page.directory?, kept_entries: page.kept_entries? })
    }

    /// In the order to try them.
    pub fn addresses(&self, member: MemberId) -> Vec<Address> {
        let urls =
            self.pages.get(&member.0).into_iter().flat_map(|page| page.listed_urls.iter().chain(&page.claimed_urls));
        urls.unique().filter_map(|url| url.parse().ok()).collect()
    }

    fn change(&mut self, member: MemberId, edit: impl FnOnce(&mut Page)) -> anyhow::Result<()> {
        let mut page = self.pages.get(&member.0).cloned().unwrap_or_default();
        edit(&mut page);
        if self.pages.get(&member.0) != Some(&page) {
            let mut pages = self.pages.clone();
            pages.insert(member.0, page);
            sealed::write(&self.path, &pages)?;
            self.pages = pages;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_successor_counts_as_met_once_its_predecessor_was() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("peers");
        let member = |id, url: &str| Member { id: MemberId(id), peer_urls: vec![url.into()], ..Member::default() };
        let (former, successor, other) = (member(1, "http://a:1"), member(2, "http://a:1"), member(3, "http://b:1"));
        Book::create(path.clone(), &[former.clone(), other.clone()]).unwrap();
        let mut book = Book::open(path).unwrap();
        assert!(!book.has_met_in_place_of(&successor));
        book.recognize(former.id, serde_json::from_str("7").unwrap(), &[]).unwrap();
        assert!(book.has_met_in_place_of(&successor) && !book.has_met_in_place_of(&other));
    }
}
