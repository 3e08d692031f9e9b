use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::address::Address;
use crate::redirector::Mirrors;
use crate::{Registries, Rewrite};

fn parse(text: &str, falls_back: bool) -> Result<Registries, String> {
    Registries::parse(Path::new("/etc/r.yaml"), text, falls_back).map_err(|problems| problems.to_string())
}

fn order(text: &str, falls_back: bool, name: &str) -> Vec<String> {
    let describe = |endpoint: &crate::Endpoint| {
        endpoint.url.clone().unwrap_or("itself".into()) + if endpoint.rewrites.is_empty() { "" } else { " rewritten" }
    };
    parse(text, falls_back).unwrap().by_name[name].endpoints.iter().map(describe).collect()
}

#[test]
fn endpoints_get_the_scheme_and_path_that_k3s_gives_them() {
    for (written, meant) in [
        ("mirror.test", "https://mirror.test/v2"),
        ("HTTP://mirror.test:5000/", "http://mirror.test:5000/v2"),
        ("localhost:5000", "http://localhost:5000/v2"),
        ("[::1]:5000", "http://[::1]:5000/v2"),
        ("127.0.0.1:443", "https://127.0.0.1:443/v2"),
        ("docker.io", "https://registry-1.docker.io/v2"),
        ("mirror.test/v2/cache/", "https://mirror.test/v2/cache"),
    ] {
        let address = Address::parse(written).unwrap();
        assert_eq!((address.url.as_str(), address.has_usual_path()), (meant, meant.ends_with("/v2")));
    }
    for bad in ["", "ftp://a.test", "a.test:99999", "a.test:", "a b", "a.test/x?y", "me:secret@a.test"] {
        assert!(Address::parse(bad).is_err(), "{bad}");
    }
}

#[test]
fn mirrors_come_in_order_and_then_the_registry_under_its_own_names() {
    let text =
        "mirrors: {a.test: {endpoint: [z.test, m.test, 'https://z.test/'], rewrite: {x: y}}, '*': {endpoint: w.test}}";
    let mirrors = ["https://z.test/v2 rewritten", "https://m.test/v2 rewritten"];
    assert_eq!(order(text, true, "a.test"), [mirrors[0], mirrors[1], "https://a.test/v2"]);
    assert_eq!(order(text, false, "a.test"), mirrors);
    assert_eq!(order(text, true, "*"), ["https://w.test/v2", "itself"]);
    assert_eq!(order(text, false, "*"), ["https://w.test/v2"]);

    let listed =
        "mirrors: {a.test: {endpoint: [m.test, a.test], rewrite: {x: y}}, b.test: {endpoint: [b.test, m.test]}}";
    assert_eq!(order(listed, false, "a.test"), [mirrors[1], "https://a.test/v2"]);
    assert_eq!(order(listed, true, "b.test"), ["https://b.test/v2", "https://m.test/v2"]);
    assert_eq!(order("configs: {a.test: {auth: {auth: YTpi}}}", false, "a.test"), ["https://a.test/v2"]);
}

#[test]
fn credentials_go_only_to_the_host_that_they_are_for() {
    let text = "mirrors: {a.test: {endpoint: [m.test, n.test]}}\nauths: {'https://old.test/': {auth: YTpi}}\nconfigs:\n  \
                '*': {auth: {username: any, password: ' x '}}\n  m.test: {auth: {username: 007, password: 1e3}}\n  \
                docker.io: {auth: {identity_token: t}}";
    let expected = toml::toml! {
        "m.test".auth = { username = "007", password = "1e3" }
        "n.test".auth = { username = "any", password = " x " }
        "old.test".auth = { auth = "YTpi" }
        "registry-1.docker.io".auth = { identitytoken = "t" }
    };
    assert_eq!(parse(text, true).unwrap().containerd_credentials(), expected);
}

