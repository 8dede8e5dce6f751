//! Decides on the other end's certificate during the handshake, so that a refusal reaches it as an alert.

use std::fmt;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use openssl::stack::Stack;
use openssl::x509::store::{X509Store, X509StoreBuilder};
use openssl::x509::verify::{X509VerifyFlags, X509VerifyParam};
use openssl::x509::{CrlStatus, X509, X509Crl, X509StoreContext};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme};
use x509_cert::der::Decode;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_KP_CLIENT_AUTH, ID_KP_SERVER_AUTH};
use x509_cert::ext::pkix::ExtendedKeyUsage;

use super::{Certificate, keys};
use crate::config::TlsOptions;

/// OpenSSL's level for 112 bits of security: no SHA-1 signature, and no RSA key under 2,048 bits.
const SECURITY_LEVEL: i32 = 2;
/// More than any real chain has. Each may cost a signature's check, on a core that serves others.
const INTERMEDIATES_MAX: usize = 16;

pub(super) struct Verifier {
    options: TlsOptions,
    store: X509Store,
    authorities: Vec<Certificate>,
    subjects: Vec<DistinguishedName>,
    revocations: Vec<X509Crl>,
}

impl Verifier {
    pub fn new(options: &TlsOptions) -> anyhow::Result<Self> {
        let authorities = options.authorities.as_deref().map(Certificate::read_all).transpose()?.unwrap_or_default();
        let (mut store, mut rules) = (X509StoreBuilder::new()?, X509VerifyParam::new()?);
        // As in Go, every certificate in the file is trusted, whoever signed it.
        rules.set_flags(X509VerifyFlags::PARTIAL_CHAIN | X509VerifyFlags::TRUSTED_FIRST)?;
        rules.set_auth_level(SECURITY_LEVEL);
        store.set_param(&rules)?;
        let mut subjects = Vec::new();
        for authority in &authorities {
            store.add_cert(authority.x509.clone())?;
            subjects.push(authority.x509.subject_name().to_der()?.into());
        }
        if options.authorities.is_none() && options.self_signed.is_none() {
            store.set_default_paths()?;
        }
        let revocations = match &options.revocations {
            Some(path) => read_revocations(path).with_context(|| format!("can't read revocations from {path:?}"))?,
            None => Vec::new(),
        };
        Ok(Self { options: options.clone(), store: store.build(), authorities, subjects, revocations })
    }

    /// When the last of the authorities expires. An older one may be there only until its successor is everywhere.
    pub fn expiry(&self) -> Option<i64> {
        self.authorities.iter().map(Certificate::expiry).max()
    }

    /// As in etcd, a serial number revokes what is presented, whoever issued the list and whenever.
    pub fn revokes(&self, presented: &X509) -> bool {
        self.revocations
            .iter()
            .any(|list| matches!(list.get_by_serial(presented.serial_number()), CrlStatus::Revoked(_)))
    }

    /// `host` is the one that was dialed, if this end is the client.
    fn verify(&self, own: &CertificateDer, others: &[CertificateDer], host: Option<&str>) -> Result<(), Error> {
        let verdict = Certificate::from_der(own).and_then(|certificate| {
            self.check(&certificate, others, host).with_context(|| format!("{certificate} is refused"))
        });
        verdict.map_err(|error| CertificateError::Other(OtherError(Arc::new(Refusal(format!("{error:#}"))))).into())
    }

