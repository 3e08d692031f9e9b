// Command history runs clients and watchers against stores that it kills and stops, and judges what they saw:
// requests must be linearizable, and every watcher must see one and the same gapless sequence.
//
// With several stores it also prints "kill the database" and "start the database", and each time waits for a line on
// its input. The seed fixes the clients' choices and the order of faults, but not their timing.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

var (
	coracle  = flag.String("coracle", "coracle", "the program")
	endpoint = flag.String("endpoint", "", "the database, with {} where each round puts its seed")
	stores   = flag.Int("stores", 1, "how many stores share it")
	seed     = flag.Uint64("seed", 1, "the seed of the first round")
	rounds   = flag.Uint64("rounds", 1, "how many rounds")
	lie      = flag.String("plant", "", "a lie for a proxy to tell, in place of the faults")
	evidence = flag.String("evidence", ".", "where a round that fails leaves its logs and the drawing of its history")
)

// Long enough for a heavily loaded machine.
const patience = 2 * time.Minute

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	flag.Parse()
	tally := map[string]int{}
	for seed, end := *seed, *seed+*rounds; seed < end; seed++ {
		r := &round{seed: seed, tally: tally, began: time.Now(), dir: filepath.Join(*evidence, fmt.Sprint("seed-", seed)),
			endpoint: strings.ReplaceAll(*endpoint, "{}", fmt.Sprint(seed))}
		r.history.expiries = map[int64]time.Duration{}
		must(0, errors.Join(os.RemoveAll(r.dir), os.MkdirAll(r.dir, 0o755)))
		r.run()
		r.judge()
		if len(r.complaints) > 0 {
			fmt.Printf("seed %d failed; see %s\n%v\n", seed, r.dir, errors.Join(r.complaints...))
			os.Exit(1)
		}
		os.RemoveAll(r.dir)
	}
	for _, name := range slices.Sorted(maps.Keys(tally)) {
		fmt.Printf("%s: %d\n", name, tally[name])
	}
}

// round is one history, on a database of its own.
type round struct {
	seed          uint64
	endpoint, dir string
	began         time.Time
	stores        []*store
	watchers      []*watcher
	leases        atomic.Int64
	ending        atomic.Bool
	// These two belong to the goroutine that causes the faults.
	tally map[string]int
	diary *os.File

	lock       sync.Mutex
	history    history
	granted    []int64
	complaints []error
}

func (r *round) now() time.Duration { return time.Since(r.began) }

func (r *round) random(stream int) *rand.Rand { return rand.New(rand.NewPCG(r.seed, uint64(stream))) }

func (r *round) record(change func(*history)) {
	r.lock.Lock()
	defer r.lock.Unlock()
	change(&r.history)
}

func (r *round) complain(err error) {
	r.record(func(*history) {
		if err != nil && len(r.complaints) < 10 {
			r.complaints = append(r.complaints, err)
		}
	})
}

// await waits no longer once the round has failed.
func (r *round) await(what string, holds func() bool) {
	for deadline, failed := r.now()+patience, false; !failed && !holds(); time.Sleep(5 * time.Millisecond) {
		if r.now() > deadline {
			r.complain(fmt.Errorf("gave up at %v waiting for %s", r.now(), what))
		}
		r.record(func(*history) { failed = len(r.complaints) > 0 })
	}
}

// together runs n tasks, and returns what ends them and waits.
func together(n int, task func(context.Context, int)) func() {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	for i := range n {
		running.Add(1)
		go func() {
			defer running.Done()
			task(ctx, i)
		}()
	}
	return func() {
		cancel()
		running.Wait()
	}
}

func (r *round) run() {
	r.diary = must(os.Create(filepath.Join(r.dir, "faults.log")))
	defer r.diary.Close()
	sockets := must(os.MkdirTemp("", "stores"))
	defer os.RemoveAll(sockets)
	for i := range *stores {
		s := r.newStore(i, sockets)
		r.stores = append(r.stores, s)
		r.start(s)
		defer s.kill()
		if *lie != "" {
			defer plant(*lie, s)()
		}
		defer s.connection.Close()
	}
	for _, s := range r.stores {
		r.await("a store to listen", s.listens)
	}
	r.watchers = watchers(*stores)
	defer together(len(r.watchers), func(ctx context.Context, i int) { r.follow(ctx, r.watchers[i], r.random(100+i)) })()
	endClients := together(clients, func(ctx context.Context, i int) { r.client(i).work(ctx) })
	own := r.client(clients)
	if *lie == "" {
		own.runFaults()
	} else {
		own.awaitAnswers(2 * answersBetweenFaults)
	}
	endClients()
	r.ending.Store(true)
	own.settle()
}

// settle waits until the leases have expired, as every store sees it, and every watcher has heard of it.
func (c *client) settle() {
	for c.store = range c.stores {
		c.await("the leases to expire", func() bool {
			time.Sleep(breather)
			got := c.do(single(action{Verb: get, span: everything}))
			isLeased := func(e entry) bool { return e.Lease != 0 }
			return got != nil && len(got.Results) == 1 && (*lie != "" || !slices.ContainsFunc(got.Results[0].Entries, isLeased))
		})
	}
	c.await("the last write", c.writes)
	for _, w := range c.watchers {
		c.await(w.name+" to catch up", func() bool { return w.next.Load() > c.revision })
	}
}

func (r *round) judge() {
	h := &r.history
	t, err := replay(h, r.watchers[0])
	if err != nil {
		r.complain(err)
		return
	}
	compactions := h.where(func(o operation) bool { return o.request.Verb == compact })
	for _, w := range h.watches {
		if err := w.check(t, compactions); err != nil {
			r.complain(fmt.Errorf("watch: %s on store %d from %d: %w", w.watcher.name, w.store, w.from, err))
			break
		}
		for _, m := range w.messages {
			r.tally["events watched"] += len(m.events)
			if m.compacted != 0 {
				r.tally["watches compacted"]++
			} else if len(m.events) == 0 {
				r.tally["progress notices"]++
			}
		}
	}
	resolved, recovered, err := resolve(h, t)
	r.complain(err)
	r.complain(linearize(model(h, t), resolved, filepath.Join(r.dir, "history.html")))

	answered := h.where(func(o operation) bool { return o.answer != nil })
	for _, v := range []verb{get, put, remove, txn, revoke, compact} {
		succeeded := func(o operation) bool { return o.request.Verb == v && o.answer.Refusal == "" }
		if *lie == "" && !slices.ContainsFunc(answered, succeeded) {
			r.complain(fmt.Errorf("no %s succeeded", v))
		}
	}
	r.tally["requests answered"] += len(answered)
	r.tally["requests without answer"] += len(h.operations) - len(answered)
	r.tally["requests without answer that wrote"] += recovered
	r.tally["leases expired with keys"] += len(resolved) - len(answered) - recovered
	r.tally["revisions"] += int(t.last())
}
