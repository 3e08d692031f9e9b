//! Keeps a server's leaves current, and signs for its nodes.

use coracle_host::fs;
use time::OffsetDateTime;

use super::{Ca, Files, Leaf};
use crate::{
    Authority, CaHash, Chain, Credential, Error, Key, Lifetime, Passwd, PublicKey, Reason, Subject, Token, Usage,
    clock, kubeconfig,
};

const MASTERS: Option<&str> = Some("system:masters");
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// What this server is called.
#[derive(Clone, Debug, Default)]
pub struct Names {
    pub cluster_domain: String,
    /// Its node name, its addresses, the first Service address and `--tls-san`.
    pub own: Vec<String>,
}

impl Names {
    /// Every name and address by which clients may know the API.
    pub fn of_the_api(&self) -> std::collections::BTreeSet<String> {
        self.subject(Leaf::Gateway).1.names
    }

    fn subject(&self, leaf: Leaf) -> (Ca, Subject) {
        let host = || LOOPBACK.map(String::from).into_iter().chain(self.own.iter().cloned());
        let service = ["kubernetes", "kubernetes.default", "kubernetes.default.svc"].map(String::from);
        let api = host().chain(service).chain([format!("kubernetes.default.svc.{}", self.cluster_domain)]);
        match leaf {
            Leaf::Admin => (Ca::Client, Subject::client("system:admin", MASTERS)),
            Leaf::Supervisor => (Ca::Client, Subject::client("system:k3s-supervisor", MASTERS)),
            Leaf::ApiServerClient => (Ca::Client, Subject::client("system:apiserver", MASTERS)),
            Leaf::ControllerClient => (Ca::Client, Subject::client("system:kube-controller-manager", None)),
            Leaf::SchedulerClient => (Ca::Client, Subject::client("system:kube-scheduler", None)),
            Leaf::CloudControllerClient => (Ca::Client, Subject::client("k3s-cloud-controller-manager", None)),
            Leaf::ApiServerServing => (Ca::Server, Subject::server("kube-apiserver", api)),
            Leaf::ControllerServing => (Ca::Server, Subject::server("kube-controller-manager", LOOPBACK)),
            Leaf::SchedulerServing => (Ca::Server, Subject::server("kube-scheduler", LOOPBACK)),
            Leaf::Gateway => (Ca::Server, Subject { organization: Some("k3s"), ..Subject::server("k3s", api) }),
            Leaf::AuthProxy => (Ca::RequestHeader, Subject::client("system:auth-proxy", None)),
            Leaf::EtcdServer => {
                (Ca::EtcdServer, Subject { usage: Usage::Both, ..Subject::server("etcd-server", host()) })
            }
            Leaf::EtcdClient => (Ca::EtcdServer, Subject::client("etcd-client", None)),
            Leaf::EtcdPeer => (Ca::EtcdPeer, Subject { usage: Usage::Both, ..Subject::server("etcd-peer", host()) }),
        }
    }
}

/// The outcome of one pass over the leaves.
#[derive(Clone, Debug)]
pub struct Renewal {
    /// The leaves that were issued, each with the end of the one it replaced.
    pub issued: Vec<(Leaf, Option<OffsetDateTime>)>,
    pub next: OffsetDateTime,
}

pub struct Issuer {
    files: Files,
    authorities: Vec<Authority>,
    lifetime: Lifetime,
}

