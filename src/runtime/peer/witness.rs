//! Finds out a data directory that was put back to an older copy, whoever leads and whoever has restarted since.
//!
//! A log never loses an entry that is both committed and durable. So each member writes down, now and then, how many
//! such entries each peer has, and reminds the peer in every handshake, before any Raft message passes.

use std::time::Duration;

use anyhow::ensure;

use super::Gate;
use super::handshake::Sighting;
use super::join::describe;
use crate::api::MemberId;
use crate::engine::meta::Format;
use crate::engine::node::Unsound;

/// A copy that is younger than this is found out only by a primary that had its acknowledgements.
const INTERVAL: Duration = Duration::from_secs(5);

impl Gate {
    /// It blocks, and never returns.
    pub fn witness_peers(&self) {
        loop {
            std::thread::sleep(INTERVAL);
            let meta = self.node.meta();
            // In format 1 no member can be replaced, so one that was rolled back is left to catch up.
            let peers = meta.members.iter().filter(|it| it.id != self.identity.member() && meta.format >= Format::V2);
            for peer in peers {
                if let Err(error) = self.witness(peer.id) {
                    tracing::warn!(peer = %peer.id, error = format!("{error:#}"), "can't record a member's progress");
                }
            }
        }
    }

    fn witness(&self, peer: MemberId) -> anyhow::Result<()> {
        let addresses = self.book.lock().addresses(peer);
        // A peer that has forced a cluster of its own keeps its directory, but what it logs there is not of this one.
        let descriptions = addresses.iter().flat_map(|address| describe(address, self.tls()));
        let sighting =
            descriptions.filter(|it| it.cluster == self.identity.cluster).find_map(|it| it.standing?.sighting);
        sighting.map_or(Ok(()), |sighting| self.book.lock().note(peer, sighting))
    }

    pub(super) fn own_sighting(&self) -> Sighting {
        Sighting { directory: self.identity.directory, kept_entries: self.node.kept_entries() }
    }

    /// Stops this node if `peer` has seen its very directory hold more than it does. If it serves already, a majority
    /// has gone on with it, and the peer is the one to be rebuilt, with its files kept.
    pub(super) fn heed_sighting(&self, peer: MemberId, sighting: Option<Sighting>) -> anyhow::Result<()> {
        let has_shrunk = self.node.served().is_none()
            && sighting.is_some_and(|sighting| {
                sighting.directory == self.identity.directory && sighting.kept_entries > self.node.log_entries()
            });
        if has_shrunk {
            self.condemn(format!("{}, as member {peer} has seen", Unsound::RolledBack));
        }
        ensure!(!has_shrunk, "this member is to be rebuilt");
        Ok(())
    }
}
