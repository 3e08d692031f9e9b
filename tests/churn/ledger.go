package main

import (
	"fmt"
	"maps"
	"slices"
	"sync"
)

// A request that failed may still take effect, at any later time: a healed host gets the packets that waited for it.
// So a record is in doubt from before its request until an answer or a list settles it.
type recordState int

const (
	creating recordState = iota
	present
	deleting
	deleted
)

type record struct {
	state recordState
	// How many audits have found it.
	audits int
}

// A record is deleted only after this many audits, so it outlives a whole fault and no deletion hides its loss.
const auditsKept = 2

// ledger knows what the cluster has promised: records, which are created and deleted once, and a counter, which is
// raised by one through compare-and-swap.
type ledger struct {
	mutex   sync.Mutex
	records map[string]record
	// Records to delete.
	expired []string
	// The counter has been at floor, and nobody has asked for more than ceiling.
	floor, ceiling int
	raisedTo       map[int]bool
}

func newLedger() *ledger { return &ledger{records: map[string]record{}, raisedTo: map[int]bool{}} }

func (l *ledger) set(name string, state recordState) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.records[name] = record{state: state}
}

// beginDelete picks a record to delete. If that fails, the next audit offers it again.
func (l *ledger) beginDelete() (name string, found bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if len(l.expired) == 0 {
		return "", false
	}
	name, l.expired = l.expired[0], l.expired[1:]
	l.records[name] = record{state: deleting}
	return name, true
}

// checkRecords judges one server's list, read while the writer was paused.
func (l *ledger) checkRecords(listed map[string]bool) error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	var wrong []string
	for name := range listed {
		if _, known := l.records[name]; !known {
			wrong = append(wrong, name+" was never written")
		}
	}
	for name, r := range l.records {
		switch {
		case r.state == present && !listed[name]:
			wrong = append(wrong, name+" is lost")
		case r.state == deleted && listed[name]:
			wrong = append(wrong, name+" is back after its deletion")
		case r.state == creating && listed[name]:
			l.records[name] = record{state: present}
		case r.state == deleting && !listed[name]:
			l.records[name] = record{state: deleted}
		}
	}
	if len(wrong) > 0 {
		slices.Sort(wrong)
		return fmt.Errorf("wrong records, %d in all: %q", len(wrong), wrong[:min(len(wrong), 10)])
	}
	return nil
}

// audited notes that every server's list has passed.
func (l *ledger) audited() {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.expired = nil
	for _, name := range slices.Sorted(maps.Keys(l.records)) {
		r := l.records[name]
		r.audits++
		l.records[name] = r
		if r.state == deleting || r.state == present && r.audits >= auditsKept {
			l.expired = append(l.expired, name)
		}
	}
}

// beginRead gives the judge of a read of the counter that starts now.
func (l *ledger) beginRead() func(count int) error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	floor := l.floor
	return func(count int) error {
		l.mutex.Lock()
		defer l.mutex.Unlock()
		if count < floor || count > l.ceiling {
			return fmt.Errorf("the counter reads %d, and must be from %d to %d", count, floor, l.ceiling)
		}
		l.floor = max(l.floor, count)
		return nil
	}
}

func (l *ledger) beginRaise(count int) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.ceiling = max(l.ceiling, count)
}

func (l *ledger) raised(count int) error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.raisedTo[count] {
		return fmt.Errorf("two updates of the counter to %d were acknowledged, so one is lost", count)
	}
	l.raisedTo[count] = true
	l.floor = max(l.floor, count)
	return nil
}
