//! Reading files, and how the sources combine.

use proptest::prelude::*;

use super::*;

fn texts(resolved: &Resolved, name: &str) -> Vec<String> {
    assert!(resolved.problems().is_empty(), "{}", resolved.problems());
    resolved.get(name).unwrap().texts().into_iter().map(str::to_owned).collect()
}

fn problem_with(config: impl AsRef<[u8]>) -> String {
    Machine::new(config).server("").problems().to_string()
}

#[test]
fn the_command_line_beats_files_which_beat_our_variables_which_beat_those_of_k3s() {
    let env = [("K3S_NODE_NAME", "k3s"), ("CORACLE_NODE_NAME", "ours")];
    let name = |config, arguments, env: &[(&str, &str)]| {
        texts(&Machine::new(config).load(Role::Server, arguments, env), "node-name")
    };
    assert_eq!(name("", "", &env[..1]), ["k3s"]);
    assert_eq!(name("", "", &env), ["ours"]);
    assert_eq!(name("", "", &[env[0], ("CORACLE_NODE_NAME", "")]), ["k3s"]);
    assert_eq!(name("node-name: file", "", &env), ["file"]);
    assert_eq!(name("node-name: file", "--node-name first --node-name line", &env), ["line"]);
    assert!(name("node-name: file", "--node-name=", &env).is_empty());
}

#[test]
fn the_command_line_adds_to_lists_and_can_turn_a_switch_off() {
    let resolved = Machine::new("kubelet-arg: a=1\ndebug: on").server("--kubelet-arg --b=2,3 --debug=false");
    assert_eq!(texts(&resolved, "kubelet-arg"), ["a=1", "--b=2,3"]);
    assert_eq!(texts(&resolved, "debug"), ["false"]);
}

#[test]
fn the_config_variable_beats_the_config_flag() {
    let machine = Machine::new("node-name: flag");
    let other = machine.write("other.yaml", "node-name: variable");
    assert_eq!(texts(&machine.load(Role::Agent, "", &[("K3S_CONFIG_FILE", &other)]), "node-name"), ["variable"]);
}

#[test]
fn a_named_file_must_exist_unless_it_has_drop_ins() {
    let machine = Machine::new("");
    fs::remove_file(machine.path("config.yaml")).unwrap();
    assert_mentions(machine.server("").problems(), "config.yaml does not exist");
    machine.write("config.yaml.d/a.YML", "node-name: a");
    machine.write("config.yaml.d/._a.yml", [0, 5, 22, 7]);
    assert_eq!(texts(&machine.server(""), "node-name"), ["a"]);
}

#[test]
fn a_blank_in_a_drop_in_changes_nothing_and_an_empty_list_clears() {
    let machine = Machine::new("node-name: a\ntls-san: [a]\ndisable: [traefik]\nserver: https://a");
    machine.write("config.yaml.d/1.yaml", "node-name: ''\ntls-san:\n  -\ndisable: []\nserver+: [https://b, https://c]");
    let resolved = machine.server("");
    assert_eq!([texts(&resolved, "node-name"), texts(&resolved, "tls-san")], [["a"], ["a"]]);
    assert!(texts(&resolved, "disable").is_empty());
    assert_eq!(texts(&resolved, "server"), ["https://a,https://b,https://c"]);
}

#[test]
fn reported_defaults_follow_the_flags_that_they_depend_on() {
    let resolved = Machine::new("node-ip: 2001:db8::1\nhttps-listen-port: 7443").server("");
    assert_eq!([texts(&resolved, "cluster-dns"), texts(&resolved, "apiserver-port")], [["fd00:43::a"], ["7444"]]);
}

#[test]
fn scalars_are_read_as_written() {
    for text in ["0644", "1e3", "012", "0x1F", "1_000", "1.10", "no", "2024-01-02", "12:30", "123456789012345678901234"]
    {
        assert_eq!(texts(&Machine::new(format!("token: {text}")).server(""), "token"), [text]);
    }
}

#[test]
fn every_usual_encoding_reads_alike() {
    let text = "\u{feff}node-name: a\r\ntls-san:\r\n  - é\r\n";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    for bytes in [text.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        let resolved = Machine::new(bytes).server("");
        assert_eq!([texts(&resolved, "node-name"), texts(&resolved, "tls-san")], [["a"], ["é"]]);
    }
    assert_mentions(problem_with(b"debug: true\ntoken: caf\xe9"), "line 2 is not UTF-8");
}

