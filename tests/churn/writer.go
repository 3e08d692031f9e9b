package main

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	writePace   = time.Second
	configMaps  = core + "/configmaps"
	counterPath = configMaps + "/counter"
)

// writer writes through every server, and tells the ledger what came of it.
type writer struct {
	api    *api
	ledger *ledger
	// Shared by writes, and held alone by an audit.
	turn   sync.RWMutex
	serial atomic.Int64

	mutex                 sync.Mutex
	acknowledged, unknown int
	lastWrite             time.Time
	lastThrough           map[string]time.Time
	longestPause          time.Duration
}

type counter struct {
	Metadata metadata
	Data     struct {
		Count int `json:",string"`
	}
}

func newWriter(ctx context.Context, api *api) (*writer, error) {
	err := api.create(ctx, configMaps, `{"metadata": {"name": "counter"}, "data": {"count": "0"}}`)
	return &writer{api: api, ledger: newLedger(), lastWrite: time.Now(), lastThrough: map[string]time.Time{}}, err
}

// write creates a record, raises the counter and deletes old records. Only a broken promise is an error.
func (w *writer) write(ctx context.Context, server string) error {
	w.turn.RLock()
	defer w.turn.RUnlock()
	name := fmt.Sprintf("record-%06d-%s", w.serial.Add(1), server)
	w.ledger.set(name, creating)
	if !w.send(ctx, server, "POST", configMaps, fmt.Sprintf(`{"metadata": {"name": %q, "labels": {"record": ""}}}`, name)) {
		return nil
	}
	w.ledger.set(name, present)
	if err := w.raise(ctx, server); err != nil {
		return fmt.Errorf("through %s: %w", server, err)
	}
	// Two, so that deletions catch up after an outage.
	for range 2 {
		if name, found := w.ledger.beginDelete(); found && w.send(ctx, server, "DELETE", configMaps+"/"+name, "") {
			w.ledger.set(name, deleted)
		}
	}
	return nil
}

func (w *writer) raise(ctx context.Context, server string) error {
	var read counter
	judge := w.ledger.beginRead()
	if err := w.api.call(ctx, server, "GET", counterPath, "", &read); refusedWith(err, http.StatusNotFound) {
		return fmt.Errorf("the counter is lost: %w", err)
	} else if err != nil {
		return nil
	}
	if err := judge(read.Data.Count); err != nil {
		return err
	}
	next := read.Data.Count + 1
	w.ledger.beginRaise(next)
	update := `{"metadata": {"name": "counter", "resourceVersion": %q}, "data": {"count": "%d"}}`
	if !w.send(ctx, server, "PUT", counterPath, fmt.Sprintf(update, read.Metadata.ResourceVersion, next)) {
		return nil
	}
	return w.ledger.raised(next)
}

// send tells whether the write was acknowledged.
func (w *writer) send(ctx context.Context, server, method, path, body string) bool {
	err := w.api.call(ctx, server, method, path, body, nil)
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if err == nil {
		w.acknowledged++
		w.longestPause = max(w.longestPause, time.Since(w.lastWrite))
		w.lastWrite = time.Now()
		w.lastThrough[server] = w.lastWrite
	} else if !refusedWith(err, http.StatusConflict) {
		w.unknown++
	}
	return err == nil
}

func (w *writer) wroteSince(moment time.Time) error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	for _, server := range servers {
		if w.lastThrough[server].Before(moment) {
			return fmt.Errorf("%s has acknowledged none", server)
		}
	}
	return nil
}

// takePause gives the longest time in which no server acknowledged a write, since it was last called.
func (w *writer) takePause() (pause time.Duration) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	pause, w.longestPause = w.longestPause, 0
	return pause
}

// audit holds what each server has against the ledger.
func (w *writer) audit(ctx context.Context) error {
	w.turn.Lock()
	defer w.turn.Unlock()
	for _, server := range servers {
		if err := w.auditThrough(ctx, server); err != nil {
			return fmt.Errorf("through %s: %w", server, err)
		}
	}
	w.ledger.audited()
	return nil
}

func (w *writer) auditThrough(ctx context.Context, server string) error {
	get := func(path string, into any) error {
		return await(ctx, "a read", func() error { return w.api.call(ctx, server, "GET", path, "", into) })
	}
	var list struct{ Items []struct{ Metadata metadata } }
	if err := get(configMaps+"?labelSelector=record", &list); err != nil {
		return err
	}
	listed := map[string]bool{}
	for _, item := range list.Items {
		listed[item.Metadata.Name] = true
	}
	if err := w.ledger.checkRecords(listed); err != nil {
		return err
	}
	var read counter
	judge := w.ledger.beginRead()
	if err := get(counterPath, &read); err != nil {
		return err
	}
	return judge(read.Data.Count)
}
