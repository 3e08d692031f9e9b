//! Two servers and an agent on one PostgreSQL or MariaDB, which runs on a fourth host.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::harness::{Background, Host, Outcome, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually, holds};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/databases");
const SERVER: &str = "/var/lib/coracle/server";
const PORT: &str = "5000";
const PASSWORD: &str = "hunter2";
const OUTAGE: Duration = Duration::from_secs(60);
const RECOVERY: Duration = Duration::from_secs(10);
const NOTES: &str = "https://127.0.0.1:6443/api/v1/namespaces/default/configmaps";
const OUR_METRICS: &str = "https://127.0.0.1:6443/v1-coracle/metrics";

#[test]
fn servers_share_postgresql_over_tls_and_ride_out_its_absence() {
    share("postgres", "postgres");
}

#[test]
fn servers_share_mariadb_and_ride_out_its_absence() {
    share("mariadb", "mysql");
}

fn share(engine: &'static str, kind: &str) {
    let cluster = Sandbox::bare(engine, &["--servers=2", "--agents=2"]);
    let [first, second, agent, database] =
        ["server-1", "server-2", "agent-1", "agent-2"].map(|name| cluster.host(name));
    let _database = start_database(engine, &cluster, &database);
    let world = World { engine, cluster: &cluster, first, second, agent, database };

    world.bad_endpoints_are_refused();
    world.both_start_at_once();
    world.status_describes_the_datastore(kind);
    // The database has no part in this, so once is enough.
    if engine == "postgres" {
        world.metrics_are_for_those_who_may_read_the_apis();
    }
    world.one_is_killed_and_returns_ahead_of_the_database();
    world.the_database_is_cut_off();
    world.the_password_is_nowhere();
    world.a_rotated_token_reaches_the_other();
    world.an_empty_database_is_refused();
}

fn start_database(engine: &str, cluster: &Sandbox, host: &Host) -> Background {
    let (run, dir) = (format!("{SCRIPTS}/run"), "/var/lib/database");
    let mut words = vec!["env", "LISTEN=0.0.0.0", &run, engine, dir, PORT];
    if engine == "postgres" {
        host.sh(&format!(
            "cd '{}'; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
             signed='-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE'
             $new -subj /CN=ca -keyout ca.key -out ca.crt
             $new $signed -subj /CN=coracle -keyout client.key -out client.crt
             $new $signed -subj /CN=database -keyout own.key -out own.crt -addext subjectAltName=IP:{}
             mkdir {dir}; cp ca.crt own.* {dir}",
            cluster.scratch().display(),
            host.address()
        ));
        words.extend(["ssl=on", "ssl_ca_file=../ca.crt", "ssl_cert_file=../own.crt", "ssl_key_file=../own.key"]);
    }
    let server = host.spawn(&words);
    let change = if engine == "postgres" { "PASSWORD" } else { "IDENTIFIED BY" };
    eventually("the database", PATIENCE, || {
        ask(engine, host, &format!("ALTER USER coracle {change} '{PASSWORD}'")).map_err(|all| all + &server.output())
    });
    server
}

fn ask(engine: &str, host: &Host, sql: &str) -> Outcome {
    host.try_run(&[&format!("{SCRIPTS}/ask"), engine, PORT, "", sql])
}

/// As the administrator, and much lighter than kubectl.
fn curl() -> String {
    let tls = format!("{SERVER}/tls");
    format!("curl -fsS --cacert {tls}/server-ca.crt --cert {tls}/client-admin.crt --key {tls}/client-admin.key")
}

