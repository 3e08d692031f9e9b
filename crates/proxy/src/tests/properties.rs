use std::collections::BTreeMap;

use coracle_watch::{Balanced, Changed, Hints};
use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;
use crate::model::Model;
use crate::route::Here;

/// From few addresses and ports, so that Services contest every kind of frontend. All text is made by `text`.
fn random_service(random: &mut Rng, text: &dyn Fn(&str) -> String) -> Service {
    fn some<T: std::str::FromStr<Err: std::fmt::Debug>>(random: &mut Rng, among: &[&str]) -> Vec<T> {
        parsed(among).into_iter().filter(|_| random.u8(..3) == 0).collect()
    }
    let protocol = |random: &mut Rng| [Protocol::Tcp, Protocol::Udp, Protocol::Sctp][random.usize(..3)];
    let port = |index: usize| ServicePort {
        name: text(&index.to_string()),
        protocol: protocol(random),
        port: random.u16(80..82),
        node_port: random.bool().then(|| random.u16(30000..30002)),
    };
    let ports: Vec<_> = (0..2).map(port).collect();
    let last = random.u8(1..6);
    let mut cluster_ips = parsed(&[&format!("10.43.0.{last}"), &format!("fd00:43::{last}")]);
    cluster_ips.truncate(random.usize(1..3));
    let confirmed = ports.iter().map(|port| (port.protocol, port.port)).collect::<BTreeSet<_>>();
    let listed = some(random, &["203.0.113.1", PUBLIC_ADDRESS]).into_iter().map(|it| (it, confirmed.clone())).collect();
    let spec = ServiceSpec {
        balanced: random.bool().then(|| Balanced { listed, ..Balanced::default() }.into()),
        created: random.i64(0..3),
        cluster_ips,
        external_ips: some(random, &["203.0.113.1", "203.0.113.2", "10.43.0.1", "2001:db8::", "::ffff:1.2.3.4"]),
        load_balancer_ips: some(random, &["203.0.113.1", "203.0.113.3", "2001:db8::"]),
        source_ranges: some(random, &["198.51.100.0/24", "198.0.0.0/8", "203.0.113.0/24", "2001:db8::/32", "::/0"]),
        internal_local: random.bool(),
        external_local: random.bool(),
        affinity_seconds: (random.u8(..3) == 0).then(|| random.u32(..100_000)),
        other_proxy: random.u8(..10) == 0,
        ports,
        ..ServiceSpec::default()
    };
    let slices = random_slices(random, &spec, text);
    Service { spec: Arc::new(spec), slices }
}

fn random_slices(random: &mut Rng, spec: &ServiceSpec, text: &dyn Fn(&str) -> String) -> Vec<Arc<Slice>> {
    let slice = |ipv6| {
        let port = random.u16(8080..8082);
        let ports = spec.ports.iter().map(|it| SlicePort { name: it.name.clone(), protocol: it.protocol, port });
        let endpoints = (0..random.usize(..5)).map(|_| {
            let mut name = || text(if random.bool() { "here" } else { "there" });
            let (node, hints) = (name(), Hints { zones: vec![name()], nodes: vec![name()] });
            Endpoint {
                address: address(topology::BACKENDS[random.usize(..4)], ipv6),
                ready: random.u8(..4) > 0,
                serving: random.bool(),
                terminating: random.bool(),
                hostname: Some(node.as_str().into()),
                node: Some(node.into()),
                hints: random.bool().then(|| hints.into()),
            }
        });
        Arc::new(Slice { ports: ports.collect(), endpoints: endpoints.collect() })
    };
    [false, false, true].map(slice).into()
}

fn here(text: &dyn Fn(&str) -> String) -> Here {
    Here { zone: Some(text("here")), ..Here::new(Proxy { node_name: text("here"), ..proxy() }) }
}

