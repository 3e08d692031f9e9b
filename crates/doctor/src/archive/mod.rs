//! The support archive. It is made of chosen fields and never of whole objects or files, and then searched for secrets.

mod redact;
mod secrets;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use coracle_config::Value as Setting;
use coracle_join::NodeLeaf;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::future::join_all;
use serde_json::{Value, json};

pub(crate) use self::redact::Redactor;
pub(crate) use self::secrets::secrets_of;
use crate::checks::ranges;
use crate::cluster::{self, items, text};
use crate::examine::{Case, Notes, block_on};
use crate::{Event, Report};

const LOG_TAIL: u64 = 64 << 10;
const LONGEST_OUTPUT: usize = 1 << 20;
const MOST_PODS: usize = 2000;
const PROGRAM_LIMIT: Duration = Duration::from_secs(5);
const DIRECTORY: &str = "coracle-support";
/// Without the elements of sets, which grow with the cluster.
const PROGRAMS: [(&str, &str, &[&str]); 3] = [
    ("network/nftables.txt", "nft", &["--terse", "list", "ruleset"]),
    ("network/ip-rules.txt", "ip", &["rule", "show"]),
    ("logs/journal.log", "journalctl", &["--no-pager", "--lines=500", "--unit=coracle*"]),
];

pub(crate) fn collect(case: &Case, notes: &Notes) {
    let subject = &case.subject;
    let mut secrets = secrets_of(subject);
    let pods = pods(case).inspect_err(|why| notes.skipped(format!("it has no pods: {why}"))).unwrap_or_default();
    // Whatever a kubelet has quoted of them.
    for pod in items(&pods["items"]) {
        let containers = ["containers", "initContainers", "ephemeralContainers"].map(|kind| &pod["spec"][kind]);
        let variables = containers.into_iter().flat_map(items).flat_map(|container| items(&container["env"]));
        secrets.extend(variables.map(|variable| text(&variable["value"]).to_owned()));
    }
    let redactor = Redactor::new(secrets);
    let add_json = |name: &str, mut value: Value| {
        redactor.hide_in_json(&mut value);
        notes.file(name, format!("{value:#}\n"));
    };
    let add_text = |name: &str, text: &str| notes.file(name, redactor.hide(text));

    add_json("settings.json", settings(case));
    add_json("versions.json", versions());
    add_json("pods.json", items(&pods["items"]).map(pod_summary).collect());
    add_json("nodes.json", case.view().nodes.iter().flatten().map(node_summary).collect());
    let links = subject.topology.links.iter();
    let links =
        links.map(|link| json!({"name": link.name, "up": link.up, "mtu": link.mtu, "addresses": link.addresses}));
    add_json("network/addresses.json", links.collect());
    let routes = block_on(ranges::routes(&subject.topology)).unwrap_or_default();
    let routes = routes.iter().map(|ranges::Route { to, gateway, link, table, protocol }| {
        json!({"to": to, "gateway": gateway, "link": link, "table": table, "protocol": protocol})
    });
    add_json("network/routes.json", routes.collect());
    let resolv_conf = subject.node().resolv_conf.as_deref().unwrap_or(Path::new("/etc/resolv.conf"));
    for (name, path) in logs(case).into_iter().chain([("network/resolv.conf".to_owned(), resolv_conf.to_owned())]) {
        match tail(&path) {
            Ok(tail) => add_text(&name, &tail),
            Err(error) => notes.skipped(format!("it lacks {}: {error}", path.display())),
        }
    }
    let mut programs = PROGRAMS.to_vec();
    // Asking legacy iptables would load its modules.
    if std::fs::read_to_string("/proc/net/ip_tables_names").is_ok_and(|names| !names.is_empty()) {
        programs.push(("network/iptables-legacy.txt", "iptables-legacy-save", &[]));
    }
    let outputs = programs.iter().map(async |(name, program, arguments)| {
        let Some(path) = subject.program(program) else { return };
        match output(&path, arguments).await {
            Ok(output) => add_text(name, &output),
            Err(error) => notes.skipped(format!("it lacks the output of {program}: {error}")),
        }
    });
    block_on(join_all(outputs));
    if case.is_running() {
        add_json("status.json", case.status().clone().unwrap_or_else(|cause| json!({"error": cause})));
    }
    if !case.is_root {
        notes.needs_root();
    }
}

/// A server lists those of every node.
fn pods(case: &Case) -> Result<Value, String> {
    let view = case.view();
    let server = view.answered.as_ref().ok_or("no server answers")?;
    let own = format!("/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName%3D{}", view.own_name);
    let list = |path: &str| block_on(cluster::get_json(case, server, NodeLeaf::KubeletClient, path));
    let all = case.subject.server().and_then(|_| list(&format!("/api/v1/pods?limit={MOST_PODS}")).ok());
    all.filter(|all| text(&all["metadata"]["continue"]).is_empty()).map_or_else(|| list(&own), Ok)
}

