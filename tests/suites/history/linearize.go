package main

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

// operation is a request as its client saw it. The answer is nil if the outcome is unknown.
type operation struct {
	client, store int
	request       request
	answer        *answer
	called, ended time.Duration
}

const never = time.Duration(math.MaxInt64)

// history is all that one round saw.
type history struct {
	operations []operation
	watches    []*watch
	// The earliest time at which each lease may expire.
	expiries map[int64]time.Duration
}

// compactionAsked tells whether, by that time, anyone had asked to compact to that revision or beyond.
func compactionAsked(compactions []operation, revision int64, by time.Duration) bool {
	return slices.ContainsFunc(compactions, func(o operation) bool { return o.request.At >= revision && o.called <= by })
}

func (h *history) where(wanted func(operation) bool) []operation {
	return slices.DeleteFunc(slices.Clone(h.operations), func(o operation) bool { return !wanted(o) })
}

// timeline is the store's past as a watcher told it, indexed by revision. The model takes nothing in it on trust:
// it moves to a revision only by a request that makes exactly those events.
type timeline struct {
	events [][]event
	keys   []snapshot
	// When any watcher first had this revision or a later one.
	watched []time.Duration
}

func (t *timeline) last() int64 { return int64(len(t.events) - 1) }

// makes tells whether the request, carried out just before that revision, would make it.
func (t *timeline) makes(r request, revision int64) (answer, bool) {
	if revision < 2 || revision > t.last() {
		return answer{}, false
	}
	out, events := r.apply(t.keys[revision-1], revision-1)
	return out, slices.Equal(events, t.events[revision])
}

// leaseEnds is when each lease may be gone though no client was told: by expiry, or by a revocation without answer.
func (h *history) leaseEnds() map[int64]time.Duration {
	ends := map[int64]time.Duration{}
	for lease, expiry := range h.expiries {
		ends[lease] = expiry
	}
	for _, o := range h.operations {
		if o.request.Verb == revoke && o.answer == nil {
			ends[o.request.Lease] = min(ends[o.request.Lease], o.called)
		}
	}
	return ends
}

// resolve leaves no outcome unknown. Each revision that no answered request made must be the work of a request
// without answer, or of a lease's end, that began before the revision was seen and made no other. That one gets the
// answer it would have had. The remaining ones changed no key, and are left out.
func resolve(h *history, t *timeline) (resolved []operation, recovered int, err error) {
	seen := slices.Clone(t.watched)
	var suspects []operation
	for _, o := range h.operations {
		if o.answer != nil {
			resolved = append(resolved, o)
			revision := min(o.answer.Revision, t.last())
			seen[revision] = min(seen[revision], o.ended)
		} else if v := o.request.Verb; v == put || v == remove || v == txn {
			suspects = append(suspects, o)
		}
	}
	for revision := t.last() - 1; revision > 0; revision-- {
		seen[revision] = min(seen[revision], seen[revision+1])
	}
	for lease, end := range h.leaseEnds() {
		suspects = append(suspects, operation{request: request{Verb: revoke, Lease: lease}, called: end, store: -1})
	}

	made := make([]bool, len(t.events))
	for i, o := range resolved {
		revision := o.answer.Revision
		if out, makes := t.makes(o.request, revision); makes && out.equal(*o.answer) && o.called <= seen[revision] {
			made[revision] = true
			// What a watcher has seen, every later read must see. A revocation's answer does not say if it wrote.
			if o.request.Verb != revoke {
				resolved[i].ended = min(o.ended, t.watched[revision])
			}
		}
	}

	// Values are unique but deletes are alike, so this is a matching, found by augmenting paths.
	candidates, blamed := map[int64][]int{}, map[int]int64{}
	var assign func(revision int64, tried map[int]bool) bool
	assign = func(revision int64, tried map[int]bool) bool {
		for _, i := range candidates[revision] {
			if !tried[i] {
				tried[i] = true
				if other, taken := blamed[i]; !taken || assign(other, tried) {
					blamed[i] = revision
					return true
				}
			}
		}
		return false
	}
	for revision := int64(2); revision <= t.last(); revision++ {
		if made[revision] {
			continue
		}
		for i, o := range suspects {
			if _, makes := t.makes(o.request, revision); makes && o.called <= seen[revision] {
				candidates[revision] = append(candidates[revision], i)
			}
		}
		if !assign(revision, map[int]bool{}) && err == nil {
			err = fmt.Errorf("no request explains revision %d: %+v", revision, t.events[revision])
		}
	}
	for i, revision := range blamed {
		o := suspects[i]
		out, _ := t.makes(o.request, revision)
		o.client, o.answer, o.ended = inferred, &out, seen[revision]
		// Any candidate may have been the one.
		for _, other := range candidates[revision] {
			o.called = min(o.called, suspects[other].called)
		}
		resolved = append(resolved, o)
		if o.request.Verb != revoke {
			recovered++
		}
	}
	return resolved, recovered, err
}

