//! Faults of one server, running and stopped.

use super::{DOCTOR, ask, await_findings, cause, doctor_at};
use crate::harness::Sandbox;

#[test]
fn a_server_is_judged_by_the_flags_that_it_runs_with_and_then_by_its_files() {
    let sandbox = Sandbox::bare("doctor-node", &[]);
    let host = sandbox.host("server-1");
    host.sh("ip address add 10.52.7.5/24 dev eth0");
    host.start_with(&[
        "--no-wait",
        "--env=K3S_AGENT_TOKEN=planted-in-the-environment",
        "--",
        "--data-dir=/var/lib/elsewhere",
        "--disable-agent",
        "--cluster-cidr=10.52.0.0/16",
        "--kube-apiserver-arg=planted-in-the-environment",
        "--etcd-s3-bucket=unused",
    ]);
    let wanted: &[(&str, &[&str])] = &[
        ("range-clash", &["10.52.0.0/16"]),
        ("child-failing", &["kube-apiserver", "/var/lib/elsewhere/logs"]),
        ("node-waiting", &["waited"]),
        ("node-warning", &["--etcd-s3"]),
    ];
    let verdict = await_findings(&host, DOCTOR, wanted);
    assert!(!verdict.report.to_string().contains("planted"), "{:#}", verdict.report);
    assert!(!verdict.ids().contains(&"port-taken"), "{:#}", verdict.report);

    let pid = host.coracle_pid().unwrap();
    let frozen = cause(&host, &format!("kill -STOP {pid}"), &format!("kill -CONT {pid}"));
    ask(&host, DOCTOR).assert(&[("node-hung", &[&format!("process {pid}")])]);
    drop(frozen);

    host.stop();
    let stopped = ask(&host, DOCTOR);
    stopped.assert(&[("node-stopped", &["/var/lib/elsewhere"])]);
    assert_eq!(stopped.ids(), ["node-stopped"]);
    assert_eq!(ask(&host, &doctor_at(&host, "+290d")).ids(), ["node-stopped"]);
    ask(&host, &doctor_at(&host, "+340d")).assert(&[("certificate-expiry", &["warning", "client-admin.crt"])]);
    let old = ask(&host, &doctor_at(&host, "+3400d"));
    old.assert(&[
        ("ca-expiry", &["warning", "server-ca.crt", "rotate-ca"]),
        ("certificate-expiry", &["problem", "expired"]),
    ]);
    ask(&host, &doctor_at(&host, "+3620d")).assert(&[("ca-expiry", &["problem"])]);
    host.sh("truncate -s 100 /var/lib/elsewhere/server/tls/client-ca.crt");
    ask(&host, DOCTOR).assert(&[("certificate-damaged", &["client-ca.crt"])]);
}
