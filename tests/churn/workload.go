package main

import (
	"context"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

const (
	roundPace   = 20 * time.Second
	deployments = "/apis/apps/v1/namespaces/churn/deployments"
	jobs        = "/apis/batch/v1/namespaces/churn/jobs"
	policies    = "/apis/networking.k8s.io/v1/namespaces/churn/networkpolicies"
)

// The Job ends only if DNS, the service proxy and the policy let it reach the Deployment.
var roundObjects = []struct{ path, spec string }{
	{policies, `{"podSelector": {"matchLabels": {"web": "$N"}},
		"ingress": [{"from": [{"podSelector": {"matchLabels": {"caller": "$N"}}}]}]}`},
	{core + "/services", `{"selector": {"web": "$N"}, "ports": [{"port": 8080}]}`},
	{deployments, `{"replicas": 1, "selector": {"matchLabels": {"web": "$N"}}, "template": {
		"metadata": {"labels": {"round": "$N", "web": "$N"}},
		"spec": {"terminationGracePeriodSeconds": 1, "containers": [` + webContainer + `]}}}`},
	{jobs, `{"template": {
		"metadata": {"labels": {"round": "$N", "caller": "$N"}},
		"spec": {"restartPolicy": "OnFailure", "terminationGracePeriodSeconds": 1, "containers": [{
			"name": "caller", "image": "` + image + `", "imagePullPolicy": "Never",
			"command": ["sh", "-c", "until timeout 5 wget -qO- http://round-$N:8080; do sleep 1; done"]}]}}}`},
}

// workload makes, uses, rolls and deletes a small application, round after round.
type workload struct {
	api    *api
	rounds atomic.Int64
}

func (w *workload) round(ctx context.Context) error {
	n := int(w.rounds.Load()) + 1
	name := fmt.Sprint("round-", n)
	for _, kind := range roundObjects {
		object := `{"metadata": {"name": "round-$N", "labels": {"round": "$N"}}, "spec": ` + kind.spec + `}`
		if err := w.api.create(ctx, kind.path, strings.ReplaceAll(object, "$N", strconv.Itoa(n))); err != nil {
			return err
		}
	}
	if err := await(ctx, "the Job "+name, func() error { return w.succeeded(ctx, name) }); err != nil {
		return err
	}
	if err := await(ctx, "the rollout of "+name, func() error { return w.roll(ctx, name) }); err != nil {
		return err
	}
	if err := await(ctx, "the deletion of "+name, func() error { return w.deleteUpTo(ctx, n) }); err != nil {
		return err
	}
	w.rounds.Add(1)
	return nil
}

func (w *workload) succeeded(ctx context.Context, name string) error {
	var job struct {
		Status struct{ Active, Failed, Succeeded int }
	}
	if err := w.api.callAny(ctx, "GET", jobs+"/"+name, "", &job); err != nil || job.Status.Succeeded > 0 {
		return err
	}
	return fmt.Errorf("its pods are %+v", job.Status)
}

// roll changes the pods' template, which a second time changes nothing, and fails until only the new pod is left.
func (w *workload) roll(ctx context.Context, name string) error {
	var deployment struct {
		Metadata struct{ Generation int }
		Status   struct{ ObservedGeneration, Replicas, UpdatedReplicas, AvailableReplicas int }
	}
	patch := `{"spec": {"template": {"metadata": {"labels": {"rolled": ""}}}}}`
	if err := w.api.callAny(ctx, "PATCH", deployments+"/"+name, patch, &deployment); err != nil {
		return err
	}
	s := deployment.Status
	if s.ObservedGeneration < deployment.Metadata.Generation || s.Replicas != 1 || s.UpdatedReplicas != 1 || s.AvailableReplicas != 1 {
		return fmt.Errorf("its status is %+v", s)
	}
	return nil
}

// deleteUpTo takes in earlier rounds, whose creates may have arrived late, and no later one, as it may be late itself.
func (w *workload) deleteUpTo(ctx context.Context, round int) error {
	selector := "?labelSelector=" + url.QueryEscape(fmt.Sprint("round<", round+1))
	for _, kind := range roundObjects {
		if err := w.api.callAny(ctx, "DELETE", kind.path+selector, `{"propagationPolicy": "Background"}`, nil); err != nil {
			return err
		}
	}
	var pods struct{ Items []struct{ Metadata metadata } }
	if err := w.api.callAny(ctx, "GET", core+"/pods"+selector, "", &pods); err != nil || len(pods.Items) == 0 {
		return err
	}
	return fmt.Errorf("the pod %s is left", pods.Items[0].Metadata.Name)
}

// awaitRound waits for the end of the round that is under way, or else of the next.
func (w *workload) awaitRound(ctx context.Context) error {
	// Each step of a round has its own time-out, which names it and ends ctx.
	for done := w.rounds.Load(); w.rounds.Load() == done; {
		if err := sleep(ctx, time.Second); err != nil {
			return err
		}
	}
	return nil
}
