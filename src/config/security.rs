//! What the TLS flags ask for. The files are read by the runtime, again and again.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::flags::Flags;
use super::report::Report;
use super::{Address, TlsVersion};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyPairFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// TLS towards clients, or towards other members.
#[derive(Clone, Debug)]
pub struct TlsOptions {
    /// There is one if any listener is secure.
    pub accepting: Option<KeyPairFiles>,
    pub dialing: Option<KeyPairFiles>,
    /// The node makes its own pair. It then can't tell who answers when it dials.
    pub self_signed: Option<SelfSigned>,
    /// If given, the other end must show a certificate that one of these signed. Without them, a listener asks for
    /// none, and a member that is dialed must have one from the system's authorities.
    pub authorities: Option<PathBuf>,
    pub revocations: Option<PathBuf>,
    /// If not empty, the other end's certificate must have one of these common names.
    pub allowed_names: Vec<String>,
    /// If not empty, the other end's certificate must be valid for one of these.
    pub allowed_hosts: Vec<String>,
    pub cipher_suites: Vec<String>,
    pub versions: std::ops::RangeInclusive<TlsVersion>,
}

#[derive(Clone, Debug)]
pub struct SelfSigned {
    pub hosts: Vec<String>,
    pub years: u32,
}

/// One side's flags.
pub(super) struct Side<'a> {
    flags: &'a Flags,
    /// `client` or `peer`.
    name: &'static str,
    /// What its flags' names start with.
    prefix: &'static str,
    listeners: Vec<&'a Address>,
    advertised: &'a [Address],
    files: [&'a Option<PathBuf>; 2],
    dialing_files: [&'a Option<PathBuf>; 2],
    is_automatic: bool,
    authorities: Option<&'a PathBuf>,
    revocations: &'a Option<PathBuf>,
    allowed_names: &'a [String],
    allowed_hosts: &'a [String],
    requires_certificate: bool,
}

impl<'a> Side<'a> {
    pub fn of_clients(flags: &'a Flags) -> Self {
        let secure_pages = flags.listen_metrics_urls.iter().filter(|address| address.is_tls);
        Self {
            flags,
            name: "client",
            prefix: "",
            listeners: flags
                .listen_client_urls
                .iter()
                .chain(&flags.listen_client_http_urls)
                .chain(secure_pages)
                .collect(),
            advertised: &flags.advertise_client_urls,
            files: [&flags.cert_file, &flags.key_file],
            dialing_files: [&None, &None],
            is_automatic: flags.auto_tls,
            authorities: flags.trusted_ca_file.as_ref().or(flags.ca_file.as_ref()),
            revocations: &flags.client_crl_file,
            allowed_names: &flags.client_cert_allowed_cn,
            allowed_hosts: &flags.client_cert_allowed_hostname,
            requires_certificate: flags.client_cert_auth,
        }
    }

    pub fn of_peers(flags: &'a Flags) -> Self {
        Self {
            flags,
            name: "peer",
            prefix: "peer-",
            listeners: flags.listen_peer_urls.iter().collect(),
            advertised: &flags.initial_advertise_peer_urls,
            files: [&flags.peer_cert_file, &flags.peer_key_file],
            dialing_files: [&flags.peer_client_cert_file, &flags.peer_client_key_file],
            is_automatic: flags.peer_auto_tls,
            authorities: flags.peer_trusted_ca_file.as_ref().or(flags.peer_ca_file.as_ref()),
            revocations: &flags.peer_crl_file,
            allowed_names: &flags.peer_cert_allowed_cn,
            allowed_hosts: &flags.peer_cert_allowed_hostname,
            requires_certificate: flags.peer_client_cert_auth,
        }
    }

    /// `None` if this side has no use for TLS. `was_given` tells whether the operator set a flag.
    pub fn options(self, data_dir: &Path, was_given: impl Fn(&str) -> bool, report: &mut Report) -> Option<TlsOptions> {
        let Self { flags, name, prefix, .. } = self;
        let secure = self.listeners.iter().find(|address| address.is_tls);
        let has_files = self.files.iter().any(|file| file.is_some());
        let has_settings = has_files || self.is_automatic || self.authorities.is_some() || self.check().is_some();
        if has_settings {
            self.report_plain_listeners(was_given(&format!("listen-{name}-urls")), report);
        }
        // A member that listens in the clear may have peers that have moved to TLS already.
        if secure.is_none() && (name == "client" || !has_settings) {
            return None;
        }
        if has_files && self.is_automatic {
            report.warn(format!("--{prefix}auto-tls is ignored, since --{prefix}cert-file is given"));
        }
        let self_signed = (self.is_automatic && !has_files).then(|| SelfSigned {
            hosts: self
                .listeners
                .iter()
                .copied()
                .chain(self.advertised)
                .map(|url| url.host().into())
                .unique()
                .collect(),
            years: flags.self_signed_cert_validity.max(1),
        });
        // Where etcd keeps its own.
        let made = self_signed.as_ref().map(|_| data_dir.join("fixtures").join(name));
        let made = made
            .map(|directory| KeyPairFiles { certificate: directory.join("cert.pem"), key: directory.join("key.pem") });
        let accepting = key_pair(prefix, self.files, report).or(made);
        if let Some(address) = secure {
            if !has_files && !self.is_automatic {
                report.refuse(format!("listening on {address} needs --{prefix}cert-file and --{prefix}key-file"));
            }
            self.report_unchecked_certificates(self_signed.is_some(), report);
        }
        Some(TlsOptions {
            dialing: key_pair("peer-client-", self.dialing_files, report).or(accepting.clone()),
            accepting,
            self_signed,
            authorities: self.authorities.cloned(),
            revocations: self.revocations.clone(),
            allowed_names: self.allowed_names.to_vec(),
            allowed_hosts: self.allowed_hosts.to_vec(),
            cipher_suites: flags.cipher_suites.clone(),
            versions: flags.tls_min_version..=flags.tls_max_version,
        })
    }

    /// A flag that asks for the other end's certificate to be checked.
    fn check(&self) -> Option<String> {
        let Self { name, prefix, .. } = self;
        let checks = [
            (self.requires_certificate, format!("--{prefix}client-cert-auth")),
            (self.revocations.is_some(), format!("--{name}-crl-file")),
            (!self.allowed_names.is_empty(), format!("--{name}-cert-allowed-cn")),
            (!self.allowed_hosts.is_empty(), format!("--{name}-cert-allowed-hostname")),
        ];
        checks.into_iter().find_map(|(is_set, flag)| is_set.then_some(flag))
    }

    /// An operator who writes `http://` beside certificates is moving to TLS. One who writes no URL has forgotten it.
    fn report_plain_listeners(&self, are_urls_given: bool, report: &mut Report) {
        let Self { name, prefix, .. } = self;
        let guard = self.check().or(self.authorities.map(|_| format!("--{prefix}trusted-ca-file")));
        for address in self.listeners.iter().filter(|address| !address.is_tls) {
            match &guard {
                Some(flag) if !are_urls_given => report
                    .refuse(format!("{flag} would guard nothing at the default {address}: set --listen-{name}-urls")),
                _ => report.warn(format!(
                    "the {name} listener {address} is unprotected: it has no TLS, and asks for no certificate"
                )),
            }
        }
    }

    fn report_unchecked_certificates(&self, is_self_signed: bool, report: &mut Report) {
        let Self { name, prefix, .. } = *self;
        match (self.authorities, self.check()) {
            (None, Some(flag)) => report.refuse(format!("{flag} needs --{prefix}trusted-ca-file, to verify certificates by")),
            (Some(_), _) if name == "peer" && is_self_signed => report.refuse(
                "no member's own certificate from --peer-auto-tls would pass --peer-trusted-ca-file: remove one of them",
            ),
            (None, None) if name == "peer" => report.warn(
                "without --peer-trusted-ca-file, traffic between members is encrypted, but anyone may connect as one",
            ),
            _ => {}
        }
    }
}

fn key_pair(prefix: &str, files: [&Option<PathBuf>; 2], report: &mut Report) -> Option<KeyPairFiles> {
    let [certificate, key] = files.map(Option::clone);
    if certificate.is_some() != key.is_some() {
        report.refuse(format!("--{prefix}cert-file and --{prefix}key-file go together"));
    }
    Some(KeyPairFiles { certificate: certificate?, key: key? })
}

/// The flags that both sides share.
pub(super) fn check_protocol(flags: &Flags, report: &mut Report) {
    if flags.tls_min_version > flags.tls_max_version {
        report.refuse("--tls-min-version is above --tls-max-version");
    }
    for suite in flags.cipher_suites.iter().filter(|suite| !suite.starts_with("TLS_")) {
        report.refuse(format!(
            "{suite:?} in --cipher-suites is not a name such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
        ));
    }
}
