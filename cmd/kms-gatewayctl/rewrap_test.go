package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spf13/cobra"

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
