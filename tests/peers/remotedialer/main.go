// The tunnel's other end, made of the library that k3s uses. DIR is laid out as a server's tls directory.
//
//	remotedialer agents DIR ADDRESS COUNT   opens tunnels as node-0, node-1…, and prints "connected"
//	remotedialer server DIR TARGET          prints two addresses: one takes a tunnel, the other leads through it to TARGET
package main

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"io"
	"log"
	"math/big"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gorilla/websocket"
	"github.com/rancher/remotedialer"
	"github.com/sirupsen/logrus"
)

func main() {
	logrus.SetLevel(logrus.ErrorLevel)
	switch args := os.Args[1:]; {
	case len(args) == 4 && args[0] == "agents":
		agents(args[1], args[2], must(strconv.Atoi(args[3])))
	case len(args) == 3 && args[0] == "server":
		server(args[1], args[2])
	default:
		log.Fatal("usage: remotedialer agents DIR ADDRESS COUNT | server DIR TARGET")
	}
}

func agents(dir, address string, count int) {
	authority, roots := pair(dir, "client-ca"), pool(dir, "server-ca")
	onlyLoopback := func(protocol, target string) bool {
		return protocol == "tcp" && strings.HasPrefix(target, "127.0.0.1:")
	}
	for n := range count {
		identity := []tls.Certificate{kubelet(authority, n)}
		dialer := &websocket.Dialer{TLSClientConfig: &tls.Config{RootCAs: roots, ServerName: "kubernetes", Certificates: identity}}
		connected := make(chan struct{})
		go func() {
			announce := func(context.Context, *remotedialer.Session) error { close(connected); return nil }
			url := "wss://" + address + "/v1-k3s/connect"
			log.Fatal(remotedialer.ConnectToProxy(context.Background(), url, nil, onlyLoopback, dialer, announce))
		}()
		<-connected
	}
	fmt.Println("connected")
	select {}
}

func kubelet(authority tls.Certificate, n int) tls.Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		SerialNumber: big.NewInt(int64(n + 1)),
		Subject:      pkix.Name{CommonName: fmt.Sprintf("system:node:node-%d", n), Organization: []string{"system:nodes"}},
		NotBefore:    authority.Leaf.NotBefore,
		NotAfter:     authority.Leaf.NotAfter,
		KeyUsage:     x509.KeyUsageDigitalSignature,
		ExtKeyUsage:  []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	leaf := must(x509.CreateCertificate(rand.Reader, template, authority.Leaf, key.Public(), authority.PrivateKey))
	return tls.Certificate{Certificate: [][]byte{leaf, authority.Leaf.Raw}, PrivateKey: key}
}

func server(dir, target string) {
	const node = "the node"
	tunnels := remotedialer.New(func(*http.Request) (string, bool, error) { return node, true, nil }, remotedialer.DefaultErrorWriter)
	routes := http.NewServeMux()
	routes.Handle("/v1-k3s/connect", tunnels)
	door := must(tls.Listen("tcp", "127.0.0.1:0", &tls.Config{
		Certificates: []tls.Certificate{pair(dir, "serving")},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    pool(dir, "client-ca"),
	}))
	go func() { log.Fatal(http.Serve(door, routes)) }()

	entrance := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(door.Addr(), entrance.Addr())
	for {
		near := must(entrance.Accept())
		go func() {
			defer near.Close()
			far, err := tunnels.Dialer(node)(context.Background(), "tcp", target)
			if err != nil {
				return
			}
			go func() { io.Copy(far, near); far.Close() }()
			io.Copy(near, far)
		}()
	}
}

func pair(dir, stem string) tls.Certificate {
	return must(tls.LoadX509KeyPair(filepath.Join(dir, stem+".crt"), filepath.Join(dir, stem+".key")))
}

func pool(dir, stem string) *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(must(os.ReadFile(filepath.Join(dir, stem+".crt"))))
	return pool
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
