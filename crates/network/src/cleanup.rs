//! Takes the pod network off the machine, and nothing else.

use std::path::Path;

use crate::{Error, links, masquerade, routes, tool};

const TABLES: [&str; 5] = [masquerade::TABLE, "ip kube-proxy", "ip6 kube-proxy", "ip cni_hostport", "ip6 cni_hostport"];

/// Call it once the pods and the proxy have ended. A step that fails does not stop the others.
/// Without `nft`, the machine's own is used.
pub async fn cleanup(nft: Option<&Path>) -> Result<(), Error> {
    let nft = nft.map(Path::to_owned).or_else(|| tool::find("nft")).unwrap_or_else(|| "nft".into());
    // Adding first makes deleting an absent table no error.
    let script: String = TABLES.iter().map(|table| format!("add table {table}\ndelete table {table}\n")).collect();
    let outcomes = [
        routes::ensure(&[], &[]).await,
        links::remove_ours().await,
        tool::nft(&nft, &script).await,
        remove_iptables_chains("iptables").await,
        remove_iptables_chains("ip6tables").await,
    ];
    outcomes.into_iter().collect()
}

/// The kubelet's, and those of a proxy or a portmap plugin that does not use nftables.
async fn remove_iptables_chains(iptables: &str) -> Result<(), Error> {
    let programs = tool::find(&format!("{iptables}-save")).zip(tool::find(&format!("{iptables}-restore")));
    let Some((save, restore)) = programs else { return Ok(()) };
    // Where iptables does not work, nothing made a rule with it.
    let Ok(rules) = tool::run(&save, &[], "").await else { return Ok(()) };
    let script: String = rules.split("\n*").filter_map(chain_removal).collect();
    if script.is_empty() { Ok(()) } else { tool::run(&restore, &["--noflush"], &script).await.map(drop) }
}

/// `saved` is one table as iptables-save prints it, starting with its name.
fn chain_removal(saved: &str) -> Option<String> {
    let table = saved.lines().next()?.trim_start_matches('*');
    let is_ours = |chain: &str| ["CNI-HOSTPORT-", "CNI-DN-", "KUBE-"].iter().any(|prefix| chain.starts_with(prefix));
    let declared = saved.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
    let chains: Vec<_> = declared.filter(|chain| is_ours(chain)).collect();
    let jumps = saved
        .lines()
        .filter_map(|line| line.strip_prefix("-A "))
        .filter(|rule| !is_ours(rule) && rule.rsplit_once(" -j ").is_some_and(|(_, target)| chains.contains(&target)));
    let commands: String = jumps
        .map(|rule| format!("-D {rule}\n"))
        .chain(chains.iter().map(|chain| format!("-F {chain}\n")))
        .chain(chains.iter().map(|chain| format!("-X {chain}\n")))
        .collect();
    (!chains.is_empty()).then(|| format!("*{table}\n{commands}COMMIT\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOCKER: &str = "*nat\n:PREROUTING ACCEPT [0:0]\n:DOCKER - [0:0]\n-A PREROUTING -j DOCKER\n";

    #[test]
    fn only_portmaps_chains_and_the_jumps_to_them_are_removed() {
        assert_eq!(chain_removal(DOCKER), None);
        let saved = format!(
            "{DOCKER}:CNI-DN-1 - [0:0]\n:CNI-HOSTPORT-DNAT - [0:0]\n\
             -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT\n-A CNI-HOSTPORT-DNAT -p tcp -j CNI-DN-1\n"
        );
        let expected = "*nat\n-D PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT\n\
                        -F CNI-DN-1\n-F CNI-HOSTPORT-DNAT\n-X CNI-DN-1\n-X CNI-HOSTPORT-DNAT\nCOMMIT\n";
        assert_eq!(chain_removal(&saved).as_deref(), Some(expected));
    }
}
