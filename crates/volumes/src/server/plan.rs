//! What the leading server writes, and what it complains of.

use std::collections::BTreeSet;
use std::path::Path;

use coracle_addon::{Subject, Trouble};
use coracle_watch::{Items, Node};
use serde_json::json;

use super::config::{Config, blame};
use super::objects::{Claim, Class, FINALIZER, HOSTNAME, Kind, SELECTED_NODE, VOLUME_NODE, Volume};
use super::write::Write;
use super::{Settings, defaults, order};
use crate::job::{Job, Step};

const NOT_MADE: &str = "ProvisioningFailed";
const NOT_REMOVED: &str = "VolumeFailedDelete";
const WAITING: &str = "WaitingForNode";
const GIVE_UP: &str = "to leave the directory, set the volume's persistentVolumeReclaimPolicy to Retain and delete it";
const STANDING_ASIDE: &str = "classes and volumes that Coracle did not make are left to Rancher's provisioner; \
    use --disable local-storage, or remove that provisioner and this ConfigMap";

pub struct Seen<'a> {
    pub settings: &'a Settings,
    pub config: &'a Config,
    pub classes: &'a Items<Class>,
    pub claims: &'a Items<Option<Box<Claim>>>,
    pub volumes: &'a Items<Volume>,
    pub nodes: &'a Items<Node>,
    /// Jobs that a working node would have done by now.
    pub overdue: &'a BTreeSet<Job>,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// Each with whom to tell if it fails.
    pub writes: Vec<(Subject, Write)>,
    pub troubles: Vec<Trouble>,
    /// What the nodes have to do.
    pub jobs: Vec<Job>,
}

impl Plan {
    pub fn of(seen: &Seen<'_>) -> Self {
        let mut plan = Self::default();
        plan.config(seen);
        let default = defaults::settle_default(seen.classes.values());
        plan.writes.extend(default.map(|(class, write)| (class.meta.subject(), write)));
        for claim in seen.claims.values().flatten().filter(|claim| !seen.volumes.contains_key(&claim.volume_name())) {
            match provide(seen, claim) {
                Ok(write) => plan.writes.extend(write.map(|write| (claim.meta.subject(), write))),
                Err(cause) => plan.complain(claim.meta.subject(), NOT_MADE, cause),
            }
        }
        for volume in seen.volumes.values().filter(|volume| volume.is_provisioned) {
            if seen.config.cedes(volume.is_ours) {
                plan.writes.extend(volume.is_held().then(|| (volume.meta.subject(), Write::let_go(volume))));
                continue;
            }
            match if volume.is_half_made { abandon(seen, volume) } else { guard(seen, volume) } {
                Some(write) => plan.writes.push((volume.meta.subject(), write)),
                None => plan.follow(seen, volume),
            }
        }
        plan
    }

    fn complain(&mut self, subject: Subject, reason: &'static str, message: String) {
        self.troubles.push(Trouble { subject, reason, message });
    }

    fn config(&mut self, Seen { config, settings, .. }: &Seen<'_>) {
        if let Some(meta) = &config.ranchers {
            self.complain(meta.subject(), "StandingAside", STANDING_ASIDE.to_owned());
        }
        let Some(meta) = &config.meta else { return };
        let overridden = (settings.is_root_chosen && !config.lists(&settings.root)).then(|| {
            let root = settings.root.display();
            format!("it overrides --default-local-storage-path {root}; list that path in it, or leave the flag out")
        });
        for message in config.complaints().map(str::to_owned).chain(overridden) {
            self.complain(meta.subject(), "NotHonoured", message);
        }
    }

    /// Says what a volume is waiting for.
    fn follow(&mut self, seen: &Seen<'_>, volume: &Volume) {
        let Some((name, job)) = volume.job() else {
            if volume.is_released && volume.is_disposable && !volume.is_terminating {
                let message = format!("it names no directory on one node, so none is removed; {GIVE_UP}");
                self.complain(volume.meta.subject(), NOT_REMOVED, message);
            }
            return;
        };
        let (subject, failed, verb) = match job.step {
            Step::Make => (volume.claim.subject(), NOT_MADE, "make"),
            Step::Discard | Step::Remove => (volume.meta.subject(), NOT_REMOVED, "remove"),
        };
        let task = format!("{verb} {}", job.path.display());
        let bar = seen.config.bars_removing.as_ref().filter(|_| job.step == Step::Remove);
        let trouble = match (seen.nodes.get(name), bar, &volume.failure) {
            (None, ..) => Some((failed, format!("there is no Node {name} to {task}; bring it back, or, {GIVE_UP}"))),
            (_, Some(cause), _) => Some((failed, blame(cause))),
            (Some(Node { not_ready: Some(_), .. }), ..) => {
                Some((WAITING, format!("waiting for node {name}, which is not ready, to {task}")))
            }
            (.., Some(cause)) => Some((failed, format!("node {name} cannot {task}: {cause}"))),
            _ if seen.overdue.contains(&job) => Some((
                WAITING,
                format!(
                    "waiting for node {name} to {task}; check that Coracle runs there, and is as new as the servers"
                ),
            )),
            _ => None,
        };
        if let Some((reason, message)) = trouble {
            self.complain(subject, reason, message);
        }
        self.jobs.push(job);
    }
}

