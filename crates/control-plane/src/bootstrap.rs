//! Settles the cluster's shared keys between the disk and the datastore.
//!
//! New keys are made in memory and reach the disk only after the datastore has accepted them, so of
//! two first servers that race, the loser has nothing to undo.

use std::path::PathBuf;
use std::time::Duration;

use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::{
    Compare, DeleteRangeRequest, KeyValue, PutRequest, RangeRequest, RequestOp, TxnRequest, compare, request_op,
};
use coracle_host::fs;
use coracle_pki::bootstrap::{Bootstrap, KEY_PREFIX, storage_key};
use coracle_pki::server::{Ca, Files};
use coracle_pki::{Chain, Passwd, Token, clock, encryption};
use coracle_supervise::{Backoff, Supervisor};
use tokio::time::Instant;
use tonic::transport::Channel;

use crate::Datastore;

/// k3s stores an empty value while it makes the keys. After this long its maker is taken to be dead.
const LOCK_PATIENCE: Duration = Duration::from_secs(25);

#[derive(Debug, thiserror::Error)]
pub enum BootstrapError {
    #[error(transparent)]
    Pki(#[from] coracle_pki::Error),

    #[error(
        "the datastore holds a cluster that was made with another token; give that cluster's token with --token \
         (its servers keep it in {}), or use an empty datastore",
        token_file.display()
    )]
    OtherToken { token_file: PathBuf },
}

#[derive(Clone)]
pub struct Bootstrapper {
    pub files: Files,
    /// From `--token`.
    pub server_password: Option<String>,
    /// From `--agent-token`.
    pub agent_password: Option<String>,
    pub encrypt: Option<encryption::Provider>,
    pub supervisor: Supervisor,
}

impl Bootstrapper {
    /// Afterwards the disk and the datastore both hold all of the bootstrap data.
    pub async fn settle(&self, datastore: &Datastore) -> Result<Passwd, BootstrapError> {
        let shelf = Shelf { kv: KvClient::new(datastore.channel()), supervisor: self.supervisor.clone() };
        let other_token = || BootstrapError::OtherToken { token_file: self.files.token() };
        let (began, mut backoff) = (Instant::now(), Backoff::REMOTE);
        loop {
            let entries = shelf.list().await;
            let mut data = Bootstrap::read(&self.files)?;
            let known = self.known_password(&data);
            let password = known.clone().unwrap_or_else(coracle_pki::random_hex::<16>);
            let key = storage_key(&password);
            let entry = entries.iter().find(|entry| entry.key == key);
            let stored = match entry {
                None if !entries.is_empty() => return Err(other_token()),
                Some(entry) if !entry.value.is_empty() => Some(Bootstrap::open(&entry.value, &password)?),
                Some(_) if began.elapsed() < LOCK_PATIENCE => {
                    let _wait = self.supervisor.board().wait("another server to finish making the cluster's keys");
                    backoff.sleep().await;
                    continue;
                }
                _ => None,
            };
            if let Some(stored) = &stored {
                data.adopt(stored, &self.files)?;
            }
            let passwd = self.passwd(&data, password, datastore.is_shared());
            if known.is_none() {
                // Before anything is sealed with it: a crash must not lose the only copy.
                fs::write_atomic(&self.files.passwd(), passwd.to_csv(), 0o600).map_err(coracle_pki::Error::from)?;
            }
            data.set_passwd(&passwd);
            let data = self.complete(data).await?;
            if stored.as_ref() != Some(&data) {
                let revision = entry.map_or(0, |entry| entry.mod_revision);
                if !shelf.put(&key, revision, data.seal(&passwd.server)?).await {
                    continue;
                }
            }
            if stored.is_none() && !shelf.keep_if_first(&key).await {
                return Err(other_token());
            }
            data.write(&self.files)?;
            return Ok(passwd);
        }
    }

    fn known_password(&self, data: &Bootstrap) -> Option<String> {
        let from_token_file = || {
            let token: Token = std::fs::read_to_string(self.files.token()).ok()?.parse().ok()?;
            token.password().map(str::to_owned)
        };
        self.server_password.clone().or_else(from_token_file).or_else(|| Some(data.passwd()?.server))
    }

