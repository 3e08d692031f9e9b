//! The address ranges that the cluster was made with. Nodes, Services and pods keep theirs, so a change would cut
//! them off.
//!
//! They are recorded twice: in the data directory, to refuse a start before anything runs, and in the datastore, for a
//! new server and after a restore.

use std::collections::BTreeMap;
use std::path::PathBuf;

use coracle_config::{Args, Layout, Packaged, Problems, ServerSettings};
use ipnet::IpNet;

use crate::upgrade::Objects;

const MASK: &str = "kube-controller-manager-arg node-cidr-mask-size";
/// The file has a line for each, in this order. Earlier releases wrote only the first two.
const FLAGS: [&str; 4] = ["cluster-cidr", "service-cidr", "cluster-dns", MASK];

/// By the flag. One that is empty or absent is free to change.
type Values = BTreeMap<String, String>;

pub(crate) fn file(layout: &Layout) -> PathBuf {
    layout.server_etc().join("ranges")
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

fn by_flag(values: impl IntoIterator<Item = String>) -> Values {
    FLAGS.into_iter().map(String::from).zip(values).collect()
}

fn controller_args(settings: &ServerSettings) -> Args {
    settings.control_plane.controller_manager_args.merge(Args::new())
}

/// The size of each node's part of `range`.
fn mask(args: &Args, range: &IpNet) -> u8 {
    let (family, default) = if range.addr().is_ipv4() { ("ipv4", 24) } else { ("ipv6", 64) };
    let given = args.get(&format!("node-cidr-mask-size-{family}")).or(args.get("node-cidr-mask-size"));
    given.and_then(|size| size.parse().ok()).filter(|size| *size != 0).unwrap_or(default)
}

pub(crate) fn of(settings: &ServerSettings) -> Values {
    let (network, args) = (&settings.network, controller_args(settings));
    // Where the DNS is the user's own, so is its address.
    let dns = network.dns.iter().filter(|_| !settings.disabled.packaged.contains(&Packaged::Coredns));
    let masks = network.pods.all().iter().filter(|_| !settings.disabled.controller_manager).map(|it| mask(&args, it));
    by_flag([network.pods.to_string(), network.services.to_string(), list(dns), list(masks)])
}

/// `now`, and what this server has no say in as it was.
pub(crate) fn keeping_masks(before: &Values, mut now: Values) -> Values {
    if let Some((now, before)) = now.get_mut(MASK).filter(|now| now.is_empty()).zip(before.get(MASK)) {
        now.clone_from(before);
    }
    now
}

pub(crate) fn record(settings: &ServerSettings) -> std::io::Result<()> {
    let values = of(settings);
    let text: String = FLAGS.iter().flat_map(|flag| [values[*flag].as_str(), "\n"]).collect();
    coracle_host::fs::write_if_changed(&file(&settings.layout), text, 0o600).map(drop)
}

fn changes(before: &Values, now: &Values) -> Vec<String> {
    let change = |flag: &str| {
        let (before, now) = (before.get(flag)?, now.get(flag)?);
        // A damaged line says nothing.
        let is_sound = before.bytes().all(|byte| byte.is_ascii_hexdigit() || b".:/,".contains(&byte));
        (is_sound && !before.is_empty() && !now.is_empty() && before != now).then(|| {
            format!(
                "--{flag} is {now}, but this cluster was made with {before}, and its nodes, Services and pods keep \
                 their addresses; change it back"
            )
        })
    };
    FLAGS.into_iter().filter_map(change).collect()
}

fn with_way_out(change: &str, layout: &Layout) -> String {
    format!("{change}, or delete {} if you are moving them by hand", file(layout).display())
}

pub(crate) fn check(settings: &ServerSettings, problems: &mut Problems) {
    let recorded = std::fs::read_to_string(file(&settings.layout)).unwrap_or_default();
    for change in changes(&by_flag(recorded.lines().map(String::from)), &of(settings)) {
        problems.push(with_way_out(&change, &settings.layout));
    }
}

/// Against the datastore: its record, or for a cluster that has none, its objects. A server that `has_run` here and
/// whose file is gone is being moved by hand.
pub(crate) fn hold_against(
    settings: &ServerSettings,
    recorded: &Values,
    objects: &Objects,
    has_run: bool,
) -> anyhow::Result<()> {
    let (now, has_file) = (of(settings), file(&settings.layout).exists());
    let found = match (has_file, recorded.is_empty()) {
        (false, _) if has_run => return Ok(()),
        (false, true) => [changes(&in_objects(settings, objects), &now), misfits(settings, objects)].concat(),
        (false, false) => changes(recorded, &now),
        (true, _) => changes(recorded, &now).iter().map(|change| with_way_out(change, &settings.layout)).collect(),
    };
    let mut problems = Problems::new();
    found.into_iter().for_each(|change| problems.push(change));
    Ok(problems.into_result(())?)
}

fn in_objects(settings: &ServerSettings, objects: &Objects) -> Values {
    let is_overridden = settings.control_plane.apiserver_args.keys().any(|key| key == "service-cluster-ip-range");
    let services = objects.service_ranges.iter().filter(|_| !is_overridden);
    // The Service may have an address in only some of the families.
    let dns = objects.dns.iter().filter(|_| !objects.dns.iter().any(|address| settings.network.dns.contains(address)));
    by_flag([String::new(), list(services), list(dns)])
}

/// The first Node whose pods these settings have no place for.
fn misfits(settings: &ServerSettings, objects: &Objects) -> Vec<String> {
    let (pods, args) = (&settings.network.pods, controller_args(settings));
    if ["cluster-cidr", "allocate-node-cidrs"].iter().any(|key| args.get(key).is_some()) {
        return Vec::new();
    }
    let all = || objects.nodes.iter().flat_map(|node| node.pod_ranges.iter().map(move |range| (&node.name, range)));
    let outside = all().find(|(_, range)| !pods.all().iter().any(|whole| whole.contains(*range)));
    let outside = outside.map(|(node, range)| {
        format!(
            "--cluster-cidr is {pods}, but the node {node} has {range}; give the range that this cluster was made with"
        )
    });
    let none_fits = !settings.disabled.controller_manager && all().all(|(_, it)| it.prefix_len() != mask(&args, it));
    let other_size = all().next().filter(|_| none_fits).map(|(node, range)| {
        format!("the node {node} has {range}, so this cluster was made with --{MASK}={}; give that", range.prefix_len())
    });
    outside.into_iter().chain(other_size).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(lines: &str) -> Values {
        by_flag(lines.lines().map(String::from))
    }

    #[test]
    fn each_changed_range_is_named_and_what_an_earlier_release_did_not_record_is_free() {
        let now = values("10.42.0.0/16\n10.43.0.0/16\n10.43.0.10\n24");
        let found = changes(&values("10.1.0.0/16\n10.2.0.0/16\n10.2.0.10\n26"), &now);
        assert!(found.len() == 4 && found.iter().zip(FLAGS).all(|(change, flag)| change.contains(flag)), "{found:?}");
        for same in ["10.42.0.0/16\n10.43.0.0/16\n", "10.42.0.0/16\n10.43.0.0/16\n\n24\n", "junk", ""] {
            assert!(changes(&values(same), &now).is_empty(), "{same}");
        }
    }
}
