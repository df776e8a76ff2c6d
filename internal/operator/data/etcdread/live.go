package etcdread

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// Access says how to reach etcd. The fields are etcdctl's flags.
type Access struct {
	Endpoints         []string
	CACert, Cert, Key string
	// User, if set, logs in with Password.
	User, Password string
	// FlagPrefix goes before the names of the TLS and login flags in an error.
	FlagPrefix string
	// Timeout bounds each request.
	Timeout time.Duration
}

func (a Access) tlsFlags() string {
	return fmt.Sprintf("--%scacert, --%[1]scert and --%[1]skey", a.FlagPrefix)
}

// Live is a running etcd cluster, or kine. It is sent only Authenticate, Range and Watch requests.
type Live struct {
	access   Access
	client   *clientv3.Client
	progress Progress
	// header is that of the latest page.
	header *pb.ResponseHeader
	// lastWrite is the highest revision among the current records.
	lastWrite int64
	// from and end cover the whole store.
	from, end string
	token     string
	// unpaged is set for kine up to 0.11.8.
	unpaged bool
}

// Dial checks access. It does not wait for a connection.
func Dial(access Access, progress Progress) (*Live, error) {
	cfg := clientv3.Config{Endpoints: access.Endpoints, Logger: zap.NewNop()}
	secure := slices.ContainsFunc(access.Endpoints, func(e string) bool {
		return strings.HasPrefix(e, "https://") || strings.HasPrefix(e, "unixs:")
	})
	var err error
	if (access.Cert == "") != (access.Key == "") {
		return nil, fmt.Errorf("--%scert and --%[1]skey go together", access.FlagPrefix)
	} else if secure || access.CACert != "" || access.Cert != "" {
		info := transport.TLSInfo{TrustedCAFile: access.CACert, CertFile: access.Cert, KeyFile: access.Key}
		cfg.TLS, err = info.ClientConfig()
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", access.tlsFlags(), err)
		}
	}
	client, err := clientv3.New(cfg)
	if err != nil {
		return nil, fmt.Errorf("--endpoints: %w", err)
	}
	return &Live{access: access, client: client, progress: progress}, nil
}

// Name returns the endpoints.
func (l *Live) Name() string { return strings.Join(l.access.Endpoints, ",") }

// Evidence names the cluster, and its revision when the last page was read.
func (l *Live) Evidence() Evidence {
	evidence := Evidence{Name: l.Name(), Kind: KindLive, Revision: l.header.GetRevision()}
	if l.header.GetClusterId() != 0 {
		evidence.ClusterID = fmt.Sprintf("%x", l.header.GetClusterId())
	}
	return evidence
}

// Close ends the connection.
func (l *Live) Close() { _ = l.client.Close() }

// Each visits the current records and then the old ones.
func (l *Live) Each(ctx context.Context, visit func(Record) error) error {
	err := l.list(ctx, visit)
	revision := l.header.GetRevision()
	// An empty store is at revision 1.
	for seen := int64(1); err == nil && seen < revision; {
		seen, err = l.replay(ctx, seen, revision, visit)
	}
	return err
}

// isKine tells kine from etcd, which always has a cluster ID.
func (l *Live) isKine() bool { return l.header.GetClusterId() == 0 }

// findKeyRange finds how to ask for the whole store. kine answers etcd's range with no end as if it were empty,
// so it is asked for every key that begins with a slash, as an API server's all do.
func (l *Live) findKeyRange(ctx context.Context) error {
	l.from, l.end = "/", "0"
	probe, err := l.page(ctx, &pb.RangeRequest{Key: []byte(l.from), RangeEnd: []byte(l.end), Limit: 1})
	if err != nil {
		return err
	}
	l.header = probe.GetHeader()
	switch {
	case !l.isKine():
		l.from, l.end = "\x00", "\x00"
	case len(probe.GetKvs()) == 0:
		// An old kine understands no other end than "0". A new one takes that for a number, and finds nothing,
		// if an old one made its SQLite table.
		l.end = "0~"
	default:
		return l.findPaging(ctx)
	}
	return nil
}

// findPaging knows kine up to 0.11.8, which lists in the order of writes and ignores where a page should begin.
// Asked for what follows the last possible key, it still sends one.
func (l *Live) findPaging(ctx context.Context) error {
	const last = "/\U0010ffff"
	probe, err := l.page(ctx, &pb.RangeRequest{Key: []byte(last), RangeEnd: []byte(l.end), Limit: 1})
	l.unpaged = len(probe.GetKvs()) > 0 && string(probe.GetKvs()[0].GetKey()) < last
	return err
}

// ErrUnreachable marks a cluster that did not answer.
var ErrUnreachable = errors.New("cannot read etcd")

func (l *Live) unreachable(err error) error {
	cure := fmt.Sprintf("check --endpoints, %s, or raise --command-timeout", l.access.tlsFlags())
	if loginIsRefused(err) {
		cure = fmt.Sprintf("give --%suser and --%[1]spassword-file of a user who may read every key",
			l.access.FlagPrefix)
	}
	return fmt.Errorf("%w at %s: %w; %s", ErrUnreachable, l.Name(), err, cure)
}