    /// Among several servers, one that lacks `--agent-token` must not lock out the agents of the others.
    fn passwd(&self, data: &Bootstrap, server: String, shared: bool) -> Passwd {
        let kept = data.passwd().filter(|stored| shared && stored.agent != stored.server).map(|stored| stored.agent);
        Passwd { agent: self.agent_password.clone().or(kept).unwrap_or_else(|| server.clone()), server }
    }

    async fn complete(&self, mut data: Bootstrap) -> Result<Bootstrap, coracle_pki::Error> {
        self.wait_for_a_true_clock(&data).await;
        let (files, encrypt) = (self.files.clone(), self.encrypt);
        // An RSA key takes a noticeable time to find.
        let work = tokio::task::spawn_blocking(move || data.complete(&files, encrypt, clock::now()).map(|()| data));
        work.await.map_err(std::io::Error::other)?
    }

    async fn wait_for_a_true_clock(&self, data: &Bootstrap) {
        let server_ca = data.authority_bundle(Ca::Server).and_then(|bundle| Chain::parse(bundle).ok());
        let (earliest, event) = match server_ca {
            Some(chain) if !data.lacks_an_authority() => {
                (chain.first().not_before, "this cluster's certificates begin")
            }
            _ => (clock::build_day(), "this program was built"),
        };
        if clock::now() >= earliest {
            return;
        }
        let cause = format!(
            "it reads {}, but {event} on {}, and certificates would be useless. Set it, or turn on NTP",
            clock::format(clock::now()),
            earliest.date()
        );
        tracing::warn!("Waiting for the clock to be set: {cause}");
        let wait = self.supervisor.board().wait("the clock to be set");
        wait.because(cause);
        while clock::now() < earliest {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

/// The keys under `/bootstrap/`. Requests take the shapes that Kubernetes uses, since the endpoint may be kine.
struct Shelf {
    kv: KvClient<Channel>,
    supervisor: Supervisor,
}

impl Shelf {
    async fn list(&self) -> Vec<KeyValue> {
        let request = RangeRequest { key: KEY_PREFIX.into(), range_end: "/bootstrap0".into(), ..Default::default() };
        let attempt = || async { self.kv.clone().range(request.clone()).await.map_err(describe) };
        self.supervisor.retry("the datastore", Backoff::REMOTE, attempt).await.into_inner().kvs
    }

    /// False if the key is no longer at `revision`.
    async fn put(&self, key: &str, revision: i64, value: Vec<u8>) -> bool {
        let put = PutRequest { key: key.to_owned().into(), value: value.into(), ..Default::default() };
        self.if_unchanged(key, revision, request_op::Request::RequestPut(put)).await
    }

    /// First servers with different tokens write different keys, and both succeed. The later one withdraws.
    async fn keep_if_first(&self, key: &str) -> bool {
        let entries = self.list().await;
        let first = entries.iter().min_by_key(|entry| entry.create_revision);
        let Some(late) = entries.iter().find(|entry| entry.key == key && Some(*entry) != first) else { return true };
        let delete = DeleteRangeRequest { key: late.key.clone(), ..Default::default() };
        self.if_unchanged(key, late.mod_revision, request_op::Request::RequestDeleteRange(delete)).await;
        false
    }

    async fn if_unchanged(&self, key: &str, revision: i64, change: request_op::Request) -> bool {
        let read = request_op::Request::RequestRange(RangeRequest { key: key.to_owned().into(), ..Default::default() });
        let request = TxnRequest {
            compare: vec![Compare {
                key: key.to_owned().into(),
                target: compare::CompareTarget::Mod.into(),
                target_union: Some(compare::TargetUnion::ModRevision(revision)),
                ..Default::default()
            }],
            success: vec![RequestOp { request: Some(change) }],
            failure: (revision != 0).then_some(RequestOp { request: Some(read) }).into_iter().collect(),
        };
        let attempt = || async { self.kv.clone().txn(request.clone()).await.map_err(describe) };
        self.supervisor.retry("the datastore", Backoff::REMOTE, attempt).await.into_inner().succeeded
    }
}

fn describe(status: tonic::Status) -> String {
    std::error::Error::source(&status).map_or_else(|| status.message().to_owned(), coracle_watch::describe_chain)
}