/// Everything of the proxy's in the kernel, without what depends on the order in which it came.
fn kernel(host: &Net) -> BTreeMap<String, Vec<String>> {
    let mut listing: Value = serde_json::from_str(&host.sh("nft -j list table inet coracle")).unwrap();
    let mut objects = BTreeMap::<_, Vec<_>>::new();
    for (kind, object) in
        listing["nftables"].as_array_mut().unwrap().iter_mut().flat_map(|it| it.as_object_mut().unwrap())
    {
        let object = object.as_object_mut().unwrap();
        object.remove("handle");
        if let Some(Value::Array(elements)) = object.get_mut("elem") {
            elements.sort_by_key(Value::to_string);
        }
        let name = object.get("chain").or(object.get("name")).map(Value::to_string).unwrap_or_default();
        objects.entry(format!("{kind} {name}")).or_default().push(Value::from(object.clone()).to_string());
    }
    objects
}

fn config(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(4);
    ProptestConfig { cases, rng_seed, failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(config(8))]

    #[test]
    fn updates_never_fail_and_end_where_a_replacement_would(seed: u64) {
        let (host, mut random, text) = (Net::new(), Rng::with_seed(seed), &str::to_owned);
        let (run, mut model, mut items) = (Run::on(&host), Model::new(here(text)), Items::<Service>::new());
        run.finish(run.part.replace(&model.replace(here(text).zone, &[]).0)).unwrap();
        for _ in 0..15 {
            for _ in 0..random.usize(1..4) {
                let key = format!("default/{}", random.u8(..6));
                match (random.u8(..4), items.get_mut(&key)) {
                    (0, _) => _ = items.remove(&key),
                    (1 | 2, Some(service)) => service.slices = random_slices(&mut random, &service.spec, text),
                    _ => _ = items.insert(key, random_service(&mut random, text)),
                }
            }
            if let (Some(update), _) = model.update(&model.changes(&items, Changed::All)) {
                run.finish(run.part.update(&update)).unwrap();
            }
        }
        let (updated, mut fresh) = (kernel(&host), Model::new(here(text)));
        let (rules, _) = fresh.replace(here(text).zone, &fresh.changes(&items, Changed::All));
        run.finish(run.part.remove()).unwrap();
        run.finish(run.part.replace(&rules)).unwrap();
        let replaced = kernel(&host);
        for name in updated.keys().chain(replaced.keys()) {
            prop_assert_eq!(updated.get(name), replaced.get(name), "{}", name);
        }
    }
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn no_name_or_label_alters_a_rule(seed: u64, hostile in r#"(\PC|["'\n;{}@$#\\]|flush ruleset){1,12}"#) {
        let render = |text: &dyn Fn(&str) -> String| {
            let (mut model, service) = (Model::new(here(text)), random_service(&mut Rng::with_seed(seed), text));
            let items = Items::from([(text("default/web"), service)]);
            format!("{:?}", model.replace(here(text).zone, &model.changes(&items, Changed::All)).0)
        };
        prop_assert_eq!(render(&|name| format!("{hostile}{name}{hostile}")), render(&str::to_owned));
    }
}

#[test]
fn an_update_is_as_small_among_many_services_as_alone() {
    let among = |others: u32| {
        let (mut model, ports) = (Model::new(Here::new(proxy())), vec![ServicePort { port: 80, ..Default::default() }]);
        let numbered = |number: u32, backends: &[&str]| {
            let cluster_ips = vec![std::net::Ipv4Addr::from(0x0a2b_0001 + number).into()];
            let spec = ServiceSpec { cluster_ips, ports: ports.clone(), ..ServiceSpec::default() };
            (number.to_string().into(), Some(service(spec, backends)))
        };
        model.replace(None, &(0..=others).map(|number| numbered(number, &["a", "b"])).collect::<Vec<_>>());
        format!("{:?}", model.update(&[numbered(0, &["a", "c"])]).0.unwrap())
    };
    assert_eq!(among(1000), among(0));
}
