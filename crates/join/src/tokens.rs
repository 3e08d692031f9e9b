//! Bootstrap tokens, which are Secrets of Kubernetes's own format in `kube-system`.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use coracle_pki::{BootstrapToken, Credential, Token, clock};
use coracle_watch::{describe, has_code};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ListParams, ObjectMeta};
use kube::{Api, Client};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

pub const DEFAULT_GROUP: &str = "system:bootstrappers:k3s:default-node-token";
const GROUP_PREFIX: &str = "system:bootstrappers:";
const SECRET_TYPE: &str = "bootstrap.kubernetes.io/token";
const NAME_PREFIX: &str = "bootstrap-token-";
const USAGE_PREFIX: &str = "usage-bootstrap-";

/// None of these repeats what was given as a token, since that may be a secret.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "a token's group is {GROUP_PREFIX} and then up to 256 lower-case letters, digits, colons and hyphens, \
         the last a letter or digit"
    )]
    BadGroup,
    #[error("a token's usages are signing and authentication")]
    BadUsage,
    #[error(
        "give a bootstrap token or its ID, which is 6 lower-case letters or digits; `coracle token list` shows them"
    )]
    BadId,
    #[error("a token with the ID {0} already exists; delete it first, or choose another")]
    Exists(String),
    #[error("there is no bootstrap token with the ID {0}; `coracle token list` shows them")]
    Unknown(String),
    #[error("the Secret kube-system/{name} is not a usable token: its {field} is missing or wrong")]
    Damaged { name: String, field: &'static str },
    #[error("{0}")]
    Api(String),
}

/// A group that kube-apiserver lets a bootstrap token have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group(String);

impl FromStr for Group {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
        let rest = text.strip_prefix(GROUP_PREFIX).ok_or(Error::BadGroup)?;
        let fits = rest.len() <= 256 && rest.ends_with(plain);
        let valid = fits && rest.chars().all(|letter| plain(letter) || letter == ':' || letter == '-');
        valid.then(|| Self(text.to_owned())).ok_or(Error::BadGroup)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage(&'static str);

impl FromStr for Usage {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        ["signing", "authentication"].into_iter().find(|known| *known == text).map(Self).ok_or(Error::BadUsage)
    }
}

/// The public half of a bootstrap token.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Id(String);

impl FromStr for Id {
    type Err = Error;

    /// Takes an ID, or a whole token in either form.
    fn from_str(text: &str) -> Result<Self, Error> {
        match text.parse::<Token>().map(|token| token.credential) {
            Ok(Credential::Bootstrap(token)) => Ok(Self(token.id)),
            _ if BootstrapToken::is_id(text.trim()) => Ok(Self(text.trim().to_owned())),
            _ => Err(Error::BadId),
        }
    }
}

impl Id {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub struct NewToken {
    pub token: BootstrapToken,
    pub description: String,
    /// Zero never expires.
    pub ttl: Duration,
    pub usages: Vec<Usage>,
    pub groups: Vec<Group>,
}

impl NewToken {
    fn to_secret(&self, now: OffsetDateTime) -> Secret {
        let groups: Vec<&str> = self.groups.iter().map(|group| group.0.as_str()).collect();
        let fields = [
            ("token-id", self.token.id.clone()),
            ("token-secret", self.token.secret.clone()),
            ("description", self.description.clone()),
            ("expiration", if self.ttl.is_zero() { String::new() } else { clock::format(now + self.ttl) }),
            ("auth-extra-groups", groups.join(",")),
        ];
        let usages = self.usages.iter().map(|usage| (format!("{USAGE_PREFIX}{}", usage.0), "true".to_owned()));
        let fields = fields.into_iter().map(|(key, value)| (key.to_owned(), value)).chain(usages);
        let data = fields.filter(|(_, value)| !value.is_empty()).map(|(key, value)| (key, ByteString(value.into())));
        Secret {
            metadata: ObjectMeta { name: Some(format!("{NAME_PREFIX}{}", self.token.id)), ..Default::default() },
            type_: Some(SECRET_TYPE.to_owned()),
            data: Some(data.collect()),
            ..Default::default()
        }
    }
}

/// A stored token, without its secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub id: String,
    pub description: String,
    pub expires: Option<OffsetDateTime>,
    pub usages: Vec<String>,
    pub groups: Vec<String>,
}

impl Listed {
    fn from_secret(secret: Secret) -> Result<Self, Error> {
        let name = secret.metadata.name.unwrap_or_default();
        let text = |(key, value): (String, ByteString)| (key, String::from_utf8_lossy(&value.0).into_owned());
        let data: BTreeMap<String, String> = secret.data.into_iter().flatten().map(text).collect();
        let field = |key: &str| data.get(key).map_or("", String::as_str);
        let damaged = |field| Error::Damaged { name: name.clone(), field };

        let id = field("token-id");
        if !BootstrapToken::is_id(id) || name.strip_prefix(NAME_PREFIX) != Some(id) {
            return Err(damaged("token-id"));
        }
        format!("{id}.{}", field("token-secret")).parse::<BootstrapToken>().map_err(|_| damaged("token-secret"))?;
        let expires = match field("expiration") {
            "" => None,
            text => Some(OffsetDateTime::parse(text, &Rfc3339).map_err(|_| damaged("expiration"))?),
        };
        let usages = data.keys().filter(|key| field(key) == "true").filter_map(|key| key.strip_prefix(USAGE_PREFIX));
        Ok(Self {
            id: id.to_owned(),
            description: field("description").to_owned(),
            expires,
            usages: usages.map(str::to_owned).collect(),
            groups: field("auth-extra-groups").split_terminator(',').map(str::to_owned).collect(),
        })
    }
}

/// A cluster's bootstrap tokens.
pub struct Tokens(Api<Secret>);

impl Tokens {
    pub fn new(client: Client) -> Self {
        Self(Api::namespaced(client, "kube-system"))
    }