#[test]
fn anchors_merge_keys_aliases_and_several_documents_work() {
    let config = "x: &base {node-name: base, debug: true}\n<<: *base\nnode-name: own\nnode-ip: &ip [192.0.2.1]\n\
                  tls-san: *ip\n---\nkube-controller-arg: a=1\nt: short\n";
    let resolved = Machine::new(config).server("");
    let expected = [("node-name", "own"), ("debug", "true"), ("tls-san", "192.0.2.1"), ("token", "short")];
    for (name, value) in expected.into_iter().chain([("kube-controller-manager-arg", "a=1")]) {
        assert_eq!(texts(&resolved, name), [value]);
    }
}

#[test]
fn a_mistake_in_a_file_names_its_line_and_never_the_secret() {
    let cases = [
        ("debug: true\ntoken: \"hunter2", "config.yaml:2: not valid YAML"),
        ("token:hunter2", "config.yaml:1: expected `flag-name: value`"),
        ("debug: true\ntoken: !hunter2", "config.yaml:2: a value starts with '!'"),
        ("token:hunter2\n# note\ndebug: true", "config.yaml:1: this line has no space after its colon"),
        ("token:\u{a0}hunter2\ndebug: true", "config.yaml:1: this line has a no-break space"),
        ("```yaml\ntoken: hunter2\n```", "config.yaml:1: this line is a Markdown code fence"),
        ("token: &hunter2", "starts with '&'"),
        ("token: *hunter2", "config.yaml:1: not valid YAML"),
        ("token: {hunter2}", "config.yaml:1): takes one TOKEN"),
        ("kubelet-arg:\n- a=1\n- prefix=hunter2:\n", "config.yaml:3): takes a flat list"),
        ("kubelet-arg:\n- a=hunter2\n  - b=2\n", "config.yaml:3: this list item is indented more"),
        ("tls-san:\n\t- hunter2\n", "config.yaml:2: this line is indented with a tab"),
        ("token: hunter2\ndebug: maybe", "config.yaml:2): \"maybe\" is not a boolean"),
        ("tls-san: &a [*a]", "config.yaml:1"),
    ];
    for (config, expected) in cases {
        let problem = problem_with(config);
        assert_mentions(&problem, expected);
        assert!(!problem.contains("hunter2"), "{problem}");
    }
}

#[test]
fn oversized_files_are_refused() {
    let bomb: String = (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    assert_mentions(problem_with(format!("a0: &a0 x\n{bomb}")), "with aliases written out");
    assert_mentions(problem_with(format!("a: {}{}", "[".repeat(50), "]".repeat(50))), "nest over 16 deep");
    assert_mentions(problem_with("debug: true\n".repeat(1001)), "over 1000 keys");
    assert_mentions(problem_with("#".repeat((1 << 20) + 1)), "over the limit of 1 MiB");
}

#[test]
fn what_is_skipped_or_doubtful_gets_a_warning() {
    let warnings = |role, config| Machine::new(config).load(role, "", &[]).warnings().join("\n");
    assert_mentions(warnings(Role::Server, "NODE_NAME: a"), "did you mean node-name?");
    assert_mentions(warnings(Role::Agent, "tls-san: a"), "for servers only");
    assert_mentions(warnings(Role::Server, "disable: treafik"), "did you mean traefik?");
    let by_use = warnings(Role::Server, "disable: [ingress, loadbalancer, metrics, local-path, dns]");
    for part in ["traefik", "servicelb", "metrics-server", "local-storage", "coredns"] {
        assert_mentions(by_use.clone(), &format!("did you mean {part}?"));
    }
    assert_mentions(warnings(Role::Server, "node-name: [a, b]"), "only the last");
    assert_mentions(warnings(Role::Server, "token: “a”"), "curly quotes");
    assert!(!warnings(Role::Server, "token=hunter2: x").contains("hunter2"));
}

#[test]
fn a_long_flag_with_one_dash_is_not_read_as_a_short_one() {
    for arguments in ["-debug", "-disable=traefik", "-tls-san=a"] {
        assert_mentions(server(arguments).unwrap_err(), "has one dash");
    }
}

proptest! {
    #![proptest_config(fixed_seed())]

    #[test]
    fn no_file_panics(text in r#"(token|tls-san|server|debug|<<|[:+,#'"!|>\[\]{}\t é-]|: |\n|\n  |&a |\*a|---){0,30}"#) {
        if let Err(fault) = crate::file::parse(&text) {
            prop_assert!(fault.line <= text.lines().count() + 1);
        }
    }

    #[test]
    fn a_quoted_value_survives_the_file(value in "[!-~]([ -~]{0,20}[!-~])?") {
        let entries = crate::file::parse(&format!("token: '{}'", value.replace('\'', "''"))).unwrap();
        prop_assert!(matches!(&entries[0].value.content, crate::file::Content::Text(text) if *text == value));
    }
}
