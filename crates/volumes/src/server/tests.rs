use std::collections::BTreeSet;
use std::path::Path;

use http::Method;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::objects::*;
use super::plan::{Plan, Seen};
use super::write::Write;
use super::*;
use crate::job::{Job, Step};

fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return *target = patch.clone() };
    for (name, value) in fields {
        match (value, target.as_object_mut()) {
            (Value::Null, Some(target)) => _ = target.remove(name),
            _ => merge(&mut target[name], value),
        }
    }
}

fn with(mut base: Value, patch: Value) -> Value {
    merge(&mut base, &patch);
    base
}

fn object(json: &Value) -> Object {
    serde_json::from_value(json.clone()).unwrap()
}

fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

fn config(data: Value) -> Config {
    Config::of(object(&json!({"data": data})))
}

fn own_objects(classes: &[Class]) -> Vec<Value> {
    defaults::installation(classes, None, Path::new("/s")).into_iter().map(|write| write.body).collect()
}

/// One claim, its class and its volume, on the node `n1`, whose host name is `h1`.
struct World {
    claim: Option<Value>,
    class: Value,
    volume: Option<Value>,
    config: Config,
    nodes: Items<Node>,
    overdue: BTreeSet<Job>,
}

impl World {
    fn new() -> Self {
        let annotations = json!({"volume.kubernetes.io/storage-provisioner": PROVISIONER, SELECTED_NODE: "n1"});
        let claim = json!({
            "metadata": {"namespace": "app", "name": "data", "uid": "1", "annotations": annotations},
            "spec": {"storageClassName": "local-path", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
        });
        let nodes = [("n1".into(), Node { hostname: Some("h1".into()), ..Node::default() })].into();
        let (class, config) = (own_objects(&[]).remove(0), Config::only(Path::new("/s")));
        Self { claim: Some(claim), class, volume: None, config, nodes, overdue: BTreeSet::new() }
    }

    fn of(claim: Value, class: Value) -> Self {
        let world = Self::new();
        Self {
            claim: world.claim.clone().map(|base| with(base, claim)),
            class: with(world.class.clone(), class),
            ..world
        }
    }

    fn half_made() -> Self {
        let mut world = Self::new();
        world.settle();
        world
    }

    fn released() -> Self {
        let mut world = Self::half_made();
        world.apply(&desk::hand_over(&world.slim()));
        world.edit(json!({"status": {"phase": "Released"}}));
        Self { claim: None, ..world }
    }

    fn slim(&self) -> Volume {
        Volume::of(object(self.volume.as_ref().unwrap()))
    }

    fn edit(&mut self, patch: Value) {
        merge(self.volume.as_mut().unwrap(), &patch);
    }

    fn volumes(&self) -> Items<Volume> {
        self.volume.iter().map(|_| ("pvc-1".into(), self.slim())).collect()
    }

    fn plan(&self) -> Plan {
        Plan::of(&Seen {
            settings: &Settings { root: "/s".into(), is_root_chosen: false },
            config: &self.config,
            classes: &[("local-path".into(), Class::of(object(&self.class)))].into(),
            claims: &self.claim.iter().map(|claim| ("app/data".into(), Claim::waiting(object(claim)))).collect(),
            volumes: &self.volumes(),
            nodes: &self.nodes,
            overdue: &self.overdue,
        })
    }

    fn apply(&mut self, write: &Write) {
        match write.method {
            _ if write.path.contains("claims") => merge(self.claim.as_mut().unwrap(), &write.body),
            Method::POST => self.volume = Some(write.body.clone()),
            Method::DELETE => self.edit(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})),
            _ => self.edit(write.body.clone()),
        }
        if self.volume.is_some() && self.slim().is_terminating && self.slim().finalizers.is_empty() {
            self.volume = None;
        }
    }

    /// Returns the complaints once there is nothing more to write.
    fn settle(&mut self) -> String {
        for _ in 0..6 {
            let Plan { writes, troubles, .. } = self.plan();
            if writes.is_empty() {
                return troubles.into_iter().map(|trouble| trouble.message).collect();
            }
            writes.iter().for_each(|(_, write)| self.apply(write));
        }
        panic!("the plan does not come to rest");
    }

    fn step(&self) -> Option<Step> {
        self.volume.as_ref().and_then(|_| Some(self.slim().job()?.1.step))
    }

    fn path(mut self) -> Result<String, String> {
        let complaints = self.settle();
        self.volume.is_some().then(|| self.slim().path.unwrap().display().to_string()).ok_or(complaints)
    }
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{text:?} lacks {words:?}");
}

