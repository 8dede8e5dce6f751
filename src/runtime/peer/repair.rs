//! A member's part in repairs: it replaces a peer that asks, and says what it holds.

use anyhow::{Context, ensure};

use super::handshake::{Answer, Hello, Sighting, Standing};
use super::join::ask;
use crate::api::{MemberId, Term};
use crate::config::Address;
use crate::engine::node::Node;
use crate::runtime::net::tls::Tls;

/// Of the logs of a cluster that is founded empty. Any leader has a later one.
pub const FOUNDING_TERM: Term = Term(1);

/// Only the process that listens at the member's listed URL may take its place, and only while it is vacant.
pub(super) fn replace(node: &Node, tls: Option<&Tls>, member: MemberId, successor: MemberId) -> anyhow::Result<()> {
    let members = node.meta().members;
    let urls = &members.get(member).context("it is not listed")?.peer_urls;
    let mut answers =
        urls.iter().flat_map(|url| url.parse::<Address>()).flat_map(|address| ask(&address, tls, &Hello::Describe));
    ensure!(
        answers.any(|answer| matches!(answer, Answer::Vacant(vacancy) if vacancy.candidate == successor.0)),
        "the primary doesn't reach the node that asks at the member's listed URL"
    );
    Ok(node.replace_member(member, successor)?)
}

pub(super) fn standing(node: &Node, sighting: Sighting) -> Standing {
    let meta = node.meta();
    let was_given_data = !meta.lineage.began_empty && meta.members.iter().next().is_some();
    Standing {
        is_primary: node.primary() == Some(node.identity().member),
        has_data: was_given_data || node.header().term > FOUNDING_TERM,
        beginning: meta.lineage.beginning(),
        sighting: Some(sighting),
    }
}
