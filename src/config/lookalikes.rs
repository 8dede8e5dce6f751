//! etcd passes over a key or a variable that it doesn't know. That is unsafe only for one that was meant to protect
//! the node, so those are told from the rest here.

/// The settings without which a node admits more than it was meant to.
pub(super) const PROTECTIONS: &[&str] = &[
    "auto-tls",
    "ca-file",
    "cert-file",
    "cipher-suites",
    "client-cert-allowed-cn",
    "client-cert-allowed-hostname",
    "client-cert-auth",
    "client-crl-file",
    "host-whitelist",
    "key-file",
    "peer-auto-tls",
    "peer-ca-file",
    "peer-cert-allowed-cn",
    "peer-cert-allowed-hostname",
    "peer-cert-file",
    "peer-client-cert-auth",
    "peer-crl-file",
    "peer-key-file",
    "peer-trusted-ca-file",
    "tls-min-version",
    "trusted-ca-file",
];

/// Found in the names of protections, and hardly in any other.
const FRAGMENTS: &[&str] = &[
    "allowedcn",
    "allowedhost",
    "autotls",
    "certauth",
    "ciphersuite",
    "crlfile",
    "hostwhitelist",
    "tlsmin",
    "transportsecurity",
    "trustedca",
];

/// In a file these suggest a protection too. In variables they don't: images and scripts keep their own `ETCD_*`.
const WORDS: &[&str] =
    &["auth", "ca", "cacert", "cert", "certificate", "certs", "cipher", "ciphers", "crl", "security", "ssl", "tls"];

fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}

/// The one of `names` that `name` is a slip of the pen away from.
pub(super) fn nearest<'a>(name: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = letters(name);
    let distances = names.into_iter().map(|known| (strsim::damerau_levenshtein(&name, &letters(known)), known));
    distances.filter(|(distance, _)| *distance <= (name.len() / 6).min(2)).min().map(|(_, known)| known)
}

pub(super) fn variable_suggests_protection(name: &str) -> bool {
    let name = letters(name);
    FRAGMENTS.iter().any(|fragment| name.contains(fragment))
}

pub(super) fn key_suggests_protection(key: &str) -> bool {
    let mut words = key.split(|letter: char| !letter.is_ascii_alphanumeric());
    variable_suggests_protection(key)
        || nearest(key, ["client-transport-security", "peer-transport-security"]).is_some()
        || words.any(|word| WORDS.iter().any(|known| word.eq_ignore_ascii_case(known)))
}
