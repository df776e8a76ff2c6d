package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spf13/cobra"

	"github.com/kmsgateway/kms-gateway/internal/operator/node"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestRewrapRefusesBadInput(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, "<html>")
	}))
	t.Cleanup(server.Close)
	kubeconfig := testbed.WriteFile(t, "kubeconfig", fmt.Appendf(nil,
		"{current-context: c, contexts: [{name: c, context: {cluster: c}}], "+
			"clusters: [{name: c, cluster: {server: %q}}]}",
		server.URL))
	foreign := testbed.WriteFile(t, "notes.json", []byte(`{"mine":1}`))
	for _, c := range []struct {
		flag, want string
		status     int
	}{
		{"--rate=0", "above 0", exitBadInput},
		{"--rate=NaN", "above 0", exitBadInput},
		{"--page-size=0", "from 1 to", exitBadInput},
		{"--wait=-1s", "--wait", exitBadInput},
		{"--workers=0", "from 1 to", exitBadInput},
		{"--resource=*", "plural name", exitBadInput},
		{"--resource=", "give a --resource", exitBadInput},
		{"--namespace=../a", "--namespace", exitBadInput},
		{"--context=absent", "absent", exitBadInput},
		{"--kubeconfig=" + kubeconfig + "-absent", "no such file", exitBadInput},
		{"--state=" + foreign, "left alone", exitBadInput},
		{"--socket=" + testbed.SocketPath(t), "not started", exitFailed},
		{"--encryption-config=" + kubeconfig + "-absent", "no such file", exitBadInput},
		{"--force", "install the agents", exitFailed},
	} {
		_, problem := ctl(t, c.status, "rewrap", "--kubeconfig="+kubeconfig, c.flag)
		wantText(t, problem, c.want)
	}
	if text, err := os.ReadFile(foreign); string(text) != `{"mine":1}` {
		t.Errorf("the foreign file became %q (%v)", text, err)
	}
}

func TestARewrapOnANodeReadsTheReportsFromItsOwnServer(t *testing.T) {
	balancer := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		t.Errorf("the load balancer was asked for %s", r.URL.Path)
		w.WriteHeader(http.StatusBadGateway)
	}))
	t.Cleanup(balancer.Close)
	var askedForReports atomic.Bool
	own := httptest.NewTLSServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/namespaces/kms-gateway/leases") {
			askedForReports.Store(true)
		}
	}))
	t.Cleanup(own.Close)
	kubeconfig := testbed.WriteFile(t, "kubeconfig", fmt.Appendf(nil,
		"{current-context: c, contexts: [{name: c, context: {cluster: c}}], "+
			"clusters: [{name: c, cluster: {server: %q, insecure-skip-tls-verify: true}}]}",
		balancer.URL))
	file := testbed.WriteFile(t, "encryption.yaml", fmt.Appendf(nil,
		"{kind: EncryptionConfiguration, resources: [{resources: [secrets], "+
			"providers: [{kms: {apiVersion: v2, name: a, endpoint: 'unix://%s'}}]}]}",
		testbed.SocketPath(t)))
	host, port, err := net.SplitHostPort(own.Listener.Addr().String())
	testbed.Must(t, err)
	procs := t.TempDir()
	t.Setenv(node.ProcVariable, procs)
	showProcess(t, procs, "7", "kube-apiserver", "--encryption-provider-config="+file,
		"--bind-address="+host, "--secure-port="+port)

	_, problem := ctl(t, exitFailed, "rewrap", "--kubeconfig="+kubeconfig, "--wait=0s")
	wantText(t, problem, "not started", "its gateway does not answer")
	if !askedForReports.Load() {
		t.Error("the node's API server was not asked for the reports")
	}
}

func TestProgressTellsTheTimeLeftWithoutATerminal(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		cmd := &cobra.Command{}
		cmd.SetErr(&out)
		update, _ := progress(cmd, "rewrap")
		for done := range int64(16) {
			update(done, 100)
			time.Sleep(time.Second)
		}
		if want := "rewrap: 10 of 100, with about 1m30s left\n"; out.String() != want {
			t.Errorf("got %q, want %q", out.String(), want)
		}
	})
}