impl Issuer {
    /// Loads the authorities, and writes the files that derive from bootstrap data.
    pub fn open(files: Files, lifetime: Lifetime) -> Result<Self, Error> {
        let authorities = Ca::ALL.iter().map(|ca| Authority::load(&files.authority(*ca))).collect::<Result<_, _>>()?;
        let issuer = Self { files, authorities, lifetime };
        let files = &issuer.files;
        for ca in [Ca::Server, Ca::Client] {
            fs::write_if_changed(&files.signer(ca).certificate, issuer.authority(ca).certificate().pem(), 0o600)?;
        }
        let current =
            Key::parse(&fs::read(&files.service_keys())?).map_err(|error| error.in_file(&files.service_keys()))?;
        fs::write_if_changed(&files.current_service_key(), current.pem(), 0o600)?;
        Ok(issuer)
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    pub fn lifetime(&self) -> Lifetime {
        self.lifetime
    }

    pub fn authority(&self, ca: Ca) -> &Authority {
        &self.authorities[ca as usize]
    }

    pub fn sign(&self, ca: Ca, subject: &Subject, key: &PublicKey) -> Result<String, Error> {
        self.authority(ca).sign(subject, key, self.lifetime, clock::now())
    }

    /// Issues every leaf that has a reason to be. Keys stay unless a new one was ordered.
    pub fn renew(&self, names: &Names, now: OffsetDateTime) -> Result<Renewal, Error> {
        let mut renewal = Renewal { issued: Vec::new(), next: self.lifetime.end(now) };
        for leaf in Leaf::ALL {
            let ((ca, subject), pair) = (names.subject(leaf), self.files.leaf(leaf));
            let (authority, private) = (self.authority(ca), pair.wanted_key()?);
            let key = private.public();
            let present = Chain::load(&pair.certificate).ok();
            let issuers = std::slice::from_ref(authority.certificate());
            let reason = present.as_ref().map_or(Some(Reason::Missing), |chain| {
                subject.reason_to_issue(chain.first(), &key, issuers, self.lifetime, now)
            });
            let current = match (reason, present) {
                (None, Some(chain)) => chain,
                (reason, old) => {
                    tracing::debug!("Issuing {}: {}", leaf.stem(), reason.unwrap_or(Reason::Missing));
                    let pem = authority.sign(&subject, &key, self.lifetime, now)?;
                    pair.replace(&pem, &private)?;
                    renewal.issued.push((leaf, old.map(|chain| chain.first().not_after)));
                    Chain::parse(pem.as_bytes())?
                }
            };
            renewal.next = renewal.next.min(self.lifetime.renewal_time(current.first()));
        }
        Ok(renewal)
    }

    /// The kubeconfigs in `cred/`, pointed at `server`.
    pub fn write_kubeconfigs(&self, server: &str) -> Result<(), Error> {
        let ca = self.files.authority(Ca::Server).certificate;
        let mut clients = Leaf::ALL.into_iter().filter(|leaf| leaf.kubeconfig_name().is_some());
        clients.try_for_each(|leaf| {
            kubeconfig::write_referring(&self.files.kubeconfig(leaf), server, &ca, &self.files.leaf(leaf))
        })
    }

    /// Those of the controller manager and the scheduler that lead to the gateway at `server`.
    pub fn write_gateway_kubeconfigs(&self, server: &str) -> Result<(), Error> {
        let ca = self.files.authority(Ca::Server).certificate;
        [Leaf::ControllerClient, Leaf::SchedulerClient].into_iter().try_for_each(|leaf| {
            kubeconfig::write_referring(&self.files.gateway_kubeconfig(leaf), server, &ca, &self.files.leaf(leaf))
        })
    }

    pub fn token(&self, password: &str) -> Token {
        let ca_hash = Some(CaHash::of(self.authority(Ca::Server).bundle()));
        Token { ca_hash, credential: Credential::Password(password.to_owned()) }
    }

    /// `token`, `node-token` and `agent-token`.
    pub fn write_tokens(&self, passwd: &Passwd) -> Result<(), Error> {
        let files = &self.files;
        let line = |password: &str, user: &str| self.token(password).reveal(user) + "\n";
        fs::write_if_changed(&files.token(), line(&passwd.server, "server"), 0o600)?;
        fs::replace_symlink("token".as_ref(), &files.node_token())?;
        if passwd.agent == passwd.server {
            fs::replace_symlink("token".as_ref(), &files.agent_token())?;
        } else {
            fs::write_if_changed(&files.agent_token(), line(&passwd.agent, "node"), 0o600)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use time::Duration;

    use super::*;
    use crate::bootstrap::Bootstrap;

    #[test]
    fn only_leaves_with_a_reason_are_issued() {
        let dir = tempfile::tempdir().unwrap();
        let (files, mut data, now) = (Files::new(dir.path()), Bootstrap::default(), clock::now());
        data.complete(&files, None, now).unwrap();
        data.write(&files).unwrap();
        let issuer = Issuer::open(files.clone(), Lifetime::DEFAULT).unwrap();
        let mut names = Names { cluster_domain: "cluster.local".into(), own: vec!["box".into()] };
        let issued = |names: &Names, time| -> Vec<Leaf> {
            issuer.renew(names, time).unwrap().issued.into_iter().map(|(leaf, _)| leaf).collect()
        };
        assert_eq!(issued(&names, now), Leaf::ALL);
        assert_eq!(issued(&names, now + Duration::days(200)), []);

        names.own.push("192.0.2.9".into());
        assert_eq!(issued(&names, now), [Leaf::ApiServerServing, Leaf::Gateway, Leaf::EtcdServer, Leaf::EtcdPeer]);

        std::fs::write(files.leaf(Leaf::Admin).certificate, "junk").unwrap();
        std::fs::write(files.leaf(Leaf::AuthProxy).key, "").unwrap();
        assert_eq!(issued(&names, now), [Leaf::Admin, Leaf::AuthProxy]);

        let due = issuer.renew(&names, now).unwrap().next;
        assert_eq!((due - now + Duration::MINUTE).whole_days(), 245);
        assert_eq!(issued(&names, due), Leaf::ALL);
    }
}
