package etcdread

import (
	"context"
	"errors"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// etcd limits a page only by its number of keys. So that number follows the size of the last page, and a reply
// that is too large all the same is dropped unread and asked for again.
const (
	fewKeys, mostKeys         = 4, 500
	aimedBytes, mostPageBytes = 4 << 20, 16 << 20
)

// nextLimit returns how many keys to ask for, after a page of so many keys and bytes.
func nextLimit(keys, size int) int64 {
	return int64(max(1, min(4*keys, mostKeys, keys*aimedBytes/max(size, 1))))
}

// list visits the current records. Each page is read at the latest revision, so that a compaction cannot end a
// long run.
func (l *Live) list(ctx context.Context, visit func(Record) error) error {
	if err := l.logIn(ctx); err != nil {
		return l.unreachable(err)
	}
	if err := l.findKeyRange(ctx); err != nil {
		return l.unreachable(err)
	}
	from, done, limit := l.from, int64(0), int64(fewKeys)
	if l.unpaged {
		limit = 0
	}
	for {
		page, err := l.page(ctx, &pb.RangeRequest{Key: []byte(from), RangeEnd: []byte(l.end), Limit: limit})
		if status.Code(err) == codes.ResourceExhausted && limit > 1 {
			limit = max(1, min(limit/2, fewKeys))
			continue
		}
		if err != nil {
			return l.unreachable(err)
		}
		l.header = page.GetHeader()
		l.progress(done, done+page.GetCount())
		asked := from
		for _, kv := range page.GetKvs() {
			if err := visit(Record{Key: string(kv.GetKey()), Value: kv.GetValue()}); err != nil {
				return err
			}
			l.lastWrite = max(l.lastWrite, kv.GetModRevision())
			done, from = done+1, string(kv.GetKey())+"\x00"
		}
		if !page.GetMore() {
			return nil
		}
		if from <= asked {
			return l.unreachable(errors.New("it has more keys, but does not send them"))
		}
		limit = nextLimit(len(page.GetKvs()), proto.Size(page))
	}
}

// page logs in again if the token has expired.
func (l *Live) page(ctx context.Context, request *pb.RangeRequest) (*pb.RangeResponse, error) {
	page, err := l.askRange(ctx, request)
	if !tokenIsStale(err) {
		return page, err
	}
	if err := l.logIn(ctx); err != nil {
		return nil, err
	}
	return l.askRange(ctx, request)
}

// askRange goes around the client's retries, which hide why a connection fails.
func (l *Live) askRange(ctx context.Context, request *pb.RangeRequest) (*pb.RangeResponse, error) {
	ctx, cancel := context.WithTimeout(l.withToken(ctx), l.access.Timeout)
	defer cancel()
	mostBytes := math.MaxInt32
	if request.GetLimit() > 1 {
		mostBytes = mostPageBytes
	}
	return pb.NewKVClient(l.client.ActiveConnection()).Range(ctx, request, grpc.MaxCallRecvMsgSize(mostBytes))
}
