package main

import (
	"fmt"
	"log"
	"net/netip"
	"os/exec"
	"strings"
	"sync/atomic"
	"time"

	"coracle.test/drivers/rig"
)

var hasFailed atomic.Bool

// Fails the run at its end, so that the figures still show what happened.
func complain(format string, values ...any) {
	log.Printf(format, values...)
	hasFailed.Store(true)
}

func list(admin client, path string) []object {
	return decode[struct{ Items []object }](admin.send("GET", path, "")).Items
}

// Asks the server, and takes no simulated node's word.
func check(admin client, nodes []*node) {
	ranges, owners := map[string]netip.Prefix{}, map[netip.Prefix]string{}
	for _, found := range list(admin, nodesPath) {
		name, own := found.Metadata.Name, found.Spec.PodCIDR
		if !found.takesPods() {
			complain("%s takes no pods: %+v", name, found)
		} else if other, isTaken := owners[own]; isTaken {
			complain("%s and %s both have %s", name, other, own)
		}
		ranges[name], owners[own] = own, name
	}
	if len(ranges) != len(nodes)+1 {
		complain("there are %d Nodes, not the server's and %d more", len(ranges), len(nodes))
	}

	isRenewed, running := map[string]bool{}, map[string]int{}
	asked := time.Now()
	for _, lease := range list(admin, leasesPath) {
		isRenewed[lease.Metadata.Name] = asked.Sub(lease.Spec.RenewTime) < 2*leaseInterval
	}
	for _, pod := range list(admin, podsPath) {
		if pod.Status.Phase == "Running" && ranges[pod.Spec.NodeName].Contains(pod.Status.PodIP) {
			running[pod.Spec.NodeName]++
		}
	}
	routes := "\n" + string(rig.Must(exec.Command("ip", "route").Output()))
	rig.Each(len(nodes), workers, func(number int) {
		name := nodes[number].name
		if !isRenewed[name] {
			complain("%s has not renewed its Lease", name)
		}
		if running[name] != *podsEach {
			complain("%s runs %d pods, not %d", name, running[name], *podsEach)
		}
		if !strings.Contains(routes, fmt.Sprintf("\n%s via ", ranges[name])) {
			complain("the server's overlay has no route to the pods of %s", name)
		}
		if answer := string(admin.send("GET", nodesPath+"/"+name+"/proxy/healthz", "")); answer != name {
			complain("through the tunnel of %s came %q", name, answer)
		}
	})
}
