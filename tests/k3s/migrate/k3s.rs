//! A stand-in for k3s: its files as it writes them, made with nothing of Coracle's, and the real programs inside it.

#[path = "../../store/rig/kine.rs"]
mod kine;

use std::num::NonZeroU32;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::{aead, pbkdf2};
use base64::prelude::*;
use serde_json::{Value, json};

use crate::harness::{Background, Host, Outcome, PATIENCE, busybox_image, eventually};

pub const DATA: &str = "/var/lib/rancher/k3s";
pub const VERSION: &str = "v1.34.3+k3s1";
/// A copy of the admin kubeconfig, as someone keeps it on a laptop.
pub const OLD_KUBECONFIG: &str = "/var/lib/old.kubeconfig";
/// k3s reads this as an octal number,
const WRITTEN_TOKEN: &str = "0123456";
/// and so runs with this one.
const PASSWORD: &str = "42798";
const DATABASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/databases");
const ISSUER: &str = "https://kubernetes.default.svc.cluster.local";

#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Sqlite,
    Postgres,
    Mariadb,
    Etcd,
}

impl Store {
    fn engine(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Postgres => Some(("postgres", "postgres://coracle:secret@127.0.0.1:5000/kubernetes?sslmode=disable")),
            Self::Mariadb => Some(("mariadb", "mysql://coracle:secret@tcp(127.0.0.1:5000)/kubernetes")),
            Self::Sqlite | Self::Etcd => None,
        }
    }
}

pub struct K3s<'a> {
    pub host: &'a Host<'a>,
    pub store: Store,
    /// etcd's `--initial-cluster`.
    members: String,
    running: Vec<(&'static str, Background)>,
    _database: Option<Background>,
}

const AUTHORITIES: &str = r#"
ca() {
  key $1
  openssl req -x509 -new -key $1.key -subj /CN=$2-ca@1700000000 -set_serial 0 -days 3650 -out $1.crt \
    -addext keyUsage=critical,digitalSignature,keyEncipherment,keyCertSign
}
ca server-ca k3s-server; ca client-ca k3s-client; ca request-header-ca k3s-request-header
ca etcd/server-ca etcd-server; ca etcd/peer-ca etcd-peer
cp server-ca.crt server-ca.nochain.crt; cp client-ca.crt client-ca.nochain.crt
openssl genrsa -traditional -out service.key 2048; cp service.key service.current.key
printf %s $(openssl rand -hex 48) >../cred/ipsec.psk
printf '{"kind":"EncryptionConfiguration","apiVersion":"apiserver.config.k8s.io/v1","resources":[{"resources":["secrets"],"providers":[{"aescbc":{"keys":[{"name":"aescbckey","secret":"%s"}]}},{"identity":{}}]}]}' \
  $(openssl rand -base64 32) >../cred/encryption-config.json
printf start-%s $(sha256sum <../cred/encryption-config.json | cut -c-64) >../cred/encryption-state.json
printf '%s,node,node,k3s:agent\n%s,server,server,k3s:server\n' $PASSWORD $PASSWORD >../cred/passwd
echo "K10$(sha256sum <server-ca.crt | cut -c-64)::server:$PASSWORD" >../token
"#;

const LEAVES: &str = r#"
leaf() {
  key $1
  openssl req -x509 -new -key $1.key -subj $3 -CA $2.crt -CAkey $2.key -days 365 -out $1.crt \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=$4 ${5:+-addext subjectAltName=$5}
  cat $2.crt >>$1.crt
}
names=DNS:localhost,DNS:$(hostname),IP:127.0.0.1,IP:$ADDRESS
leaf client-admin client-ca /O=system:masters/CN=system:admin clientAuth
leaf client-kube-apiserver client-ca /O=system:masters/CN=system:apiserver clientAuth
leaf client-auth-proxy request-header-ca /CN=system:auth-proxy clientAuth
leaf serving-kube-apiserver server-ca /CN=kube-apiserver serverAuth $names,DNS:kubernetes,IP:10.43.0.1
leaf etcd/client etcd/server-ca /CN=etcd-client clientAuth
leaf etcd/server-client etcd/server-ca /CN=etcd-server serverAuth,clientAuth $names
leaf etcd/peer-server-client etcd/peer-ca /CN=etcd-peer serverAuth,clientAuth $names
leaf ../../agent/client-kubelet client-ca /O=system:nodes/CN=system:node:$(hostname) clientAuth
cp server-ca.crt client-ca.crt ../../agent
ln -s $PWD/../token ../node-token; ln -s $PWD/../token ../agent-token
cat >/etc/rancher/k3s/k3s.yaml <<END
apiVersion: v1
kind: Config
current-context: default
contexts: [{name: default, context: {cluster: default, user: default}}]
clusters:
- {name: default, cluster: {server: "https://127.0.0.1:6443", certificate-authority-data: $(base64 -w0 server-ca.crt)}}
users:
- name: default
  user: {client-certificate-data: $(base64 -w0 client-admin.crt), client-key-data: $(base64 -w0 client-admin.key)}
