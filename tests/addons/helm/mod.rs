//! HelmChart and HelmChartConfig, with real helm.

mod sources;

use base64::prelude::*;
use serde_json::{Value, json};

use crate::harness::{PATIENCE, Sandbox, assert_mentions, eventually, holds};
use crate::world::world;
use sources::{PASSWORD, Registry, Repository, archive, content};

/// A namespace of one test.
struct Space<'a> {
    cluster: &'a Sandbox,
    name: &'static str,
}

impl<'a> Space<'a> {
    fn new(cluster: &'a Sandbox, name: &'static str) -> Self {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}).to_string();
        eventually("a namespace", PATIENCE, || cluster.try_apply(&namespace));
        Self { cluster, name }
    }

    fn try_kubectl(&self, words: &str) -> Result<String, String> {
        self.cluster.try_kubectl(&Vec::from_iter(["-n", self.name].into_iter().chain(words.split(' '))))
    }

    #[track_caller]
    fn kubectl(&self, words: &str) -> String {
        self.try_kubectl(words).unwrap()
    }

    fn get(&self, what: &str) -> Result<Value, String> {
        Ok(serde_json::from_str(&self.try_kubectl(&format!("get -o json {what}"))?).unwrap())
    }

    fn apply(&self, kind: &str, name: &str, body: Value) {
        let (version, field) = match kind {
            "Secret" => ("v1", "stringData"),
            "ConfigMap" => ("v1", "data"),
            _ => ("helm.cattle.io/v1", "spec"),
        };
        let metadata = json!({"name": name, "namespace": self.name});
        self.cluster
            .apply(&json!({"apiVersion": version, "kind": kind, "metadata": metadata, field: body}).to_string());
    }

    fn chart(&self, name: &str, spec: Value) {
        self.apply("HelmChart", name, spec);
    }

    fn patch(&self, name: &str, spec: Value) {
        let patch = json!({"spec": spec}).to_string();
        self.cluster.kubectl(&["-n", self.name, "patch", "helmchart", name, "--type=merge", "-p", &patch]);
    }

    /// Waits for that state of the chart's current spec, and returns its message.
    #[track_caller]
    fn reaches(&self, name: &str, reason: &str) -> String {
        eventually(&format!("{name} to be {reason}"), PATIENCE, || {
            let chart = self.get(&format!("helmchart/{name}"))?;
            let state = &chart["status"]["conditions"][0];
            let is_there = state["reason"] == reason && state["observedGeneration"] == chart["metadata"]["generation"];
            if is_there { Ok(state["message"].as_str().unwrap().to_owned()) } else { Err(state.to_string()) }
        })
    }

    #[track_caller]
    fn reaches_revision(&self, name: &str, revision: u32) {
        let expected = format!("revision {revision} is deployed");
        eventually(&expected, PATIENCE, || holds(&self.reaches(name, "Deployed"), &expected));
    }

    #[track_caller]
    fn await_event(&self, text: &str) -> String {
        eventually(text, PATIENCE, || {
            let events = self.try_kubectl("get events")?;
            holds(&events, text).map(|()| events)
        })
    }

    /// Until helm waits for the chart's hook.
    fn await_hook(&self, name: &str) {
        eventually("the hook", PATIENCE, || self.get(&format!("job/{name}-hook")));
    }

    /// The ConfigMap that the chart makes.
    #[track_caller]
    fn made(&self, name: &str) -> Value {
        self.get(&format!("configmap/{name}")).unwrap()
    }

    #[track_caller]
    fn values(&self, name: &str) -> Value {
        serde_json::from_str(self.made(name)["data"]["values"].as_str().unwrap()).unwrap()
    }

    /// The status of each revision, by helm's records.
    fn history(&self, name: &str) -> String {
        self.kubectl(&format!("get secrets -l owner=helm,name={name} -o jsonpath={{.items[*].metadata.labels.status}}"))
    }

    /// The ServiceAccounts and bindings of helm's runs for a chart.
    fn grants(&self, name: &str) -> usize {
        let all = self.kubectl("get serviceaccounts,clusterrolebindings -A -l coracle.io/helm-run -o name");
        all.matches(&format!("/helm-{name}-")).count()
    }
}

