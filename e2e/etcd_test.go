//go:build e2e

package e2e_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// etcd is a single member. It keeps its data and address across restarts.
type etcd struct {
	*testbed.Process
	t                 *testing.T
	dir, client, peer string
}

func startEtcd(t *testing.T) *etcd {
	t.Helper()
	e := &etcd{t: t, dir: t.TempDir(), client: testbed.FreeAddress(t), peer: testbed.FreeAddress(t)}
	e.start()
	return e
}

func (e *etcd) url() string { return "http://" + e.client }

func (e *etcd) start() {
	e.t.Helper()
	e.Process = e.run(e.t, tool(e.t, "etcd"))
}

// run starts the program and waits for it. A benchmark may call it too.
func (e *etcd) run(t testing.TB, program string) *testbed.Process {
	t.Helper()
	peer := "http://" + e.peer
	p := testbed.Start(t, program, []string{
		"--data-dir=" + e.dir, "--listen-client-urls=" + e.url(), "--advertise-client-urls=" + e.url(),
		"--listen-peer-urls=" + peer, "--initial-advertise-peer-urls=" + peer, "--initial-cluster=default=" + peer,
	}, nil)
	p.Await("is healthy", func() error { return answersOK(e.client, "/health") })
	return p
}

// get returns the bytes stored under a key, through etcd's JSON API.
func (e *etcd) get(key string) []byte {
	e.t.Helper()
	query, err := json.Marshal(map[string][]byte{"key": []byte(key)})
	testbed.Must(e.t, err)
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: testbed.Patience}
	resp, err := client.Post(e.url()+"/v3/kv/range", "application/json", bytes.NewReader(query))
	testbed.Must(e.t, err)
	defer resp.Body.Close()
	var reply struct{ KVs []struct{ Value []byte } }
	testbed.Must(e.t, json.NewDecoder(resp.Body).Decode(&reply))
	if len(reply.KVs) != 1 {
		e.t.Fatalf("etcd answered %s with %d values for %s", resp.Status, len(reply.KVs), key)
	}
	return reply.KVs[0].Value
}

// put stores bytes under a key, behind the API server's back.
func (e *etcd) put(key string, value []byte) {
	e.t.Helper()
	query, err := json.Marshal(map[string][]byte{"key": []byte(key), "value": value})
	testbed.Must(e.t, err)
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: testbed.Patience}
	resp, err := client.Post(e.url()+"/v3/kv/put", "application/json", bytes.NewReader(query))
	testbed.Must(e.t, err)
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		e.t.Fatalf("etcd answered %s to a put of %s", resp.Status, key)
	}
}

// snapshot saves a backup as an operator would, and returns its path.
func (e *etcd) snapshot() string {
	e.t.Helper()
	path := filepath.Join(e.t.TempDir(), "snapshot.db")
	testbed.Start(e.t, tool(e.t, "etcdctl"),
		[]string{"--endpoints=" + e.url(), "snapshot", "save", path}, nil).WantExit(0)
	return path
}

func answersOK(address, path string) error {
	status, body, err := testbed.Get(address, path)
	if err == nil && status != http.StatusOK {
		err = fmt.Errorf("%s gave %d: %s", path, status, body)
	}
	return err
}
