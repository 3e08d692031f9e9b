//! Join tokens: `K10<hash>::<user>:<password>`, `K10<hash>::<id>.<secret>`, or either without the prefix.

use std::fmt;
use std::str::FromStr;

use crate::{Chain, sha256_hex};

const PREFIX: &str = "K10";
const LONGEST: usize = 4096;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is empty; copy it from the file server/token in a server's data directory")]
    Empty,
    #[error("the token is longer than {LONGEST} bytes or holds a line break; paste it again as one line")]
    NotOneLine,
    #[error(
        "the token starts with K10 but is incomplete, so it was probably cut when copied; \
         its form is K10<64 hex digits>::<user>:<password> or K10<64 hex digits>::<id>.<secret>"
    )]
    Incomplete,
    #[error(
        "a bootstrap token is 6 letters or digits, a dot and 16 more, in lower case; `coracle token generate` makes one"
    )]
    NotBootstrap,
}

/// The hash by which a token pins its cluster's server CA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CaHash(String);

impl CaHash {
    /// Of the file's bytes; for several certificates, of the root that the first chains to.
    pub fn of(bundle: &[u8]) -> Self {
        let chain = Chain::parse(bundle).ok().filter(|chain| chain.certificates().len() > 1);
        Self(sha256_hex(chain.as_ref().and_then(Chain::root).map_or(bundle, |root| &root.der)))
    }

    /// The part of `bundle` that this hash vouches for, if it matches. A root's hash says nothing of
    /// certificates that merely stand beside it, and trusting those would let anyone who knows the
    /// public root pose as the server.
    pub fn vouched(&self, bundle: &[u8]) -> Option<String> {
        let chain = Chain::parse(bundle).ok()?;
        if self.0 == sha256_hex(bundle) {
            return Some(chain.pem());
        }
        // A token from before a rotation names a predecessor, which was then alone in its file or its root.
        let is_named =
            |it: &&crate::Certificate| [sha256_hex(&it.der), sha256_hex(it.pem().as_bytes())].contains(&self.0);
        let mut trusted = vec![chain.certificates().iter().find(is_named)?];
        while let Some(next) = chain.certificates().iter().find(|candidate| {
            trusted.iter().all(|known| known.der != candidate.der)
                && trusted.iter().any(|known| candidate.is_signed_by(known))
                && candidate.is_authority
        }) {
            trusted.push(next);
        }
        let reaches_signer = trusted.iter().any(|certificate| certificate.der == chain.first().der);
        reaches_signer.then(|| trusted.iter().rev().map(|certificate| certificate.pem()).collect())
    }
}

impl fmt::Display for CaHash {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// Kubernetes's `ID.SECRET`.
#[derive(Clone, PartialEq, Eq)]
pub struct BootstrapToken {
    pub id: String,
    pub secret: String,
}

impl BootstrapToken {
    pub fn generate() -> Self {
        const ALPHABET: &[u8; 36] = b"abcdefghijklmnopqrstuvwxyz0123456789";
        // 252 is the largest multiple of 36 in a byte; dropping the rest keeps the letters equally likely.
        let unbiased = std::iter::repeat_with(|| crate::random_bytes::<1>()[0]).filter(|byte| *byte < 252);
        let mut letters = unbiased.map(|byte| char::from(ALPHABET[usize::from(byte % 36)]));
        Self { id: letters.by_ref().take(6).collect(), secret: letters.take(16).collect() }
    }

    pub fn is_id(text: &str) -> bool {
        is_lower_alphanumeric(text, 6)
    }

