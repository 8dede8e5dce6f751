//! Counts of gRPC calls, by method and status.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use foldhash::HashMap;
use prometheus::IntCounterVec;
use prometheus::local::{LocalHistogram, LocalIntCounter};

use super::Families;

/// By number, and spelled as Go spells them, since alerts match on that.
const CODES: [&str; 17] = [
    "OK",
    "Canceled",
    "Unknown",
    "InvalidArgument",
    "DeadlineExceeded",
    "NotFound",
    "AlreadyExists",
    "PermissionDenied",
    "ResourceExhausted",
    "FailedPrecondition",
    "Aborted",
    "OutOfRange",
    "Unimplemented",
    "Internal",
    "Unavailable",
    "DataLoss",
    "Unauthenticated",
];
const CANCELED: usize = 1;
const UNKNOWN: usize = 2;

/// What `client-api-version` may be, as a label. The first stands for any other.
pub const CLIENT_VERSIONS: [&str; 8] = ["unknown", "3.2", "3.3", "3.4", "3.5", "3.6", "3.7", "3.8"];

/// The kind of call, the service and the method.
type Labels = [&'static str; 3];

#[derive(Default)]
pub(super) struct Methods(RefCell<HashMap<Labels, Rc<Method>>>);

struct Method {
    labels: Labels,
    started: LocalIntCounter,
    /// `None` if a call waits for other clients, so that its time says nothing of the server.
    handling: Option<LocalHistogram>,
    by_client_version: [OnceCell<LocalIntCounter>; CLIENT_VERSIONS.len()],
    handled_family: IntCounterVec,
    handled: [OnceCell<LocalIntCounter>; CODES.len()],
}

/// Makes a method's counts show as 0, so that a rate sees its first call or failure.
pub(super) fn declare(families: &Families, [kind, service, name]: Labels) {
    families.grpc_started.with_label_values(&[kind, service, name]);
    CODES.iter().for_each(|code| _ = families.grpc_handled.with_label_values(&[kind, service, name, code]));
}

impl Methods {
    pub fn start(&self, families: &Families, labels: Labels, is_timed: bool, client_version: usize) -> GrpcCall {
        let mut methods = self.0.borrow_mut();
        let method = methods.entry(labels).or_insert_with(|| {
            Rc::new(Method {
                labels,
                started: families.grpc_started.with_label_values(&labels).local(),
                handling: is_timed.then(|| families.grpc_handling.with_label_values(&labels).local()),
                by_client_version: Default::default(),
                handled_family: families.grpc_handled.clone(),
                handled: Default::default(),
            })
        });
        method.started.inc();
        let of_version = || {
            let kind = if labels[0] == "unary" { "unary" } else { "stream" };
            families.client_requests.with_label_values(&[kind, CLIENT_VERSIONS[client_version]]).local()
        };
        method.by_client_version[client_version].get_or_init(of_version).inc();
        GrpcCall { method: method.clone(), started: Instant::now(), code: CANCELED }
    }

    pub fn flush(&self) {
        for method in self.0.borrow().values() {
            let counters = method.handled.iter().chain(&method.by_client_version).filter_map(OnceCell::get);
            counters.chain([&method.started]).for_each(LocalIntCounter::flush);
            method.handling.iter().for_each(LocalHistogram::flush);
        }
    }
}

/// A call under way. Dropping it unfinished counts it as canceled.
pub struct GrpcCall {
    method: Rc<Method>,
    started: Instant,
    code: usize,
}

impl GrpcCall {
    pub fn finish(mut self, code: u32) {
        self.code = Some(code as usize).filter(|code| *code < CODES.len()).unwrap_or(UNKNOWN);
    }
}

impl Drop for GrpcCall {
    fn drop(&mut self) {
        let Method { labels: [kind, service, name], handling, handled_family, handled, .. } = &*self.method;
        handled[self.code]
            .get_or_init(|| handled_family.with_label_values(&[*kind, service, name, CODES[self.code]]).local())
            .inc();
        handling.iter().for_each(|handling| handling.observe(self.started.elapsed().as_secs_f64()));
    }
}
