package main

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// What the processes of one name hold now, and have used so far with their ended children.
type usage struct{ pssKiB, anonymousKiB, ticks, written float64 }

func (u *usage) add(other usage, sign float64) {
	u.pssKiB += max(sign, 0) * other.pssKiB
	u.anonymousKiB += max(sign, 0) * other.anonymousKiB
	u.ticks += sign * other.ticks
	u.written += sign * other.written
}

// Every process of the host but its process 1 and this one.
func readUsage() map[string]*usage {
	all := map[string]*usage{}
	for _, dir := range must(filepath.Glob("/proc/[0-9]*")) {
		read := func(file string) string {
			text, _ := os.ReadFile(dir + "/" + file)
			return string(text)
		}
		program, err := os.Readlink(dir + "/exe")
		_, stat, _ := strings.Cut(read("stat"), ") ")
		if err != nil || stat == "" || dir == "/proc/1" || dir == "/proc/"+strconv.Itoa(os.Getpid()) {
			continue
		}
		memory := read("smaps_rollup")
		one := usage{pssKiB: field(memory, "\nPss:"), anonymousKiB: field(memory, "\nPss_Anon:"), written: field(read("io"), "\nwrite_bytes:")}
		for _, ticks := range strings.Fields(stat)[11:15] {
			one.ticks += must(strconv.ParseFloat(ticks, 64))
		}
		name := filepath.Base(program)
		if all[name] == nil {
			all[name] = &usage{}
		}
		all[name].add(one, 1)
	}
	return all
}

// Zero for a process that has just ended.
func field(text, label string) float64 {
	_, rest, found := strings.Cut(text, label)
	if !found {
		return 0
	}
	return must(strconv.ParseFloat(strings.Fields(rest)[0], 64))
}
