//! Several nodes that are one cluster.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use flotilla::api::{Member, MemberRequest, Revision};
use flotilla::client::{Client, Config, Wait};

use super::{Node, PATIENCE, eventually};

/// More than most machines that run tests have cores, so that executors share shards and requests cross them.
const SHARDS: &str = "--shards=4";

pub struct Cluster {
    pub nodes: Vec<Node>,
    flags: Vec<String>,
}

impl Cluster {
    /// Founders with four shards and these flags, which all serve.
    pub fn start(size: usize, flags: &[&str]) -> Self {
        let mut cluster = Self::plan(size, "http", flags);
        cluster.start_all();
        cluster
    }

    /// The same, not yet started.
    pub fn plan(size: usize, scheme: &'static str, flags: &[&str]) -> Self {
        let mut nodes: Vec<_> =
            (0..size).map(|index| Node::new(&format!("n{index}"), &[&[SHARDS], flags].concat())).collect();
        nodes.iter_mut().for_each(|node| node.scheme = scheme);
        let founders = initial_cluster(&nodes);
        nodes.iter_mut().for_each(|node| node.flags.push(founders.clone()));
        Self { nodes, flags: flags.iter().map(ToString::to_string).collect() }
    }

    /// Starts the nodes that are down, and waits until all serve.
    pub fn start_all(&mut self) {
        self.nodes.iter_mut().filter(|node| !node.is_started()).for_each(Node::start);
        self.nodes.iter_mut().for_each(Node::wait_until_serving);
    }

    /// For a client that follows the primary and outlasts any failover.
    pub fn client_config(&self) -> Config {
        let mut config = Config::new(self.nodes.iter().map(Node::client_url)).unwrap();
        (config.timeout, config.credentials) = (PATIENCE, self.nodes[0].credentials.clone());
        config
    }

    pub fn client(&self) -> Client {
        Client::blocking(self.client_config()).unwrap()
    }

    /// The index of a node that takes itself for the primary.
    pub fn primary(&self) -> usize {
        let is_primary = |node: &Node| {
            let status = node.client().with_timeout(Duration::from_secs(2)).status().wait();
            status.is_ok_and(|status| status.primary == Some(status.header.member))
        };
        eventually("there is a primary", || {
            self.nodes.iter().position(|node| node.is_started() && is_primary(node)).ok_or("none")
        })
    }

    pub fn follower(&self) -> usize {
        (self.primary() + 1) % self.nodes.len()
    }

    /// Adds a member and starts it, as the last node. It takes the shard count from the cluster.
    pub fn add(&mut self, name: &str, is_learner: bool) -> Member {
        let mut node = Node::new(name, &["--initial-cluster-state=existing"]);
        let (client, url) = (self.client(), node.peer_url());
        let member = eventually("the member is listed", || {
            let added = client.execute(MemberRequest::Add { peer_urls: vec![url.clone()], is_learner }).wait();
            client
                .members()
                .wait()
                .unwrap()
                .into_iter()
                .find(|member| member.peer_urls == [url.clone()])
                .ok_or(added.err())
        });
        node.flags.extend(self.flags.iter().cloned().chain([initial_cluster(self.nodes.iter().chain([&node]))]));
        node.start();
        node.wait_until_serving();
        self.nodes.push(node);
        member
    }

    /// Removes a member, and gives back its node, which exits by itself if it runs.
    pub fn remove(&mut self, index: usize) -> Node {
        let node = self.nodes.remove(index);
        let client = self.client();
        eventually("the member is not listed", || {
            match client.members().wait().unwrap().iter().find(|member| member.peer_urls == [node.peer_url()]) {
                Some(member) => Err(client.execute(MemberRequest::Remove { id: member.id }).wait().err()),
                None => Ok(()),
            }
        });
        node
    }

    /// Every node must come to hold the same data at `revision`.
    pub fn assert_replicas_agree(&self, revision: Revision) {
        let hash = |node: &Node| eventually("the replica has a hash", || node.client().hash(revision).wait()).result;
        let hashes: Vec<_> = self.nodes.iter().map(hash).collect();
        assert!(hashes.iter().all(|hash| *hash == hashes[0]), "{hashes:?}");
    }
}

fn initial_cluster<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> String {
    let members: Vec<_> = nodes.into_iter().map(|node| format!("{}={}", node.name, node.peer_url())).collect();
    format!("--initial-cluster={}", members.join(","))
}

impl Index<usize> for Cluster {
    type Output = Node;

    fn index(&self, index: usize) -> &Node {
        &self.nodes[index]
    }
}

impl IndexMut<usize> for Cluster {
    fn index_mut(&mut self, index: usize) -> &mut Node {
        &mut self.nodes[index]
    }
}
