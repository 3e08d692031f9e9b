//! Chooses the datastore, and holds the flags against the cluster's keys in it.

use anyhow::{Result, bail};
use coracle_config::{DatastoreEndpoint, EncryptionProvider, Secret, ServerSettings};
use coracle_control_plane::{Bootstrapper, Datastore};
use coracle_etcd_api::client::Access;
use coracle_pki::server::{Ca, Files, Issuer};
use coracle_pki::{Pair, Token, encryption};
use coracle_supervise::{Board, Supervisor};

pub(crate) fn datastore(settings: &ServerSettings) -> Datastore {
    let given = &settings.datastore;
    match &given.endpoint {
        _ if settings.uses_managed_etcd() => Datastore::Etcd(crate::etcd::access(settings)),
        DatastoreEndpoint::Etcd(members) => {
            let identity =
                given.cert_file.clone().zip(given.key_file.clone()).map(|(certificate, key)| Pair { certificate, key });
            Datastore::Etcd(Access { members: members.clone(), ca: given.ca_file.clone(), identity })
        }
        DatastoreEndpoint::Sqlite(_) => Datastore::Embedded { socket: settings.layout.store_socket() },
        DatastoreEndpoint::Postgres(_) | DatastoreEndpoint::Mysql(_) => {
            Datastore::Shared { socket: settings.layout.store_socket() }
        }
    }
}

pub(crate) fn bootstrapper(settings: &ServerSettings, supervisor: &Supervisor) -> Result<Bootstrapper> {
    Ok(Bootstrapper {
        files: Files::new(&settings.layout.server()),
        server_password: password("--token", &settings.join.token)?,
        agent_password: password("--agent-token", &settings.agent_token)?,
        encrypt: settings.control_plane.secrets_encryption.map(|provider| match provider {
            EncryptionProvider::Aescbc => encryption::Provider::Aescbc,
            EncryptionProvider::Secretbox => encryption::Provider::Secretbox,
        }),
        joins: !settings.join.servers.is_empty(),
        supervisor: supervisor.clone(),
    })
}

/// The CA hash in `--token` matters only while a cluster is made, and must not seem to have changed one that exists.
pub(crate) fn compare_flags_with_keys(settings: &ServerSettings, issuer: &Issuer, board: &Board) -> Result<()> {
    let given = settings.join.token.as_ref().and_then(|token| token.expose().parse::<Token>().ok()?.ca_hash);
    let former = std::fs::read_to_string(issuer.files().former_ca_hashes()).unwrap_or_default();
    let given = given.filter(|hash| !former.lines().any(|line| line == hash.to_string()));
    if given.is_some_and(|hash| hash.vouched(issuer.authority(Ca::Server).bundle()).is_none()) {
        let (dir, file) = (settings.layout.root().display(), issuer.files().token());
        anyhow::ensure!(
            settings.join.servers.is_empty(),
            "{dir} holds another cluster than the one in --token; to join that one, run `coracle killall` and move {dir} away"
        );
        let advice = format!(
            "to join that one, give --server and an empty data directory; this one's token is in {}",
            file.display()
        );
        board.warn("token", format!("the CA hash in --token is another cluster's; {advice}"));
    }
    Ok(())
}

pub(crate) fn password(flag: &str, token: &Option<Secret>) -> Result<Option<String>> {
    let Some(token) = token else { return Ok(None) };
    match token.expose().parse::<Token>().as_ref().map(Token::password) {
        Ok(Some(password)) => Ok(Some(password.to_owned())),
        Ok(None) => {
            bail!("{flag} is a bootstrap token, which only joins agents; give a server the token in server/token")
        }
        Err(error) => bail!("{flag}: {error}"),
    }
}
