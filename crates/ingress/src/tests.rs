//! The decisions, from objects as the API has them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_router::table::{Action, Options, Protocol, Target};
use coracle_router::{PortState, Ports, Status};
use coracle_watch::{Changed, Endpoint, Items, Node, ServiceSpec, Slice, SlicePort};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, from_value, json};

use crate::annotations::Wishes;
use crate::backends::{backend, resolve};
use crate::class::{correction, is_ours, unknown};
use crate::hosts::Owners;
use crate::leader::Routers;
use crate::limits;
use crate::objects::{Class, Ingress, OwnersObject, Port, Service};
use crate::orders::{Orders, Place, Source};
use crate::plan::{Inputs, Plan, ours, plan};
use crate::ports::{Rivals, Word};
use crate::secrets::{Secrets, outdated};

fn ingress(key: &str, age: u8, annotations: Value, spec: Value) -> Ingress {
    let (namespace, name) = key.split_once('/').unwrap();
    let created = format!("{}-01-01T00:00:00Z", 2025 - u32::from(age));
    let metadata =
        json!({"namespace": namespace, "name": name, "creationTimestamp": created, "annotations": annotations});
    Ingress::slim(from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
}

fn to(service: &str) -> Value {
    json!({"service": {"name": service, "port": {"number": 80}}})
}

fn rule(host: &str, path: &str) -> Value {
    json!({"host": host, "http": {"paths": [{"path": path, "pathType": "Prefix", "backend": to("web")}]}})
}

fn site(key: &str, age: u8, host: &str, path: &str) -> Ingress {
    let tls = json!([{"hosts": [host], "secretName": "tls"}]);
    ingress(key, age, json!({}), json!({"rules": [rule(host, path)], "tls": tls}))
}

fn service(spec: Value) -> Service {
    Service::slim(from_value(json!({"spec": spec})).unwrap())
}

fn planned_with(ingresses: &[Ingress], owners: &Owners, secrets: &Secrets) -> Plan {
    let web = || service(json!({"ports": [{"port": 80}]}));
    let services = ingresses.iter().map(|ingress| (format!("{}/web", ingress.namespace), web())).collect();
    let all = ingresses.iter().map(|ingress| (ingress.key(), ingress.clone())).collect();
    plan(&Inputs { ingresses: &ours(&all, &Items::new()), services: &services, secrets, owners, external_names: false })
}

fn planned(ingresses: &[Ingress]) -> Plan {
    planned_with(ingresses, &Owners::new(), &Secrets::new())
}

/// `HOST PATH BACKEND` for each.
fn routes(plan: &Plan) -> Vec<String> {
    let paths = plan.orders.routes.hosts.iter().flat_map(|(host, paths)| paths.iter().map(move |path| (host, path)));
    let line = |(host, path): (&String, &coracle_router::table::Path)| match &path.route.action {
        Action::Forward(name) => format!("{host} {} {name}", path.path),
        Action::Refuse { status, .. } => format!("{host} {} {status}", path.path),
    };
    paths.map(line).collect()
}

/// `NAME REASON` for each, the notices too.
fn told(plan: &Plan) -> Vec<String> {
    let all = plan.troubles.iter().chain(&plan.notices);
    let mut lines: Vec<_> = all.map(|told| format!("{} {}", told.subject.name, told.reason)).collect();
    lines.sort();
    lines.dedup();
    lines
}

fn wishes(annotations: &[(&str, &str)]) -> Wishes {
    Wishes::read(&annotations.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect())
}

fn tls_secret(host: &str) -> Value {
    let made = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
    let [chain, key] = [made.cert.pem(), made.signing_key.serialize_pem()].map(|pem| BASE64_STANDARD.encode(pem));
    json!({"type": "kubernetes.io/tls", "data": {"tls.crt": chain, "tls.key": key, "password": "c2VjcmV0"}})
}

fn secrets(all: &[(&str, &Value)]) -> Secrets {
    let mut secrets = Secrets::new();
    all.iter().for_each(|(key, object)| secrets.entry((*key).to_owned()).or_default().take(Some(object)));
    secrets
}

#[test]
fn only_a_class_field_that_names_no_class_is_told_so() {
    let classes =
        [("other".to_owned(), Class { has_our_controller: false, is_default: false, built_in: false })].into();
    let told = |annotations, spec| unknown(&ingress("a/web", 0, annotations, spec), &classes).map(|told| told.message);
    let by_field = |class| told(json!({}), json!({"ingressClassName": class}));
    assert!(by_field("nginx").is_some_and(|text| text.contains("named nginx") && text.ends_with(": coracle")));
    assert!(["other", "coracle", "traefik", ""].into_iter().all(|class| by_field(class).is_none()));
    assert_eq!(told(json!({"kubernetes.io/ingress.class": "nginx"}), json!({})), None);
}

#[test]
fn the_class_is_the_default_and_stands_in_for_traefik_until_another_comes() {
    let class = |ours, is_default| Class { has_our_controller: ours, is_default, built_in: ours };
    let asked = [None, Some("coracle"), Some("traefik"), Some("nginx")];
    let default = |classes: &Items<Class>| {
        correction(classes).map(|class| class["metadata"]["annotations"][crate::class::DEFAULT_ANNOTATION] == "true")
    };
    let mut classes = Items::new();
    assert_eq!(default(&classes), Some(true));
    classes.extend([("coracle".to_owned(), class(true, true)), ("nginx".to_owned(), class(false, false))]);
    assert_eq!((asked.map(|name| is_ours(name, &classes)), default(&classes)), ([true, true, true, false], None));
    classes.insert("traefik".to_owned(), class(false, true));
    assert_eq!(
        (asked.map(|name| is_ours(name, &classes)), default(&classes)),
        ([false, true, false, false], Some(false))
    );
    let users = Items::from([("coracle".to_owned(), class(false, false))]);
    assert_eq!((asked.map(|name| is_ours(name, &users)), default(&users)), ([false, false, true, false], None));
}

#[test]
fn the_older_of_two_equal_paths_is_served() {
    let plan = planned(&[site("a/new", 1, "shop.test", "/cart"), site("a/old", 2, "shop.test", "/cart/")]);
    assert_eq!((routes(&plan), told(&plan)), (vec!["shop.test /cart a/web:80".into()], vec!["new PathTaken".into()]));
}

#[test]
fn a_host_stays_with_its_namespace_even_if_an_older_ingress_is_edited_to_name_it() {
    let (shop, older) = (site("a/shop", 1, "shop.test", "/"), site("b/older", 9, "shop.test", "/login"));
    let owners = planned(std::slice::from_ref(&shop)).owners;
    let plan = planned_with(&[shop, older.clone()], &owners, &Secrets::new());
    assert_eq!(routes(&plan), ["shop.test / a/web:80"]);
    assert_eq!(plan.orders.tls["shop.test"], "a/tls");
    assert_eq!(told(&plan), ["older HostTaken", "shop HostDefended"]);
    assert_eq!(routes(&planned_with(&[older], &owners, &Secrets::new())), ["shop.test /login b/web:80"]);
}

#[test]
fn the_record_of_the_first_release_is_read() {
    let record = json!({"data": {"owners-1.json": r#"{"shop.test":"a"}"#}});
    assert_eq!(from_value::<OwnersObject>(record).unwrap().slim(), [("shop.test".to_owned(), "a".to_owned())].into());
}

#[test]
fn a_shared_host_takes_a_guests_paths_and_keeps_its_own_paths_and_certificate() {
    let mut shop = site("a/shop", 1, "shop.test", "/");
    shop.wishes = wishes(&[("ingress.coracle.io/share-hosts-with", "b, d")]);
    let guests = [
        site("b/blog", 5, "shop.test", "/blog"),
        site("b/root", 6, "shop.test", "/"),
        site("c/no", 7, "shop.test", "/no"),
    ];
    let owners = [("shop.test".to_owned(), "a".to_owned())].into();
    let plan = planned_with(&[&guests[..], &[shop]].concat(), &owners, &Secrets::new());
    assert_eq!(routes(&plan), ["shop.test / a/web:80", "shop.test /blog b/web:80"]);
    assert_eq!(plan.orders.tls["shop.test"], "a/tls");
    assert!(
        ["blog CertificateTaken", "no HostTaken", "root PathTaken"]
            .iter()
            .all(|it| told(&plan).contains(&(*it).into()))
    );
}

#[test]
fn a_wildcard_guards_its_names_and_a_later_one_is_noticed() {
    let plan = planned(&[site("a/all", 2, "*.test", "/"), site("b/shop", 1, "shop.test", "/")]);
    assert_eq!(routes(&plan), ["*.test / a/web:80"]);
    let plan = planned(&[site("a/all", 1, "*.test", "/"), site("b/shop", 2, "shop.test", "/cart")]);
    assert_eq!(routes(&plan), ["*.test / a/web:80", "shop.test /cart b/web:80"]);
    assert_eq!(told(&plan), ["shop HostOpen"]);
}

#[test]
fn one_default_backend_is_for_all_and_the_others_for_their_own_hosts() {
    let default =
        |key, age, rules: Value| ingress(key, age, json!({}), json!({"defaultBackend": to("web"), "rules": rules}));
    let hosted = default("a/hosted", 3, json!([{"host": "shop.test"}]));
    let plan = planned(&[hosted, default("b/first", 2, json!([])), default("c/second", 1, json!([]))]);
    assert_eq!(plan.orders.routes.default.as_ref().unwrap().action, Action::Forward("b/web:80".into()));
    assert_eq!((routes(&plan), told(&plan)), (vec!["shop.test / a/web:80".into()], vec!["second DefaultTaken".into()]));
}

#[test]
fn what_cannot_be_served_is_refused_and_told() {
    let path = |path, backend| json!({"path": path, "pathType": "ImplementationSpecific", "backend": backend});
    let paths = [path("", to("gone")), path("/b", json!({"resource": {"kind": "Bucket"}})), path("/(.*)", to("web"))];
    let broken = ingress("a/broken", 1, json!({}), json!({"rules": [{"host": "a.test", "http": {"paths": paths}}]}));
    let guard = json!({"nginx.ingress.kubernetes.io/auth-type": "basic"});
    let plan = planned(&[broken, ingress("a/closed", 1, guard, json!({"rules": [rule("b.test", "/")]}))]);
    assert_eq!(routes(&plan), ["a.test / 503", "a.test /b 503", "a.test /(.*) a/web:80", "b.test / 503"]);
    assert_eq!(told(&plan), ["broken BadBackend", "broken LiteralPath", "closed NotServed"]);
}

#[test]
fn another_controllers_annotation_is_told_and_closes_unless_it_only_tunes() {
    let verdict = |key: &str, value: &str| {
        let read = wishes(&[(key, value)]);
        assert_eq!(wishes(&[(key, value), ("ingress.coracle.io/ignore", key)]), Wishes::default(), "{key}");
        assert!(read.remarks.iter().all(|(_, message)| message.contains(key)), "{key}");
        (read.is_closed, read.remarks.len())
    };
    for (key, value) in [
        ("nginx.ingress.kubernetes.io/auth-url", "http://auth"),
        ("nginx.ingress.kubernetes.io/auth-signin-redirect-param", "to"),
        ("nginx.ingress.kubernetes.io/auth-tls-verify-client", "on"),
        ("nginx.ingress.kubernetes.io/whitelist-source-range", "10.0.0.0/8"),
        ("nginx.ingress.kubernetes.io/server-snippet", "deny all;"),
        ("nginx.ingress.kubernetes.io/ssl-passthrough", "true"),
        ("nginx.ingress.kubernetes.io/something-new", "true"),
        ("nginx.ingress.kubernetes.io/permanent-redirect", "https://elsewhere.test"),
        ("nginx.org/basic-auth-secret", "users"),
        ("ingress.kubernetes.io/auth-type", "basic"),
        ("traefik.ingress.kubernetes.io/router.middlewares", "a-auth@kubernetescrd"),
        ("traefik.ingress.kubernetes.io/router.entrypoints", "websecure"),
        ("traefik.ingress.kubernetes.io/router.tls.options", "a-mtls@kubernetescrd"),
        ("haproxy.org/allow-list", "10.0.0.0/8"),
        ("konghq.com/plugins", "key"),
        ("alb.ingress.kubernetes.io/scheme", "internal"),
        ("kubernetes.io/ingress.allow-http", "false"),
        ("unheard-of.example/oidc-provider", "a"),
        ("ingress.coracle.io/auth-url", "http://auth"),
        ("ingress.coracle.io/basicAuth", "users"),
        ("auth.example.com/enabled", "true"),
        ("oauth2-proxy.io/enabled", "true"),
        ("example.com/basicAuth", "users"),
        ("example.com/JWTIssuer", "a"),
        ("example.com/mTLS", "on"),
        ("traefik.frontend.entryPoints", "https"),
    ] {
        assert_eq!(verdict(key, value), (true, 1), "{key}");
    }
    for (key, value) in [
        ("nginx.ingress.kubernetes.io/proxy-body-size", "8m"),
        ("nginx.ingress.kubernetes.io/rewrite-target", "/"),
        ("nginx.ingress.kubernetes.io/cors-allow-origin", "*"),
        ("ingress.kubernetes.io/ssl-redirect", "false"),
        ("traefik.ingress.kubernetes.io/router.entrypoints", "web, websecure"),
        ("ingress.coracle.io/redirect-to-http", "true"),
        ("ingress.coracle.io/redirect-to-https", "yes"),
        ("ingress.coracle.io/max-body-size", "99999999999Gi"),
        ("ingress.coracle.io/idle-timeout", "0"),
    ] {
        assert_eq!(verdict(key, value), (false, 1), "{key}");
    }
    for (key, value) in [
        ("kubernetes.io/ingress.class", "traefik"),
        ("cert-manager.io/allow-direct-injection", "true"),
        ("external-dns.alpha.kubernetes.io/ingress-hostname-source", "annotation-only"),
        ("meta.helm.sh/release-name", "shop"),
        ("kubectl.kubernetes.io/last-applied-configuration", "{}"),
        ("nginx.ingress.kubernetes.io/whitelist-source-range", "0.0.0.0/0,::/0"),
        ("example.com/author", "someone"),
        ("authority.example.com/coAuthor", "someone"),
        ("example.com/certificateAuthority", "ours"),
        ("acme.cert-manager.io/http01-ingress-class", "nginx"),
        ("description", "nginx with auth"),
    ] {
        assert_eq!(verdict(key, value), (false, 0), "{key}");
    }
}

#[test]
fn our_annotations_become_options_and_a_redirect_meets_a_wish_for_https_only() {
    let read = wishes(&[
        ("ingress.coracle.io/redirect-to-https", "True"),
        ("ingress.coracle.io/max-body-size", "10Mi"),
        ("ingress.coracle.io/response-timeout", "5m"),
        ("ingress.coracle.io/idle-timeout", " 90\n"),
        ("traefik.ingress.kubernetes.io/router.entrypoints", "websecure"),
    ]);
    let (body_limit, answer_timeout, silence_timeout) = (Some(10 << 20), Some(300), Some(90));
    assert_eq!(read.options, Options { redirect_to_https: true, body_limit, answer_timeout, silence_timeout });
    assert!(!read.is_closed);
}

#[test]
fn another_controllers_redirect_to_https_is_followed_and_told_unless_ours_says_otherwise() {
    const OWN: &str = "ingress.coracle.io/redirect-to-https";
    for key in [
        "nginx.ingress.kubernetes.io/force-ssl-redirect",
        "nginx.ingress.kubernetes.io/ssl-redirect",
        "nginx.org/redirect-to-https",
    ] {
        let read = wishes(&[(key, "true")]);
        assert!(read.options.redirect_to_https, "{key}");
        assert!(matches!(&read.remarks[..], [("ForeignAnnotation", message)] if message.contains(OWN)), "{key}");
        assert!(!wishes(&[(key, "true"), ("kubernetes.io/ingress.allow-http", "false")]).is_closed);
        for other in [(key, "false"), (OWN, "false"), ("ingress.coracle.io/ignore", key)] {
            assert!(!wishes(&[(key, "true"), other]).options.redirect_to_https, "{key} {other:?}");
        }
    }
}

#[test]
fn an_ingress_is_served_up_to_each_limit_and_refused_past_it() {
    let with_paths = |count| {
        let path = |number| json!({"path": format!("/{number}"), "backend": to("web")});
        json!({"rules": [{"http": {"paths": Vec::from_iter((0..count).map(path))}}]})
    };
    for extra in [0, 1] {
        for spec in [
            json!({"rules": vec![json!({"host": "a.test"}); limits::MOST_RULES + extra]}),
            json!({"tls": vec![json!({"secretName": "tls"}); limits::MOST_TLS_ENTRIES + extra]}),
            with_paths(limits::MOST_PATHS + extra),
            json!({"rules": [rule("a.test", &"a".repeat(limits::NAMESPACE_PATH_BYTES + extra))]}),
        ] {
            let plan = planned(&[ingress("a/big", 1, json!({}), spec)]);
            assert_eq!(told(&plan), vec!["big OverLimit"; extra]);
            let is_unused = plan.owners.is_empty() && plan.orders == Orders { serve: true, ..Orders::default() };
            assert_eq!(is_unused, extra == 1);
        }
    }
    let full = |key, age| ingress(key, age, json!({}), with_paths(limits::MOST_PATHS));
    let all = [full("a/first", 3), full("a/second", 2), site("a/third", 1, "a.test", "/")];
    assert_eq!(limits::admit(&all.each_ref()).0.len(), 2);
}

#[test]
fn a_namespace_cannot_fill_the_record_and_its_hosts_share_one_copy_of_a_certificate() {
    let (namespace, hosts) = ("n".repeat(63), (0..limits::NAMESPACE_HOSTS).map(|number| format!("{number:0253}")));
    let spec = json!({"tls": [{"hosts": Vec::from_iter(hosts), "secretName": "tls"}]});
    let all = [
        ingress(&format!("{namespace}/full"), 3, json!({}), spec),
        site(&format!("{namespace}/late"), 2, "late.test", "/"),
        site("b/other", 1, "other.test", "/"),
    ];
    let key = format!("{namespace}/tls");
    let plan = planned_with(&all, &Owners::new(), &secrets(&[(&key, &tls_secret("a.test"))]));
    assert_eq!(routes(&plan), ["other.test / b/web:80"]);
    assert_eq!(told(&plan), ["full WrongCertificate", "late OverLimit"]);
    assert!(json!(plan.owners).to_string().len() < 700 << 10);
    let (by_host, sent) = (plan.orders.certificates(&mut BTreeMap::new()), &plan.orders.secrets[&key]);
    assert_eq!(by_host.values().filter(|one| Arc::ptr_eq(&one.chain, &sent.chain)).count(), limits::NAMESPACE_HOSTS);
}

#[test]
fn a_secret_past_its_namespaces_budget_is_told_and_not_sent() {
    let secret = tls_secret("*.test");
    let mut known = secrets(&["a/0", "a/1", "a/2", "b/tls"].map(|key| (key, &secret)));
    known.values_mut().for_each(|one| one.last_good.as_mut().unwrap().bytes = limits::NAMESPACE_SECRET_BYTES / 2);
    let tls = [0, 1, 2].map(|number| json!({"hosts": [format!("{number}.test")], "secretName": number.to_string()}));
    let all = [ingress("a/big", 2, json!({}), json!({"tls": tls})), site("b/other", 1, "other.test", "/")];
    let plan = planned_with(&all, &Owners::new(), &known);
    assert!(plan.orders.secrets.keys().eq(["a/0", "a/1", "b/tls"]) && plan.orders.tls.len() == 3);
    assert_eq!(told(&plan), ["big OverLimit"]);
}

#[test]
fn a_port_is_found_by_name_or_number_with_its_protocol() {
    let ports = json!([
        {"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "web", "port": 80}, {"name": "safe", "port": 443},
        {"name": "rpc", "port": 90, "appProtocol": "kubernetes.io/h2c"}, {"name": "db", "port": 91, "appProtocol": "mysql"},
        {"name": "socket", "port": 92, "appProtocol": "kubernetes.io/wss"},
    ]);
    let services = Items::from([("a/web".to_owned(), service(json!({"ports": ports})))]);
    let found = |port| {
        let (source, remark) = resolve("a/web", &port, &services, false).ok()?;
        Some((source.protocol, remark.is_some()))
    };
    assert_eq!(found(Port::Named("rpc".into())), Some((Protocol::H2c, false)));
    let (plain, safe) = (Some((Protocol::Http1, false)), Some((Protocol::Https, false)));
    let numbered = [80, 443, 91, 92, 53, 1].map(|number| found(Port::Numbered(number)));
    assert_eq!(numbered, [plain, safe, Some((Protocol::Http1, true)), safe, None, None]);
}

#[test]
fn an_external_name_needs_the_flag_and_never_leads_to_loopback_or_link_local() {
    let place = |name: &str, allowed| {
        let services =
            Items::from([("a/out".to_owned(), service(json!({"type": "ExternalName", "externalName": name})))]);
        resolve("a/out", &Port::Numbered(80), &services, allowed).map(|(source, _)| source.place)
    };
    assert!(place("example.test", false).unwrap_err().contains("--ingress-allow-external-name"));
    assert_eq!(place("example.test", true), Ok(Place::External { host: "example.test".into(), port: 80 }));
    for name in ["localhost", "a.localhost.", "127.0.0.2", "169.254.1.1", "0.0.0.0"] {
        assert!(place(name, true).unwrap_err().contains("refused"), "{name}");
    }
}

#[test]
fn ending_endpoints_are_a_last_resort_and_a_pod_counts_once() {
    let ready = |address: &str| Endpoint::ready(address.parse().unwrap());
    let ending = |address, serving| Endpoint { ready: false, serving, terminating: true, ..ready(address) };
    let chosen = |endpoints: Vec<Endpoint>| {
        let ports = ["other", "web"].into_iter().zip([1, 8080]);
        let ports = ports.map(|(name, port)| SlicePort { name: name.into(), port, ..Default::default() }).collect();
        let slices = std::iter::repeat_n(Arc::new(Slice { ports, endpoints }), 2).collect();
        let services = Items::from([("a/web".to_owned(), coracle_watch::Service { slices, ..Default::default() })]);
        let place = Place::Service { key: "a/web".into(), port: "web".into(), is_ipv6: false };
        let Target::Endpoints(all) = backend(&Source { protocol: Protocol::Http1, place }, &services).target else {
            panic!()
        };
        all.iter().map(SocketAddr::to_string).collect::<Vec<_>>()
    };
    let starting = Endpoint { ready: false, serving: false, ..ready("10.0.0.4") };
    let rest =
        [ending("10.0.0.2", true), ending("10.0.0.3", false), starting, ready("127.0.0.1"), ready("169.254.1.1")];
    assert_eq!(chosen([&rest[..], &[ready("10.0.0.1"), ready("fd00::1")]].concat()), ["10.0.0.1:8080"]);
    assert_eq!(chosen([&rest[..], &[ready("fd00::1")]].concat()), ["[fd00::1]:8080"]);
    assert_eq!(chosen(rest.into()), ["10.0.0.2:8080"]);
}

#[test]
fn a_secret_that_goes_bad_is_told_and_its_last_good_certificate_stays() {
    let (good, shop) = (tls_secret("shop.test"), [site("a/shop", 1, "shop.test", "/")]);
    let first = planned_with(&shop, &Owners::new(), &secrets(&[("a/tls", &good), ("a/unnamed", &good)]));
    assert!(first.troubles.is_empty() && first.orders.secrets.keys().eq(["a/tls"]));
    let broken = |pointer: &str, value: Value| {
        let mut secret = good.clone();
        *secret.pointer_mut(pointer).unwrap() = value;
        Some(secret)
    };
    let other_key = tls_secret("shop.test")["data"]["tls.key"].take();
    let token = json!("kubernetes.io/service-account-token");
    for bad in
        [None, broken("/data/tls.key", other_key), broken("/data/tls.crt", json!("AAAA")), broken("/type", token)]
    {
        let mut known = secrets(&[("a/tls", &good)]);
        known.get_mut("a/tls").unwrap().take(bad.as_ref());
        let plan = planned_with(&shop, &Owners::new(), &known);
        assert_eq!((told(&plan), &plan.orders), (vec!["shop BadSecret".to_owned()], &first.orders));
    }

    let (mut on_node, restarted) = (BTreeMap::new(), planned(&shop).orders);
    assert_eq!(first.orders.certificates(&mut on_node), restarted.certificates(&mut on_node));
    assert!(on_node.len() == 1 && Orders::default().certificates(&mut on_node).is_empty() && on_node.is_empty());
}

#[test]
fn only_named_secrets_are_read_and_kept() {
    let mut known = secrets(&[("a/former", &tls_secret("shop.test"))]);
    let versions = ["a/former", "a/tls", "a/other"].map(|key| (key.to_owned(), "7".to_owned())).into();
    let to_read = outdated(&mut known, &["a/tls".to_owned(), "a/missing".to_owned()].into(), &versions);
    assert_eq!(to_read, [("a/tls".to_owned(), "7".to_owned())]);
    assert!(known.keys().eq(["a/missing", "a/tls"]) && known["a/missing"].fault.is_some());
}

#[test]
fn certificates_without_hosts_go_to_the_rules_that_they_fit() {
    let rules = ["a.test", "b.other.test", "c.test"].map(|host| rule(host, "/"));
    let spec = json!({"rules": rules, "tls": [{"secretName": "one"}, {"secretName": "two"}]});
    let known = secrets(&[("a/one", &tls_secret("a.test")), ("a/two", &tls_secret("*.other.test"))]);
    let plan = planned_with(&[ingress("a/shop", 1, json!({}), spec)], &Owners::new(), &known);
    assert!(plan.orders.tls.values().eq(["a/one", "a/two", "a/one"]));
    assert!(matches!(&plan.troubles[..], [only] if only.message.contains("not valid for c.test")));
}

#[test]
fn the_status_lists_ready_nodes_that_hold_both_ports_by_their_external_addresses_if_any() {
    let node = |last: u8, ports: &[u16]| Node {
        internal_addresses: vec![[10, 0, 0, last].into()],
        ingress_ports: ports.into(),
        ingress_obstacle: (ports.len() < 2).then(|| "port 80 is held".to_owned()),
        ..Node::default()
    };
    let (mut nodes, mut routers, shop) = (Items::new(), Routers::default(), [site("a/shop", 1, "shop.test", "/")]);
    let mut set = |name: &str, node: Node| {
        nodes.insert(name.to_owned(), node);
        routers.follow(&nodes, Changed::Keys(vec![name]));
        (
            routers.addresses().join(" "),
            routers.troubles(&shop).iter().map(|it| it.subject.kind).collect::<Vec<_>>().join(" "),
        )
    };
    assert_eq!(set("a", node(1, &[443])), (String::new(), "Node Ingress".into()));
    assert_eq!(set("b", node(2, &[80, 443])), ("10.0.0.2".into(), "Node".into()));
    assert_eq!(set("c", Node { not_ready: Some(String::new()), ..node(3, &[80, 443]) }).0, "10.0.0.2");
    assert_eq!(
        set("c", Node { external_addresses: vec![[192, 0, 2, 3].into()], ..node(3, &[80, 443]) }).0,
        "192.0.2.3"
    );
}

#[test]
fn a_port_that_a_load_balancer_or_a_pod_has_here_is_left_to_it() {
    let balancer = |last: u8, port| {
        let ports = vec![coracle_watch::ServicePort { port, ..Default::default() }];
        let spec = ServiceSpec { load_balancer_ips: vec![[10, 0, 0, last].into()], ports, ..Default::default() };
        coracle_watch::Service { spec: Arc::new(spec), slices: Vec::new() }
    };
    let services = Items::from([("a/here".to_owned(), balancer(1, 80)), ("a/there".to_owned(), balancer(2, 443))]);
    let (mut rivals, own) = (Rivals::default(), [[10, 0, 0, 1].into()]);
    rivals.follow(&services, &Changed::All, &own);
    assert_eq!(rivals.free(), Ports { http: false, https: true });
    assert_eq!(rivals.word(&Status::default()), None);
    let obstacle = Some("port 80 is held by the LoadBalancer Service a/here".to_owned());
    let status = Status { http: PortState::Off, https: PortState::Serving };
    assert_eq!(rivals.word(&status), Some(Word { ports: vec![443], obstacle }));
    rivals.follow(&Items::new(), &Changed::Keys(vec!["a/here"]), &own);
    rivals.pods.insert(443, "a/pod".to_owned());
    assert_eq!(rivals.free(), Ports { http: true, https: false });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_annotation_is_read_without_a_panic(
        name in "(ingress.coracle.io/(max-body-size|idle-timeout|ignore)|\\PC{0,20})",
        value in "[0-9]{0,25}\\PC{0,5}",
    ) {
        let read = wishes(&[(&name, &value)]);
        prop_assert!(!read.is_closed || !read.remarks.is_empty());
    }

    /// Whatever their ages, newcomers from other namespaces change nothing about a host that is served.
    #[test]
    fn a_newcomer_takes_nothing_and_is_told(claims in prop::collection::vec((0..4usize, 0..3u8, 0..9u8), 1..8)) {
        const HOSTS: [&str; 4] = ["a.test", "b.test", "*.test", "a.other"];
        let (mut all, mut before) = (Vec::new(), Plan::default());
        for (number, (host, namespace, age)) in claims.into_iter().enumerate() {
            let (host, namespace) = (HOSTS[host], format!("n{namespace}"));
            all.push(site(&format!("{namespace}/i{number}"), age, host, &format!("/{number}")));
            let now = planned_with(&all, &before.owners, &Secrets::new());
            for (host, owner) in before.owners.iter().filter(|(_, owner)| **owner != namespace) {
                prop_assert_eq!(&now.owners[host], owner);
                prop_assert_eq!(&now.orders.routes.hosts[host], &before.orders.routes.hosts[host]);
                prop_assert_eq!(&now.orders.tls[host], &before.orders.tls[host]);
            }
            let is_told = told(&now).contains(&format!("i{number} HostTaken"));
            prop_assert_eq!(is_told, now.owners.get(host) != Some(&namespace));
            prop_assert_eq!(&planned_with(&all, &now.owners, &Secrets::new()), &now);
            before = now;
        }
    }
}
