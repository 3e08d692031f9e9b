// Sends the same requests to kube-apiserver directly and through the gateway, and compares them.
// The two take turns in short blocks, so that whatever else the machine does falls on both alike.
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"coracle.test/drivers/rig"
)

const (
	configMaps = "/api/v1/namespaces/bench/configmaps"
	objects    = 100
	several    = 8
	block      = 100 * time.Millisecond
)

var (
	coracle   = flag.Int("coracle", 0, "coracle's process")
	apiserver = flag.Int("apiserver", 0, "kube-apiserver's process")
	rounds    = flag.Int("rounds", 30, "blocks for each side of each row")
	revision  atomic.Int64
)

// A client has one kept-alive HTTP/2 connection, and an object of its own.
type client struct {
	http   *http.Client
	server string
	object string
}

type tally struct {
	latencies          []time.Duration
	coracle, apiserver time.Duration
}

func connect(server, keys string, count int) (clients []client) {
	for n := 0; n < count; n++ {
		transport := &http.Transport{
			TLSClientConfig:    rig.Admin(keys),
			ForceAttemptHTTP2:  true,
			DisableCompression: true,
		}
		clients = append(clients, client{
			http:   &http.Client{Transport: transport, Timeout: time.Minute},
			server: server,
			object: fmt.Sprintf("%s/c%d", configMaps, n),
		})
	}
	return clients
}

func (c client) send(method, path, contentType, body string) {
	request := rig.Must(http.NewRequest(method, c.server+path, strings.NewReader(body)))
	if body != "" {
		request.Header.Set("Content-Type", contentType)
	}
	response := rig.Must(c.http.Do(request))
	rig.Must(io.Copy(io.Discard, response.Body))
	response.Body.Close()
	if response.StatusCode/100 != 2 || (response.TLS != nil && response.ProtoMajor != 2) {
		log.Fatalf("%s %s%s: %s %s", method, c.server, path, response.Proto, response.Status)
	}
}

// Makes the objects that the requests are about.
func (c client) fill() {
	c.send("POST", "/api/v1/namespaces", "application/json", `{"metadata":{"name":"bench"}}`)
	for n := 0; n < objects; n++ {
		object := fmt.Sprintf(`{"metadata":{"name":"c%d"},"data":{"text":%q}}`, n, strings.Repeat("x", 1024))
		c.send("POST", configMaps, "application/json", object)
	}
}

func (t *tally) runBlock(clients []client, request func(client)) {
	var lock sync.Mutex
	var running sync.WaitGroup
	ours, theirs, end := rig.CPU(*coracle), rig.CPU(*apiserver), time.Now().Add(block)
	for _, c := range clients {
		running.Add(1)
		go func(c client) {
			defer running.Done()
			for began := time.Now(); began.Before(end); began = time.Now() {
				request(c)
				took := time.Since(began)
				lock.Lock()
				t.latencies = append(t.latencies, took)
				lock.Unlock()
			}
		}(c)
	}
	running.Wait()
	t.coracle += rig.CPU(*coracle) - ours
	t.apiserver += rig.CPU(*apiserver) - theirs
}

func (t *tally) percentile(percent int) float64 {
	slices.Sort(t.latencies)
	return t.latencies[len(t.latencies)*percent/100].Seconds() * 1e6
}

func (t *tally) print(name string, clients int, route, ratio string) {
	each := 1e6 / float64(len(t.latencies))
	fmt.Printf("%-10s %7d %-8s %8d %8.0f %8.0f %11.0f %13.0f %6s\n", name, clients, route, len(t.latencies),
		t.percentile(50), t.percentile(99), t.coracle.Seconds()*each, t.apiserver.Seconds()*each, ratio)
}

func main() {
	flag.Parse()
	if *member != "" {
		compareRoutes()
		return
	}
	if *coracle <= 0 || *apiserver <= 0 || *rounds <= 0 {
		log.Fatal("-coracle, -apiserver and -rounds must be positive")
	}
	sides := [2][]client{
		connect("https://127.0.0.1:6444", rig.Keys, several),
		connect("https://127.0.0.1:6443", rig.Keys, several),
	}
	sides[0][0].fill()
	loads := []struct {
		name    string
		request func(client)
	}{
		{"get 1 KiB", func(c client) { c.send("GET", c.object, "", "") }},
		{"list 100", func(c client) { c.send("GET", configMaps, "", "") }},
		{"write", func(c client) {
			c.send("PATCH", c.object, "application/merge-patch+json", fmt.Sprintf(`{"data":{"n":"%d"}}`, revision.Add(1)))
		}},
	}

	fmt.Println("Times are in µs; CPU is for each request; the ratio is of the medians, and its target is 1.25.")
	fmt.Printf("%-10s %7s %-8s %8s %8s %8s %11s %13s %6s\n",
		"request", "clients", "route", "count", "median", "p99", "coracle CPU", "apiserver CPU", "ratio")
	for _, load := range loads {
		for _, count := range []int{1, several} {
			var warmUp tally
			var tallies [2]tally
			for _, clients := range sides {
				warmUp.runBlock(clients[:count], load.request)
			}
			for turn := 0; turn < 2**rounds; turn++ {
				side := (turn + 1) / 2 % 2 // A B B A
				tallies[side].runBlock(sides[side][:count], load.request)
			}
			direct, gateway := &tallies[0], &tallies[1]
			direct.print(load.name, count, "direct", "")
			gateway.print(load.name, count, "gateway", fmt.Sprintf("%.2f", gateway.percentile(50)/direct.percentile(50)))
		}
	}
}
