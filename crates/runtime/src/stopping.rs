//! Stops this node's containers as the kubelet would, but with no word to the API, which may be gone.
//!
//! The kubelet's own graceful shutdown marks each pod as failed, so one without a controller never comes back.
//! What it needs to stop a container it leaves in the container's annotations, and those are read here.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use prost::Message;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use crate::containerd::client::Client;
use crate::error::Error;

const GRACE: &str = "io.kubernetes.pod.terminationGracePeriod";
const PRE_STOP: &str = "io.kubernetes.container.preStopHandler";
const PORTS: &str = "io.kubernetes.container.ports";
pub(crate) const DEFAULT_GRACE: Duration = Duration::from_secs(30);
/// What the kubelet leaves a container whose hook has used up its time.
const LEAST_GRACE: Duration = Duration::from_secs(2);
/// For containerd to answer, beyond any grace period. It does not while a container waits on a dead mount.
const PATIENCE: Duration = Duration::from_secs(15);
const RUNNING: i32 = 1;

type Words = BTreeMap<String, String>;

#[derive(Clone, PartialEq, Message)]
struct Containers {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Container>,
}

#[derive(Clone, PartialEq, Message)]
struct Container {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    sandbox: String,
    #[prost(int32, tag = "6")]
    state: i32,
    #[prost(btree_map = "string, string", tag = "9")]
    annotations: Words,
}

#[derive(Clone, PartialEq, Message)]
struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Sandbox>,
}

#[derive(Clone, PartialEq, Message)]
struct Sandbox {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(btree_map = "string, string", tag = "5")]
    labels: Words,
    #[prost(btree_map = "string, string", tag = "6")]
    annotations: Words,
}

#[derive(Clone, PartialEq, Message)]
struct StopRequest {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(int64, tag = "2")]
    seconds: i64,
}

#[derive(Clone, PartialEq, Message)]
struct ExecRequest {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, repeated, tag = "2")]
    command: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
struct StatusReply {
    #[prost(message, optional, tag = "1")]
    status: Option<Status>,
}

#[derive(Clone, PartialEq, Message)]
struct Status {
    #[prost(message, optional, tag = "5")]
    network: Option<Network>,
}

#[derive(Clone, PartialEq, Message)]
struct Network {
    #[prost(string, tag = "1")]
    ip: String,
}

impl Sandbox {
    /// Storage drivers, network plugins and their like, which other pods need until their end.
    fn serves_the_node(&self) -> bool {
        self.labels.contains_key("pod-template-generation") // Of a DaemonSet.
            || self.labels.get("io.kubernetes.pod.namespace").is_some_and(|name| name == "kube-system")
            || self.annotations.get("kubernetes.io/config.source").is_some_and(|source| source == "file")
    }
}

impl Container {
    fn grace(&self, limit: Duration) -> Duration {
        let asked = self.annotations.get(GRACE).and_then(|seconds| seconds.parse().ok());
        asked.map_or(DEFAULT_GRACE, Duration::from_secs).min(limit)
    }

