//! `coracle token`, run on a server as an administrator would.

use serde_json::{Value, json};

use crate::harness::{Host, PATIENCE, assert_mentions, coracle, eventually, holds, shared};

const KUBECONFIG: &str = "/etc/coracle/kubeconfig.yaml";

fn server() -> Host<'static> {
    shared().host("server-1")
}

fn listed(id: &str) -> Option<Value> {
    let all: Vec<Value> = serde_json::from_str(&server().sh("coracle token list -o json")).expect("a JSON list");
    all.into_iter().find(|entry| entry["token"]["id"] == id)
}

fn await_join_status(token: &str, status: &str) {
    let script = format!(
        "curl -sS -o /dev/null -w '%{{http_code}}' --cacert /var/lib/coracle/server/tls/server-ca.crt \
         -H 'Authorization: Bearer {token}' https://127.0.0.1:6443/v1-k3s/config"
    );
    eventually(status, PATIENCE, || holds(&server().try_sh(&script)?, status));
}

/// All that the command printed, without the command line that a harness error repeats.
fn refusal(command: &str) -> String {
    server().sh(&format!("if {command} 2>&1; then exit 1; fi"))
}

fn token_prefix() -> String {
    format!("K10{}::", &server().sh("sha256sum /var/lib/coracle/server/tls/server-ca.crt")[..64])
}

#[test]
fn a_created_token_pins_the_ca_and_admits_agents_until_it_is_deleted() {
    let whole = server().sh("coracle token create");
    let token = whole.trim().strip_prefix(&token_prefix()).unwrap();
    let (id, secret) = token.split_once('.').unwrap();
    await_join_status(token, "200");

    let text = server().sh("coracle token list");
    let row: Vec<_> = text.lines().find(|line| line.starts_with(id)).unwrap().split_whitespace().collect();
    assert_eq!(row[1], "23h");
    assert_eq!(row[3..], ["authentication,signing", "<none>", "system:bootstrappers:k3s:default-node-token"]);
    let head: Vec<_> = text.lines().next().unwrap().split_whitespace().collect();
    assert_eq!(head.join(" "), "TOKEN TTL EXPIRES USAGES DESCRIPTION EXTRA GROUPS");
    for format in ["text", "json", "yaml"] {
        let output = server().sh(&format!("coracle token list -o {format}"));
        assert!(output.contains(id) && !output.contains(secret), "{output}");
    }

    assert_eq!(server().run(&["coracle", "token", "delete", &whole]), format!("bootstrap token \"{id}\" deleted\n"));
    assert_eq!(listed(id), None);
    await_join_status(token, "401");
}

#[test]
fn a_chosen_token_keeps_its_settings_and_is_never_overwritten() {
    let token = coracle(&["token", "generate"]);
    let (token, id) = (token.trim(), &token[..6]);
    let description = "rack 7: \"é\"\n- {}\u{1b}[2J";
    let groups = ["system:bootstrappers:a", "system:bootstrappers:b"];
    let flags = ["--ttl=0", "--usages=signing", "--groups", &groups.join(","), "--description", description];
    server().run(&[&["coracle", "token", "create", token][..], &flags].concat());
    assert_mentions(&refusal(&format!("coracle token create {id}.0123456789abcdef")), &[id, "already exists"]);

    let expected = json!({"token": {"id": id}, "description": description, "usages": ["signing"], "groups": groups});
    assert_eq!(listed(id).as_ref(), Some(&expected));
    let yaml: Vec<Value> = serde_saphyr::from_str(&server().sh("coracle token list -o yaml")).unwrap();
    assert!(yaml.contains(&expected), "{yaml:?}");
    let text = server().sh(&format!("coracle token list | grep ^{id}"));
    assert_mentions(&text, &["<forever>", "<never>", "rack 7: \"é\" - {} [2J"]);
    await_join_status(token, "401");

    let output = refusal(&format!("coracle token delete nosuch {id}"));
    assert_mentions(&output, &["no bootstrap token with the ID nosuch", "deleted"]);
    assert_eq!(listed(id), None);
}

