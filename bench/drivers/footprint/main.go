// Takes one recipe through a cluster's life on a new sandbox host, and prints a figure a line.
//
// A recipe's `prepare` is not timed, and prints the administrator's CA, certificate and key.
// Its `start` launches the cluster, and its `stop` returns when all but the pods has ended.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
)

const (
	pods       = "/api/v1/namespaces/default/pods"
	configMaps = "/api/v1/namespaces/default/configmaps"
)

var (
	recipe = flag.String("recipe", "", "the recipe's script")
	settle = flag.Duration("settle", 15*time.Second, "for the start's work to drain")
	idle   = flag.Duration("idle", time.Minute, "how long to watch the idle cluster")
	steps  = flag.String("steps", "idle,requests,pods,restart", "what follows the first pod")
)

type status struct {
	Phase      string
	Conditions []struct{ Type, Status string }
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func step(name string) *exec.Cmd {
	command := exec.Command(*recipe, name)
	command.Stderr = os.Stderr
	return command
}

func report(name string, value float64) { fmt.Printf("%s %.3f\n", name, value) }

// Returns the time of the launch, once the API is ready.
func launch(cluster *api, figure string) time.Time {
	began, starting := time.Now(), step("start")
	must(0, starting.Start())
	go func() { must(0, starting.Wait()) }()
	cluster.await("/readyz", nil)
	report(figure, time.Since(began).Seconds())
	return began
}

func isReady(answer []byte) bool {
	var node struct{ Status status }
	must(0, json.Unmarshal(answer, &node))
	return slices.Contains(node.Status.Conditions, struct{ Type, Status string }{"Ready", "True"})
}

// Makes the pods one after another, as `kubectl apply` does, and returns when all run.
func runPods(cluster *api, group string, count int) {
	events := must(cluster.open("GET", pods+"?watch=true&labelSelector=group%3D"+group, ""))
	defer events.Close()
	go func() {
		for n := range count {
			must(cluster.send("POST", pods, fmt.Sprintf(`{"metadata":{"name":"%s-%d","labels":{"group":%[1]q}},"spec":{"containers":
				[{"name":"web","image":"lab.test/busybox:1","args":["httpd","-f","-p","8080","-h","/etc"]}]}}`, group, n)))
		}
	}()
	running := map[string]bool{}
	for decoder := json.NewDecoder(events); len(running) < count; {
		var event struct {
			Object struct {
				Metadata struct{ Name string }
				Status   status
			}
		}
		must(0, decoder.Decode(&event))
		if event.Object.Status.Phase == "Running" {
			running[event.Object.Metadata.Name] = true
		}
	}
}

func measureIdle() {
	time.Sleep(*settle)
	before := readUsage()
	time.Sleep(*idle)
	var sum usage
	for name, one := range readUsage() {
		if earlier := before[name]; earlier != nil {
			one.add(*earlier, -1)
		}
		sum.add(*one, 1)
		reportUsage(":"+name, *one)
	}
	reportUsage("", sum)
}

func reportUsage(suffix string, used usage) {
	report("pss_mib"+suffix, used.pssKiB/1024)
	report("anonymous_mib"+suffix, used.anonymousKiB/1024)
	report("idle_millicores"+suffix, used.ticks*10/idle.Seconds())
	report("idle_written_kib_per_min"+suffix, used.written/1024/idle.Minutes())
}

// Means, since a median would hide the time that garbage collection takes.
func measureRequests(cluster *api) {
	object := func(name string, n int) string {
		return fmt.Sprintf(`{"metadata":{"name":%q,"labels":{"bench":""}},"data":{"text":"%01024d"}}`, name, n)
	}
	for n := range 100 {
		must(cluster.send("POST", configMaps, object(fmt.Sprint("c", n), n)))
	}
	mean := func(figure string, count int, request func(int) ([]byte, error)) {
		began := time.Now()
		for n := range count {
			must(request(n))
		}
		report(figure, time.Since(began).Seconds()*1000/float64(count))
	}
	mean("write_ms", 1500, func(n int) ([]byte, error) { return cluster.send("PUT", configMaps+"/c0", object("c0", n+1)) })
	mean("list_ms", 600, func(int) ([]byte, error) { return cluster.send("GET", configMaps+"?labelSelector=bench", "") })
}

func main() {
	flag.Parse()
	files := strings.Fields(string(must(step("prepare").Output())))
	cluster, node := &api{ca: files[0], cert: files[1], key: files[2]}, "/api/v1/nodes/"+must(os.Hostname())
	began := launch(cluster, "api_ready_s")
	cluster.await(node, isReady)
	report("node_ready_s", time.Since(began).Seconds())
	cluster.await("/api/v1/namespaces/default/serviceaccounts/default", nil)
	runPods(cluster, "first", 1)
	report("first_pod_s", time.Since(began).Seconds())

	for _, name := range strings.FieldsFunc(*steps, func(letter rune) bool { return letter == ',' }) {
		switch name {
		case "idle":
			measureIdle()
		case "requests":
			measureRequests(cluster)
		case "restart":
			cluster.http.CloseIdleConnections()
			must(0, step("stop").Run())
			launch(cluster, "restart_s")
		case "pods":
			began = time.Now()
			runPods(cluster, "many", 100)
			report("hundred_pods_s", time.Since(began).Seconds())
		default:
			log.Fatalf("there is no step %q", name)
		}
	}
}