    pub fn reveal(&self) -> String {
        format!("{}.{}", self.id, self.secret)
    }
}

fn is_lower_alphanumeric(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

impl FromStr for BootstrapToken {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let parts = text.split_once('.').filter(|(id, secret)| Self::is_id(id) && is_lower_alphanumeric(secret, 16));
        parts.map(|(id, secret)| Self { id: id.to_owned(), secret: secret.to_owned() }).ok_or(TokenError::NotBootstrap)
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Credential {
    /// The user that a token names is not kept: agents always send `node`, and servers `server`.
    Password(String),
    Bootstrap(BootstrapToken),
}

impl fmt::Debug for Credential {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("<hidden>")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    pub ca_hash: Option<CaHash>,
    pub credential: Credential,
}

impl Token {
    /// The full form. `user` shows only with a password.
    pub fn reveal(&self, user: &str) -> String {
        let hash = self.ca_hash.as_ref().map_or("", |hash| &hash.0);
        match &self.credential {
            Credential::Password(password) => format!("{PREFIX}{hash}::{user}:{password}"),
            Credential::Bootstrap(token) => format!("{PREFIX}{hash}::{}", token.reveal()),
        }
    }

    pub fn password(&self) -> Option<&str> {
        match &self.credential {
            Credential::Password(password) => Some(password),
            Credential::Bootstrap(_) => None,
        }
    }
}

impl FromStr for Token {
    type Err = TokenError;

    fn from_str(given: &str) -> Result<Self, TokenError> {
        let text = given.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return Err(TokenError::Empty);
        }
        if text.len() > LONGEST || text.contains(char::is_control) {
            return Err(TokenError::NotOneLine);
        }
        let Some(full) = text.strip_prefix(PREFIX) else {
            let credential = text.parse().map_or_else(|_| Credential::Password(text.to_owned()), Credential::Bootstrap);
            return Ok(Self { ca_hash: None, credential });
        };
        let (hash, rest) = full.split_once("::").ok_or(TokenError::Incomplete)?;
        let ca_hash = match hash.len() {
            0 => None,
            64 if hash.bytes().all(|byte| byte.is_ascii_hexdigit()) => Some(CaHash(hash.to_ascii_lowercase())),
            _ => return Err(TokenError::Incomplete),
        };
        let credential = match (rest.parse(), rest.split_once(':')) {
            (Ok(token), _) => Credential::Bootstrap(token),
            (_, Some((_, password))) if !password.is_empty() => Credential::Password(password.to_owned()),
            _ => return Err(TokenError::Incomplete),
        };
        Ok(Self { ca_hash, credential })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Authority, Key, clock};

    fn authority() -> Authority {
        Authority::create("test", Key::generate().unwrap(), clock::now()).unwrap()
    }

    #[test]
    fn every_form_parses() {
        let credential = |text: &str| text.parse::<Token>().map(|token| token.credential);
        let password = |text: &str| Ok(Credential::Password(text.into()));
        let bootstrap = || Ok(Credential::Bootstrap("abcdef.0123456789abcdef".parse().unwrap()));
        assert_eq!(credential(" plain:word\r\n"), password("plain:word"));
        assert_eq!(credential("K10::server:a::b"), password("a::b"));
        assert_eq!(credential("K10:::word"), password("word"));
        assert_eq!(credential("abcdef.0123456789abcdef"), bootstrap());
        assert_eq!(credential(&format!("K10{}::abcdef.0123456789abcdef", "a".repeat(64))), bootstrap());
        for cut in ["K10abc", "K10abc::server:x", "K10::server:", "K10::abcdef.0123"] {
            assert_eq!(credential(cut), Err(TokenError::Incomplete), "{cut}");
        }
        assert_eq!(credential("one\ntwo"), Err(TokenError::NotOneLine));
    }

    #[test]
    fn one_certificate_is_pinned_by_the_bytes_of_its_file() {
        let ca = authority();
        let hash = CaHash::of(ca.bundle());
        assert_eq!(hash.to_string(), sha256_hex(ca.bundle()));
        assert_eq!(hash.vouched(ca.bundle()).unwrap().as_bytes(), ca.bundle());
        assert_eq!(hash.vouched(authority().bundle()), None);
    }

    #[test]
    fn a_roots_hash_does_not_vouch_for_a_stranger_beside_it() {
        let (root, stranger) = (authority(), authority());
        let bundle = [root.bundle(), stranger.bundle()].concat();
        let hash = CaHash::of(&bundle);
        assert_eq!(hash.to_string(), sha256_hex(&root.certificate().der));
        assert_eq!(hash.vouched(&bundle).unwrap().as_bytes(), root.bundle());
        assert_eq!(hash.vouched(&[stranger.bundle(), root.bundle()].concat()), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_parses_survives_its_full_form(text in "(K10([0-9a-fA-F]{64})?::)?\\PC{0,30}", pad in "[ \t\r\n]{0,3}") {
            if let Ok(token) = format!("{pad}{text}{pad}").parse::<Token>() {
                prop_assert_eq!(token.reveal("server").parse(), Ok(token));
            }
        }

        #[test]
        fn generated_bootstrap_tokens_parse(_round in 0..1) {
            let token = BootstrapToken::generate();
            prop_assert!(token.reveal().parse() == Ok(token));
        }
    }
}
