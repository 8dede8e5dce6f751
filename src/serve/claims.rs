//! The memory of results that are not yet encoded. It is the node's budget that bounds it, and a client that lets
//! its results pile up gets no further range until it has taken them.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use super::{Permit, Service, Shared};
use crate::api::{KeyValue, OpResult, Outcome, Reply, Response};
use crate::engine::node::{ClientId, Core};

/// A smaller result costs no more than the call itself did.
const CLAIMED_BYTES_MIN: usize = 1 << 10;
/// A client's ranges wait while its results take this much.
const CLIENT_BYTES_MAX: usize = 256 << 10;
/// What a key that was copied without its value takes, besides its bytes.
const BARE_KEY_BYTES: usize = 48;

/// A reply with this many keys, or bytes, takes too long to encode on a core.
const BULKY_KEYS_MIN: usize = 8192;
const BULKY_BYTES_MIN: usize = 2 << 20;

/// To be kept until its result is encoded.
pub struct Claim {
    service: Rc<Service>,
    client: ClientId,
    bytes: usize,
    permit: Option<Permit>,
}

impl Claim {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.service.change_claims(self.client, |bytes| bytes - self.bytes);
    }
}

/// Sums `measure` over the lists of keys in a result, without looking at each key.
fn sum_over_lists(result: &OpResult, measure: fn(&[KeyValue]) -> usize) -> usize {
    match result {
        OpResult::Range(range) => measure(&range.kvs),
        OpResult::Delete(delete) => measure(&delete.prev_kvs),
        OpResult::Txn(txn) => txn.steps.iter().map(|step| sum_over_lists(&step.result, measure)).sum(),
        OpResult::Put(_) | OpResult::Add(_) => 0,
    }
}

/// A list shares its keys with the store, unless it is of keys only. A few of them tell which.
fn list_bytes(kvs: &[KeyValue]) -> usize {
    let is_bare = [kvs.first(), kvs.last()].iter().flatten().all(|kv| kv.value().is_empty());
    let bare = kvs.get(kvs.len() / 2).filter(|kv| is_bare && kv.value().is_empty());
    size_of_val(kvs) + bare.map_or(0, |kv| kvs.len() * (kv.key().len() + BARE_KEY_BYTES))
}

/// True if the reply is to be encoded through [`Service::encode_off_core`].
#[inline]
pub fn is_bulky(reply: &Reply) -> bool {
    matches!(&reply.response, Response::Kv(result) if sum_over_lists(result, <[_]>::len) >= BULKY_KEYS_MIN)
        || reply.response.size_bytes() >= BULKY_BYTES_MIN
}

impl Service {
    /// Replaces the result of a read by a refusal if the node has no room for it.
    #[inline]
    pub(super) fn claim(&self, client: ClientId, outcome: &mut Outcome) -> Option<Box<Claim>> {
        let Ok(reply @ Reply { response: Response::Kv(result), .. }) = &*outcome else { return None };
        let bytes = Some(sum_over_lists(result, list_bytes)).filter(|&bytes| bytes >= CLAIMED_BYTES_MIN)?;
        let permit = self.shared.reserve_reply(bytes.min(self.limits().reply_budget_bytes));
        if let Err(error) = permit
            && !reply.reports_change()
        {
            *outcome = Err(error);
            return None;
        }
        self.change_claims(client, |claimed| claimed + bytes);
        let service = self.this.upgrade().expect("the service is running");
        Some(Box::new(Claim { service, client, bytes, permit: permit.ok() }))
    }

    /// The result's share of the budget goes back as `encode` begins, which needs one for the bytes.
    pub async fn encode_off_core<T: Send + 'static>(
        self: Rc<Self>,
        mut claim: Option<Box<Claim>>,
        encode: impl FnOnce(&Shared) -> T + Send + 'static,
    ) -> T {
        let permit = claim.as_mut().and_then(|claim| claim.permit.take());
        let work = move |shared: &Shared| {
            drop(permit);
            encode(shared)
        };
        self.off_core(work).await
    }

    /// Claims come and go while the engine is borrowed, so it learns of them afterwards.
    pub(super) fn pass_on_holds(&self, core: &mut Core) {
        self.holds.borrow_mut().drain(..).for_each(|(client, is_held)| core.hold_ranges_of(client, is_held));
    }

    fn change_claims(&self, client: ClientId, change: impl FnOnce(usize) -> usize) {
        let mut claims = self.claimed_bytes.borrow_mut();
        let mut entry = match claims.entry(client) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => entry.insert_entry(0),
        };
        let (before, after) = (*entry.get(), change(*entry.get()));
        if after == 0 {
            entry.remove();
        } else {
            entry.insert(after);
        }
        if (before >= CLIENT_BYTES_MAX) != (after >= CLIENT_BYTES_MAX) {
            self.holds.borrow_mut().push((client, after >= CLIENT_BYTES_MAX));
            self.wake_driver();
        }
    }
}
