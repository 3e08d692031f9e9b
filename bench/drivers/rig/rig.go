// Package rig holds what the drivers share. They run on a server, and end at the first error.
package rig

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

const (
	Gateway = "127.0.0.1:6443"
	Keys    = "/var/lib/coracle/server/tls/"
)

func Must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// Trusting trusts the server CA in a directory of keys, and shows the given certificates.
func Trusting(keys string, own ...tls.Certificate) *tls.Config {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(Must(os.ReadFile(keys + "server-ca.crt")))
	return &tls.Config{RootCAs: roots, Certificates: own}
}

func Admin(keys string) *tls.Config {
	return Trusting(keys, Must(tls.LoadX509KeyPair(keys+"client-admin.crt", keys+"client-admin.key")))
}

// Each acts on the numbers below count, on so many at once.
func Each(count, atOnce int, act func(number int)) {
	var next atomic.Int64
	var running sync.WaitGroup
	for range atOnce {
		running.Add(1)
		go func() {
			defer running.Done()
			for number := int(next.Add(1)) - 1; number < count; number = int(next.Add(1)) - 1 {
				act(number)
			}
		}()
	}
	running.Wait()
}

// Await repeats an attempt until it works.
func Await(limit time.Duration, attempt func() error) {
	for began := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		if err := attempt(); err == nil {
			return
		} else if time.Since(began) > limit {
			log.Fatal(err)
		}
	}
}

// CPU is the time that all threads of a process have run, from its CPU clock (see clock_getcpuclockid).
func CPU(pid int) time.Duration {
	var spent syscall.Timespec
	_, _, errno := syscall.Syscall(syscall.SYS_CLOCK_GETTIME, uintptr(^pid<<3|2), uintptr(unsafe.Pointer(&spent)), 0)
	if errno != 0 {
		log.Fatalf("process %d: %v", pid, errno)
	}
	return time.Duration(spent.Nano())
}

// Anonymous is a process's anonymous memory.
func Anonymous(pid int) (kibibytes int) {
	_, rest, _ := strings.Cut(string(Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)))), "RssAnon:")
	Must(fmt.Sscan(rest, &kibibytes))
	return kibibytes
}
