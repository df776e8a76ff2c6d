package etcdread

import (
	"context"
	"errors"
	"math"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

var errSilent = errors.New("it sent no history in time")

// replay visits what the changes after revision seen replaced, and returns how far it got: to last, or to the
// revision of a compaction.
func (l *Live) replay(ctx context.Context, seen, last int64, visit func(Record) error) (int64, error) {
	if err := l.logIn(ctx); err != nil {
		return 0, l.unreachable(err)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	idle := time.AfterFunc(l.access.Timeout, func() { cancel(errSilent) })
	defer idle.Stop()
	stream, err := l.watch(ctx, seen+1)
	if err != nil {
		return 0, l.unreachable(err)
	}
	for fragment := false; seen < last || fragment; {
		idle.Reset(l.access.Timeout)
		reply, err := stream.Recv()
		idle.Stop()
		silent := err != nil && errors.Is(context.Cause(ctx), errSilent)
		switch {
		case silent && l.isKine() && l.lastWrite <= seen:
			// kine has revisions that no watch is told of, and no way to say that there were no others.
			return last, nil
		case silent:
			return 0, l.unreachable(errSilent)
		case err != nil:
			return 0, l.unreachable(err)
		case reply.GetCompactRevision() > seen:
			return reply.GetCompactRevision(), nil
		case reply.GetCanceled():
			return 0, l.unreachable(errors.New("the watch was refused: " + reply.GetCancelReason()))
		}
		for _, event := range reply.GetEvents() {
			seen = event.GetKv().GetModRevision()
			if event.GetPrevKv() == nil {
				continue
			}
			old := Record{Key: string(event.GetKv().GetKey()), Value: event.GetPrevKv().GetValue(), Old: true}
			if err := visit(old); err != nil {
				return 0, err
			}
		}
		if l.isKine() && len(reply.GetEvents()) > 0 && seen >= l.lastWrite {
			// kine sends all its history in one reply.
			return last, nil
		}
		fragment = reply.GetFragment()
	}
	return seen, nil
}

// watch uses the bare stream, since the client's would buffer without limit. It asks for fragments, since etcd
// otherwise sends 1000 revisions in one reply, whatever their size.
func (l *Live) watch(ctx context.Context, revision int64) (pb.Watch_WatchClient, error) {
	client := pb.NewWatchClient(l.client.ActiveConnection())
	stream, err := client.Watch(l.withToken(ctx), grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil {
		return nil, err
	}
	request := &pb.WatchCreateRequest{
		Key: []byte(l.from), RangeEnd: []byte(l.end), StartRevision: revision, PrevKv: true, Fragment: true,
	}
	return stream, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: request}})
}