#[test]
fn a_claim_gets_its_volume_only_when_the_node_has_made_the_directory() {
    let mut world = World::half_made();
    let spec = &world.volume.as_ref().unwrap()["spec"];
    assert_eq!(spec["local"]["path"], "/s/pvc-1_app_data");
    assert_ne!(spec["claimRef"]["name"], "data");
    let (volume, job) = (world.slim(), world.slim().job().unwrap().1);
    assert_eq!((volume.host.as_deref(), job.step), (Some("h1"), Step::Make));
    assert!(desk::has_job(&volume, "n1", &job) && !desk::has_job(&volume, "h1", &job));
    assert!(!desk::has_job(&volume, "n1", &Job { step: Step::Remove, ..job.clone() }));
    assert!(!desk::has_job(&volume, "n1", &Job { uid: "earlier".into(), ..job }));

    world.apply(&desk::hand_over(&volume));
    assert_eq!((world.settle().as_str(), world.step()), ("", None));
    assert_eq!(world.volume.unwrap()["spec"]["claimRef"]["name"], "data");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let (spec, none) = (|spec| json!({"spec": spec}), || json!({}));
    let cases = [
        (spec(json!({"accessModes": ["ReadWriteOnce", "ReadWriteMany"]})), none(), "ReadWriteMany"),
        (spec(json!({"accessModes": ["ReadOnlyMany"]})), none(), "ReadOnlyMany"),
        (spec(json!({"volumeMode": "Block"})), none(), "Block"),
        (spec(json!({"selector": {"matchLabels": {"a": "b"}}})), none(), "selector"),
        (spec(json!({"dataSourceRef": {"name": "a"}})), none(), "dataSourceRef"),
        (spec(json!({"storageClassName": "gone"})), none(), "no class gone"),
        (annotated(json!({"volumeType": "nfs"})), none(), "nfs"),
        (annotated(json!({SELECTED_NODE: null})), json!({"volumeBindingMode": "Immediate"}), "Immediate"),
        (none(), json!({"parameters": {"fsType": "xfs"}}), "fsType"),
        (none(), json!({"parameters": {"nodePath": "/other"}}), "nodePath /other"),
        (none(), json!({"mountOptions": ["noatime"]}), "mountOptions"),
    ];
    for (claim, class, words) in cases {
        assert_says(&World::of(claim, class).path().unwrap_err(), words);
    }
    assert_eq!(World::of(none(), json!({"provisioner": "other"})).path(), Err(String::new()));
}

fn patterned(pattern: &str, policy: &str) -> Result<String, String> {
    World::of(json!({}), json!({"parameters": {"pathPattern": pattern}, "reclaimPolicy": policy})).path()
}

#[test]
fn a_pattern_gives_a_path_that_is_safe_to_delete_or_is_refused() {
    assert_eq!(patterned("{{ .PVC.Namespace }}/{{.PVC.Name}}-{{ .PVName }}/", "Delete").unwrap(), "/s/app/data-pvc-1");
    assert_eq!(patterned("{{ .PVC.Namespace }}/{{ .PVC.Name }}", "Retain").unwrap(), "/s/app/data");
    assert_says(&patterned("{{ .PVC.Namespace }}/{{ .PVC.Name }}", "Delete").unwrap_err(), "lacks {{ .PVName }}");
    assert_says(&patterned("{{ .PVC.Name }}", "Retain").unwrap_err(), "two claims one directory");
    assert_says(&patterned("../{{ .PVName }}", "Delete").unwrap_err(), "relative path");
    assert_says(&patterned("{{ .PVC.UID }}", "Delete").unwrap_err(), "{{ .PVC.UID }}");
}

#[test]
fn the_longest_claim_name_still_gives_a_file_name() {
    let path = World::of(json!({"metadata": {"name": "x".repeat(253)}}), json!({})).plan().writes.remove(0).1.body;
    assert_eq!(path["spec"]["local"]["path"].as_str().unwrap().len(), "/s/".len() + 255);
}

