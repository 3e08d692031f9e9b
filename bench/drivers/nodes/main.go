// Joins simulated nodes to the server on this host, gives them pods, and prints what they cost it at each size.
package main

import (
	"flag"
	"fmt"
	"log"
	"time"

	"coracle.test/drivers/rig"
)

const (
	workers = 16
	limit   = 10 * time.Minute
	// A /14 has 1,024 ranges, and the server takes one.
	mostNodes = 1023
	mostPods  = 110
)

var (
	small      = flag.Int("small", 50, "nodes at the first size")
	large      = flag.Int("large", 500, "nodes at the second size")
	podsEach   = flag.Int("pods", 20, "pods on each node")
	atOnce     = flag.Int("at-once", 32, "nodes that join at the same time")
	window     = flag.Duration("window", time.Minute, "how long each size is measured at rest")
	watchesAll = flag.Bool("watch-all", true, "each node follows all Nodes and EndpointSlices, as an agent does")
	programs   = []program{{name: "coracle"}, {name: "kube-apiserver"}, {name: "kube-controller-manager"}, {name: "kube-scheduler"}}

	started           = time.Now()
	kubernetesVersion string

	growing = newTable("Growing")
	resting = newTable("At rest")
	latency = newTable("API through the gateway, ms")
	strain  = newTable("Signs of strain, since the size before")
)

func main() {
	for at := range programs {
		flag.IntVar(&programs[at].pid, programs[at].name, 0, "its process")
	}
	flag.Parse()
	if *small < 1 || *large <= *small || *large > mostNodes || *podsEach < 1 || *podsEach > mostPods || *atOnce < 1 || *window <= 0 {
		log.Fatalf("give 0 < -small < -large <= %d, 0 < -pods <= %d, and a positive -at-once and -window", mostNodes, mostPods)
	}
	admin := connect(rig.Admin(rig.Keys))
	kubernetesVersion = decode[struct{ GitVersion string }](admin.send("GET", "/version", "")).GitVersion
	makeSample(admin)

	var nodes []*node
	for _, size := range []int{0, *small, *large} {
		before := len(nodes)
		for len(nodes) < size {
			nodes = append(nodes, newNode(len(nodes)))
		}
		if size > 0 {
			grow(admin, nodes[before:])
		}
		// Before the lists, which swell the memory.
		measureRest()
		measureLatency(admin)
		check(admin, nodes)
		strain.add("requests told to try again", float64(turnedAway.Swap(0)))
		strain.add("watches that the server ended", float64(watchesCut.Swap(0)))
		strain.add("health checks that failed or were late", float64(lateProbes.Swap(0)))
		log.Printf("measured %d nodes with %d pods", size, runningPods.Load())
	}

	sizes := []string{"0 nodes", fmt.Sprint(*small, " nodes"), fmt.Sprint(*large, " nodes")}
	steps := []string{fmt.Sprint("0 to ", *small), fmt.Sprint(*small, " to ", *large)}
	growing.print(steps)
	resting.print(sizes)
	latency.print(sizes)
	strain.print(sizes)
	printGrowth(steps)
	if hasFailed.Load() {
		log.Fatal("the cluster was not as these figures claim; see the messages above them")
	}
}

func grow(admin client, nodes []*node) {
	count, pods := float64(len(nodes)), len(nodes)**podsEach
	took := make([]time.Duration, len(nodes))
	joins := spend(func() {
		rig.Each(len(nodes), *atOnce, func(number int) {
			began := time.Now()
			nodes[number].join()
			took[number] = time.Since(began)
			if (number+1)%100 == 0 {
				log.Printf("%d of %d nodes have joined", number+1, len(nodes))
			}
		})
	})
	log.Printf("%d nodes joined in %.0f s", len(nodes), joins.seconds)
	growing.add("joins a second", count/joins.seconds)
	growing.add("seconds from first request to Ready: p50", percentile(took, 50).Seconds())
	growing.add("seconds from first request to Ready: p99", percentile(took, 99).Seconds())
	growing.add("KiB of Nodes sent to nodes, a join", joins.nodeBytes/1024/count)
	growing.add("KiB of EndpointSlices sent to nodes, a join", joins.sliceBytes/1024/count)

	wanted := runningPods.Load() + int64(pods)
	starts := spend(func() {
		rig.Each(pods, workers, func(number int) {
			admin.send("POST", podsPath, nodes[number%len(nodes)].pod(number/len(nodes)))
		})
		rig.Await(limit, func() error {
			if found := runningPods.Load(); found != wanted {
				return fmt.Errorf("%d pods run, not %d", found, wanted)
			}
			return nil
		})
	})
	log.Printf("%d pods ran in %.0f s", pods, starts.seconds)
	growing.add("pods made and Running, a second", float64(pods)/starts.seconds)
	for at, program := range programs[:2] {
		growing.add(program.name+": CPU ms a join", joins.cpuSeconds[at]*1000/count)
		growing.add(program.name+": CPU ms a pod", starts.cpuSeconds[at]*1000/float64(pods))
	}
}

func measureRest() {
	time.Sleep(*window / 3)
	rest := spend(func() { time.Sleep(*window) })
	for at, program := range programs {
		resting.add(program.name+": anonymous MiB", program.sum(mebibytes))
		resting.add(program.name+": millicores", rest.cpuSeconds[at]*1000/rest.seconds)
	}
	resting.add("coracle: descriptors", programs[0].sum(descriptors))
	resting.add("KiB of Nodes sent to nodes, a second", rest.nodeBytes/1024/rest.seconds)
}

// The cost of one more node is the stricter test: in the whole, the cost of an empty server hides growth.
func printGrowth(steps []string) {
	marginal, whole := newTable("At rest, each further node with its pods"), newTable("At rest, the whole as a multiple")
	whole.add("nodes", float64(*large)/float64(*small))
	for _, name := range resting.names {
		values := resting.values[name]
		first, second := (values[1]-values[0])/float64(*small), (values[2]-values[1])/float64(*large-*small)
		for _, value := range []float64{first, second, second / first} {
			marginal.add(name, value)
		}
		whole.add(name, values[2]/values[1])
	}
	marginal.print([]string{steps[0], steps[1], "ratio"})
	whole.print(steps[1:])
}