#[test]
fn an_expired_token_is_refused_and_removed() {
    server().sh("coracle token create brief1.0123456789abcdef --ttl 1s");
    await_join_status("brief1.0123456789abcdef", "401");
    eventually("its removal", PATIENCE, || listed("brief1").map_or(Ok(()), |entry| Err(entry.to_string())));
}

#[test]
fn mistakes_are_named_create_nothing_and_repeat_no_secret() {
    server().write("/run/tokens-broken.yaml", "users:\n- user: {token: hunter2\n");
    for (arguments, complaint) in [
        ("create wrong1.hunter2", "6 letters or digits"),
        ("create wrong1.0123456789abcdef --groups system:masters", "system:bootstrappers:"),
        ("create wrong1.0123456789abcdef --usages sudo", "signing and authentication"),
        ("create wrong1.0123456789abcdef --ttl=-1h", "not a duration"),
        ("delete wrong1.hunter2", "its ID"),
        ("list --kubeconfig /run/tokens-missing.yaml", "cannot read /run/tokens-missing.yaml"),
        ("list --kubeconfig /run/tokens-broken.yaml", "is not a kubeconfig"),
        ("rotate --token K10abc::server:hunter2", "cut when copied"),
        ("rotate --token hunter2 --new-token wrong1.0123456789abcdef", "cannot be a server token"),
    ] {
        let output = refusal(&format!("coracle token {arguments}"));
        assert!(output.contains(complaint) && !output.contains("hunter2"), "{arguments}: {output}");
    }
    assert_eq!(listed("wrong1"), None);
}

#[test]
fn a_damaged_secret_is_reported_and_can_be_deleted() {
    server().sh("coracle kubectl -n kube-system create secret generic bootstrap-token-broken \
         --type bootstrap.kubernetes.io/token --from-literal token-id=broken");
    assert_mentions(&server().sh("coracle token list 2>&1"), &["bootstrap-token-broken", "token-secret", "EXPIRES"]);
    assert_mentions(&server().sh("coracle token delete broken"), &["deleted"]);
}

#[test]
fn kubeconfigs_work_as_people_write_them() {
    shared().kubectl(&["create", "serviceaccount", "token-admin"]);
    let subject = "--serviceaccount=default:token-admin";
    shared().kubectl(&["-n", "kube-system", "create", "rolebinding", "token-admin", "--clusterrole=admin", subject]);
    let bearer = shared().kubectl(&["create", "token", "token-admin"]);
    let text = format!(
        "\u{feff}current-context: c\r\ncontexts: [{{name: c, context: {{cluster: k, user: u}}}}]\r\n\
         clusters: [{{name: k, cluster: {{server: 'https://localhost:6443', certificate-authority: ca.crt}}}}]\r\n\
         users: [{{name: u, user: {{token: {}}}}}]\r\n",
        bearer.trim()
    );
    server().write("/run/tokens/config", text);
    server().sh("cp /var/lib/coracle/server/tls/server-ca.crt /run/tokens/ca.crt");
    let create = "KUBECONFIG=/run/tokens/missing:/run/tokens/config coracle token create";
    let whole = eventually("the role to apply", PATIENCE, || server().try_sh(create));
    assert!(whole.starts_with(&token_prefix()), "{whole}");
    server().sh(&format!("KUBECONFIG=/run/tokens/missing coracle token delete --kubeconfig {KUBECONFIG} {whole}"));
}

#[test]
fn a_proxy_is_used_for_other_addresses_but_never_for_loopback() {
    let server = server();
    let proxy =
        server.spawn(&["busybox", "nc", "-ll", "-p", "18931", "-e", "sh", "-c", "head -n1 >>/run/tokens-proxy"]);
    let list = "NO_PROXY= no_proxy= HTTPS_PROXY=http://127.0.0.1:18931 coracle token list";
    let address = server.address();
    server.sh(&format!("sed s/127.0.0.1/{address}/ {KUBECONFIG} >/run/tokens-remote.yaml"));
    eventually("the proxy to be asked", PATIENCE, || {
        refusal(&format!("{list} --kubeconfig /run/tokens-remote.yaml"));
        holds(&server.try_sh("cat /run/tokens-proxy")?, &format!("CONNECT {address}:6443"))
    });
    assert_mentions(&server.sh(list), &["EXPIRES"]);
    drop(proxy);
}
