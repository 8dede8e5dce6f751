//! `member`, `move-leader` and `alarm`.

use std::io;

use anyhow::{Context, bail};
use clap::Subcommand;
use serde_json::{Value, json};

use super::endpoint::known_members;
use super::kv::Consistency;
use crate::api::{Alarm, AlarmKind, AlarmRequest, Member, MemberId, MemberList, MemberRequest, Request};
use crate::cli::output::{Printer, header_json};
use crate::client::{Answer, Client};

#[derive(Subcommand)]
pub enum MemberCommand {
    /// Lists the members
    List {
        #[arg(long, default_value = "l")]
        consistency: Consistency,
    },
    /// Adds a member, and prints the settings to start it with
    Add {
        name: String,
        #[arg(long, required = true, value_delimiter = ',')]
        peer_urls: Vec<String>,
        /// It has no vote until it is promoted
        #[arg(long)]
        learner: bool,
    },
    /// Removes a member
    Remove {
        /// Its name, or its id in hex
        member: String,
    },
    /// Changes a member's peer URLs
    Update {
        /// Its name, or its id in hex
        member: String,
        #[arg(long, required = true, value_delimiter = ',')]
        peer_urls: Vec<String>,
    },
    /// Gives a learner its vote
    Promote {
        /// Its name, or its id in hex
        member: String,
    },
}

async fn find_member(client: &Client, name_or_id: &str) -> anyhow::Result<MemberId> {
    identify(&known_members(client).await?, name_or_id)
}

/// An id that is not listed is left for the cluster to judge, since the list may be behind.
fn identify(members: &[Member], name_or_id: &str) -> anyhow::Result<MemberId> {
    let id = u64::from_str_radix(name_or_id, 16).ok().map(MemberId);
    // A member that has not started has an empty name.
    let is_meant = |member: &&Member| Some(member.id) == id || (member.name == name_or_id && !name_or_id.is_empty());
    match Vec::from_iter(members.iter().filter(is_meant))[..] {
        [] => id.with_context(|| format!("no member is named {name_or_id:?}; see `flotilla member list`")),
        [member] => Ok(member.id),
        [first, second, ..] => bail!("{name_or_id:?} could be member {} or {}", first.id, second.id),
    }
}

fn members_json(list: &Answer<MemberList>) -> Value {
    let one = |member: &Member| {
        let Member { id, name, peer_urls, client_urls, is_learner } = member;
        json!({ "ID": id.0, "name": name, "peerURLs": peer_urls, "clientURLs": client_urls, "isLearner": is_learner })
    };
    let members = Value::from_iter(list.members.iter().map(one));
    json!({ "header": header_json(list.header), "member": list.added.as_ref().map(one), "members": members })
}

fn print_members(members: &[Member], out: &mut Printer) -> io::Result<()> {
    let rows = members.iter().map(|Member { id, name, peer_urls, client_urls, is_learner }| {
        let status = if name.is_empty() { "unstarted" } else { "started" };
        [
            id.to_string(),
            status.into(),
            name.clone(),
            peer_urls.join(","),
            client_urls.join(","),
            is_learner.to_string(),
        ]
    });
    out.rows(["ID", "STATUS", "NAME", "PEER ADDRS", "CLIENT ADDRS", "IS LEARNER"], rows)
}

fn print_joining_settings(name: &str, added: &Member, members: &[Member], out: &mut Printer) -> io::Result<()> {
    let cluster = members.iter().flat_map(|member| {
        let name = if member.id == added.id { name } else { &member.name };
        member.peer_urls.iter().map(move |url| format!("{name}={url}"))
    });
    out.line(format_args!("\nETCD_NAME={name:?}"))?;
    out.line(format_args!("ETCD_INITIAL_CLUSTER={:?}", Vec::from_iter(cluster).join(",")))?;
    out.line(format_args!("ETCD_INITIAL_ADVERTISE_PEER_URLS={:?}", added.peer_urls.join(",")))?;
    out.line("ETCD_INITIAL_CLUSTER_STATE=\"existing\"")
}

