//! The fuzzer's targets: one for each parser of our own. A panic, a hang or a huge allocation is a finding.
//!
//! `seeds/TARGET` holds a target's first inputs and what it has found, and the test here replays them all.
//! A private parser is reached through its crate's `fuzz` module.

mod files;
mod texts;

pub type Target = fn(&[u8]);

pub const TARGETS: &[(&str, Target)] = &[
    ("bundle", files::bundle),
    ("corefile", |bytes| text(bytes, coracle_dns::fuzz::corefile)),
    ("credentials", texts::credentials),
    ("database-url", |bytes| text(bytes, texts::database_url)),
    ("dns-query", coracle_dns::fuzz::query),
    ("dns-reply", coracle_dns::fuzz::reply),
    ("etcd-database", files::etcd_database),
    ("etcd-log", coracle_etcd::fuzz::log),
    ("fanout-answer", coracle_fanout::fuzz::answer),
    ("fanout-request", |bytes| text(bytes, coracle_fanout::fuzz::request)),
    ("fanout-token", coracle_fanout::fuzz::token),
    ("kubelet-metrics", |bytes| text(bytes, coracle_usage::fuzz::exposition)),
    ("manifest", coracle_manifests::fuzz::manifest),
    ("offload", coracle_wireguard::fuzz::offload),
    ("packet-wire", coracle_packet::fuzz::frames),
    ("registries", |bytes| text(bytes, coracle_registries::fuzz::registries)),
    ("schedule", |bytes| text(bytes, texts::schedule)),
    ("setting-values", |bytes| text(bytes, texts::setting_value)),
    ("settings-file", texts::settings_file),
    ("snapshot", files::snapshot),
    ("template", |bytes| text(bytes, coracle_runtime::fuzz::template)),
    ("tunnel-frame", coracle_tunnel::fuzz::frame),
];

fn text(bytes: &[u8], target: fn(&str)) {
    target(&String::from_utf8_lossy(bytes));
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use super::TARGETS;

    fn list(directory: &Path) -> Vec<PathBuf> {
        std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn every_seed_and_finding_passes_its_target() {
        let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds");
        assert_eq!(list(&seeds).len(), TARGETS.len(), "each target has one directory of seeds");
        for (name, target) in TARGETS {
            for seed in list(&seeds.join(name)) {
                println!("{}", seed.display());
                target(&std::fs::read(seed).unwrap());
            }
        }
    }
}