    fn check(&self, certificate: &Certificate, others: &[CertificateDer], host: Option<&str>) -> anyhow::Result<()> {
        ensure!(others.len() <= INTERMEDIATES_MAX, "it comes with more than {INTERMEDIATES_MAX} others");
        let others: Vec<_> = others.iter().map(|der| X509::from_der(der)).collect::<Result<_, _>>()?;
        let chain = self.chain_of(&certificate.x509, &others)?;
        for link in &chain {
            match host {
                Some(_) => check_usage(link, ID_KP_SERVER_AUTH, "serverAuth")?,
                None => check_usage(link, ID_KP_CLIENT_AUTH, "clientAuth")?,
            }
        }
        let is_listed =
            |list: &X509Crl| chain.iter().any(|link| matches!(list.get_by_cert(link), CrlStatus::Revoked(_)));
        let is_revoked = others.iter().chain([&certificate.x509]).any(|presented| self.revokes(presented));
        ensure!(!is_revoked && !self.revocations.iter().any(is_listed), "it is revoked");
        if let Some(host) = host.filter(|host| !certificate.is_valid_for(host)) {
            bail!("its subject alternative names lack {host:?}");
        }
        let TlsOptions { allowed_names, allowed_hosts, .. } = &self.options;
        ensure!(
            allowed_names.is_empty() || allowed_names.contains(&certificate.common_name),
            "its common name is not allowed"
        );
        ensure!(
            allowed_hosts.is_empty() || allowed_hosts.iter().any(|host| certificate.is_valid_for(host)),
            "it is not valid for an allowed host"
        );
        Ok(())
    }

    /// From `certificate` to an authority.
    fn chain_of(&self, certificate: &X509, others: &[X509]) -> anyhow::Result<Vec<X509>> {
        let mut untrusted = Stack::new()?;
        others.iter().try_for_each(|other| untrusted.push(other.clone()))?;
        X509StoreContext::new()?.init(&self.store, certificate, &untrusted, |context| {
            Ok(match (context.verify_cert()?, context.chain(), context.error_depth()) {
                (true, Some(chain), _) => Ok(chain.iter().map(ToOwned::to_owned).collect()),
                (_, _, 0) => Err(anyhow!("{}", context.error())),
                (_, _, depth) => Err(anyhow!("{}, at issuer {depth} of its chain", context.error())),
            })
        })?
    }
}

/// OpenSSL's own check of a purpose also wants key usages that Go doesn't, and that common recipes leave out.
fn check_usage(certificate: &X509, usage: ObjectIdentifier, name: &str) -> anyhow::Result<()> {
    let der = certificate.to_der()?;
    let usages = x509_cert::Certificate::from_der(&der).and_then(|parsed| parsed.tbs_certificate.get());
    if let Some((_, ExtendedKeyUsage(usages))) = usages.map_err(anyhow::Error::msg)? {
        ensure!(
            usages.contains(&usage) || usages.contains(&ANY_EXTENDED_KEY_USAGE),
            "its extended key usage, or an issuer's, lacks {name}"
        );
    }
    Ok(())
}

/// etcd reads a list as DER, and most tools write it as PEM.
fn read_revocations(path: &Path) -> anyhow::Result<Vec<X509Crl>> {
    let bytes = fs::read(path)?;
    let lists: Vec<_> = CertificateRevocationListDer::pem_slice_iter(&bytes).collect::<Result<_, _>>()?;
    let lists = if lists.is_empty() { vec![bytes.into()] } else { lists };
    Ok(lists.iter().map(|der| X509Crl::from_der(der)).collect::<Result<_, _>>()?)
}

fn verify_signature(
    message: &[u8],
    certificate: &CertificateDer,
    signed: &DigitallySignedStruct,
    is_tls13: bool,
) -> Result<HandshakeSignatureValid, Error> {
    let key = X509::from_der(certificate).and_then(|certificate| certificate.public_key());
    match key.and_then(|key| keys::is_signed(&key, message, (signed.scheme, signed.signature()), is_tls13)) {
        Ok(true) => Ok(HandshakeSignatureValid::assertion()),
        Ok(false) | Err(_) => Err(CertificateError::BadSignature.into()),
    }
}

/// rustls's two traits for verifiers have these methods alike.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_signature(message, certificate, signed, false)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_signature(message, certificate, signed, true)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            keys::schemes()
        }
    };
}

impl ClientCertVerifier for Verifier {
    fn offer_client_auth(&self) -> bool {
        self.options.authorities.is_some()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(certificate, others, None).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _stapled_status: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // Members that make their own certificates have nothing to know each other by.
        if self.options.self_signed.is_none() || self.options.authorities.is_some() {
            self.verify(certificate, others, Some(&host.to_str()))?;
        }
        Ok(ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl fmt::Debug for Verifier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.options.fmt(formatter)
    }
}

#[derive(thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

/// rustls shows it in this form.
impl fmt::Debug for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
