// Package rewrite copies an etcd database into a new snapshot, with other
// values. It knows etcd's file, and nothing of keys or Kubernetes.
package rewrite

import (
	"bytes"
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
	// writeKeySize is that of a write's revision. A deletion's has one more byte.
	writeKeySize = 17
	// A batch is what is in memory at a time.
	batchEntries, batchBytes = 256, 1 << 20
	// workers bounds the calls to a KMS in flight.
	workers = 16
)

// Entry is one entry of one bucket.
type Entry struct {
	Bucket     string
	Key, Value []byte
	// Record is Value taken apart, if the entry is a write or a deletion of an etcd key.
	Record *mvccpb.KeyValue
	// Position counts the entries before it, in all buckets.
	Position int
}

// IsWrite reports whether the entry gives an etcd key a value.
func (e Entry) IsWrite() bool { return e.Record != nil && len(e.Key) == writeKeySize }

// WithValue returns the entry with another value in its record, and all else the same.
func (e Entry) WithValue(value []byte) (Entry, error) {
	record := proto.CloneOf(e.Record)
	record.Value = value
	encoded, err := proto.Marshal(record)
	e.Value, e.Record = encoded, record
	return e, err
}

// Map runs work on several entries of a database at a time, and hands each batch of results to collect: in order
// of bucket, and the oldest record first. Every bucket ends with an empty batch.
func Map[T any](
	ctx context.Context, path string, work func(Entry) (T, error), collect func(bucket string, batch []T) error,
) error {
	var buckets []string
	err := view(path, func(tx *bolt.Tx) error {
		return tx.ForEach(func(name []byte, _ *bolt.Bucket) error {
			buckets = append(buckets, string(name))
			return nil
		})
	})
	if err != nil {
		return err
	}
	for r := (reader{buckets: buckets}); len(r.buckets) > 0; {
		bucket := r.buckets[0]
		if err := view(path, r.next); err != nil {
			return err
		}
		results, err := mapBatch(ctx, r.batch, work)
		if err != nil {
			return err
		}
		if err := collect(bucket, results); err != nil {
			return err
		}
	}
	return nil
}

var errDamaged = errors.New("the database is damaged; use another copy or an earlier backup")

// view opens the file for one look. bbolt maps it, and each page that is read stays resident until it is closed.
func view(path string, look func(*bolt.Tx) error) (err error) {
	// On a damaged page bbolt panics, or reads outside the mapped file.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() != nil {
			err = errDamaged
		}
	}()
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true})
	if err != nil {
		return err
	}
	defer db.Close()
	return db.View(look)
}

// reader is a place in a database: after batch, in the first of buckets.
type reader struct {
	buckets  []string
	batch    []Entry
	position int
}

// next reads the following batch. After an empty one, it is in the next bucket.
func (r *reader) next(tx *bolt.Tx) error {
	name := r.buckets[0]
	bucket := tx.Bucket([]byte(name))
	cursor := bucket.Cursor()
	key, value := cursor.First()
	var last []byte
	if len(r.batch) > 0 {
		last = r.batch[len(r.batch)-1].Key
		if found, _ := cursor.Seek(last); !bytes.Equal(found, last) {
			return errDamaged
		}
		key, value = cursor.Next()
	}
	r.batch = nil
	for size := 0; key != nil && len(r.batch) < batchEntries && size < batchBytes; key, value = cursor.Next() {
		if value == nil && bucket.Bucket(key) != nil {
			return fmt.Errorf("bucket %q holds another bucket, which no known etcd writes", name)
		}
		e := Entry{Bucket: name, Key: slices.Clone(key), Value: slices.Clone(value), Position: r.position}
		// Keys out of order could make the next batch skip or repeat entries.
		if bytes.Compare(last, key) >= 0 || e.parse() != nil {
			return errDamaged
		}
		r.batch, last = append(r.batch, e), e.Key
		r.position++
		size += len(value)
	}
	if len(r.batch) == 0 {
		r.buckets = r.buckets[1:]
	}
	return nil
}

func (e *Entry) parse() error {
	// "etcdutl snapshot restore --bump-revision" leaves an empty record.
	if e.Bucket != recordBucket || len(e.Value) == 0 {
		return nil
	}
	e.Record = &mvccpb.KeyValue{}
	return proto.Unmarshal(e.Value, e.Record)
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
