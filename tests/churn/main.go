// The driver of scripts/try-churn. It stops at the first broken promise, while the logs still tell of it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"sync"
	"time"
)

var (
	servers = []string{"server-1", "server-2", "server-3"}
	hosts   = []string{"server-1", "server-2", "server-3", "agent-1", "agent-2"}
	// Coracle's process is never ended on these, so that a leak has time to show.
	longLived = []string{"server-3", "agent-2"}
)

const faultPace = time.Minute

type soak struct {
	sandbox  sandbox
	api      *api
	writer   *writer
	steady   *steady
	workload *workload
	sampler  *sampler
	outcomes []outcome
}

func main() {
	var box sandbox
	flag.StringVar(&box.coracle, "coracle", "coracle", "the binary")
	flag.StringVar(&box.name, "sandbox", "", "a sandbox with three servers, two agents and the image "+image)
	seed := flag.Uint64("seed", 1, "chooses the faults")
	minutes := flag.Uint("minutes", 60, "how long new faults begin")
	samples := flag.String("samples", os.DevNull, "a file for every sample")
	flag.Parse()

	fmt.Printf("SEED=%d MINUTES=%d\n", *seed, *minutes)
	length := time.Duration(*minutes) * time.Minute
	s, err := prepare(context.Background(), box)
	if err == nil {
		err = s.run(plan(*seed, int(length/faultPace)), length)
		err = errors.Join(err, s.report(), s.sampler.save(*samples))
	}
	if err != nil {
		fmt.Printf("\nFAILED: %v\n", err)
		os.Exit(1)
	}
	fmt.Println("\nPassed.")
}

func prepare(ctx context.Context, box sandbox) (*soak, error) {
	api, err := connect(ctx, box)
	if err != nil {
		return nil, err
	}
	s := &soak{sandbox: box, api: api, workload: &workload{api: api}}
	if err := api.create(ctx, "/api/v1/namespaces", `{"metadata": {"name": "churn"}}`); err != nil {
		return nil, err
	}
	if s.writer, err = newWriter(ctx, api); err != nil {
		return nil, err
	}
	s.steady, err = newSteady(ctx, box, api)
	s.sampler = newSampler(box, api)
	return s, err
}

func (s *soak) run(faults []fault, length time.Duration) error {
	ctx, stop := context.WithCancelCause(context.Background())
	var background sync.WaitGroup
	repeat := func(pace time.Duration, step func(context.Context) error) {
		background.Add(1)
		go func() {
			defer background.Done()
			stop(every(ctx, pace, step))
		}()
	}
	for _, server := range servers {
		repeat(writePace, func(ctx context.Context) error { return s.writer.write(ctx, server) })
	}
	repeat(roundPace, s.workload.round)
	repeat(samplePace, s.sampler.sample)

	finished := errors.New("finished")
	if err := s.suffer(ctx, faults, length); err != nil {
		stop(err)
	}
	stop(finished)
	background.Wait()
	if err := context.Cause(ctx); err != finished {
		return err
	}
	return s.verify(context.Background())
}

// suffer goes through the faults. Those that a slow machine leaves no time for are dropped.
func (s *soak) suffer(ctx context.Context, faults []fault, length time.Duration) error {
	began := time.Now()
	for n, f := range faults {
		due := time.Until(began.Add(time.Duration(n) * faultPace))
		if err := sleep(ctx, max(due, 0)+f.delay); err != nil {
			return err
		}
		if time.Since(began) > length {
			break
		}
		fmt.Printf("%s  %-9s %-8s ", time.Now().UTC().Format(time.TimeOnly), f.kind, f.host)
		result, err := s.endure(ctx, f)
		if err != nil {
			fmt.Println()
			return fmt.Errorf("fault %d, %s on %s: %w", n+1, f.kind, f.host, err)
		}
		fmt.Printf("recovered in %3.0f s; writes paused for %2.0f s\n", result.recovery.Seconds(), result.pause.Seconds())
		s.outcomes = append(s.outcomes, result)
	}
	return sleep(ctx, length-time.Since(began))
}
