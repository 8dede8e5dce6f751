//! TLS settings that follow their files, so that renewed certificates need no restart.
//!
//! rustls runs the protocol. OpenSSL reads the keys and verifies the certificates, because rustls's own verifier
//! refuses many that etcd's users have: version 1, P-521, or one certificate that is its own authority.

mod certificate;
mod keys;
mod self_signed;
mod verifier;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::server::NoServerSessionStorage;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, CommonState, ServerConfig, SupportedProtocolVersion};

pub use self::certificate::Certificate;
use self::verifier::Verifier;
use crate::config::{KeyPairFiles, TlsOptions, TlsVersion};

/// A proxy that offers both may go on to send gRPC, and HTTP/2 serves the gateway and the pages too.
pub const CLIENT_PROTOCOLS: &[&[u8]] = &[b"h2", b"http/1.1"];
pub const METRICS_PROTOCOLS: &[&[u8]] = &[b"http/1.1"];

pub struct Tls {
    options: TlsOptions,
    protocols: &'static [&'static [u8]],
    /// The files as last seen, whether or not they were usable.
    seen: Mutex<Vec<Option<Vec<u8>>>>,
    configs: Mutex<Configs>,
}

struct Configs {
    accepting: Option<Arc<ServerConfig>>,
    dialing: Arc<ClientConfig>,
    expiries: Vec<(String, i64)>,
    verifier: Arc<Verifier>,
}

impl Tls {
    /// First makes the node's own certificate, if it is to have one.
    pub fn load(options: TlsOptions, protocols: &'static [&'static [u8]]) -> anyhow::Result<Arc<Self>> {
        if let Some((wanted, files)) = options.self_signed.as_ref().zip(options.accepting.as_ref()) {
            self_signed::provide(wanted, files).with_context(|| format!("can't make {:?}", files.certificate))?;
        }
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
        let certificate = self.options.accepting.as_ref().map(|files| files.certificate.to_string_lossy());
        match configs(&self.options, self.protocols) {
            Ok(configs) => {
                *self.configs.lock() = configs;
                tracing::info!(certificate = certificate.as_deref(), "loaded the changed TLS files");
            }
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "the changed TLS files are unusable; keeping the old")
            }
        }
    }

    pub fn accepting(&self) -> Arc<ServerConfig> {
        self.configs.lock().accepting.clone().expect("the configuration has a certificate for every secure listener")
    }

    pub fn dialing(&self) -> Arc<ClientConfig> {
        self.configs.lock().dialing.clone()
    }

    /// For each file of certificates in force, when it stops working, in seconds since 1970.
    pub fn expiries(&self) -> Vec<(String, i64)> {
        self.configs.lock().expiries.clone()
    }

    /// What a connection has presented that a later list could revoke.
    pub fn revocable(&self, connection: &CommonState) -> anyhow::Result<Vec<Certificate>> {
        let presented = connection.peer_certificates().filter(|_| self.options.revocations.is_some());
        presented.unwrap_or_default().iter().map(|der| Certificate::from_der(der)).collect()
    }

    pub fn revokes(&self, presented: &Certificate) -> bool {
        self.configs.lock().verifier.revokes(&presented.x509)
    }

    /// The certificate that an accepted connection was admitted with, if it has one.
    pub fn admit(&self, connection: &CommonState) -> anyhow::Result<Option<Certificate>> {
        connection.peer_certificates().and_then(<[_]>::first).map(|der| Certificate::from_der(der)).transpose()
    }
}

/// For a client of this program, which then takes the same certificates as a node does. It trusts the authorities in
/// the PEM file `ca`, and presents the `(certificate, key)` in `identity`'s.
pub fn client_tls_config(ca: &Path, identity: Option<(&Path, &Path)>) -> anyhow::Result<Arc<ClientConfig>> {
    let options = TlsOptions {
        accepting: None,
        dialing: identity.map(|(certificate, key)| KeyPairFiles { certificate: certificate.into(), key: key.into() }),
        self_signed: None,
        authorities: Some(ca.into()),
        revocations: None,
        allowed_names: Vec::new(),
        allowed_hosts: Vec::new(),
        cipher_suites: Vec::new(),
        versions: TlsVersion::Tls12..=TlsVersion::Tls13,
    };
    Ok(configs(&options, &[])?.dialing)
}

fn contents(options: &TlsOptions) -> Vec<Option<Vec<u8>>> {
    let pairs = options.accepting.iter().chain(&options.dialing).flat_map(|pair| [&pair.certificate, &pair.key]);
    pairs.chain(&options.authorities).chain(&options.revocations).map(|path| fs::read(path).ok()).collect()
}

