package main

import (
	"context"
	"net"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
)

// liar is a proxy before a sound store that now and then tells one kind of lie, to show that the checks catch it.
type liar struct {
	pb.UnimplementedKVServer
	pb.UnimplementedLeaseServer
	lie     string
	store   *grpc.ClientConn
	chances atomic.Int64
}

// plant puts a liar between the store and its clients, and returns what ends it.
func plant(lie string, s *store) func() {
	l, server := &liar{lie: lie, store: s.connection}, grpc.NewServer()
	pb.RegisterKVServer(server, l)
	pb.RegisterLeaseServer(server, l)
	pb.RegisterWatchServer(server, l)
	go server.Serve(must(net.Listen("unix", s.socket+".liar")))
	s.connection = dial(s.socket + ".liar")
	return func() {
		server.Stop()
		l.store.Close()
	}
}

func (l *liar) tells(lie string) bool { return l.lie == lie && l.chances.Add(1)%5 == 0 }
func (l *liar) kv() pb.KVClient       { return pb.NewKVClient(l.store) }

func (l *liar) Range(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	got, err := l.kv().Range(ctx, r)
	if err == nil && r.Revision == 0 && got.Header.Revision > 10 && l.tells("stale-read") {
		// True in itself, as a lagging server's answer would be.
		r.Revision = got.Header.Revision - 5
		if old, err := l.kv().Range(ctx, r); err == nil {
			old.Header.Revision = r.Revision
			return old, nil
		}
	}
	return got, err
}

func (l *liar) Put(ctx context.Context, r *pb.PutRequest) (*pb.PutResponse, error) {
	if l.tells("lost-write") {
		if got, err := l.kv().Range(ctx, &pb.RangeRequest{Key: r.Key}); err == nil && len(got.Kvs) > 0 {
			got.Header.Revision++
			return &pb.PutResponse{Header: got.Header, PrevKv: got.Kvs[0]}, nil
		}
	}
	if r.Lease != 0 && l.lie == "early-expiry" {
		defer l.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: r.Lease})
	}
	if l.tells("repeated-write") {
		l.kv().Put(ctx, r)
	}
	return l.kv().Put(ctx, r)
}

func (l *liar) Txn(ctx context.Context, r *pb.TxnRequest) (*pb.TxnResponse, error) {
	if l.tells("ignored-condition") {
		r.Compare = nil
	}
	return l.kv().Txn(ctx, r)
}

func (l *liar) DeleteRange(ctx context.Context, r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	return l.kv().DeleteRange(ctx, r)
}

func (l *liar) Compact(ctx context.Context, r *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	return l.kv().Compact(ctx, r)
}

func (l *liar) LeaseGrant(ctx context.Context, r *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error) {
	return pb.NewLeaseClient(l.store).LeaseGrant(ctx, r)
}

func (l *liar) LeaseRevoke(ctx context.Context, r *pb.LeaseRevokeRequest) (*pb.LeaseRevokeResponse, error) {
	return pb.NewLeaseClient(l.store).LeaseRevoke(ctx, r)
}

func (l *liar) LeaseKeepAlive(client pb.Lease_LeaseKeepAliveServer) error {
	store, err := pb.NewLeaseClient(l.store).LeaseKeepAlive(client.Context())
	if err != nil {
		return err
	}
	go pipe(client.Recv, store.Send)
	return pipe(store.Recv, client.Send)
}

func (l *liar) Watch(client pb.Watch_WatchServer) error {
	store, err := pb.NewWatchClient(l.store).Watch(client.Context())
	if err != nil {
		return err
	}
	go pipe(client.Recv, store.Send)
	return pipe(store.Recv, func(r *pb.WatchResponse) error {
		switch n := len(r.Events); {
		case n > 0 && l.tells("dropped-event"):
			return nil
		case n > 1 && l.tells("swapped-events"):
			slices.Reverse(r.Events)
		case n > 0 && l.tells("wrong-previous"):
			r.Events[0].PrevKv = &mvccpb.KeyValue{Key: r.Events[0].Kv.Key, Value: []byte("never written")}
		case n > 0 && l.tells("early-progress"):
			client.Send(&pb.WatchResponse{Header: r.Header, WatchId: r.WatchId})
		}
		return client.Send(r)
	})
}

func pipe[T any](receive func() (T, error), send func(T) error) error {
	for {
		message, err := receive()
		if err == nil {
			err = send(message)
		}
		if err != nil {
			return err
		}
	}
}
