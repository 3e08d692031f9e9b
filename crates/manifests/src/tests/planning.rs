use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

use proptest::prelude::*;
use serde_json::json;

use crate::Settings;
use crate::ledger::{Ledger, Place};
use crate::object::{Kind, Object};
use crate::plan::{Fate, Holds, Live, Pruning, steps};
use crate::prune::decide;
use crate::tree::scan;

fn object(api_version: &str, kind: &str, namespace: &str, name: &str) -> Object {
    let spec = json!({"group": "a.test", "names": {"kind": "Thing"}});
    let metadata = json!({"name": name, "namespace": namespace});
    Object::new(1, json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})).unwrap()
}

fn crd() -> Object {
    object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", "things.a.test")
}

fn live(object: &Object) -> Live {
    let address = object.address(!object.kind.is_crd() && object.kind.name != "Namespace");
    Live { address, uid: String::new(), version: String::new(), is_protected: false, defines: object.defines.clone() }
}

fn needs(object: &Object, other: &Object) -> bool {
    (other.kind.name == "Namespace" && object.namespace == other.name)
        || (other.kind.is_crd() && object.kind.name == "Thing")
}

fn any_objects() -> impl Strategy<Value = Vec<Object>> {
    let one = prop_oneof![
        Just(crd()),
        "[ab]".prop_map(|name| object("v1", "Namespace", "", &name)),
        ("[ab]", "[xy]").prop_map(|(namespace, name)| object("v1", "ConfigMap", &namespace, &name)),
        ("a\\.test/v[12]", "[ab]", "[xy]")
            .prop_map(|(version, within, name)| object(&version, "Thing", &within, &name)),
    ];
    prop::collection::vec(one, 0..7)
}

fn place(server: usize) -> Place {
    Place { server: format!("server-{server}"), file: "app.yaml".into() }
}

proptest! {
    #![proptest_config(super::quick())]

    #[test]
    fn each_object_is_applied_once_and_after_what_it_needs(objects in any_objects()) {
        let steps = steps(&objects);
        let step_of = |index: usize| steps.iter().position(|step| step.contains(&index));
        for (index, object) in objects.iter().enumerate() {
            let is_repeated = objects[index + 1..].iter().any(|later| later.is_at(&object.address(true)));
            prop_assert_eq!(steps.concat().iter().filter(|at| **at == index).count(), usize::from(!is_repeated));
            for needed in (0..objects.len()).filter(|other| !is_repeated && needs(object, &objects[*other])) {
                prop_assert!(step_of(needed) < step_of(index));
            }
        }
    }

    #[test]
    fn exactly_what_no_file_has_or_needs_is_deleted(
        before in any_objects(), now in any_objects(), others in prop::collection::vec(any_objects(), 0..3),
    ) {
        let mut pruning = Pruning::new(before.iter().map(live).collect(), &now);
        others.iter().for_each(|other| pruning.consider("other.yaml".into(), &Holds::Objects(other.clone())));
        let fates = pruning.finish();
        let deleted = fates.iter().filter(|(_, fate)| *fate == Fate::Delete).map(|(live, _)| live.address.mark());

        let staying = [now, others.concat()].concat();
        let identity = |object: &Object| (object.kind.name.clone(), object.namespace.clone(), object.name.clone());
        let is_kept = |old: &&Object| staying.iter().any(|new| identity(new) == identity(old) || needs(new, old));
        let expected = before.iter().filter(|old| !is_kept(old)).map(|old| live(old).address.mark());
        prop_assert_eq!(deleted.collect::<BTreeSet<_>>(), expected.collect::<BTreeSet<_>>());
    }

    /// A step with the server's present content is a restart.
    #[test]
    fn the_last_change_is_in_force_whoever_restarts(steps in prop::collection::vec((0..3usize, "[abc]"), 1..20)) {
        let (mut text, mut files, mut last_change) = (String::new(), BTreeMap::new(), String::new());
        for (server, content) in steps {
            let mut ledger = Ledger::read(&text).unwrap();
            ledger.claim(&place(server), &content);
            if files.insert(server, content.clone()).as_ref() == Some(&content) {
                prop_assert_eq!(&ledger.text(), &text);
            } else {
                last_change = content;
            }
            for (server, content) in &files {
                prop_assert_eq!(ledger.overruled_by(&place(*server), content).is_none(), *content == last_change);
            }
            text = ledger.text();
        }
    }
}

