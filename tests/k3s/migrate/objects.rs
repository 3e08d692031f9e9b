//! What a k3s cluster holds: its packaged components under their real names, and a user's objects.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde_json::{Value, json};

use super::k3s::{DATA, VERSION};
use crate::harness::BUSYBOX;

pub const SYSTEM: &str = "kube-system";
pub const CHART: &str = "traefik-34.2.1+up34.2.0.tgz";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// `place` is `NAME` or `NAMESPACE/NAME`.
pub fn object(api_version: &str, kind: &str, place: &str, mut rest: Value) -> Value {
    let (namespace, name) = place.split_once('/').unwrap_or(("", place));
    (rest["apiVersion"], rest["kind"], rest["metadata"]["name"]) = (api_version.into(), kind.into(), name.into());
    if !namespace.is_empty() {
        rest["metadata"]["namespace"] = namespace.into();
    }
    rest
}

pub fn definition(group: &str, kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
    });
    object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &format!("{plural}.{group}"), json!({"spec": spec}))
}

fn workload(kind: &str, place: &str, labels: &Value, mut pod: Value) -> Value {
    pod["terminationGracePeriodSeconds"] = 0.into();
    let container = &mut pod["containers"][0];
    (container["name"], container["image"]) = ("main".into(), BUSYBOX.into());
    container["command"] = json!(["httpd", "-f", "-p", "8080", "-h", "/tmp"]);
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    object("apps/v1", kind, place, json!({"metadata": {"labels": labels}, "spec": spec}))
}

fn deployment(name: &str, app: &str) -> Value {
    workload("Deployment", &format!("{SYSTEM}/{name}"), &json!({"k8s-app": app}), json!({"containers": [{}]}))
}

fn account(name: &str) -> Value {
    object("v1", "ServiceAccount", &format!("{SYSTEM}/{name}"), json!({}))
}

fn role(name: &str) -> Value {
    object(RBAC, "ClusterRole", name, json!({"rules": [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}]}))
}

fn binding(name: &str, role: &str, user: &str) -> Value {
    let rest = json!({"roleRef": {"kind": "ClusterRole", "name": role}, "subjects": [{"kind": "User", "name": user}]});
    object(RBAC, "ClusterRoleBinding", name, rest)
}

fn system(kind: &str, name: &str, rest: Value) -> Value {
    object("v1", kind, &format!("{SYSTEM}/{name}"), rest)
}