/// A command that makes a ConfigMap. The shell expands `name`.
fn write(name: &str) -> String {
    let note = format!(r#"{{\"metadata\":{{\"name\":\"{name}\",\"labels\":{{\"note\":\"yes\"}}}}}}"#);
    format!(r#"{} -m 2 -o /dev/null {NOTES} --json "{note}""#, curl())
}

/// One connection that is never resumed, so all that it lacks was missed.
fn watch(server: &Host) -> Background {
    server.spawn(&["sh", "-c", &format!("exec {} -N '{NOTES}?labelSelector=note&watch=true'", curl())])
}

fn await_every_note(watch: &Background, listed_by: &Host) {
    let name = |note: &Value| note["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    eventually("the watch to have told of every note, once", PATIENCE, || {
        let list = listed_by.try_sh(&format!("{} '{NOTES}?labelSelector=note'", curl()))?;
        let list: Value = serde_json::from_str(&list).unwrap();
        let listed: Vec<String> = list["items"].as_array().unwrap().iter().map(name).collect();
        let events =
            watch.output().lines().map(|line| serde_json::from_str(line).unwrap_or_default()).collect::<Vec<Value>>();
        let mut seen: Vec<String> = events.iter().map(|event| name(&event["object"])).collect();
        seen.sort();
        if seen == listed && !seen.is_empty() { Ok(()) } else { Err(format!("{listed:?} but {}", watch.output())) }
    });
}

struct World<'a> {
    engine: &'static str,
    cluster: &'a Sandbox,
    /// A whole server.
    first: Host<'a>,
    /// No node, which keeps the test light.
    second: Host<'a>,
    agent: Host<'a>,
    database: Host<'a>,
}

