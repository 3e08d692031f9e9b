package main

import (
	"context"
	"errors"
	"fmt"
)

const image = "lab.test/churn:1"

// The page is new at each start, and shows a restart that the kubelet has yet to report.
const webContainer = `{"name": "web", "image": "` + image + `", "imagePullPolicy": "Never", "command":
	["sh", "-c", "cat /proc/sys/kernel/random/uuid >/tmp/index.html; exec httpd -f -p 8080 -h /tmp"]}`

// identity is what stays the same while a pod is left alone.
type identity struct {
	uid, container, page string
	restarts             int
}

// steady keeps a pod and its Service on every host.
type steady struct {
	sandbox sandbox
	api     *api
	known   map[string]identity
}

func newSteady(ctx context.Context, box sandbox, api *api) (*steady, error) {
	for _, host := range hosts {
		pod := `{"metadata": {"name": %[1]q, "labels": {"steady": %[1]q}}, "spec": {"nodeName": %[1]q, "containers": [%s]}}`
		if err := api.create(ctx, core+"/pods", fmt.Sprintf(pod, host, webContainer)); err != nil {
			return nil, err
		}
		service := `{"metadata": {"name": %[1]q}, "spec": {"selector": {"steady": %[1]q}, "ports": [{"port": 8080}]}}`
		if err := api.create(ctx, core+"/services", fmt.Sprintf(service, host)); err != nil {
			return nil, err
		}
	}
	s := &steady{sandbox: box, api: api}
	var err error
	s.known, err = s.observe(ctx, "")
	return s, err
}

// check waits until every pod serves, and fails if one was restarted. rebooted may name a host that lost its power.
func (s *steady) check(ctx context.Context, rebooted string) error {
	found, err := s.observe(ctx, rebooted)
	if err != nil {
		return err
	}
	err = undisturbed(s.known, found, rebooted)
	s.known = found
	return err
}

func undisturbed(before, after map[string]identity, rebooted string) (err error) {
	for host, was := range before {
		if is := after[host]; is.uid != was.uid || is != was && host != rebooted {
			err = errors.Join(err, fmt.Errorf("the steady pod on %s was restarted: it was %+v, and is %+v", host, was, is))
		}
	}
	return err
}

func (s *steady) observe(ctx context.Context, rebooted string) (map[string]identity, error) {
	found := map[string]identity{}
	for n, host := range hosts {
		err := await(ctx, "the steady pod on "+host, func() (err error) {
			found[host], err = s.identify(ctx, host, hosts[(n+1)%len(hosts)])
			if err == nil && host == rebooted && found[host].container == s.known[host].container {
				return errors.New("its status is from before the power went")
			}
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return found, nil
}

// identify fetches the page from another host, so through the service proxy and the overlay.
func (s *steady) identify(ctx context.Context, host, from string) (identity, error) {
	var pod struct {
		Metadata metadata
		Status   struct {
			ContainerStatuses []struct {
				ContainerID  string
				RestartCount int
				Ready        bool
			}
		}
	}
	if err := s.api.callAny(ctx, "GET", core+"/pods/"+host, "", &pod); err != nil {
		return identity{}, err
	}
	containers := pod.Status.ContainerStatuses
	if len(containers) == 0 || !containers[0].Ready {
		return identity{}, fmt.Errorf("it is not ready: %+v", containers)
	}
	var service struct{ Spec struct{ ClusterIP string } }
	if err := s.api.callAny(ctx, "GET", core+"/services/"+host, "", &service); err != nil {
		return identity{}, err
	}
	page, err := s.sandbox.exec(ctx, from, "curl", "-fsS", "-m", "5", "http://"+service.Spec.ClusterIP+":8080")
	return identity{pod.Metadata.UID, containers[0].ContainerID, fmt.Sprintf("%.8s", page), containers[0].RestartCount}, err
}
