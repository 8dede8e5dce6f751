//! TLS settings that follow their files, so that renewed certificates need no restart.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, CommonState, RootCertStore, ServerConfig};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use crate::config::{KeyPairFiles, TlsOptions, TlsVersion};

/// gRPC clients offer only `h2`. A client that offers both wants the JSON gateway or a page, which HTTP/1.1 serves.
pub const CLIENT_PROTOCOLS: &[&[u8]] = &[b"http/1.1", b"h2"];

pub struct Tls {
    options: TlsOptions,
    protocols: &'static [&'static [u8]],
    /// The files as last seen, whether or not they were usable.
    seen: Mutex<Vec<Option<Vec<u8>>>>,
    configs: Mutex<Configs>,
}

struct Configs {
    accepting: Arc<ServerConfig>,
    dialing: Option<Arc<ClientConfig>>,
}

impl Tls {
    pub fn load(options: TlsOptions, protocols: &'static [&'static [u8]]) -> anyhow::Result<Arc<Self>> {
        let seen = Mutex::new(contents(&options));
        let configs = Mutex::new(configs(&options, protocols)?);
        Ok(Arc::new(Self { options, protocols, seen, configs }))
    }

    /// Reads the files, so it blocks. Files that are half renewed leave the old settings in force.
    pub fn refresh(&self) {
        let contents = contents(&self.options);
        if std::mem::replace(&mut *self.seen.lock(), contents.clone()) == contents {
            return;
        }
        let certificate = &*self.options.accepting.certificate.to_string_lossy();
        match configs(&self.options, self.protocols) {
            Ok(configs) => {
                *self.configs.lock() = configs;
                tracing::info!(certificate, "loaded the changed TLS files");
            }
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "the changed TLS files are unusable; keeping the old")
            }
        }
    }

    pub fn accepting(&self) -> Arc<ServerConfig> {
        self.configs.lock().accepting.clone()
    }

    /// `None` without authorities to verify the other end by.
    pub fn dialing(&self) -> Option<Arc<ClientConfig>> {
        self.configs.lock().dialing.clone()
    }

    /// The certificate of a finished handshake, if it has one. An error if the operator's lists don't allow it.
    pub fn admit(&self, connection: &CommonState) -> anyhow::Result<Option<Certificate>> {
        let Some([der, ..]) = connection.peer_certificates() else { return Ok(None) };
        let certificate = Certificate::parse(der.clone()).context("the certificate can't be read")?;
        let TlsOptions { allowed_names, allowed_hosts, .. } = &self.options;
        let name = &certificate.common_name;
        ensure!(allowed_names.is_empty() || allowed_names.contains(name), "the common name {name:?} is not allowed");
        ensure!(
            allowed_hosts.is_empty() || allowed_hosts.iter().any(|host| certificate.is_valid_for(host)),
            "the certificate of {name:?} is not valid for an allowed host"
        );
        Ok(Some(certificate))
    }
}

/// A certificate whose chain has been verified.
pub struct Certificate {
    der: CertificateDer<'static>,
    /// Empty if it has none.
    pub common_name: String,
    /// `None` if it names no host at all, by address or otherwise.
    pub dns_names: Option<Vec<String>>,
}

impl Certificate {
    fn parse(der: CertificateDer<'static>) -> anyhow::Result<Self> {
        let fields = x509_cert::Certificate::from_der(&der).map_err(anyhow::Error::msg)?.tbs_certificate;
        let mut attributes = fields.subject.0.iter().flat_map(|set| set.0.iter());
        let common_name =
            attributes.rfind(|attribute| attribute.oid == COMMON_NAME).map(|name| name.value.value().to_vec());
        let dns_names =
            fields.get::<SubjectAltName>().map_err(anyhow::Error::msg)?.map(|(_, SubjectAltName(names))| {
                let names = names.into_iter();
                names
                    .filter_map(
                        |name| if let GeneralName::DnsName(name) = name { Some(name.to_string()) } else { None },
                    )
                    .collect()
            });
        Ok(Self { der, common_name: String::from_utf8(common_name.unwrap_or_default())?, dns_names })
    }

    pub fn is_valid_for(&self, host: &str) -> bool {
        let parsed = ParsedCertificate::try_from(&self.der).ok().zip(ServerName::try_from(host).ok());
        parsed.is_some_and(|(certificate, host)| verify_server_name(&certificate, &host).is_ok())
    }
}

