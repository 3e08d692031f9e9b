package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"
)

const (
	clients   = 8
	hotKeys   = 8
	maxLeases = 1000
	// The shortest that a lease can be.
	shortLease = 2 * time.Second
	// After this a client gives up on a request, whose outcome is then unknown.
	requestTime = time.Second
	// After a failure.
	breather = 20 * time.Millisecond
)

var everything = span{"/", "0"}

func hotKey(i int) string { return fmt.Sprint("/hot/", i) }

// client has one request under way at a time. Every value that it writes is unique.
type client struct {
	*round
	id, store, sent int
	random          *rand.Rand
	// The revisions of the keys, and of the store, as it last heard of them.
	modified map[string]int64
	revision int64
}

func (r *round) client(id int) *client {
	return &client{round: r, id: id, store: id % len(r.stores), random: r.random(id), modified: map[string]int64{}}
}

func (c *client) work(ctx context.Context) {
	for ctx.Err() == nil {
		if c.random.IntN(10) == 0 {
			c.store = c.random.IntN(len(c.stores))
		}
		c.act()
		time.Sleep(time.Duration(c.random.IntN(4000)) * time.Microsecond)
	}
}

func single(a action) request { return request{Verb: a.Verb, Then: []action{a}} }

func (c *client) put(key string, lease int64) action {
	c.sent++
	return action{Verb: put, span: span{Key: key}, Value: fmt.Sprintf("%d.%d", c.id, c.sent), Lease: lease}
}

func (c *client) unchanged(key string) condition { return condition{key, c.modified[key]} }

func (c *client) act() {
	order := c.random.Perm(hotKeys)
	key, second, third := hotKey(order[0]), hotKey(order[1]), hotKey(order[2])
	read := action{Verb: get, span: span{Key: key}, Limit: 1}
	list := action{Verb: get, span: everything, Limit: c.random.Int64N(3) * 4}
	// As kube-apiserver writes.
	guarded := func(a action) request {
		return request{Verb: txn, If: []condition{c.unchanged(key)}, Then: []action{a}, Else: []action{read}}
	}
	switch dice := c.random.IntN(100); {
	case dice < 14:
		c.do(single(read))
	case dice < 24:
		c.do(single(list))
	case dice < 32:
		c.do(request{Verb: get, Then: []action{list}, At: max(1, c.revision-c.random.Int64N(40))})
	case dice < 54:
		c.do(guarded(c.put(key, 0)))
	case dice < 60:
		c.do(guarded(action{Verb: remove, span: span{Key: key}}))
	case dice < 65:
		c.do(guarded(c.put(key, c.recentLease())))
	case dice < 75:
		c.do(single(c.put(key, 0)))
	case dice < 79:
		c.do(single(c.put(key, c.recentLease())))
	case dice < 82:
		c.do(single(action{Verb: remove, span: span{Key: key}}))
	case dice < 84:
		c.do(single(action{Verb: remove, span: span{key, hotKey(min(order[0]+3, hotKeys))}}))
	case dice < 92:
		c.do(request{Verb: txn, If: []condition{c.unchanged(key), c.unchanged(second)},
			Then: []action{c.put(second, 0), {Verb: remove, span: span{Key: third}}, c.put(key, 0), list},
			Else: []action{read, c.put(third, 0), c.put(second, 0)}})
	case dice < 95:
		c.grant()
	case dice < 96:
		c.renew(c.recentLease())
	case dice < 98:
		if lease := c.recentLease(); lease != 0 {
			c.do(request{Verb: revoke, Lease: lease})
		}
	default:
		c.compact(c.random.Int64N(20))
	}
}

// compact goes as far as the keepers allow, less the margin.
func (c *client) compact(margin int64) {
	if at := min(c.watchers[0].next.Load(), c.watchers[1].next.Load()) - 1 - margin; at > 0 {
		c.do(request{Verb: compact, At: at})
	}
}

// do sends the request and records it. It returns nil if the outcome is unknown.
func (c *client) do(r request) *answer {
	ctx, cancel := context.WithTimeout(context.Background(), requestTime)
	defer cancel()
	o := operation{client: c.id, store: c.store, request: r, called: c.now()}
	out, err := send(ctx, c.stores[c.store].connection, r)
	o.ended = c.now()
	if err == nil {
		o.answer = &out
	}
	c.record(func(h *history) { h.operations = append(h.operations, o) })
	if err != nil {
		c.failed(r, err)
		return nil
	}
	c.stores[c.store].answered.Add(1)
	c.revision = max(c.revision, out.Revision)
	actions := r.Then
	if out.Else {
		actions = r.Else
	}
	for i, found := range out.Results[:min(len(actions), len(out.Results))] {
		delete(c.modified, actions[i].Key)
		if actions[i].Verb == put {
			c.modified[actions[i].Key] = out.Revision
		} else if actions[i].Verb == get && r.At == 0 {
			for _, e := range found.Entries {
				c.modified[e.Key] = e.Modified
			}
		}
	}
	return &out
}

func (c *client) failed(what any, err error) {
	c.stores[c.store].failed.Add(1)
	if !isOutage(err) {
		c.complain(fmt.Errorf("store %d answered %v with: %w", c.store, what, err))
	}
	time.Sleep(breather)
}

// recentLease is one of the last few that were granted, which may have ended; or zero.
func (c *client) recentLease() (lease int64) {
	c.record(func(*history) {
		if n := len(c.granted); n > 0 {
			lease = c.granted[n-1-c.random.IntN(min(n, 3))]
		}
	})
	return lease
}

func (c *client) grant() {
	lease := c.leases.Add(1)
	if lease > maxLeases {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), requestTime)
	defer cancel()
	called := c.now()
	if err := grant(ctx, c.stores[c.store].connection, lease, shortLease); err != nil {
		c.failed("a grant", err)
		return
	}
	c.record(func(h *history) {
		h.expiries[lease] = called + shortLease
		c.granted = append(c.granted, lease)
	})
	// Only the lease's end removes this key.
	c.do(single(c.put(fmt.Sprint("/leased/", lease), lease)))
}

func (c *client) renew(lease int64) {
	ctx, cancel := context.WithTimeout(context.Background(), requestTime)
	defer cancel()
	called := c.now()
	if renewed, err := renew(ctx, c.stores[c.store].connection, lease); err != nil {
		c.failed("a renewal", err)
	} else if renewed {
		c.record(func(h *history) { h.expiries[lease] = max(h.expiries[lease], called+shortLease) })
	}
}
