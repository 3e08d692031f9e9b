//go:build kubernetes

// Package suites keeps in go.mod what `go test k8s.io/apiserver/pkg/storage/etcd3` needs. The tag is never set, which
// spares `go vet` all of Kubernetes.
package suites

import _ "k8s.io/apiserver/pkg/storage/etcd3"
