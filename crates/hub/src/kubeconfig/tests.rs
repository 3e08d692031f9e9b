use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SECRET: &str = "s3cr3t";

fn yaml(cluster: &str, user: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Config\npreferences: {{}}\nclusters:\n- name: no\n  cluster:\n    server: https://shop.example/k8s/clusters/c-1/\n    {cluster}\n\
         users:\n- name: 12\n  user:\n    {user}\n- name: other\n  user:\n    exec: {{command: login}}\n\
         contexts:\n- name: shop\n  context: {{cluster: no, user: 12}}\n"
    )
}

fn parse(cluster: &str, user: &str) -> Result<Kubeconfig, KubeconfigError> {
    Kubeconfig::parse(yaml(cluster, user).as_bytes())
}

fn pair() -> (Vec<u8>, Vec<u8>) {
    let made = rcgen::generate_simple_self_signed(["hub".to_owned()]).unwrap();
    (made.cert.pem().into_bytes(), made.signing_key.serialize_pem().into_bytes())
}

#[test]
fn it_is_read_however_it_was_saved() {
    let text = yaml("tls-server-name: kubernetes", "token: 0123");
    let plain = Kubeconfig::parse(text.as_bytes()).unwrap();
    assert_eq!(plain.token(), Some("0123"));
    assert_eq!((plain.address.target.as_str(), plain.address.base.as_str()), ("shop.example:443", "/k8s/clusters/c-1"));
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let forms = [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        format!("---\n# saved\n{text}current-context: \"\"").into_bytes(),
        format!("\u{feff}{}", plain.render().replace("  ", "\t")).into_bytes(),
    ];
    for form in forms {
        assert_eq!(Kubeconfig::parse(&form).as_ref(), Ok(&plain));
    }
}

#[test]
fn what_runs_a_program_names_a_file_or_impersonates_is_refused_by_name() {
    use KubeconfigError::{Impersonates, NamesFile, RunsProgram};
    let cases = [
        ("exec: {command: sh}", RunsProgram("exec")),
        ("<<: {exec: {}}", RunsProgram("exec")),
        ("auth-provider: {name: oidc}", RunsProgram("auth-provider")),
        ("tokenFile: token", NamesFile("tokenFile")),
        ("client-certificate: a.crt", NamesFile("client-certificate")),
        ("client-key: a.key", NamesFile("client-key")),
        ("as: root", Impersonates("as")),
        ("as-uid: '0'", Impersonates("as-uid")),
        ("as-groups: [wheel]", Impersonates("as-groups")),
        ("as-user-extra: {a: [b]}", Impersonates("as-user-extra")),
    ];
    for (user, refusal) in cases {
        assert_eq!(parse("", user), Err(refusal));
    }
    assert_eq!(parse("certificate-authority: ca.crt", "token: a"), Err(NamesFile("certificate-authority")));
    assert!(parse("certificate-authority: ''", "{exec: null, as-user-extra: null, as-groups: [], token: a}").is_ok());
}

#[test]
fn the_context_must_be_beyond_doubt() {
    let two = yaml("", "token: a") + "- name: second\n  context: {cluster: no, user: other}\n";
    let with = |current: &str| Kubeconfig::parse(format!("{two}current-context: {current}").as_bytes());
    assert_eq!(with(""), Err(KubeconfigError::NoContext(2)));
    assert_eq!(with("shop").unwrap().token(), Some("a"));
    assert_eq!(with("second"), Err(KubeconfigError::RunsProgram("exec")));
    assert_eq!(with("gone"), Err(KubeconfigError::Undefined { kind: "context", name: "gone".into(), found: 0 }));
    let twice = Kubeconfig::parse(yaml("", "token: a").replace("name: other", "name: 12").as_bytes());
    assert_eq!(twice, Err(KubeconfigError::Undefined { kind: "user", name: "12".into(), found: 2 }));
}

