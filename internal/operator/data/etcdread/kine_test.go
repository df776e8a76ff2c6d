package etcdread_test

import (
	"context"
	"fmt"
	"net"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// kine stands in for kine 0.17, where it differs from etcd: it has no cluster ID, it takes the end of a range
// literally, and no watch is told of its last revision.
type kine struct {
	pb.UnimplementedKVServer
	pb.UnimplementedWatchServer
	current   []*mvccpb.KeyValue
	history   []*mvccpb.Event
	compacted int64
	// oldTable declares names as integers, so that no name comes before "0".
	oldTable bool
	// unpaged is kine up to 0.11.8, which lists from the first write on, whatever key it is given.
	unpaged bool
}

func (k *kine) Range(_ context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	reply := &pb.RangeResponse{Header: &pb.ResponseHeader{Revision: 100}}
	if k.oldTable && string(r.GetRangeEnd()) == "0" {
		return reply, nil
	}
	for _, kv := range k.current {
		key := string(kv.GetKey())
		if k.unpaged || key >= string(r.GetKey()) && key < string(r.GetRangeEnd()) {
			reply.Kvs = append(reply.Kvs, kv)
		}
	}
	reply.Count = int64(len(reply.GetKvs()))
	if r.GetLimit() > 0 && reply.GetCount() > r.GetLimit() {
		reply.Kvs, reply.More = reply.GetKvs()[:r.GetLimit()], true
	}
	return reply, nil
}

func (k *kine) Watch(stream pb.Watch_WatchServer) error {
	request, err := stream.Recv()
	if err != nil {
		return err
	}
	replies := []*pb.WatchResponse{{Created: true}}
	if request.GetCreateRequest().GetStartRevision() < k.compacted {
		replies = append(replies, &pb.WatchResponse{Canceled: true, CompactRevision: k.compacted})
	} else if len(k.history) > 0 {
		replies = append(replies, &pb.WatchResponse{Events: k.history})
	}
	for _, reply := range replies {
		if err := stream.Send(reply); err != nil {
			return err
		}
	}
	<-stream.Context().Done()
	return nil
}

func (k *kine) count(t *testing.T, timeout time.Duration) (current, old int, err error) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	testbed.Must(t, err)
	server := grpc.NewServer()
	pb.RegisterKVServer(server, k)
	pb.RegisterWatchServer(server, k)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	access := etcdread.Access{Endpoints: []string{listener.Addr().String()}, Timeout: timeout}
	live, err := etcdread.Dial(access, func(int64, int64) {})
	testbed.Must(t, err)
	defer live.Close()
	err = live.Each(t.Context(), func(r etcdread.Record) error {
		if r.Old {
			old++
		} else {
			current++
		}
		return nil
	})
	return current, old, err
}

func TestARunningKineIsReadToItsEnd(t *testing.T) {
	t.Parallel()
	var keys []*mvccpb.KeyValue
	for i := range int64(50) {
		keys = append(keys, &mvccpb.KeyValue{Key: fmt.Appendf(nil, "/r/%02d", i), ModRevision: i + 2})
	}
	change := []*mvccpb.Event{{Kv: keys[49], PrevKv: keys[49]}}
	for name, test := range map[string]struct {
		kine    *kine
		timeout time.Duration
		old     int
		fails   bool
	}{
		"with history":           {&kine{current: keys, history: change, compacted: 40}, testbed.Patience, 1, false},
		"on an old table":        {&kine{current: keys, history: change, oldTable: true}, testbed.Patience, 1, false},
		"up to 0.11.8":           {&kine{current: keys, history: change, unpaged: true}, testbed.Patience, 1, false},
		"all compacted":          {&kine{current: keys, compacted: 99}, 3 * time.Second, 0, false},
		"history that is absent": {&kine{current: keys}, 3 * time.Second, 0, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			current, old, err := test.kine.count(t, test.timeout)
			if current != 50 || old != test.old || (err != nil) != test.fails {
				t.Errorf("got %d current, %d old, and %v", current, old, err)
			}
		})
	}
}