impl World<'_> {
    fn endpoint(&self, password: &str, name: &str) -> String {
        let address = self.database.address();
        match self.engine {
            "postgres" => format!("postgres://coracle:{password}@{address}:{PORT}/{name}?sslmode=verify-full"),
            _ => format!("mysql://coracle:{password}@tcp({address}:{PORT})/{name}"),
        }
    }

    fn tls_flags(&self) -> Vec<String> {
        let dir = self.cluster.scratch().display();
        let files = [("cafile", "ca.crt"), ("certfile", "client.crt"), ("keyfile", "client.key")];
        let files = files.into_iter().filter(|_| self.engine == "postgres");
        files.map(|(flag, file)| format!("--datastore-{flag}={dir}/{file}")).collect()
    }

    fn launch(&self, server: &Host, flags: &[&str]) {
        let endpoint = format!("--env=CORACLE_DATASTORE_ENDPOINT={}", self.endpoint(PASSWORD, "cluster"));
        let tls = self.tls_flags();
        let tls: Vec<&str> = tls.iter().map(String::as_str).collect();
        server.start_with(&[&["--no-wait", &endpoint, "--"], flags, &tls].concat());
    }

    /// The output of a second server that must end by itself.
    fn refusal(&self, endpoint: &str) -> String {
        let flags = self.tls_flags().join(" ");
        let script = format!("timeout 170 coracle server --disable-agent {flags} --datastore-endpoint \"$0\"");
        let output = self.second.try_run(&["sh", "-c", &script, endpoint]).unwrap_err();
        let (_, output) = output.split_once("exit status: 1)").unwrap_or_else(|| panic!("{output}"));
        assert!(!output.contains("hunter"), "{output}");
        output.to_owned()
    }

    fn bad_endpoints_are_refused(&self) {
        let malformed = self.endpoint(PASSWORD, "cluster").replace(&format!(":{PORT}"), ":many");
        assert_mentions(&self.refusal(&malformed), &["--datastore-endpoint"]);
        self.second.sh("test ! -e /var/lib/coracle");
        assert_mentions(
            &self.refusal(&self.endpoint("hunter3", "cluster")),
            &["check the endpoint's user and password"],
        );
    }

    fn both_start_at_once(&self) {
        self.agent.start_with(&["--no-wait"]);
        std::thread::scope(|scope| {
            scope.spawn(|| self.launch(&self.first, &["--supervisor-metrics"]));
            self.launch(&self.second, &["--disable-agent", "--disable-scheduler"]);
        });
        [&self.first, &self.second, &self.agent].into_iter().for_each(Host::await_ready);
        let ca = format!("{SERVER}/tls/server-ca.crt");
        assert_eq!(self.first.read(&ca), self.second.read(&ca));
        self.await_endpoints(&[&self.first, &self.second]);
        if self.engine == "postgres" {
            let sql = "SELECT DISTINCT client_dn FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'coracle'";
            assert_eq!(ask(self.engine, &self.database, sql).unwrap(), "/CN=coracle\n");
        }

        for (writer, reader) in [(&self.first, &self.second), (&self.second, &self.first)] {
            let (watch, name) = (watch(reader), writer.name());
            writer.sh(&write(name).replace("-m 2", "-m 60"));
            reader.sh(&format!("{} {NOTES}/{name}", curl()));
            await_every_note(&watch, writer);
        }
        self.cluster.load(busybox_image());
        self.cluster.deploy_web("web", "nodeName: agent-1");
    }

    fn await_endpoints(&self, servers: &[&Host]) {
        let wanted: BTreeSet<String> = servers.iter().map(|server| server.address().to_string()).collect();
        eventually("the endpoints", PATIENCE, || {
            let endpoints = self.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes")?;
            let listed = endpoints["endpoints"].as_array().unwrap().iter();
            let listed: BTreeSet<String> = listed.map(|one| one["addresses"][0].as_str().unwrap().to_owned()).collect();
            if listed == wanted { Ok(()) } else { Err(format!("{listed:?}")) }
        });
    }

    /// Through the second server, which is never killed.
    fn get(&self, path: &str) -> Result<Value, String> {
        let json = self.second.try_sh(&format!("{} -m 10 https://127.0.0.1:6443{path}", curl()))?;
        Ok(serde_json::from_str(&json).unwrap())
    }

    fn await_renewals(&self, namespace: &str, lease: &str, count: usize) {
        let mut seen = BTreeSet::new();
        eventually(&format!("renewals of {lease}"), PATIENCE, || {
            let lease = self.get(&format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{lease}"))?;
            seen.insert(lease["spec"]["renewTime"].to_string());
            if seen.len() > count { Ok(()) } else { Err(lease.to_string()) }
        });
    }

    fn status_describes_the_datastore(&self, kind: &str) {
        let datastore = &self.second.status()["datastore"];
        assert_eq!(datastore["kind"], kind);
        for field in ["sizeBytes", "keys", "revision", "uncompactedRevisions"] {
            assert!(datastore[field].as_u64().is_some_and(|number| number > 100), "{field} in {datastore}");
        }
        assert_mentions(
            &self.second.sh("coracle status || true"),
            &["\nDatastore: ", " keys, revision ", "compaction"],
        );
    }

    fn metrics_are_for_those_who_may_read_the_apis(&self) {
        let usual = |server: &Host| server.sh(&format!("{} --compressed https://127.0.0.1:6443/metrics", curl()));
        let ours = ["\ncoracle_store_revision ", "\ncoracle_child_restarts_total{name=\"kube-apiserver\"} 0\n"];
        assert_mentions(&usual(&self.first), &[&ours[..], &["\napiserver_request_total{"]].concat());
        assert!(!usual(&self.second).contains("\ncoracle_"));

        let with =
            |credential: &str, url: &str| self.first.sh(&format!("curl -ksS -w %{{http_code}} {credential} {url}"));
        let token = format!("--oauth2-bearer {}", self.first.sh("kubectl create token default").trim());
        let kubelet =
            "--cert /var/lib/coracle/agent/client-kubelet.crt --key /var/lib/coracle/agent/client-kubelet.key";
        for (credential, code) in [("", "401"), ("--oauth2-bearer wrong", "401"), (&token, "403"), (kubelet, "403")] {
            for url in [OUR_METRICS, "https://127.0.0.1:6443/metrics"] {
                let answer = with(credential, url);
                assert!(answer.ends_with(code) && !answer.contains("coracle_store"), "{answer}");
            }
        }
        self.first.sh("kubectl create clusterrolebinding scraper --clusterrole system:monitoring --serviceaccount default:default --group system:nodes");
        for credential in [&token, kubelet] {
            eventually("the metrics", PATIENCE, || holds(&with(credential, OUR_METRICS), ours[0]));
        }
    }

    fn one_is_killed_and_returns_ahead_of_the_database(&self) {
        let lost = self.first.address();
        self.first.write(&format!("{SERVER}/db/state.db"), "as a move from SQLite leaves it");
        self.first.kill();
        eventually("a write", PATIENCE, || self.second.try_sh(&write("alone-$$")));
        self.await_endpoints(&[&self.second]);
        self.await_renewals("kube-system", "kube-controller-manager", 1);
        eventually("exec", PATIENCE, || self.second.try_sh("kubectl exec deployment/web -- true"));

        let rule = format!("type filter hook input priority 0; ip saddr {lost} drop");
        self.database.sh(&format!("nft 'table inet deaf {{ chain input {{ {rule}; }}; }}'"));
        self.launch(&self.first, &["--server", &format!("https://{}:6443", self.second.address())]);
        self.await_cause(&self.first);
        eventually("the kubelet", PATIENCE, || self.first.try_fetch("http://127.0.0.1:10248/healthz"));
        assert_eq!(self.first.process("kube-apiserver"), Value::Null);
        self.database.sh("nft delete table inet deaf");
        self.first.await_ready();
        self.await_endpoints(&[&self.first, &self.second]);
    }

    fn await_cause(&self, server: &Host) {
        let address = self.database.address().to_string();
        eventually("the cause in the status", OUTAGE, || {
            let status = server.status();
            let mut waits = status["waiting"].as_array().into_iter().flatten().map(Value::to_string);
            let names_it = waits.any(|wait| wait.contains("the datastore to") && wait.contains(&address));
            assert!(!status.to_string().contains(PASSWORD), "{status}");
            if names_it && status["ready"] == false { Ok(()) } else { Err(status.to_string()) }
        });
    }

    fn the_database_is_cut_off(&self) {
        let servers = [&self.first, &self.second];
        let stay =
            "kubectl exec deployment/web -- sh -c 'echo here; until test -e /tmp/over; do sleep 1; done; echo stayed'";
        let sessions = servers.map(|server| {
            eventually("the tunnel", PATIENCE, || server.try_sh("kubectl exec deployment/web -- true"));
            let session = server.spawn(&["sh", "-c", stay]);
            session.await_output("here");
            session
        });
        let service = format!("http://{}", self.cluster.service_host("web"));
        let ready_since = || {
            let each = r#"{range .items[*]}{.spec.taints}{.status.conditions[?(@.type=="Ready")]['status','lastTransitionTime']}{"\n"}{end}"#;
            self.cluster.kubectl(&["get", "nodes", "-o", &format!("jsonpath={each}")])
        };
        eventually("untainted nodes", PATIENCE, || {
            Some(ready_since()).filter(|all| !all.lines().all(|node| node.starts_with("True "))).map_or(Ok(()), Err)
        });
        let steady = || {
            let tunnels: Vec<String> =
                self.agent.logs().lines().filter(|line| line.contains("tunnel")).map(Into::into).collect();
            let programs = servers.map(|server| server.process("kube-apiserver")["pid"].clone());
            (self.cluster.containers(), self.cluster.pod_of("web"), ready_since(), tunnels, programs)
        };
        let before = steady();
        holds(&before.3.concat(), "Opened a tunnel").unwrap();
        // Some of these are cut in the middle, and nobody knows at once whether they took effect.
        let watches = servers.map(watch);
        let mut writers = servers.map(|server| {
            let write = write(&format!("{}-$n", server.name()));
            let script =
                format!("for n in $(seq 900); do test -e /run/over && exit; {write} && echo wrote; sleep 0.3; done");
            let writer = server.spawn(&["sh", "-c", &script]);
            writer.await_output("wrote");
            writer
        });

        self.database.cut();
        let began = Instant::now();
        servers.into_iter().for_each(|server| self.await_cause(server));
        let noticed = began.elapsed();
        assert_mentions(&self.second.sh(&format!("{} {OUR_METRICS}", curl())), &["\ncoracle_store_writable 0\n"]);
        std::thread::sleep(OUTAGE.saturating_sub(began.elapsed()));
        holds(&self.agent.try_fetch(&service).unwrap(), "web-").unwrap();
        assert!(self.first.try_sh(&write("impossible")).is_err());
        self.database.heal();

        let back = Instant::now();
        for server in servers {
            let write = write(&format!("back-{}-$$", server.name()));
            eventually("a write", RECOVERY.saturating_sub(back.elapsed()), || server.try_sh(&write));
        }
        let written = back.elapsed();
        servers.into_iter().for_each(Host::await_ready);
        eprintln!(
            "{}: noticed after {noticed:.1?}; writes {written:.1?} and ready {:.1?} after its return",
            self.engine,
            back.elapsed()
        );

        for (server, writer) in servers.into_iter().zip(&mut writers) {
            server.sh("touch /run/over");
            writer.wait();
        }
        watches.iter().zip(servers.into_iter().rev()).for_each(|(watch, other)| await_every_note(watch, other));
        self.cluster.exec("web", "touch /tmp/over");
        sessions.iter().for_each(|session| session.await_output("stayed"));
        // By then a leader has looked at the nodes, and a node that is heard again is safe.
        self.await_renewals("kube-system", "kube-controller-manager", 4);
        ["server-1", "agent-1"].into_iter().for_each(|node| self.await_renewals("kube-node-lease", node, 1));
        assert_eq!(steady(), before);
        self.await_endpoints(&servers);
    }

    fn the_password_is_nowhere(&self) {
        assert!(!self.cluster.kubectl(&["get", "nodes,leases", "-A", "-o", "json"]).contains(PASSWORD));
        let endpoint = self.endpoint(PASSWORD, "cluster");
        let shown = self.first.run(&["coracle", "config", "show", "server", "--datastore-endpoint", &endpoint]);
        assert!(shown.contains("datastore-endpoint") && !shown.contains(PASSWORD), "{shown}");
        for server in [&self.first, &self.second] {
            assert!(!server.logs().contains(PASSWORD));
            let search = "grep -rlas 'hunte[r]' /proc/[0-9]*/environ /proc/[0-9]*/cmdline /var/lib/coracle/logs /var/lib/coracle/server || true";
            // `coracle snapshot` learns from this file where the datastore is.
            let kept = format!("{SERVER}/snapshot-settings.json");
            assert_eq!(server.sh(search), format!("/proc/{}/environ\n{kept}\n", server.coracle_pid().unwrap()));
            assert_eq!(server.run(&["stat", "-c", "%a", &kept]), "600\n");
        }
    }

    fn a_rotated_token_reaches_the_other(&self) {
        self.first.sh("coracle token rotate --new-token rotated");
        eventually("the new token", PATIENCE, || holds(&self.second.read(&format!("{SERVER}/token")), ":rotated"));
    }

    fn an_empty_database_is_refused(&self) {
        self.second.stop();
        let refusal = self.refusal(&self.endpoint(PASSWORD, "another"));
        assert_mentions(&refusal, &["its datastore is empty", "coracle snapshot restore"]);
        self.first.stop();
        let forgotten = self.first.try_sh("timeout 170 coracle server --datastore-endpoint sqlite://").unwrap_err();
        assert_mentions(&forgotten, &["last ran on PostgreSQL or MySQL"]);
    }
}