fn provide(seen: &Seen<'_>, claim: &Claim) -> Result<Option<Write>, String> {
    let class = seen.classes.get(&claim.class);
    if seen.config.cedes(class.is_some_and(|class| class.is_ours)) {
        return Ok(None);
    }
    let class = class.ok_or_else(|| format!("there is no class {}; make it", claim.class))?;
    if !class.is_served {
        return Ok(None);
    }
    order::check(claim, class)?;
    let Some(name) = &claim.node else { return Ok(None) };
    let node = match seen.nodes.get(name) {
        Some(node) => node,
        None if class.binds_at_once => return Err(format!("there is no Node {name}; correct {SELECTED_NODE}")),
        // The scheduler then chooses again.
        None => {
            return Ok(Some(Write::patch(&claim.meta, json!({"metadata": {"annotations": {SELECTED_NODE: null}}}))));
        }
    };
    let hostname = node.hostname.as_ref().ok_or_else(|| format!("node {name} lacks the label {HOSTNAME}; add it"))?;
    Ok(Some(Write::create(Kind::Volume, order::volume(claim, class, seen.config, name, hostname)?)))
}

/// Gives up a half-made volume that its claim would no longer get.
fn abandon(seen: &Seen<'_>, volume: &Volume) -> Option<Write> {
    let node = volume.node.as_deref().filter(|node| seen.nodes.contains_key(*node));
    if volume.is_terminating {
        // At most an empty directory stays on a machine that has left the cluster.
        return (node.is_none() && volume.is_held()).then(|| Write::let_go(volume));
    }
    let claim = seen.claims.get(&format!("{}/{}", volume.claim.namespace, volume.claim.name)).and_then(Option::as_ref);
    let is_wanted = claim.zip(node).is_some_and(|(claim, node)| {
        let holds_it = |root: &Path| volume.path.as_ref().is_some_and(|path| path.starts_with(root));
        let has_place =
            seen.config.choices(&claim.class, node).is_ok_and(|roots| roots.iter().any(|root| holds_it(root)));
        claim.meta.uid == volume.claim.uid && claim.node.as_deref() == Some(node) && has_place
    });
    (!is_wanted || !volume.is_held()).then(|| Write::delete(&volume.meta))
}

/// Keeps the finalizer on just those volumes whose directories are to go with them, also on those that k3s made.
fn guard(seen: &Seen<'_>, volume: &Volume) -> Option<Write> {
    let is_placed = volume.path.is_some() && (volume.node.is_some() || volume.host.is_some());
    // As in Kubernetes, deleting a volume that is on offer to claims leaves its data.
    let is_withdrawn = volume.is_terminating && !volume.is_bound && !volume.is_released;
    if !volume.is_disposable || !is_placed || is_withdrawn {
        return volume.is_held().then(|| Write::let_go(volume));
    }
    // No finalizer can be added once deletion has begun.
    if (volume.is_held() && volume.node.is_some()) || (volume.is_terminating && !volume.is_held()) {
        return None;
    }
    let node = volume.node.as_deref().or_else(|| Some(node_labelled(seen.nodes, volume.host.as_ref()?)));
    let finalizers = [volume.other_finalizers(), vec![FINALIZER]].concat();
    Some(Write::patch(
        &volume.meta,
        json!({"metadata": {"finalizers": finalizers, "annotations": {VOLUME_NODE: node}}}),
    ))
}

fn node_labelled<'a>(nodes: &'a Items<Node>, host: &'a str) -> &'a str {
    let is_labelled = |node: &Node| node.hostname.as_deref() == Some(host);
    if nodes.get(host).is_some_and(is_labelled) {
        return host;
    }
    let mut labelled = nodes.iter().filter(|(_, node)| is_labelled(node));
    match (labelled.next(), labelled.next()) {
        (Some((name, _)), None) => name,
        _ => host,
    }
}
