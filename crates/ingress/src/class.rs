//! Which Ingresses are ours, and what our IngressClass should be.

use coracle_addon::Trouble;
use coracle_watch::{Items, MANAGED_BY, MANAGER};
use serde_json::{Value, json};

use crate::objects::{Class, Ingress, NETWORKING};

pub const NAME: &str = "coracle";
pub const CONTROLLER: &str = "coracle.io/ingress";
pub const DEFAULT_ANNOTATION: &str = "ingressclass.kubernetes.io/is-default-class";
/// The class that manifests written for k3s name.
const STOOD_IN_FOR: &str = "traefik";

pub fn is_ours(class: Option<&str>, classes: &Items<Class>) -> bool {
    match class {
        Some(name) => classes.get(name).map_or([NAME, STOOD_IN_FOR].contains(&name), |class| class.has_our_controller),
        None => {
            let defaults = || classes.values().filter(|class| class.is_default);
            // Ours may be a moment behind, or missing.
            let will_be_default = classes.get(NAME).is_none_or(|class| class.built_in);
            defaults().all(|class| class.has_our_controller) && (will_be_default || defaults().next().is_some())
        }
    }
}

/// For an Ingress that names a class which does not exist. Its controller may be yet to come, so it is no fault.
pub fn unknown(ingress: &Ingress, classes: &Items<Class>) -> Option<Trouble> {
    let name = ingress.class.as_deref().filter(|_| ingress.has_class_field)?;
    (!classes.contains_key(name) && !is_ours(Some(name), classes)).then(|| Trouble {
        subject: ingress.subject(),
        reason: "UnknownClass",
        message: format!(
            "no IngressClass is named {name}; install its controller, or for the built-in ingress set \
             ingressClassName: {NAME}"
        ),
    })
}

/// The class to apply, unless it is as it should be or is the user's.
pub fn correction(classes: &Items<Class>) -> Option<Value> {
    let is_default = !classes.iter().any(|(name, class)| name != NAME && class.is_default);
    classes.get(NAME).is_none_or(|class| class.built_in && class.is_default != is_default).then(|| {
        json!({
            "apiVersion": NETWORKING, "kind": "IngressClass",
            "metadata": {
                "name": NAME, "labels": {MANAGED_BY: MANAGER},
                "annotations": {DEFAULT_ANNOTATION: is_default.to_string()},
            },
            "spec": {"controller": CONTROLLER},
        })
    })
}
