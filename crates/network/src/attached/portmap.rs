//! Runs the portmap plugin as containerd did, and reads the rules that it makes.
//!
//! Its own CHECK is of no use: it misses a lost jump, and fails on sound rules of IPv6 or of three ports.

use std::ffi::OsString;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use coracle_host::net::Family;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::Attachment;
use super::records::items;
use crate::iptables::{self, Iptables};
use crate::{Error, tool};

const TIME_LIMIT: Duration = Duration::from_secs(30);
const TABLE: &str = "cni_hostport";
const IPTABLES_CHAIN: &str = "CNI-HOSTPORT-DNAT";

pub struct Portmap {
    pub plugins: PathBuf,
    pub nft: PathBuf,
    pub search_path: OsString,
}

/// The plugin's entry in the pod's configuration, if the pod has host ports.
pub fn entry(pod: &Attachment) -> Option<&Value> {
    items(&pod.port_mappings).next()?;
    items(&pod.list["plugins"]).find(|it| it["type"] == "portmap" && it["capabilities"]["portMappings"] == true)
}

pub fn serves_loopback(pod: &Attachment) -> bool {
    entry(pod).is_some_and(|entry| entry["snat"] != false)
}

impl Portmap {
    /// Twice gives each rule twice.
    pub async fn add(&self, pod: &Attachment) -> Result<(), Error> {
        self.run("ADD", pod, pod.namespace().unwrap_or_default()).await
    }

    pub async fn delete(&self, pod: &Attachment) -> Result<(), Error> {
        self.run("DEL", pod, "").await
    }

    async fn run(&self, verb: &str, pod: &Attachment, namespace: &str) -> Result<(), Error> {
        let Some(mut input) = entry(pod).cloned() else { return Ok(()) };
        input["name"] = pod.list["name"].clone();
        input["cniVersion"] = pod.list["cniVersion"].clone();
        input["runtimeConfig"] = json!({"portMappings": pod.port_mappings});
        input["prevResult"] = pod.result.clone();

        let program = self.plugins.join("portmap");
        let mut command = Command::new(&program);
        command.envs([("CNI_COMMAND", verb), ("CNI_NETNS", namespace)]);
        command.envs([("CNI_CONTAINERID", &pod.sandbox), ("CNI_IFNAME", &pod.interface)]);
        command.env("CNI_PATH", &self.plugins).env("PATH", &self.search_path);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let run = async {
            let mut child = command.spawn()?;
            if let Some(mut stdin) = child.stdin.take() {
                stdin.write_all(input.to_string().as_bytes()).await?;
            }
            child.wait_with_output().await
        };
        let output = tokio::time::timeout(TIME_LIMIT, run).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        let output = output.map_err(|cause| Error::CannotRun { program: program.clone(), cause })?;
        if output.status.success() {
            return Ok(());
        }
        let reply: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let complaint = reply["msg"].as_str().map_or_else(|| output.status.to_string(), str::to_owned);
        Err(Error::Tool { program, complaint })
    }

    pub async fn rules(&self) -> Result<[Rules; 2], Error> {
        Ok([self.rules_of(Family::V4, "ip", "iptables").await?, self.rules_of(Family::V6, "ip6", "ip6tables").await?])
    }

    async fn rules_of(&self, family: Family, name: &str, command: &str) -> Result<Rules, Error> {
        let mut rules = Rules { family, listed: String::new(), saved: String::new() };
        if coracle_nftables::tables()?.iter().any(|table| table.family == name && table.name == TABLE) {
            rules.listed = tool::run(&self.nft, &["list", "table", name, TABLE], "").await?;
        }
        let has_legacy = Iptables { family, legacy: true }.legacy_tables().contains(&"nat".into());
        if has_legacy || coracle_nftables::has_chain(|chain| chain == IPTABLES_CHAIN)? {
            // Where iptables does not work, the plugin made no rule with it.
            rules.saved = iptables::save(command, &["-t", "nat"]).await.unwrap_or_default();
        }
        Ok(rules)
    }
}

/// One family's, from each of the plugin's backends. Rules carry their sandbox's name in a comment.
pub struct Rules {
    family: Family,
    listed: String,
    saved: String,
}

impl Rules {
    pub fn mention(&self, pod: &Attachment) -> bool {
        self.listed.contains(&pod.sandbox) || self.saved.contains(&pod.sandbox)
    }

    pub fn serve(&self, pod: &Attachment) -> bool {
        let is_ours = |address: IpAddr| Family::of(address) == self.family;
        let host_ip = |port: &Value| super::records::field(port, "hostIP").as_str()?.parse().ok();
        let ports = items(&pod.port_mappings).filter(|port| host_ip(port).is_none_or(is_ours)).count();
        ports == 0
            || !pod.addresses().any(|address| is_ours(address.addr()))
            || self.nftables_serves(pod, ports)
            || self.iptables_serves(pod, ports)
    }

    fn nftables_serves(&self, pod: &Attachment, ports: usize) -> bool {
        let count = |verb| self.listed.lines().filter(|it| it.contains(&pod.sandbox) && it.contains(verb)).count();
        let jumps = |name: &str| self.listed.split("\tchain ").any(|it| it.starts_with(name) && it.contains("jump "));
        let leads_on = !self.listed.contains("chain hostports_all ") || jumps("hostports_all ");
        count("dnat ") >= ports
            && (count("masquerade") > 0 || !serves_loopback(pod))
            && jumps("prerouting ")
            && jumps("output ")
            && leads_on
    }

    fn iptables_serves(&self, pod: &Attachment, ports: usize) -> bool {
        let rules = || self.saved.lines().filter_map(|line| line.strip_prefix("-A "));
        let own = rules().find(|rule| rule.starts_with(IPTABLES_CHAIN) && rule.contains(&pod.sandbox));
        let Some((_, chain)) = own.and_then(|rule| rule.rsplit_once(" -j ")) else { return false };
        let jumps = |from| rules().any(|rule| rule.starts_with(from) && rule.ends_with(IPTABLES_CHAIN));
        rules().filter(|rule| rule.starts_with(chain) && rule.contains("-j DNAT")).count() >= ports
            && jumps("PREROUTING ")
            && jumps("OUTPUT ")
    }
}
