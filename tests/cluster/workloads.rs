//! What a user does first with a new cluster.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::harness::{BUSYBOX, PATIENCE, assert_mentions, busybox_image, busybox_program, eventually, holds, shared};

#[test]
fn run_logs_exec_cp_and_port_forward_work() {
    let cluster = shared();
    let serve = "echo started; exec httpd -f -p 8080 -h /tmp";
    cluster.kubectl(&["run", "tools", "--image", BUSYBOX, "--", "sh", "-c", serve]);
    cluster.kubectl(&["wait", "pod/tools", "--for=condition=Ready", "--timeout=180s"]);
    eventually("the log", PATIENCE, || holds(&cluster.kubectl(&["logs", "tools"]), "started\n"));

    for websockets in ["true", "false"] {
        let mut exec = cluster.kubectl_command(&["exec", "tools", "--", "sh", "-c", "hostname; exit 3"]).unwrap();
        let output = exec.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets).output().unwrap();
        assert_eq!((output.stdout.as_slice(), output.status.code()), (&b"tools\n"[..], Some(3)));
    }

    let content: Vec<u8> = (0..3_000_000u32).map(|n| (n % 251) as u8).collect();
    let (sent, back) = (cluster.scratch().join("sent"), cluster.scratch().join("back"));
    std::fs::write(&sent, &content).unwrap();
    cluster.kubectl(&["cp", sent.to_str().unwrap(), "tools:/tmp/file"]);
    cluster.kubectl(&["cp", "tools:/tmp/file", back.to_str().unwrap()]);
    assert!(std::fs::read(back).unwrap() == content);

    let forward = cluster.spawn_kubectl(&["port-forward", "--address=127.0.0.1", "tools", ":8080"]);
    forward.await_output("-> 8080");
    let mut stream = TcpStream::connect(forward.output().split_whitespace().nth(2).unwrap()).unwrap();
    stream.write_all(b"GET /file HTTP/1.0\r\n\r\n").unwrap();
    let mut reply = Vec::new();
    stream.read_to_end(&mut reply).unwrap();
    assert!(reply.ends_with(&content));
}

#[test]
fn a_service_answers_the_host_its_own_pod_and_the_api_proxy() {
    let cluster = shared();
    cluster.deploy_web("front", "");
    let (url, pod) = (format!("http://{}", cluster.service_host("front")), cluster.pod_of("front") + "\n");
    assert_eq!(cluster.host("server-1").await_page(&url), pod);
    assert_eq!(cluster.exec("front", &format!("wget -qO- {url}")), pod);
    assert_eq!(cluster.kubectl(&["get", "--raw", "/api/v1/namespaces/default/services/front:80/proxy/"]), pod);
}

#[test]
fn a_pod_calls_the_api_with_its_own_token() {
    let cluster = shared();
    // busybox has no TLS to speak of, so the host's curl is lent to the pod.
    let script = "s=/host/secrets; exec chroot /host curl -fsS --cacert /secrets/ca.crt -H \"Authorization: Bearer $(cat $s/token)\" \
        -H 'Content-Type: application/json' -d {} https://$KUBERNETES_SERVICE_HOST/apis/authentication.k8s.io/v1/selfsubjectreviews";
    let dirs = ["usr", "lib", "lib64"].into_iter().filter(|dir| std::path::Path::new("/").join(dir).exists());
    let mut volumes: Vec<_> =
        dirs.map(|dir| serde_json::json!({"name": dir, "hostPath": {"path": format!("/{dir}")}})).collect();
    let sources =
        serde_json::json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "kube-root-ca.crt"}}]);
    volumes.push(serde_json::json!({"name": "secrets", "projected": {"sources": sources}}));
    let mount = |name: &str| serde_json::json!({"name": name, "mountPath": format!("/host/{name}"), "readOnly": true});
    let mounts: Vec<_> = volumes.iter().map(|volume| mount(volume["name"].as_str().unwrap())).collect();
    let path = serde_json::json!([{"name": "PATH", "value": "/bin:/usr/bin"}]);
    let container = serde_json::json!({"name": "c", "image": BUSYBOX, "command": ["sh", "-c", script], "env": path, "volumeMounts": mounts});
    let spec = serde_json::json!({"restartPolicy": "Never", "containers": [container], "volumes": volumes});
    cluster.apply(
        &serde_json::json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "caller"}, "spec": spec})
            .to_string(),
    );
    cluster.kubectl(&[
        "wait",
        "pod/caller",
        "--for=jsonpath={.status.containerStatuses[0].state.terminated}",
        "--timeout=180s",
    ]);
    assert_mentions(&cluster.kubectl(&["logs", "caller"]), &["system:serviceaccount:default:default", "pod-name"]);
}

#[test]
fn a_host_port_answers_and_pods_leave_under_the_nodes_address() {
    let cluster = shared();
    let node = cluster.host("server-1").address();
    cluster.deploy_web("edge", "");
    let ports = r#"{"spec":{"template":{"spec":{"containers":[{"name":"web","ports":[{"containerPort":8080,"hostPort":18080}]}]}}}}"#;
    cluster.kubectl(&["patch", "deployment/edge", "-p", ports]);
    cluster.kubectl(&["rollout", "status", "deployment/edge", "--timeout=180s"]);
    let outside = crate::harness::Sandbox::bare("outside", &[]);
    let other = outside.host("server-1");
    assert!(other.await_page(&format!("http://{node}:18080")).starts_with("edge-"));

    let listener = other.spawn(&[busybox_program(), "httpd", "-f", "-vv", "-p", "8081", "-h", "/etc"]);
    eventually("the other host", PATIENCE, || {
        cluster.try_exec("edge", &format!("timeout 5 wget -qO- http://{}:8081/hostname", other.address()))
    });
    listener.await_output(&format!("{node}]"));
}

#[test]
fn an_archive_in_the_images_directory_is_imported_and_pinned_and_a_bad_one_named() {
    let host = shared().host("server-1");
    let archive = busybox_image().display();
    host.sh(&format!(
        "cd /var/lib/coracle/agent; mkdir -p images /run/image; head -c 99999 '{archive}' >cut.tar; mv cut.tar images/
         tar -C /run/image -xf '{archive}'; sed -i s/busybox/dropped/ /run/image/manifest.json
         tar -C /run/image -czf dropped.tar.gz manifest.json config.json layer.tar; mv dropped.tar.gz images/"
    ));
    eventually("the pinned image", PATIENCE, || {
        holds(&host.sh("coracle ctr images list name==test.local/dropped:1"), "io.cri-containerd.pinned=pinned")
    });
    host.await_word("images/cut.tar was not imported");
    host.sh("rm /var/lib/coracle/agent/images/cut.tar");
}

#[test]
fn a_static_pod_runs_from_the_manifests_directory() {
    let cluster = shared();
    let pod = format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: fixed}}\nspec: {{containers: [{{name: c, image: '{BUSYBOX}', command: [sleep, '999']}}]}}"
    );
    cluster.host("server-1").write("/var/lib/coracle/agent/pod-manifests/fixed.yaml", pod);
    eventually("the static pod", PATIENCE, || holds(&cluster.try_kubectl(&["get", "pod/fixed-server-1"])?, "Running"));
}