#[test]
fn a_half_made_volume_is_discarded_when_its_claim_or_its_place_goes() {
    let changes: [fn(&mut World); 3] = [
        |world| world.claim = None,
        |world| merge(world.claim.as_mut().unwrap(), &json!({"spec": {"volumeName": "another"}})),
        |world| world.config = Config::only(Path::new("/elsewhere")),
    ];
    for change in changes {
        let mut world = World::half_made();
        change(&mut world);
        world.settle();
        assert_eq!(world.step(), Some(Step::Discard));
    }
}

#[test]
fn a_claim_whose_node_is_deleted_goes_back_to_the_scheduler() {
    let mut world = World { nodes: Items::new(), ..World::half_made() };
    assert_eq!((world.settle().as_str(), &world.volume), ("", &None));
    assert_eq!(Claim::waiting(object(&world.claim.unwrap())).unwrap().node, None);
}

#[test]
fn a_released_volume_waits_for_its_node_and_says_why() {
    let mut world = World::released();
    assert_eq!((world.settle().as_str(), world.step()), ("", Some(Step::Remove)));
    world.overdue = world.plan().jobs.into_iter().collect();
    assert_says(&world.settle(), "waiting for node n1 to remove /s/pvc-1_app_data");
    world.edit(annotated(json!({FAILURE: "the disk is full"})));
    assert_says(&world.settle(), "the disk is full");
    world.nodes.get_mut("n1").unwrap().not_ready = Some(String::new());
    assert_says(&world.settle(), "not ready");
    world.nodes.clear();
    world.apply(&Write::delete(&world.slim().meta));
    assert_says(&world.settle(), "there is no Node n1");
    world.edit(json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}));
    assert_eq!((world.settle().as_str(), world.volume), ("", None));
}

#[test]
fn a_volume_that_is_rescued_is_no_job() {
    let rescues = [
        json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}}),
        json!({"spec": {"claimRef": {"uid": null}}}),
        json!({"status": {"phase": "Bound"}}),
        annotated(json!({PROVISIONED_BY: "another"})),
    ];
    for rescue in rescues {
        let mut world = World::released();
        world.edit(rescue);
        assert_eq!(world.step(), None);
    }
}

#[test]
fn a_node_is_told_when_a_volume_is_given_to_another_claim() {
    let (mut world, settings) = (World::released(), Settings { root: "/s".into(), is_root_chosen: false });
    world.edit(json!({"status": {"phase": "Bound"}}));
    assert!(desk::jobs_by_node(&world.volumes(), &world.config, &settings).is_empty());
    world.edit(json!({"spec": {"claimRef": {"uid": "2"}}}));
    let work = desk::jobs_by_node(&world.volumes(), &world.config, &settings);
    assert_eq!(work["n1"].reused, [("/s/pvc-1_app_data".into(), "2".into())].into());
}

#[test]
fn data_that_a_claim_or_another_volume_wants_is_kept() {
    let world = World::released();
    let objection = |claim: Option<Value>, other: Value| {
        let other = with(with(world.volume.clone().unwrap(), other), json!({"metadata": {"name": "twin", "uid": "2"}}));
        let all = [("pvc-1".into(), world.slim()), ("twin".into(), Volume::of(object(&other)))].into();
        desk::objection(&world.slim(), claim.as_ref().map(object).as_ref(), &all, &world.config)
    };
    let at = |path: &str| json!({"status": {"phase": "Bound"}, "spec": {"local": {"path": path}}});
    assert_eq!(objection(Some(json!({"metadata": {"uid": "new"}})), at("/s/pvc-1_app_data2")), None);
    assert_says(&objection(None, at("/s/pvc-1_app_data/sub")).unwrap(), "the volume twin");
    assert_says(&objection(Some(json!({"metadata": {"uid": "1"}})), at("/x")).unwrap(), "the claim app/data");
    assert_says(&objection(Some(json!({"spec": {"volumeName": "pvc-1"}})), at("/x")).unwrap(), "the claim app/data");
}

#[test]
fn a_volume_of_an_old_k3s_is_found_by_its_host_name() {
    let mut world = World::released();
    world.edit(json!({"metadata": {"finalizers": ["other"], "annotations": {VOLUME_NODE: null}}}));
    world.settle();
    assert_eq!((world.slim().job().unwrap().0, world.slim().other_finalizers()), ("n1", vec!["other"]));

    world.edit(json!({"spec": {"nodeAffinity": null}, "metadata": {"annotations": {VOLUME_NODE: null}}}));
    assert_says(&world.settle(), "no directory on one node");
}

