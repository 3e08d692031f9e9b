//! Connects the encryption of Secrets to this server's keys and its kube-apiserver.

use std::sync::Arc;

use coracle_components::{Components, Program};
use coracle_config::{Args, EncryptionProvider, ServerSettings};
use coracle_control_plane::{Datastore, Keyring, Plan, SharedSettings};
use coracle_encryption::{ApiServer, Cipher, Encryption, Setup, Vault};
use coracle_pki::bootstrap::Bootstrap;
use coracle_supervise::{Supervisor, Tier};
use futures::future::BoxFuture;
use tokio::sync::watch;

use crate::api::Api;

struct Keys(Arc<Keyring>);

impl Vault for Keys {
    fn follow(&self) -> watch::Receiver<Arc<Bootstrap>> {
        self.0.data()
    }

    fn current(&self) -> BoxFuture<'_, Result<Bootstrap, String>> {
        Box::pin(async { self.0.current().await.map_err(|error| error.to_string()) })
    }

    fn update<'a>(
        &'a self,
        change: &'a (dyn Fn(&mut Bootstrap) -> Result<(), String> + Sync),
    ) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(self.0.update(change))
    }
}

/// A server that the others know of, and whose kube-apiserver may start.
pub(crate) struct Enrolled(Setup, Arc<Bootstrap>);

pub(crate) async fn enrol(
    settings: &ServerSettings,
    name: &str,
    plan: &Plan,
    datastore: &Datastore,
    keyring: &Arc<Keyring>,
    supervisor: &Supervisor,
) -> anyhow::Result<Enrolled> {
    let provider = settings.control_plane.secrets_encryption;
    let setup = Setup {
        name: name.to_owned(),
        host: coracle_host::hostname(),
        has_node: !settings.disabled.agent,
        is_shared: datastore.is_shared(),
        cipher: provider.map(|provider| match provider {
            EncryptionProvider::Aescbc => Cipher::Aescbc,
            EncryptionProvider::Secretbox => Cipher::Secretbox,
        }),
        obstacle: obstacle(&settings.control_plane.apiserver_args.merge(Args::new())),
        prefix: plan.apiserver.get("etcd-prefix").unwrap_or("/registry").to_owned(),
        datastore: datastore.channel(),
        vault: Box::new(Keys(Arc::clone(keyring))),
        supervisor: supervisor.clone(),
    };
    if let Some(wanted) = provider {
        warn_of_another_cipher(wanted, keyring.data(), supervisor);
    }
    let keys = setup.enrol().await.map_err(anyhow::Error::msg)?;
    Ok(Enrolled(setup, keys))
}

/// Among the user's arguments for kube-apiserver.
fn obstacle(given: &Args) -> Option<String> {
    let mut overrides = given.get_all("etcd-servers-overrides").into_iter().flat_map(|list| list.split(','));
    // Secrets that the datastore does not show would pass for rewritten, and lose their key.
    let cause = if given.get("encryption-provider-config").is_some() {
        "encryption-provider-config names keys of its own"
    } else if given.get("etcd-servers").is_some() {
        "etcd-servers may keep Secrets outside the datastore"
    } else if overrides.any(|entry| entry.starts_with("/secrets#")) {
        "etcd-servers-overrides keeps Secrets outside the datastore"
    } else {
        return None;
    };
    Some(format!("its --kube-apiserver-arg {cause}"))
}

impl Enrolled {
    pub(crate) fn start(self, api: &Api, plan: &Plan, components: &Components) -> Arc<Encryption> {
        let apiserver = api.apiserver.clone().map(|child| {
            let (plan, program) = (plan.clone(), components.path(Program::KubeApiserver));
            ApiServer {
                process: child.pid(),
                ready: api.ready.clone(),
                restart: Box::new(move || {
                    child.update(plan.apiserver_process(&program));
                    child.restart();
                }),
            }
        });
        Encryption::start(self.0, self.1, api.client.clone(), apiserver)
    }
}

/// Once a cluster has keys, they decide and not the flags, which may therefore change on one server at a time.
pub(crate) fn without_its_flags(mut settings: SharedSettings) -> SharedSettings {
    settings.retain(|flag, _| !flag.starts_with("secrets-encryption"));
    settings
}

fn warn_of_another_cipher(
    wanted: EncryptionProvider,
    mut data: watch::Receiver<Arc<Bootstrap>>,
    supervisor: &Supervisor,
) {
    let board = supervisor.board().clone();
    supervisor.background(Tier::Client, async move {
        loop {
            let keys = Arc::clone(&data.borrow_and_update());
            if String::from_utf8_lossy(keys.encryption_config().unwrap_or_default()).contains(&format!("\"{wanted}\""))
            {
                board.clear("encryption");
            } else {
                let advice = "change the flag, or run `coracle secrets-encrypt rotate-keys` here";
                let fault = format!("--secrets-encryption-provider is {wanted}, but Secrets have another cipher");
                board.warn("encryption", format!("{fault}; {advice}"));
            }
            if data.changed().await.is_err() {
                return;
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_do_not_change_for_secrets_that_are_kept_elsewhere() {
        let hinders = |key: &str, value: &str| {
            let mut given = Args::new();
            given.set(key, value);
            obstacle(&given).is_some()
        };
        assert!(hinders("etcd-servers", "https://192.0.2.1:2379"));
        assert!(hinders("etcd-servers-overrides", "/events#https://192.0.2.1:2379,/secrets#https://192.0.2.2:2379"));
        assert!(!hinders("etcd-servers-overrides", "/events#https://192.0.2.1:2379"));
    }
}
