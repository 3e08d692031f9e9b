//! k3s's packaged components: which give way to the built-in parts, and which stay.

mod withdrawal;

use std::path::{Path, PathBuf};

use anyhow::Result;
use coracle_config::{Layout, Packaged};
use coracle_manifests::Retirement;
pub use withdrawal::{CONCERNED, Withdrawal};

use crate::Site;

const METRICS_FILES: [&str; 7] = [
    "metrics-server/aggregated-metrics-reader.yaml",
    "metrics-server/auth-delegator.yaml",
    "metrics-server/auth-reader.yaml",
    "metrics-server/metrics-apiservice.yaml",
    "metrics-server/metrics-server-deployment.yaml",
    "metrics-server/metrics-server-service.yaml",
    "metrics-server/resource-reader.yaml",
];
/// Each with its files below `manifests`, and whether ours would be in the way of a user's version of it.
const PARTS: [(Packaged, &[&str], bool); 6] = [
    (Packaged::Coredns, &["coredns.yaml"], true),
    (Packaged::LocalStorage, &["local-storage.yaml"], true),
    (Packaged::MetricsServer, &METRICS_FILES, true),
    (Packaged::Ccm, &["ccm.yaml"], false),
    (Packaged::Rolebindings, &["rolebindings.yaml"], false),
    (Packaged::Runtimes, &["runtimes.yaml"], false),
];

#[derive(Debug, Default)]
pub struct Plan {
    /// Relative to k3s's `server`. They are neither copied nor copied back.
    pub left_behind: Vec<PathBuf>,
    /// For our `disable`.
    pub disable: Vec<String>,
    pub notes: Vec<String>,
}

fn addon(file: &str) -> String {
    Path::new(file).file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// A `.skip` file is how a user keeps k3s from overwriting a component that they have changed or replaced.
fn is_skipped(k3s: &Layout, file: &str) -> bool {
    let places = [file.to_owned(), format!("{}.yaml", addon(file))];
    places.iter().any(|place| k3s.server_manifests().join(format!("{place}.skip")).symlink_metadata().is_ok())
}

/// Only reads. `disabled` is k3s's `--disable`.
pub fn plan(k3s: &Layout, disabled: &[String]) -> Result<Plan> {
    let (mut plan, mut giving_way) = (Plan::default(), Vec::new());
    let is_disabled = |name: &str| disabled.iter().any(|given| given == name);
    for (part, files, collides) in PARTS {
        let name = part.as_str();
        if !is_disabled(name) && files.iter().any(|file| is_skipped(k3s, file) || is_disabled(&addon(file))) {
            plan.notes.push(format!("{name} stays as it is, since you have skipped or disabled a manifest of it"));
            plan.disable.extend(collides.then(|| name.to_owned()));
        } else {
            plan.left_behind.extend(files.iter().map(|file| Path::new("manifests").join(file)));
            giving_way.extend((!is_disabled(name)).then_some(name));
        }
    }
    giving_way.extend(Some(Packaged::Servicelb.as_str()).filter(|name| !is_disabled(name)));
    if !giving_way.is_empty() {
        plan.notes.push(format!("at the first start, Coracle's own parts replace k3s's {}", giving_way.join(", ")));
    }
    // Here that name means the built-in ingress and never a file, so the manifest is still applied.
    let traefik = Packaged::Traefik.as_str();
    if is_disabled(traefik) {
        plan.left_behind.push("manifests/traefik.yaml".into());
    } else {
        plan.disable.push(traefik.to_owned());
        plan.notes.push("Traefik stays, with its manifest and its charts, and the built-in ingress is off".into());
    }
    Ok(plan)
}

/// Leaves the order for the first start.
pub fn carry(site: &Site<'_>) -> Result<()> {
    let is_on = |part: Packaged| !site.settings.disabled.packaged.contains(&part);
    let parts = PARTS.iter().filter(|(part, ..)| is_on(*part));
    let files = parts.flat_map(|(_, files, _)| files.iter()).filter(|file| !is_skipped(site.k3s, file));
    let order =
        Retirement { addons: files.map(|file| addon(file)).collect(), load_balancer: is_on(Packaged::Servicelb) };
    Ok(order.order(&site.settings.layout.server())?)
}

/// k3s writes and applies its own manifests at each start. What would be in their way is the [`Withdrawal`]'s matter.
pub fn give_back(site: &Site<'_>) -> Result<()> {
    Ok(coracle_host::fs::remove(&Retirement::file(&site.settings.layout.server()))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_component_that_the_user_has_disabled_or_replaced_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let k3s = Layout::new(dir.path()).unwrap();
        let leaves = |plan: &Plan, file: &str| plan.left_behind.contains(&Path::new("manifests").join(file));
        let usual = plan(&k3s, &[]).unwrap();
        assert_eq!(usual.disable, ["traefik"]);
        assert!(leaves(&usual, "coredns.yaml") && leaves(&usual, METRICS_FILES[0]) && !leaves(&usual, "traefik.yaml"));

        coracle_host::fs::write_atomic(&k3s.server_manifests().join("coredns.yaml.skip"), "", 0o600).unwrap();
        let own = plan(&k3s, &["traefik", "auth-reader", "local-storage"].map(String::from)).unwrap();
        assert_eq!(own.disable, ["coredns", "metrics-server"]);
        assert!(!leaves(&own, "coredns.yaml") && !leaves(&own, METRICS_FILES[0]));
        assert!(leaves(&own, "traefik.yaml") && leaves(&own, "local-storage.yaml"));
        assert!(own.notes.iter().all(|note| !note.contains("local-storage")));
    }
}