#[test]
fn what_may_have_moved_or_is_protected_stays_with_its_namespace() {
    let thing = live(&object("a.test/v1", "Thing", "shop", "wanted"));
    let fates = |thing: &Live, holds: Holds| {
        let mut pruning = Pruning::new(vec![live(&object("v1", "Namespace", "", "shop")), thing.clone()], &[]);
        pruning.consider("b.yaml".into(), &holds);
        pruning.finish().into_iter().map(|(_, fate)| fate).collect::<Vec<_>>()
    };
    let needed = Fate::Needed(thing.address.clone());
    assert_eq!(fates(&thing, Holds::Text("kind: Thing\nname: other".into())), [Fate::Delete, Fate::Delete]);
    assert_eq!(fates(&thing, Holds::Text("namespace: shop".into())), [Fate::Delete, Fate::Unsure("b.yaml".into())]);
    let unsure = Fate::Unsure("b.yaml".into());
    assert_eq!(fates(&thing, Holds::Text("kind: Thing\n\tname: wanted".into())), [unsure.clone(), needed.clone()]);
    assert_eq!(fates(&thing, Holds::Anything), [unsure.clone(), unsure]);
    assert_eq!(fates(&Live { is_protected: true, ..thing }, Holds::Objects(Vec::new())), [Fate::Release, needed]);
}

#[test]
fn nothing_is_deleted_while_this_file_or_another_is_arriving() {
    let root = tempfile::tempdir().unwrap();
    let settings = Settings { directory: root.path().to_owned(), disabled: [].into() };
    let fate = || {
        let entry = scan(root.path(), &settings.disabled, &mut |_, _| {}).files[Path::new("a.yaml")];
        let pruning = Pruning::new(vec![live(&object("v1", "ConfigMap", "a", "x"))], &[]);
        decide(&settings, Path::new("a.yaml"), entry, pruning).map(|mut fates| fates.remove(0).1)
    };
    let own = File::create(root.path().join("a.yaml")).unwrap();
    assert!(fate().is_err());
    drop(own);
    let other = File::create(root.path().join("b.yaml")).unwrap();
    assert_eq!(fate(), Ok(Fate::Unsure("b.yaml".into())));
    drop(other);
    assert_eq!(fate(), Ok(Fate::Delete));
}

#[test]
fn a_ledger_of_the_first_version_is_read_and_a_later_one_is_left_alone() {
    let stored = r#"{"version":1,"editions":[{"place":{"server":"server-1","file":"app.yaml"},"checksum":"c",
                     "applied":{"kinds":["/v1, Kind=ConfigMap"],"objects":[3354356673]}}]}"#;
    let mut ledger = Ledger::read(stored).unwrap();
    let address = object("v1", "ConfigMap", "a", "x").address(true);
    assert_eq!(ledger.applied(&place(1)).objects, [address.mark()].into());
    assert_eq!(ledger.kinds().into_iter().map(Kind::parse).collect::<Vec<_>>(), [Some(address.kind)]);
    ledger.claim(&place(2), "d");
    assert!(ledger.applied(&place(2)).objects.is_empty(), "a new copy has nothing to prune");
    assert!(Ledger::read(r#"{"version":2}"#).is_err());
}

#[test]
fn a_file_at_another_path_on_any_server_is_a_namesake_and_a_copy_is_not() {
    let at = |server: &str, file: &str| Place { server: server.into(), file: file.into() };
    let (own, mut ledger) = (at("one", "test/app.yaml"), Ledger::read("").unwrap());
    ledger.claim(&own, "a");
    ledger.claim(&at("two", "test/app.yaml"), "a");
    assert!(!ledger.has_namesake(&own));
    for other in [at("two", "prod/app.yaml"), at("one", "prod/app.yaml")] {
        ledger.claim(&other, "b");
        assert!(ledger.has_namesake(&own));
        ledger.forget(&other);
    }
}
