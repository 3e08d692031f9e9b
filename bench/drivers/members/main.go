// Adds tunnelled members to the hub on this host, plays their connectors, and prints the hub's memory as they flap.
package main

import (
	"crypto/sha256"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"strings"
	"sync"
	"time"

	"coracle.test/drivers/rig"
)

const (
	clusters   = "/apis/cluster.kubesphere.io/v1alpha1/clusters"
	workers    = 16
	quickFlaps = 5
	limit      = 2 * time.Minute
)

var (
	count  = flag.Int("members", 1000, "how many members")
	rounds = flag.Int("rounds", 3, "how often all of them leave and come back")
	pid    = flag.Int("pid", 0, "the hub's process")
	client *http.Client
	lock   sync.Mutex
	ready  = map[string]bool{}
)

func secret(name string) string { return "secret-of-" + name }

func create(path, body string) {
	response := rig.Must(client.Post("https://"+rig.Gateway+path, "application/json", strings.NewReader(body)))
	defer response.Body.Close()
	if reply := rig.Must(io.ReadAll(response.Body)); response.StatusCode != http.StatusCreated {
		log.Fatalf("%s: %s", path, reply)
	}
}

// Makes the objects of `coracle hub add NAME --tunnel`.
func add(_ int, name string) {
	create("/api/v1/namespaces/coracle-hub/secrets", fmt.Sprintf(
		`{"metadata": {"name": %q}, "stringData": {"token-hash": "%x"}}`, name, sha256.Sum256([]byte(secret(name)))))
	create(clusters, fmt.Sprintf(`{"apiVersion": "cluster.kubesphere.io/v1alpha1", "kind": "Cluster",
		"metadata": {"name": %[1]q, "labels": {"simulated": ""}, "annotations": {"hub.coracle.io/secret": %[1]q}},
		"spec": {"connection": {"type": "proxy"}}}`, name))
}

func eachMember(act func(number int, name string)) {
	rig.Each(*count, workers, func(number int) { act(number, fmt.Sprintf("member-%d", number)) })
}

// A watch, since lists would swell the memory that is measured. A new one starts with every object.
func follow() {
	for {
		response := rig.Must(client.Get("https://" + rig.Gateway + clusters + "?watch=true&labelSelector=simulated"))
		for events := json.NewDecoder(response.Body); ; {
			var event struct {
				Object struct {
					Metadata struct{ Name string }
					Status   struct {
						Conditions []struct{ Type, Status string }
					}
				}
			}
			if events.Decode(&event) != nil {
				break
			}
			lock.Lock()
			delete(ready, event.Object.Metadata.Name)
			for _, condition := range event.Object.Status.Conditions {
				if condition.Type == "Ready" && condition.Status == "True" {
					ready[event.Object.Metadata.Name] = true
				}
			}
			lock.Unlock()
		}
		response.Body.Close()
		time.Sleep(100 * time.Millisecond)
	}
}

func countReady() int {
	lock.Lock()
	defer lock.Unlock()
	return len(ready)
}

func awaitReady(wanted int) {
	rig.Await(limit, func() error {
		if found := countReady(); found != wanted {
			return fmt.Errorf("%d members are ready, not %d", found, wanted)
		}
		return nil
	})
}

func main() {
	flag.Parse()
	client = &http.Client{Transport: &http.Transport{TLSClientConfig: rig.Admin(rig.Keys), ForceAttemptHTTP2: true}}
	trust := rig.Trusting(rig.Keys)
	go follow()

	before, tunnels := rig.Anonymous(*pid), make([]*rig.Tunnel, *count)
	row := func(what string, began time.Time) {
		now := rig.Anonymous(*pid)
		fmt.Printf("%-22s %8.1f %14.1f %8.1f\n", what, float64(now)/1024, float64(now-before)/float64(*count), time.Since(began).Seconds())
	}
	reconnect := func(number int, name string) {
		if tunnels[number] != nil {
			tunnels[number].Close()
		}
		rig.Await(limit, func() (err error) {
			tunnels[number], err = open(name, trust)
			return err
		})
	}
	connectAll := func() {
		eachMember(reconnect)
		awaitReady(*count)
	}
	fmt.Printf("%-22s %8s %14s %8s\n", fmt.Sprint(*count, " members"), "MiB", "KiB a member", "seconds")
	began := time.Now()
	row("before", began)
	eachMember(add)
	row("added", began)
	began = time.Now()
	connectAll()
	row("ready", began)
	for round := 1; round <= *rounds; round++ {
		began = time.Now()
		eachMember(func(number int, _ string) { tunnels[number].Close() })
		awaitReady(0)
		connectAll()
		row(fmt.Sprint("lost and ready again ", round), began)
	}
	// These are too short to change a status, so the datastore's caches play no part.
	for round := 1; round <= *rounds; round++ {
		began = time.Now()
		for range quickFlaps {
			connectAll()
		}
		row(fmt.Sprint(round*quickFlaps, " quick flaps"), began)
	}
}
