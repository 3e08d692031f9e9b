package main

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"time"

	"coracle.test/drivers/rig"
)

// An agent's.
const tunnelPing, tunnelPatience = 5 * time.Second, 13 * time.Second

func (n *node) openTunnel(own papers) {
	tunnel := rig.Must(rig.OpenTunnel(rig.Trusting(rig.Keys, own.kubelet), "/v1-k3s/connect", tunnelPing))
	go func() {
		streams := map[int64]net.Conn{}
		err := tunnel.Serve(tunnelPatience, func(frame rig.Frame) {
			switch stream, isOpen := streams[frame.Stream]; {
			case frame.Kind == rig.Connect:
				near, far := net.Pipe()
				streams[frame.Stream] = near
				go relay(near, tunnel, frame.Stream)
				go n.sayName(tls.Server(far, &tls.Config{Certificates: []tls.Certificate{own.serving}}))
			case frame.Kind == rig.Data && isOpen:
				stream.Write(frame.Payload)
			case frame.Kind == rig.End && isOpen:
				stream.Close()
				delete(streams, frame.Stream)
			}
		})
		complain("%s lost its tunnel: %v", n.name, err)
		n.openTunnel(own)
	}()
}

func relay(from net.Conn, tunnel *rig.Tunnel, stream int64) {
	for buffer := make([]byte, 16<<10); ; {
		length, err := from.Read(buffer)
		if err != nil {
			tunnel.Send(rig.Frame{Stream: stream, Kind: rig.End, Payload: []byte("EOF")})
			return
		}
		tunnel.Send(rig.Frame{Stream: stream, Kind: rig.Data, Payload: buffer[:length]})
	}
}

// The kubelet's answer to any request.
func (n *node) sayName(connection net.Conn) {
	defer connection.Close()
	if _, err := http.ReadRequest(bufio.NewReader(connection)); err == nil {
		fmt.Fprintf(connection, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s", len(n.name), n.name)
	}
}
