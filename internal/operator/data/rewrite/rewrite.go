// Package rewrite copies an etcd database into a new snapshot, with other
// values. It knows etcd's file, and nothing of keys or Kubernetes.
package rewrite

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"
)

const (
	// recordBucket holds each write under its revision.
	recordBucket = "key"
	// A batch is what is in memory at a time.
	batchEntries, batchBytes = 1024, 8 << 20
	// workers bounds the calls to a KMS in flight.
	workers = 16
)

// Entry is one entry of one bucket.
type Entry struct {
	Bucket     string
	Key, Value []byte
	// Record is Value taken apart, if the entry is a write or a deletion of an etcd key.
	Record *mvccpb.KeyValue
}

// WithValue returns the entry with another value in its record, and all else the same.
func (e Entry) WithValue(value []byte) (Entry, error) {
	record := proto.CloneOf(e.Record)
	record.Value = value
	encoded, err := proto.Marshal(record)
	return Entry{e.Bucket, e.Key, encoded, record}, err
}

// Database is a bbolt file, open for reading.
type Database struct{ db *bolt.DB }

// Open takes a database or a snapshot.
func Open(path string) (*Database, error) {
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true})
	return &Database{db}, err
}

// Close releases the file.
func (d *Database) Close() { _ = d.db.Close() }

// Map runs work on several entries at a time, and hands each batch of results
// to collect: in order of bucket, and the oldest record first. Every bucket ends
// with a batch, which may be empty.
func Map[T any](
	ctx context.Context, d *Database, work func(Entry) (T, error), collect func(bucket string, batch []T) error,
) (err error) {
	// On a damaged page bbolt panics, or reads outside the mapped file.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = errDamaged
		}
	}()
	return d.db.View(func(tx *bolt.Tx) error {
		return tx.ForEach(func(name []byte, bucket *bolt.Bucket) error {
			return eachBatch(string(name), bucket, func(batch []Entry) error {
				results, err := mapBatch(ctx, batch, work)
				if err != nil {
					return err
				}
				return collect(string(name), results)
			})
		})
	})
}

var errDamaged = errors.New("the database is damaged; use another copy or an earlier backup")

func eachBatch(name string, bucket *bolt.Bucket, visit func([]Entry) error) error {
	var batch []Entry
	size := 0
	err := bucket.ForEach(func(key, value []byte) error {
		if value == nil && bucket.Bucket(key) != nil {
			return fmt.Errorf("bucket %q holds another bucket, which no known etcd writes", name)
		}
		e := Entry{Bucket: name, Key: slices.Clone(key), Value: slices.Clone(value)}
		// "etcdutl snapshot restore --bump-revision" leaves an empty record.
		if name == recordBucket && len(value) > 0 {
			e.Record = &mvccpb.KeyValue{}
			if proto.Unmarshal(e.Value, e.Record) != nil {
				return errDamaged
			}
		}
		batch, size = append(batch, e), size+len(value)
		if len(batch) < batchEntries && size < batchBytes {
			return nil
		}
		full := batch
		batch, size = nil, 0
		return visit(full)
	})
	if err != nil {
		return err
	}
	return visit(batch)
}

func mapBatch[T any](ctx context.Context, batch []Entry, work func(Entry) (T, error)) ([]T, error) {
	results := make([]T, len(batch))
	running, untilFailure := errgroup.WithContext(ctx)
	running.SetLimit(workers)
	for i, e := range batch {
		if untilFailure.Err() != nil {
			break
		}
		running.Go(func() (err error) {
			results[i], err = work(e)
			return err
		})
	}
	err := running.Wait()
	return results, cmp.Or(ctx.Err(), err)
}
