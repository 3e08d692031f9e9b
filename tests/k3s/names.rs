//! The binary under k3s's names, and a node at the paths that k3s's charts are given.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::harness::{BUSYBOX, CORACLE, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually};

/// Each subcommand of k3s, with every flag that k3s gives it.
const SUBCOMMANDS: &[(&str, &str)] = &[
    ("token create", "--data-dir /d --kubeconfig /k --description x --ttl 0 --usages signing --usages authentication"),
    ("token create", "--groups system:bootstrappers:a --groups system:bootstrappers:b -d /d"),
    ("token delete", "--data-dir /d --kubeconfig /k abcdef"),
    ("token generate", "--data-dir /d --kubeconfig /k"),
    ("token list", "--data-dir /d --kubeconfig /k --output text"),
    ("token list", "-o json"),
    ("token list", "-o yaml"),
    ("token rotate", "--data-dir /d --kubeconfig /k --server https://a --token a --new-token b"),
    ("certificate check", "--service admin,api-server,controller-manager,scheduler,supervisor --output text"),
    ("certificate check", "-s k3s-controller -s k3s-server,cloud-controller,etcd,auth-proxy,kubelet -o table"),
    ("certificate check", "-o json"),
    ("certificate check", "-o yaml"),
    ("certificate rotate", "--service kube-proxy -s admin"),
    ("certificate rotate-ca", "--path /p --force --server https://a"),
    ("secrets-encrypt status", "SERVER --output json"),
    ("secrets-encrypt status", "-o text"),
    ("secrets-encrypt enable", "SERVER"),
    ("secrets-encrypt disable", "SERVER"),
    ("secrets-encrypt prepare", "SERVER --force"),
    ("secrets-encrypt rotate", "SERVER -f"),
    ("secrets-encrypt reencrypt", "SERVER --force --skip"),
    ("secrets-encrypt rotate-keys", "SERVER"),
    ("etcd-snapshot save", "SNAPSHOTS"),
    ("etcd-snapshot delete", "SNAPSHOTS one two"),
    ("etcd-snapshot prune", "SNAPSHOTS"),
    ("etcd-snapshot list", "SNAPSHOTS --output json"),
    ("etcd-snapshot ls", "-o yaml -s https://a -t a"),
    ("etcd-snapshot l", "-o table"),
];
const SERVER: &str = "--data-dir /d --token a --server https://a";
const SNAPSHOTS: &str = "--name a --etcd-snapshot-name a --dir /d --etcd-snapshot-dir /d --snapshot-compress \
    --etcd-snapshot-compress --snapshot-retention 1 --etcd-snapshot-retention 1 --etcd-server https://a --etcd-token a";
const S3: &str = "s3 s3-endpoint=a s3-endpoint-ca=a s3-skip-ssl-verify s3-access-key=a s3-secret-key=a \
    s3-session-token=a s3-bucket=a s3-bucket-lookup-type=dns s3-region=a s3-folder=a s3-retention=1 s3-proxy=a \
    s3-config-secret=a s3-insecure s3-timeout=1m";

