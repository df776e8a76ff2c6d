// Package etcdread streams what etcd holds, from a snapshot or from a running
// cluster. It changes neither.
package etcdread

import (
	"context"
	"sync"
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
}

// Progress is told how much is done, and of about how much.
type Progress func(done, total int64)

// Map runs work on several records at a time, so that calls to a KMS overlap,
// and hands the results to collect one by one, in order.
func Map[T any](ctx context.Context, source Source, work func(Record) T, collect func(T)) error {
	batch, results := make([]Record, 0, batchSize), make([]T, batchSize)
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
			collect(result)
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
