package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"sync/atomic"
	"time"
)

const (
	core           = "/api/v1/namespaces/churn"
	requestTimeout = 15 * time.Second
)

// api is the administrator's client of every server.
type api struct {
	client    http.Client
	addresses map[string]string
	failures  atomic.Uint64
}

type metadata struct{ Name, UID, ResourceVersion string }

type refusal struct {
	code    int
	message string
}

func (r refusal) Error() string { return r.message }

func refusedWith(err error, code int) bool {
	var r refusal
	return errors.As(err, &r) && r.code == code
}

func connect(ctx context.Context, box sandbox) (*api, error) {
	kubeconfig, err := box.command(ctx, "kubeconfig", box.name)
	if err != nil {
		return nil, err
	}
	pem := map[string][]byte{}
	for _, field := range regexp.MustCompile(`([a-z-]+)-data: "?([\w+/=]+)`).FindAllStringSubmatch(string(kubeconfig), -1) {
		if pem[field[1]], err = base64.StdEncoding.DecodeString(field[2]); err != nil {
			return nil, err
		}
	}
	admin, err := tls.X509KeyPair(pem["client-certificate"], pem["client-key"])
	if err != nil {
		return nil, fmt.Errorf("the sandbox's kubeconfig: %w", err)
	}
	config := &tls.Config{Certificates: []tls.Certificate{admin}, RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(pem["certificate-authority"])
	// This speaks HTTP/1.1, where a time-out ends the connection, so none stays stuck on a lost server.
	transport := &http.Transport{TLSClientConfig: config, MaxIdleConnsPerHost: 4}
	a := &api{client: http.Client{Transport: transport, Timeout: requestTimeout}, addresses: map[string]string{}}
	listed, err := box.hosts(ctx)
	for _, host := range listed {
		a.addresses[host.Name] = host.Address
	}
	return a, err
}

// call makes one request. The answer goes into a *string as it is, and into anything else but nil as JSON.
func (a *api) call(ctx context.Context, server, method, path, body string, into any) error {
	request, err := http.NewRequestWithContext(ctx, method, "https://"+a.addresses[server]+":6443"+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	if method == "PATCH" {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := a.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	if response.StatusCode/100 != 2 {
		return refusal{response.StatusCode, fmt.Sprintf("%s %s on %s: %s: %.400s", method, path, server, response.Status, answer)}
	}
	switch into := into.(type) {
	case nil:
	case *string:
		*into = string(answer)
	default:
		return json.Unmarshal(answer, into)
	}
	return nil
}

// callAny stays with one server until a request fails there.
func (a *api) callAny(ctx context.Context, method, path, body string, into any) error {
	err := a.call(ctx, servers[a.failures.Load()%uint64(len(servers))], method, path, body, into)
	if err != nil {
		a.failures.Add(1)
	}
	return err
}

// create tries until the object exists.
func (a *api) create(ctx context.Context, path, object string) error {
	return await(ctx, "a new object in "+path, func() error {
		if err := a.callAny(ctx, "POST", path, object, nil); !refusedWith(err, http.StatusConflict) {
			return err
		}
		return nil
	})
}
