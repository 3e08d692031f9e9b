package main

import (
	"math/rand/v2"
	"slices"
	"time"
)

type faultKind string

const (
	killChild   faultKind = "child"
	killCoracle faultKind = "SIGKILL"
	stopCoracle faultKind = "stop"
	cutHost     faultKind = "cut"
	powerOff    faultKind = "power-off"
)

var faultKinds = []faultKind{killChild, killCoracle, stopCoracle, cutHost, powerOff}

// Past the 50 s after which a silent node is given up, and far from the 5 minutes after which its pods are.
const longestHold = 65 * time.Second

type fault struct {
	kind faultKind
	host string
	// Picks among the host's children, in the order of their names.
	child int
	// The delay lets faults meet every step of a round.
	delay, hold time.Duration
}

// plan deals the kinds from a shuffled deck, so that each quarter of a run has much the same mix.
func plan(seed uint64, count int) []fault {
	random := rand.New(rand.NewPCG(seed, 0))
	upTo := func(limit time.Duration) time.Duration { return time.Duration(random.Int64N(int64(limit))) }
	mortal := slices.DeleteFunc(slices.Clone(hosts), func(host string) bool { return slices.Contains(longLived, host) })
	var faults []fault
	for len(faults) < count {
		// There are many children to go through.
		deck := append([]faultKind{killChild, killChild}, faultKinds...)
		for _, card := range random.Perm(len(deck)) {
			among := mortal
			if deck[card] == killChild || deck[card] == cutHost {
				among = hosts
			}
			faults = append(faults, fault{deck[card], among[random.IntN(len(among))], random.Int(), upTo(roundPace), upTo(longestHold)})
		}
	}
	return faults[:count]
}
