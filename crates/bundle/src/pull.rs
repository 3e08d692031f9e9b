//! Pulls one processor's image from a registry into an OCI archive, with no container engine.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io::{self, Seek, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{self, SHA256};
use coracle_components::Progress;
use reqwest::{Client, Response, StatusCode, Url, header};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Reference, reference::is_digest};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
/// What the distribution specification asks registries to accept.
const MAX_MANIFEST_BYTES: usize = 4 << 20;
const SILENCE: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    size: u64,
    #[serde(default)]
    platform: Value,
}

/// The archive keeps the registry's own digests, so pods may name the image by them.
pub async fn to_archive(reference: &Reference, arch: &str, file: File, progress: &dyn Progress) -> Result<File> {
    let client = Client::builder().connect_timeout(SILENCE).read_timeout(SILENCE).build()?;
    let mut registry = Registry { client, reference, authorization: None };
    let mut archive = tar::Builder::new(file);
    let (mut root, mut manifest) = registry.manifest(&reference.version, &mut archive).await?;
    if manifest.config.is_none() {
        let fits = |entry: &&Descriptor| entry.platform["os"] == "linux" && entry.platform["architecture"] == arch;
        let own = manifest.manifests.iter().find(fits).with_context(|| format!("it has no image for linux/{arch}"))?;
        ensure!(is_digest(&own.digest), "its index has a digest that is not SHA-256");
        manifest = registry.manifest(&own.digest, &mut archive).await?.1;
    }
    let mut seen = BTreeSet::new();
    let blobs: Vec<_> =
        manifest.config.iter().chain(&manifest.layers).filter(|blob| seen.insert(&blob.digest)).collect();
    let (item, mut done) = (reference.to_string(), 0);
    progress.start(&item, Some(blobs.iter().map(|blob| blob.size).fold(0, u64::saturating_add)));
    for blob in blobs {
        let advance = |more| {
            done += more;
            progress.advance(&item, done);
        };
        registry.blob(blob, &mut archive, advance).await.inspect_err(|_| progress.finish(&item, false))?;
    }
    progress.finish(&item, true);

    root["annotations"] = json!({"io.containerd.image.name": item});
    append(&mut archive, "oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    append(&mut archive, "index.json", json!({"schemaVersion": 2, "manifests": [root]}).to_string().as_bytes())?;
    let mut file = archive.into_inner()?;
    file.rewind()?;
    Ok(file)
}

fn file_header() -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header
}

fn append(archive: &mut tar::Builder<File>, name: &str, content: &[u8]) -> io::Result<()> {
    let mut header = file_header();
    header.set_size(content.len() as u64);
    archive.append_data(&mut header, name, content)
}

fn blob_path(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

struct Registry<'a> {
    client: Client,
    reference: &'a Reference,
    authorization: Option<String>,
}

