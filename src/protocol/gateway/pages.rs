//! The pages that probes, monitors and clients read: `/version`, `/health`, `/livez`, `/readyz` and `/metrics`.

use std::fmt::Write;
use std::rc::Rc;
use std::sync::Once;

use http::request::Parts;
use http::{Method, StatusCode};
use serde_json::json;

use crate::api::{AlarmKind, ETCD_VERSION, Error, Op, Range, Request, Span};
use crate::engine::types::Caller;
use crate::protocol::etcd::call::Session;
use crate::protocol::etcd::methods::METHODS;
use crate::protocol::etcd::services::maintenance;
use crate::serve::Service;

pub(super) const TEXT: &str = "text/plain; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";
const JSON: &str = "application/json";

pub struct Page {
    pub status: StatusCode,
    pub content_type: &'static str,
    pub text: String,
}

impl Page {
    fn new(is_well: bool, content_type: &'static str, text: String) -> Self {
        Self { status: if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, content_type, text }
    }

    fn refusal(status: StatusCode) -> Self {
        Self { status, content_type: TEXT, text: format!("{}\n", status.canonical_reason().unwrap_or_default()) }
    }
}

pub async fn get(service: &Rc<Service>, head: &Parts) -> Page {
    let query = Query(head.uri.query().unwrap_or_default());
    let (page, check) = match head.uri.path().trim_start_matches('/').split_once('/') {
        Some((page, check)) => (page, Some(check)),
        None => (head.uri.path().trim_start_matches('/'), None),
    };
    match (page, check) {
        ("version" | "health" | "livez" | "readyz", _) if ![Method::GET, Method::HEAD].contains(&head.method) => {
            Page::refusal(StatusCode::METHOD_NOT_ALLOWED)
        }
        ("version", None) => {
            let versions = json!({
                "etcdserver": ETCD_VERSION,
                "etcdcluster": ETCD_VERSION,
                "storage": ETCD_VERSION,
                "flotilla": env!("CARGO_PKG_VERSION"),
            });
            Page::new(true, JSON, versions.to_string())
        }
        ("metrics", None) => {
            static DECLARED: Once = Once::new();
            DECLARED
                .call_once(|| METHODS.iter().for_each(|method| service.metrics().declare_grpc_method(method.labels())));
            Page::new(true, PROMETHEUS, service.scrape_metrics().await)
        }
        ("health", None) => {
            let reason = health(service, &query).await.err();
            service.metrics().count_health_check(reason.is_none());
            let report = json!({ "health": reason.is_none().to_string(), "reason": reason.as_deref().unwrap_or("") });
            Page::new(reason.is_none(), JSON, report.to_string())
        }
        ("livez", only) => run_checks(service, LIVENESS, only, &query).await,
        ("readyz", only) => run_checks(service, READINESS, only, &query).await,
        _ => Page::refusal(StatusCode::NOT_FOUND),
    }
}

struct Query<'a>(&'a str);

impl Query<'_> {
    fn has(&self, name: &str, value: Option<&str>) -> bool {
        url::form_urlencoded::parse(self.0.as_bytes())
            .any(|(given_name, given_value)| given_name == name && value.is_none_or(|value| given_value == value))
    }

    fn excludes(&self, what: &str) -> bool {
        self.has("exclude", Some(what))
    }
}

async fn health(service: &Rc<Service>, query: &Query<'_>) -> Result<(), String> {
    let status = service.node().status();
    let serializable = query.has("serializable", Some("true"));
    if let Some(alarm) =
        status.alarms.iter().map(|alarm| maintenance::name(alarm.kind)).find(|name| !query.excludes(name))
    {
        return Err(format!("ALARM {alarm}"));
    }
    if !serializable && status.primary.is_none() {
        return Err("RAFT NO LEADER".into());
    }
    let check = if serializable { Check::Answers } else { Check::Reads { serializable } };
    check.run(service).await.map_err(|error| format!("RANGE ERROR:{error}"))
}

/// A read by the server itself, of which the prober learns only whether it worked.
async fn probe(service: &Rc<Service>, serializable: bool) -> Result<(), Error> {
    let range = Range { span: Span::key("health"), count_only: true, serializable, ..Range::default() };
    let session = Session { service: Rc::clone(service), caller: Caller::Internal };
    session.call(Request::Kv(Op::Range(range))).await.map(drop)
}

#[derive(Clone, Copy)]
enum Check {
    Answers,
    Uncorrupted,
    Reads { serializable: bool },
    Votes,
}

const LIVENESS: &[(&str, Check)] = &[("serializable_read", Check::Answers)];

const READINESS: &[(&str, Check)] = &[
    ("data_corruption", Check::Uncorrupted),
    ("serializable_read", Check::Reads { serializable: true }),
    ("linearizable_read", Check::Reads { serializable: false }),
    ("non_learner", Check::Votes),
];

impl Check {
    async fn run(self, service: &Rc<Service>) -> Result<(), String> {
        let is_corrupt = || service.node().status().alarms.iter().any(|alarm| alarm.kind == AlarmKind::Corrupt);
        match self {
            // A restarted node serves no key until it finds a primary, and killing it for that would not help.
            Self::Answers => match probe(service, true).await {
                Ok(()) | Err(Error::NoPrimary | Error::Corrupt | Error::TooManyRequests) => Ok(()),
                Err(error) => Err(error.to_string()),
            },
            Self::Reads { serializable } => probe(service, serializable).await.map_err(|error| error.to_string()),
            Self::Uncorrupted if is_corrupt() => Err("alarm activated: CORRUPT".into()),
            Self::Votes if service.node().status().is_learner => Err("not supported for learner".into()),
            Self::Uncorrupted | Self::Votes => Ok(()),
        }
    }
}

async fn run_checks(service: &Rc<Service>, checks: &[(&str, Check)], only: Option<&str>, query: &Query<'_>) -> Page {
    if only.is_some_and(|only| checks.iter().all(|(name, _)| *name != only)) {
        return Page::refusal(StatusCode::NOT_FOUND);
    }
    let (mut report, mut is_well) = (String::new(), true);
    for (name, check) in checks.iter().filter(|(name, _)| only.map_or(!query.excludes(name), |only| only == *name)) {
        let result = check.run(service).await;
        is_well &= result.is_ok();
        match result {
            Ok(()) => writeln!(report, "[+]{name} ok"),
            Err(reason) => writeln!(report, "[-]{name} failed: {reason}"),
        }
        .expect("a string takes any text");
    }
    let details = if is_well && !query.has("verbose", None) { "" } else { &report };
    Page::new(is_well, TEXT, format!("{details}{}\n", if is_well { "ok" } else { "" }))
}
