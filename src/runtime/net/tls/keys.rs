//! The signatures of a handshake, made and checked by OpenSSL.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, ensure};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkey::{HasPublic, Id, PKey, PKeyRef, Private, Public};
use openssl::rsa::Padding;
use openssl::sign::{self, RsaPssSaltlen};
use rustls::sign::{CertifiedKey, Signer, SigningKey, SingleCertAndKey};
use rustls::{SignatureAlgorithm, SignatureScheme};

use super::Certificate;
use crate::config::KeyPairFiles;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Ed25519,
    /// With the size of the curve that TLS 1.3 ties to it.
    Ecdsa(u32),
    RsaPss,
    /// Only for TLS 1.2.
    RsaPkcs1,
}

#[derive(Debug)]
struct Scheme(SignatureScheme, Kind, Option<fn() -> MessageDigest>);

/// In order of preference.
static SCHEMES: [Scheme; 10] = [
    Scheme(SignatureScheme::ED25519, Kind::Ed25519, None),
    Scheme(SignatureScheme::ECDSA_NISTP256_SHA256, Kind::Ecdsa(256), Some(MessageDigest::sha256)),
    Scheme(SignatureScheme::ECDSA_NISTP384_SHA384, Kind::Ecdsa(384), Some(MessageDigest::sha384)),
    Scheme(SignatureScheme::ECDSA_NISTP521_SHA512, Kind::Ecdsa(521), Some(MessageDigest::sha512)),
    Scheme(SignatureScheme::RSA_PSS_SHA256, Kind::RsaPss, Some(MessageDigest::sha256)),
    Scheme(SignatureScheme::RSA_PSS_SHA384, Kind::RsaPss, Some(MessageDigest::sha384)),
    Scheme(SignatureScheme::RSA_PSS_SHA512, Kind::RsaPss, Some(MessageDigest::sha512)),
    Scheme(SignatureScheme::RSA_PKCS1_SHA256, Kind::RsaPkcs1, Some(MessageDigest::sha256)),
    Scheme(SignatureScheme::RSA_PKCS1_SHA384, Kind::RsaPkcs1, Some(MessageDigest::sha384)),
    Scheme(SignatureScheme::RSA_PKCS1_SHA512, Kind::RsaPkcs1, Some(MessageDigest::sha512)),
];

impl Kind {
    fn suits(self, key: &PKeyRef<impl HasPublic>) -> bool {
        match self {
            Self::Ed25519 => key.id() == Id::ED25519,
            Self::Ecdsa(bits) => key.id() == Id::EC && key.bits() == bits,
            Self::RsaPss | Self::RsaPkcs1 => key.id() == Id::RSA,
        }
    }
}

pub(super) fn schemes() -> Vec<SignatureScheme> {
    SCHEMES.iter().map(|scheme| scheme.0).collect()
}

/// True if the holder of `key` signed `message`, in a way that the version of TLS allows.
pub(super) fn is_signed(
    key: &PKeyRef<Public>,
    message: &[u8],
    (scheme, signature): (SignatureScheme, &[u8]),
    is_tls13: bool,
) -> Result<bool, ErrorStack> {
    let is_allowed = |kind: Kind| match kind {
        Kind::Ecdsa(_) if !is_tls13 => key.id() == Id::EC,
        Kind::RsaPkcs1 if is_tls13 => false,
        _ => kind.suits(key),
    };
    let Some(Scheme(_, kind, digest)) = SCHEMES.iter().find(|known| known.0 == scheme && is_allowed(known.1)) else {
        return Ok(false);
    };
    let mut verifier =
        digest.map_or_else(|| sign::Verifier::new_without_digest(key), |digest| sign::Verifier::new(digest(), key))?;
    if *kind == Kind::RsaPss {
        verifier.set_rsa_padding(Padding::PKCS1_PSS)?;
        verifier.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
    }
    verifier.verify_oneshot(signature, message)
}