/// No message: a container's last words are its own.
fn pod_summary(pod: &Value) -> Value {
    let container = |status: &Value| {
        let state = status["state"].as_object().and_then(|states| states.iter().next());
        json!({
            "name": status["name"], "image": status["image"], "ready": status["ready"],
            "restarts": status["restartCount"], "state": state.map(|(state, _)| state),
            "reason": state.map(|(_, details)| &details["reason"]),
            "lastExitCode": status["lastState"]["terminated"]["exitCode"],
        })
    };
    let (metadata, status) = (&pod["metadata"], &pod["status"]);
    let containers = items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
    json!({
        "namespace": metadata["namespace"], "name": metadata["name"], "node": pod["spec"]["nodeName"],
        "phase": status["phase"], "reason": status["reason"], "address": status["podIP"],
        "containers": containers.map(container).collect::<Value>(),
    })
}

fn node_summary(node: &cluster::Node) -> Value {
    json!({
        "name": node.name, "server": node.is_server, "ready": node.trouble.is_none(), "trouble": node.trouble,
        "addresses": node.public, "podRanges": node.pod_ranges, "versions": node.versions,
    })
}

fn settings(case: &Case) -> Value {
    let entry = |setting: &coracle_config::Setting| {
        let value = match setting.value() {
            Setting::Switch(on) => json!(on),
            Setting::Text(text) => json!(text),
            Setting::List(items) => json!(items),
        };
        (setting.name().to_owned(), json!({"value": value, "source": setting.source()}))
    };
    Value::Object(case.subject.resolved.settings().iter().map(entry).collect())
}

fn versions() -> Value {
    let system = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let (kernel, machine) = (rustix::system::uname(), coracle_host::machine::Machine::detect());
    let pinned = coracle_components::pinned_versions().into_iter().map(|(name, version)| format!("{name} {version}"));
    json!({
        "coracle": env!("CARGO_PKG_VERSION"),
        "pinned": pinned.collect::<Value>(),
        "kernel": kernel.release().to_string_lossy(),
        "architecture": std::env::consts::ARCH,
        "system": system.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).map(|name| name.trim_matches('"')),
        "cgroups": format!("{:?}", machine.cgroup_version),
        "controllers": machine.cgroup_controllers,
        "systemd": machine.systemd,
    })
}

/// Not helm's, which may quote a chart's values, and no pod's.
fn logs(case: &Case) -> Vec<(String, PathBuf)> {
    let subject = &case.subject;
    let children = std::fs::read_dir(subject.layout().logs()).into_iter().flatten().flatten();
    let children = children.map(|entry| (format!("logs/{}", entry.file_name().to_string_lossy()), entry.path()));
    let children =
        children.filter(|(name, path)| name.ends_with(".log") && !name.contains("helm") && !path.is_symlink());
    let standard_error = subject.pid.map(|pid| PathBuf::from(format!("/proc/{pid}/fd/2")));
    let own = subject.logging().file.clone().or(standard_error).map(|path| ("logs/coracle.log".to_owned(), path));
    let containerd = ("logs/containerd.log".to_owned(), subject.layout().agent_containerd().join("containerd.log"));
    children.chain([containerd]).chain(own).filter(|(_, path)| path.is_file()).collect()
}

/// Whole lines only, since half of a secret would not be recognised.
fn tail(path: &Path) -> io::Result<String> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let start = file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_TAIL)))?;
    file.take(LOG_TAIL).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let whole = text.split_inclusive('\n').skip(usize::from(start > 0));
    Ok(whole.filter(|line| line.ends_with('\n') || start == 0).collect())
}

async fn output(program: &Path, arguments: &[&str]) -> io::Result<String> {
    let mut command = tokio::process::Command::new(program);
    let output =
        tokio::time::timeout(PROGRAM_LIMIT, command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output());
    let output = output.await??;
    let (all, mut length) = (String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(), 0);
    let fits = |line: &&str| {
        length += line.len();
        length <= LONGEST_OUTPUT
    };
    Ok(all.split_inclusive('\n').take_while(fits).collect())
}

/// A gzipped tar file of the report and of the files among `events`.
pub fn pack(report: &Report, events: &[Event]) -> io::Result<Vec<u8>> {
    let mut findings = serde_json::to_value(report)?;
    Redactor::new([]).hide_in_json(&mut findings);
    let findings = format!("{findings:#}\n");
    let files = events.iter().filter_map(|event| match event {
        Event::File { name, text } => Some((name.as_str(), text)),
        _ => None,
    });
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, text) in [("findings.json", &findings)].into_iter().chain(files) {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(coracle_pki::clock::now().unix_timestamp().unsigned_abs());
        archive.append_data(&mut header, format!("{DIRECTORY}/{name}"), text.as_bytes())?;
    }
    archive.into_inner()?.finish()
}