fn contents(options: &TlsOptions) -> Vec<Option<Vec<u8>>> {
    let pairs = [&options.accepting, &options.dialing].into_iter().flat_map(|pair| [&pair.certificate, &pair.key]);
    pairs.chain(&options.authorities).chain(&options.revocations).map(|path| fs::read(path).ok()).collect()
}

fn configs(options: &TlsOptions, protocols: &[&[u8]]) -> anyhow::Result<Configs> {
    let provider = Arc::new(provider(&options.cipher_suites)?);
    let versions = [(TlsVersion::Tls12, &TLS12), (TlsVersion::Tls13, &TLS13)].into_iter();
    let versions: Vec<_> =
        versions.filter_map(|(name, version)| options.versions.contains(&name).then_some(version)).collect();
    let (mut verifier, mut dialing) = (WebPkiClientVerifier::no_client_auth(), None);
    if let Some(path) = &options.authorities {
        let (roots, revoked) = (roots(path)?, revocations(&options.revocations)?);
        // A list revokes some certificates of one authority, and says nothing of any others.
        let of_clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        verifier = of_clients.with_crls(revoked.clone()).allow_unknown_revocation_status().build()?;
        let of_servers = WebPkiServerVerifier::builder_with_provider(roots, provider.clone());
        let of_servers = of_servers.with_crls(revoked).allow_unknown_revocation_status().build()?;
        let builder = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions)?;
        let builder = builder.with_webpki_verifier(of_servers);
        dialing =
            Some(Arc::new(with_key_pair(&options.dialing, |chain, key| builder.with_client_auth_cert(chain, key))?));
    }
    let builder = ServerConfig::builder_with_provider(provider).with_protocol_versions(&versions)?;
    let builder = builder.with_client_cert_verifier(verifier);
    let mut accepting = with_key_pair(&options.accepting, |chain, key| builder.with_single_cert(chain, key))?;
    accepting.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    Ok(Configs { accepting: Arc::new(accepting), dialing })
}

/// As in etcd, the list chooses among the suites of TLS 1.2. It may name weak ones too, which are never offered.
fn provider(suites: &[String]) -> anyhow::Result<CryptoProvider> {
    let mut provider = Arc::unwrap_or_clone(crate::client::crypto_provider());
    if !suites.is_empty() {
        // Go also knows the ChaCha20 suites by their names without the hash.
        let is_listed = |name: &str| suites.iter().any(|listed| name == listed || name == format!("{listed}_SHA256"));
        provider.cipher_suites.retain(|suite| suite.tls13().is_some() || suite.suite().as_str().is_some_and(is_listed));
        ensure!(
            provider.cipher_suites.iter().any(|suite| suite.tls13().is_none()),
            "--cipher-suites names no supported suite of TLS 1.2: those are ECDHE with AES-GCM or ChaCha20-Poly1305"
        );
    }
    Ok(provider)
}

fn with_key_pair<T>(
    files: &KeyPairFiles,
    build: impl FnOnce(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) -> Result<T, rustls::Error>,
) -> anyhow::Result<T> {
    let KeyPairFiles { certificate, key } = files;
    let private =
        PrivateKeyDer::from_pem_file(key).with_context(|| format!("can't read an unencrypted PEM key from {key:?}"))?;
    build(certificates(certificate)?, private)
        .with_context(|| format!("can't use {certificate:?} with the key {key:?}"))
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.with_context(|| format!("can't read certificates from {path:?}"))?;
    ensure!(!all.is_empty(), "{path:?} holds no PEM certificate");
    Ok(all)
}

fn roots(path: &Path) -> anyhow::Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots.add(certificate).with_context(|| format!("{path:?} holds a certificate that can't be trusted"))?;
    }
    Ok(Arc::new(roots))
}

/// etcd reads a list as DER, and most tools write it as PEM.
fn revocations(path: &Option<PathBuf>) -> anyhow::Result<Vec<CertificateRevocationListDer<'static>>> {
    let Some(path) = path else { return Ok(Vec::new()) };
    let bytes = fs::read(path).with_context(|| format!("can't read {path:?}"))?;
    let lists: Vec<_> = CertificateRevocationListDer::pem_slice_iter(&bytes).collect::<Result<_, _>>()?;
    Ok(if lists.is_empty() { vec![bytes.into()] } else { lists })
}