#[test]
fn a_mistake_is_named_by_its_line_and_never_by_its_value() {
    for (text, fix) in [
        ("mirrors:\n  a.test:\n    endpoint: ['https://me:hunter2@m.test']", "under `configs`"),
        ("mirrors:\n  a.test:\n  endpoint: [hunter2]", "indent it more"),
        ("mirrors:\n  a.test:\n    rewrite: {'(': hunter2}", "regular expression"),
        ("mirrors:\n  a.test:\n    - hunter2", "no dashes"),
        ("mirrors:\n  a.test:\n  *:\n    endpoint: [hunter2]", "in quotes"),
        ("configs:\n  a.test:\n    auth: {auth: hunter2}", "base64"),
        ("configs:\n  a.test:\n    auth: {password: !hunter2 }", "in quotes"),
        ("configs:\n  a.test:\n    tls: {insecure_skip_verify: hunter2}", "true or false"),
    ] {
        let error = parse(text, true).unwrap_err();
        assert!(error.starts_with("/etc/r.yaml:3: ") && error.contains(fix) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn what_k3s_skips_in_silence_is_skipped_with_a_warning() {
    for (text, fix) in [
        ("mirrors: {a.test: {endpoints: [m.test]}}", "did you mean endpoint?"),
        ("mirrors: {a.test/team: {endpoint: [m.test]}}", "no path"),
        ("mirrors: {../x: {endpoint: [m.test]}}", "no path"),
        ("mirrors: {a.test: {rewrite: {x: y}}}", "no effect"),
        ("mirrors: {a.test: {endpoint: m.test, rewrite: {(.*): $1_x}}}", "no group $1_x"),
        ("configs: {a.test: {username: me}}", "check the indentation"),
        ("configs:\n  a.test:\n    auth:\n      username: me\n      password: #1", "starts with '#'"),
        ("mirrors: {a.test: {}}\nmirrors: {a.test: {}}", "merge the two"),
    ] {
        let warnings = parse(text, true).unwrap().warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(fix)), "{text}: {warnings:?}");
    }
}

#[test]
fn only_the_repository_is_rewritten_and_by_the_first_rule_that_changes_it() {
    let rules = [("^other/", "x/"), ("^apps/(.*)", "cached/${1}_x"), ("apps|latest", "never"), ("^up$", "..")];
    let rules = rules.map(|(pattern, replacement)| Rewrite::new(pattern, replacement).unwrap());
    let mirrors = Mirrors(vec![("https://m.test/v2".into(), rules.into())]);
    let location = |path: &str| mirrors.location(&path.parse().unwrap()).map(|it| it.to_str().unwrap().to_owned());
    let expected = "https://m.test/v2/cached/blobs/a_x/manifests/latest?ns=a.test";
    assert_eq!(location("/0/apps/blobs/a/manifests/latest?ns=a.test").unwrap(), expected);
    assert_eq!(location("/0/b/blobs/sha256:01").unwrap(), "https://m.test/v2/b/blobs/sha256:01");
    for refused in ["/1/b/blobs/x", "/0/b/tags/list", "/0/up/blobs/x", "/0/../blobs/x", "/"] {
        assert_eq!(location(refused), None, "{refused}");
    }
}

#[test]
fn generated_files_follow_the_settings_and_the_users_own_stay() {
    let etc = tempfile::tempdir().unwrap();
    let hosts = |name: &str| etc.path().join("certs.d").join(name).join("hosts.toml");
    for (name, text) in [("own.test", "server = 'x'"), ("k3s.test", "# File generated by k3s. DO NOT EDIT.\n")] {
        coracle_host::fs::write_atomic(&hosts(name), text, 0o600).unwrap();
    }
    let text = "mirrors: {'*': {endpoint: [z.test, m.test/p]}}\nconfigs: {z.test: {tls: {ca_file: 'a\"b'}}}";
    assert!(parse(text, true).unwrap().apply(etc.path()).unwrap().is_none());
    let written = fs::read_to_string(hosts("_default")).unwrap();
    assert!(written.find("z.test") < written.find("m.test"), "{written}");
    let table: toml::Table = written.parse().unwrap();
    assert_eq!(table["host"]["https://z.test/v2"]["ca"][0].as_str(), Some("/etc/a\"b"));
    assert_eq!(table["host"]["https://m.test/p"]["override_path"].as_bool(), Some(true));
    assert!(hosts("z.test").exists() && !hosts("k3s.test").exists());

    let clash = parse("mirrors: {own.test: {endpoint: m.test}}", true).unwrap().apply(etc.path());
    assert!(clash.err().unwrap().to_string().contains("remove one"));
    Registries::default().apply(etc.path()).unwrap();
    assert_eq!(fs::read_dir(etc.path().join("certs.d")).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(hosts("own.test")).unwrap(), "server = 'x'");
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_file_gives_safe_names_and_some_endpoint_for_each(
        name in r#"(a|\.|/|:|5|\*|\[|\]|https://|é|_){0,6}"#,
        body in r#"(endpoint|rewrite|auth|tls|m\.test|: |, |[{}\[\]'$(1]){0,12}"#,
        section in "mirrors|configs|auths",
        falls_back: bool,
    ) {
        for body in [body.as_str(), "{endpoint: m.test, auth: {auth: YTpi}}"] {
            let Ok(registries) = parse(&format!("{section}: {{'{name}': {body}}}"), falls_back) else { continue };
            for (name, registry) in registries.by_name {
                prop_assert!(!name.contains('/') && !name.starts_with(['.', '_']) && !registry.endpoints.is_empty());
            }
        }
    }
}