END
"#;

/// What every node has: the installer's two files, a password, and an image.
pub fn install_node(host: &Host, role: &str, variables: &str) {
    let name = if role == "server" { "k3s" } else { "k3s-agent" };
    let unit = format!(
        "[Unit]\nDescription=Lightweight Kubernetes\nAfter=network-online.target\n\n[Install]\nWantedBy=multi-user.target\n\n\
         [Service]\nType=notify\nEnvironmentFile=-/etc/default/%N\nEnvironmentFile=-/etc/sysconfig/%N\n\
         EnvironmentFile=-/etc/systemd/system/{name}.service.env\nKillMode=process\nDelegate=yes\nRestart=always\n\
         ExecStartPre=-/sbin/modprobe overlay\nExecStart=/usr/local/bin/k3s \\\n    {role} \\\n\t'--node-label' \\\n\t'from=unit' \\\n\n"
    );
    host.write(&format!("/etc/systemd/system/{name}.service"), unit);
    host.write(&format!("/etc/systemd/system/{name}.service.env"), variables);
    host.write("/etc/rancher/node/password", format!("{}\n", node_password(host.name())));
    host.write(
        &format!("{DATA}/data/current/bin/k3s"),
        format!("#!/bin/sh\necho 'k3s version {VERSION} (0abc1234)'\n"),
    );
    let image = busybox_image().display();
    host.sh(&format!("cd {DATA}; chmod +x data/current/bin/k3s; mkdir -p agent/images; cp '{image}' agent/images"));
}

fn node_password(node: &str) -> String {
    hex::encode(&digest(&SHA256, node.as_bytes()).as_ref()[..16])
}

impl<'a> K3s<'a> {
    /// `servers` are all of the cluster's. One after the first takes the authorities from that.
    pub fn install(host: &'a Host<'a>, store: Store, servers: &[&Host]) -> Self {
        let (first, is_first) = (servers[0], servers[0].name() == host.name());
        let variables = match (store.engine(), store) {
            (Some((_, endpoint)), _) => format!("K3S_DATASTORE_ENDPOINT='{endpoint}'\n"),
            (_, Store::Etcd) if is_first => "K3S_CLUSTER_INIT='true'\n".to_owned(),
            (_, Store::Etcd) => format!("K3S_URL='https://{}:6443'\n", first.address()),
            _ => String::new(),
        };
        install_node(host, "server", &variables);
        host.write("/etc/rancher/k3s/config.yaml", format!("token: {WRITTEN_TOKEN}\nsecrets-encryption: true\n"));
        let in_tls = |script: &str| {
            host.sh(&format!(
                "umask 077; mkdir -p {DATA}/server; cd {DATA}/server; mkdir -p tls/etcd cred db manifests; cd tls
                 PASSWORD={PASSWORD} ADDRESS={}; key() {{ openssl ecparam -name prime256v1 -genkey -noout -out $1.key; }}
                 {script}",
                host.address()
            ))
        };
        if is_first {
            in_tls(AUTHORITIES);
        } else {
            let files = first.sh(&format!("tar c -C {DATA}/server tls cred token | base64"));
            host.write("/var/lib/first.tar", files);
            in_tls("base64 -d /var/lib/first.tar | tar x -C ..");
        }
        in_tls(&format!("{LEAVES}cp /etc/rancher/k3s/k3s.yaml {OLD_KUBECONFIG}"));
        let member = |server: &&Host| format!("{}-0a1b2c3d=https://{}:2380", server.name(), server.address());
        if store == Store::Etcd {
            host.write(&format!("{DATA}/server/db/etcd/name"), format!("{}-0a1b2c3d", host.name()));
        }
        let database = store.engine().map(|(engine, _)| {
            let server = host.spawn(&[&format!("{DATABASES}/run"), engine, "/var/lib/database", "5000"]);
            let ask = [&format!("{DATABASES}/ask"), engine, "5000", "", "SELECT 1"];
            eventually("the database", PATIENCE, || host.try_run(&ask).map_err(|said| said + &server.output()));
            server
        });
        let members = Vec::from_iter(servers.iter().map(member)).join(",");
        Self { host, store, members, running: Vec::new(), _database: database }
    }

