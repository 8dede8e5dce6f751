//! `--force-new-cluster`, which takes effect once however long the flag stays.

use std::fs;
use std::path::Path;

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use super::data_dir::{DataDir, MemberIdentity};
use super::files::RealFiles;
use super::{sealed, set_aside};
use crate::api::{ClusterId, Member};
use crate::config::{Founding, urls};
use crate::engine::node::{self, Salvage};
use crate::engine::storage::replace_shards;
use crate::runtime::net::tls::Tls;
use crate::runtime::peer;
use crate::runtime::process::clock::random_bytes;

/// It is there from when a forcing begins or is ruled out, until a start without the flag.
const FORCED: &str = "forced";

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Forcing {
    /// The id in the identity that it replaces.
    former_cluster: u64,
    is_complete: bool,
}

/// True if the member in `store` ignores the flag, or did until a rebuild that was cut short set its store aside.
pub(in crate::runtime) fn is_ruled_out(store: &Path) -> bool {
    let says_so = |store: &Path| sealed::read::<Forcing>(&store.join(FORCED)).is_ok_and(|forcing| forcing.is_complete);
    if store.exists() { says_so(store) } else { set_aside::former(store).any(|former| says_so(&former)) }
}

/// Has the member in `store` ignore the flag until it has started without it.
pub(super) fn rule_out(store: &Path, identity: &MemberIdentity) -> anyhow::Result<()> {
    sealed::write(&store.join(FORCED), &Forcing { former_cluster: identity.cluster, is_complete: true })
}

impl DataDir {
    /// Forces a new cluster if that `is_asked` anew, or was cut short. Returns who the member then is.
    pub(in crate::runtime) fn settle_forcing(
        &self,
        identity: MemberIdentity,
        is_asked: bool,
        founding: &Founding,
        tls: Option<&Tls>,
    ) -> anyhow::Result<MemberIdentity> {
        let path = self.store().join(FORCED);
        match path.try_exists()?.then(|| sealed::read::<Forcing>(&path)).transpose()? {
            Some(forcing) if !forcing.is_complete => return self.force(identity, forcing, founding),
            Some(_) if is_asked => tracing::warn!(
                "--force-new-cluster is ignored, as left over from before a forcing, a refusal or a restore: remove \
                 it. To force a new cluster, first start this member once without it"
            ),
            Some(_) => fs::remove_file(&path).with_context(|| format!("can't remove {path:?}"))?,
            None if is_asked && peer::has_running_majority(&identity, &self.book()?, tls) => {
                // Or a service manager's next attempt would succeed whenever another member is down for a moment.
                rule_out(&self.store(), &identity)?;
                bail!(
                    "--force-new-cluster would split the cluster, a majority of which is running: remove the flag. It \
                     is ignored until this member has started once without it"
                );
            }
            None if is_asked => {
                return self.force(
                    identity,
                    Forcing { former_cluster: identity.cluster, is_complete: false },
                    founding,
                );
            }
            None => {}
        }
        Ok(identity)
    }

    /// Gives the member a cluster of its own, with all the data that is complete on its disk. If there is none, or a
    /// file is damaged, nothing is changed.
    fn force(&self, identity: MemberIdentity, forcing: Forcing, founding: &Founding) -> anyhow::Result<MemberIdentity> {
        let (name, peer_urls) = (founding.name.clone(), urls(&founding.peer_urls));
        let member = Member { id: identity.member(), name, peer_urls, ..Member::default() };
        let (files, failure) =
            (&mut RealFiles::new(&self.store()), || format!("can't force a new cluster from {:?}", self.store()));
        let Salvage { mut image, term } = node::salvage(files, identity.shard_count, member).with_context(failure)?;
        image.meta.leave_cluster(ClusterId(forcing.former_cluster));

        let path = self.store().join(FORCED);
        sealed::write(&path, &forcing)?;
        // The cluster's id changes first: a member that has become its own quorum must never reach its former peers.
        let identity = MemberIdentity { cluster: u64::from_le_bytes(random_bytes()).max(1), ..identity };
        self.forget_peers(&identity)?;
        replace_shards(files, |files| node::found(files, &image, term)).with_context(failure)?;
        sealed::write(&path, &Forcing { is_complete: true, ..forcing })?;
        tracing::warn!(revision = %image.position.revision, "forced a new cluster of this member alone");
        Ok(identity)
    }
}