    pub async fn create(&self, new: &NewToken) -> Result<(), Error> {
        match self.0.create(&Default::default(), &new.to_secret(clock::now())).await {
            Err(error) if has_code(&error, 409) => Err(Error::Exists(new.token.id.clone())),
            other => other.map(drop).map_err(failed),
        }
    }

    /// A damaged Secret is an error of its own, so that it hides no other token.
    pub async fn list(&self) -> Result<Vec<Result<Listed, Error>>, Error> {
        let secrets = self.0.list(&ListParams::default().fields(&format!("type={SECRET_TYPE}"))).await;
        Ok(secrets.map_err(failed)?.into_iter().map(Listed::from_secret).collect())
    }

    pub async fn delete(&self, id: &Id) -> Result<(), Error> {
        match self.0.delete(&format!("{NAME_PREFIX}{}", id.0), &Default::default()).await {
            Err(error) if has_code(&error, 404) => Err(Error::Unknown(id.0.clone())),
            other => other.map(drop).map_err(failed),
        }
    }
}

fn failed(error: kube::Error) -> Error {
    Error::Api(describe(error))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const WHOLE: &str = "abc123.0123456789abcdef";

    fn new_token() -> NewToken {
        let (description, ttl, usages, groups) = Default::default();
        NewToken { token: WHOLE.parse().unwrap(), description, ttl, usages, groups }
    }

    #[test]
    fn an_id_is_found_in_every_form_of_a_token() {
        for text in ["abc123", " abc123\r\n", WHOLE, &format!("K10{}::{WHOLE}\n", "0".repeat(64))] {
            assert_eq!(text.parse(), Ok(Id("abc123".into())), "{text}");
        }
        for text in ["", "ABC123", "abc123.short", "../abc", "K10::server:abc123"] {
            assert_eq!(text.parse::<Id>(), Err(Error::BadId), "{text}");
        }
    }

    #[test]
    fn only_groups_that_kubernetes_accepts_pass() {
        assert!(DEFAULT_GROUP.parse::<Group>().is_ok());
        assert_eq!("system:masters".parse::<Group>(), Err(Error::BadGroup));
        for rest in ["", "A", "a-", "a,system:masters", "é", &"a".repeat(257)] {
            assert_eq!(format!("{GROUP_PREFIX}{rest}").parse::<Group>(), Err(Error::BadGroup), "{rest}");
        }
    }

    #[test]
    fn a_damaged_secret_is_named_with_its_bad_field() {
        for (field, value) in [("token-id", "xyz789"), ("token-secret", "short"), ("expiration", "tomorrow")] {
            let mut secret = new_token().to_secret(OffsetDateTime::UNIX_EPOCH);
            secret.data.as_mut().unwrap().insert(field.into(), ByteString(value.into()));
            let name = "bootstrap-token-abc123".to_owned();
            assert_eq!(Listed::from_secret(secret), Err(Error::Damaged { name, field }));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_token_is_listed_as_it_was_created(
            description: String,
            seconds in prop_oneof![Just(0), 1..9_223_372_036u64],
            usages in prop::sample::subsequence(vec!["authentication", "signing"], 0..=2),
            groups in prop::collection::vec("system:bootstrappers:[a-z0-9:-]{0,9}[a-z0-9]", 0..3),
        ) {
            let (now, ttl) = (OffsetDateTime::UNIX_EPOCH, Duration::from_secs(seconds));
            let new = NewToken {
                description: description.clone(),
                ttl,
                usages: usages.iter().map(|usage| usage.parse().unwrap()).collect(),
                groups: groups.iter().map(|group| group.parse().unwrap()).collect(),
                ..new_token()
            };
            let (expires, usages) = ((seconds > 0).then(|| now + ttl), usages.into_iter().map(Into::into).collect());
            let expected = Listed { id: "abc123".into(), description, expires, usages, groups };
            prop_assert_eq!(Listed::from_secret(new.to_secret(now)), Ok(expected));
        }
    }
}
