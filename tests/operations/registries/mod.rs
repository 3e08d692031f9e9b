//! Real pulls from real registries obey `registries.yaml`, and every kind of archive is imported.

mod depot;

use depot::{Depots, PASSWORD};

use crate::harness::{PATIENCE, Sandbox, busybox_image, eventually, holds};
use crate::world::pair;

const SETTINGS: &str = "/etc/coracle/config.yaml.d/registries.yaml";
const IMAGES: &str = "/var/lib/coracle/agent/images";

fn launch(cluster: &Sandbox, pod: &str, image: &str) {
    let place = r#"--overrides={"spec": {"nodeName": "agent-1", "hostNetwork": true}}"#;
    cluster.kubectl(&["run", pod, "--image", image, "--restart=Never", "--labels=test=registries", place]);
}

#[track_caller]
fn await_word(cluster: &Sandbox, pod: &str, expected: &str) {
    let word = eventually(pod, PATIENCE, || {
        let logs = cluster.try_kubectl(&["logs", pod]).ok().filter(|logs| !logs.is_empty());
        logs.ok_or_else(|| cluster.kubectl(&["events", "--for", &format!("pod/{pod}")]))
    });
    assert_eq!(word.trim(), expected);
}

#[test]
fn pulls_obey_the_file_from_the_next_start() {
    let cluster = pair();
    let (agent, home) = (cluster.host("agent-1"), cluster.scratch().join("depots"));
    let (depots, at, files) = (Depots::new(&agent, home.clone()), agent.address(), home.display());
    let mirror = depots.start("mirror", 5001, true, &["cached/first", "cached/listed", "apps/first"]);
    let _later = depots.start("later", 5002, false, &["cached/first", "cached/second", "elsewhere/tool"]);
    let _origin = depots.start("origin", 5003, true, &["apps/first", "apps/third", "cached/third"]);
    agent.write(
        "/etc/coracle/registries.yaml",
        format!(
            r#"
mirrors:
  "{at}:5003":
    endpoint: ["https://{at}:5000", "{at}:5001", "http://{at}:5002"]
    rewrite:
      ^apps/(.*): cached/$1
  "*":
    endpoint: ["http://{at}:5002"]
configs:
  "{at}:5001":
    auth: {{username: 007, password: '{PASSWORD}'}}
    tls: {{ca_file: {files}/crt, cert_file: {files}/crt, key_file: {files}/key}}
  "{at}:5003":
    tls: {{insecure_skip_verify: true}}
"#
        ),
    );
    agent.write(SETTINGS, "airgap-extra-registry: extra.test\n");
    agent.write(&format!("{IMAGES}/wanted.txt"), format!("# ours\r\n{at}:5003/apps/listed:1\r\n"));
    agent.stop();
    agent.start();

    let cases = [
        ("first", format!("{at}:5003/apps/first:1"), "mirror cached/first"),
        ("second", format!("{at}:5003/apps/second:1"), "later cached/second"),
        ("wildcard", "unknown.test/elsewhere/tool:1".to_owned(), "later elsewhere/tool"),
    ];
    cases.iter().for_each(|(pod, image, _)| launch(&cluster, pod, image));
    cases.iter().for_each(|(pod, _, word)| await_word(&cluster, pod, word));
    let images = || agent.run(&["coracle", "ctr", "images", "list"]);
    eventually("the list to be pulled", PATIENCE, || holds(&images(), &format!("{at}:5003/apps/listed:1")));
    assert!(!images().contains("cached/"), "images keep their own names");

    drop(mirror);
    launch(&cluster, "third", &format!("{at}:5003/apps/third:1"));
    await_word(&cluster, "third", "origin apps/third");
    let mut asked = depots.asked.lock().clone();
    asked.dedup();
    assert_eq!(asked, [("mirror".to_owned(), true), ("origin".to_owned(), false)]);
    assert!(!agent.logs().contains("word\""), "the password is in a log");

    // Made by the formats' own programs.
    let formats = [("gzip", "tgz"), ("bzip2", "tar.bz2"), ("lz4", "tar.lz4"), ("zstd", "tar.zst")];
    for (program, ending) in formats {
        agent.sh(&format!(
            "cd $(mktemp -dp /run); tar xf {}; sed -i s/busybox:1/busybox:{program}/ manifest.json
            tar c * | {program} -1 >{IMAGES}/.new; mv {IMAGES}/.new {IMAGES}/packed.{ending}",
            busybox_image().display()
        ));
    }
    for (program, _) in formats {
        eventually(program, PATIENCE, || holds(&images(), &format!("extra.test/busybox:{program}")));
    }

    agent.sh(&format!("rm {SETTINGS} /etc/coracle/registries.yaml {IMAGES}/wanted.txt {IMAGES}/packed.*"));
    cluster.kubectl(&["delete", "pods", "--selector=test=registries", "--wait=false"]);
}
