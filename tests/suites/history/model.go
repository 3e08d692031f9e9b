package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// The specification: what a request does to the keys, and what it answers.

type entry struct {
	Key, Value                        string
	Created, Modified, Version, Lease int64
}

// event is a put, or a delete if Version is zero.
type event struct {
	entry
	Previous entry
}

// snapshot is sorted by key, and never changed.
type snapshot []entry

// span is one key if End is empty.
type span struct{ Key, End string }

func (s span) holds(key string) bool { return key == s.Key || (key > s.Key && key < s.End) }

type verb string

const (
	get     verb = "get"
	put     verb = "put"
	remove  verb = "delete"
	txn     verb = "txn"
	revoke  verb = "revoke"
	compact verb = "compact"
)

type action struct {
	Verb verb
	span
	Value        string
	Lease, Limit int64
}

// condition holds if the key was last modified at that revision, or is absent and it is zero.
type condition struct {
	Key      string
	Modified int64
}

// A request to get, put or delete has that one action in Then.
type request struct {
	Verb       verb
	If         []condition
	Then, Else []action
	// The revision to compact, or to read at.
	At int64
	// The lease to revoke.
	Lease int64
}

type result struct {
	// What was read, replaced or deleted.
	Entries []entry
	Count   int64
	More    bool
}

type refusal string

const (
	compacted refusal = "etcdserver: mvcc: required revision has been compacted"
	noLease   refusal = "etcdserver: requested lease not found"
)

type answer struct {
	Refusal  refusal
	Revision int64
	Else     bool
	Results  []result
}

func (a answer) equal(b answer) bool {
	return a.Refusal == b.Refusal && a.Revision == b.Revision && a.Else == b.Else &&
		slices.EqualFunc(a.Results, b.Results, func(a, b result) bool {
			return a.Count == b.Count && a.More == b.More && slices.Equal(a.Entries, b.Entries)
		})
}

func (s snapshot) find(key string) (int, bool) {
	return slices.BinarySearchFunc(s, key, func(e entry, key string) int { return cmp.Compare(e.Key, key) })
}

func (s snapshot) get(key string) entry {
	if i, found := s.find(key); found {
		return s[i]
	}
	return entry{}
}

func (s snapshot) where(wanted func(entry) bool) []entry {
	return slices.DeleteFunc(slices.Clone(s), func(e entry) bool { return !wanted(e) })
}

func (s snapshot) leased(lease int64) []entry {
	return s.where(func(e entry) bool { return e.Lease == lease })
}

func (s snapshot) with(e entry) snapshot {
	i, found := s.find(e.Key)
	rest := s[i:]
	if found {
		rest = rest[1:]
	}
	if e.Version == 0 {
		return slices.Concat(s[:i], rest)
	}
	return slices.Concat(s[:i], snapshot{e}, rest)
}

func (r request) branch(s snapshot) (actions []action, isElse bool) {
	for _, c := range r.If {
		if s.get(c.Key).Modified != c.Modified {
			return r.Else, true
		}
	}
	return r.Then, false
}

// needs is the lease without which the request is refused, or zero.
func (r request) needs(s snapshot) int64 {
	actions, _ := r.branch(s)
	lease := r.Lease
	for _, a := range actions {
		lease = max(lease, a.Lease)
	}
	return lease
}

// apply carries the request out on the keys s of a store at that revision.
func (r request) apply(s snapshot, revision int64) (answer, []event) {
	var events []event
	change := func(e entry) {
		e.Modified = revision + 1
		events = append(events, event{e, s.get(e.Key)})
		s = s.with(e)
	}
	if r.Verb == revoke {
		for _, e := range s.leased(r.Lease) {
			change(entry{Key: e.Key})
		}
	}
	actions, isElse := r.branch(s)
	out := answer{Revision: revision, Else: isElse}
	for _, a := range actions {
		found := result{Entries: s.where(func(e entry) bool { return a.holds(e.Key) })}
		switch a.Verb {
		case get:
			found.Count = int64(len(found.Entries))
			if a.Limit > 0 && found.Count > a.Limit {
				found.Entries, found.More = found.Entries[:a.Limit], true
			}
		case put:
			old := s.get(a.Key)
			change(entry{Key: a.Key, Value: a.Value, Lease: a.Lease,
				Created: cmp.Or(old.Created, revision+1), Version: old.Version + 1})
		case remove:
			found.Count = int64(len(found.Entries))
			for _, e := range found.Entries {
				change(entry{Key: e.Key})
			}
		}
		out.Results = append(out.Results, found)
	}
	if len(events) > 0 {
		out.Revision++
	}
	return out, events
}

func (a action) String() string {
	text := strings.TrimSpace(fmt.Sprint(a.Verb, " ", a.Key, " ", a.End, a.Value))
	if a.Lease != 0 {
		text += fmt.Sprint(" lease ", a.Lease)
	}
	if a.Limit != 0 {
		text += fmt.Sprint(" limit ", a.Limit)
	}
	return text
}

func (r request) String() string {
	switch {
	case r.Verb == txn:
		return fmt.Sprint("if ", r.If, " then ", r.Then, " else ", r.Else)
	case r.Verb == revoke || r.Verb == compact:
		return fmt.Sprint(r.Verb, " ", r.Lease+r.At)
	case r.At != 0:
		return fmt.Sprint(r.Then[0], " at ", r.At)
	}
	return r.Then[0].String()
}
