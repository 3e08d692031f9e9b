package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
)

type sandbox struct{ coracle, name string }

// hostReport is a host in `coracle sandbox list`. Its process ids are the machine's.
type hostReport struct {
	Name, Address string
	Pid, InitPid  int
}

// status is `coracle status`. Its process ids are the host's.
type status struct {
	Ready     bool
	Pid       int
	Processes []process
	Waiting   []struct{ For, Cause string }
}

type process struct {
	Name, State string
	Pid         int
}

func (s sandbox) command(ctx context.Context, words ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var complaint bytes.Buffer
	command := exec.CommandContext(ctx, s.coracle, append([]string{"sandbox"}, words...)...)
	command.Stderr = &complaint
	output, err := command.Output()
	if err != nil {
		err = fmt.Errorf("sandbox %s: %w: %s", strings.Join(words, " "), err, bytes.TrimSpace(complaint.Bytes()))
	}
	return output, err
}

func (s sandbox) do(ctx context.Context, verb, host string, options ...string) error {
	_, err := s.command(ctx, append([]string{verb, s.name, host}, options...)...)
	return err
}

func (s sandbox) exec(ctx context.Context, host string, words ...string) ([]byte, error) {
	return s.command(ctx, append([]string{"exec", s.name, host, "--"}, words...)...)
}

func (s sandbox) hosts(ctx context.Context) ([]hostReport, error) {
	output, err := s.command(ctx, "list", "-o", "json")
	if err != nil {
		return nil, err
	}
	var all []struct {
		Name  string
		Hosts []hostReport
	}
	if err := json.Unmarshal(output, &all); err != nil {
		return nil, err
	}
	for _, listed := range all {
		if listed.Name == s.name {
			return listed.Hosts, nil
		}
	}
	return nil, fmt.Errorf("there is no sandbox %q", s.name)
}

// readyStatus fails unless the node is ready.
func (s sandbox) readyStatus(ctx context.Context, host string) (status, error) {
	var found status
	output, failure := s.exec(ctx, host, "coracle", "status", "-o", "json")
	if err := json.Unmarshal(output, &found); err != nil {
		return found, errors.Join(failure, err)
	}
	if !found.Ready {
		return found, fmt.Errorf("%s waits for %v, with the processes %v", host, found.Waiting, found.Processes)
	}
	return found, nil
}