#[test]
fn what_coracle_did_not_make_is_left_to_ranchers_provisioner_while_its_config_map_exists() {
    let settings = Settings { root: "/s".into(), is_root_chosen: false };
    let beside = |namespace: &str, world: World| {
        let map = json!({"metadata": {"namespace": namespace, "name": config::NAME}, "data": {"config.json": MAP}});
        let maps = [(format!("{namespace}/{}", config::NAME), Config::slim(object(&map)))].into();
        World { config: settings.config(&maps), ..world }
    };
    let unmarked = || json!({"metadata": {"labels": null}});
    let has_jobs = |world: &World| !desk::jobs_by_node(&world.volumes(), &world.config, &settings).is_empty();

    let theirs = || World::of(json!({}), unmarked());
    assert_says(&beside("local-path-storage", theirs()).path().unwrap_err(), "left to Rancher's provisioner");
    assert_eq!(beside("tenant", theirs()).path().unwrap(), "/s/pvc-1_app_data");
    assert_eq!(beside("local-path-storage", World::new()).path().unwrap(), "/s/pvc-1_app_data");

    let mut world = beside("local-path-storage", World::released());
    world.settle();
    assert!(has_jobs(&world));
    world.edit(unmarked());
    assert!(!has_jobs(&world));
    world.settle();
    assert!(!world.slim().is_held());
    world.config = settings.config(&Items::new());
    assert_eq!((world.settle().as_str(), world.step()), ("", Some(Step::Remove)));
}

const MAP: &str = r#"{"nodePathMap": [{"node": "n1", "paths": ["/a/", "/b"]}, {"node": "n2", "paths": []}]}"#;

