//! Drives `coracle config show`. Needs no root and starts no cluster.
#![cfg(test)]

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
    assert!(cases.len() >= 7);
    for case in cases {
        let expected: Value = serde_json::from_slice(&fs::read(case.join("expect.json")).unwrap()).unwrap();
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
