//! The first record of a new cluster, be it empty, restored or forced.

use super::Evaluator;
use crate::engine::meta::MetaChange;

impl Evaluator<'_> {
    /// Logs the cluster's id and the jump of its revision as one record, if they are due. It has every shard.
    pub fn begin_lineage(&mut self) {
        let (host, present) = (&self.node.host, self.epoch.sequencer.newest().revision);
        let Some((lineage, revision)) = self.policy().lineage.begun(present, host.unix_micros(), host.entropy()) else {
            return;
        };
        let cluster = lineage.cluster.map(tracing::field::display);
        tracing::info!(cluster, kept = %present, %revision, "beginning a new cluster");
        self.write_meta(MetaChange::SetLineage(Box::new(lineage)));
        // The record's bound keeps the frontier below both its positions.
        self.epoch.sequencer.skip_to(revision);
        self.numbering.taken.as_mut().expect("the change is numbered").1.revision = revision;
    }
}