/// Each file below `manifests`, with its objects.
pub fn manifests() -> Vec<(&'static str, Vec<Value>)> {
    let ports = json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53}]);
    let dns = json!({"spec": {"clusterIP": "10.43.0.10", "selector": {"k8s-app": "kube-dns"}, "ports": ports}});
    let class = json!({
        "metadata": {"annotations": {"defaultVolumeType": "local", "storageclass.kubernetes.io/is-default-class": "true"}},
        "provisioner": "rancher.io/local-path", "volumeBindingMode": "WaitForFirstConsumer", "reclaimPolicy": "Delete",
    });
    let paths =
        json!({"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": [format!("{DATA}/storage")]}]});
    let paths = json!({"data": {
        "config.json": paths.to_string(),
        "setup": "#!/bin/sh\nset -eu\nmkdir -m 0777 -p \"${VOL_DIR}\"\nchmod 700 \"${VOL_DIR}/..\"",
        "teardown": "#!/bin/sh\nset -eu\nrm -rf \"${VOL_DIR}\"",
    }});
    let metrics_api = json!({"spec": {
        "service": {"name": "metrics-server", "namespace": SYSTEM}, "group": "metrics.k8s.io", "version": "v1beta1",
        "insecureSkipTLSVerify": true, "groupPriorityMinimum": 100, "versionPriority": 100,
    }});
    let metrics_api = object("apiregistration.k8s.io/v1", "APIService", "v1beta1.metrics.k8s.io", metrics_api);
    let metrics = json!({"spec": {"selector": {"k8s-app": "metrics-server"}, "ports": [{"port": 443}]}});
    let chart = json!({"spec": {"chart": format!("https://%{{KUBERNETES_API}}%/static/charts/{CHART}")}});
    let (cloud, agent) = ("k3s-cloud-controller-manager", "system:k3s-controller");
    let coredns = vec![
        account("coredns"),
        role("system:coredns"),
        system("ConfigMap", "coredns", json!({"data": {"Corefile": ".:53 {}"}})),
        deployment("coredns", "kube-dns"),
        system("Service", "kube-dns", dns),
    ];
    let storage = vec![
        account("local-path-provisioner-service-account"),
        role("local-path-provisioner-role"),
        deployment("local-path-provisioner", "local-path-provisioner"),
        object("storage.k8s.io/v1", "StorageClass", "local-path", class),
        system("ConfigMap", "local-path-config", paths),
    ];
    vec![
        ("ccm.yaml", vec![role(cloud), binding(cloud, cloud, cloud)]),
        ("coredns.yaml", coredns),
        ("local-storage.yaml", storage),
        ("metrics-server/metrics-apiservice.yaml", vec![metrics_api]),
        ("metrics-server/metrics-server-deployment.yaml", vec![deployment("metrics-server", "metrics-server")]),
        ("metrics-server/metrics-server-service.yaml", vec![system("Service", "metrics-server", metrics)]),
        ("rolebindings.yaml", vec![role(agent), binding(agent, agent, agent)]),
        ("runtimes.yaml", vec![object("node.k8s.io/v1", "RuntimeClass", "nvidia", json!({"handler": "nvidia"}))]),
        ("traefik.yaml", vec![object("helm.cattle.io/v1", "HelmChart", "kube-system/traefik", chart)]),
    ]
}

/// A file's objects as k3s applies them, and its Addon.
pub fn applied(file: &str, mut objects: Vec<Value>) -> Vec<Value> {
    let (name, owner) = (file.rsplit('/').next().unwrap().trim_end_matches(".yaml"), "k3s.cattle.io/v1, Kind=Addon");
    let hash = hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("{owner}{name}{SYSTEM}").as_bytes()));
    let mut kinds = Vec::new();
    for object in &mut objects {
        let (version, kind) = (object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap());
        kinds.push(format!("{}{version}, Kind={kind}", if version == "v1" { "/" } else { "" }));
        object["metadata"]["labels"]["objectset.rio.cattle.io/hash"] = hash.clone().into();
        for (key, value) in [("id", ""), ("owner-gvk", owner), ("owner-name", name), ("owner-namespace", SYSTEM)] {
            object["metadata"]["annotations"][format!("objectset.rio.cattle.io/{key}")] = value.into();
        }
    }
    let addon = json!({
        "metadata": {"annotations": {"addon.k3s.cattle.io/gvks": kinds.join(";")}},
        "spec": {"source": format!("{DATA}/server/manifests/{file}"), "checksum": "0".repeat(64)},
    });
    objects.push(object("k3s.cattle.io/v1", "Addon", &format!("{SYSTEM}/{name}"), addon));
    objects
}

pub fn node(name: &str, number: usize, address: &str) -> Value {
    let rest = json!({
        "metadata": {"labels": {"kubernetes.io/hostname": name}},
        "spec": {"providerID": format!("k3s://{name}"), "podCIDR": format!("10.42.{number}.0/24")},
        "status": {"nodeInfo": {"kubeletVersion": VERSION}, "addresses": [{"type": "InternalIP", "address": address}]},
    });
    object("v1", "Node", name, rest)
}

