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

/// The kind of call, the service and the method.
type Labels = [&'static str; 3];

#[derive(Default)]
pub(super) struct Methods(RefCell<HashMap<Labels, Rc<Method>>>);

struct Method {
    labels: Labels,
    started: LocalIntCounter,
    handling: LocalHistogram,
    handled_family: IntCounterVec,
    handled: [OnceCell<LocalIntCounter>; CODES.len()],
}

impl Methods {
    pub fn start(&self, families: &Families, labels: Labels) -> GrpcCall {
        let mut methods = self.0.borrow_mut();
        let method = methods.entry(labels).or_insert_with(|| {
            Rc::new(Method {
                labels,
                started: families.grpc_started.with_label_values(&labels).local(),
                handling: families.grpc_handling.with_label_values(&labels).local(),
                handled_family: families.grpc_handled.clone(),
                handled: Default::default(),
            })
        });
        method.started.inc();
        GrpcCall { method: method.clone(), started: Instant::now(), code: CANCELED }
    }

    pub fn flush(&self) {
        for method in self.0.borrow().values() {
            method.handled.iter().filter_map(OnceCell::get).chain([&method.started]).for_each(LocalIntCounter::flush);
            method.handling.flush();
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
        handling.observe(self.started.elapsed().as_secs_f64());
    }
}