impl MemberCommand {
    pub async fn run(self, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
        let (request, id, change) = match self {
            Self::List { consistency } => {
                let list = client.execute(MemberRequest::List { linearizable: consistency == Consistency::L }).await?;
                return Ok(out.show(|| members_json(&list), |out| print_members(&list.members, out))?);
            }
            Self::Add { name, peer_urls, learner } => {
                let list = client.execute(MemberRequest::Add { peer_urls, is_learner: learner }).await?;
                let added = list.added.as_ref().context("the answer names no new member")?;
                let print = |out: &mut Printer| {
                    let role = if learner { " as learner" } else { "" };
                    out.line(format_args!(
                        "Member {:16x} added{role} to cluster {:16x}",
                        added.id.0, list.header.cluster.0
                    ))?;
                    print_joining_settings(&name, added, &list.members, out)
                };
                return Ok(out.show(|| members_json(&list), print)?);
            }
            Self::Remove { member } => {
                let id = find_member(client, &member).await?;
                (MemberRequest::Remove { id }, id, "removed from")
            }
            Self::Update { member, peer_urls } => {
                let id = find_member(client, &member).await?;
                (MemberRequest::Update { id, peer_urls }, id, "updated in")
            }
            Self::Promote { member } => {
                let id = find_member(client, &member).await?;
                (MemberRequest::Promote { id }, id, "promoted in")
            }
        };
        let list = client.execute(request).await?;
        let line = format!("Member {:16x} {change} cluster {:16x}", id.0, list.header.cluster.0);
        Ok(out.show(|| members_json(&list), |out| out.line(line))?)
    }
}

pub async fn move_leader(client: &Client, member: &str, out: &mut Printer) -> anyhow::Result<()> {
    let target = find_member(client, member).await?;
    let before = client.status().await?.primary.unwrap_or_default();
    let header = client.call(Request::MovePrimary { target }).await?.header;
    Ok(out.done(header, format_args!("Leadership transferred from {before} to {target}"))?)
}

#[derive(Subcommand)]
pub enum AlarmCommand {
    /// Lists the alarms that are raised
    List,
    /// Clears every alarm
    Disarm,
}

pub fn alarm_text(alarm: &Alarm) -> String {
    let kind = match alarm.kind {
        AlarmKind::NoSpace => "NOSPACE",
        AlarmKind::Corrupt => "CORRUPT",
    };
    format!("memberID:{} alarm:{kind}", alarm.member)
}

impl AlarmCommand {
    pub async fn run(self, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
        let Answer { header, result: alarms } = client.execute(AlarmRequest::List).await?;
        if let Self::Disarm = self {
            for &alarm in &alarms {
                client.execute(AlarmRequest::Disarm(alarm)).await?;
            }
        }
        // etcd numbers the kinds from 1.
        let one = |alarm: &Alarm| json!({ "memberID": alarm.member.0, "alarm": alarm.kind as u8 + 1 });
        let json = || json!({ "header": header_json(header), "alarms": Value::from_iter(alarms.iter().map(one)) });
        Ok(out.show(json, |out| alarms.iter().try_for_each(|alarm| out.line(alarm_text(alarm))))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_is_found_by_name_or_id_but_never_guessed() {
        let members = [(0xa1, "one"), (0xb2, "a1"), (0xc3, "cafe"), (0xd4, "")].map(|(id, name)| Member {
            id: MemberId(id),
            name: name.into(),
            ..Member::default()
        });
        let found = |text| identify(&members, text).ok().map(|id| id.0);
        assert_eq!(["one", "b2", "cafe", "ee"].map(found), [0xa1, 0xb2, 0xc3, 0xee].map(Some));
        assert_eq!(["a1", "", "two"].map(found), [None; 3]);
    }

    #[test]
    fn an_alarm_names_its_member_in_hex() {
        assert_eq!(
            alarm_text(&Alarm { member: MemberId(0xab), kind: AlarmKind::NoSpace }),
            "memberID:ab alarm:NOSPACE"
        );
    }
}
