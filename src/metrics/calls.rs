//! Answered calls, by protocol, operation and error, and how long they took.
//!
//! A batch's answers come together, so a core adds a whole run of like answers to plain numbers at once.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Duration;

use super::families::{LATENCY_BUCKETS, LATENCY_SECONDS_MIN};
use crate::api::{Error, LeaseRequest, Op, OpResult, Outcome, Reply, Request, Response};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Native,
    /// gRPC and the gateway, and the reads that streams and health pages make.
    Other,
}

macro_rules! operations {
    ($($name:ident $label:literal $request:pat,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Operation { $($name,)* }

        impl Operation {
            const ALL: &[Self] = &[$(Self::$name,)*];

            #[inline]
            pub fn of(request: &Request) -> Self {
                match request { $($request => Self::$name,)* }
            }

            pub fn label(self) -> &'static str {
                match self { $(Self::$name => $label,)* }
            }
        }
    };
}

operations! {
    Range "range" Request::Kv(Op::Range(_)),
    Put "put" Request::Kv(Op::Put(_)),
    Delete "delete" Request::Kv(Op::Delete(_)),
    Add "add" Request::Kv(Op::Add(_)),
    Txn "txn" Request::Kv(Op::Txn(_)),
    Grant "grant" Request::Lease(LeaseRequest::Grant { .. }),
    Revoke "revoke" Request::Lease(LeaseRequest::Revoke { .. }),
    KeepAlive "keepalive" Request::Lease(LeaseRequest::KeepAlive { .. }),
    Lease "lease" Request::Lease(_),
    Compact "compact" Request::Compact { .. },
    Member "member" Request::Member(_),
    Alarm "alarm" Request::Alarm(_),
    Auth "auth" Request::Auth(_),
    Status "status" Request::Status,
    Hash "hash" Request::Hash { .. },
    Take "take" Request::Take(_),
    Expiring "expiring" Request::Expiring(_),
    MovePrimary "move-leader" Request::MovePrimary { .. },
}

#[derive(Clone, Copy, Default)]
struct Latencies {
    /// Not cumulative. The last has no bound.
    counts: [u64; LATENCY_BUCKETS + 1],
    seconds: f64,
}

#[derive(Clone, Default)]
pub(super) struct Calls {
    /// By [`Protocol`] and [`Operation`].
    latencies: [[Latencies; Operation::ALL.len()]; 2],
    /// By the error's code.
    failures: BTreeMap<(Protocol, Operation, u16), u64>,
    /// What transactions did, by [`Operation`].
    steps: [u64; Operation::ALL.len()],
    pub answered: u64,
    pub refused_for_load: u64,
}

impl Calls {
    #[inline]
    pub fn count<'a>(
        &mut self,
        protocol: Protocol,
        took: Duration,
        answers: impl Iterator<Item = (Operation, &'a Outcome)>,
    ) {
        let seconds = took.as_secs_f64();
        let bucket = bounds().take_while(|bound| *bound < seconds).count();
        for (operation, outcome) in answers {
            let latencies = &mut self.latencies[protocol as usize][operation as usize];
            (latencies.counts[bucket], latencies.seconds) = (latencies.counts[bucket] + 1, latencies.seconds + seconds);
            self.answered += 1;
            match outcome {
                Ok(Reply { response: Response::Kv(txn @ OpResult::Txn(_)), .. }) => self.count_steps(txn),
                Ok(_) => {}
                Err(error) => {
                    *self.failures.entry((protocol, operation, error.code())).or_default() += 1;
                    self.refused_for_load += u64::from(*error == Error::TooManyRequests);
                }
            }
        }
    }

    fn count_steps(&mut self, result: &OpResult) {
        let operation = match result {
            OpResult::Txn(txn) => return txn.steps.iter().for_each(|step| self.count_steps(&step.result)),
            OpResult::Range(_) => Operation::Range,
            OpResult::Put(_) => Operation::Put,
            OpResult::Add(_) => Operation::Add,
            OpResult::Delete(_) => Operation::Delete,
        };
        self.steps[operation as usize] += 1;
    }

