//! A node asks how its certificates stand, and the server answers once they no longer do.

use coracle_host::fs;
use coracle_pki::revocation::{REFUSAL, Revocations};
use coracle_pki::{Chain, sha256_hex};
use serde::{Deserialize, Serialize};

use crate::{NodeFiles, NodeLeaf};

pub const STANDING_PATH: &str = "/v1-k3s/cert/standing";

const CLIENTS: [NodeLeaf; 3] = [NodeLeaf::KubeletClient, NodeLeaf::KubeProxy, NodeLeaf::Controller];

#[derive(Serialize, Deserialize)]
pub struct Holdings {
    /// Of both CA files.
    authorities: String,
    /// The client leaves, as PEM.
    leaves: String,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub outdated: bool,
    /// Places among the leaves.
    revoked: Vec<usize>,
}

fn digest(server_ca: &[u8], client_ca: &[u8]) -> String {
    sha256_hex(&[server_ca, client_ca].concat())
}

impl Holdings {
    fn read(files: &NodeFiles) -> Result<Self, coracle_pki::Error> {
        let pem = |leaf: &NodeLeaf| Chain::load(&files.leaf(*leaf).certificate).map(|chain| chain.first().pem());
        Ok(Self {
            authorities: digest(&fs::read(&files.server_ca())?, &fs::read(&files.client_ca())?),
            leaves: CLIENTS.iter().map(pem).collect::<Result<_, _>>()?,
        })
    }

    pub fn judge(&self, server_ca: &[u8], client_ca: &[u8], list: &Revocations) -> Standing {
        let chain = Chain::parse(self.leaves.as_bytes()).ok();
        let leaves = chain.iter().flat_map(Chain::certificates).take(CLIENTS.len()).enumerate();
        Standing {
            outdated: self.authorities != digest(server_ca, client_ca),
            revoked: leaves.filter(|(_, leaf)| list.covers(&leaf.der)).map(|(place, _)| place).collect(),
        }
    }
}

pub enum News {
    /// The node should join again. New keys are ordered for the leaves that need them.
    Rejoin,
    Nothing,
    /// An earlier Coracle, or k3s.
    Unsupported,
}

/// `supervisor` presents the kubelet's certificate. The answer may take an hour.
pub async fn await_news(
    supervisor: &kube::Client,
    files: &NodeFiles,
) -> Result<News, Box<dyn std::error::Error + Send + Sync>> {
    let request = http::Request::post(STANDING_PATH).body(serde_json::to_vec(&Holdings::read(files)?)?)?;
    let standing = match supervisor.request::<Standing>(request).await {
        Err(kube::Error::Api(status)) if status.message.contains(REFUSAL) => return Ok(News::Rejoin),
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 405) => return Ok(News::Unsupported),
        other => other?,
    };
    for leaf in standing.revoked.iter().filter_map(|place| CLIENTS.get(*place)) {
        files.leaf(*leaf).order_new_key()?;
    }
    Ok(if standing == Standing::default() { News::Nothing } else { News::Rejoin })
}
