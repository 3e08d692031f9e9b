//! Takes the pod network off the machine, and nothing else.

use std::io;
use std::path::Path;

use crate::iptables::{self, Iptables};
use crate::{Error, links, routes, tool};

const PROXY_TABLES: [&str; 2] = ["ip kube-proxy", "ip6 kube-proxy"];
const OTHER_TABLES: [&str; 3] = [coracle_nftables::TABLE, "ip cni_hostport", "ip6 cni_hostport"];

/// How kube-proxy's chains start, in its iptables and IPVS modes. The kubelet's and kube-router's are not among them.
const PROXY_CHAINS: [&str; 17] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    "KUBE-NODE-PORT",
    "KUBE-FORWARD",
    "KUBE-PROXY-",
    "KUBE-SVC-",
    "KUBE-SVL-",
    "KUBE-SEP-",
    "KUBE-EXT-",
    "KUBE-XLB-",
    "KUBE-FW-",
    "KUBE-IPVS-",
    "KUBE-LOAD-BALANCER",
    "KUBE-SOURCE-RANGES-FIREWALL",
    MARK_CHAIN,
    MASQUERADE_CHAIN,
];
const MARK_CHAIN: &str = "KUBE-MARK-MASQ";
const MASQUERADE_CHAIN: &str = "KUBE-POSTROUTING";

/// Call it once the pods and the proxy have ended. A step that fails does not stop the others.
/// Without `nft`, the machine's own is used.
pub async fn cleanup(nft: Option<&Path>) -> Result<(), Error> {
    cleanup_beside(nft, false).await
}

/// With `others_host_ports`, the rules of the plugin for host ports stay, since another tool uses it too.
pub async fn cleanup_beside(nft: Option<&Path>, others_host_ports: bool) -> Result<(), Error> {
    let nft = nft.map(Path::to_owned).or_else(|| tool::find("nft")).unwrap_or_else(|| "nft".into());
    // The kubelet's, and those of a proxy or a portmap plugin that does not use nftables.
    // k3s also leaves flannel's.
    let is_ours =
        |chain: &str| ["CNI-HOSTPORT-", "CNI-DN-", "KUBE-", "FLANNEL-"].iter().any(|it| chain.starts_with(it));
    let (tables, is_ours): (&[&str], fn(&str) -> bool) = if others_host_ports {
        (&OTHER_TABLES[..1], |chain| chain.starts_with("KUBE-"))
    } else {
        (&OTHER_TABLES, is_ours)
    };
    let outcomes = [
        routes::ensure(&[], &[]).await,
        links::remove_ours().await,
        remove_tables(&nft, &[&PROXY_TABLES[..], tables].concat()).await,
        remove_iptables_chains(is_ours).await,
    ];
    outcomes.into_iter().collect()
}

/// For when our proxy has taken over, as kube-proxy's rules would go on sending traffic to endpoints of the past.
/// Runs no program if there are none, unless legacy iptables does NAT here: only a program can read that.
pub async fn remove_kube_proxy_rules(nft: &Path) -> Result<(), Error> {
    let is_proxys = |chain: &str| PROXY_CHAINS.iter().any(|prefix| chain.starts_with(prefix));
    [remove_tables(nft, &PROXY_TABLES).await, remove_iptables_chains(is_proxys).await].into_iter().collect()
}

async fn remove_tables(nft: &Path, unwanted: &[&str]) -> Result<(), Error> {
    let present = or_nothing(coracle_nftables::tables())?.into_iter().map(|table| table.to_string());
    let doomed = present.filter(|table| unwanted.contains(&table.as_str()));
    // Adding first makes it no error if the table has gone meanwhile.
    let script: String = doomed.map(|table| format!("add table {table}\ndelete table {table}\n")).collect();
    if script.is_empty() { Ok(()) } else { tool::nft(nft, &script).await }
}

/// A kernel without nftables holds no rule of it.
fn or_nothing<T: Default>(reading: io::Result<T>) -> io::Result<T> {
    let is_unsupported = |error: &io::Error| {
        error.kind() == io::ErrorKind::InvalidInput || error.raw_os_error() == Some(libc::EPROTONOSUPPORT)
    };
    reading.or_else(|error| if is_unsupported(&error) { Ok(T::default()) } else { Err(error) })
}

async fn remove_iptables_chains(is_unwanted: fn(&str) -> bool) -> Result<(), Error> {
    let in_nftables = or_nothing(coracle_nftables::has_chain(is_unwanted))?;
    let mut outcome = Ok(());
    for variant in Iptables::all() {
        // Each maker of these chains also has some for NAT.
        let in_use = if variant.legacy { variant.legacy_tables().contains(&"nat".into()) } else { in_nftables };
        if !in_use {
            continue;
        }
        // Where iptables does not work, nothing made a rule with it.
        let Some(command) = variant.command().await else { continue };
        let Ok(rules) = iptables::save(&command, &[]).await else { continue };
        let script: String = rules.split("\n*").filter_map(|table| chain_removal(table, is_unwanted)).collect();
        if !script.is_empty() {
            outcome = outcome.and(iptables::restore(&command, &script).await);
        }
    }
    outcome
}