/// A page on a local volume behind a load balancer, and a second claim and Service to delete.
pub fn shop() -> Vec<Value> {
    let labels = json!({"app": "shop"});
    let pod = json!({
        "containers": [{"volumeMounts": [{"name": "data", "mountPath": "/tmp"}]}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    });
    let mut objects = vec![workload("Deployment", "shop/shop", &labels, pod)];
    for (name, port) in [("data", 80), ("spare", 81)] {
        let claim = json!({"spec": {
            "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}},
            "storageClassName": "local-path", "volumeName": format!("pvc-{name}"),
        }});
        objects.push(object("v1", "PersistentVolumeClaim", &format!("shop/{name}"), claim));
        let service = json!({
            "metadata": {"finalizers": ["service.kubernetes.io/load-balancer-cleanup"]},
            "spec": {"type": "LoadBalancer", "selector": labels, "ports": [{"port": port, "targetPort": 8080}]},
        });
        objects.push(object("v1", "Service", &format!("shop/{name}"), service));
    }
    let labels = json!({
        "app": "svclb-data-0a1b2c3d",
        "svccontroller.k3s.cattle.io/svcname": "data", "svccontroller.k3s.cattle.io/svcnamespace": "shop",
    });
    let pod =
        json!({"serviceAccountName": "svclb", "containers": [{"ports": [{"containerPort": 80, "hostPort": 80}]}]});
    objects.extend([account("svclb"), workload("DaemonSet", "kube-system/svclb-data-0a1b2c3d", &labels, pod)]);
    objects.push(system("ConfigMap", "coredns-custom", json!({"data": {"log.override": "log"}})));
    objects.push(object("v1", "ServiceAccount", "shop/robot", json!({})));
    objects
}

/// The pod that k3s's controller manager has made of it.
pub fn pod_of(set: &Value, node: &str) -> Value {
    let (mut pod, about) = (set["spec"]["template"].clone(), &set["metadata"]);
    pod["spec"]["nodeName"] = node.into();
    pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": about["name"], "uid": about["uid"], "controller": true}]);
    object("v1", "Pod", "kube-system/svclb-data-0a1b2c3d-x7k2p", pod)
}

pub fn volume_path(claim: &str) -> String {
    format!("{DATA}/storage/pvc-{claim}_shop_{claim}")
}

pub fn volume(claim: &Value, node: &str) -> Value {
    let name = claim["metadata"]["name"].as_str().unwrap();
    let place = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
    let rest = json!({
        "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": "rancher.io/local-path"}},
        "spec": {
            "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "local": {"path": volume_path(name)},
            "persistentVolumeReclaimPolicy": "Delete", "storageClassName": "local-path",
            "claimRef": {"kind": "PersistentVolumeClaim", "namespace": "shop", "name": name, "uid": claim["metadata"]["uid"]},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [place]}]}},
        },
    });
    object("v1", "PersistentVolume", &format!("pvc-{name}"), rest)
}

/// The path of a collection in the namespace `bulk`, and its object of that number.
pub fn bulk(number: usize) -> (&'static str, Value) {
    let (name, text) = (format!("n{number}"), format!("secret-text-{number}"));
    let subject = json!({"kind": "ConfigMap", "namespace": "bulk", "name": "n0"});
    let (path, version, kind, rest) = match number % 5 {
        0 => ("api/v1/namespaces/bulk/configmaps", "v1", "ConfigMap", json!({"data": {"text": "x".repeat(number)}})),
        1 => ("api/v1/namespaces/bulk/secrets", "v1", "Secret", json!({"stringData": {"text": text}})),
        2 => (
            "apis/example.test/v1/namespaces/bulk/widgets",
            "example.test/v1",
            "Widget",
            json!({"spec": {"size": number}}),
        ),
        3 => {
            let path = "apis/coordination.k8s.io/v1/namespaces/bulk/leases";
            (path, "coordination.k8s.io/v1", "Lease", json!({"spec": {"holderIdentity": name}}))
        }
        _ => ("api/v1/namespaces/bulk/events", "v1", "Event", json!({"involvedObject": subject, "message": name})),
    };
    (path, object(version, kind, &name, rest))
}