#[test]
fn a_chart_comes_from_a_repository_with_tls_and_a_password() {
    let world = world();
    let (space, host) = (Space::new(&world, "helm-repo"), world.host("agent-1"));
    let repository = Repository::start(&host, world.scratch(), &["charts.helm-repo.svc"]);
    let url = format!("https://{}:{}/charts", host.address(), repository.port);
    space.apply("Secret", "login", json!({"username": "reader", "password": "not-the-password"}));
    space.chart("app", json!({"repo": url, "chart": "app", "version": "1.0.0", "authSecret": {"name": "login"}}));
    assert_mentions(&space.reaches("app", "FetchFailed"), &["certificate"]);
    space.patch("app", json!({"repoCA": repository.ca}));
    assert_mentions(&space.reaches("app", "FetchFailed"), &["401"]);
    space.apply("Secret", "login", json!({"username": "reader", "password": PASSWORD}));
    space.reaches_revision("app", 1);
    let first = space.made("app");
    assert_eq!(first["data"]["version"], "1.0.0");

    // By its address, and by the name of a Service.
    space.apply("ConfigMap", "roots", json!({"any.pem": repository.ca}));
    let direct = format!("{url}/app-2.0.0.tgz");
    space.chart("url", json!({"chart": direct, "authSecret": {"name": "login"}, "repoCAConfigMap": {"name": "roots"}}));
    let inline = direct.replace("://", "://reader:s3cret%2Cpass%20word@");
    space.chart("unchecked", json!({"chart": inline, "insecureSkipTLSVerify": true}));
    world.apply(&format!(
        "{{apiVersion: v1, kind: Service, metadata: {{name: charts, namespace: helm-repo}}, spec: {{ports: [{{port: 443}}]}}}}
---
{{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{{name: '', port: {}}}],
 metadata: {{name: charts, namespace: helm-repo, labels: {{kubernetes.io/service-name: charts}}}},
 endpoints: [{{addresses: [{}]}}]}}",
        repository.port,
        host.address(),
    ));
    let inside = "https://charts.helm-repo.svc";
    space.chart(
        "named",
        json!({"repo": inside, "chart": "app", "repoCA": repository.ca, "authSecret": {"name": "login"}}),
    );
    // The index leads to another host than the repository's.
    assert_mentions(
        &eventually("a refusal", PATIENCE, || {
            let message = space.reaches("named", "FetchFailed");
            holds(&message, "401").map(|()| message)
        }),
        &["app-2.0.0.tgz"],
    );
    space.patch("named", json!({"authPassCredentials": true}));
    for name in ["url", "unchecked", "named"] {
        space.reaches_revision(name, 1);
        assert_eq!(space.made(name)["data"]["version"], "2.0.0");
    }

    // The default policy is to reinstall, but not for this.
    repository.set_up(false);
    space.patch("app", json!({"version": "^2"}));
    space.reaches("app", "FetchFailed");
    repository.set_up(true);
    space.reaches_revision("app", 2);
    let second = space.made("app");
    assert_eq!((&second["metadata"]["uid"], &second["data"]["version"]), (&first["metadata"]["uid"], &json!("2.0.0")));
    assert_mentions(&space.kubectl("get hc app"), &["REPO", "FAILED", "False", "Deployed"]);

    space.kubectl("delete helmchart app");
    assert_eq!((space.get("configmap/app").is_ok(), space.history("app")), (false, String::new()));
}

