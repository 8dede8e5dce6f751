use openssl::ec::{EcGroup, EcKey};
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use serde_json::json;

use super::*;
use crate::api::{AuthRequest, Password};

const NOW: u64 = 1_800_000_000;

fn jwt(method: &str, private: Option<&[u8]>, public: Option<&[u8]>) -> Result<Jwt> {
    Ok(Jwt {
        method: method.into(),
        key: Key::new(method, private, public)?,
        ttl: Duration::from_secs(60),
        unknown_options: Vec::new(),
    })
}

fn curve(name: Nid) -> PKey<Private> {
    PKey::from_ec_key(EcKey::generate(&EcGroup::from_curve_name(name).unwrap()).unwrap()).unwrap()
}

fn change(auth: &mut AuthState, request: AuthRequest) {
    auth.apply(&auth.evaluate(&request, [7; 32]).unwrap());
}

fn enabled() -> AuthState {
    let mut auth = AuthState::default();
    change(&mut auth, AuthRequest::UserAdd { user: "root".into(), password: Password::None });
    change(&mut auth, AuthRequest::UserGrantRole { user: "root".into(), role: "root".into() });
    change(&mut auth, AuthRequest::Enable);
    auth
}

fn admits(jwt: &Jwt, auth: &AuthState, text: &str, at: u64) -> bool {
    let token = jwt.verify(text.as_bytes(), at).and_then(|claims| claims.engine_token(|| auth.clone()));
    token.is_some_and(|token| auth.authorize_root(&Caller::Token(token), at).is_ok())
}

#[test]
fn every_method_signs_what_its_public_key_alone_accepts_until_the_expiry() {
    let (auth, rsa) = (enabled(), PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap());
    for (method, key) in [
        ("RS256", rsa.clone()),
        ("PS384", rsa),
        ("ES256", curve(Nid::X9_62_PRIME256V1)),
        ("ES512", curve(Nid::SECP521R1)),
        ("EdDSA", PKey::generate_ed25519().unwrap()),
    ] {
        let signer = jwt(method, Some(&key.private_key_to_pem_pkcs8().unwrap()), None).unwrap();
        let checker = jwt(method, None, Some(&key.public_key_to_pem().unwrap())).unwrap();
        let Secret(text) = signer.issue(&auth, "root", NOW).unwrap();
        assert_eq!([NOW + 60, NOW + 61].map(|at| admits(&checker, &auth, &text, at)), [true, false], "{method}");
        let later = signer.issue(&auth, "root", NOW + 1).unwrap().0;
        let mixed = format!("{}.{}", later.rsplit_once('.').unwrap().0, text.rsplit_once('.').unwrap().1);
        for wrong in [&mixed, &text[..text.len() - 4], text.trim_end_matches(|letter| letter != '.')] {
            assert!(!admits(&checker, &auth, wrong, NOW), "{method}");
        }
        assert_eq!(checker.issue(&auth, "root", NOW), Err(Error::VerifyOnlyKey));
    }
}

#[test]
fn a_token_from_elsewhere_ends_with_any_change_and_a_members_own_with_its_password() {
    let (mut auth, jwt) = (enabled(), jwt("HS256", Some(b"secret"), None).unwrap());
    let own = jwt.issue(&auth, "root", NOW).unwrap().0;
    let foreign = jwt.sign(&json!({ "username": "root", "revision": auth.revision(), "nbf": NOW })).unwrap().0;
    assert!(!admits(&jwt, &auth, &foreign, NOW - 1));
    let admitted = |auth: &AuthState| [&own, &foreign].map(|text| admits(&jwt, auth, text, NOW));
    assert_eq!(admitted(&auth), [true, true]);
    change(&mut auth, AuthRequest::RoleAdd { role: "other".into() });
    assert_eq!(admitted(&auth), [true, false]);
    change(&mut auth, AuthRequest::UserChangePassword { user: "root".into(), password: Password::None });
    assert_eq!(admitted(&auth), [false, false]);
}

#[test]
fn a_bad_option_is_named() {
    let refusal = |text| format!("{:#}", Jwt::from_option(text, |_| Ok(TTL_DEFAULT)).unwrap_err());
    for (text, words) in [
        ("opaque", "`simple` or `jwt`"),
        ("jwt,ttl", "NAME=VALUE"),
        ("jwt,ttl=1s,ttl=2s", "twice"),
        ("jwt,sign-method=none", "sign-method must be"),
        ("jwt,sign-method=RS256", "priv-key or pub-key"),
        ("jwt,sign-method=RS256,pub-key=absent.pem", "absent.pem"),
    ] {
        assert!(refusal(text).contains(words), "{}", refusal(text));
    }
    let [one, other] = [(); 2].map(|()| curve(Nid::X9_62_PRIME256V1));
    let (private, public) = (one.private_key_to_pem_pkcs8().unwrap(), other.public_key_to_pem().unwrap());
    assert!(jwt("ES256", Some(&private), Some(&public)).unwrap_err().to_string().contains("does not match"));
    assert!(jwt("ES384", Some(&private), None).unwrap_err().to_string().contains("not one for ES384"));
}
