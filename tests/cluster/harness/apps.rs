//! Small workloads, and the questions that many tests ask about them.

use serde_json::Value;

use super::{BUSYBOX, Host, Outcome, PATIENCE, Sandbox, eventually};

impl Sandbox {
    /// Rolls out a Deployment and a Service, both called `name`, whose pod answers on port 8080 with its own name.
    /// `pod_spec` adds fields to the pod, as in `nodeName: agent-1`.
    #[track_caller]
    pub fn deploy_web(&self, name: &str, pod_spec: &str) {
        self.apply(&format!(
            "
apiVersion: apps/v1
kind: Deployment
metadata: {{name: {name}}}
spec:
  selector: {{matchLabels: {{app: {name}}}}}
  template:
    metadata: {{labels: {{app: {name}}}}}
    spec:
      terminationGracePeriodSeconds: 0
      {pod_spec}
      containers:
      - name: web
        image: {BUSYBOX}
        command: [sh, -c, 'hostname >/tmp/index.html; echo serving {name}; exec httpd -f -vv -p 8080 -h /tmp']
---
apiVersion: v1
kind: Service
metadata: {{name: {name}}}
spec:
  selector: {{app: {name}}}
  ports: [{{port: 80, targetPort: 8080}}]
"
        ));
        self.kubectl(&["rollout", "status", &format!("deployment/{name}"), "--timeout=180s"]);
    }

    #[track_caller]
    pub fn get(&self, what: &[&str]) -> Value {
        serde_json::from_str(&self.kubectl(&[&["get", "-o", "json"], what].concat())).expect("JSON")
    }

    #[track_caller]
    pub fn field(&self, object: &str, path: &str) -> String {
        self.kubectl(&["get", object, "-o", &format!("jsonpath={{{path}}}")])
    }

    #[track_caller]
    pub fn pod_of(&self, app: &str) -> String {
        self.kubectl(&["get", "pods", "-l", &format!("app={app}"), "-o", "jsonpath={.items[0].metadata.name}"])
    }

    pub fn try_exec(&self, app: &str, script: &str) -> Outcome {
        self.try_kubectl(&["exec", &format!("deployment/{app}"), "--", "sh", "-ec", script])
    }

    #[track_caller]
    pub fn exec(&self, app: &str, script: &str) -> String {
        super::command::must(self.try_exec(app, script))
    }

    /// Every container's id and restart count. Equal before and after means that no pod restarted.
    #[track_caller]
    pub fn containers(&self) -> String {
        let each = "{range .items[*].status.containerStatuses[*]}{.containerID} {.restartCount}{'\\n'}{end}";
        let containers = self.kubectl(&["get", "pods", "-A", "-o", &format!("jsonpath={each}")]);
        assert!(containers.contains("containerd://"), "no container runs");
        containers
    }

    /// The Service's address as part of a URL.
    #[track_caller]
    pub fn service_host(&self, name: &str) -> String {
        let address = self.field(&format!("service/{name}"), ".spec.clusterIP");
        if address.contains(':') { format!("[{address}]") } else { address }
    }
}

impl Host<'_> {
    /// `coracle status -o json`, ready or not; null when coracle does not answer.
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.sh("coracle status -o json || true")).unwrap_or_default()
    }

    /// The entry of one child in [`status`](Self::status).
    #[track_caller]
    pub fn process(&self, name: &str) -> Value {
        let status = self.status();
        status["processes"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|child| child["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    #[track_caller]
    pub fn command_line(&self, child: &str) -> Vec<String> {
        self.read(&format!("/proc/{}/cmdline", self.process(child)["pid"])).split('\0').map(str::to_owned).collect()
    }

    /// As behind NAT: only answers come in from outside, also for pods. TCP goes by its flags, since connection
    /// tracking may have started after the agent's own connections and would mistake their direction.
    pub fn close_every_port(&self) {
        self.sh("nft 'table inet closed { chain before { type filter hook prerouting priority -150
        iifname != eth0 accept; icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept
        tcp flags & (syn | ack) != syn accept; ct direction original drop; }; }'");
        let url = format!("https://{}:10250/", self.address());
        let outcome = self.sandbox.host("server-1").try_run(&["curl", "-ksS", "--connect-timeout", "1", &url]);
        assert_mentions(&outcome.expect_err("a closed port"), &["(28)"]);
    }

    pub fn try_fetch(&self, url: &str) -> Outcome {
        self.try_run(&["curl", "-fsS", "--max-time", "5", "--globoff", url])
    }

    #[track_caller]
    pub fn await_page(&self, url: &str) -> String {
        eventually(url, PATIENCE, || self.try_fetch(url))
    }

    #[track_caller]
    pub fn await_ready(&self) {
        eventually("coracle to be ready", PATIENCE, || self.try_sh("coracle status"));
    }

    /// Waits until coracle's status or output holds `text`.
    #[track_caller]
    pub fn await_word(&self, text: &str) {
        eventually(text, PATIENCE, || holds(&format!("{}\n{}", self.status(), self.logs()), text));
    }
}

/// For [`eventually`].
pub fn holds(output: &str, text: &str) -> Result<(), String> {
    if output.contains(text) { Ok(()) } else { Err(output.to_owned()) }
}

#[track_caller]
pub fn assert_mentions(output: &str, texts: &[&str]) {
    for text in texts {
        assert!(output.contains(text), "{text:?} is not in:\n{output}");
    }
}

/// Options of `sandbox start` with which coracle reads its wall clock from a file on the host, in libfaketime's format.
pub fn fake_clock(file: &str) -> Vec<String> {
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    assert!(std::path::Path::new(&library).exists(), "install libfaketime, as scripts/test does");
    let variables =
        [&format!("LD_PRELOAD={library}"), &format!("FAKETIME_TIMESTAMP_FILE={file}"), "FAKETIME_NO_CACHE=1"];
    let only_the_wall_clock = ["FAKETIME_DONT_FAKE_MONOTONIC=1", "NO_FAKE_STAT=1", "FAKETIME_DISABLE_SHM=1"];
    variables.into_iter().chain(only_the_wall_clock).map(|variable| format!("--env={variable}")).collect()
}
