package main

import (
	"context"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
)

// Bare gRPC, since etcd's client retries and resumes out of sight.
func dial(socket string) *grpc.ClientConn {
	quickly := grpc.ConnectParams{MinConnectTimeout: patience,
		Backoff: backoff.Config{BaseDelay: breather, Multiplier: 1, MaxDelay: breather}}
	return must(grpc.NewClient("unix://"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithConnectParams(quickly)))
}

// isOutage is true of the only errors that a fault excuses.
func isOutage(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.Canceled
}

func toEntry(kv *mvccpb.KeyValue) entry {
	if kv == nil {
		return entry{}
	}
	return entry{string(kv.Key), string(kv.Value), kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease}
}

func toEntries(kvs ...*mvccpb.KeyValue) (entries []entry) {
	for _, kv := range kvs {
		if kv != nil {
			entries = append(entries, toEntry(kv))
		}
	}
	return entries
}

func (a action) asRange(at int64) *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(a.Key), RangeEnd: []byte(a.End), Limit: a.Limit, Revision: at}
}

func (a action) asPut() *pb.PutRequest {
	return &pb.PutRequest{Key: []byte(a.Key), Value: []byte(a.Value), Lease: a.Lease, PrevKv: true}
}

func (a action) asDelete() *pb.DeleteRangeRequest {
	return &pb.DeleteRangeRequest{Key: []byte(a.Key), RangeEnd: []byte(a.End), PrevKv: true}
}

func asOps(actions []action) (ops []*pb.RequestOp) {
	for _, a := range actions {
		op := &pb.RequestOp{}
		switch a.Verb {
		case get:
			op.Request = &pb.RequestOp_RequestRange{RequestRange: a.asRange(0)}
		case put:
			op.Request = &pb.RequestOp_RequestPut{RequestPut: a.asPut()}
		case remove:
			op.Request = &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: a.asDelete()}
		}
		ops = append(ops, op)
	}
	return ops
}

func (r request) asTxn() *pb.TxnRequest {
	out := &pb.TxnRequest{Success: asOps(r.Then), Failure: asOps(r.Else)}
	for _, c := range r.If {
		out.Compare = append(out.Compare, &pb.Compare{Key: []byte(c.Key), Target: pb.Compare_MOD,
			TargetUnion: &pb.Compare_ModRevision{ModRevision: c.Modified}})
	}
	return out
}

type response interface{ GetHeader() *pb.ResponseHeader }

func toResults(from response) (results []result) {
	switch r := from.(type) {
	case *pb.RangeResponse:
		return []result{{toEntries(r.Kvs...), r.Count, r.More}}
	case *pb.PutResponse:
		return []result{{Entries: toEntries(r.PrevKv)}}
	case *pb.DeleteRangeResponse:
		return []result{{Entries: toEntries(r.PrevKvs...), Count: r.Deleted}}
	case *pb.TxnResponse:
		for _, op := range r.Responses {
			switch op := op.Response.(type) {
			case *pb.ResponseOp_ResponseRange:
				results = append(results, toResults(op.ResponseRange)...)
			case *pb.ResponseOp_ResponsePut:
				results = append(results, toResults(op.ResponsePut)...)
			case *pb.ResponseOp_ResponseDeleteRange:
				results = append(results, toResults(op.ResponseDeleteRange)...)
			}
		}
	}
	return results
}

func send(ctx context.Context, connection *grpc.ClientConn, r request) (answer, error) {
	var got response
	var err error
	switch kv := pb.NewKVClient(connection); r.Verb {
	case get:
		got, err = kv.Range(ctx, r.Then[0].asRange(r.At))
	case put:
		got, err = kv.Put(ctx, r.Then[0].asPut())
	case remove:
		got, err = kv.DeleteRange(ctx, r.Then[0].asDelete())
	case txn:
		got, err = kv.Txn(ctx, r.asTxn())
	case compact:
		got, err = kv.Compact(ctx, &pb.CompactionRequest{Revision: r.At})
	case revoke:
		got, err = pb.NewLeaseClient(connection).LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: r.Lease})
	}
	if text := refusal(status.Convert(err).Message()); text == compacted || text == noLease {
		return answer{Refusal: text}, nil
	}
	if err != nil {
		return answer{}, err
	}
	asTxn, isTxn := got.(*pb.TxnResponse)
	return answer{Revision: got.GetHeader().GetRevision(), Else: isTxn && !asTxn.Succeeded, Results: toResults(got)}, nil
}

func grant(ctx context.Context, connection *grpc.ClientConn, lease int64, ttl time.Duration) error {
	_, err := pb.NewLeaseClient(connection).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: lease, TTL: int64(ttl.Seconds())})
	return err
}

func renew(ctx context.Context, connection *grpc.ClientConn, lease int64) (bool, error) {
	stream, err := pb.NewLeaseClient(connection).LeaseKeepAlive(ctx)
	if err != nil {
		return false, err
	}
	// When a stream has ended, Recv says why.
	if err := stream.Send(&pb.LeaseKeepAliveRequest{ID: lease}); err != nil && err != io.EOF {
		return false, err
	}
	got, err := stream.Recv()
	return got.GetTTL() > 0, err
}
