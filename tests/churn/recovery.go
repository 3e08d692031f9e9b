package main

import (
	"context"
	"fmt"
	"slices"
	"time"
)

// awaitRecovery returns once the cluster is whole. rebooted may name a host that lost its power.
func (s *soak) awaitRecovery(ctx context.Context, rebooted string) error {
	began := time.Now()
	for _, host := range hosts {
		if err := await(ctx, "the node "+host, func() error { return s.nodeReady(ctx, host) }); err != nil {
			return err
		}
	}
	if err := await(ctx, "writes through every server", func() error { return s.writer.wroteSince(began) }); err != nil {
		return err
	}
	for _, server := range servers {
		for _, host := range hosts {
			err := await(ctx, fmt.Sprintf("the way from %s to the kubelet of %s", server, host), func() error {
				return s.api.call(ctx, server, "GET", "/api/v1/nodes/"+host+"/proxy/healthz", "", nil)
			})
			if err != nil {
				return err
			}
		}
	}
	return s.steady.check(ctx, rebooted)
}

func (s *soak) nodeReady(ctx context.Context, host string) error {
	if _, err := s.sandbox.readyStatus(ctx, host); err != nil {
		return err
	}
	type condition struct{ Type, Status string }
	var node struct {
		Status struct{ Conditions []condition }
	}
	err := s.api.callAny(ctx, "GET", "/api/v1/nodes/"+host, "", &node)
	if err == nil && !slices.Contains(node.Status.Conditions, condition{"Ready", "True"}) {
		return fmt.Errorf("its conditions are %v", node.Status.Conditions)
	}
	return err
}