#[test]
fn a_chart_comes_from_an_oci_registry() {
    let world = world();
    let (space, host) = (Space::new(&world, "helm-oci"), world.host("agent-2"));
    let (secure, plain) = (Registry::start(&host, 5443, true), Registry::start(&host, 5080, false));
    let auths = json!({"auths": {&secure.address: {"auth": BASE64_STANDARD.encode(format!("reader:{PASSWORD}"))}}});
    space.apply("Secret", "docker", json!({".dockerconfigjson": auths.to_string()}));
    space.apply("Secret", "login", json!({"username": "reader", "password": PASSWORD}));
    let chart = |registry: &Registry| format!("oci://{}/charts/app", registry.address);
    space.chart("plain", json!({"chart": chart(&plain), "plainHTTP": true, "authSecret": {"name": "login"}}));
    space.chart("secure", json!({"chart": chart(&secure), "version": "1.0.0", "repoCA": secure.ca}));
    assert_mentions(&space.reaches("secure", "FetchFailed"), &["credential"]);
    space.patch("secure", json!({"dockerRegistrySecret": {"name": "docker"}}));
    for name in ["plain", "secure"] {
        space.reaches_revision(name, 1);
        assert_eq!(space.made(name)["data"]["version"], "1.0.0");
    }
}

#[test]
fn values_come_in_k3s_order_and_only_a_change_upgrades() {
    let world = world();
    let space = Space::new(&world, "helm-values");
    let layer = |from: usize| (from..5).map(|key| format!("k{key}: layer{from}\r\n")).collect::<String>();
    let secret = |name: &str| json!({"name": name, "keys": ["v"]});
    space.apply("Secret", "quiet", json!({"v": "quiet: before"}));
    space.apply("Secret", "config", json!({"v": layer(3)}));
    space.apply("HelmChartConfig", "app", json!({"valuesContent": layer(2), "valuesSecrets": [secret("config")]}));
    let set = json!({
        "k4": "set", "number": 3, "text": "3", "on": "true", "list[1]": "b", "one": "{a}", r"a\.b": "",
        "--flag": "--post-renderer=x,y=z\n--debug",
    });
    let quiet = json!({"name": "quiet", "keys": ["v"], "ignoreUpdates": true});
    let text = format!("\u{feff}{}list: [a, x, c]", layer(0));
    let spec =
        json!({"chartContent": content(), "valuesContent": text, "valuesSecrets": [secret("own"), quiet], "set": set});
    space.chart("app", spec);
    assert_mentions(&space.reaches("app", "MissingValues"), &["no Secret own"]);
    space.apply("Secret", "own", json!({"v": layer(1)}));
    space.reaches_revision("app", 1);
    let expected = json!({
        "k0": "layer0", "k1": "layer1", "k2": "layer2", "k3": "layer3", "k4": "set", "quiet": "before",
        "number": 3, "text": "3", "on": true, "list": ["a", "b", "c"], "one": ["a"], "a.b": "",
        "--flag": "--post-renderer=x,y=z\n--debug",
    });
    assert_eq!(space.values("app"), expected);

    space.apply("Secret", "quiet", json!({"v": "quiet: after"}));
    space.kubectl("label secret/own helmchart/app touched=yes");
    space.patch("app", json!({"backOffLimit": 5, "jobImage": "unused", "valuesContnet": "a: b"}));
    assert_mentions(&space.reaches("app", "Deployed"), &["revision 1 "]);
    space.await_event("spec.valuesContnet has no effect");

    space.apply("Secret", "own", json!({"v": "k1: changed"}));
    space.reaches_revision("app", 2);
    assert_eq!([&space.values("app")["k1"], &space.values("app")["quiet"]], ["changed", "after"]);
    space.await_event("jobImage has no effect");
    space.kubectl("delete helmchartconfig app");
    space.reaches_revision("app", 3);
    assert_eq!(space.values("app")["k3"], "layer0");

    space.apply("Secret", "own", json!({"v": "complain: swordfish"}));
    assert_mentions(&space.reaches("app", "UpgradeFailed"), &["will not take ***"]);
    assert!(!space.await_event("will not take").contains("swordfish"));
    space.patch("app", json!({"valuesContent": null, "valuesSecrets": null, "set": null, "valuesContnet": null}));
    space.reaches_revision("app", 4);
    assert_eq!(space.values("app"), json!({}));
}