    pub fn absorb(&mut self, other: Self) {
        for (own, other) in self.latencies.as_flattened_mut().iter_mut().zip(other.latencies.as_flattened()) {
            own.add(other);
        }
        other.failures.into_iter().for_each(|(labels, count)| *self.failures.entry(labels).or_default() += count);
        self.steps.iter_mut().zip(other.steps).for_each(|(own, other)| *own += other);
    }

    fn successes(&self, protocol: Protocol, operation: Operation) -> u64 {
        let failures = self.failures.range((protocol, operation, 0)..=(protocol, operation, u16::MAX));
        let all: u64 = self.latencies[protocol as usize][operation as usize].counts.iter().sum();
        all - failures.map(|(_, count)| count).sum::<u64>()
    }

    /// In Prometheus's text format. No label needs escaping.
    pub fn write(&self, page: &mut String) -> fmt::Result {
        use Operation::*;
        let name =
            head(page, "flotilla_native_requests_total", "counter", "Native requests answered, by their error.")?;
        for &operation in Operation::ALL {
            let count = self.successes(Protocol::Native, operation);
            writeln!(page, "{name}{{error=\"none\",operation=\"{}\"}} {count}", operation.label())?;
        }
        for (&(protocol, operation, code), count) in &self.failures {
            if let (Protocol::Native, Some(error)) = (protocol, Error::from_code(code)) {
                writeln!(page, "{name}{{error=\"{error:?}\",operation=\"{}\"}} {count}", operation.label())?;
            }
        }
        let name = head(page, "flotilla_native_request_seconds", "histogram", "How long native requests waited.")?;
        for (operation, latencies) in Operation::ALL.iter().zip(&self.latencies[Protocol::Native as usize]) {
            latencies.write(page, name, &format!("operation=\"{}\"", operation.label()))?;
        }
        let mut ranges = Latencies::default();
        self.latencies.iter().for_each(|latencies| ranges.add(&latencies[Range as usize]));
        let name = head(page, "etcd_server_range_duration_seconds", "histogram", "How long ranges waited.")?;
        ranges.write(page, name, "")?;
        for (name, operations) in [
            ("etcd_mvcc_range_total", &[Range][..]),
            ("etcd_mvcc_put_total", &[Put, Add]),
            ("etcd_mvcc_delete_total", &[Delete]),
            ("etcd_mvcc_txn_total", &[Txn]),
            ("etcd_debugging_lease_granted_total", &[Grant]),
            ("etcd_debugging_lease_revoked_total", &[Revoke]),
            ("etcd_debugging_lease_renewed_total", &[KeepAlive]),
        ] {
            let done = |&one: &Operation| {
                self.successes(Protocol::Native, one) + self.successes(Protocol::Other, one) + self.steps[one as usize]
            };
            head(page, name, "counter", "Operations that this member's clients have had done, in any protocol.")?;
            writeln!(page, "{name} {}", operations.iter().map(done).sum::<u64>())?;
        }
        Ok(())
    }
}

fn bounds() -> impl Iterator<Item = f64> {
    (0..LATENCY_BUCKETS).map(|bucket| LATENCY_SECONDS_MIN * f64::from(1 << bucket))
}

fn head(page: &mut String, name: &'static str, kind: &str, help: &str) -> Result<&'static str, fmt::Error> {
    writeln!(page, "# HELP {name} {help}\n# TYPE {name} {kind}").map(|()| name)
}

impl Latencies {
    fn add(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(own, other)| *own += other);
        self.seconds += other.seconds;
    }

    fn write(&self, page: &mut String, name: &str, label: &str) -> fmt::Result {
        let (mut total, comma) = (0, if label.is_empty() { "" } else { "," });
        for (bound, count) in bounds().map(|bound| bound.to_string()).chain(["+Inf".into()]).zip(self.counts) {
            total += count;
            writeln!(page, "{name}_bucket{{{label}{comma}le=\"{bound}\"}} {total}")?;
        }
        let labels = if label.is_empty() { String::new() } else { format!("{{{label}}}") };
        writeln!(page, "{name}_sum{labels} {}\n{name}_count{labels} {total}", self.seconds)
    }
}
