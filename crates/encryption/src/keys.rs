//! kube-apiserver's `EncryptionConfiguration`, in the shapes that k3s gives it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::json;
use time::{Duration, OffsetDateTime};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cipher {
    Aescbc,
    Secretbox,
}

impl Cipher {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Aescbc => "aescbc",
            Self::Secretbox => "secretbox",
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::Aescbc => "AES-CBC",
            Self::Secretbox => "XSalsa20-POLY1305",
        }
    }
}

impl std::str::FromStr for Cipher {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Aescbc, Self::Secretbox].into_iter().find(|known| known.name() == text).ok_or("use aescbc or secretbox")
    }
}

/// Not `Debug`, so that it cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Key {
    pub(crate) cipher: Cipher,
    name: String,
    secret: String,
}

impl Key {
    /// As k3s's status names it.
    pub(crate) fn title(&self) -> String {
        format!("{} {}", self.cipher.title(), self.name)
    }
}

/// Every key reads, and so does plain text. The first key writes if `enabled`.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Keys {
    pub(crate) enabled: bool,
    pub(crate) all: Vec<Key>,
}

#[derive(Deserialize)]
struct Configuration {
    resources: [Resource; 1],
}

#[derive(Deserialize)]
struct Resource {
    resources: Vec<String>,
    providers: Vec<Provider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Provider {
    Aescbc { keys: Vec<Named> },
    Secretbox { keys: Vec<Named> },
    Identity {},
}

#[derive(Deserialize)]
struct Named {
    name: String,
    secret: String,
}

impl Keys {
    /// `None` if writing it back would lose something, such as another resource or a KMS.
    pub(crate) fn parse(config: &[u8]) -> Option<Self> {
        let Configuration { resources: [resource] } = serde_json::from_slice(config).ok()?;
        let enabled = !matches!(resource.providers.first()?, Provider::Identity {});
        let mut all = Vec::new();
        for provider in resource.providers {
            let (cipher, keys) = match provider {
                Provider::Aescbc { keys } => (Cipher::Aescbc, keys),
                Provider::Secretbox { keys } => (Cipher::Secretbox, keys),
                Provider::Identity {} => continue,
            };
            all.extend(keys.into_iter().map(|Named { name, secret }| Key { cipher, name, secret }));
        }
        (resource.resources == ["secrets"]).then_some(Self { enabled, all })
    }

    pub(crate) fn render(&self) -> Vec<u8> {
        let provider = |run: &[Key]| {
            let keys: Vec<_> = run.iter().map(|key| json!({"name": key.name, "secret": key.secret})).collect();
            json!({run[0].cipher.name(): {"keys": keys}})
        };
        let mut providers: Vec<_> = self.all.chunk_by(|a, b| a.cipher == b.cipher).map(provider).collect();
        providers.insert(if self.enabled { providers.len() } else { 0 }, json!({"identity": {}}));
        let resource = json!({"resources": ["secrets"], "providers": providers});
        json!({"kind": "EncryptionConfiguration", "apiVersion": "apiserver.config.k8s.io/v1", "resources": [resource]})
            .to_string()
            .into_bytes()
    }

    /// A stored value tells its key only by name, so no two may share one.
    pub(crate) fn add(&mut self, cipher: Cipher, mut now: OffsetDateTime) {
        let dated = |time| format!("{}key-{}", cipher.name(), coracle_pki::clock::format(time));
        while self.all.iter().any(|key| key.name == dated(now)) {
            now += Duration::SECOND;
        }
        let name = if self.all.is_empty() { format!("{}key", cipher.name()) } else { dated(now) };
        self.all.push(Key { cipher, name, secret: STANDARD.encode(coracle_pki::random_bytes::<32>()) });
    }

    /// `None` stands for plain text.
    pub(crate) fn writer(&self) -> Option<&Key> {
        self.all.first().filter(|_| self.enabled)
    }

    /// Whether a value in the datastore is as it would be written now.
    pub(crate) fn wrote(&self, value: &[u8]) -> bool {
        match self.writer() {
            Some(key) => value.starts_with(format!("k8s:enc:{}:v1:{}:", key.cipher.name(), key.name).as_bytes()),
            None => !value.starts_with(b"k8s:enc:"),
        }
    }

    /// Whether each reads what the other writes.
    pub(crate) fn can_serve_beside(&self, other: &Self) -> bool {
        let reads = |reader: &Self, from: &Self| from.writer().is_none_or(|key| reader.all.contains(key));
        reads(self, other) && reads(other, self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(resources: &str, providers: &str) -> Option<Keys> {
        Keys::parse(format!(r#"{{"resources":[{{"resources":[{resources}],"providers":[{providers}]}}]}}"#).as_bytes())
    }

    #[test]
    fn a_value_belongs_to_one_key_even_if_names_begin_alike() {
        let providers = r#"{"aescbc":{"keys":[{"name":"aescbckey","secret":"eA=="}]}},{"identity":{}}"#;
        let mut keys = config(r#""secrets""#, providers).unwrap();
        assert!(keys.wrote(b"k8s:enc:aescbc:v1:aescbckey:x"));
        assert!(!keys.wrote(b"k8s:enc:aescbc:v1:aescbckey-2026-01-01T00:00:00Z:x") && !keys.wrote(b"k8s\0"));
        keys.enabled = false;
        assert!(keys.wrote(b"k8s\0") && !keys.wrote(b"k8s:enc:aescbc:v1:aescbckey:x"));
    }

    #[test]
    fn a_configuration_that_says_more_than_we_could_write_back_is_left_alone() {
        assert!(config(r#""secrets""#, r#"{"identity":{}}"#).is_some());
        assert!(config(r#""secrets","configmaps""#, r#"{"identity":{}}"#).is_none());
        assert!(config(r#""secrets""#, r#"{"kms":{"name":"vault"}},{"identity":{}}"#).is_none());
        assert!(config(r#""secrets""#, "").is_none());
    }

    #[test]
    fn keys_of_the_same_second_have_names_of_their_own() {
        let mut keys = Keys::default();
        (0..3).for_each(|_| keys.add(Cipher::Aescbc, OffsetDateTime::UNIX_EPOCH));
        let names: Vec<_> = keys.all.iter().map(|key| key.name.as_str()).collect();
        assert_eq!(names, ["aescbckey", "aescbckey-1970-01-01T00:00:00Z", "aescbckey-1970-01-01T00:00:01Z"]);
    }
}