    fn annotation(&self, name: &str) -> Value {
        self.annotations.get(name).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    fn hook_url(&self, get: &Value, pod_ip: &str) -> Option<String> {
        let ports = self.annotation(PORTS);
        let named = || ports.as_array()?.iter().find(|port| port["name"] == get["port"])?["containerPort"].as_u64();
        let port = get["port"].as_u64().or_else(named)?;
        // A pod on the host's network has no address of its own.
        let host = [get["host"].as_str().unwrap_or_default(), pod_ip].into_iter().find(|host| !host.is_empty());
        let host = host.unwrap_or("127.0.0.1");
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        let scheme = if get["scheme"] == "HTTPS" { "https" } else { "http" };
        Some(format!("{scheme}://{host}:{port}/{}", get["path"].as_str().unwrap_or_default().trim_start_matches('/')))
    }
}

/// Runs each container's `preStop` hook, sends its stop signal, and waits for its grace period or `limit`, whichever
/// is less: first ordinary pods, then those that serve the node. The kubelet must not be at work.
pub async fn stop_pods(limit: Duration) -> Result<(), Error> {
    stop_pods_at(Path::new(crate::CONTAINERD_SOCKET), limit).await
}

pub(crate) async fn stop_sandbox(client: &mut Client, id: &str) -> Result<(), Error> {
    client.call("/runtime.v1.RuntimeService/StopPodSandbox", StopRequest { id: id.to_owned(), seconds: 0 }).await
}

/// Kills what still runs in them. One that fails does not spare the others.
pub(crate) async fn remove_sandboxes(client: &mut Client) -> Result<(), Error> {
    let sandboxes: Sandboxes = client.call("/runtime.v1.RuntimeService/ListPodSandbox", ()).await?;
    let mut outcome = Ok(());
    for Sandbox { id, .. } in sandboxes.items {
        outcome = outcome.and(stop_sandbox(client, &id).await);
        let request = StopRequest { id, seconds: 0 };
        outcome = outcome.and(client.call::<_, ()>("/runtime.v1.RuntimeService/RemovePodSandbox", request).await);
    }
    outcome
}

pub(crate) async fn runs_containers(client: &mut Client) -> Result<bool, Error> {
    let containers: Containers = client.call("/runtime.v1.RuntimeService/ListContainers", ()).await?;
    Ok(containers.items.iter().any(|container| container.state == RUNNING))
}

pub(crate) async fn stop_pods_at(socket: &Path, limit: Duration) -> Result<(), Error> {
    let list = async {
        let mut client = Client::connect_to(socket, limit + PATIENCE).await?;
        let sandboxes: Sandboxes = client.call("/runtime.v1.RuntimeService/ListPodSandbox", ()).await?;
        let containers: Containers = client.call("/runtime.v1.RuntimeService/ListContainers", ()).await?;
        Ok::<_, Error>((client, sandboxes.items, containers.items))
    };
    let (client, sandboxes, containers) =
        timeout(PATIENCE, list).await.map_err(|_| Error::Containerd("it lists no pods".into()))??;
    let (last, first): (Vec<_>, Vec<_>) = sandboxes.iter().partition(|sandbox| sandbox.serves_the_node());
    for round in [first, last] {
        join_all(round.into_iter().map(|sandbox| stop_pod(client.clone(), sandbox, &containers, limit))).await;
    }
    Ok(())
}

/// Whatever fails here is killed afterwards.
async fn stop_pod(mut client: Client, sandbox: &Sandbox, all: &[Container], limit: Duration) {
    let running = all.iter().filter(|container| container.sandbox == sandbox.id && container.state == RUNNING);
    join_all(running.map(|container| stop_container(client.clone(), container, container.grace(limit)))).await;
    // This has the CNI plugins, whoever's they are, give back the pod's address and rules.
    let request = StopRequest { id: sandbox.id.clone(), seconds: 0 };
    let _ = timeout(PATIENCE, client.call::<_, ()>("/runtime.v1.RuntimeService/StopPodSandbox", request)).await;
}

async fn stop_container(mut client: Client, container: &Container, grace: Duration) {
    let began = Instant::now();
    let _ = timeout(grace, run_hook(&mut client, container)).await;
    let left = grace.saturating_sub(Duration::from_secs(began.elapsed().as_secs())).max(LEAST_GRACE);
    let request = StopRequest { id: container.id.clone(), seconds: left.as_secs().cast_signed() };
    let _ = timeout(left + PATIENCE, client.call::<_, ()>("/runtime.v1.RuntimeService/StopContainer", request)).await;
}

async fn run_hook(client: &mut Client, container: &Container) -> Option<()> {
    let hook = container.annotation(PRE_STOP);
    if let Some(seconds) = hook["sleep"]["seconds"].as_u64() {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        return Some(());
    }
    if let Ok(command) = serde_json::from_value(hook["exec"]["command"].clone()) {
        let request = ExecRequest { id: container.id.clone(), command };
        return client.call("/runtime.v1.RuntimeService/ExecSync", request).await.ok();
    }
    let get = hook.get("httpGet")?;
    let request = StopRequest { id: container.sandbox.clone(), seconds: 0 };
    let reply: StatusReply = client.call("/runtime.v1.RuntimeService/PodSandboxStatus", request).await.ok()?;
    let url = container.hook_url(get, &reply.status?.network.unwrap_or_default().ip)?;
    // As the kubelet does: a pod's certificate is not one that the node could verify.
    let http = reqwest::Client::builder().no_proxy().tls_danger_accept_invalid_certs(true);
    let mut request = http.redirect(reqwest::redirect::Policy::none()).build().ok()?.get(url);
    for header in get["httpHeaders"].as_array().into_iter().flatten() {
        request = request.header(header["name"].as_str()?, header["value"].as_str()?);
    }
    request.send().await.ok().map(drop)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn container(name: &str, value: &str) -> Container {
        Container { annotations: [(name.into(), value.into())].into(), ..Container::default() }
    }

    #[test]
    fn a_container_gets_its_own_grace_period_up_to_the_limit() {
        let grace = |asked| container(GRACE, asked).grace(Duration::from_secs(300)).as_secs();
        assert_eq!(["5", "86400", "soon"].map(grace), [5, 300, 30]);
    }

    #[test]
    fn a_hook_finds_its_port_by_name() {
        let web = container(PORTS, r#"[{"name":"admin","containerPort":9000}]"#);
        let url = |get, ip| web.hook_url(&get, ip);
        assert_eq!(url(json!({"port": "admin", "path": "/quit"}), "fd00::5").unwrap(), "http://[fd00::5]:9000/quit");
        assert_eq!(url(json!({"port": 1, "scheme": "HTTPS"}), "").unwrap(), "https://127.0.0.1:1/");
        assert_eq!(url(json!({"port": "other"}), "10.42.0.5"), None);
    }
}
