//! The signatures of RFC 7518 and RFC 8037, by OpenSSL.

use anyhow::{Context, Result, bail, ensure};
use openssl::bn::BigNum;
use openssl::ecdsa::EcdsaSig;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkey::{Id, PKey, Private, Public};
use openssl::rsa::{Padding, Rsa};
use openssl::sign::{RsaPssSaltlen, Signer, Verifier};
use openssl::x509::X509;
use subtle::ConstantTimeEq;

#[derive(Clone, Copy, PartialEq)]
enum Scheme {
    Hmac,
    Rsa,
    RsaPss,
    /// A signature is two numbers, each as wide as the curve.
    Ecdsa {
        bits: u32,
    },
    Ed25519,
}

pub(super) struct Key {
    scheme: Scheme,
    digest: MessageDigest,
    /// Without it, tokens can only be checked.
    private: Option<PKey<Private>>,
    /// `None` for HMAC.
    public: Option<PKey<Public>>,
}

fn parse_method(method: &str) -> Option<(Scheme, MessageDigest)> {
    let (family, size) = method.split_at_checked(2)?;
    let (digest, bits) = match size {
        "256" => (MessageDigest::sha256(), 256),
        "384" => (MessageDigest::sha384(), 384),
        "512" => (MessageDigest::sha512(), 521),
        _ => return (method == "EdDSA").then(|| (Scheme::Ed25519, MessageDigest::null())),
    };
    let schemes = [("HS", Scheme::Hmac), ("RS", Scheme::Rsa), ("PS", Scheme::RsaPss), ("ES", Scheme::Ecdsa { bits })];
    schemes.into_iter().find(|(name, _)| *name == family).map(|(_, scheme)| (scheme, digest))
}

/// etcd takes a key in either form, or a certificate.
fn parse_public(pem: &[u8]) -> Result<PKey<Public>, ErrorStack> {
    PKey::public_key_from_pem(pem)
        .or_else(|_| X509::from_pem(pem)?.public_key())
        .or_else(|_| PKey::from_rsa(Rsa::public_key_from_pem_pkcs1(pem)?))
}

impl Key {
    /// The keys are PEM, but for HMAC, whose secret is all of `private`.
    pub fn new(method: &str, private: Option<&[u8]>, public: Option<&[u8]>) -> Result<Self> {
        let Some((scheme, digest)) = parse_method(method) else {
            bail!("sign-method must be EdDSA, or HS, RS, PS or ES followed by 256, 384 or 512, not {method:?}");
        };
        if scheme == Scheme::Hmac {
            let secret = private.filter(|secret| !secret.is_empty()).context("priv-key must hold the secret")?;
            return Ok(Self { scheme, digest, private: Some(PKey::hmac(secret)?), public: None });
        }
        // With no passphrase given, OpenSSL would ask the terminal for one.
        let private = private.map(|pem| PKey::private_key_from_pem_passphrase(pem, b""));
        let private = private.transpose().context("priv-key holds no unencrypted private key in PEM")?;
        let public = match (public, &private) {
            (Some(pem), _) => parse_public(pem).context("pub-key holds no public key or certificate in PEM")?,
            (None, Some(private)) => PKey::public_key_from_der(&private.public_key_to_der()?)?,
            (None, None) => bail!("priv-key or pub-key is needed"),
        };
        ensure!(private.as_ref().is_none_or(|private| private.public_eq(&public)), "pub-key does not match priv-key");
        let fits = match scheme {
            Scheme::Ecdsa { bits } => public.id() == Id::EC && public.bits() == bits,
            Scheme::Ed25519 => public.id() == Id::ED25519,
            _ => public.id() == Id::RSA,
        };
        ensure!(fits, "the key is not one for {method}");
        Ok(Self { scheme, digest, private, public: Some(public) })
    }

    /// `None` if there is no private key.
    pub fn sign(&self, message: &[u8]) -> Option<Result<Vec<u8>, ErrorStack>> {
        self.private.as_ref().map(|private| {
            let mut signer = match self.scheme {
                Scheme::Ed25519 => Signer::new_without_digest(private)?,
                _ => Signer::new(self.digest, private)?,
            };
            if self.scheme == Scheme::RsaPss {
                signer.set_rsa_padding(Padding::PKCS1_PSS)?;
                signer.set_rsa_pss_saltlen(RsaPssSaltlen::DIGEST_LENGTH)?;
            }
            let signature = signer.sign_oneshot_to_vec(message)?;
            let Scheme::Ecdsa { bits } = self.scheme else { return Ok(signature) };
            let (pair, width) = (EcdsaSig::from_der(&signature)?, bits.div_ceil(8) as i32);
            Ok([pair.r().to_vec_padded(width)?, pair.s().to_vec_padded(width)?].concat())
        })
    }

    pub fn verify(&self, message: &[u8], signature: &[u8]) -> Result<bool, ErrorStack> {
        let Some(public) = &self.public else {
            return Ok(self.sign(message).transpose()?.is_some_and(|right| right.ct_eq(signature).into()));
        };
        let mut verifier = match self.scheme {
            Scheme::Ed25519 => Verifier::new_without_digest(public)?,
            _ => Verifier::new(self.digest, public)?,
        };
        if self.scheme == Scheme::RsaPss {
            verifier.set_rsa_padding(Padding::PKCS1_PSS)?;
        }
        let Scheme::Ecdsa { bits } = self.scheme else { return verifier.verify_oneshot(signature, message) };
        let width = bits.div_ceil(8) as usize;
        let Some((r, s)) = signature.split_at_checked(width).filter(|(_, s)| s.len() == width) else {
            return Ok(false);
        };
        let pair = EcdsaSig::from_private_components(BigNum::from_slice(r)?, BigNum::from_slice(s)?)?;
        verifier.verify_oneshot(&pair.to_der()?, message)
    }
}