#[test]
fn a_failed_release_is_reinstalled_or_left_as_its_policy_says() {
    let world = world();
    let space = Space::new(&world, "helm-failure");
    space.chart("again", json!({"chartContent": content(), "backOffLimit": 2}));
    space.chart("left", json!({"chartContent": content()}));
    space.apply("HelmChartConfig", "left", json!({"failurePolicy": "abort"}));
    let before = ["again", "left"].map(|name| {
        space.reaches_revision(name, 1);
        let uid = space.made(name)["metadata"]["uid"].clone();
        space.patch(name, json!({"set": {"broken": "true"}}));
        uid
    });
    assert_mentions(&space.reaches("left", "Aborted"), &["not a key", "roll back"]);
    assert_mentions(&space.reaches("again", "BackOffLimitExceeded"), &["not a key", "backOffLimit"]);
    assert_eq!([space.history("again"), space.history("left")], ["failed", "deployed failed"]);
    assert_mentions(&world.host("server-1").status().to_string(), &["helm: HelmChart helm-"]);
    for name in ["again", "left"] {
        space.patch(name, json!({"set": null}));
    }
    let after = ["again", "left"].map(|name| {
        space.reaches(name, "Deployed");
        space.made(name)["metadata"]["uid"].clone()
    });
    assert!(before[0] != after[0] && before[1] == after[1]);
}

#[test]
fn local_paths_and_extra_arguments_are_refused() {
    let world = world();
    let space = Space::new(&world, "helm-refusals");
    let needy = format!("dependencies: [{{name: other, version: 1.0.0, repository: 'file://{}'}}]", sources::CHART);
    let cases = [
        ("path", json!({"chart": sources::CHART}), "InvalidSpec", "local path"),
        ("file", json!({"chart": "app", "repo": "file:///var/lib"}), "InvalidSpec", "local path"),
        ("version", json!({"chart": "oci://localhost/a", "version": "--debug"}), "InvalidSpec", "not a version"),
        ("key", json!({"chartContent": content(), "set": {"a=1,b": 2}}), "InvalidSpec", "not one key"),
        (
            "needy",
            json!({"chartContent": BASE64_STANDARD.encode(archive(&needy))}),
            "InstallFailed",
            "missing in charts/",
        ),
    ];
    cases.iter().for_each(|(name, spec, ..)| space.chart(name, spec.clone()));
    for (name, _, reason, text) in cases {
        assert_mentions(&space.reaches(name, reason), &[text]);
    }
    space.await_event("local path");
    space.kubectl("delete helmcharts --all");
}

