package main

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// watch is what one stream delivered.
type watch struct {
	watcher  *watcher
	store    int
	from     int64
	messages []message
}

// message holds events, or a cancellation by compaction, or else is a progress notice.
type message struct {
	at                  time.Duration
	revision, compacted int64
	events              []event
}

// watcher resumes after each break where it left off.
type watcher struct {
	name string
	span span
	// The store that it never leaves, or `hops`.
	home int
	// Compaction waits for it, so that it sees everything.
	keeper bool
	// It goes back in time at each break, to be served from the database and to race compaction.
	rewinds bool
	next    atomic.Int64
}

const hops = -1

func watchers(stores int) []*watcher {
	all := []*watcher{
		{name: "the first keeper", span: everything, home: hops, keeper: true},
		{name: "the second keeper", span: everything, home: hops, keeper: true},
		{name: "the watcher of one key", span: span{Key: hotKey(0)}, home: hops},
		{name: "the watcher of a range", span: span{hotKey(2), hotKey(5)}, home: hops},
		{name: "the rewinding watcher", span: everything, home: hops, rewinds: true},
	}
	for i := range stores {
		all = append(all, &watcher{name: "the resident watcher", span: everything, home: i})
	}
	for _, w := range all {
		w.next.Store(2)
	}
	return all
}

func (r *round) follow(ctx context.Context, w *watcher, random *rand.Rand) {
	for ctx.Err() == nil {
		if w.rewinds && !r.ending.Load() {
			w.next.Store(max(2, w.next.Load()-random.Int64N(100)))
		}
		seen := &watch{watcher: w, store: w.home, from: w.next.Load()}
		stay := time.Hour
		if w.home == hops {
			seen.store, stay = random.IntN(len(r.stores)), time.Duration(20+random.IntN(600))*time.Millisecond
		}
		err := r.listen(ctx, seen, stay)
		r.record(func(h *history) { h.watches = append(h.watches, seen) })
		if err != nil && err != io.EOF && !isOutage(err) {
			r.complain(fmt.Errorf("watch: %s on store %d: %w", w.name, seen.store, err))
		}
		time.Sleep(5 * breather)
	}
}

func (r *round) listen(ctx context.Context, seen *watch, stay time.Duration) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer time.AfterFunc(stay, cancel).Stop()
	stream, err := pb.NewWatchClient(r.stores[seen.store].connection).Watch(ctx)
	if err != nil {
		return err
	}
	w := seen.watcher
	create := &pb.WatchCreateRequest{Key: []byte(w.span.Key), RangeEnd: []byte(w.span.End),
		StartRevision: seen.from, PrevKv: true, ProgressNotify: true}
	go func() {
		ask := &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}
		for stream.Send(ask) == nil {
			ask = &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}
			time.Sleep(time.Duration(rand.IntN(400)) * time.Millisecond)
		}
	}()
	for {
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		if response.Canceled && response.CompactRevision == 0 {
			return fmt.Errorf("cancelled: %q", response.CancelReason)
		}
		if response.Created {
			continue
		}
		m := message{at: r.now(), revision: response.Header.GetRevision(), compacted: response.CompactRevision}
		for _, e := range response.Events {
			if isDelete := e.Type != 0; isDelete != (e.Kv.Version == 0) {
				return fmt.Errorf("an event of the wrong type: %v", e)
			}
			m.events = append(m.events, event{toEntry(e.Kv), toEntry(e.PrevKv)})
		}
		seen.messages = append(seen.messages, m)
		if m.compacted != 0 {
			w.next.Store(m.compacted)
			return nil
		}
		w.next.Store(m.through() + 1)
	}
}

// through is the revision up to which the message says that the watcher has had everything.
func (m message) through() int64 {
	if len(m.events) > 0 {
		return m.events[len(m.events)-1].Modified
	}
	return m.revision
}

// replay builds the timeline from what one watcher of everything saw.
func replay(h *history, keeper *watcher) (*timeline, error) {
	t := &timeline{events: make([][]event, 2), keys: make([]snapshot, 2)}
	for _, w := range h.watches {
		if w.watcher != keeper {
			continue
		}
		for _, m := range w.messages {
			for i, e := range m.events {
				if e.Modified == t.last()+1 {
					t.events, t.keys = append(t.events, nil), append(t.keys, t.keys[t.last()])
				} else if e.Modified != t.last() || i == 0 {
					return nil, fmt.Errorf("watch: wrong events: revision %d followed %d on store %d", e.Modified, t.last(), w.store)
				}
				if previous := t.keys[t.last()].get(e.Key); e.Previous != previous {
					return nil, fmt.Errorf("watch: wrong events: store %d sent %+v after %+v", w.store, e, previous)
				}
				t.events[t.last()] = append(t.events[t.last()], e)
				t.keys[t.last()] = t.keys[t.last()].with(e.entry)
			}
		}
	}
	t.watched = slices.Repeat([]time.Duration{never}, len(t.events))
	for _, w := range h.watches {
		for _, m := range w.messages {
			revision := min(m.through(), t.last())
			t.watched[revision] = min(t.watched[revision], m.at)
		}
	}
	for revision := t.last() - 1; revision > 0; revision-- {
		t.watched[revision] = min(t.watched[revision], t.watched[revision+1])
	}
	return t, nil
}

// check compares the stream with the timeline. What came after the timeline's end is not judged.
func (w *watch) check(t *timeline, compactions []operation) error {
	next := w.from
	for _, m := range w.messages {
		if m.compacted != 0 {
			if m.compacted <= next || !compactionAsked(compactions, m.compacted, m.at) {
				return fmt.Errorf("cancelled without cause at %d, as compacted to %d", next, m.compacted)
			}
			continue
		}
		var due []event
		for revision := next; revision <= min(m.through(), t.last()); revision++ {
			for _, e := range t.events[revision] {
				if w.watcher.span.holds(e.Key) {
					due = append(due, e)
				}
			}
		}
		got := slices.DeleteFunc(slices.Clone(m.events), func(e event) bool { return e.Modified > t.last() })
		same := func(got, due event) bool {
			// As in etcd, an event at the compacted revision has lost its previous value.
			return got == due || (got == event{entry: due.entry} && compactionAsked(compactions, got.Modified, m.at))
		}
		switch {
		case len(m.events) == 0 && len(due) > 0:
			return fmt.Errorf("a progress notice for %d came ahead of %+v", m.revision, due[0])
		case len(m.events) == 0 && m.revision < next-1:
			return fmt.Errorf("a progress notice went back from %d to %d", next-1, m.revision)
		case !slices.EqualFunc(got, due, same):
			return fmt.Errorf("wrong events at %v:\n  got %v\n  due %v", m.at, got, due)
		}
		next = m.through() + 1
	}
	return nil
}