    fn spawn(&mut self, name: &'static str, command: &str) {
        let script = format!("cd {DATA}/server; echo $$ >/run/{name}.pid; exec {command}");
        self.running.push((name, self.host.spawn(&["sh", "-ec", &script])));
    }

    pub fn start_store(&mut self) {
        if self.store != Store::Etcd {
            let sqlite = "sqlite://./db/state.db?_journal=WAL&cache=shared&_busy_timeout=30000&_txlock=immediate";
            let (kine, endpoint) = (kine::kine_program(), self.store.engine().map_or(sqlite, |(_, endpoint)| endpoint));
            let listen = "--metrics-bind-address 0 --listen-address unix://kine.sock";
            return self.spawn("store", &format!("'{}' --endpoint '{endpoint}' {listen}", kine.display()));
        }
        // Current k3s has etcd 3.6, which Coracle does not bring.
        let etcd = std::env::var("ETCD_OF_K3S").unwrap_or("etcd".into());
        let (own, members) = (format!("https://{}", self.host.address()), &self.members);
        // With the last two, what follows the last deletion is only in the log.
        let command = format!(
            "{etcd} --name $(cat db/etcd/name) --data-dir db/etcd --initial-cluster {members} \
             --listen-client-urls https://127.0.0.1:2379,{own}:2379 --advertise-client-urls {own}:2379 \
             --listen-peer-urls {own}:2380 --initial-advertise-peer-urls {own}:2380 --election-timeout 2500 \
             --cert-file tls/etcd/server-client.crt --key-file tls/etcd/server-client.key --client-cert-auth \
             --trusted-ca-file tls/etcd/server-ca.crt --peer-trusted-ca-file tls/etcd/peer-ca.crt --peer-client-cert-auth \
             --peer-cert-file tls/etcd/peer-server-client.crt --peer-key-file tls/etcd/peer-server-client.key \
             --backend-batch-interval 1h --backend-batch-limit 1000000"
        );
        self.spawn("store", &command);
    }

    pub fn start(&mut self) {
        self.start_store();
        eventually("k3s's datastore", PATIENCE, || {
            self.etcdctl("get /registry/health").map_err(|it| it + &self.output())
        });
        let store = match self.store {
            Store::Etcd => {
                "https://127.0.0.1:2379 --etcd-cafile tls/etcd/server-ca.crt --etcd-certfile tls/etcd/client.crt \
                 --etcd-keyfile tls/etcd/client.key"
            }
            _ => "unix://kine.sock",
        };
        let command = format!(
            "kube-apiserver --etcd-servers {store} --secure-port 6443 --advertise-address {} --cert-dir /run/temporary \
             --service-cluster-ip-range 10.43.0.0/16 --authorization-mode Node,RBAC --client-ca-file tls/client-ca.crt \
             --tls-cert-file tls/serving-kube-apiserver.crt --tls-private-key-file tls/serving-kube-apiserver.key \
             --service-account-issuer {ISSUER} --api-audiences {ISSUER},k3s --service-account-key-file tls/service.key \
             --service-account-signing-key-file tls/service.current.key \
             --encryption-provider-config cred/encryption-config.json",
            self.host.address()
        );
        self.spawn("api", &command);
        let ready = format!("{} https://127.0.0.1:6443/readyz", curl());
        eventually("k3s's API", PATIENCE, || self.host.try_sh(&ready).map_err(|said| said + &self.output()));
    }

    fn output(&self) -> String {
        let tail = |all: String| Vec::from_iter(all.lines().rev().take(15)).join("\n");
        self.running.iter().map(|(name, program)| format!("\n== {name}\n{}", tail(program.output()))).collect()
    }

    /// With no time to tidy up.
    pub fn kill(&mut self) {
        while let Some((name, mut program)) = self.running.pop() {
            self.host.sh(&format!("kill -9 $(cat /run/{name}.pid)"));
            program.wait();
        }
    }

