//! Decides what to write. Steps come in an order that never leaves the APIService without an endpoint.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::Value;

use super::objects::{self, API_SERVICES, NAMESPACE, Own, SERVICE, SERVICES, SLICES, destination, is_marked};

#[derive(Clone, Default)]
pub(super) struct Seen {
    pub(super) api_service: Option<Value>,
    pub(super) service: Option<Value>,
    pub(super) slices: Vec<Value>,
    /// Those with a kube-apiserver, of whichever build.
    pub(super) servers: BTreeSet<IpAddr>,
}

/// With the collection's path. Each fails if the object is no longer as it was seen.
#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Create(&'static str, Value),
    Replace(&'static str, Value),
    Delete(&'static str, Value),
}

impl Seen {
    /// Applying another's manifest keeps our label, so the target tells.
    pub(super) fn is_users(&self) -> bool {
        let is_ours = |api: &Value| {
            let target = &api["spec"]["service"];
            target["namespace"] == NAMESPACE && target["name"] == SERVICE
        };
        self.api_service.as_ref().is_some_and(|api| !is_ours(api))
    }

    pub(super) fn name_is_taken(&self) -> bool {
        self.service.as_ref().is_some_and(|service| !is_marked(service))
    }

    pub(super) fn is_available(&self) -> bool {
        let conditions = self.api_service.iter().filter_map(|api| api["status"]["conditions"].as_array());
        conditions.flatten().any(|condition| condition["type"] == "Available" && condition["status"] == "True")
    }

    fn is_live(&self, slice: &Value) -> bool {
        destination(slice).is_some_and(|endpoint| self.servers.contains(&endpoint.ip()))
    }

    /// This server's slice, and the others.
    fn split(&self, own: &Own) -> (Option<&Value>, Vec<&Value>) {
        let wanted = objects::slice(own);
        let (own, others): (Vec<_>, _) =
            self.slices.iter().partition(|slice| slice["metadata"]["name"] == wanted["metadata"]["name"]);
        (own.first().copied(), others)
    }

    pub(super) fn others_serve(&self, own: &Own) -> bool {
        self.split(own).1.into_iter().any(|slice| self.is_live(slice))
    }

    fn removal(&self) -> Vec<Step> {
        let api = self.api_service.iter().filter(|_| !self.is_users()).map(|api| (API_SERVICES, api));
        let service = self.service.iter().filter(|service| is_marked(service)).map(|service| (SERVICES, service));
        let all = api.chain(self.slices.iter().map(|slice| (SLICES, slice))).chain(service);
        all.map(|(path, object)| Step::Delete(path, object.clone())).collect()
    }
}

pub(super) fn serve(own: &Own, seen: &Seen) -> Vec<Step> {
    if seen.is_users() || seen.name_is_taken() {
        return seen.removal();
    }
    if !seen.servers.contains(&own.endpoint.ip()) {
        return Vec::new();
    }
    let (mut steps, (slice, others)) = (Vec::new(), seen.split(own));
    if let Some(found) = &seen.service
        && destination(found).is_some_and(|address| own.reserved.contains(&address.ip()))
    {
        return vec![Step::Delete(SERVICES, found.clone())];
    }
    let is_plain = |service: &Value| service["spec"]["selector"].is_null();
    steps.extend(keep(SERVICES, seen.service.as_ref(), objects::service(), is_plain));
    let wanted = objects::slice(own);
    match slice {
        // A slice's family cannot change.
        Some(found) if found["addressType"] != wanted["addressType"] => {
            steps.extend([Step::Delete(SLICES, found.clone()), Step::Create(SLICES, wanted)]);
        }
        _ => steps.extend(keep(SLICES, slice, wanted, |_| true)),
    }
    let mut wanted = objects::api_service(own);
    if let Some(found) = seen.api_service.as_ref().filter(|found| objects::trusts(found, own)) {
        wanted["spec"]["caBundle"] = found["spec"]["caBundle"].clone();
    }
    steps.extend(keep(API_SERVICES, seen.api_service.as_ref(), wanted, |_| true));
    let dead = others.into_iter().filter(|slice| !seen.is_live(slice));
    steps.extend(dead.map(|slice| Step::Delete(SLICES, slice.clone())));
    steps
}

/// For a server that is told not to serve. The last one to do so removes everything.
pub(super) fn step_aside(own: &Own, seen: &Seen) -> Vec<Step> {
    if !seen.others_serve(own) {
        return seen.removal();
    }
    seen.split(own).0.map(|slice| Step::Delete(SLICES, slice.clone())).into_iter().collect()
}

/// For a server that stops. Servers that stay and cannot serve the API are better off without it.
pub(super) fn leave(own: &Own, seen: &Seen) -> Vec<Step> {
    let others_stay = seen.servers.iter().any(|server| *server != own.endpoint.ip());
    if others_stay && !seen.others_serve(own) { seen.removal() } else { Vec::new() }
}

fn keep(path: &'static str, found: Option<&Value>, mut wanted: Value, is_sound: fn(&Value) -> bool) -> Option<Step> {
    let Some(found) = found else { return Some(Step::Create(path, wanted)) };
    if is_sound(found) && contains(found, &wanted) {
        return None;
    }
    let labels = wanted["metadata"]["labels"].take();
    wanted["metadata"] = found["metadata"].clone();
    for (name, value) in labels.as_object().into_iter().flatten() {
        wanted["metadata"]["labels"][name] = value.clone();
    }
    Some(Step::Replace(path, wanted))
}

/// Whether `found` has every field of `wanted`. Items of a list come without their kind.
fn contains(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (_, Value::Object(fields)) => fields
            .iter()
            .all(|(name, value)| matches!(name.as_str(), "apiVersion" | "kind") || contains(&found[name], value)),
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(found, wanted)| contains(found, wanted))
        }
        _ => found == wanted,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn server(number: u8) -> Own {
        Own {
            server: format!("server-{number}"),
            endpoint: ([192, 0, 2, number], 6443).into(),
            bundle: b"old CA".to_vec(),
            signer: "old CA".into(),
            reserved: vec![[10, 43, 0, 10].into()],
        }
    }

    /// `serving` have a slice, and `living` are among the API's endpoints.
    fn cluster(serving: &[u8], living: &[u8]) -> Seen {
        Seen {
            api_service: Some(objects::api_service(&server(1))),
            service: Some(objects::service()),
            slices: serving.iter().map(|number| objects::slice(&server(*number))).collect(),
            servers: living.iter().map(|number| server(*number).endpoint.ip()).collect(),
        }
    }

    fn told(steps: Vec<Step>) -> Vec<String> {
        let tell = |step| {
            let (verb, object) = match step {
                Step::Create(_, object) => ("create", object),
                Step::Replace(_, object) => ("replace", object),
                Step::Delete(_, object) => ("delete", object),
            };
            let endpoint = destination(&object).filter(|_| object["kind"] == "EndpointSlice");
            format!("{verb} {}", endpoint.map_or(object["kind"].as_str().unwrap().into(), |at| at.ip().to_string()))
        };
        steps.into_iter().map(tell).collect()
    }

    #[test]
    fn the_api_is_registered_only_once_it_has_an_endpoint() {
        let empty = Seen { servers: cluster(&[], &[1]).servers, ..Default::default() };
        assert_eq!(told(serve(&server(1), &empty)), ["create Service", "create 192.0.2.1", "create APIService"]);
        assert_eq!(serve(&server(1), &Seen::default()), []);
        assert_eq!(serve(&server(1), &cluster(&[1, 2], &[1, 2, 3])), []);
    }

    #[test]
    fn a_dead_servers_endpoint_goes_only_after_another_has_come() {
        assert_eq!(told(serve(&server(2), &cluster(&[1], &[2]))), ["create 192.0.2.2", "delete 192.0.2.1"]);
        assert_eq!(serve(&server(2), &cluster(&[1], &[])), []);
    }

    #[test]
    fn the_last_server_to_step_aside_removes_the_apiservice_first() {
        assert_eq!(told(step_aside(&server(1), &cluster(&[1, 2], &[1, 2]))), ["delete 192.0.2.1"]);
        assert_eq!(
            told(step_aside(&server(1), &cluster(&[1, 2], &[1]))),
            ["delete APIService", "delete 192.0.2.1", "delete 192.0.2.2", "delete Service"]
        );
    }

    #[test]
    fn a_stop_removes_the_api_only_if_it_would_be_left_to_servers_that_cannot_answer() {
        assert_eq!(leave(&server(1), &cluster(&[1], &[1])), []);
        assert_eq!(leave(&server(1), &cluster(&[1, 2], &[1, 2])), []);
        assert_eq!(told(leave(&server(1), &cluster(&[1], &[1, 2])))[0], "delete APIService");
    }

    #[test]
    fn a_users_apiservice_and_service_are_left_alone() {
        let mut seen = cluster(&[1], &[1]);
        seen.api_service.as_mut().unwrap()["spec"]["service"]["name"] = "metrics-server".into();
        for plan in [serve, step_aside] {
            assert_eq!(told(plan(&server(1), &seen)), ["delete 192.0.2.1", "delete Service"]);
        }
        let mut seen = cluster(&[], &[1]);
        seen.service.as_mut().unwrap()["metadata"]["labels"] = json!({});
        assert_eq!(told(serve(&server(1), &seen)), ["delete APIService"]);
    }

    #[test]
    fn edits_are_undone_and_the_address_of_dns_is_given_back() {
        let mut seen = cluster(&[1], &[1]);
        seen.service.as_mut().unwrap()["spec"]["selector"] = json!({"app": "other"});
        seen.slices[0]["ports"][0]["port"] = 1.into();
        assert_eq!(told(serve(&server(1), &seen)), ["replace Service", "replace 192.0.2.1"]);
        seen.service.as_mut().unwrap()["spec"]["clusterIP"] = "10.43.0.10".into();
        assert_eq!(told(serve(&server(1), &seen)), ["delete Service"]);
    }

    #[test]
    fn servers_do_not_fight_over_a_bundle_that_trusts_both() {
        let renewed = Own { bundle: b"new CA, old CA".to_vec(), signer: "new CA".into(), ..server(2) };
        let mut seen = cluster(&[1, 2], &[1, 2]);
        assert_eq!(told(serve(&renewed, &seen)), ["replace APIService"]);
        seen.api_service = Some(objects::api_service(&renewed));
        assert_eq!(serve(&server(1), &seen), []);
    }
}
