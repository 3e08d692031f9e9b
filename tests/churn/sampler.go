package main

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	samplePace = 10 * time.Second
	tasksGauge = "coracle_process_tasks"
	mebibyte   = 1 << 20
)

type subject struct {
	host    string
	measure measure
}

// sampler measures every host's data directory, and Coracle's process where it is long-lived.
type sampler struct {
	sandbox sandbox
	api     *api
	began   time.Time
	pids    map[string]int
	series  map[subject]series
}

func newSampler(box sandbox, api *api) *sampler {
	return &sampler{sandbox: box, api: api, began: time.Now(), pids: map[string]int{}, series: map[subject]series{}}
}

func (s *sampler) add(host string, m measure, value float64) {
	s.series[subject{host, m}] = append(s.series[subject{host, m}], point{time.Since(s.began), value})
}

func (s *sampler) sample(ctx context.Context) error {
	listed, err := s.sandbox.hosts(ctx)
	if err != nil {
		return err
	}
	for _, host := range listed {
		for m, bytes := range diskUse(fmt.Sprintf("/proc/%d/root/var/lib/coracle", host.InitPid)) {
			s.add(host.Name, m, float64(bytes)/mebibyte)
		}
		if slices.Contains(longLived, host.Name) {
			if err := s.sampleProcess(ctx, host); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *sampler) sampleProcess(ctx context.Context, host hostReport) error {
	if first, seen := s.pids[host.Name]; host.Pid == 0 || seen && first != host.Pid {
		return fmt.Errorf("coracle on %s has ended, and no fault was aimed at it", host.Name)
	}
	s.pids[host.Name] = host.Pid
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", host.Pid))
	if err != nil {
		return err
	}
	open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", host.Pid))
	if err != nil {
		return err
	}
	resident, _ := figure(string(status), "RssAnon:")
	swapped, _ := figure(string(status), "VmSwap:")
	running, _ := figure(string(status), "Threads:")
	s.add(host.Name, memory, (resident+swapped)/1024)
	s.add(host.Name, descriptors, float64(len(open)))
	s.add(host.Name, threads, running)

	// Agents serve no metrics, and a server that is cut off gives none.
	var metrics string
	if slices.Contains(servers, host.Name) && s.api.call(ctx, host.Name, "GET", "/v1-coracle/metrics", "", &metrics) == nil {
		if count, found := figure(metrics, tasksGauge); found {
			s.add(host.Name, tasks, count)
		}
	}
	return nil
}

// figure finds the number after the word that starts a line.
func figure(text, label string) (float64, bool) {
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == label {
			value, err := strconv.ParseFloat(words[1], 64)
			return value, err == nil
		}
	}
	return 0, false
}

// diskUse gives bytes, and nothing for a host that is off. Files may come and go meanwhile.
func diskUse(dataDir string) map[measure]int64 {
	use := map[measure]int64{}
	_ = filepath.WalkDir(dataDir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil
		}
		if info, err := entry.Info(); err == nil {
			part := partOf(strings.TrimPrefix(path, dataDir))
			use[part] += info.Sys().(*syscall.Stat_t).Blocks * 512
			if part == logs {
				use[largestLog] = max(use[largestLog], info.Size())
			}
		}
		return nil
	})
	return use
}

func partOf(path string) measure {
	switch {
	case strings.HasPrefix(path, "/logs/"), strings.HasPrefix(path, "/agent/containerd/containerd.log"):
		return logs
	case strings.HasPrefix(path, "/agent/containerd/"):
		return containerd
	case strings.HasPrefix(path, "/server/db/etcd/member/wal/"):
		return etcdLog
	case strings.HasPrefix(path, "/server/db/etcd/"):
		return datastore
	}
	return otherFiles
}

func (s *sampler) save(path string) error {
	table := []byte("host\tmeasure\tseconds\tvalue\n")
	for _, host := range hosts {
		for _, m := range measures {
			for _, p := range s.series[subject{host, m}] {
				table = fmt.Appendf(table, "%s\t%s\t%.0f\t%.2f\n", host, m.name, p.at.Seconds(), p.value)
			}
		}
	}
	return os.WriteFile(path, table, 0o644)
}
