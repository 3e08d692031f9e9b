//! Joins a plain upstream control plane, as kubeadm's nodes do: by a certificate request.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_host::fs;
use coracle_pki::{Certificate, Chain, Key, Lifetime, Subject, clock};
use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::certificates::{due, store};
use super::contact::{Contact, nonsense};
use super::{Certified, JoinError};
use crate::{NodeFiles, NodeIdentity, NodeLeaf};

const API: &str = "/apis/certificates.k8s.io/v1";

/// It reports its version and serves the certificates API.
pub(super) async fn qualify(contact: &Contact) -> Result<(), JoinError> {
    let (version, api) =
        tokio::join!(contact.get_json::<Value>("/version", "version"), contact.get_json::<Value>(API, "API list"));
    if !version?["gitVersion"].is_string() {
        return Err(nonsense(&contact.server, "version", "it names none"));
    }
    let api =
        api.or_else(|error| if error.has_status(StatusCode::NOT_FOUND) { Ok(Value::Null) } else { Err(error) })?;
    let served = api["resources"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|resource| resource["name"] == "certificatesigningrequests");
    served.then_some(()).ok_or_else(|| JoinError::NoCertificatesApi { server: contact.server.clone() })
}

/// One look at the request. While nobody has approved it this fails, and the caller comes again.
pub(super) async fn refresh(
    contact: &Contact,
    identity: &NodeIdentity,
    files: &NodeFiles,
) -> Result<Certified, JoinError> {
    let (pair, subject) = (files.leaf(NodeLeaf::KubeletClient), Subject::kubelet_client(identity.name.as_str()));
    let key = pair.wanted_key()?;
    let present = Chain::load(&pair.certificate).ok().map(|chain| chain.first().clone());
    let is_good = |leaf: &&Certificate| {
        leaf.common_name == subject.common_name
            && leaf.key == key.public()
            && clock::now() < lifetime(leaf).renewal_time(leaf)
    };
    // A certificate from another cluster looks as good as any, so new CAs mean a new one.
    let same_cluster = std::fs::read(files.server_ca()).is_ok_and(|known| known == contact.roots);
    let (leaf, replaced) = match present.as_ref().filter(is_good).filter(|_| same_cluster) {
        Some(good) => (good.clone(), false),
        None => (store(contact, &pair, &request(contact, &subject, &key, present.as_ref()).await?)?, true),
    };
    for path in [files.server_ca(), files.client_ca()] {
        fs::write_if_changed(&path, &contact.roots, 0o600)?;
    }
    Ok(Certified { due: due(&leaf, lifetime(&leaf)), replaced })
}

fn lifetime(leaf: &Certificate) -> Lifetime {
    Lifetime::from_seconds((leaf.not_after - leaf.not_before).whole_seconds().unsigned_abs())
}

async fn request(
    contact: &Contact,
    subject: &Subject,
    key: &Key,
    old: Option<&Certificate>,
) -> Result<Vec<u8>, JoinError> {
    // The same name until a certificate arrives, so that retries and restarts leave one request to approve.
    let seed = format!("{} {:?} {:?}", subject.common_name, key.public(), old.map(|old| old.not_after));
    let name = format!("node-csr-{}", &coracle_pki::sha256_hex(seed.as_bytes())[..20]);
    let requests = format!("{API}/certificatesigningrequests");
    let object: Value = match contact.get_json(&format!("{requests}/{name}"), "certificate request").await {
        Err(error) if error.has_status(StatusCode::NOT_FOUND) => {
            let spec = json!({
                "request": STANDARD.encode(key.request_for(subject)?),
                "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
                "usages": ["digital signature", "client auth"],
            });
            let head = contact.request(Method::POST, &requests).header(CONTENT_TYPE, "application/json");
            contact.send(head, json!({"metadata": {"name": name}, "spec": spec}).to_string().into()).await?;
            Value::Null
        }
        other => other?,
    };
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    if let Some(refusal) = conditions.find(|condition| condition["type"] == "Denied" || condition["type"] == "Failed") {
        return Err(JoinError::Denied { name, reason: refusal["message"].to_string() });
    }
    let issued = object["status"]["certificate"].as_str().and_then(|encoded| STANDARD.decode(encoded).ok());
    issued.ok_or(JoinError::Unapproved { name })
}
