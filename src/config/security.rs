//! What the TLS flags ask for. The files are read by the runtime, again and again.

use std::path::PathBuf;

use anyhow::{bail, ensure};

use super::flags::Flags;
use super::{Address, TlsVersion};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyPairFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// TLS towards clients, or towards other members.
#[derive(Clone, Debug)]
pub struct TlsOptions {
    pub accepting: KeyPairFiles,
    pub dialing: KeyPairFiles,
    /// If given, the other end must show a certificate that one of these signed.
    pub authorities: Option<PathBuf>,
    pub revocations: Option<PathBuf>,
    /// If not empty, the other end's certificate must have one of these common names.
    pub allowed_names: Vec<String>,
    /// If not empty, the other end's certificate must be valid for one of these.
    pub allowed_hosts: Vec<String>,
    pub cipher_suites: Vec<String>,
    pub versions: std::ops::RangeInclusive<TlsVersion>,
}

pub(super) fn client_tls(flags: &Flags) -> anyhow::Result<Option<TlsOptions>> {
    let side = Side {
        prefix: "",
        pair: key_pair("", &flags.cert_file, &flags.key_file)?,
        authorities: &flags.trusted_ca_file,
        revocations: &flags.client_crl_file,
        allowed_names: &[],
        allowed_hosts: &flags.client_cert_allowed_hostname,
        requires_certificate: flags.client_cert_auth,
    };
    let listeners = flags.listen_client_urls.iter().chain(&flags.listen_client_http_urls);
    side.options(flags, listeners.chain(&flags.listen_metrics_urls))
}

pub(super) fn peer_tls(flags: &Flags) -> anyhow::Result<Option<TlsOptions>> {
    let side = Side {
        prefix: "peer-",
        pair: key_pair("peer-", &flags.peer_cert_file, &flags.peer_key_file)?,
        authorities: &flags.peer_trusted_ca_file,
        revocations: &flags.peer_crl_file,
        allowed_names: &flags.peer_cert_allowed_cn,
        allowed_hosts: &flags.peer_cert_allowed_hostname,
        requires_certificate: flags.peer_client_cert_auth,
    };
    let dialing = key_pair("peer-client-", &flags.peer_client_cert_file, &flags.peer_client_key_file)?;
    let Some(options) = side.options(flags, flags.listen_peer_urls.iter())? else { return Ok(None) };
    ensure!(options.authorities.is_some(), "--peer-cert-file needs --peer-trusted-ca-file, to verify other members by");
    Ok(Some(TlsOptions { dialing: dialing.unwrap_or(options.dialing), ..options }))
}

struct Side<'a> {
    prefix: &'a str,
    pair: Option<KeyPairFiles>,
    authorities: &'a Option<PathBuf>,
    revocations: &'a Option<PathBuf>,
    allowed_names: &'a [String],
    allowed_hosts: &'a [String],
    requires_certificate: bool,
}

impl Side<'_> {
    fn options<'a>(
        self,
        flags: &Flags,
        listeners: impl Iterator<Item = &'a Address>,
    ) -> anyhow::Result<Option<TlsOptions>> {
        let prefix = self.prefix;
        let checks_certificates = self.requires_certificate
            || self.revocations.is_some()
            || !self.allowed_names.is_empty()
            || !self.allowed_hosts.is_empty();
        ensure!(
            !checks_certificates || self.authorities.is_some(),
            "checking {prefix}client certificates needs --{prefix}trusted-ca-file"
        );
        let secure = listeners.into_iter().find(|address| address.is_tls);
        ensure!(
            secure.is_some() || self.authorities.is_none(),
            "--{prefix}trusted-ca-file would guard nothing, since no {prefix}listener is https: change the URLs, or remove it"
        );
        let Some(pair) = self.pair else {
            let Some(address) = secure else { return Ok(None) };
            bail!("listening on {address} needs --{prefix}cert-file and --{prefix}key-file");
        };
        ensure!(flags.tls_min_version <= flags.tls_max_version, "--tls-min-version is above --tls-max-version");
        Ok(secure.map(|_| TlsOptions {
            accepting: pair.clone(),
            dialing: pair,
            authorities: self.authorities.clone(),
            revocations: self.revocations.clone(),
            allowed_names: self.allowed_names.to_vec(),
            allowed_hosts: self.allowed_hosts.to_vec(),
            cipher_suites: flags.cipher_suites.clone(),
            versions: flags.tls_min_version..=flags.tls_max_version,
        }))
    }
}

fn key_pair(
    prefix: &str,
    certificate: &Option<PathBuf>,
    key: &Option<PathBuf>,
) -> anyhow::Result<Option<KeyPairFiles>> {
    match (certificate.clone(), key.clone()) {
        (Some(certificate), Some(key)) => Ok(Some(KeyPairFiles { certificate, key })),
        (None, None) => Ok(None),
        _ => bail!("--{prefix}cert-file and --{prefix}key-file go together"),
    }
}
