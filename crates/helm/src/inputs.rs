//! Reads the Secrets and ConfigMaps that a chart names.

use std::collections::BTreeMap;

use base64::prelude::*;
use serde_json::Value;

use crate::api::Api;
use crate::redact::Redactor;
use crate::source::{Credentials, Source};
use crate::spec::{Spec, Wanted};
use crate::values::Data;

async fn read(api: &Api, namespace: &str, kind: &str, name: &str) -> Result<Option<Data>, String> {
    let path = format!("/api/v1/namespaces/{namespace}/{}s/{name}", kind.to_ascii_lowercase());
    let Some(object) = api.get(&path).await? else { return Ok(None) };
    let mut data = Data { uid: object["metadata"]["uid"].as_str().unwrap_or_default().to_owned(), ..Data::default() };
    for (field, is_encoded) in [("data", kind == "Secret"), ("binaryData", true)] {
        for (key, value) in object[field].as_object().into_iter().flatten() {
            let text = value.as_str().unwrap_or_default();
            let content = if is_encoded { BASE64_STANDARD.decode(text).unwrap_or_default() } else { text.into() };
            data.keys.insert(key.clone(), content);
        }
    }
    Ok(Some(data))
}

/// Those that exist.
pub(crate) async fn values_secrets(
    api: &Api,
    namespace: &str,
    wanted: &Wanted,
) -> Result<BTreeMap<String, Data>, String> {
    let mut secrets = BTreeMap::new();
    for secret in wanted.secrets() {
        secrets.extend(read(api, namespace, "Secret", &secret.name).await?.map(|data| (secret.name.clone(), data)));
    }
    Ok(secrets)
}

/// The credentials for the chart's source, and the certificates that alone may vouch for it, if there are any.
pub(crate) async fn credentials(api: &Api, namespace: &str, spec: &Spec) -> Result<(Credentials, Vec<u8>), String> {
    let mut found = Vec::new();
    for (field, kind, name) in [
        ("authSecret", "Secret", &spec.auth_secret.name),
        ("dockerRegistrySecret", "Secret", &spec.docker_registry_secret.name),
        ("repoCAConfigMap", "ConfigMap", &spec.repo_ca_config_map.name),
    ] {
        let missing = || format!("{field} names the {kind} {name}, which is not in {namespace}; make it");
        found.push(match name.as_str() {
            "" => None,
            name => Some(read(api, namespace, kind, name).await?.ok_or_else(missing)?),
        });
    }
    let (authorities, docker, auth) = (found.pop().flatten(), found.pop().flatten(), found.pop().flatten());

    let mut credentials = Credentials::default();
    if let Some(auth) = auth {
        let has = |pair: [&str; 2]| pair.iter().all(|key| auth.keys.contains_key(*key));
        if !has(["username", "password"]) && !has(["tls.crt", "tls.key"]) {
            return Err("authSecret needs the keys username and password, or tls.crt and tls.key".into());
        }
        credentials.auth = auth;
    }
    if let Some(docker) = docker {
        let config = docker.keys.get(".dockerconfigjson").and_then(|text| serde_json::from_slice::<Value>(text).ok());
        let auths = config.and_then(|config| config.get("auths").cloned()).filter(Value::is_object);
        credentials.registries = auths.ok_or("dockerRegistrySecret needs the key .dockerconfigjson, with auths")?;
    }
    let is_pinned = authorities.is_some() || !spec.repo_ca.trim().is_empty();
    let files = authorities.into_iter().flat_map(|data| data.keys.into_values()).chain([spec.repo_ca.clone().into()]);
    let blocks = files.flat_map(|file| pem::parse_many(file).unwrap_or_default());
    let roots: String = blocks.filter(|block| block.tag() == "CERTIFICATE").map(|block| pem::encode(&block)).collect();
    if is_pinned && roots.is_empty() {
        return Err("repoCA and repoCAConfigMap hold no certificate in PEM".into());
    }
    Ok((credentials, roots.into_bytes()))
}

pub(crate) fn fetch_redactor(source: &Source, credentials: &Credentials) -> Redactor {
    let mut redactor = Redactor::default();
    crate::runner::hide_proxies(&mut redactor);
    source.url().into_iter().for_each(|url| redactor.url(url));
    redactor.text(&credentials.text("password"));
    redactor.tree(&credentials.registries, true);
    redactor
}

pub(crate) fn values_redactor(wanted: &Wanted, secrets: &BTreeMap<String, Data>) -> Redactor {
    let mut redactor = Redactor::default();
    for secret in wanted.secrets() {
        let files = secret.keys.iter().filter_map(|key| secrets.get(&secret.name)?.keys.get(key));
        files.for_each(|file| redactor.yaml(file, true));
    }
    for spec in [&wanted.chart, &wanted.config] {
        redactor.yaml(spec.values_content.as_bytes(), false);
        redactor.tree(&spec.values, false);
        redactor.tree(&Value::Object(spec.set.clone().into_iter().collect()), false);
    }
    redactor
}