/// `chain` is what `files.certificate` holds.
pub(super) fn key_pair(chain: &[Certificate], files: &KeyPairFiles) -> anyhow::Result<Arc<SingleCertAndKey>> {
    let KeyPairFiles { certificate, key: path } = files;
    // With no passphrase at all, OpenSSL would ask for one on the terminal.
    let read = || anyhow::Ok(PKey::private_key_from_pem_passphrase(&fs::read(path)?, b"")?);
    let key = read().with_context(|| format!("can't read an unencrypted PEM key from {path:?}"))?;
    ensure!(
        chain[0].x509.public_key()?.public_eq(&key),
        "{path:?} is not the key of the first certificate in {certificate:?}"
    );
    ensure!(
        SCHEMES.iter().any(|scheme| scheme.1.suits(&key)),
        "{path:?} is not a key of RSA, Ed25519, or ECDSA on P-256, P-384 or P-521"
    );
    let chain = chain.iter().map(|link| link.x509.to_der().map(Into::into)).collect::<Result<_, _>>()?;
    Ok(Arc::new(CertifiedKey::new(chain, Arc::new(Key(key))).into()))
}

#[derive(Debug)]
struct Key(PKey<Private>);

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let scheme = SCHEMES.iter().find(|scheme| offered.contains(&scheme.0) && scheme.1.suits(&self.0))?;
        Some(Box::new(KeyInUse(self.0.clone(), scheme)))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        match self.0.id() {
            Id::RSA => SignatureAlgorithm::RSA,
            Id::EC => SignatureAlgorithm::ECDSA,
            _ => SignatureAlgorithm::ED25519,
        }
    }
}

#[derive(Debug)]
struct KeyInUse(PKey<Private>, &'static Scheme);

impl Signer for KeyInUse {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let Self(key, Scheme(_, kind, digest)) = self;
        let sign = || {
            let mut signer = digest
                .map_or_else(|| sign::Signer::new_without_digest(key), |digest| sign::Signer::new(digest(), key))?;
            if *kind == Kind::RsaPss {
                signer.set_rsa_padding(Padding::PKCS1_PSS)?;
                signer.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
            }
            signer.sign_oneshot_to_vec(message)
        };
        sign().map_err(|error| rustls::Error::General(error.to_string()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.1.0
    }
}

#[cfg(test)]
mod tests {
    use openssl::ec::{EcGroup, EcKey};
    use openssl::nid::Nid;
    use openssl::rsa::Rsa;

    use super::*;

    #[test]
    fn a_signature_holds_only_for_its_key_its_message_and_its_scheme() {
        let curves = [Nid::X9_62_PRIME256V1, Nid::SECP384R1, Nid::SECP521R1];
        let curves = curves.map(|curve| PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(curve)?)?));
        let others = [PKey::generate_ed25519(), PKey::generate_ed25519(), PKey::from_rsa(Rsa::generate(2048).unwrap())];
        let keys: Vec<_> = curves.into_iter().chain(others).map(Result::unwrap).collect();
        for Scheme(scheme, kind, _) in &SCHEMES {
            let owner = keys.iter().position(|key| kind.suits(key)).unwrap();
            let signature = Key(keys[owner].clone()).choose_scheme(&[*scheme]).unwrap().sign(b"hello").unwrap();
            for (index, key) in keys.iter().enumerate() {
                let public = PKey::public_key_from_der(&key.public_key_to_der().unwrap()).unwrap();
                let holds = |message: &[u8], claimed, is_tls13| {
                    is_signed(&public, message, (claimed, &signature), is_tls13).unwrap_or(false)
                };
                assert_eq!(holds(b"hello", *scheme, true), index == owner && *kind != Kind::RsaPkcs1);
                assert!(!holds(b"other", *scheme, false));
                for claimed in schemes() {
                    assert_eq!(holds(b"hello", claimed, false), index == owner && claimed == *scheme);
                }
            }
        }
    }
}
