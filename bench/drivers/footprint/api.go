package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
	"time"
)

// An api is an administrator's kept-alive connection to port 6443.
type api struct {
	ca, cert, key string
	http          *http.Client
}

// A server that makes its own keys has none at first.
func (a *api) connect() error {
	ca, err := os.ReadFile(a.ca)
	if err != nil {
		return err
	}
	admin, err := tls.LoadX509KeyPair(a.cert, a.key)
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	a.http = &http.Client{Timeout: time.Minute, Transport: &http.Transport{
		TLSClientConfig:    &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{admin}},
		ForceAttemptHTTP2:  true,
		DisableCompression: true,
	}}
	return nil
}

func (a *api) open(method, path, body string) (io.ReadCloser, error) {
	if a.http == nil {
		if err := a.connect(); err != nil {
			return nil, err
		}
	}
	request := must(http.NewRequest(method, "https://127.0.0.1:6443"+path, strings.NewReader(body)))
	request.Header.Set("Content-Type", "application/json")
	response, err := a.http.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode/100 != 2 {
		defer response.Body.Close()
		text, _ := io.ReadAll(response.Body)
		return nil, fmt.Errorf("%s %s: %s: %s", method, path, response.Status, text)
	}
	return response.Body, nil
}

func (a *api) send(method, path, body string) ([]byte, error) {
	answer, err := a.open(method, path, body)
	if err != nil {
		return nil, err
	}
	defer answer.Close()
	return io.ReadAll(answer)
}

// Returns once the path answers, and `holds` for its answer if that is given.
func (a *api) await(path string, holds func([]byte) bool) {
	for began := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		answer, err := a.send("GET", path, "")
		if err == nil && (holds == nil || holds(answer)) {
			return
		}
		if time.Since(began) > 2*time.Minute {
			log.Fatalf("waited 2 minutes for %s: %v %s", path, err, answer)
		}
	}
}
