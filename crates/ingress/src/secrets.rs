//! The TLS Secrets that our Ingresses name. Of all others only names and versions are known, from one watch.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_router::check_certificate;
use coracle_router::table::Certificate;
use coracle_watch::{Items, has_code};
use futures::StreamExt;
use http::Method;
use serde_json::Value;

use crate::hosts::wildcard_over;

/// Of a chain or a key. Every node holds them all.
const LONGEST_PEM: usize = 64 << 10;
const AT_ONCE: usize = 8;

/// By `NAMESPACE/NAME`.
pub type Secrets = BTreeMap<String, Secret>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Secret {
    /// The one that was listed when it was last read; `None` if none was.
    version: Option<String>,
    pub last_good: Option<Good>,
    /// What is wrong with it now, to follow its name.
    pub fault: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Good {
    pub certificate: Certificate,
    pub names: BTreeSet<String>,
    /// As nodes are sent it.
    pub bytes: usize,
}

impl Good {
    pub fn covers(&self, host: &str) -> bool {
        self.names.contains(host) || wildcard_over(host).is_some_and(|wildcard| self.names.contains(&wildcard))
    }
}

impl Secret {
    pub fn take(&mut self, object: Option<&Value>) {
        match object.ok_or_else(|| "does not exist".to_owned()).and_then(parse) {
            Ok(good) => (self.last_good, self.fault) = (Some(good), None),
            Err(fault) => self.fault = Some(fault),
        }
    }
}

fn parse(secret: &Value) -> Result<Good, String> {
    if !matches!(secret["type"].as_str(), Some("kubernetes.io/tls" | "Opaque")) {
        return Err("is not of the type kubernetes.io/tls".to_owned());
    }
    let pem = |name: &str| {
        let encoded = secret["data"][name].as_str().filter(|text| !text.is_empty()).ok_or(format!("has no {name}"))?;
        let bytes = BASE64_STANDARD.decode(encoded).ok().filter(|bytes| bytes.len() <= LONGEST_PEM);
        let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
        let text = text.ok_or(format!("has a {name} that is not PEM text of at most 64 KiB"))?;
        Ok::<_, String>(text.trim_start_matches('\u{feff}').to_owned())
    };
    let certificate = Certificate { chain: pem("tls.crt")?.into(), key: pem("tls.key")?.into() };
    check_certificate(&certificate).map_err(|cause| format!("cannot be used: {cause}"))?;
    let chain = coracle_pki::Chain::parse(certificate.chain.as_bytes());
    let names = chain.iter().flat_map(|chain| &chain.first().names).map(|name| name.to_ascii_lowercase()).collect();
    let bytes = serde_json::to_vec(&certificate).map_err(|error| error.to_string())?.len();
    Ok(Good { certificate, names, bytes })
}

/// Forgets those that are not `wanted`, and lists those that have to be read, each with its version.
pub fn outdated(secrets: &mut Secrets, wanted: &BTreeSet<String>, versions: &Items<String>) -> Vec<(String, String)> {
    secrets.retain(|key, _| wanted.contains(key));
    let mut outdated = Vec::new();
    for key in wanted {
        let secret = secrets.entry(key.clone()).or_default();
        match versions.get(key) {
            Some(version) if secret.version.as_ref() == Some(version) => {}
            Some(version) => outdated.push((key.clone(), version.clone())),
            None => {
                secret.version = None;
                secret.take(None);
            }
        }
    }
    outdated
}

/// Returns whether all were read. One that was not says so as its fault, and stays outdated.
pub async fn read(client: &kube::Client, secrets: &mut Secrets, outdated: Vec<(String, String)>) -> bool {
    let get = |(key, version): (String, String)| {
        let client = client.clone();
        async move {
            let path = format!("/api/v1/namespaces/{}", key.replacen('/', "/secrets/", 1));
            (key, version, crate::api::send(&client, Method::GET, &path, None).await)
        }
    };
    let (mut answers, mut is_complete) = (futures::stream::iter(outdated).map(get).buffer_unordered(AT_ONCE), true);
    while let Some((key, version, answer)) = answers.next().await {
        let secret = secrets.entry(key).or_default();
        match answer {
            Err(error) if !has_code(&error, 404) => {
                (secret.fault, is_complete) =
                    (Some(format!("cannot be read: {}", coracle_watch::describe(error))), false);
            }
            answer => {
                secret.version = Some(version);
                secret.take(answer.ok().as_ref());
            }
        }
    }
    is_complete
}
