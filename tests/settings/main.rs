//! Drives `coracle config show`, and checks the tree against its architecture. Needs no root and starts no cluster.
#![cfg(test)]

mod architecture;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const CORACLE: &str = env!("CARGO_BIN_EXE_coracle");

fn show(role: &str, directory: &Path) -> Command {
    let mut command = Command::new(CORACLE);
    command.env_clear().current_dir(directory).args(["config", "show", role, "--config", "config.yaml"]);
    command
}

fn with_config(content: impl AsRef<[u8]>) -> TempDir {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("config.yaml"), content).unwrap();
    directory
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn report(command: &mut Command) -> Value {
    let output = command.args(["-o", "json"]).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty());
    stderr(&output)
}

#[test]
fn files_as_people_write_them_give_the_expected_results() {
    let cases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/settings/cases");
    let cases: Vec<_> =
        fs::read_dir(cases).unwrap().map(|entry| entry.unwrap().path()).filter(|p| p.is_dir()).collect();
    assert!(cases.len() >= 10);
    for case in cases {
        let expected: Value = serde_json::from_slice(&fs::read(case.join("expect.json")).unwrap()).unwrap();
        if expected["role"] == "registries" {
            check_registries(&case, &expected);
            continue;
        }
        let mut command = show(expected["role"].as_str().unwrap(), &case);
        command.arg("--show-secrets");
        if let Some(mentions) = expected["error_mentions"].as_array() {
            let message = failure(&mut command);
            assert!(mentions.iter().all(|word| message.contains(word.as_str().unwrap())), "{case:?}: {message}");
        } else {
            let report = report(&mut command);
            for (flag, value) in expected["values"].as_object().unwrap() {
                assert_eq!(&report[flag]["value"], value, "{flag} in {case:?}");
            }
        }
    }
}

fn check_registries(case: &Path, expected: &Value) {
    for format in ["json", "text"] {
        let mut command = Command::new(CORACLE);
        command.env_clear().current_dir(case).args(["config", "show", "registries", "-o", format]);
        let output = command.args(["--private-registry", "registries.yaml"]).output().unwrap();
        let (said, text) = (stderr(&output), String::from_utf8_lossy(&output.stdout));
        // The certificates that the cases name are not on this machine.
        assert!(output.status.success() && said.lines().all(|it| it.contains("does not exist")), "{case:?}: {said}");
        assert_eq!(said.is_empty(), !text.contains("/srv/example/"), "{case:?}: {said}");
        let found = |key: &str| {
            Vec::from_iter(expected[key].as_array().unwrap().iter().map(|word| text.contains(word.as_str().unwrap())))
        };
        assert!(!found("mentions").contains(&false) && !found("never").contains(&true), "{case:?}: {text}");
    }
}

