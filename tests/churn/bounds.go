package main

import (
	"fmt"
	"slices"
	"time"
)

// In a shorter run the second quarter begins before the datastore's second compaction, while all is still filling.
const shortestFlatRun = 40 * time.Minute

// A measure has a limit that no sample may pass, or else must be flat: from the second quarter of a run to the last,
// its median may grow by a share of itself and a slack.
type measure struct {
	name                string
	limit, share, slack float64
}

var (
	memory = measure{name: "anonymous MiB", share: 0.1, slack: 2}
	// An hour has 30 faults between the two medians, so one descriptor lost in each is over the slack.
	descriptors = measure{name: "descriptors", slack: 20}
	threads     = measure{name: "threads", slack: 4}
	// A server's tasks follow the watches of whichever nodes use it at the time.
	tasks = measure{name: "async tasks", share: 0.2, slack: 20}
	// The file keeps the size of the longest history, and a killed kube-apiserver puts a compaction off.
	datastore = measure{name: "datastore MiB", share: 0.25, slack: 8}
	// etcd keeps five files of 64 MB and prepares another; a seventh lasts until the next purge.
	etcdLog = measure{name: "etcd's WAL MiB", limit: 448}
	// Logs grow until each of at most a dozen programs has two full files.
	logs       = measure{name: "logs MiB", limit: 120}
	largestLog = measure{name: "largest log MiB", limit: 5}
	containerd = measure{name: "containerd MiB", slack: 4}
	otherFiles = measure{name: "other files MiB", slack: 1}

	measures = []measure{memory, descriptors, threads, tasks, datastore, etcdLog, logs, largestLog, containerd, otherFiles}
)

type point struct {
	at    time.Duration
	value float64
}

type series []point

// median is that of one quarter of the run, from 1 to 4.
func (s series) median(quarter int, length time.Duration) (value float64, found bool) {
	var values []float64
	for _, p := range s {
		if min(int(4*p.at/length)+1, 4) == quarter {
			values = append(values, p.value)
		}
	}
	if len(values) == 0 {
		return 0, false
	}
	return median(values), true
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func (m measure) bound() string {
	switch {
	case m.limit > 0:
		return fmt.Sprintf("at most %g", m.limit)
	case m.share > 0:
		return fmt.Sprintf("+%g%% +%g", 100*m.share, m.slack)
	}
	return fmt.Sprintf("+%g", m.slack)
}

func (m measure) judge(s series, length time.Duration) error {
	if m.limit > 0 {
		if n := slices.IndexFunc(s, func(p point) bool { return p.value > m.limit }); n >= 0 {
			return fmt.Errorf("%s reached %.1f; the bound is %s", m.name, s[n].value, m.bound())
		}
		return nil
	}
	if length < shortestFlatRun {
		return nil
	}
	early, hasEarly := s.median(2, length)
	late, hasLate := s.median(4, length)
	if !hasEarly || !hasLate {
		return fmt.Errorf("%s has no samples in a quarter", m.name)
	}
	if late > early*(1+m.share)+m.slack {
		return fmt.Errorf("%s grew from %.1f to %.1f; the bound is %s", m.name, early, late, m.bound())
	}
	return nil
}
