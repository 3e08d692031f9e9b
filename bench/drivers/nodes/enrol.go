package main

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"os"
	"strings"

	"coracle.test/drivers/rig"
)

const tokenFile = "/var/lib/coracle/server/agent-token"

// What a node has from its join.
type papers struct {
	serving, kubelet, proxy, controller tls.Certificate
	// The digest of both CAs.
	authorities string
}

// Makes the requests of an agent's first join.
func (n *node) enrol() papers {
	token := strings.TrimSpace(string(rig.Must(os.ReadFile(tokenFile))))
	password := token[strings.LastIndex(token, ":")+1:]
	stranger := connect(rig.Trusting(rig.Keys))
	defer stranger.transport.CloseIdleConnections()
	stranger.send("GET", "/cacerts", "")

	agent := stranger.with("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte("node:"+password)))
	get := func(name string) string { return string(agent.send("GET", "/v1-k3s/"+name, "")) }
	get("config")
	get("apiservers")
	named := agent.with("K3s-Node-Name", n.name).with("K3s-Node-Password", rand.Text()).with("K3s-Node-IP", n.address.String())
	return papers{
		authorities: digest(get("server-ca.crt") + get("client-ca.crt")),
		serving:     certify(named, "serving-kubelet"),
		kubelet:     certify(named, "client-kubelet"),
		proxy:       certify(agent, "client-kube-proxy"),
		controller:  certify(agent, "client-k3s-controller"),
	}
}

func certify(agent client, leaf string) tls.Certificate {
	key := rig.Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	request := rig.Must(x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key))
	chain := agent.send("POST", "/v1-k3s/"+leaf+".crt", string(request))
	return rig.Must(tls.X509KeyPair(chain, armour("PRIVATE KEY", rig.Must(x509.MarshalPKCS8PrivateKey(key)))))
}

func armour(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}
