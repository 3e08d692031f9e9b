// Package embed stands in for etcd's package of that name, as far as Kubernetes's storage tests use it. Each server
// that they start is a `coracle store serve` on an empty database, and no file of theirs is changed.
//
// CORACLE is the program. CORACLE_ENDPOINT is the database, with {} where each server puts a name of its own.
package embed

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

type Config struct {
	Dir                         string
	WatchProgressNotifyInterval time.Duration
	ClientTLSInfo               plainText

	// The tests set these, which mean nothing here: there are no peers, and syncing stays on.
	Name, InitialCluster                  string
	ListenPeerUrls, AdvertisePeerUrls     []url.URL
	ListenClientUrls, AdvertiseClientUrls []url.URL
	UnsafeNoFsync                         bool
	ZapLoggerBuilder                      any
}

// NewConfig has etcd's interval, so that no test gets a notice that it does not expect.
func NewConfig() *Config                             { return &Config{WatchProgressNotifyInterval: 10 * time.Minute} }
func (*Config) InitialClusterFromName(string) string { return "" }
func NewZapLoggerBuilder(any) any                    { return nil }

type plainText struct{}

func (plainText) ClientConfig() (*tls.Config, error) { return nil, nil }

type Etcd struct {
	Server *Server
}

func (e *Etcd) Close()            { e.Server.Stop() }
func (e *Etcd) Err() <-chan error { return e.Server.failure }

type Server struct {
	process      *os.Process
	dir          string
	stopping     atomic.Bool
	ready, ended chan struct{}
	failure      chan error
}

func (s *Server) ReadyNotify() <-chan struct{} { return s.ready }
func (s *Server) Cluster() *Server             { return s }
func (s *Server) ClientURLs() []string         { return []string{"unix://" + s.socket()} }
func (s *Server) socket() string               { return filepath.Join(s.dir, "socket") }

func (s *Server) Stop() {
	s.stopping.Store(true)
	s.process.Kill()
	<-s.ended
	os.RemoveAll(s.dir)
}

var started atomic.Int64

func StartEtcd(config *Config) (*Etcd, error) {
	endpoint := os.Getenv("CORACLE_ENDPOINT")
	if !strings.Contains(endpoint, "{}") {
		return nil, errors.New("set CORACLE_ENDPOINT to an endpoint with {} in the database's name")
	}
	endpoint = strings.ReplaceAll(endpoint, "{}", fmt.Sprintf("%d_%d", os.Getpid(), started.Add(1)))
	// Config.Dir is named after the test, which can be too long for a socket.
	dir, err := os.MkdirTemp("", "store")
	if err != nil {
		return nil, err
	}
	s := &Server{dir: dir, ready: make(chan struct{}), ended: make(chan struct{}), failure: make(chan error, 1)}
	var log strings.Builder
	command := exec.Command(os.Getenv("CORACLE"), "store", "serve", "--endpoint", endpoint, "--listen", s.ClientURLs()[0],
		"--watch-progress-notify-interval", config.WatchProgressNotifyInterval.String())
	command.Stderr = &log
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := command.Start(); err != nil {
		return nil, err
	}
	s.process = command.Process
	go func() {
		if err := command.Wait(); !s.stopping.Load() {
			s.failure <- fmt.Errorf("the store ended (%v): %s", err, &log)
		}
		close(s.failure)
		close(s.ended)
	}()
	for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); {
		if connection, err := net.Dial("unix", s.socket()); err == nil {
			connection.Close()
			close(s.ready)
			return &Etcd{Server: s}, nil
		}
		select {
		case err := <-s.failure:
			return nil, err
		case <-time.After(5 * time.Millisecond):
		}
	}
	s.Stop()
	return nil, fmt.Errorf("the store never listened: %s", &log)
}
