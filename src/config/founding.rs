//! The `--initial-*` flags, and the ids that every founder derives from them alike.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64;

use super::{Address, are_same_listeners, urls};
use crate::api::{ClusterId, Member, MemberId};
use crate::engine::node::Image;
use crate::engine::types::{Encode, Position};

/// A new container's name may take this long to reach the resolver.
const RESOLVER_PATIENCE: Duration = Duration::from_secs(30);

/// `--initial-cluster`: `NAME=URL,...`, where a name may come more than once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InitialCluster(BTreeMap<String, BTreeSet<Address>>);

impl InitialCluster {
    pub fn addresses_of(&self, name: &str) -> Option<Vec<Address>> {
        self.0.get(name).map(|addresses| addresses.iter().cloned().collect())
    }
}

impl FromStr for InitialCluster {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut members = BTreeMap::<_, BTreeSet<_>>::new();
        let mut seen = BTreeSet::new();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (name, url) = item.split_once('=').ok_or_else(|| format!("{item:?} is not NAME=URL"))?;
            let address: Address = url.parse()?;
            if !seen.insert(address.clone()) {
                return Err(format!("{address} is listed twice"));
            }
            members.entry(name.trim().to_owned()).or_default().insert(address);
        }
        Ok(Self(members))
    }
}

/// Who a node is to be, while its data directory has no member.
#[derive(Clone, Debug)]
pub struct Founding {
    pub name: String,
    pub peer_urls: Vec<Address>,
    /// With none, the node is the only member.
    pub cluster: Option<InitialCluster>,
    pub token: String,
}

impl Founding {
    /// The token that `--initial-cluster-token` defaults to.
    pub const TOKEN_DEFAULT: &str = "etcd-cluster";

    /// Refuses flags that contradict each other. It may ask the resolver, which blocks.
    pub fn check(&self) -> anyhow::Result<()> {
        let Some(cluster) = &self.cluster else { return Ok(()) };
        let Some(listed) = cluster.addresses_of(&self.name) else {
            bail!("--initial-cluster has no member named {:?}: set --name to one of {:?}", self.name, cluster.0.keys());
        };
        let deadline = Instant::now() + RESOLVER_PATIENCE;
        let are_same = loop {
            match are_same_listeners(&listed, &self.peer_urls) {
                Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_secs(1)),
                answer => break answer,
            }
        };
        ensure!(
            are_same.with_context(|| format!("can't resolve {}", listed.iter().chain(&self.peer_urls).join(" or ")))?,
            "--initial-cluster gives {:?} the URLs {}, but --initial-advertise-peer-urls is {}: they must lead to the same",
            self.name,
            listed.iter().join(","),
            self.peer_urls.iter().join(","),
        );
        Ok(())
    }

    /// The addresses of the other members.
    pub fn others(&self) -> impl Iterator<Item = &Address> {
        let members = self.cluster.iter().flat_map(|cluster| &cluster.0);
        members.filter(|(name, _)| **name != self.name).flat_map(|(_, addresses)| addresses)
    }

    /// The founders, in order of id.
    pub fn members(&self) -> Vec<Member> {
        let mut members = match &self.cluster {
            Some(cluster) => cluster.0.iter().map(|(name, addresses)| self.member(name, addresses)).collect(),
            None => vec![self.member(&self.name, &self.peer_urls)],
        };
        members.sort_by_key(|member| member.id);
        members
    }

    pub fn member_id(&self) -> MemberId {
        self.member(&self.name, &self.listed_urls()).id
    }

    /// This member's URLs as the others know them, which may be by name where it advertises an IP address.
    pub fn listed_urls(&self) -> Vec<Address> {
        let listed = self.cluster.as_ref().and_then(|cluster| cluster.addresses_of(&self.name));
        listed.unwrap_or_else(|| self.peer_urls.clone())
    }

    /// It depends on `start`, so that nodes restored from different backups never take each other for one cluster.
    pub fn cluster_id(&self, start: &Image) -> ClusterId {
        let members = self.members().into_iter().map(|member| member.id.to_string());
        // Leases, users and compactions change with no revision.
        let restored = (start.position != Position::ORIGIN).then(|| start.meta.clone().into_changes());
        let changes = restored.into_iter().flatten().map(|change| xxh3_64(&change.encode()).to_string());
        ClusterId(self.digest(members.chain([start.position.revision.to_string()]).chain(changes)))
    }

    fn member<'a>(&self, name: &str, addresses: impl IntoIterator<Item = &'a Address>) -> Member {
        let peer_urls = urls(&addresses.into_iter().cloned().sorted().collect_vec());
        let id = MemberId(self.digest(peer_urls.iter().cloned()));
        Member { id, name: name.to_owned(), peer_urls, ..Member::default() }
    }

    /// Never 0. Founders of different versions must agree on it.
    fn digest(&self, parts: impl Iterator<Item = String>) -> u64 {
        let hash = Sha256::digest(parts.chain([self.token.clone()]).join("\n"));
        u64::from_be_bytes(*hash.first_chunk().expect("a hash has 32 bytes")).max(1)
    }
}
