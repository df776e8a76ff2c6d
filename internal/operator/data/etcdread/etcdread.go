// Package etcdread streams what etcd holds, from a snapshot or from a running
// cluster. It changes neither.
package etcdread

import (
	"context"
	"sync"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
)

// batchSize bounds the records in memory, and the calls to a KMS in flight.
const batchSize = 16

// Record is one revision of one key. It stays valid after the visit.
type Record struct {
	Key   string
	Value []byte
	// Old marks a revision that a later write or deletion has replaced.
	Old bool
	// Damaged marks a part of a file that cannot be read. Key then says where.
	Damaged bool
}

// Source is a snapshot or a cluster.
type Source interface {
	// Name is the file or the endpoints.
	Name() string
	// Each visits every record once, and stops at visit's first error.
	Each(ctx context.Context, visit func(Record) error) error
	// Evidence says what was read. It is complete once Each has returned.
	Evidence() Evidence
	Close()
}

// Kind is a kind of source.
type Kind string

// The kinds of source.
const (
	KindSnapshot Kind = "snapshot"
	KindSQLite   Kind = "sqlite"
	KindLive     Kind = "live"
)

// Evidence says exactly what was read. Scripts read it as JSON.
type Evidence struct {
	Name string `json:"name"`
	Kind Kind   `json:"kind"`
	// SHA256 is that of the file as given, as sha256sum prints it.
	SHA256 string `json:"sha256,omitempty"`
	// WALSHA256 is that of the write-ahead log that was read with an SQLite file.
	WALSHA256 string `json:"walSha256,omitempty"`
	// Revision is the latest one that was read.
	Revision int64 `json:"revision"`
	// ClusterID is in hexadecimal. Only a running etcd has one.
	ClusterID string `json:"clusterId,omitempty"`
}

// Progress is told how much is done, and of about how much.
type Progress func(done, total int64)

// Map runs work on several records at a time, so that calls to a KMS overlap,
// and hands the results that are not nil to collect one by one, in order.
func Map[T any](ctx context.Context, source Source, work func(Record) *T, collect func(*T)) error {
	batch, results := make([]Record, 0, batchSize), make([]*T, batchSize)
	flush := func() error {
		var running sync.WaitGroup
		for i, record := range batch {
			running.Go(func() { results[i] = work(record) })
		}
		running.Wait()
		if err := ctx.Err(); err != nil {
			return err
		}
		for _, result := range results[:len(batch)] {
			if result != nil {
				collect(result)
			}
		}
		batch = batch[:0]
		return nil
	}
	err := source.Each(ctx, func(record Record) error {
		batch = append(batch, record)
		if len(batch) < batchSize {
			return nil
		}
		return flush()
	})
	if err != nil {
		return err
	}
	return flush()
}

// FindPrefixes reads source once, and returns each --etcd-prefix under which it holds Kubernetes objects.
func FindPrefixes(ctx context.Context, source Source) (stored.Prefixes, error) {
	var finder stored.PrefixFinder
	err := source.Each(ctx, func(record Record) error {
		finder.Add(record.Key, record.Value)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return finder.Prefixes(), nil
}
