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
        remove_host_port_chains("iptables").await,
        remove_host_port_chains("ip6tables").await,
    ];
    outcomes.into_iter().collect()
}

/// Those of a portmap plugin that is too old for nftables.
async fn remove_host_port_chains(iptables: &str) -> Result<(), Error> {
    let programs = tool::find(&format!("{iptables}-save")).zip(tool::find(&format!("{iptables}-restore")));
    let Some((save, restore)) = programs else { return Ok(()) };
    // Where iptables does not work, the plugin made no rule with it.
    let Ok(rules) = tool::run(&save, &["-t", "nat"], "").await else { return Ok(()) };
    match host_port_removal(&rules) {
        Some(script) => tool::run(&restore, &["--noflush"], &script).await.map(drop),
        None => Ok(()),
    }
}

fn host_port_removal(saved: &str) -> Option<String> {
    let is_portmaps = |chain: &str| chain.starts_with("CNI-HOSTPORT-") || chain.starts_with("CNI-DN-");
    let declared = saved.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
    let chains: Vec<_> = declared.filter(|chain| is_portmaps(chain)).collect();
    let jumps = saved.lines().filter_map(|line| line.strip_prefix("-A ")).filter(|rule| {
        !is_portmaps(rule) && rule.rsplit_once(" -j ").is_some_and(|(_, target)| chains.contains(&target))
    });
    let commands: String = jumps
        .map(|rule| format!("-D {rule}\n"))
        .chain(chains.iter().map(|chain| format!("-F {chain}\n")))
        .chain(chains.iter().map(|chain| format!("-X {chain}\n")))
        .collect();
    (!chains.is_empty()).then(|| format!("*nat\n{commands}COMMIT\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOCKER: &str = "*nat\n:PREROUTING ACCEPT [0:0]\n:DOCKER - [0:0]\n-A PREROUTING -j DOCKER\n";

    #[test]
    fn only_portmaps_chains_and_the_jumps_to_them_are_removed() {
        assert_eq!(host_port_removal(DOCKER), None);
        let saved = format!(
            "{DOCKER}:CNI-DN-1 - [0:0]\n:CNI-HOSTPORT-DNAT - [0:0]\n\
             -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT\n-A CNI-HOSTPORT-DNAT -p tcp -j CNI-DN-1\n"
        );
        let expected = "*nat\n-D PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT\n\
                        -F CNI-DN-1\n-F CNI-HOSTPORT-DNAT\n-X CNI-DN-1\n-X CNI-HOSTPORT-DNAT\nCOMMIT\n";
        assert_eq!(host_port_removal(&saved).as_deref(), Some(expected));
    }
}
