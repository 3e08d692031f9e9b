//! Tells of each HelmChartConfig that has no HelmChart, and so does nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use coracle_addon::{Subject, Trouble};
use coracle_watch::{Items, View};
use tokio::time::{Instant, sleep_until};

use crate::api::{Mark, VERSION};
use crate::worker::Shared;

/// A config is rightly made before its chart, so that the first install has its values.
const GRACE: Duration = Duration::from_secs(60);
/// k3s's users have this one.
const TRAEFIK: &str = "kube-system/traefik";

/// When each config without a chart becomes a trouble, by its key and uid.
#[derive(Default)]
struct Strays(BTreeMap<(String, String), Instant>);

impl Strays {
    fn follow(&mut self, configs: &Items<Mark>, charts: &Items<Mark>, now: Instant) -> Vec<Trouble> {
        let before = std::mem::take(&mut self.0);
        for (key, mark) in configs.iter().filter(|(key, mark)| !mark.is_deleted && !charts.contains_key(*key)) {
            let config = (key.clone(), mark.uid.clone());
            let due = before.get(&config).copied().unwrap_or(now + GRACE);
            self.0.insert(config, due);
        }
        self.0.iter().filter(|(_, due)| **due <= now).map(|((key, uid), _)| trouble(key, uid)).collect()
    }
}

fn trouble(key: &str, uid: &str) -> Trouble {
    let fix = if key == TRAEFIK {
        "the built-in ingress does not read it, so delete it, or use --disable traefik and a HelmChart for Traefik \
         (see docs/helm.md)"
    } else {
        "make the HelmChart, or rename or delete this"
    };
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    let (namespace, name, uid) = (Some(namespace.to_owned()), name.to_owned(), uid.to_owned());
    Trouble {
        subject: Subject { api_version: VERSION, kind: "HelmChartConfig", namespace, name, uid },
        reason: "NoHelmChart",
        message: format!("it has no effect, since no HelmChart has its name and namespace; {fix}"),
    }
}

pub(crate) async fn tell(shared: Arc<Shared>, mut charts: View<Mark>, mut configs: View<Mark>) {
    let mut strays = Strays::default();
    loop {
        let (known, now) = (configs.current(Items::clone).await, Instant::now());
        let troubles = charts.current(|charts| strays.follow(&known, charts, now)).await;
        shared.troubles.set("configs", troubles);
        let due = strays.0.values().copied().filter(|due| *due > now).min();
        tokio::select! {
            () = charts.changed() => {}
            () = configs.changed() => {}
            () = sleep_until(due.unwrap_or(now)), if due.is_some() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_is_a_trouble_after_the_grace_until_its_chart_comes_or_it_goes() {
        let items = |keys: &[&str]| keys.iter().map(|key| ((*key).to_owned(), Mark::default())).collect();
        let (mut strays, start) = (Strays::default(), Instant::now());
        let mut told = |configs: &[&str], charts: &[&str], after| -> Vec<bool> {
            let troubles = strays.follow(&items(configs), &items(charts), start + after);
            troubles.iter().map(|trouble| trouble.message.contains("built-in ingress")).collect()
        };
        assert!(told(&["a/app", TRAEFIK], &[], Duration::ZERO).is_empty());
        assert_eq!(told(&["a/app", TRAEFIK], &["b/app"], GRACE), [false, true]);
        assert_eq!(told(&["a/app", TRAEFIK], &["a/app"], GRACE), [true]);
        assert!(told(&["a/app"], &[], GRACE).is_empty());
    }
}
