//! Leaving the store as it was found.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use flotilla::api::{Error, Span};
use tokio::time::timeout;

use super::Workload;
use super::jobs::{REQUESTS_IN_FLIGHT, for_each_number};
use crate::backend::Connection;
use crate::keys::numbered;
use crate::options::Protocol;
use crate::tally::Operation;
use crate::terminal::say;

const REVOKE_TIMEOUT: Duration = Duration::from_secs(30);

impl Workload {
    pub async fn revoke_leases<C: Connection>(&self, connections: &[C]) -> anyhow::Result<()> {
        let leases = std::mem::take(&mut *self.granted.lock());
        if leases.is_empty() {
            return Ok(());
        }
        say(format_args!("revoking {} leases", leases.len()));
        let revoke = async |connection: &C, number: usize| {
            let outcome = timeout(REVOKE_TIMEOUT, connection.revoke(leases[number])).await?;
            let has_expired = |error: &anyhow::Error| error.to_string().contains(&Error::LeaseNotFound.to_string());
            outcome.or_else(|error| if has_expired(&error) { Ok(()) } else { Err(error) })
        };
        for_each_number(connections, leases.len(), REQUESTS_IN_FLIGHT, revoke).await.context("can't revoke the leases")
    }

    /// Deletes only the numbers that this run used, and not all that lies under the prefix.
    pub async fn delete_keys<C: Connection>(&self, connections: &[C]) -> anyhow::Result<()> {
        say("deleting the generator's keys");
        for (prefix, count) in self.families() {
            let deleted = if self.options.target.protocol == Protocol::Valkey {
                let delete = async |connection: &C, number| {
                    connection.delete(Span::key(numbered(&prefix, number))).await.map(drop)
                };
                for_each_number(connections, count, REQUESTS_IN_FLIGHT, delete).await
            } else {
                connections[0].delete(Span::between(numbered(&prefix, 0), numbered(&prefix, count))).await.map(drop)
            };
            deleted.context("can't delete the keys")?;
        }
        Ok(())
    }

    /// Each prefix that the workload numbers keys under, and how many numbers. Leased keys go with their leases.
    fn families(&self) -> Vec<(Bytes, usize)> {
        use Operation::{Add, Expiry, Lease, LeaseKeepalive};
        let mut families = Vec::new();
        if self.mix.operations().any(|operation| !matches!(operation, Add | Expiry | Lease | LeaseKeepalive)) {
            let count = self.unused_number.load(Relaxed);
            families.extend(self.keys.prefixes().iter().map(|prefix| (prefix.clone(), count)));
        }
        families.extend(self.mix.has_any(&[Add]).then(|| (self.counter_prefix.clone(), self.keys.count())));
        families
    }
}
