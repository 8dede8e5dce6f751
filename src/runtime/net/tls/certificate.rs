//! What a certificate says of its holder, read as Go reads it.

use std::fmt;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, ensure};
use openssl::asn1::Asn1Time;
use openssl::nid::Nid;
use openssl::x509::X509;

pub struct Certificate {
    pub(super) x509: X509,
    /// Empty if it has none.
    pub common_name: String,
    pub dns_names: Vec<String>,
    addresses: Vec<IpAddr>,
}

impl Certificate {
    pub(super) fn from_der(der: &[u8]) -> anyhow::Result<Self> {
        Self::new(X509::from_der(der).context("the certificate can't be read")?)
    }

    /// There is at least one.
    pub(super) fn read_all(path: &Path) -> anyhow::Result<Vec<Self>> {
        let read = || X509::stack_from_pem(&fs::read(path)?)?.into_iter().map(Self::new).collect();
        let all: Vec<_> = anyhow::Result::with_context(read(), || format!("can't read certificates from {path:?}"))?;
        ensure!(!all.is_empty(), "{path:?} holds no PEM certificate");
        Ok(all)
    }

    fn new(x509: X509) -> anyhow::Result<Self> {
        let common_name = x509.subject_name().entries_by_nid(Nid::COMMONNAME).last();
        let common_name = common_name.map(|name| name.data().to_string()).transpose()?.unwrap_or_default();
        let names = x509.subject_alt_names();
        let dns_names = names.iter().flatten().filter_map(|name| name.dnsname()).map(str::to_owned).collect();
        let address = |bytes: &[u8]| {
            <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
        };
        let addresses = names.iter().flatten().filter_map(|name| address(name.ipaddress()?)).collect();
        Ok(Self { x509, common_name, dns_names, addresses })
    }

    pub fn names_no_host(&self) -> bool {
        self.dns_names.is_empty() && self.addresses.is_empty()
    }

    /// The common name doesn't count. Unlike OpenSSL and rustls, Go lets `*.etcd` stand for `a.etcd`, which the pods
    /// of a headless service rely on.
    pub fn is_valid_for(&self, host: &str) -> bool {
        if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
            return self.addresses.iter().any(|own| own.to_canonical() == address.to_canonical());
        }
        let host = host.trim_end_matches('.');
        let domain = host.split_once('.').filter(|(first, _)| !first.is_empty()).map(|(_, domain)| domain);
        self.dns_names.iter().any(|name| {
            name.eq_ignore_ascii_case(host)
                || name.strip_prefix("*.").zip(domain).is_some_and(|(own, domain)| own.eq_ignore_ascii_case(domain))
        })
    }

    /// In seconds since 1970. A date that can't be read has passed.
    pub(super) fn expiry(&self) -> i64 {
        let since = Asn1Time::from_unix(0).and_then(|start| start.diff(self.x509.not_after()));
        since.map_or(0, |since| i64::from(since.days) * 86_400 + i64::from(since.secs))
    }
}

/// Enough to find its file by. Its names are a stranger's text.
impl fmt::Display for Certificate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let serial = self.x509.serial_number().to_bn().and_then(|serial| serial.to_hex_str());
        let (name, serial) = (format!("{:.100}", self.common_name), serial.as_ref().map_or("?", |serial| &**serial));
        write!(formatter, "the certificate of {name:?} with serial number {serial:.40}")
    }
}
