package main

import (
	"bufio"
	"fmt"
	"log"
	"math"
	"net/http"
	"net/netip"
	"sync/atomic"
	"time"

	"coracle.test/drivers/rig"
)

const (
	// A kubelet's.
	leaseInterval, statusInterval = 10 * time.Second, 5 * time.Minute
	// The balancer's.
	probeInterval, probePatience = 3 * time.Second, 3500 * time.Millisecond
	slicesPath                   = "/apis/discovery.k8s.io/v1/endpointslices"
)

var (
	runningPods, lateProbes atomic.Int64
	// What all nodes have been sent of every Node and of every EndpointSlice.
	nodeBytes, sliceBytes atomic.Int64
)

type node struct {
	number  int
	name    string
	address netip.Addr
	// As its own watch last showed it.
	seen atomic.Pointer[object]
}

func newNode(number int) *node {
	address := netip.AddrFrom4([4]byte{10, 200, byte(number / 250), byte(number%250 + 1)})
	return &node{number: number, name: fmt.Sprintf("node-%04d", number), address: address}
}

// Returns once the node can take pods. It then lives as long as the driver.
func (n *node) join() {
	own, path := n.enrol(), nodesPath+"/"+n.name
	kubelet, agent := connect(rig.Trusting(rig.Keys, own.kubelet)), connect(rig.Trusting(rig.Keys, own.kubelet))
	n.openTunnel(own)
	go n.probe(own)
	go askStanding(agent, own)
	n.watchAsAgent(agent, own)
	n.watchAsKubelet(kubelet)

	uid := decode[object](kubelet.send("POST", nodesPath, n.registration())).Metadata.UID
	lease := decode[object](kubelet.send("POST", leasesPath, n.lease(uid, "")))
	go n.every(leaseInterval, func() {
		lease = decode[object](kubelet.send("PUT", leasesPath+"/"+n.name, n.lease(uid, lease.Metadata.ResourceVersion)))
	})
	go askWork(agent, "volumes")
	go askWork(agent, "ingress")
	agent.send("PATCH", path, n.agentAnnotations())
	n.await("has no pod range", func(seen object) bool { return seen.Spec.PodCIDR.IsValid() })
	agent.send("PATCH", path, n.overlayAnnotations())
	report := func() { kubelet.send("PATCH", path+"/status", `{"status": {"conditions": `+conditions("True")+`}}`) }
	report()
	go n.every(statusInterval, report)
	n.await("takes no pods", object.takesPods)
}

func (n *node) await(otherwise string, holds func(object) bool) {
	rig.Await(limit, func() error {
		if seen := n.seen.Load(); seen == nil || !holds(*seen) {
			return fmt.Errorf("%s %s: %+v", n.name, otherwise, seen)
		}
		return nil
	})
}

// The golden ratio spreads any number of nodes evenly over the interval, so a short window sees its fair share.
func (n *node) every(interval time.Duration, act func()) {
	_, phase := math.Modf(float64(n.number) * math.Phi)
	for {
		time.Sleep(interval - (time.Since(started)+time.Duration(phase*float64(interval)))%interval)
		act()
	}
}

func (n *node) watchAsKubelet(kubelet client) {
	go kubelet.watch(nodesPath, "fieldSelector=metadata.name="+n.name, ignore)
	go kubelet.watch("/api/v1/services", "fieldSelector=spec.clusterIP!=None", ignore)
	go kubelet.watch("/apis/storage.k8s.io/v1/csidrivers", "", ignore)
	go kubelet.watch("/apis/node.k8s.io/v1/runtimeclasses", "", ignore)
	isStarted := map[string]bool{}
	var last netip.Addr
	go kubelet.watch("/api/v1/pods", "fieldSelector=spec.nodeName="+n.name, func(text []byte) {
		name := decode[event](text).Object.Metadata.Name
		if isStarted[name] {
			return
		}
		if !last.IsValid() {
			// The bridge's.
			last = n.seen.Load().Spec.PodCIDR.Addr().Next()
		}
		isStarted[name], last = true, last.Next()
		kubelet.send("PATCH", podsPath+"/"+name+"/status", n.runningStatus(last))
		runningPods.Add(1)
	})
}

func (n *node) watchAsAgent(agent client, own papers) {
	proxy, controller := connect(rig.Trusting(rig.Keys, own.proxy)), connect(rig.Trusting(rig.Keys, own.controller))
	go agent.watch(nodesPath, "fieldSelector=metadata.name="+n.name, func(text []byte) {
		seen := decode[event](text).Object
		if before := n.seen.Swap(&seen); before != nil && before.takesPods() && !seen.isReady() {
			complain("%s is no longer Ready", n.name)
		}
	})
	go proxy.watch("/api/v1/services", "", ignore)
	if *watchesAll {
		go readDigest(proxy)
		go proxy.watch(slicesPath, "labelSelector=kubernetes.io/service-name", func(text []byte) { sliceBytes.Add(int64(len(text))) })
	}
	go controller.watch("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", "labelSelector=kubernetes.io/service-name=kubernetes", ignore)
	go controller.watch("/apis/networking.k8s.io/v1/networkpolicies", "", ignore)
	go controller.watch("/api/v1/namespaces/kube-system/configmaps", "fieldSelector=metadata.name=coredns-custom", ignore)
}

// The server ends this answer after an hour.
func readDigest(proxy client) {
	for ; ; time.Sleep(time.Second) {
		response := proxy.open("GET", "/v1-coracle/nodes", "")
		lines := bufio.NewScanner(response.Body)
		lines.Buffer(nil, 4<<20)
		for lines.Scan() {
			nodeBytes.Add(int64(len(lines.Bytes())))
		}
		response.Body.Close()
		watchesCut.Add(1)
	}
}

// As the balancer does, on a connection of its own.
func (n *node) probe(own papers) {
	balancer := connect(rig.Trusting(rig.Keys, own.kubelet))
	balancer.transport.ForceAttemptHTTP2 = false
	n.every(probeInterval, func() {
		began := time.Now()
		response := rig.Must(balancer.transport.RoundTrip(rig.Must(http.NewRequest("GET", "https://"+rig.Gateway+"/readyz", nil))))
		discard(response)
		if response.StatusCode != http.StatusOK || time.Since(began) > probePatience {
			lateProbes.Add(1)
		}
	})
}

// The server holds this request for an hour, unless the certificates go out of date.
func askStanding(agent client, own papers) {
	leaves := ""
	for _, leaf := range [][]byte{own.kubelet.Certificate[0], own.proxy.Certificate[0], own.controller.Certificate[0]} {
		leaves += string(armour("CERTIFICATE", leaf))
	}
	for {
		reply := agent.send("POST", "/v1-k3s/cert/standing", fmt.Sprintf(`{"authorities": %q, "leaves": %q}`, own.authorities, leaves))
		if decode[struct{ Outdated bool }](reply).Outdated {
			log.Fatal("the server takes a new node's certificates for outdated")
		}
	}
}

// The server holds each request until the work has another tag.
func askWork(agent client, part string) {
	for ; ; time.Sleep(50 * time.Millisecond) {
		response := agent.open("GET", "/v1-coracle/node/"+part, "")
		discard(response)
		if tag := response.Header.Get("ETag"); tag != "" {
			agent = agent.with("If-None-Match", tag)
		}
	}
}
