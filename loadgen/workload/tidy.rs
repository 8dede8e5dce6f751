//! Leaving the store as it was found.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use flotilla::api::{Error, Span};
use tokio::time::timeout;

use super::Workload;
use super::jobs::{REQUESTS_IN_FLIGHT, for_each_number};
use crate::backend::Connection;
use crate::keys::numbered;
use crate::tally::Operation;
use crate::terminal::say;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

impl Workload {
    pub async fn revoke_leases<C: Connection>(&self, connections: &[C]) -> anyhow::Result<()> {
        let leases = std::mem::take(&mut *self.granted.lock());
        if leases.is_empty() {
            return Ok(());
        }
        say(format_args!("revoking {} leases", leases.len()));
        let revoke = async |connection: &C, number: usize| {
            let outcome = timeout(REQUEST_TIMEOUT, connection.revoke(leases[number])).await?;
            let has_expired = |error: &anyhow::Error| error.to_string().contains(&Error::LeaseNotFound.to_string());
            outcome.or_else(|error| if has_expired(&error) { Ok(()) } else { Err(error) })
        };
        for_each_number(connections, leases.len(), REQUESTS_IN_FLIGHT, revoke).await.context("can't revoke the leases")
    }

    /// Deletes key by key, since a range could hold a user's keys that sort among the numbered ones.
    pub async fn delete_keys<C: Connection>(&self, connections: &[C]) -> anyhow::Result<()> {
        use Operation::{Add, Expiry, Lease, LeaseKeepalive};
        // Leased keys go with their leases.
        let has_keys = self.mix.operations().any(|each| !matches!(each, Add | Expiry | Lease | LeaseKeepalive));
        let key_count = if has_keys { self.unused_number.load(Relaxed) } else { 0 };
        let count = key_count + if self.mix.has_any(&[Add]) { self.keys.count() } else { 0 };
        say(format_args!("deleting {count} keys"));
        let delete = async |connection: &C, number: usize| {
            let counter = number.checked_sub(key_count).map(|number| numbered(&self.counter_prefix, number));
            let key = counter.unwrap_or_else(|| self.keys.key(number));
            timeout(REQUEST_TIMEOUT, connection.delete(Span::key(key))).await?.map(drop)
        };
        for_each_number(connections, count, REQUESTS_IN_FLIGHT, delete).await.context("can't delete the keys")
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use crate::backend::fake::{Fake, workload};
    use crate::worker::event_loop;

    #[test]
    fn a_clean_up_spares_keys_that_sort_among_the_generators() {
        let own = ["/k/0000000000", "/k/0000000019", "/k/counter/0000000000", "/k/counter/0000000019"];
        let others = ["/k/0000000001/note", "/k/000000001", "/k/0000000020", "/k/counter/0000000003x"];
        let store = [Fake::default()];
        store[0].keys.borrow_mut().extend(own.into_iter().chain(others).map(Bytes::from));
        let workload = workload("mix --mix put=1,add=1 --prefix /k/ --keys 20 --clean-up");
        event_loop().unwrap().block_on(workload.delete_keys(&store)).unwrap();
        assert_eq!(store[0].keys.take(), others.map(Bytes::from).into());
    }
}
