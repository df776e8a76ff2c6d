package main

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/recovery"
	fake "github.com/kmsgateway/kms-gateway/internal/testing/fakesnapshot"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestRecoverBlamesTheEscrowKeyOnce(t *testing.T) {
	t.Parallel()
	k, other, store := newOfflineKeys(t), newOfflineKeys(t), fake.New(t)
	for i := range 30 {
		store.Secret(fmt.Sprint(i), fake.KMS(t, "p", fake.GCM, k.v1))
	}
	in := store.Save()
	toSnapshot := []string{"--to-snapshot", filepath.Join(t.TempDir(), "new.db"), "--new-config", other.config}
	for cause, keys := range map[string][]string{
		"is the wrong key":       {"--escrow-identity", other.identity},
		"no escrow key is given": nil,
	} {
		for _, mode := range [][]string{nil, toSnapshot, {"--object=secrets/default/1"}, {"--config", other.config}} {
			out, problem := ctl(t, exitFailed, slices.Concat([]string{"recover", "--snapshot", in}, keys, mode)...)
			if all := out + problem; strings.Count(all, cause) != 1 || strings.Count(all, "FAILED (") > 1 {
				t.Errorf("%q: want %q once:\n%s", mode, cause, all)
			}
		}
	}
}

func TestRecoverNeedsNoKeyForWhatIsInTheClear(t *testing.T) {
	t.Parallel()
	store := fake.New(t).Secret("plain", fake.Plaintext)
	ctl(t, 0, "recover", "--snapshot", store.Save())
	in := store.Secret("locked", fake.KMS(t, "p", fake.Seed, newOfflineKeys(t).v2)).Save()
	out, _ := ctl(t, 0, "recover", "--snapshot", in, "--object", "secrets/default/plain")
	wantText(t, out, "name: plain")
	out, _ = ctl(t, exitFailed, "recover", "--snapshot", in, "--out", filepath.Join(t.TempDir(), "out"))
	wantText(t, out, "secrets/default/locked", "Wrote 1 objects")
}

// underPrefix moves n keys of a snapshot to a prefix as long as /registry, or all for -1.
func underPrefix(t *testing.T, path, prefix string, n int) string {
	t.Helper()
	file, err := os.ReadFile(path)
	testbed.Must(t, err)
	db := bytes.Replace(file[:len(file)-sha256.Size], []byte("/registry/"), []byte(prefix+"/"), n)
	sum := sha256.Sum256(db)
	return testbed.WriteFile(t, "moved.db", append(db, sum[:]...))
}

func TestRecoverFindsThePrefix(t *testing.T) {
	t.Parallel()
	twice := fake.New(t).Secret("a", fake.Plaintext).Secret("b", fake.Plaintext).Save()
	in := underPrefix(t, twice, "/cluster2", -1)
	if r := ctlJSON[recovery.Report](t, 0, "recover", "--snapshot", in); r.Recovered != 2 {
		t.Errorf("got %+v", r)
	}
	ctl(t, 0, "recover", "--snapshot", in, "--object", "secrets/default/a")
	_, problem := ctl(t, exitBadInput, "recover", "--snapshot", in, "--etcd-prefix", "/registry")
	wantText(t, problem, "/cluster2")

	// Two clusters share an etcd, and each has a Secret of one name.
	in = underPrefix(t, fake.New(t).Secret("a", fake.Plaintext).Secret("a", fake.Plaintext).Save(), "/cluster2", 1)
	dir := filepath.Join(t.TempDir(), "out")
	ctl(t, 0, "recover", "--snapshot", in, "--out", dir)
	wantFiles(t, filepath.Join(dir, "secrets/default"), 1)
	wantFiles(t, filepath.Join(dir, "cluster2/secrets/default"), 1)
	_, problem = ctl(t, exitFailed, "recover", "--snapshot", in, "--object", "secrets/default/a")
	wantText(t, problem, "is both")
	out, _ := ctl(t, exitFailed, "recover", "--snapshot", in, "--etcd-prefix", "/registry")
	wantText(t, out, "leaves out the objects under", "/cluster2")
}
