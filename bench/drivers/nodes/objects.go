package main

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"
)

const (
	nodesPath  = "/api/v1/nodes"
	podsPath   = "/api/v1/namespaces/default/pods"
	leasesPath = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
	// A Node lists its images, and they are much of its size.
	images = 10
)

type condition struct{ Type, Status string }

// What is read of a Node, a Pod or a Lease.
type object struct {
	Metadata struct{ Name, UID, ResourceVersion string }
	Spec     struct {
		PodCIDR   netip.Prefix
		Taints    []struct{ Key string }
		NodeName  string
		RenewTime time.Time
	}
	Status struct {
		Phase      string
		PodIP      netip.Addr
		Conditions []condition
	}
}

type event struct{ Object object }

func (o object) isReady() bool {
	return slices.Contains(o.Status.Conditions, condition{"Ready", "True"})
}

func (o object) takesPods() bool {
	return o.isReady() && len(o.Spec.Taints) == 0 && o.Spec.PodCIDR.IsValid()
}

func now() string { return time.Now().UTC().Format(time.RFC3339) }

func digest(parts ...any) string { return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, parts...))) }

func (n *node) registration() string {
	var held []string
	for number := range images {
		held = append(held, fmt.Sprintf(
			`{"names": ["lab.test/app-%d@sha256:%s", "lab.test/app-%[1]d:1"], "sizeBytes": 50000000}`, number, digest(number)))
	}
	return fmt.Sprintf(`{
		"metadata": {"name": %[1]q,
			"labels": {"kubernetes.io/hostname": %[1]q, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"},
			"annotations": {"alpha.kubernetes.io/provided-node-ip": %[2]q,
				"volumes.kubernetes.io/controller-managed-attach-detach": "true"}},
		"spec": {"taints": [{"key": "node.cloudprovider.kubernetes.io/uninitialized", "value": "true", "effect": "NoSchedule"}]},
		"status": {"capacity": %[3]s, "allocatable": %[3]s, "conditions": %[4]s, "images": [%[5]s],
			"daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
			"nodeInfo": {"machineID": "%.32[6]s", "systemUUID": "%.36[6]s", "bootID": "%.36[6]s", "kernelVersion": "6.12.0",
				"osImage": "Simulated", "containerRuntimeVersion": "containerd://1.7.0", "kubeletVersion": %[7]q,
				"operatingSystem": "linux", "architecture": "amd64"}}}`,
		n.name, n.address, `{"cpu": "4", "memory": "8Gi", "ephemeral-storage": "100Gi", "pods": "110"}`,
		conditions("False"), strings.Join(held, ","), digest(n.name), kubernetesVersion)
}

func conditions(ready string) string {
	var all []string
	for _, each := range []condition{{"MemoryPressure", "False"}, {"DiskPressure", "False"}, {"PIDPressure", "False"}, {"Ready", ready}} {
		all = append(all, fmt.Sprintf(`{"type": %q, "status": %q, "lastHeartbeatTime": %q, "reason": "Simulated",
			"message": "no kubelet runs on this node"}`, each.Type, each.Status, now()))
	}
	return "[" + strings.Join(all, ",") + "]"
}

func (n *node) agentAnnotations() string {
	return fmt.Sprintf(`{"metadata": {"annotations": {
		"k3s.io/hostname": %q, "k3s.io/internal-ip": %q, "coracle.io/serves-dns": "true"}}}`, n.name, n.address)
}

func (n *node) overlayAnnotations() string {
	return fmt.Sprintf(`{"metadata": {"annotations": {
		"flannel.alpha.coreos.com/kube-subnet-manager": "true",
		"flannel.alpha.coreos.com/backend-type": "vxlan",
		"flannel.alpha.coreos.com/backend-data": "{\"VNI\":1,\"VtepMAC\":\"02:00:00:00:%02x:%02x\"}",
		"flannel.alpha.coreos.com/public-ip": %q}}}`, n.number>>8, n.number&0xff, n.address)
}

func (n *node) lease(uid, version string) string {
	return fmt.Sprintf(`{
		"metadata": {"name": %[1]q, "resourceVersion": %[2]q,
			"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": %[1]q, "uid": %[3]q}]},
		"spec": {"holderIdentity": %[1]q, "leaseDurationSeconds": 40, "renewTime": %[4]q}}`,
		n.name, version, uid, time.Now().UTC().Format("2006-01-02T15:04:05.000000Z"))
}

func (n *node) pod(number int) string {
	return fmt.Sprintf(`{"metadata": {"name": "%[1]s-%[2]d", "labels": {"app": "app-%[2]d"}},
		"spec": {"nodeName": %[1]q, "containers": [{"name": "app", "image": "lab.test/app:1",
			"ports": [{"containerPort": 8080}], "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}}}]}}`, n.name, number)
}

func (n *node) runningStatus(address netip.Addr) string {
	var all []string
	for _, kind := range []string{"PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"} {
		all = append(all, fmt.Sprintf(`{"type": %q, "status": "True", "lastTransitionTime": %q}`, kind, now()))
	}
	return fmt.Sprintf(`{"status": {"phase": "Running", "startTime": %[1]q, "conditions": [%[2]s],
		"hostIP": %[3]q, "hostIPs": [{"ip": %[3]q}], "podIP": %[4]q, "podIPs": [{"ip": %[4]q}],
		"containerStatuses": [{"name": "app", "ready": true, "started": true, "state": {"running": {"startedAt": %[1]q}},
			"image": "lab.test/app:1", "imageID": "lab.test/app@sha256:%[5]s", "containerID": "containerd://%[5]s"}]}}`,
		now(), strings.Join(all, ","), n.address, address, digest(address))
}
