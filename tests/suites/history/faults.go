package main

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc"
)

// store is one `coracle store serve`, across its restarts.
type store struct {
	socket, log      string
	connection       *grpc.ClientConn
	process          *os.Process
	ended            chan struct{}
	killed           atomic.Bool
	answered, failed atomic.Int64
}

func (r *round) newStore(i int, sockets string) *store {
	s := &store{socket: filepath.Join(sockets, fmt.Sprint(i)), log: filepath.Join(r.dir, fmt.Sprintf("store-%d.log", i))}
	s.connection = dial(s.socket)
	return s
}

func (r *round) start(s *store) {
	log := must(os.OpenFile(s.log, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o644))
	defer log.Close()
	fmt.Fprintln(log, "== started at", r.now())
	command := exec.Command(*coracle, "store", "serve", "--endpoint", r.endpoint, "--listen", "unix://"+s.socket,
		"--watch-progress-notify-interval", "100ms")
	command.Stderr, command.SysProcAttr = log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	must(0, command.Start())
	s.process, s.ended = command.Process, make(chan struct{})
	s.killed.Store(false)
	go func() {
		if err := command.Wait(); !s.killed.Load() {
			r.complain(fmt.Errorf("a store ended by itself (%v); see %s", err, s.log))
		}
		close(s.ended)
	}()
}

func (s *store) listens() bool {
	connection, err := net.Dial("unix", s.socket)
	return err == nil && connection.Close() == nil
}

func (s *store) kill() {
	s.killed.Store(true)
	s.process.Kill()
	<-s.ended
}

// disturb does something to a store, and waits until a client has suffered from it.
func (r *round) disturb(s *store, fault string, cause func()) {
	failed := s.failed.Load()
	fmt.Fprintln(r.diary, r.now(), fault, filepath.Base(s.log))
	cause()
	r.await("a client to notice: "+fault, func() bool { return s.failed.Load() > failed })
	r.tally[fault]++
}

func (c *client) anyStore() *store { return c.stores[c.random.IntN(len(c.stores))] }

func (c *client) killStore() {
	s := c.anyStore()
	c.disturb(s, "stores killed", s.kill)
	c.start(s)
}

func (c *client) killAllStores() {
	c.disturb(c.anyStore(), "kills of all stores", func() {
		for _, s := range c.stores {
			s.kill()
		}
	})
	for _, s := range c.stores {
		c.start(s)
	}
}

func (c *client) stopStore() {
	s := c.anyStore()
	c.disturb(s, "stores stopped", func() { s.process.Signal(syscall.SIGSTOP) })
	// It will wake to find that what it has missed is compacted.
	if len(c.stores) > 1 {
		c.moveFrom(s)
		c.compact(0)
	}
	s.process.Signal(syscall.SIGCONT)
}

func (c *client) moveFrom(s *store) {
	for c.stores[c.store] == s {
		c.store = c.random.IntN(len(c.stores))
	}
}

func (c *client) writes() bool { return c.do(single(c.put(hotKey(0), 0))) != nil }

// stopLockHolder stops stores until that holds up another's write, and goes on only when the others have taken over.
func (c *client) stopLockHolder() {
	c.await("a store to be stopped with the lock", func() bool {
		s := c.anyStore()
		c.moveFrom(s)
		s.process.Signal(syscall.SIGSTOP)
		defer s.process.Signal(syscall.SIGCONT)
		if c.writes() {
			c.tally["brief stops"]++
			return false
		}
		fmt.Fprintln(c.diary, c.now(), "stopped with the lock", filepath.Base(s.log))
		c.await("the others to take the lock from a stopped store", c.writes)
		c.tally["stores stopped with the lock"]++
		return true
	})
}

var replies = bufio.NewReader(os.Stdin)

// askCaller leaves the database's server to whoever started it.
func askCaller(order string) {
	fmt.Println(order)
	must(replies.ReadString('\n'))
}

func (c *client) killDatabase() {
	c.disturb(c.anyStore(), "databases killed", func() { askCaller("kill the database") })
	askCaller("start the database")
}

// runFaults lets the clients work before each fault, and after it on every store.
func (c *client) runFaults() {
	faults := []func(){c.killStore, c.killStore, c.killStore, c.killAllStores, c.stopStore}
	if len(c.stores) > 1 {
		faults = append(faults, c.stopLockHolder, c.killDatabase, c.killDatabase)
	}
	c.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	for _, fault := range faults {
		c.awaitAnswers(answersBetweenFaults)
		fault()
	}
	c.awaitAnswers(answersBetweenFaults)
}

const answersBetweenFaults = 200

func (c *client) awaitAnswers(total int) {
	var goals []int64
	for i, s := range c.stores {
		c.store = i
		c.await(fmt.Sprintf("store %d to write", i), c.writes)
		goals = append(goals, s.answered.Load()+int64(total/len(c.stores)))
	}
	for i, s := range c.stores {
		c.await(fmt.Sprintf("store %d to answer", i), func() bool { return s.answered.Load() >= goals[i] })
	}
}