fn k3s(line: &str) -> Result<String, String> {
    let output = Command::new(CORACLE).arg0("k3s").args(line.split_whitespace()).env_clear().output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn every_subcommand_of_k3s_takes_its_flags() {
    let s3: String = S3.split_whitespace().map(|flag| format!(" --{flag} --etcd-{flag}")).collect();
    for (command, flags) in SUBCOMMANDS {
        let flags = flags.replace("SERVER", SERVER).replace("SNAPSHOTS", &format!("{SNAPSHOTS}{s3}"));
        // Help is reached only past the flags before it, and does nothing.
        k3s(&format!("{command} {flags} --help")).unwrap_or_else(|error| panic!("{command}: {error}"));
        k3s(&format!("{command} {flags} --unheard-of --help")).unwrap_err();
    }
    k3s("token list -o xml --help").unwrap_err();
    assert_mentions(&k3s("token create --help").unwrap(), &["[default: 24h]", "[default: signing,authentication]"]);
}

#[test]
fn scripts_can_read_the_version_and_put_flags_before_the_command() {
    for flag in ["--version", "-version", "-v"] {
        let start = format!("k3s version v{}+k3s0 (", coracle_components::KUBERNETES_VERSION);
        assert!(k3s(flag).unwrap().starts_with(&start), "{flag}");
    }
    let shown = k3s("--debug -d /srv/k3s config show server --config /dev/null -o json").unwrap();
    let shown: serde_json::Value = serde_json::from_str(&shown).unwrap();
    assert_eq!((&shown["data-dir"]["value"], &shown["debug"]["value"]), (&"/srv/k3s".into(), &true.into()));
    assert_mentions(&k3s("completion bash").unwrap(), &["_k3s()"]);
}

/// As the charts of Multus and Istio do, it brings a plugin and a configuration that calls it.
const INSTALLER: &str = r#"
apiVersion: v1
kind: Pod
metadata: {name: installer}
spec:
  restartPolicy: Never
  volumes:
  - {name: old, hostPath: {type: Directory, path: /var/lib/rancher/k3s/data/current/bin/}}
  - {name: new, hostPath: {type: Directory, path: /var/lib/rancher/k3s/data/cni}}
  - {name: conf, hostPath: {type: Directory, path: /var/lib/rancher/k3s/agent/etc/cni/net.d}}
  - {name: socket, hostPath: {type: Socket, path: /run/k3s/containerd/containerd.sock}}
  - {name: drivers, hostPath: {type: Directory, path: /var/lib/kubelet/plugins_registry}}
  containers:
  - name: installer
    image: IMAGE
    volumeMounts:
    - {name: old, mountPath: /old}
    - {name: new, mountPath: /new}
    - {name: conf, mountPath: /conf}
    - {name: socket, mountPath: /socket}
    - {name: drivers, mountPath: /drivers}
    command:
    - sh
    - -ec
    - |
      printf '#!/bin/sh\necho "$CNI_COMMAND $CNI_ARGS" >>/var/lib/calls\nexec "$CNI_PATH/bandwidth"\n' >/old/mine
      chmod +x /new/mine
      sed 's/"type": "bandwidth"/"type": "mine"/' /conf/10-flannel.conflist >/conf/draft
      mv /conf/draft /conf/00-mine.conflist
"#;

#[test]
fn scripts_and_charts_for_k3s_find_their_programs_and_paths() {
    let sandbox = Sandbox::bare("names", &[]);
    let host = sandbox.host("server-1");
    // A host shares /usr/local with the machine.
    host.sh("mkdir /var/lib/bin /var/lib/theirs && mount --bind /var/lib/bin /usr/local/bin");
    host.write("/var/lib/theirs/crictl", "#!/bin/sh\necho \"$@\"; cat \"$CRI_CONFIG_FILE\"\n");
    host.sh("chmod +x /var/lib/theirs/crictl");
    let said = host.run(&["env", "PATH=/usr/local/bin:/var/lib/theirs", CORACLE, "install", "links"]);
    assert_mentions(&said, &["Left out crictl", "Linked /usr/local/bin/kubectl"]);
    assert_eq!(host.sh("ls /usr/local/bin"), "ctr\nk3s\nkubectl\n");

    let flags = ["--write-kubeconfig-name=no: 1", "--system-default-registry=mirror.test", "--servicelb-namespace=lb"];
    host.start_with(&[&["--"], &flags[..]].concat());
    assert_mentions(&host.logs(), &["--servicelb-namespace is not needed"]);
    let linked =
        |line: &str| host.try_sh(&format!("unset KUBECONFIG; PATH=/usr/local/bin:/var/lib/theirs:/bin; {line}"));
    for kubectl in ["kubectl", "k3s kubectl"] {
        assert_eq!(linked(&format!("{kubectl} get nodes -o name")).unwrap(), "node/server-1\n");
    }
    let names = "kubectl config view -o 'jsonpath={.current-context}/{.clusters[*].name}/{.users[*].name}'";
    assert_eq!(linked(names).unwrap(), "no: 1/no: 1/no: 1");
    assert_mentions(
        &linked("k3s crictl ps -- -a").unwrap(),
        &["ps -- -a\n", "unix:///run/k3s/containerd/containerd.sock"],
    );
    host.sh(&format!("cp {} /var/lib/coracle/agent/images/busybox.tar", busybox_image().display()));
    eventually("the image's further name", PATIENCE, || linked("ctr images ls -q | grep -x mirror.test/busybox:1"));

    eventually("the default account", PATIENCE, || sandbox.try_apply(&INSTALLER.replace("IMAGE", BUSYBOX)));
    sandbox.kubectl(&["wait", "pod/installer", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=180s"]);

    // To the node, an upgrade is its programs in another place.
    host.stop();
    host.sh("cp -rH $CORACLE_COMPONENTS_DIR /var/lib/newer; rm -r /var/lib/newer/cni; cp -rL $CORACLE_COMPONENTS_DIR/cni /var/lib/newer");
    host.start_with(&["--", "--components-dir=/var/lib/newer"]);
    assert_eq!(host.sh("realpath /var/lib/rancher/k3s/data/cni/bridge"), "/var/lib/newer/cni/bridge\n");
    sandbox.deploy_web("later", "");
    host.sh("grep '^ADD.*K8S_POD_NAME=later' /var/lib/calls");

    host.sh("rm /usr/local/bin/ctr; echo theirs >/usr/local/bin/ctr; coracle uninstall --grace-period 0s");
    assert_eq!(host.sh("ls /usr/local/bin; test ! -e /var/lib/rancher; test ! -e /var/lib/coracle/data"), "ctr\n");
}