#[test]
fn helm_is_confined_and_a_slow_chart_holds_up_no_other() {
    let world = world();
    let (space, server) = (Space::new(&world, "helm-slow"), world.host("server-1"));
    space.chart("slow", json!({"chartContent": content(), "set": {"slow": "post-install", "password": "swordfish"}}));
    space.await_hook("slow");
    let process = format!("/proc/{}", server.sh("pgrep -f '^helm install --namespace=helm-slow'").trim());
    let files = server.sh(&format!("cd {process}/root; find . -type f ! -path './work/*' | sort"));
    assert_eq!(files, "./bin/helm\n./etc/hosts\n./etc/resolv.conf\n./etc/ssl/certs/ca-certificates.crt\n");
    assert_eq!(server.sh(&format!("cut -d' ' -f5 {process}/mountinfo | sort")), "/\n/bin/helm\n");
    let none = "0000000000000000";
    let rights = ["Uid:\t65527\t65527\t65527", "Gid:\t65527", "NoNewPrivs:\t1"].map(String::from);
    let sets = ["Inh", "Prm", "Eff", "Bnd", "Amb"].map(|set| format!("Cap{set}:\t{none}"));
    let expected: Vec<&str> = rights.iter().chain(&sets).map(String::as_str).collect();
    assert_mentions(&server.read(&format!("{process}/status")), &expected);
    assert_ne!(server.sh(&format!("readlink {process}/ns/pid")), server.sh("readlink /proc/self/ns/pid"));
    let kubeconfig: Value = serde_json::from_str(&server.read(&format!("{process}/root/work/kubeconfig"))).unwrap();
    let token = kubeconfig["users"][0]["user"]["token"].as_str().unwrap();
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    assert!(claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap() < 1000);
    let seen = server.sh(&format!("cat {process}/cmdline {process}/environ; ls -l {process}/fd"));
    assert!(!["swordfish", token, "/var/lib", "CORACLE"].iter().any(|text| seen.contains(text)), "{seen}");
    assert_eq!(space.grants("slow"), 2);

    server.write("/var/lib/coracle/server/static/charts/app.tgz", archive(""));
    let own = "https://%{KUBERNETES_API}%/static/charts/app.tgz";
    space.chart("quick", json!({"chart": own, "targetNamespace": "helm-target", "createNamespace": true}));
    space.reaches_revision("quick", 1);
    let target = Space { cluster: &world, name: "helm-target" };
    assert_eq!([target.history("quick"), space.history("slow")], ["deployed", "pending-install"]);

    // Neither a running helm nor a hook that can no longer be made keeps a namespace.
    space.chart("hooked", json!({"chartContent": content(), "set": {"slow": "pre-delete"}}));
    space.reaches_revision("hooked", 1);
    space.kubectl("delete namespace helm-slow --wait=false");
    eventually("the charts to go", PATIENCE, || match space.try_kubectl("get helmcharts -o name")? {
        left if left.is_empty() => Ok(()),
        left => Err(left),
    });
    assert!(target.get("configmap/quick").is_err() && server.try_run(&["test", "-e", &process]).is_err());
    assert_eq!(["slow", "quick", "hooked"].map(|name| space.grants(name)), [0; 3]);
}

pub fn before_off(cluster: &Sandbox) {
    let (space, server) = (Space::new(cluster, "helm-off"), cluster.host("server-1"));
    server.sh("cd $CORACLE_COMPONENTS_DIR/bin; mv helm away");
    space.chart("app", json!({"chartContent": content()}));
    space.await_event("lacks: helm; put programs in its bin directory");
    server.sh("cd $CORACLE_COMPONENTS_DIR/bin; mv away helm");
    space.reaches_revision("app", 1);
}

pub fn after_off(cluster: &Sandbox) {
    let space = Space::new(cluster, "helm-off");
    space.reaches("app", "ControllerDisabled");
    space.kubectl("delete helmchart app --timeout=100s");
    assert_eq!(space.history("app"), "deployed");
}

pub fn before_loss(cluster: &Sandbox) {
    let space = Space::new(cluster, "helm-loss");
    for name in ["settled", "busy"] {
        space.chart(name, json!({"chartContent": content()}));
    }
    ["settled", "busy"].iter().for_each(|name| space.reaches_revision(name, 1));
    space.patch("busy", json!({"set": {"slow": "post-upgrade"}}));
    space.await_hook("busy");
    space.apply("ConfigMap", "hurry", json!({"uid": space.made("busy")["metadata"]["uid"]}));
}

pub fn after_loss(cluster: &Sandbox) {
    let space = Space::new(cluster, "helm-loss");
    space.reaches_revision("busy", 2);
    assert_eq!([space.history("busy"), space.history("settled")], ["superseded deployed", "deployed"]);
    assert_eq!(space.made("busy")["metadata"]["uid"], space.made("hurry")["data"]["uid"]);
    assert_eq!(space.grants("busy"), 0);
}