    pub fn etcdctl(&self, words: &str) -> Outcome {
        let way = match self.store {
            Store::Etcd => {
                "https://127.0.0.1:2379 --cacert tls/etcd/server-ca.crt --cert tls/etcd/client.crt --key tls/etcd/client.key"
            }
            _ => "unix://kine.sock",
        };
        self.host.try_sh(&format!("cd {DATA}/server; etcdctl --endpoints {way} {words}"))
    }

    /// Stores the cluster's keys under the token.
    pub fn seal_bootstrap_data(&self) {
        let authorities = [
            ("ServerCA", "server-ca"),
            ("ClientCA", "client-ca"),
            ("RequestHeaderCA", "request-header-ca"),
            ("ETCDServerCA", "etcd/server-ca"),
            ("ETCDPeerCA", "etcd/peer-ca"),
        ];
        let pair = |(name, file): (&str, &str)| {
            [(name.to_owned(), format!("tls/{file}.crt")), (format!("{name}Key"), format!("tls/{file}.key"))]
        };
        let others = [
            ("ServiceKey", "tls/service.key"),
            ("PasswdFile", "cred/passwd"),
            ("IPSECKey", "cred/ipsec.psk"),
            ("EncryptionConfig", "cred/encryption-config.json"),
            ("EncryptionHash", "cred/encryption-state.json"),
        ];
        let mut plain = json!({});
        for (name, file) in authorities.into_iter().flat_map(pair).chain(others.map(|(a, b)| (a.into(), b.into()))) {
            let facts = self.host.sh(&format!("cd {DATA}/server; date -ur {file} +%FT%T.%NZ; base64 -w0 {file}"));
            let (time, content) = facts.split_once('\n').unwrap();
            plain[name] = json!({"Timestamp": time, "Content": content});
        }
        let (salt, nonce, mut key, mut sealed) = ("0011223344556677", [7; 12], [0; 32], plain.to_string().into_bytes());
        let rounds = NonZeroU32::new(4096).unwrap();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA1, rounds, salt.as_bytes(), PASSWORD.as_bytes(), &mut key);
        let cipher = aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_256_GCM, &key).unwrap());
        cipher
            .seal_in_place_append_tag(aead::Nonce::assume_unique_for_key(nonce), aead::Aad::empty(), &mut sealed)
            .unwrap();
        let name = format!("/bootstrap/{}", &hex::encode(digest(&SHA256, PASSWORD.as_bytes()))[..12]);
        let value = format!("{salt}:{}", BASE64_STANDARD.encode([&nonce[..], &sealed].concat()));
        self.host.write("/run/txn", format!("mod(\"{name}\") = \"0\"\n\nput {name} {value}\n\n\n"));
        assert!(self.etcdctl("txn </run/txn").unwrap().contains("SUCCESS"));
    }

    pub fn node_password_secret(&self, node: &str) -> Value {
        let (salt, password) = ("a1b2c3d4e5f60718", node_password(node));
        let key = self.host.sh(&format!(
            "openssl kdf -binary -keylen 64 -kdfopt pass:{password} -kdfopt hexsalt:{salt} -kdfopt n:32768 -kdfopt r:8 \
             -kdfopt p:1 SCRYPT | base64 -w0"
        ));
        json!({
            "apiVersion": "v1", "kind": "Secret", "immutable": true,
            "metadata": {"name": format!("{node}.node-password.k3s"), "namespace": "kube-system"},
            "stringData": {"hash": format!("$1:{salt}:15:8:1:{}", key.trim_end_matches('='))},
        })
    }

    /// Changes whenever anything of k3s's does, but for the paths that match `except`.
    pub fn fingerprint(&self, except: &str) -> String {
        // Any reader of a killed SQLite makes the log's index anew.
        let files = "find /var/lib/rancher /etc/rancher /etc/systemd/system/k3s.service* -type f ! -name state.db-shm";
        let files = self.host.sh(&format!("{files} | grep -Ev '{except}' | sort | xargs cksum"));
        let rows = self.store.engine().map(|(engine, _)| {
            let sql = "SELECT count(*), sum(id), sum(prev_revision), sum(length(value)) FROM kine";
            self.host.run(&[&format!("{DATABASES}/ask"), engine, "5000", "kubernetes", sql])
        });
        files + &rows.unwrap_or_default()
    }
}

/// As k3s's administrator.
pub fn curl() -> String {
    let tls = format!("{DATA}/server/tls");
    format!("curl -fsS --cacert {tls}/server-ca.crt --cert {tls}/client-admin.crt --key {tls}/client-admin.key")
}
