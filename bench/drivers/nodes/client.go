package main

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/json"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"coracle.test/drivers/rig"
)

// Requests that were told to try again, and watches that the server ended.
var turnedAway, watchesCut atomic.Int64

// A client is one identity on one connection.
type client struct {
	transport *http.Transport
	server    string
	header    http.Header
}

func connect(config *tls.Config) client {
	return client{server: rig.Gateway, header: http.Header{}, transport: &http.Transport{
		TLSClientConfig:    config,
		ForceAttemptHTTP2:  true,
		MaxConnsPerHost:    1,
		DisableCompression: true,
	}}
}

func (c client) with(name, value string) client {
	c.header = c.header.Clone()
	c.header.Set(name, value)
	return c
}

// Tries again, with an agent's pauses, while the server says that it is busy.
func (c client) open(method, path, body string) *http.Response {
	for began, pause := time.Now(), 50*time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		request := rig.Must(http.NewRequest(method, "https://"+c.server+path, strings.NewReader(body)))
		request.Header = c.header.Clone()
		if method == "PATCH" {
			request.Header.Set("Content-Type", "application/strategic-merge-patch+json")
		} else if body != "" {
			request.Header.Set("Content-Type", "application/json")
		}
		response := rig.Must(c.transport.RoundTrip(request))
		if response.StatusCode < 400 {
			return response
		}
		reply := content(response)
		isBusy := response.StatusCode == http.StatusTooManyRequests || response.StatusCode == http.StatusServiceUnavailable
		if !isBusy || time.Since(began) > limit {
			log.Fatalf("%s %s: %s: %s", method, path, response.Status, reply)
		}
		turnedAway.Add(1)
		time.Sleep(pause/2 + rand.N(pause/2))
	}
}

func content(response *http.Response) []byte {
	defer response.Body.Close()
	return rig.Must(io.ReadAll(response.Body))
}

func discard(response *http.Response) {
	defer response.Body.Close()
	rig.Must(io.Copy(io.Discard, response.Body))
}

func (c client) send(method, path, body string) []byte { return content(c.open(method, path, body)) }

func decode[T any](text []byte) (value T) {
	if err := json.Unmarshal(text, &value); err != nil {
		log.Fatalf("%v in %.200s", err, text)
	}
	return value
}

// Holds a watch for good. Events stay text, since decoding them for every node would starve the server.
func (c client) watch(path, selector string, take func(event []byte)) {
	for newest := 0; ; time.Sleep(time.Second) {
		query := "?watch=true&allowWatchBookmarks=true&" + selector
		if newest > 0 {
			query += "&resourceVersion=" + strconv.Itoa(newest)
		}
		response := c.open("GET", path+query, "")
		events := bufio.NewScanner(response.Body)
		events.Buffer(nil, 4<<20)
		// After an error the last line may be half an event.
		for events.Scan() && events.Err() == nil {
			event := events.Bytes()
			if bytes.HasPrefix(event, []byte(`{"type":"ERROR"`)) {
				newest = 0
				break
			}
			_, rest, _ := bytes.Cut(event, []byte(`"resourceVersion":"`))
			version, _, _ := bytes.Cut(rest, []byte(`"`))
			newest = max(newest, rig.Must(strconv.Atoi(string(version))))
			if !bytes.HasPrefix(event, []byte(`{"type":"BOOKMARK"`)) {
				take(event)
			}
		}
		response.Body.Close()
		watchesCut.Add(1)
	}
}

func ignore([]byte) {}
