//! About how many bytes a request or response takes in any encoding. Limits and batching go by it.

use super::{
    AuthRequest, CompareTarget, KeyValue, Member, MemberRequest, Op, OpResult, Password, Permission, Request, Response,
    Span,
};

/// Covers the numbers and framing around one key or operation.
const OVERHEAD_BYTES: usize = 64;
/// A bare key in a list has a length, an offset and padding.
const LISTED_KEY_OVERHEAD_BYTES: usize = 16;
/// Covers the fixed part of what holds no keys or values.
const OTHER_BYTES: usize = 1024;

fn span_bytes(span: &Span) -> usize {
    span.key.len() + span.end.len()
}

fn texts_bytes(texts: &[String]) -> usize {
    texts.iter().map(|text| LISTED_KEY_OVERHEAD_BYTES + text.len()).sum()
}

fn auth_bytes(request: &AuthRequest) -> usize {
    use AuthRequest::*;
    match request {
        Enable | Disable | Status | UserList | RoleList => 0,
        Authenticate { user, password } | UserAdd { user, password } | UserChangePassword { user, password } => {
            user.len() + if let Password::Plain(text) | Password::Hashed(text) = password { text.0.len() } else { 0 }
        }
        UserGet { user } | UserDelete { user } => user.len(),
        RoleAdd { role } | RoleGet { role } | RoleDelete { role } => role.len(),
        UserGrantRole { user, role } | UserRevokeRole { user, role } => user.len() + role.len(),
        RoleGrantPermission { role, permission: Permission { span, .. } } | RoleRevokePermission { role, span } => {
            role.len() + span_bytes(span)
        }
    }
}

fn op_bytes(op: &Op) -> usize {
    OVERHEAD_BYTES
        + match op {
            Op::Range(range) => span_bytes(&range.span),
            Op::Put(put) => put.key.len() + put.value.len(),
            Op::Delete(delete) => span_bytes(&delete.span),
            Op::Add(add) => add.key.len(),
            Op::Txn(txn) => {
                let compared = txn.compare.iter().map(|compare| match &compare.target {
                    CompareTarget::Value(value) => OVERHEAD_BYTES + span_bytes(&compare.span) + value.len(),
                    _ => OVERHEAD_BYTES + span_bytes(&compare.span),
                });
                compared.chain(txn.success.iter().chain(&txn.failure).map(op_bytes)).sum()
            }
        }
}

fn result_bytes(result: &OpResult, overhead_bytes: usize) -> usize {
    let kvs_bytes = |kvs: &[KeyValue]| kvs.iter().map(|kv| overhead_bytes + kv.key().len() + kv.value().len()).sum();
    overhead_bytes
        + match result {
            OpResult::Range(range) => kvs_bytes(&range.kvs),
            OpResult::Put(put) => kvs_bytes(put.prev_kv.as_slice()),
            OpResult::Delete(delete) => kvs_bytes(&delete.prev_kvs),
            OpResult::Add(_) => 0,
            OpResult::Txn(txn) => txn.steps.iter().map(|step| result_bytes(&step.result, overhead_bytes)).sum(),
        }
}

impl Request {
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Kv(op) => op_bytes(op),
            Self::Take(span) => OVERHEAD_BYTES + span_bytes(span),
            Self::Expiring(expiring) => op_bytes(&expiring.write),
            Self::Auth(request) => OTHER_BYTES + auth_bytes(request),
            Self::Member(MemberRequest::Add { peer_urls, .. } | MemberRequest::Update { peer_urls, .. }) => {
                OTHER_BYTES + texts_bytes(peer_urls)
            }
            _ => OTHER_BYTES,
        }
    }
}

impl Member {
    pub fn size_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.name.len() + texts_bytes(&self.peer_urls) + texts_bytes(&self.client_urls)
    }
}

impl Permission {
    pub fn size_bytes(&self) -> usize {
        OVERHEAD_BYTES + span_bytes(&self.span)
    }
}

impl Response {
    pub fn size_bytes(&self) -> usize {
        self.size_bytes_with(OVERHEAD_BYTES)
    }

    /// In an encoding that adds `overhead_bytes` to each key and result.
    pub(crate) fn size_bytes_with(&self, overhead_bytes: usize) -> usize {
        match self {
            Self::Kv(result) => result_bytes(result, overhead_bytes),
            Self::Lease(lease) => {
                overhead_bytes + lease.keys.iter().map(|key| LISTED_KEY_OVERHEAD_BYTES + key.len()).sum::<usize>()
            }
            Self::Leases(ids) => size_of_val(ids.as_slice()),
            Self::Members(list) => {
                OTHER_BYTES + list.members.iter().chain(&list.added).map(Member::size_bytes).sum::<usize>()
            }
            _ => OTHER_BYTES,
        }
    }
}
