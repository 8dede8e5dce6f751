//! Certificate authorities and certificates, made for one test.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use super::{Node, scratch};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: TempDir,
}

/// A certificate's and its key's PEM files.
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut fields = fields(name, &[]);
        fields.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(fields, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, directory: scratch() };
        fs::write(authority.certificate(), authority.issuer.pem()).unwrap();
        authority
    }

    pub fn certificate(&self) -> PathBuf {
        self.directory.path().join("authority.pem")
    }

    pub fn issue(&self, common_name: &str, hosts: &[&str]) -> Identity {
        let key = KeyPair::generate().unwrap();
        let path = self.directory.path().join(fastrand::u64(..).to_string());
        let identity = Identity { certificate: path.with_extension("crt"), key: path.with_extension("key") };
        fs::write(&identity.certificate, fields(common_name, hosts).signed_by(&key, &self.issuer).unwrap().pem())
            .unwrap();
        fs::write(&identity.key, key.serialize_pem()).unwrap();
        identity
    }

    /// A certificate for the node's address, and for the one that its connections come from.
    pub fn issue_for(&self, node: &Node) -> Identity {
        self.issue(&node.name, &[&node.host.to_string(), "127.0.0.1"])
    }

    /// Makes the node require certificates of this authority from clients and peers, and show them `identity`.
    pub fn secure(&self, node: &mut Node, identity: &Identity) {
        node.scheme = "https";
        for side in ["", "peer-"] {
            let files = [("cert", &identity.certificate), ("key", &identity.key), ("trusted-ca", &self.certificate())];
            node.flags.extend(files.map(|(kind, path)| format!("--{side}{kind}-file={}", path.display())));
            node.flags.push(format!("--{side}client-cert-auth"));
        }
    }

    /// For a client that trusts this authority.
    pub fn client_tls(&self, identity: Option<&Identity>) -> Arc<rustls::ClientConfig> {
        let identity = identity.map(|identity| (&*identity.certificate, &*identity.key));
        flotilla::client::tls_config(&self.certificate(), identity).unwrap()
    }
}

fn fields(common_name: &str, hosts: &[&str]) -> CertificateParams {
    let mut fields = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
    fields.distinguished_name.push(DnType::CommonName, common_name);
    fields
}