// inferred is the client number of the operations that resolve answered.
const inferred = clients + 1

type state struct {
	revision, compacted int64
	// One bit for each lease that is known to be gone.
	gone [maxLeases/64 + 1]uint64
}

func (s state) isGone(lease int64) bool { return s.gone[lease/64]&(1<<(lease%64)) != 0 }

func (s state) without(lease int64) state {
	s.gone[lease/64] |= 1 << (lease % 64)
	return s
}

func model(h *history, t *timeline) porcupine.Model {
	leaseEnds := h.leaseEnds()
	unanswered := h.where(func(o operation) bool { return o.request.Verb == compact && o.answer == nil })
	step := func(s state, o operation) (bool, state) {
		r, keys := o.request, t.keys[s.revision]
		lease := r.needs(keys)
		switch o.answer.Refusal {
		case noLease:
			ended := lease != 0 && leaseEnds[lease] <= o.ended && len(keys.leased(lease)) == 0
			return s.isGone(lease) || ended, s.without(lease)
		case compacted:
			least := r.At
			if r.Verb == get {
				least++
			}
			possible := r.At != 0 && (s.compacted >= least || compactionAsked(unanswered, least, o.ended))
			s.compacted = max(s.compacted, least)
			return possible, s
		}
		if r.Verb == compact {
			possible := s.compacted < r.At && r.At <= s.revision
			s.compacted = r.At
			return possible, s
		}
		if ahead := o.answer.Revision - s.revision; ahead < 0 || ahead > 1 || s.isGone(lease) {
			return false, s
		}
		if r.At != 0 {
			if r.At < s.compacted || r.At > s.revision {
				return false, s
			}
			keys = t.keys[r.At]
		}
		out, events := r.apply(keys, s.revision)
		if !out.equal(*o.answer) || out.Revision > t.last() {
			return false, s
		}
		if r.Verb == revoke && o.client != inferred {
			s = s.without(lease)
		}
		s.revision = out.Revision
		return len(events) == 0 || slices.Equal(events, t.events[s.revision]), s
	}
	return porcupine.Model{
		Init: func() any { return state{revision: 1} },
		Step: func(s, o, _ any) (bool, any) { return step(s.(state), o.(operation)) },
		DescribeOperation: func(input, _ any) string {
			o := input.(operation)
			return fmt.Sprintf("store %d: %v → %v", o.store, o.request, *o.answer)
		},
		DescribeState: func(described any) string {
			s := described.(state)
			return fmt.Sprintf("revision %d, compacted %d: %v", s.revision, s.compacted, t.keys[s.revision])
		},
	}
}

// linearize draws the history at that path unless it is linearizable.
func linearize(m porcupine.Model, resolved []operation, path string) error {
	operations := make([]porcupine.Operation, len(resolved))
	for i, o := range resolved {
		operations[i] = porcupine.Operation{ClientId: o.client, Input: o, Call: int64(o.called), Return: int64(o.ended)}
	}
	verdict, info := porcupine.CheckOperationsVerbose(m, operations, patience)
	if verdict == porcupine.Ok {
		return nil
	}
	if err := porcupine.VisualizePath(m, info, path); err != nil {
		path = err.Error()
	}
	if verdict == porcupine.Unknown {
		return fmt.Errorf("the check ran out of time; see %s", path)
	}
	return fmt.Errorf("not linearizable; see %s\n%s", path, firstStuck(m, resolved, info))
}

// firstStuck describes the earliest operation to end that the longest linearization lacks.
func firstStuck(m porcupine.Model, resolved []operation, info porcupine.LinearizationInfo) string {
	var longest []int
	for _, partial := range info.PartialLinearizations()[0] {
		if len(partial) > len(longest) {
			longest = partial
		}
	}
	s, placed := m.Init(), map[int]bool{}
	for _, i := range longest {
		_, s = m.Step(s, resolved[i], nil)
		placed[i] = true
	}
	stuck := operation{ended: never}
	for i, o := range resolved {
		if !placed[i] && o.ended < stuck.ended {
			stuck = o
		}
	}
	return fmt.Sprintf("  from %v to %v, %s\n  cannot follow %s",
		stuck.called, stuck.ended, m.DescribeOperation(stuck, nil), m.DescribeState(s))
}