#[test]
fn a_file_past_a_limit_is_refused_by_that_limit() {
    let bomb = |level: fn(String) -> String| -> String {
        let levels = (1..30).map(|n| format!("a{n}: &a{n} {}\n", level(format!("*a{},", n - 1).repeat(9))));
        format!("a0: &a0 {{k: v}}\n{}<<: *a29\n", levels.collect::<String>())
    };
    for (content, limit) in [
        ("#".repeat((1 << 20) + 1), "limit of 1 MiB"),
        (format!("a: {}", "[".repeat(900_000)), "over 16 deep"),
        ("- ".repeat(400_000), "over 16 deep"),
        (bomb(|aliases| format!("[{aliases}]")), "over 10000 values"),
        (bomb(|aliases| format!("{{<<: [{aliases}]}}")), "over 10000 values"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a,".repeat(5_000)), "2 MiB"),
    ] {
        let directory = with_config("");
        fs::create_dir(directory.path().join("config.yaml.d")).unwrap();
        for (file, main, role) in [
            ("registries.yaml", "registries.yaml", "registries"),
            ("config.yaml.d/a.yaml", "config.yaml", "agent"),
            ("config.yaml", "config.yaml", "server"),
        ] {
            let path = directory.path().join(file);
            fs::write(&path, &content).unwrap();
            let mut command = Command::new(CORACLE);
            command.env_clear().current_dir(&directory).args(["config", "show", role]);
            let message =
                failure(command.args([if role == "registries" { "--private-registry" } else { "--config" }, main]));
            assert!(message.contains(file) && message.contains(limit), "{file}: {message}");
            fs::write(&path, "").unwrap();
        }
    }
}

#[test]
fn a_token_file_is_read_however_it_was_saved() {
    // It is cut short, so each command says that of it and calls no server.
    let windows = "\u{feff}K10abc::server:secret \r\n\r\n";
    for saved in [windows.as_bytes().to_vec(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let directory = with_config("");
        fs::create_dir(directory.path().join("server")).unwrap();
        fs::write(directory.path().join("server/token"), saved).unwrap();
        for line in [
            "certificate revoked --data-dir .",
            "token rotate --data-dir .",
            "etcd-snapshot ls --config config.yaml --token-file server/token",
        ] {
            let message = failure(Command::new(CORACLE).env_clear().current_dir(&directory).args(line.split(' ')));
            assert!(message.contains(&coracle_pki::TokenError::Incomplete.to_string()), "{line}: {message}");
        }
    }
}

#[test]
fn each_value_names_its_source() {
    let directory = with_config("# note\ntls-san: a.test\n");
    let report =
        report(show("server", directory.path()).env("K3S_NODE_NAME", "n1").args(["--debug", "--tls-san=b.test"]));
    assert_eq!(report["debug"], json!({"value": true, "source": "command line"}));
    assert_eq!(report["node-name"], json!({"value": "n1", "source": "environment K3S_NODE_NAME"}));
    assert_eq!(report["tls-san"], json!({"value": ["a.test", "b.test"], "source": "config.yaml:2, command line"}));
    assert_eq!(report["cluster-dns"], json!({"value": ["10.43.0.10"], "source": "default"}));
}

#[test]
fn secrets_are_hidden_unless_asked_for() {
    let directory = with_config("token: hunter2\ndatastore-endpoint: postgres://me:hunter2@db/k\nvpn-auth: hunter2\n");
    assert_eq!(report(&mut show("server", directory.path()))["token"]["value"], "<hidden>");
    for arguments in [&["-o", "text"], &["-o", "json"]] {
        let output = show("server", directory.path()).args(arguments).env("AWS_SECRET_ACCESS_KEY", "hunter2").output();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(text.contains("<hidden>") && !text.contains("hunter2"), "{text}");
    }
    assert_eq!(report(show("server", directory.path()).arg("--show-secrets"))["token"]["value"], "hunter2");
}

#[test]
fn unavailable_flags_and_missing_files_are_reported_and_nothing_is_written() {
    let directory = with_config("docker: true\ntoken-file: absent\ndata-dir: data\nwrite-kubeconfig: out.yaml\n");
    let report = report(&mut show("server", directory.path()));
    assert_eq!((&report["docker"]["value"], &report["token-file"]["value"]), (&json!(true), &json!("absent")));
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[test]
fn a_misspelt_key_warns_and_a_misspelt_flag_fails_each_with_the_nearest_name() {
    let directory = with_config("debug: true\ntls-sans: a.test\n");
    let output = show("server", directory.path()).output().unwrap();
    assert!(output.status.success());
    assert_eq!(
        stderr(&output),
        "warning: config.yaml:2: skipped the unknown key \"tls-sans\"; did you mean tls-san?\n"
    );
    let message = failure(show("server", directory.path()).arg("--agent-tokn=hunter2"));
    assert!(message.contains("'--agent-token'") && !message.contains("hunter2"), "{message}");
}

#[test]
fn a_link_named_k3s_uses_its_paths() {
    let directory = with_config("");
    let link = directory.path().join("k3s");
    std::os::unix::fs::symlink(CORACLE, &link).unwrap();
    let report = report(Command::new(link).env_clear().args(["config", "show", "server", "--config", "/dev/null"]));
    assert_eq!(report["data-dir"]["value"], "/var/lib/rancher/k3s");
    assert_eq!(report["write-kubeconfig"]["value"], "/etc/rancher/k3s/k3s.yaml");
}

#[test]
fn a_rootless_server_that_cannot_start_says_all_of_why_and_writes_nothing() {
    let home = TempDir::new().unwrap();
    let mut command = Command::new(CORACLE);
    command.env_clear().env("HOME", home.path()).args(["server", "--rootless", "--cluster-init"]);
    let message = failure(&mut command);
    let of_the_machine = if rustix::process::geteuid().is_root() { "without sudo" } else { "package slirp4netns" };
    assert!(message.contains(of_the_machine) && message.contains("--cluster-init cannot be used"), "{message}");
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
}
