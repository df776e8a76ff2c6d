package etcdread_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	bolt "go.etcd.io/bbolt"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// read returns the current values and the number of old ones. A failed checksum is an error.
func read(t *testing.T, path string) (current map[string]string, old int, err error) {
	s, err := etcdread.OpenSnapshot(path, func(int64, int64) {})
	if err != nil {
		return nil, 0, err
	}
	defer s.Close()
	current = map[string]string{}
	err = s.Each(t.Context(), func(r etcdread.Record) error {
		if r.Old {
			old++
		} else if !r.Damaged {
			current[r.Key] += string(r.Value)
		}
		return nil
	})
	return current, old, errors.Join(err, s.Damage())
}

func TestRandomHistoriesGiveEachKeysLastValue(t *testing.T) {
	t.Parallel()
	for seed := range uint64(40) {
		random, store := rand.New(rand.NewPCG(seed, 0)), fakesnapshot.New(t)
		want, wantOld := map[string]string{}, 0
		for step := range 200 {
			name := fmt.Sprint("secrets/", random.IntN(12))
			_, exists := want["/registry/"+name]
			switch choice := random.IntN(100); {
			case choice < 2:
				store.Compact().BumpRevision()
				wantOld = 0
				continue
			case choice < 30 && exists:
				store.Delete(name)
				delete(want, "/registry/"+name)
			default:
				store.Put(name, fmt.Append(nil, step))
				want["/registry/"+name] = fmt.Sprint(step)
			}
			if exists {
				wantOld++
			}
		}
		got, old, err := read(t, store.Save())
		if err != nil || !maps.Equal(got, want) || old != wantOld {
			t.Fatalf("seed %d: got %v, %d old, %v; want %v, %d old", seed, got, old, err, want, wantOld)
		}
	}
}

func sample(t *testing.T) []byte {
	store := fakesnapshot.New(t)
	for i := range 100 {
		store.Secret(fmt.Sprint(i), fakesnapshot.Plaintext)
	}
	whole, err := os.ReadFile(store.Save())
	testbed.Must(t, err)
	return whole
}

func TestASnapshotIsReadWithOrWithoutItsChecksumAndNotChanged(t *testing.T) {
	t.Parallel()
	whole := sample(t)
	for _, content := range [][]byte{whole, whole[:len(whole)-32]} {
		path := testbed.WriteFile(t, "db", content)
		testbed.Must(t, os.Chmod(path, 0o400))
		got, _, err := read(t, path)
		after, _ := os.ReadFile(path)
		if err != nil || len(got) != 100 || !bytes.Equal(after, content) {
			t.Errorf("%d bytes gave %d objects and %v, and are now %d", len(content), len(got), err, len(after))
		}
	}
}

func TestEveryTruncationIsRefused(t *testing.T) {
	t.Parallel()
	whole, path := sample(t), testbed.WriteFile(t, "db", nil)
	sizes := []int{20, 4096 + 32, len(whole) - 1, len(whole) - 33, len(whole) - 4096}
	for size := 512; size < len(whole)-32; size += 512 {
		sizes = append(sizes, size)
	}
	for _, size := range sizes {
		testbed.Must(t, os.WriteFile(path, whole[:size], 0o600))
		if _, _, err := read(t, path); err == nil || !strings.Contains(err.Error(), "is truncated") {
			t.Errorf("%d of %d bytes gave %v", size, len(whole), err)
		}
	}
}

func TestDamagedPagesNeverCrash(t *testing.T) {
	t.Parallel()
	whole, path, random := sample(t), testbed.WriteFile(t, "db", nil), rand.New(rand.NewPCG(1, 2))
	page := os.Getpagesize()
	for range 1500 {
		// Page headers, and the offsets after them, steer the reader.
		damaged, at := bytes.Clone(whole), random.IntN(len(whole)/page)*page+random.IntN(100)
		damaged[at] ^= 1 << random.IntN(8)
		testbed.Must(t, os.WriteFile(path, damaged, 0o600))
		if _, _, err := read(t, path); err == nil || !strings.Contains(err.Error(), path) {
			t.Fatalf("a changed bit at %d gave %v", at, err)
		}
	}
}

func TestTheRestIsReadPastALostPageOrALoop(t *testing.T) {
	t.Parallel()
	whole, size := sample(t), os.Getpagesize()
	whole = whole[:len(whole)-32]
	zeroed, looped := bytes.Clone(whole), bytes.Clone(whole)
	id := bytes.Index(whole, []byte("secrets/default/50")) / size
	clear(zeroed[id*size:][:size])
	for id := range len(whole) / size {
		// A branch's last child becomes the branch itself.
		if page := looped[id*size:]; binary.NativeEndian.Uint16(page[8:]) == 1 {
			copy(page[16*binary.NativeEndian.Uint16(page[10:])+8:], page[:8])
		}
	}
	for _, content := range [][]byte{zeroed, looped} {
		got, _, err := read(t, testbed.WriteFile(t, "db", content))
		if err == nil || len(got) == 100 || len(got) < 60 || got["/registry/secrets/default/0"] == "" {
			t.Errorf("got %d objects and %v", len(got), err)
		}
	}
}

func TestForeignFilesAreNamed(t *testing.T) {
	t.Parallel()
	closed, open := filepath.Join(t.TempDir(), "closed"), filepath.Join(t.TempDir(), "open")
	db, err := bolt.Open(closed, 0o600, nil)
	testbed.Must(t, errors.Join(err, db.Close()))
	db, err = bolt.Open(open, 0o600, nil)
	testbed.Must(t, err)
	defer db.Close()
	for path, want := range map[string]string{
		testbed.WriteFile(t, "a", nil):                                 "is empty",
		testbed.WriteFile(t, "a", []byte("hello")):                     "is not an etcd snapshot",
		testbed.WriteFile(t, "a", bytes.Repeat([]byte("text"), 1<<16)): "is not an etcd snapshot",
		testbed.WriteFile(t, "a", []byte("\x1f\x8b\x08")):              "compressed with gzip",
		t.TempDir():        "is not a regular file",
		closed + "-absent": "no such file",
		closed:             "but not an etcd snapshot",
		open:               "in use by a running etcd",
	} {
		if _, _, err := read(t, path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
