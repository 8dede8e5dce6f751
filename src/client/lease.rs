//! A lease that renews itself.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, Shared, select};

use super::{Answer, Cause, Client, Error, Result};
use crate::api::{LeaseId, LeaseInfo};

/// Renewed in the background after each third of its TTL. Dropping it revokes it, in the background too.
pub struct Lease {
    client: Client,
    id: LeaseId,
    /// Dropped to end the renewals. Sending first says that the lease needs no revoking.
    stop: oneshot::Sender<()>,
    lost: Shared<oneshot::Receiver<Error>>,
}

/// How long the lease is sure to last, counted from before the request that said so was sent.
#[derive(Clone, Copy)]
struct Tenure {
    since: Instant,
    ttl: Duration,
}

impl Tenure {
    async fn of(request: impl Future<Output = Result<Answer<LeaseInfo>>>) -> Result<(LeaseId, Self)> {
        let since = Instant::now();
        let lease = request.await?;
        Ok((lease.id, Self { since, ttl: Duration::from_secs(lease.ttl_seconds.unsigned_abs()) }))
    }

    fn until_renewal(self) -> Duration {
        (self.ttl / 3).saturating_sub(self.since.elapsed())
    }
}

async fn renew_until_lost(client: &Client, id: LeaseId, mut tenure: Tenure) -> Result<Infallible> {
    loop {
        client.sleep(tenure.until_renewal()).await;
        let remaining = tenure.ttl.checked_sub(tenure.since.elapsed()).ok_or(Error::NotApplied(Cause::Deadline))?;
        (_, tenure) = Tenure::of(client.with_timeout(remaining).keep_alive(id)).await?;
    }
}

impl Client {
    /// Grants a lease, and keeps it alive until it is dropped.
    pub async fn lease(&self, ttl_seconds: i64) -> Result<Lease> {
        let (id, mut tenure) = Tenure::of(self.grant(ttl_seconds)).await?;
        // A slow grant, as across a failover, leaves little of the TTL that can be counted on.
        if tenure.until_renewal().is_zero() {
            (_, tenure) = Tenure::of(self.keep_alive(id)).await?;
        }
        let (stop, stopped) = oneshot::channel();
        let (report_loss, lost) = oneshot::channel();
        let client = self.clone();
        self.spawn(async move {
            match select(stopped, Box::pin(renew_until_lost(&client, id, tenure))).await {
                Either::Left((Ok(()), _)) => return,
                Either::Left((Err(oneshot::Canceled), _)) => drop(report_loss),
                Either::Right((Err(error), stopped)) => {
                    // Nobody may be listening; and if the revocation below fails, the lease expires by itself.
                    drop(report_loss.send(error));
                    if stopped.await.is_ok() {
                        return;
                    }
                }
            }
            drop(client.revoke(id).await);
        });
        Ok(Lease { client: self.clone(), id, stop, lost: lost.shared() })
    }
}

impl Lease {
    pub fn id(&self) -> LeaseId {
        self.id
    }

    /// Resolves, with the reason, once the lease can't be counted on: the store no longer has it, or its TTL has
    /// passed here with no renewal. It is then never renewed again.
    pub fn lost(&self) -> impl Future<Output = Error> + Send + Unpin + use<> {
        self.lost.clone().map(|reason| reason.unwrap_or(Error::NotApplied(Cause::Stopped)))
    }

    /// Ends the lease and deletes its keys, now.
    pub async fn revoke(self) -> Result<()> {
        // This fails only if the renewals have ended already.
        let _ = self.stop.send(());
        self.client.revoke(self.id).await.map(drop)
    }
}
