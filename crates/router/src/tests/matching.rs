use std::net::IpAddr;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::rig::{prefix, refuse, to};
use crate::limits::CONNECTIONS;
use crate::server::routes::{Miss, Table};
use crate::server::seats::Seats;
use crate::table::{ANY_HOST, Action, Path, PathKind};

fn exact(path: &str, backend: &str) -> Path {
    Path { kind: PathKind::Exact, ..prefix(path, to(backend)) }
}

fn found(table: &Table, host: &str, path: &str) -> String {
    match table.find(host, path).map(|route| route.action.clone()) {
        Ok(Action::Forward(backend)) => backend,
        Ok(Action::Refuse { .. }) | Err(Miss::AmbiguousPath) => "refused".into(),
        Err(Miss::NoRoute) => "none".into(),
    }
}

#[test]
fn the_longest_path_wins_by_whole_segments_and_an_exact_one_before_a_prefix() {
    let mut table = Table::default();
    let prefixes = [("/foo", "foo"), ("/aaa", "aaa"), ("/aaa/bbb/", "bbb"), ("/aaa", "later"), ("/café", "café")];
    let paths = prefixes.map(|(path, backend)| prefix(path, to(backend))).into_iter();
    table.set_host("a".into(), Some(paths.chain([exact("/foo", "exact"), exact("/bar/", "bar")]).collect()));
    for (path, backend) in [
        ("/foo", "exact"),
        ("/foo/", "foo"),
        ("/foo/x.y/.well-known", "foo"),
        ("/FOO", "none"),
        ("/foobar", "none"),
        ("/bar", "none"),
        ("/bar/", "bar"),
        ("/aaa/bbb", "bbb"),
        ("/aaa/bbb/ccc", "bbb"),
        ("/aaa/bbbxyz", "aaa"),
        ("/aaa/bbb%2Fccc", "aaa"),
        ("/caf%C3%A9/100%", "café"),
        ("/aaa/../foo", "refused"),
        ("/aaa/%2e%2E%2ffoo", "refused"),
        ("*", "refused"),
    ] {
        assert_eq!(found(&table, "a", path), backend, "{path}");
    }
}

#[test]
fn an_exact_host_comes_before_a_wildcard_of_one_label_then_any_host_then_the_default() {
    let mut table = Table::default();
    table.set_host("a.b.test".into(), Some(vec![prefix("/own", to("exact"))]));
    table.set_host("*.b.test".into(), Some(vec![prefix("/", to("wildcard"))]));
    table.set_host(ANY_HOST.into(), Some(vec![prefix("/own/any", to("any"))]));
    table.set_default(Some(to("default")));
    let asked = [("a.b.test", "/own/any"), ("a.b.test", "/"), ("x.a.b.test", "/own/any"), ("b.test", "/")];
    assert_eq!(asked.map(|(host, path)| found(&table, host, path)), ["exact", "wildcard", "any", "default"]);
    table.set_host("*.b.test".into(), None);
    assert_eq!(found(&table, "a.b.test", "/"), "default");
}

fn guarded() -> Table {
    let mut table = Table::default();
    let paths = [("/", to("open")), ("/a/admin", refuse(403)), ("/a/admin/open", to("open"))];
    table.set_host("a".into(), Some(paths.map(|(path, route)| prefix(path, route)).into()));
    table
}

#[test]
fn a_refusal_leaves_its_neighbours_alone() {
    for path in ["/", "//a//b", "/a/administrator", "/a/admin/open/x", "/a/b%2Fadmin", "/a/.admin"] {
        assert_eq!(found(&guarded(), "a", path), "open", "{path}");
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_spelling_of_a_refused_path_gets_past(
        path in r"/(/|\./|x/\.\./|a/admin/open/(\.|%2e){2}(;x)?/\.\./\.\./)?(a|A|%61|%2561)(;p=1)?(/|//|%2[fF]|%252f|\\|%5c|/\./)(admin|ADMIN|%61dmin)(\.|%20|%00|;x)?(/|/x|/OPEN|%2fx)?"
    ) {
        prop_assert_eq!(found(&guarded(), "a", &path), "refused");
    }

    #[test]
    fn a_path_that_is_let_through_is_not_the_refused_one(path in r"(/|\.|%|2|e|f|5|;|\\|a|admin|é){0,12}") {
        let decoded = percent_encoding::percent_decode_str(&path).decode_utf8_lossy().into_owned();
        let segments: Vec<&str> = decoded.split('/').filter(|segment| !segment.is_empty()).collect();
        if found(&guarded(), "a", &path) == "open" {
            prop_assert!(!segments.starts_with(&["a", "admin"]) && !segments.contains(&".."));
        }
    }
}

#[test]
fn the_nodes_own_and_link_local_addresses_are_no_targets() {
    let is_forbidden = |address: &str| crate::is_forbidden_target(address.parse().unwrap());
    let forbidden = "127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 169.254.1.1 224.0.0.1 :: ::1 fe80::1 ff02::1 ::ffff:127.0.0.1 \
                     ::ffff:169.254.1.1 ::ffff:0.0.0.0 ::127.0.0.1";
    forbidden.split(' ').for_each(|address| assert!(is_forbidden(address), "{address}"));
    assert_eq!(["10.42.0.1", "fd00:42::1", "::ffff:10.42.0.1"].map(is_forbidden), [false; 3]);
}

#[test]
fn one_caller_cannot_take_every_connection() {
    let seats = Rc::new(Seats::default());
    let greedy = |number: u16| IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, number]);
    let held: Vec<_> = (0..).map_while(|number| seats.take(greedy(number))).collect();
    assert_eq!(held.len(), CONNECTIONS / 4 * 3);
    let others: Vec<_> = (0..u16::MAX).map_while(|n| seats.take(IpAddr::from([192, 0, 2, n as u8]))).collect();
    assert_eq!(others.len(), CONNECTIONS / 4);
    drop((held, others));
    assert!(seats.are_empty() && seats.take(greedy(1)).is_some());
}
