//! Which minor a machine may run, by Kubernetes's version skew policy. Nothing here reads or changes anything.

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::Minor;

/// How many minors a kubelet may be behind the newest server.
const KUBELET_LAG: u16 = 3;

/// The minors that a release runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Supported {
    pub oldest: Minor,
    pub newest: Minor,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub minor: Minor,
}

/// How a cluster stands. Also the reply of `/v1-k3s/versions`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Survey {
    /// The newest minor that has had the datastore.
    pub cluster: Minor,
    pub oldest_server: Option<Member>,
    pub oldest_kubelet: Option<Member>,
}

impl Survey {
    /// Of a cluster in which nothing is known to be behind.
    pub fn level(cluster: Minor) -> Self {
        Self { cluster, oldest_server: None, oldest_kubelet: None }
    }

    /// The newest minor that an agent may run.
    pub fn ceiling(&self) -> Minor {
        self.oldest_server.as_ref().map_or(self.cluster, |server| server.minor.min(self.cluster))
    }
}

/// Each message is whole: it holds the way forward.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "--kubernetes-version is {asked}, but this release of Coracle runs {} to {}; choose one of those, or install \
         a release that has {asked}", supported.oldest, supported.newest
    )]
    Unsupported { asked: Minor, supported: Supported },

    #[error(
        "this release of Coracle no longer runs Kubernetes {on}, which is in use here; to upgrade, give \
         --kubernetes-version {}, servers first, or to stay, put the earlier release back", next(*on)
    )]
    Dropped { on: Minor },

    #[error(
        "Kubernetes {on} is in use here, and this release of Coracle runs nothing older than {oldest}; upgrade one \
         minor at a time with earlier releases, to {} at least, and then come back to this one", Minor(oldest.0 - 1)
    )]
    LongDropped { on: Minor, oldest: Minor },

    #[error(
        "Kubernetes {on} is in use here, and this release of Coracle runs nothing newer than {newest}; install a \
         release that has {on}"
    )]
    Unknown { on: Minor, newest: Minor },

    #[error(
        "going from Kubernetes {from} to {to} would skip a minor; give --kubernetes-version {step} first, and go on \
         when `coracle status` on a server shows every node there"
    )]
    Skips { from: Minor, to: Minor, step: Minor },

    #[error(
        "--kubernetes-version is {asked}, but {cluster} has had this cluster's data, which an older minor may not \
         read; give --kubernetes-version {cluster}, or to go back, stop every server and restore the snapshot from \
         before the upgrade with `coracle snapshot restore`"
    )]
    Downgrade { asked: Minor, cluster: Minor },

    #[error(
        "this server would run Kubernetes {minor} in a cluster that is on {cluster}, and servers may be only one \
         minor apart; give it --kubernetes-version {cluster}"
    )]
    LeftBehind { minor: Minor, cluster: Minor },

    #[error(
        "the server {} is on Kubernetes {}, and servers may be only one minor apart; before this one goes to {asked}, \
         give that one --kubernetes-version {}, or if it is gone for good, run `kubectl delete node {}`. Until then, \
         give this one --kubernetes-version {cluster}", server.name, server.minor, cluster, server.name
    )]
    ServerBehind { asked: Minor, cluster: Minor, server: Member },

    #[error(
        "the node {} is on Kubernetes {}, and a kubelet may be only {KUBELET_LAG} minors behind a server; before \
         this server goes to {asked}, upgrade that node, or if it is gone for good, run `kubectl delete node {}`. \
         Until then, give this server --kubernetes-version {cluster}", kubelet.name, kubelet.minor, kubelet.name
    )]
    KubeletBehind { asked: Minor, cluster: Minor, kubelet: Member },

    #[error(
        "this agent would run Kubernetes {minor}, but {who} is on {ceiling}, and an agent may not be newer than any \
         server; upgrade every server first, or give this agent --kubernetes-version {ceiling}"
    )]
    AheadOfServer { minor: Minor, ceiling: Minor, who: String },

    #[error(
        "this agent would run Kubernetes {minor} in a cluster that is on {cluster}, and a kubelet may be only \
         {KUBELET_LAG} minors behind; give it --kubernetes-version {} or later, with a release of Coracle that has it",
        Minor(cluster.0 - KUBELET_LAG)
    )]
    FarBehind { minor: Minor, cluster: Minor },
}

