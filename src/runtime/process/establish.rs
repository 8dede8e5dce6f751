//! Who this node is: what its directory says or, if that is empty or can't be trusted, what its peers and flags say.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use sd_notify::NotifyState;

use super::supervisor::{READY_WITHOUT_QUORUM_AFTER, notify};
use crate::config::{Address, ClusterState, Config};
use crate::engine::meta::Lineage;
use crate::engine::node::Image;
use crate::engine::storage::{Fault, StorageError};
use crate::runtime::disk::data_dir::{DataDir, MemberIdentity, store_in};
use crate::runtime::disk::set_aside::{self, Condemned};
use crate::runtime::disk::{forcing, sealed, wal_dir};
use crate::runtime::peer::{Door, FOUNDING_TERM, Seeker};

/// Tells the program, as it starts itself again, what damage it has found. Damage is not written down: every start
/// finds it before the member says a word, and a start after the file has been mended should not.
const DAMAGE_VARIABLE: &str = "FLOTILLA_DAMAGE_FOUND";

/// `open_door` is called before any peer is asked. No store is touched, `orphan` included, until a primary has
/// invited this node.
pub(super) fn establish(
    directory: &DataDir,
    orphan: Option<&Path>,
    config: &Config,
    new_shard_count: usize,
    door: &Door,
    open_door: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<MemberIdentity> {
    let (founding, store) = (&config.founding, directory.store());
    let damage = std::env::var(DAMAGE_VARIABLE).ok().filter(|_| store.exists());
    let loss = set_aside::reason(&store)?.or(damage).or_else(|| wal_dir::loss(&store));
    let mut addresses: BTreeSet<Address> = founding.others().cloned().collect();
    if let Some(loss) = &loss {
        let is_forcing = is_forcing(config.force_new_cluster, &store);
        ensure!(!is_forcing || store.exists(), "{loss}");
        ensure!(
            !is_forcing,
            "{loss}. To force a new cluster from its data all the same, delete {:?}",
            set_aside::mark_path(&store)
        );
        if let Ok(book) = directory.book() {
            let own = directory.identity().ok().flatten().map(|identity| identity.member());
            let listed = book.members().filter(|member| Some(*member) != own).flat_map(|member| book.addresses(member));
            addresses.extend(listed.filter(|address| !founding.peer_urls.contains(address)));
        }
        ensure!(!addresses.is_empty(), "{loss}");
        tracing::error!(reason = loss, "this member serves nothing until it has been rebuilt from its peers");
    } else if let Some(identity) = directory.identity()? {
        check_shards(config, identity.shard_count)?;
        return directory.settle_forcing(identity, config.force_new_cluster, founding, door.tls());
    } else {
        ensure!(
            !is_forcing(config.force_new_cluster, &store),
            "--force-new-cluster needs a member's data, and {:?} has none",
            config.data_dir
        );
        founding.check()?;
    }
    if config.force_new_cluster {
        tracing::warn!(
            "--force-new-cluster is ignored, as left over from before this member lost its store: remove it"
        );
    }
    if let Some(orphan) = orphan {
        tracing::warn!(
            "the data directory is empty, so this member will be rebuilt from its peers. To serve the store in \
             --wal-dir instead, stop it and link {store:?} to {orphan:?}"
        );
    }

    let may_found = matches!(config.cluster_state, ClusterState::New);
    let has_had_data = loss.is_some() || orphan.is_some() || set_aside::count(&store) > 0;
    if has_had_data {
        door.note_data();
    }
    let invitation = if addresses.is_empty() {
        ensure!(
            may_found,
            "--initial-cluster names no other member: give the value that `flotilla member add` printed"
        );
        ensure!(
            !has_had_data,
            "{:?} holds a store that was set aside, so no empty cluster is founded there: name the other members in \
             --initial-cluster, or move that store away",
            config.data_dir
        );
        None
    } else {
        open_door()?;
        let seeker = Seeker { founding, door, addresses, may_found, is_rebuilding: loss.is_some() };
        seeker.seek(tell_systemd).context("can't join the cluster")?
    };
    let Some(invitation) = invitation else {
        let mut image = Image::empty(config.shard_count.unwrap_or(new_shard_count), founding.members());
        image.meta.descend(Lineage::empty());
        return directory.found(founding, &image, FOUNDING_TERM);
    };
    check_shards(config, invitation.shard_count)?;
    let aside = if wal_dir::loss(&store).is_some() {
        std::fs::remove_file(&store).with_context(|| format!("can't remove the link {store:?}"))?;
        None
    } else if loss.is_some() {
        Some(set_aside::set_aside(&store)?)
    } else {
        orphan.map(|orphan| wal_dir::set_orphan_aside(orphan, &store)).transpose()?
    };
    if let Some(aside) = aside {
        tracing::warn!(
            kept_in = &*aside.to_string_lossy(),
            "set the former store aside: delete it once you have looked"
        );
    }
    tracing::info!(member = %invitation.member, "joining the cluster, whose primary sends each shard");
    directory.join(&invitation, config.force_new_cluster)
}

fn is_forcing(has_force_flag: bool, store: &Path) -> bool {
    has_force_flag && !forcing::is_ruled_out(store)
}

fn check_shards(config: &Config, actual: usize) -> anyhow::Result<()> {
    ensure!(
        config.shard_count.is_none_or(|wanted| wanted == actual),
        "the cluster has {actual} shards, and --shards says otherwise: remove the flag, or change the count by \
         restoring a backup with `flotilla snapshot restore --shards`"
    );
    Ok(())
}

fn tell_systemd(waited: Duration) {
    notify(NotifyState::Watchdog);
    if waited > READY_WITHOUT_QUORUM_AFTER {
        notify(NotifyState::Ready);
    }
}

/// If a rebuild would cure `error`, starts the program again in this process, which ends every thread and connection of
/// the former member. Otherwise it gives the error back.
pub(super) fn restart_to_rebuild(error: anyhow::Error, data_dir: &Path, has_force_flag: bool) -> anyhow::Error {
    let fault = error.downcast_ref::<StorageError>().map(|error| &error.fault);
    let is_damage = error.is::<sealed::Damaged>() || matches!(fault, Some(Fault::Damaged(_) | Fault::Missing(_)));
    let reason = format!("{error:#}");
    let restart = || {
        let mut arguments = std::env::args_os();
        let mut command = Command::new(std::env::current_exe()?);
        command.arg0(arguments.next().unwrap_or_default()).args(arguments);
        Err::<(), _>(anyhow!(command.env(DAMAGE_VARIABLE, &reason).exec()))
    };
    let restarted = if error.is::<Condemned>() {
        set_aside::mark(&store_in(data_dir), &reason).and_then(|()| restart())
    } else if is_damage && !is_forcing(has_force_flag, &store_in(data_dir)) {
        restart()
    } else {
        return error;
    };
    restarted.expect_err("a restart returns only if it fails").context(reason)
}
