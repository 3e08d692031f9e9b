package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"coracle.test/drivers/rig"
)

const (
	apiserverAddress = "127.0.0.1:6444"
	configMapsPath   = "/api/v1/namespaces/default/configmaps"
	// Of each request, by each route. Time ends the sampling in between.
	fewestSamples, mostSamples = 5, 2000
)

// All processes that run one file.
type program struct {
	name string
	pid  int
}

func (p program) sum(of func(pid int) float64) (total float64) {
	file := rig.Must(os.Readlink(fmt.Sprintf("/proc/%d/exe", p.pid)))
	for _, link := range rig.Must(filepath.Glob("/proc/[0-9]*/exe")) {
		if other, _ := os.Readlink(link); other == file {
			var pid int
			rig.Must(fmt.Sscanf(link, "/proc/%d/exe", &pid))
			total += of(pid)
		}
	}
	return total
}

func cpuSeconds(pid int) float64 { return rig.CPU(pid).Seconds() }
func mebibytes(pid int) float64  { return float64(rig.Anonymous(pid)) / 1024 }
func descriptors(pid int) float64 {
	return float64(len(rig.Must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid)))))
}

// What some work took.
type spending struct {
	seconds               float64
	cpuSeconds            []float64
	nodeBytes, sliceBytes float64
}

func spend(work func()) spending {
	began, nodesBefore, slicesBefore := time.Now(), nodeBytes.Load(), sliceBytes.Load()
	cpu := make([]float64, len(programs))
	for at, program := range programs {
		cpu[at] = -program.sum(cpuSeconds)
	}
	work()
	for at, program := range programs {
		cpu[at] += program.sum(cpuSeconds)
	}
	return spending{time.Since(began).Seconds(), cpu, float64(nodeBytes.Load() - nodesBefore), float64(sliceBytes.Load() - slicesBefore)}
}

func percentile(times []time.Duration, percent int) time.Duration {
	slices.Sort(times)
	return times[len(times)*percent/100]
}

func makeSample(admin client) {
	admin.send("POST", configMapsPath, fmt.Sprintf(`{"metadata": {"name": "sample"}, "data": {"text": %q}}`, strings.Repeat("x", 1024)))
}

// The gateway and kube-apiserver take turns, so that the nodes' load falls on both alike.
func measureLatency(admin client) {
	direct := connect(rig.Admin(rig.Keys))
	direct.server = apiserverAddress
	defer direct.transport.CloseIdleConnections()
	sides := []client{admin, direct}
	direct.send("GET", "/version", "")
	for _, request := range []struct{ name, method, path string }{
		{"get 1 KiB", "GET", configMapsPath + "/sample"},
		{"write 1 KiB", "PATCH", configMapsPath + "/sample"},
		{"list a node's pods", "GET", podsPath + "?fieldSelector=spec.nodeName=" + newNode(0).name},
		{"list all Nodes", "GET", nodesPath},
		{"list all pods", "GET", podsPath},
	} {
		var times [2][]time.Duration
		end := time.Now().Add(*window / 6)
		for round := 0; round < fewestSamples || round < mostSamples && time.Now().Before(end); round++ {
			for _, side := range []int{round % 2, 1 - round%2} {
				body, began := "", time.Now()
				if request.method == "PATCH" {
					body = fmt.Sprintf(`{"data": {"at": "%d"}}`, began.UnixNano())
				}
				discard(sides[side].open(request.method, request.path, body))
				times[side] = append(times[side], time.Since(began))
			}
		}
		milliseconds := func(side, percent int) float64 { return percentile(times[side], percent).Seconds() * 1000 }
		latency.add(request.name+": p50", milliseconds(0, 50))
		latency.add(request.name+": p99", milliseconds(0, 99))
		latency.add(request.name+": p50 over direct", milliseconds(0, 50)/milliseconds(1, 50))
		latency.add(request.name+": samples", float64(len(times[0])))
	}
}
