package startup

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const sound = `apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
- resources: [secrets]
  providers:
  - kms: {apiVersion: v2, name: new, endpoint: "unix://SOCKET"}
  - kms: {name: old, endpoint: "unix://SOCKET"}
  - aescbc: {keys: [{name: a, secret: HIDDENHIDDENHIDDENHIDDENHIDDENHI}]}
  - identity: {}
- resources: [pods]
  providers: [{kms: {name: old, endpoint: "unix://SOCKET"}}]
`

func TestRefusalsNameTheFaultAndNoKeyAndDialNothing(t *testing.T) {
	t.Parallel()
	socket := testbed.SocketPath(t)
	listener, err := net.Listen("unix", socket)
	testbed.Must(t, err)
	defer listener.Close()
	for _, c := range []struct {
		from, to, want string
		reload         bool
	}{
		{},
		{from: "apiserver.config.k8s.io/v1\nkind: EncryptionConfiguration", to: "v1\nkind: EncryptionConfig"},
		{reload: true, want: "resources[1].providers[0].kms.name: duplicate"},
		{from: "apiVersion: apiserver.config.k8s.io/v1", want: `apiVersion ""`},
		{from: "name: new", to: "Name: new", want: "unknown field"},
		{from: "name: a", to: "name: 1", want: "put text in quotes"},
		{from: "name: new", to: "name: 'a:b'", want: "must not contain ':'"},
		{from: "name: new", to: "name: new, timeout: -1s", want: "positive"},
		{from: "unix:", to: "tcp:", want: "only unix"},
		{from: "- identity", to: "  identity", want: "more than one provider"},
		{from: "secret: HIDD", to: "secret: ", want: "expected length"},
		{from: "[pods]", to: "[Pods]", want: "capital"},
		{from: "[secrets]", to: "['*.']", want: `"pods" is masked`},
	} {
		text := strings.ReplaceAll(strings.Replace(sound, c.from, c.to, 1), "SOCKET", socket)
		refusals, err := Refusals([]byte(text), c.reload)
		testbed.Must(t, err)
		got := fmt.Sprint(refusals)
		if (c.want == "") != (refusals == nil) || !strings.Contains(got, c.want) || strings.Contains(got, "HIDDEN") {
			t.Errorf("%+v: got %s", c, got)
		}
	}

	// Connections are accepted in order, so ours is the first only if there was no other.
	own, err := net.Dial("unix", socket)
	testbed.Must(t, err)
	fmt.Fprintln(own, "own")
	testbed.Must(t, own.Close())
	first, err := listener.Accept()
	testbed.Must(t, err)
	defer first.Close()
	var word string
	if _, err := fmt.Fscan(first, &word); err != nil || word != "own" {
		t.Errorf("the socket was dialled: %q, %v", word, err)
	}
}
