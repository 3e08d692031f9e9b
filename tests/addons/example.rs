//! examples/guestbook, as the README runs it.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use crate::harness::{PATIENCE, eventually, holds};
use crate::world::disturb;

#[test]
fn the_guestbook_keeps_its_data_answers_over_https_and_scales_up() {
    let cluster = disturb();
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/guestbook");
    let made = |name: &str| cluster.scratch().join("guestbook").join(name).display().to_string();
    assert!(Command::new(example.join("prepare")).arg(made("")).status().unwrap().success());
    cluster.load(Path::new(&made("image.tar")));
    cluster.kubectl(&["create", "namespace", "guestbook"]);
    let kubectl = |words: &[&str]| cluster.kubectl(&[&["--namespace=guestbook"], words].concat());
    let field = |object: &str, path: &str| kubectl(&["get", object, &format!("--output=jsonpath={{{path}}}")]);
    kubectl(&["create", "secret", "tls", "guestbook", "--cert", &made("tls.crt"), "--key", &made("tls.key")]);
    kubectl(&["apply", "--filename", &example.join("app.yaml").display().to_string()]);

    let address = eventually("the Ingress's address", PATIENCE, || {
        let address = field("ingress/guestbook", ".status.loadBalancer.ingress[0].ip");
        if address.is_empty() { Err("none yet".into()) } else { Ok(address) }
    });
    let curl = |words: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args(["--noproxy", "*", "-fsS", "--max-time", "10", "--cacert", &made("tls.crt")]);
        let output = curl.args(["--resolve", &format!("guestbook.test:443:{address}")]).args(words).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    };
    eventually("an entry", PATIENCE, || holds(&curl(&["--data", "Hello", "https://guestbook.test"])?, "Hello"));

    let node = field("pods", ".items[0].spec.nodeName");
    cluster.host(&node).kill();
    cluster.host(&node).start();
    eventually("the entry, after a restart", PATIENCE, || holds(&curl(&["https://guestbook.test"])?, "Hello"));

    let (scaled, began) = (AtomicBool::new(false), Instant::now());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !scaled.load(Relaxed) && began.elapsed() < PATIENCE {
                let _ = curl(&["--rate", "20/s", "https://guestbook.test/?[1-40]"]);
            }
        });
        eventually("more replicas", PATIENCE, || {
            match field("deployment/guestbook", ".status.readyReplicas").as_str() {
                "2" | "3" => Ok(()),
                _ => Err(kubectl(&["describe", "hpa"])),
            }
        });
        scaled.store(true, Relaxed);
    });
    cluster.kubectl(&["delete", "namespace", "guestbook"]);
}