#[test]
fn an_unfit_field_is_named() {
    let ((chain, _), (_, other_key)) = (pair(), pair());
    let (chain, other_key) = (STANDARD.encode(chain), STANDARD.encode(other_key));
    let cases = [
        ("certificate-authority-data: DATA+OMITTED", "", "certificate-authority-data"),
        ("certificate-authority-data: '***'", "", "certificate-authority-data"),
        (
            &format!("certificate-authority-data: {chain}\n    insecure-skip-tls-verify: true"),
            "",
            "insecure-skip-tls-verify",
        ),
        ("proxy-url: socks5://me:s3cr3t@proxy.example:1080", "", "proxy-url"),
        ("tls-server-name: a b", "", "tls-server-name"),
        ("", "token: \"s3cr3t\\r\\nImpersonate-User: root\"", "token"),
        ("", "{token: s3cr3t, username: me}", "token"),
        ("", &format!("client-certificate-data: {chain}"), "client-certificate-data"),
        ("", &format!("{{client-certificate-data: {chain}, client-key-data: {other_key}}}"), "client-key-data"),
    ];
    for (cluster, user, field) in cases {
        let message = parse(cluster, user).unwrap_err().to_string();
        assert!(message.starts_with(&format!("`{field}`")) && !message.contains(SECRET), "{message}");
    }
    for server in ["", "http://shop.example", "ftp://shop.example", "https://me:s3cr3t@shop.example", "https://a/?b"] {
        let parts = Parts { server: server.into(), login: Some(Login::Token("a".into())), ..Parts::default() };
        assert!(matches!(Kubeconfig::new(parts), Err(KubeconfigError::Unfit { field: "server", .. })), "{server}");
    }
}

#[test]
fn a_usual_typing_mistake_is_named() {
    let text = yaml("", "token: a");
    for (text, cause) in [(format!("```\n{text}\n```"), "code fence"), (text.replace(": ", ":\u{a0}"), "no-break")] {
        let error = Kubeconfig::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn floods_are_refused() {
    assert_eq!(Kubeconfig::parse(&vec![b' '; LARGEST + 1]), Err(KubeconfigError::TooLarge));
    let laughs: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{m}, *a{m}, *a{m}]\n", m = n - 1)).collect();
    for flood in [format!("a: {}", "[".repeat(100_000)), format!("a0: &a0 x\n{laughs}")] {
        assert!(matches!(Kubeconfig::parse(flood.as_bytes()), Err(KubeconfigError::Malformed { .. })));
    }
}

#[test]
fn a_new_token_replaces_every_credential() {
    let (chain, key) = pair();
    let certificate = Some(Certificate { chain: chain.clone(), key });
    let admin =
        Kubeconfig::new(Parts { server: "[::1]:6443".into(), ca: Some(chain), certificate, ..Parts::default() });
    let admin = admin.unwrap();
    assert_eq!(Kubeconfig::parse(admin.render().as_bytes()).as_ref(), Ok(&admin));
    let (first, second) = (admin.with_token("first").unwrap(), admin.with_token("second").unwrap());
    assert!(!first.render().contains("client-key"));
    assert!(first != second && first.same_but_for_token(&second) && !first.same_but_for_token(&admin));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_is_rendered_reads_back(
        server in "https://(shop\\.example|127\\.0\\.0\\.1|\\[::1\\])(:6443)?(/[a-z]{1,3}){0,2}",
        insecure: bool,
        server_name in proptest::option::of("[a-z]{1,8}"),
        proxy_url in proptest::option::of("http://(me:p%40ss@)?proxy\\.example(:3128)?"),
        token in "[!-~]{1,20}",
        password in proptest::option::of("\\PC{1,12}"),
    ) {
        let login = Some(password.map_or(Login::Token(token), |password| Login::Password { user: "me".into(), password }));
        let made = Kubeconfig::new(Parts { server, insecure, server_name, proxy_url, login, ..Parts::default() }).unwrap();
        prop_assert_eq!(Kubeconfig::parse(made.render().as_bytes()), Ok(made));
    }

    #[test]
    fn damage_causes_no_panic_and_shows_no_secret(at: prop::sample::Index, cut in 0..12usize, junk in "[-:\\[\\]{}&*!|>'\"#\t\n a\u{0}é]{0,4}") {
        let mut text = yaml("insecure-skip-tls-verify: true", &format!("token: {SECRET}"));
        let at = at.index(text.len());
        text.replace_range(at..(at + cut).min(text.len()), &junk);
        let outcome = Kubeconfig::parse(text.as_bytes());
        let shown = format!("{outcome:?} {:?}", outcome.as_ref().map_err(ToString::to_string));
        prop_assert!(!shown.contains(SECRET), "{shown}");
    }
}
