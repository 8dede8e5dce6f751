//! The certificate that a node makes for itself.

use std::fs::DirBuilder;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::Context;
use openssl::asn1::Asn1Time;
use openssl::bn::{BigNum, MsbOption};
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};

use super::{Certificate, keys};
use crate::config::{KeyPairFiles, SelfSigned};
use crate::serve::unix_seconds;

const DAY_SECONDS: i64 = 86_400;
/// A certificate's dates end with the year 9999.
const YEARS_MAX: u32 = 1000;

/// Keeps the pair that is there, which clients may trust, unless it is broken or has expired.
pub(super) fn provide(wanted: &SelfSigned, files: &KeyPairFiles) -> anyhow::Result<()> {
    let now = unix_seconds().cast_signed();
    let chain = Certificate::read_all(&files.certificate);
    if chain.is_ok_and(|chain| chain[0].expiry() > now && keys::key_pair(&chain, files).is_ok()) {
        return Ok(());
    }
    let key = PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?)?)?;
    write_privately(&files.key, &key.private_key_to_pem_pkcs8()?)?;
    write_privately(&files.certificate, &sign(wanted, &key, now)?.to_pem()?)?;
    tracing::info!(certificate = &*files.certificate.to_string_lossy(), "made a self-signed certificate");
    Ok(())
}

fn sign(wanted: &SelfSigned, key: &PKey<Private>, now: i64) -> anyhow::Result<X509> {
    let (mut certificate, mut name, mut serial) = (X509::builder()?, X509Name::builder()?, BigNum::new()?);
    name.append_entry_by_nid(Nid::ORGANIZATIONNAME, "flotilla")?;
    serial.rand(127, MsbOption::ONE, false)?;
    let (name, days) = (name.build(), 365 * i64::from(wanted.years.min(YEARS_MAX)));
    // Counted from 0.
    certificate.set_version(2)?;
    certificate.set_serial_number(&*serial.to_asn1_integer()?)?;
    certificate.set_subject_name(&name)?;
    certificate.set_issuer_name(&name)?;
    certificate.set_pubkey(key)?;
    // A client's clock may be behind.
    certificate.set_not_before(&*Asn1Time::from_unix(now - DAY_SECONDS)?)?;
    certificate.set_not_after(&*Asn1Time::from_unix(now + days * DAY_SECONDS)?)?;
    certificate.append_extension(BasicConstraints::new().build()?)?;
    let mut hosts = SubjectAlternativeName::new();
    for host in &wanted.hosts {
        match host.parse::<IpAddr>() {
            Ok(_) => hosts.ip(host),
            Err(_) => hosts.dns(host),
        };
    }
    let hosts = hosts.build(&certificate.x509v3_context(None, None))?;
    certificate.append_extension(hosts)?;
    certificate.sign(key, MessageDigest::sha256())?;
    Ok(certificate.build())
}

fn write_privately(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let directory = path.parent().context("it has no directory")?;
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}
