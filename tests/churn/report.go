package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// report prints the run's figures, and fails for each that is out of bounds.
func (s *soak) report() error {
	fmt.Printf("\n%d writes acknowledged, %d of unknown outcome; %d rounds of workloads.\n\n",
		s.writer.acknowledged, s.writer.unknown, s.workload.rounds.Load())
	printFaults(s.outcomes)
	fmt.Println()
	return printUsage(s.sampler.series, time.Since(s.sampler.began))
}

func newTable() *tabwriter.Writer { return tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0) }

func printFaults(outcomes []outcome) {
	table := newTable()
	fmt.Fprintln(table, "fault\tcount\tmedian recovery\tlongest\tlongest pause of writes")
	for _, kind := range faultKinds {
		var recoveries []float64
		var pause time.Duration
		for _, o := range outcomes {
			if o.kind == kind {
				recoveries, pause = append(recoveries, o.recovery.Seconds()), max(pause, o.pause)
			}
		}
		if len(recoveries) > 0 {
			fmt.Fprintf(table, "%s\t%d\t%.0f s\t%.0f s\t%.0f s\n",
				kind, len(recoveries), median(recoveries), slices.Max(recoveries), pause.Seconds())
		}
	}
	table.Flush()
}

func printUsage(all map[subject]series, length time.Duration) (violations error) {
	table := newTable()
	fmt.Fprintf(table, "median, 2nd → 4th quarter\t%s\tbound\n", strings.Join(hosts, "\t"))
	for _, m := range measures {
		fmt.Fprint(table, m.name)
		for _, host := range hosts {
			samples, cell := all[subject{host, m}], "-"
			if len(samples) > 0 {
				early, _ := samples.median(2, length)
				late, _ := samples.median(4, length)
				cell = fmt.Sprintf("%.1f → %.1f", early, late)
				if err := m.judge(samples, length); err != nil {
					cell += " !"
					violations = errors.Join(violations, fmt.Errorf("on %s, %w", host, err))
				}
			}
			fmt.Fprint(table, "\t", cell)
		}
		fmt.Fprintf(table, "\t%s\n", m.bound())
	}
	table.Flush()
	for _, host := range longLived {
		if len(all[subject{host, tasks}]) == 0 {
			fmt.Printf("Async tasks were not measured on %s: it serves no %s.\n", host, tasksGauge)
		}
	}
	if length < shortestFlatRun {
		fmt.Printf("Growth was not judged: that takes a run of %.0f minutes.\n", shortestFlatRun.Minutes())
	}
	return violations
}
