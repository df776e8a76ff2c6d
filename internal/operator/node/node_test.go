package node

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

func TestWhatProvesThatAFileIsInForce(t *testing.T) {
	t.Parallel()
	changed := time.Unix(1e9, 0)
	before, after := changed.Add(-time.Second), changed.Add(time.Second)
	file := &encryptionfile.File{Path: "file", Text: []byte("text"), Changed: changed}
	type view = servermetrics.View
	for name, tc := range map[string]struct {
		started time.Time
		view    view
		want    verdict.Answer
	}{
		"its hash":              {before, view{ConfigHash: servermetrics.Hash("text")}, verdict.Yes},
		"another hash":          {after, view{ConfigHash: "other", Reloaded: after}, verdict.Unknown},
		"started since":         {after, view{}, verdict.Yes},
		"reloaded since":        {before, view{Reloaded: after}, verdict.Yes},
		"changed since a start": {before, view{}, verdict.Unknown},
		"changed since both":    {before, view{Reloaded: before}, verdict.Unknown},
		"at the same moment":    {changed, view{Reloaded: changed}, verdict.Unknown},
		"the clock stepped on":  {after, view{StartedBy: before}, verdict.Unknown},
		"the clock went back":   {before, view{StartedBy: after}, verdict.Unknown},
		"both starts agree":     {after, view{StartedBy: after.Add(time.Second)}, verdict.Yes},
		"no known start":        {StartOf(view{}), view{}, verdict.Unknown},
	} {
		v := InForce(file, tc.started, tc.view)
		hasCure := strings.Contains(v.String(), "restart kube-apiserver")
		if v.Answer() != tc.want || hasCure == (tc.want == verdict.Yes) {
			t.Errorf("%s: %v", name, v)
		}
	}
}

func TestTheAPIServersArguments(t *testing.T) {
	t.Parallel()
	const local, noEtcd = " https://127.0.0.1:6443 ", "{[] []    /registry}"
	for args, want := range map[string]string{
		"": local + noEtcd,
		"--allow-privileged --encryption-provider-config=/a --v 2": "/a" + local + noEtcd,
		"--profiling --encryption_provider_config /a -v=2":         "/a" + local + noEtcd,
		"-v 2 --encryption-provider-config-automatic-reload":       local + noEtcd,
		"--encryption-provider-config-automatic-reload=false":      local + noEtcd,

		"--encryption-provider-config=/a --encryption-provider-config=/b": "/b" + local + noEtcd,

		"--bind-address=::":                        local + noEtcd,
		"--bind-address=fd00::1 --secure-port=443": " https://[fd00::1]:443 " + noEtcd,

		"--etcd-cafile=ca --etcd-certfile=crt --etcd-keyfile=key --etcd-prefix=/p": local +
			"{[] [] ca crt key /p}",
		"--etcd-servers=a --etcd-servers=b --etcd-servers-overrides=/events#c;d,/pods#a;b,/x#c;d": local +
			"{[a b] [c,d]    /registry}",
	} {
		s, err := parseArgs(strings.Fields(args))
		if err != nil {
			t.Errorf("%s: %v", args, err)
		} else if got := fmt.Sprintf("%s %s %v", s.EncryptionConfig, s.URL, s.Etcd); got != want {
			t.Errorf("%s: got %q, want %q", args, got, want)
		}
	}
	_, err := parseArgs([]string{"--secure-port=https"})
	if err == nil || !strings.Contains(err.Error(), "secure-port") {
		t.Errorf("a port that is no number gives %v", err)
	}
}