#[test]
fn the_config_map_says_where_volumes_go() {
    let saved = format!("\u{feff}{}\r\n", MAP.replace(", ", ",\r\n"));
    let map = config(json!({"config.json": saved}));
    assert_eq!(map.choices("any", "n1").unwrap(), ["/a", "/b"].map(PathBuf::from));
    assert_says(&map.choices("any", "n2").unwrap_err(), "no path for node n2");
    assert!(!map.roots("n2", Path::new("/s")).contains(&"/a".into()));
    let world = World::of(json!({}), json!({"parameters": {"nodePath": "/a"}}));
    assert_eq!(World { config: map, ..world }.path().unwrap(), "/a/pvc-1_app_data");

    let text = format!(r#"{{"sharedFileSystemPath": "/nfs", "storageClassConfigs": {{"fast": {MAP}}}}}"#);
    let classes = config(json!({"config.json": text}));
    assert!(classes.choices("fast", "n1").is_ok());
    assert_says(&classes.choices("slow", "n1").unwrap_err(), "sharedFileSystemPath");
}

#[test]
fn a_mistake_in_the_config_map_is_named() {
    let cases = [
        ("{\n,", "line 2"),
        (r#"{"nodePathMap": [{"node": "a", "paths": ["/"]}]}"#, "the path \"/\""),
        (r#"{"nodePathMap": [{"node": "a"}, {"node": "a"}]}"#, "twice"),
        (r#"{"nodePathMaps": []}"#, "nodePathMaps"),
        (r#"{"setupCommand": "/bin/quota"}"#, "setupCommand"),
    ];
    for (text, words) in cases {
        assert_says(&config(json!({"config.json": text})).choices("any", "a").unwrap_err(), words);
    }
}

#[test]
fn the_scripts_of_k3s_are_accepted_and_a_users_own_hold_the_work_back() {
    let setup = "#!/bin/sh\r\nset -eu\r\nmkdir -m 0777 -p \"${VOL_DIR}\"\r\nchmod 700 \"${VOL_DIR}/..\"";
    let teardown = "while getopts \"m:s:p:\" opt\ndo\n case $opt in\n p)\n absolutePath=$OPTARG\n ;;\n esac\ndone\nrm -rf ${absolutePath}";
    let stock = json!({"config.json": MAP, "setup": setup, "teardown": teardown, "helperPod.yaml": "kind: Pod"});
    assert_eq!(config(stock.clone()).complaints().next(), None);

    let own = config(with(stock.clone(), json!({"setup": format!("{setup}\nchown 5 $VOL_DIR")})));
    assert_says(&World { config: own, ..World::new() }.path().unwrap_err(), "the script setup");
    let mut world = World { config: config(with(stock, json!({"teardown": "mv $VOL_DIR /old"}))), ..World::released() };
    assert_says(&world.settle(), "the script teardown");
    let settings = Settings { root: "/s".into(), is_root_chosen: false };
    assert!(desk::jobs_by_node(&world.volumes(), &world.config, &settings).is_empty());
}

#[test]
fn the_class_is_the_default_only_while_no_other_is_and_the_user_has_not_said_no() {
    let other = Class::of(object(&json!({"metadata": {"name": "other", "annotations": {IS_DEFAULT: "true"}}})));
    let settle = |own: &mut Value, others: &[Class]| {
        let classes = [&[Class::of(object(own))], others].concat();
        defaults::settle_default(classes.iter()).into_iter().for_each(|(_, write)| merge(own, &write.body));
        Class::of(object(own)).is_default()
    };
    let others = [other];
    let mut own = own_objects(&others).remove(0);
    assert_eq!([&others[..], &[], &others, &[]].map(|others| settle(&mut own, others)), [false, true, false, true]);
    for refusal in [json!("false"), Value::Null] {
        let mut own = with(own.clone(), annotated(json!({IS_DEFAULT: refusal})));
        assert_eq!([&others[..], &[]].map(|others| settle(&mut own, others)), [false, false]);
    }
    assert!(settle(&mut with(own, json!({"metadata": {"labels": null}})), &others));
}

#[test]
fn only_objects_that_are_still_ours_follow_the_flag_or_are_withdrawn() {
    let [class, map] = <[Value; 2]>::try_from(own_objects(&[])).unwrap();
    let count = |class: &Value, map: &Value| {
        let (classes, map) = ([Class::of(object(class))], object(map));
        let moved = defaults::installation(&classes, Some(&map), Path::new("/new"));
        (moved.len(), defaults::withdrawal(&classes, Some(&map), &[]).len())
    };
    assert_eq!(count(&class, &map), (1, 2));
    let applied = with(class, annotated(json!({"kubectl.kubernetes.io/last-applied-configuration": "{}"})));
    assert_eq!(count(&applied, &with(map, json!({"data": {"config.json": MAP}}))), (0, 0));

    let mut world = World::half_made();
    for _round in 0..2 {
        world.apply(&defaults::withdrawal(&[], None, &[world.slim()])[0]);
    }
    assert_eq!(world.volume, None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_pattern_leaves_the_storage_directory(pattern in r"(/|\.|\.\.|é|\{\{|\}\}|\{\{ \.PVName \}\}){0,6}") {
        if let Ok(path) = patterned(&pattern, "Delete") {
            prop_assert!(path.starts_with("/s/") && path.contains("pvc-1") && crate::job::is_plain(Path::new(&path)));
        }
    }

    #[test]
    fn a_damaged_config_is_refused_or_gives_full_paths(at in 0..MAP.len(), junk in r#"[\[\]{}",:/a.1]{0,2}"#) {
        let map = config(json!({"config.json": format!("{}{junk}{}", &MAP[..at], &MAP[at + 1..])}));
        prop_assert!(map.roots("n1", Path::new("/s")).iter().all(|root| crate::job::is_plain(root)));
    }

    /// Whatever happens in whatever order, a directory has a volume, and one that is in use stays.
    #[test]
    fn no_directory_is_leaked_or_lost(happenings in prop::collection::vec(0..6u8, 0..30)) {
        let (mut world, mut has_directory) = (World::new(), false);
        for happening in happenings {
            match (happening, world.step()) {
                (0, _) => world.plan().writes.iter().for_each(|(_, write)| world.apply(write)),
                (1, Some(step)) => has_directory = step == Step::Make,
                (2, Some(Step::Make)) if has_directory => {
                    world.apply(&desk::hand_over(&world.slim()));
                    world.edit(json!({"status": {"phase": "Bound"}}));
                }
                (2, Some(Step::Discard | Step::Remove)) if !has_directory => {
                    world.apply(&Write::delete(&world.slim().meta));
                    world.apply(&Write::let_go(&world.slim()));
                }
                (3, _) => world.claim = None,
                (4, None) if world.claim.is_none() && world.volume.is_some() => {
                    world.edit(json!({"status": {"phase": "Released"}}));
                }
                (5, _) if world.volume.is_some() => world.apply(&Write::delete(&world.slim().meta)),
                _ => {}
            }
            prop_assert!(!has_directory || world.volume.is_some());
            prop_assert!(has_directory || world.volume.is_none() || !world.slim().is_bound);
        }
    }
}