fn next(minor: Minor) -> Minor {
    Minor(minor.0.saturating_add(1))
}

/// By how many minors `older` is behind `newer`, or zero.
fn lag(older: Minor, newer: Minor) -> u16 {
    newer.0.saturating_sub(older.0)
}

impl Supported {
    pub const THIS_RELEASE: Self = Self { oldest: Minor::OLDEST, newest: Minor::NEWEST };

    /// Whether `minor` can run. Where it is not `asked` for, it is what the machine or its cluster is on.
    pub fn check(self, minor: Minor, asked: Option<Minor>) -> Result<Minor, Refusal> {
        let Self { oldest, newest } = self;
        match lag(minor, oldest) {
            0 if minor <= newest => Ok(minor),
            _ if asked == Some(minor) => Err(Refusal::Unsupported { asked: minor, supported: self }),
            0 => Err(Refusal::Unknown { on: minor, newest }),
            1 => Err(Refusal::Dropped { on: minor }),
            _ => Err(Refusal::LongDropped { on: minor, oldest }),
        }
    }

    /// The minor that a lone server would run on data that was last on `on`.
    pub fn take_over(self, on: Minor, asked: Option<Minor>) -> Result<Minor, Refusal> {
        if lag(on, self.oldest) > 1 {
            return Err(Refusal::LongDropped { on, oldest: self.oldest });
        }
        self.check(asked.unwrap_or(on), asked)?;
        for_server(asked, Some(on), &Survey::level(on))
    }
}

/// `own` is what this server last ran, if it has. `survey` need not count it.
pub fn for_server(asked: Option<Minor>, own: Option<Minor>, survey: &Survey) -> Result<Minor, Refusal> {
    let cluster = survey.cluster;
    // A server is ahead of its cluster only after a restore, and then goes back with it.
    let stays = own.map_or(cluster, |own| own.min(cluster));
    let minor = asked.unwrap_or(stays);
    if minor < stays {
        return Err(Refusal::Downgrade { asked: minor, cluster });
    }
    if lag(minor, cluster) > 1 {
        return Err(Refusal::LeftBehind { minor, cluster });
    }
    if lag(cluster, minor) > 1 {
        return Err(Refusal::Skips { from: cluster, to: minor, step: next(cluster) });
    }
    let further =
        |member: &Option<Member>, most| member.clone().filter(|it| minor > cluster && lag(it.minor, minor) > most);
    if let Some(server) = further(&survey.oldest_server, 1) {
        return Err(Refusal::ServerBehind { asked: minor, cluster, server });
    }
    match further(&survey.oldest_kubelet, KUBELET_LAG) {
        Some(kubelet) => Err(Refusal::KubeletBehind { asked: minor, cluster, kubelet }),
        None => Ok(minor),
    }
}

/// An agent holds none of the cluster's data, so it may step down as well as up.
pub fn check_step(from: Minor, to: Minor) -> Result<(), Refusal> {
    match from.0.abs_diff(to.0) {
        0 | 1 => Ok(()),
        _ => Err(Refusal::Skips { from, to, step: if to > from { next(from) } else { Minor(from.0 - 1) } }),
    }
}

/// Whether an agent may be on `minor` in this cluster.
pub fn check_agent(minor: Minor, survey: &Survey) -> Result<(), Refusal> {
    let (ceiling, cluster) = (survey.ceiling(), survey.cluster);
    if minor > ceiling {
        let oldest = survey.oldest_server.as_ref().filter(|server| server.minor < cluster);
        let who = oldest.map_or_else(|| "its cluster".to_owned(), |server| format!("the server {}", server.name));
        return Err(Refusal::AheadOfServer { minor, ceiling, who });
    }
    if lag(minor, cluster) > KUBELET_LAG { Err(Refusal::FarBehind { minor, cluster }) } else { Ok(()) }
}