impl Registry<'_> {
    /// Stores a manifest or an index, and returns its descriptor and contents.
    async fn manifest(&mut self, version: &str, archive: &mut tar::Builder<File>) -> Result<(Value, Manifest)> {
        let response = self.get("manifests", version).await?;
        let kind = response.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()?.split(';').next());
        let kind = kind.unwrap_or_default().to_owned();
        ensure!(MANIFEST_TYPES.split(", ").any(|known| known == kind), "it is {kind:?}, not an OCI or Docker image");
        let bytes = small_body(response).await?;
        let digest = format!("sha256:{}", hex::encode(digest::digest(&SHA256, &bytes)));
        ensure!(!is_digest(version) || digest == version, "the registry sent another manifest than {version}");
        append(archive, &blob_path(&digest), &bytes)?;
        let manifest = serde_json::from_slice(&bytes).context("its manifest cannot be read")?;
        Ok((json!({"mediaType": kind, "digest": digest, "size": bytes.len()}), manifest))
    }

    async fn blob(
        &mut self,
        blob: &Descriptor,
        archive: &mut tar::Builder<File>,
        mut advance: impl FnMut(u64),
    ) -> Result<()> {
        ensure!(is_digest(&blob.digest), "its manifest has a digest that is not SHA-256");
        let mut response = self.get("blobs", &blob.digest).await?;
        let mut header = file_header();
        let mut entry = archive.append_writer(&mut header, blob_path(&blob.digest))?;
        let (mut hash, mut left) = (digest::Context::new(&SHA256), blob.size);
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            left = left.checked_sub(chunk.len() as u64).context("a layer is larger than its manifest says")?;
            hash.update(&chunk);
            entry.write_all(&chunk)?;
            advance(chunk.len() as u64);
        }
        let is_whole = blob.digest.ends_with(&hex::encode(hash.finish()));
        ensure!(is_whole, "the registry sent something else for {}; try again, or push the image again", blob.digest);
        Ok(entry.finish()?)
    }

    /// Signs in when asked to, also again when a token has run out.
    async fn get(&mut self, kind: &str, name: &str) -> Result<Response> {
        let mut response = self.send(kind, name).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = response.headers().get(header::WWW_AUTHENTICATE).and_then(|text| text.to_str().ok());
            self.authorization = self.answer(challenge.unwrap_or_default()).await?;
            response = self.send(kind, name).await?;
        }
        self.accepted(response)
    }

    async fn send(&self, kind: &str, name: &str) -> Result<Response> {
        let mut request = self.client.get(self.reference.url(kind, name)).header(header::ACCEPT, MANIFEST_TYPES);
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        // A redirect's address can hold a signature.
        let response = request.send().await.map_err(reqwest::Error::without_url);
        response.with_context(|| format!("cannot reach {}", self.reference.registry))
    }

    fn accepted(&self, response: Response) -> Result<Response> {
        let registry = &self.reference.registry;
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND => bail!("{registry} does not have it; check the name and tag"),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(
                "{registry} refuses access; check the name, and its entry under `auths` in ~/.docker/config.json, \
                 or save the image and pass it as --image"
            ),
            status => bail!("{registry} answers {status}; try again later"),
        }
    }

    async fn answer(&self, challenge: &str) -> Result<Option<String>> {
        let basic = saved_login(&self.reference.registry).map(|login| format!("Basic {login}"));
        if !challenge.to_ascii_lowercase().starts_with("bearer ") {
            return Ok(basic);
        }
        let realm = parameter(challenge, "realm").and_then(|realm| Url::parse(realm).ok());
        let mut realm = realm.context("the registry does not say where to sign in")?;
        let is_safe = realm.scheme() == "https" || self.reference.url("", "").starts_with("http:");
        ensure!(is_safe, "the registry asks to sign in without TLS");
        let scope = format!("repository:{}:pull", self.reference.repository);
        let service = parameter(challenge, "service").map(|service| ("service", service));
        realm.query_pairs_mut().append_pair("scope", &scope).extend_pairs(service);
        let mut request = self.client.get(realm);
        if let Some(basic) = basic {
            request = request.header(header::AUTHORIZATION, basic);
        }
        let granted = small_body(self.accepted(request.send().await?)?).await?;
        let granted: Value = serde_json::from_slice(&granted).unwrap_or_default();
        Ok(granted["token"].as_str().or(granted["access_token"].as_str()).map(|token| format!("Bearer {token}")))
    }
}

async fn small_body(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend_from_slice(&chunk);
        ensure!(bytes.len() <= MAX_MANIFEST_BYTES, "the registry's answer is over 4 MiB");
    }
    Ok(bytes)
}

fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    challenge.split_once(&format!("{name}=\""))?.1.split('"').next()
}

/// What `docker login` saved, as base64 of the user and password.
fn saved_login(registry: &str) -> Option<String> {
    let dir = env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")))?;
    login_in(&fs::read_to_string(dir.join("config.json")).ok()?, registry)
}

fn login_in(config: &str, registry: &str) -> Option<String> {
    let config: Value = serde_json::from_str(config.trim_start_matches('\u{feff}')).ok()?;
    let is_for_it = |key: &str| {
        let host = key.rsplit("://").next().and_then(|rest| rest.split('/').next());
        host == Some(registry) || (registry == "docker.io" && host == Some("index.docker.io"))
    };
    let mut entries = config["auths"].as_object()?.iter().filter(|(key, _)| is_for_it(key));
    entries.find_map(|(_, entry)| entry["auth"].as_str()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry() {
        let config = r#"{"auths": {"https://index.docker.io/v1/": {"auth": "hub"}, "a.test:5000": {"auth": "a"}}}"#;
        let logins = ["docker.io", "a.test:5000", "a.test"].map(|registry| login_in(config, registry));
        assert_eq!(logins, [Some("hub".into()), Some("a".into()), None]);
    }

    #[test]
    fn a_challenge_gives_its_realm_and_service() {
        let challenge = r#"Bearer realm="https://a.test/token",service="a.test",scope="repository:x:pull,push""#;
        let found = ["realm", "service", "error"].map(|name| parameter(challenge, name));
        assert_eq!(found, [Some("https://a.test/token"), Some("a.test"), None]);
    }
}
