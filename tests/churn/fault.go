package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"
)

type outcome struct {
	kind faultKind
	// From the end of the fault until the cluster is whole.
	recovery time.Duration
	// The longest time in which no server acknowledged a write. Each has one write under way, and one that went to a
	// lost leader waits out etcd's time-out, so this can be longer than the election.
	pause time.Duration
}

// endure takes the cluster through one fault, and checks its promises.
func (s *soak) endure(ctx context.Context, f fault) (outcome, error) {
	var before status
	err := await(ctx, "a ready node", func() (err error) {
		before, err = s.sandbox.readyStatus(ctx, f.host)
		return err
	})
	if err != nil {
		return outcome{}, err
	}
	s.writer.takePause()
	victim := process{Pid: before.Pid}
	if f.kind == killChild {
		victim = before.Processes[f.child%len(before.Processes)]
		fmt.Printf("%-24s", victim.Name)
	} else {
		fmt.Printf("%-24s", fmt.Sprintf("for %.0f s", f.hold.Seconds()))
	}
	if err := s.inflict(ctx, f, victim.Pid); err != nil {
		return outcome{}, err
	}

	ended, rebooted := time.Now(), ""
	if f.kind == powerOff {
		rebooted = f.host
	}
	if f.kind == killChild {
		if err := await(ctx, "a new "+victim.Name, func() error { return s.replaced(ctx, f.host, victim) }); err != nil {
			return outcome{}, err
		}
	}
	if err := s.awaitRecovery(ctx, rebooted); err != nil {
		return outcome{}, err
	}
	result := outcome{f.kind, time.Since(ended), s.writer.takePause()}
	// Or the next fault might free a workload that this one left stuck.
	if err := s.workload.awaitRound(ctx); err != nil {
		return outcome{}, err
	}
	return result, s.verify(ctx)
}

// inflict begins the fault, holds it and ends it.
func (s *soak) inflict(ctx context.Context, f fault, pid int) error {
	begin, end := []string{"exec", "--", "kill", "-KILL", strconv.Itoa(pid)}, []string{"start", "--no-wait"}
	switch f.kind {
	case stopCoracle:
		begin = []string{"stop"}
	case cutHost:
		begin, end = []string{"cut"}, []string{"heal"}
	case powerOff:
		begin = []string{"kill"}
	}
	if pid <= 1 {
		return fmt.Errorf("`coracle status` gave the process id %d", pid)
	}
	if err := s.sandbox.do(ctx, begin[0], f.host, begin[1:]...); err != nil || f.kind == killChild {
		return err
	}
	held := sleep(ctx, f.hold)
	// Also when the run has failed: a host that is off gives no logs.
	ctx = context.WithoutCancel(ctx)
	if f.kind == killCoracle {
		// `start` does nothing while the killed process is still on its way out, and `stop` waits for that.
		held = errors.Join(held, s.sandbox.do(ctx, "stop", f.host))
	}
	return errors.Join(held, s.sandbox.do(ctx, end[0], f.host, end[1:]...))
}

func (s *soak) replaced(ctx context.Context, host string, child process) error {
	now, err := s.sandbox.readyStatus(ctx, host)
	isNew := func(p process) bool { return p.Name == child.Name && p.Pid != child.Pid }
	if err == nil && !slices.ContainsFunc(now.Processes, isNew) {
		return fmt.Errorf("the processes are %v", now.Processes)
	}
	return err
}

func (s *soak) verify(ctx context.Context) error {
	return errors.Join(s.writer.audit(ctx), s.steady.check(ctx, ""))
}