fn configs(options: &TlsOptions, protocols: &[&[u8]]) -> anyhow::Result<Configs> {
    let provider = Arc::new(provider(&options.cipher_suites));
    let versions = versions(options, &provider)?;
    let verifier = Arc::new(Verifier::new(options)?);
    let mut expiries = Vec::new();
    let mut key_pair = |files: &KeyPairFiles| {
        let chain = Certificate::read_all(&files.certificate)?;
        expiries.extend(chain.iter().map(Certificate::expiry).min().map(|end| (files.certificate.clone(), end)));
        keys::key_pair(&chain, files)
    };

    let builder = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(verifier.clone());
    let mut dialing = match &options.dialing {
        Some(files) => builder.with_client_cert_resolver(key_pair(files)?),
        None => builder.with_no_client_auth(),
    };
    // A resumed session skips the verifier and earns a new ticket, so it could outlive its certificate for ever.
    dialing.resumption = Resumption::disabled();
    let builder = ServerConfig::builder_with_provider(provider).with_protocol_versions(&versions)?;
    let builder = builder.with_client_cert_verifier(verifier.clone());
    let accepting = options.accepting.as_ref().map(key_pair).transpose()?.map(|pair| {
        let mut config = builder.with_cert_resolver(pair);
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        if options.authorities.is_some() {
            config.session_storage = Arc::new(NoServerSessionStorage {});
        }
        Arc::new(config)
    });
    expiries.extend(options.authorities.clone().zip(verifier.expiry()));
    let expiries = expiries.into_iter().map(|(path, end)| (path.to_string_lossy().into_owned(), end)).collect();
    Ok(Configs { accepting, dialing: Arc::new(dialing), expiries, verifier })
}

/// As in etcd, the list chooses among the suites of TLS 1.2. It may name weak ones too, which are never offered.
fn provider(suites: &[String]) -> CryptoProvider {
    let mut provider = Arc::unwrap_or_clone(crate::client::crypto_provider());
    if !suites.is_empty() {
        // Go also knows the ChaCha20 suites by their names without the hash.
        let is_listed = |name: &str| suites.iter().any(|listed| name == listed || name == format!("{listed}_SHA256"));
        provider.cipher_suites.retain(|suite| suite.tls13().is_some() || suite.suite().as_str().is_some_and(is_listed));
    }
    provider
}

fn versions(options: &TlsOptions, provider: &CryptoProvider) -> anyhow::Result<Vec<&'static SupportedProtocolVersion>> {
    const NO_SUITE: &str =
        "--cipher-suites names no supported suite of TLS 1.2, which are ECDHE with AES-GCM or ChaCha20-Poly1305";
    let mut versions = vec![(TlsVersion::Tls12, &TLS12), (TlsVersion::Tls13, &TLS13)];
    versions.retain(|(name, _)| options.versions.contains(name));
    if options.versions.contains(&TlsVersion::Tls12)
        && provider.cipher_suites.iter().all(|suite| suite.tls13().is_some())
    {
        versions.remove(0);
        ensure!(!versions.is_empty(), NO_SUITE);
        tracing::warn!("{NO_SUITE}, so only TLS 1.3 is offered");
    }
    Ok(versions.into_iter().map(|(_, version)| version).collect())
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, HandshakeKind, ServerConnection};

    use super::*;
    use crate::config::SelfSigned;

    fn pass(from: &mut Connection, to: &mut Connection) {
        let mut bytes = Vec::new();
        while from.wants_write() {
            from.write_tls(&mut bytes).unwrap();
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            to.read_tls(&mut rest).unwrap();
            to.process_new_packets().unwrap();
        }
    }

    fn second_handshake(dialing: &Arc<ClientConfig>, accepting: &Arc<ServerConfig>) -> Option<HandshakeKind> {
        let handshake = || {
            let mut client = ClientConnection::new(dialing.clone(), "localhost".try_into().unwrap()).unwrap().into();
            let mut server = ServerConnection::new(accepting.clone()).unwrap().into();
            for _ in 0..3 {
                pass(&mut client, &mut server);
                pass(&mut server, &mut client);
            }
            server.handshake_kind()
        };
        handshake();
        handshake()
    }

    #[test]
    fn no_session_is_resumed_in_place_of_verifying_a_certificate() {
        let directory = tempfile::tempdir().unwrap();
        let files = KeyPairFiles { certificate: directory.path().join("cert"), key: directory.path().join("key") };
        for version in [TlsVersion::Tls12, TlsVersion::Tls13] {
            let options = TlsOptions {
                accepting: Some(files.clone()),
                dialing: Some(files.clone()),
                self_signed: Some(SelfSigned { hosts: vec!["localhost".into()], years: 1 }),
                authorities: Some(files.certificate.clone()),
                revocations: None,
                allowed_names: Vec::new(),
                allowed_hosts: Vec::new(),
                cipher_suites: Vec::new(),
                versions: version..=version,
            };
            let open = Tls::load(TlsOptions { authorities: None, ..options.clone() }, &[]).unwrap();
            let guarded = Tls::load(options, &[]).unwrap();
            let eager = || {
                let mut config = ClientConfig::clone(&guarded.dialing());
                config.resumption = Resumption::default();
                Arc::new(config)
            };
            assert_eq!(second_handshake(&eager(), &open.accepting()), Some(HandshakeKind::Resumed));
            assert_eq!(second_handshake(&eager(), &guarded.accepting()), Some(HandshakeKind::Full));
            assert_eq!(second_handshake(&guarded.dialing(), &open.accepting()), Some(HandshakeKind::Full));
        }
    }
}
