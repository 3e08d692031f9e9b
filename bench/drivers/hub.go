// With -member, sends the same requests to a member by each route, from a host of its hub.
package main

import (
	"flag"
	"fmt"
	"log"

	"coracle.test/drivers/rig"
)

var (
	member     = flag.String("member", "", "the URL of a member that the hub knows as direct and as tunnelled")
	memberKeys = flag.String("member-keys", "", "a directory with the member's CA and admin certificate")
	proxy      = flag.String("proxy", "", "the URL of a kubectl proxy for the member")
)

func compareRoutes() {
	if *memberKeys == "" || *proxy == "" || *rounds <= 0 {
		log.Fatal("-member needs -member-keys, -proxy and a positive -rounds")
	}
	routes := []struct {
		name    string
		clients []client
	}{
		{"member", connect(*member, *memberKeys+"/", 1)},
		{"kubectl proxy", connect(*proxy, rig.Keys, 1)},
		{"hub, direct", connect("https://127.0.0.1:6443/clusters/direct", rig.Keys, 1)},
		{"hub, tunnelled", connect("https://127.0.0.1:6443/clusters/tunnelled", rig.Keys, 1)},
	}
	routes[0].clients[0].fill()

	fmt.Println("Times are in µs. The ratios are of medians; the hub's targets are 1.5 to the member and under 1 to the proxy.")
	fmt.Printf("%-10s %-15s %8s %8s %8s %10s %9s\n", "request", "route", "count", "median", "p99", "to member", "to proxy")
	for _, load := range []struct{ name, path string }{{"get 1 KiB", configMaps + "/c0"}, {"list 100", configMaps}} {
		request := func(c client) { c.send("GET", load.path, "", "") }
		var warmUp tally
		for _, route := range routes {
			warmUp.runBlock(route.clients, request)
		}
		tallies := make([]tally, len(routes))
		for round := range *rounds {
			for turn := range routes {
				side := (round + turn) % len(routes) // Each route is first as often.
				tallies[side].runBlock(routes[side].clients, request)
			}
		}
		for side, route := range routes {
			t := &tallies[side]
			median := t.percentile(50)
			fmt.Printf("%-10s %-15s %8d %8.0f %8.0f %10.2f %9.2f\n", load.name, route.name, len(t.latencies),
				median, t.percentile(99), median/tallies[0].percentile(50), median/tallies[1].percentile(50))
		}
	}
}
