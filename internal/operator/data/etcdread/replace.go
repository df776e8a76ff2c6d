package etcdread

import (
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// Editor is a running cluster without its history, in which a value can be replaced. Only a repair uses one.
type Editor struct{ *Live }

// Each visits the current records.
func (e Editor) Each(ctx context.Context, visit func(Record) error) error { return e.list(ctx, visit) }

// Get returns a key's current record, or nil.
func (e Editor) Get(ctx context.Context, key string) (*mvccpb.KeyValue, error) {
	page, err := e.page(ctx, &pb.RangeRequest{Key: []byte(key)})
	if err != nil {
		return nil, e.unreachable(err)
	}
	if len(page.GetKvs()) == 0 {
		return nil, nil
	}
	return page.GetKvs()[0], nil
}

// Replace gives a record another value, unless its key has been written or deleted since. The transaction has
// the form of an API server's update, which kine understands too.
func (e Editor) Replace(ctx context.Context, old *mvccpb.KeyValue, value []byte) (done bool, err error) {
	ctx, cancel := context.WithTimeout(e.withToken(ctx), e.access.Timeout)
	defer cancel()
	key := old.GetKey()
	put := &pb.PutRequest{Key: key, Value: value, Lease: old.GetLease()}
	reply, err := pb.NewKVClient(e.client.ActiveConnection()).Txn(ctx, &pb.TxnRequest{
		Compare: []*pb.Compare{{
			Key: key, Target: pb.Compare_MOD, Result: pb.Compare_EQUAL,
			TargetUnion: &pb.Compare_ModRevision{ModRevision: old.GetModRevision()},
		}},
		Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: put}}},
		Failure: []*pb.RequestOp{{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: key}}}},
	})
	if err != nil {
		return false, fmt.Errorf("etcd at %s did not confirm the write: %w", e.Name(), err)
	}
	return reply.GetSucceeded(), nil
}