/// `saved` is one table as iptables-save prints it, starting with its name.
fn chain_removal(saved: &str, is_unwanted: fn(&str) -> bool) -> Option<String> {
    let table = saved.lines().next()?.trim_start_matches('*');
    let jumps = || {
        let rules = saved.lines().filter_map(|line| line.strip_prefix("-A "));
        rules.filter_map(|rule| Some((rule, rule.split(' ').next()?, rule.rsplit_once(" -j ")?.1)))
    };
    // Plugins for host ports may borrow kube-proxy's masquerade.
    let is_borrowed = jumps().any(|(_, from, to)| to == MARK_CHAIN && !is_unwanted(from));
    let goes = |chain: &str| is_unwanted(chain) && !(is_borrowed && [MARK_CHAIN, MASQUERADE_CHAIN].contains(&chain));
    let declared = saved.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
    let chains: Vec<_> = declared.filter(|chain| goes(chain)).collect();
    let commands: String = jumps()
        .filter(|(_, from, to)| !goes(from) && goes(to))
        .map(|(rule, ..)| format!("-D {rule}\n"))
        .chain(chains.iter().map(|chain| format!("-F {chain}\n")))
        .chain(chains.iter().map(|chain| format!("-X {chain}\n")))
        .collect();
    (!chains.is_empty()).then(|| format!("*{table}\n{commands}COMMIT\n"))
}

#[cfg(test)]
mod tests {
    use coracle_netlab::Net;

    use super::*;

    const VARIANTS: [&str; 4] = ["iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy"];
    const DOCKER: &str = "-t nat -N DOCKER; -t nat -A PREROUTING -j DOCKER";
    const KUBELET: &str = "-N KUBE-FIREWALL; -A INPUT -j KUBE-FIREWALL; -t mangle -N KUBE-KUBELET-CANARY";
    const PORTMAP: &str = "-t nat -N CNI-HOSTPORT-DNAT; -t nat -N CNI-DN-1; -t nat -A CNI-HOSTPORT-DNAT -j CNI-DN-1; \
                           -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT";
    const PROXY: &str = "-t nat -N KUBE-SERVICES; -t nat -N KUBE-SVC-A; -t nat -N KUBE-MARK-MASQ; -N KUBE-FORWARD; \
                         -t nat -A OUTPUT -m comment --comment 'kubernetes service portals' -j KUBE-SERVICES; \
                         -t nat -A KUBE-SERVICES -j KUBE-SVC-A; -t nat -A KUBE-SVC-A -j KUBE-MARK-MASQ; \
                         -A FORWARD -j KUBE-FORWARD";

    fn add(net: &Net, commands: &str) {
        for variant in VARIANTS {
            net.sh(&commands.split(';').map(|args| format!("{variant} -w {args}\n")).collect::<String>());
        }
    }

    /// Without the built-in chains, which come with a table's first use.
    fn rules(net: &Net) -> [String; 4] {
        VARIANTS.map(|variant| net.sh(&format!("{variant}-save | sed -n '/^-A/p; /^:[^ ]* - /p' | sort")))
    }

    #[tokio::test]
    async fn kube_proxys_rules_go_and_all_others_stay() {
        let net = Net::new();
        net.join();
        remove_kube_proxy_rules(Path::new("/no/nft/is/needed")).await.unwrap();
        [DOCKER, KUBELET, PORTMAP].into_iter().for_each(|commands| add(&net, commands));
        net.sh("nft add table inet coracle");
        let before = (rules(&net), coracle_nftables::tables().unwrap());
        add(&net, PROXY);
        net.sh("nft add table ip kube-proxy; nft add table ip6 kube-proxy");
        remove_kube_proxy_rules(Path::new("nft")).await.unwrap();
        assert_eq!((rules(&net), coracle_nftables::tables().unwrap()), before);

        add(&net, &format!("{PROXY}; -t nat -A CNI-DN-1 -j KUBE-MARK-MASQ"));
        remove_kube_proxy_rules(Path::new("nft")).await.unwrap();
        assert!(rules(&net).iter().all(|left| left.contains("-j KUBE-MARK-MASQ") && !left.contains("KUBE-SVC")));
    }

    #[tokio::test]
    async fn cleaning_up_leaves_only_what_is_foreign() {
        let net = Net::new();
        net.join();
        add(&net, DOCKER);
        let foreign = rules(&net);
        [KUBELET, PORTMAP, PROXY].into_iter().for_each(|commands| add(&net, commands));
        net.sh(
            "nft 'add table inet coracle; add chain inet coracle svc-x; add table ip cni_hostport; add table ip mine'",
        );
        cleanup(None).await.unwrap();
        assert_eq!(rules(&net), foreign);
        let tables = net.sh("nft list tables");
        assert!(tables.contains("mine") && !tables.contains("coracle") && !tables.contains("cni"), "{tables}");
    }
}
