package store

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

const socket = "/run/kms.sock"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func inMemory(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("/dev/shm", "store")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func newKey(t *testing.T) CachedKey {
	t.Helper()
	slot := envelope.Slot{Type: "fake", Wrapped: backends.Wrapped{Ciphertext: []byte("wrapped")}}
	slot.Key.Name = "key"
	key, err := envelope.NewKEK().Bind("id", []envelope.Slot{slot})
	must(t, err)
	return CachedKey{Header: string(key.Header.Bytes()), Secret: key.Secret(), Opened: time.Now()}
}

func TestVersion1StillReads(t *testing.T) {
	root := inMemory(t)
	state := NewState(root, socket)
	must(t, state.Claim())
	defer state.Release()
	for _, name := range []string{keyringFile, headersFile} {
		content, err := os.ReadFile(filepath.Join("testdata", "v1", name))
		must(t, err)
		must(t, os.WriteFile(filepath.Join(state.path, name), content, 0o600))
	}
	headers, err := state.ReadKnown()
	must(t, err)
	records, err := readRecords[placedKeyring](&state.folder, keyringFile)
	must(t, err)
	got := records[0]
	own := got.Own
	if len(headers) != 2 || !bytes.Equal(own.Header, headers[0].Header) || headers[0].Guarded ||
		own.Generation != 2 || own.Losses != 1 ||
		own.Reserved != 65536 || own.Created.Year() != 2026 || own.Writers[0] != "fake:key#1" ||
		got.CacheID != "CACHE" ||
		got.Locks[0] != (Lock{Backend: "fake:key", KeyUnusable: true, Cause: "disabled"}) ||
		got.Place != "node:1" {
		t.Errorf("read %+v with %+v, and %d headers", got, own, len(headers))
	}
	if name := filepath.Base(state.path); name != "keyring-489b6240cca1acd3" {
		t.Errorf("the folder is now %s", name)
	}
}

func TestNoCutOrChangedFilePassesForWhole(t *testing.T) {
	state := NewState(inMemory(t), socket)
	defer state.Release()
	headers := []string{newKey(t).Header, newKey(t).Header}
	must(t, state.WriteKnown([]Known{{Header: []byte(headers[0])}, {Header: []byte(headers[1])}}))
	path := filepath.Join(state.path, headersFile)
	whole, err := os.ReadFile(path)
	must(t, err)
	for i := range len(whole) - 1 {
		changed := bytes.Clone(whole)
		changed[i] ^= 1
		for _, content := range [][]byte{whole[:i], changed} {
			must(t, os.WriteFile(path, content, 0o600))
			got, err := state.ReadKnown()
			invented := slices.ContainsFunc(
				got,
				func(k Known) bool { return !slices.Contains(headers, string(k.Header)) },
			)
			if !errors.Is(err, ErrDamaged) || invented {
				t.Fatalf("at byte %d: %v, %v", i, got, err)
			}
		}
	}
}

func TestADirectoryThatOthersCanWriteIsRefused(t *testing.T) {
	root := inMemory(t)
	must(t, os.Chmod(root, 0o777)) //nolint:gosec // That is the fault.
	err := NewState(root, socket).WriteKeyring(NewKeyring())
	if err == nil || !strings.Contains(err.Error(), "chmod go-w") {
		t.Errorf("got %v", err)
	}
}

func TestTheKeyCacheNeedsATmpfs(t *testing.T) {
	// Unlike the temporary directory, no system has this one in memory.
	keys := NewKeyCache("/proc/kms-gateway", socket)
	_, _ = keys.Load("id")
	keys.Put(newKey(t))
	if keys.Repair("id") || !strings.Contains(keys.Problem().Error(), "is not a tmpfs") {
		t.Errorf("the problem is %v", keys.Problem())
	}
}

func TestWhichCachedKeysAreLoaded(t *testing.T) {
	for name, tc := range map[string]struct {
		change func(*keyRecord)
		loaded bool
	}{
		"unchanged":       {func(*keyRecord) {}, true},
		"of another boot": {func(r *keyRecord) { r.Boot = "former" }, false},
		"of other state":  {func(r *keyRecord) { r.CacheID = "former" }, false},
		"from the future": {func(r *keyRecord) { r.OpenedAfterBoot += 2 * time.Hour }, false},
		"another KEK":     {func(r *keyRecord) { r.KEK[0] ^= 1 }, false},
	} {
		t.Run(name, func(t *testing.T) {
			keys, key := NewKeyCache(inMemory(t), socket), newKey(t)
			defer keys.Release()
			_, _ = keys.Load("id")
			key.Opened = time.Now().Add(-time.Hour)
			keys.Put(key)
			must(t, keys.Problem())
			records, err := readRecords[keyRecord](&keys.folder, keyFile(key.Header))
			must(t, err)
			tc.change(&records[0])
			must(t, writeRecords(&keys.folder, keyFile(key.Header), records...))

			got, _ := keys.Load("id")
			files, err := os.ReadDir(keys.path)
			must(t, err)
			if (len(got) == 1) != tc.loaded || len(files) != len(got) {
				t.Fatalf("loaded %d keys and left %d files", len(got), len(files))
			}
			if tc.loaded && (got[0].Secret != key.Secret || got[0].Opened.Sub(key.Opened).Abs() > time.Minute) {
				t.Errorf("the KEK changed, or was opened at %v, want %v", got[0].Opened, key.Opened)
			}
		})
	}
}
