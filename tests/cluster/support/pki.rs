//! Certificate authorities and certificates, made for one test.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType, IsCa, KeyIdMethod,
    KeyPair, RevokedCertParams,
};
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
    serial: u64,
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
        let serial = fastrand::u64(1 << 62..1 << 63);
        let mut fields = fields(common_name, hosts);
        fields.serial_number = Some(serial.into());
        let path = self.directory.path().join(serial.to_string());
        let identity = Identity { certificate: path.with_extension("crt"), key: path.with_extension("key"), serial };
        fs::write(&identity.certificate, fields.signed_by(&key, &self.issuer).unwrap().pem()).unwrap();
        fs::write(&identity.key, key.serialize_pem()).unwrap();
        identity
    }

    /// A PEM file that revokes this one certificate.
    pub fn revoke(&self, identity: &Identity) -> PathBuf {
        let (past, future) = (rcgen::date_time_ymd(2020, 1, 1), rcgen::date_time_ymd(4000, 1, 1));
        let serial_number = identity.serial.into();
        let revoked =
            RevokedCertParams { serial_number, revocation_time: past, reason_code: None, invalidity_date: None };
        let list = CertificateRevocationListParams {
            this_update: past,
            next_update: future,
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![revoked],
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let path = identity.certificate.with_extension("crl");
        fs::write(&path, list.signed_by(&self.issuer).unwrap().pem().unwrap()).unwrap();
        path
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
