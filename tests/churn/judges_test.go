package main

import (
	"slices"
	"testing"
	"time"
)

func expect(t *testing.T, what string, err error, passes bool) {
	t.Helper()
	if (err == nil) != passes {
		t.Errorf("%s: should pass: %t; got %v", what, passes, err)
	}
}

func TestARecordMayOnlyGoTheWayOfItsRequest(t *testing.T) {
	for _, c := range []struct {
		what  string
		state recordState
		// Only the last list may fail.
		lists  []bool
		passes bool
	}{
		{"kept", present, []bool{true, true}, true},
		{"lost", present, []bool{true, false}, false},
		{"back after its deletion", deleted, []bool{false, true}, false},
		{"an unknown create lands late", creating, []bool{false, false, true}, true},
		{"an unknown create is seen, then lost", creating, []bool{true, false}, false},
		{"an unknown delete lands late", deleting, []bool{true, true, false}, true},
		{"an unknown delete is seen, then undone", deleting, []bool{false, true}, false},
	} {
		l := newLedger()
		l.set("a", c.state)
		for n, listed := range c.lists {
			expect(t, c.what, l.checkRecords(map[string]bool{"a": listed}), c.passes || n < len(c.lists)-1)
		}
	}
	expect(t, "never written", newLedger().checkRecords(map[string]bool{"a": true}), false)
}

func TestARecordIsDeletedOnlyAfterItsAuditsAndUntilItIsGone(t *testing.T) {
	l := newLedger()
	l.set("a", present)
	for n, offered := range []bool{false, false, true, true} {
		if _, found := l.beginDelete(); found != offered {
			t.Errorf("offered after %d audits: %t", n, found)
		}
		l.audited()
	}
}

func TestTheCounterNeverGoesBack(t *testing.T) {
	l := newLedger()
	concurrent := l.beginRead()
	l.beginRaise(1)
	expect(t, "an update", l.raised(1), true)
	expect(t, "a read that began before it", concurrent(0), true)
	expect(t, "a lost update", l.beginRead()(0), false)
	expect(t, "the same update twice", l.raised(1), false)
	expect(t, "a value that nobody wrote", l.beginRead()(2), false)
	l.beginRaise(2)
	expect(t, "an unknown update has not landed", l.beginRead()(1), true)
	expect(t, "it lands", l.beginRead()(2), true)
	expect(t, "it is lost again", l.beginRead()(1), false)
}

func TestOnlyItsOwnHostsRebootExcusesAPodsRestart(t *testing.T) {
	was, restarted := identity{"uid", "first", "page", 0}, identity{"uid", "second", "new", 1}
	for _, c := range []struct {
		what     string
		is       identity
		rebooted string
		passes   bool
	}{
		{"left alone", was, "", true},
		{"restarted", restarted, "", false},
		{"restarted, and not yet reported", identity{"uid", "first", "new", 0}, "", false},
		{"restarted with another host", restarted, "b", false},
		{"restarted with its host", restarted, "a", true},
		{"replaced", identity{"other", "second", "new", 0}, "a", false},
	} {
		expect(t, c.what, undisturbed(map[string]identity{"a": was}, map[string]identity{"a": c.is}, c.rebooted), c.passes)
	}
}

func TestALeakFailsAndWarmingUpDoesNot(t *testing.T) {
	judge := func(m measure, minutes int, value func(minute int) int) error {
		var s series
		for minute := range minutes {
			s = append(s, point{time.Duration(minute) * time.Minute, float64(value(minute))})
		}
		return m.judge(s, time.Hour)
	}
	spike := func(minute int) int { return map[int]int{50: 900}[minute] }
	expect(t, "one a minute", judge(descriptors, 60, func(minute int) int { return 100 + minute }), false)
	expect(t, "warming up", judge(descriptors, 60, func(minute int) int { return 10 * min(minute, 15) }), true)
	expect(t, "a spike", judge(descriptors, 60, spike), true)
	expect(t, "a spike over a limit", judge(largestLog, 60, spike), false)
	expect(t, "samples that stop", judge(descriptors, 40, spike), false)
}

func TestThePlanFollowsItsSeedAndSparesTheLongLived(t *testing.T) {
	if !slices.Equal(plan(1, 60)[:10], plan(1, 10)) || slices.Equal(plan(1, 10), plan(2, 10)) {
		t.Error("the seed alone must choose the faults")
	}
	for _, f := range plan(1, 1000) {
		if slices.Contains(longLived, f.host) && f.kind != killChild && f.kind != cutHost {
			t.Fatalf("%+v ends a long-lived process", f)
		}
	}
}
