//! The address ranges that the cluster was made with. Nodes and Services keep theirs, so a change would cut them off.

use std::path::PathBuf;

use coracle_config::{Problems, Ranges, ServerSettings};

/// Two lines: the pods' ranges, and the Services'.
fn file(settings: &ServerSettings) -> PathBuf {
    settings.layout.server_etc().join("ranges")
}

pub(crate) fn record(settings: &ServerSettings) -> std::io::Result<()> {
    let text = format!("{}\n{}\n", settings.network.pods, settings.network.services);
    coracle_host::fs::write_if_changed(&file(settings), text, 0o600).map(drop)
}

pub(crate) fn check(settings: &ServerSettings, problems: &mut Problems) {
    let (path, network) = (file(settings), &settings.network);
    let recorded = std::fs::read_to_string(&path).unwrap_or_default();
    for (line, (flag, now)) in
        recorded.lines().zip([("cluster-cidr", &network.pods), ("service-cidr", &network.services)])
    {
        if line.parse::<Ranges>().is_ok_and(|before| before != *now) {
            problems.push(format!(
                "--{flag} is {now}, but this cluster was made with {line}, and its nodes and Services keep their \
                 addresses; change it back, or delete {} if you are moving them by hand",
                path.display()
            ));
        }
    }
}
