package main

import (
	"crypto/tls"
	"log"
	"time"

	"coracle.test/drivers/rig"
)

const (
	pingInterval = 7 * time.Second
	report       = `{"version": "v1.34.1", "nodes": 3}` + "\n"
)

// Opens a member's tunnel as a connector does, and keeps it until it is closed.
func open(name string, config *tls.Config) (*rig.Tunnel, error) {
	tunnel, err := rig.OpenTunnel(config, "/v1-coracle/hub/connect/"+name, pingInterval,
		"Authorization: Bearer "+secret(name), "Coracle-Cluster-Uid: uid-"+name, "Coracle-Connector: "+name)
	if err != nil {
		return nil, err
	}
	go tunnel.Serve(limit, func(frame rig.Frame) {
		if frame.Kind != rig.Connect || string(frame.Payload) != "tcp/control" {
			log.Fatalf("the hub sent %q to an idle member", frame.Payload)
		}
		tunnel.Send(rig.Frame{Stream: frame.Stream, Kind: rig.Data, Payload: []byte(report)})
	})
	return tunnel, nil
}
