package testbed

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	kmsv2 "k8s.io/kms/apis/v2"
)

// Node is a gateway that runs from a config file, with a client. It keeps its
// socket path across restarts.
type Node struct {
	*Gateway
	*Client
	// Started is when the present process was launched.
	Started time.Time

	t            testing.TB
	file, socket string
	env          []string
}

// NewNode returns a Node that is yet to start. env is as in Options.
func NewNode(t testing.TB, socket string, env []string) *Node {
	t.Helper()
	return &Node{t: t, file: WriteFile(t, "config.yaml", nil), socket: socket, env: env}
}

// StartNode returns a Node that listens on a new socket.
func StartNode(t testing.TB, env []string, k Keyring) *Node {
	t.Helper()
	n := NewNode(t, SocketPath(t), env)
	n.Restart(k)
	return n
}

// Restart kills the process, if there is one, and starts another with nothing
// cached. It waits for the socket and the health port, which opens later, but
// not for a key.
func (n *Node) Restart(k Keyring) {
	n.t.Helper()
	if n.Gateway != nil {
		n.Kill()
	}
	Must(n.t, os.WriteFile(n.file, n.Config(k), 0o600))
	n.Started = time.Now()
	n.Gateway = StartGateway(n.t, Options{
		Socket:   n.socket,
		NoListen: true,
		Env:      n.env,
		Args:     []string{"--config=" + n.file},
	})
	n.Await("listens", func() error {
		return errors.Join(Accepts("unix", n.socket), Accepts("tcp", n.Health))
	})
	n.Client = Dial(n.t, n.socket)
}

// ConfigFile returns the path of the config file.
func (n *Node) ConfigFile() string { return n.file }

// Config returns the text of the Node's config file for a keyring.
func (n *Node) Config(k Keyring) []byte {
	n.t.Helper()
	type listening struct {
		Listen string `json:"listen"`
		Keyring
	}
	// JSON is YAML, and quotes whatever needs it.
	text, err := json.Marshal(listening{n.socket, k})
	Must(n.t, err)
	config := fmt.Appendf(nil, "version: 1\nkeyrings:\n  - %s\n", text)
	if k.AccessDeniedGrace != "" {
		config = fmt.Appendf(config, "accessDeniedGrace: %s\n", k.AccessDeniedGrace)
	}
	// The default would be the machine's own directory.
	config = fmt.Appendf(config, "stateDir: %q\n", k.StateDir)
	if k.KeyCacheDir != "" {
		config = fmt.Appendf(config, "keyCacheDir: %q\n", k.KeyCacheDir)
	}
	if k.ReloadOnChange {
		config = append(config, "reloadOnChange: true\n"...)
	}
	return config
}

// Reload replaces the config file and sends SIGHUP. If the gateway refuses the
// file, the error is its log line.
func (n *Node) Reload(config []byte) error {
	n.t.Helper()
	verdicts := func() []LogLine {
		return slices.DeleteFunc(n.Logs(), func(line LogLine) bool {
			return line.Msg != "reloaded" && line.Msg != "reload refused; the old configuration goes on"
		})
	}
	before := len(verdicts())
	Must(n.t, os.WriteFile(n.file, config, 0o600))
	n.Signal(syscall.SIGHUP)
	n.Await("answers SIGHUP", func() error {
		if len(verdicts()) == before {
			return errors.New("no verdict is logged")
		}
		return nil
	})
	if verdict := verdicts()[before]; verdict.Msg != "reloaded" {
		return errors.New(verdict.Raw)
	}
	return nil
}

// KeyID checks that Status is ok with a key_id that want accepts.
func (n *Node) KeyID(want func(keyID string) bool) func() error {
	return func() error {
		status, err := n.Status(n.t.Context())
		if err == nil && (status.GetHealthz() != "ok" || !want(status.GetKeyId())) {
			err = fmt.Errorf("status is %v", status)
		}
		return err
	}
}

// AwaitSlots waits for a key with so many slots, and returns its key_id.
func (n *Node) AwaitSlots(slots int) (keyID string) {
	n.t.Helper()
	n.Await(fmt.Sprintf("has %d slots", slots), n.KeyID(func(id string) bool {
		keyID = id
		return strings.HasPrefix(id, fmt.Sprintf("slots%d-", slots))
	}))
	return keyID
}

// Sealed is one plaintext as each KMS API stores it.
type Sealed struct {
	V1 []byte
	V2 *kmsv2.EncryptResponse
}

const sealedText = "thirty-two bytes to be read back"

// Seal encrypts through both APIs.
func (n *Node) Seal() Sealed {
	n.t.Helper()
	v1, err := n.EncryptV1(n.t.Context(), []byte(sealedText))
	Must(n.t, err)
	v2, err := n.Encrypt(n.t.Context(), []byte(sealedText))
	Must(n.t, err)
	return Sealed{v1, v2}
}

// Opens checks, with no retry, that both APIs decrypt what Seal returned.
func (n *Node) Opens(all ...Sealed) error {
	for i, sealed := range all {
		v2, err2 := n.Decrypt(n.t.Context(), sealed.V2)
		v1, err1 := n.DecryptV1(n.t.Context(), sealed.V1)
		if err := errors.Join(err2, err1); err != nil {
			return fmt.Errorf("value %d under %s: %w", i, sealed.V2.GetKeyId(), err)
		}
		if string(v1) != sealedText || string(v2) != sealedText {
			return fmt.Errorf("value %d decrypts to %q and %q", i, v1, v2)
		}
	}
	return nil
}

// Gauge checks the sum of a metric's series that have the labels.
func (g *Gateway) Gauge(want float64, name string, labels ...string) error {
	metrics := g.Metrics()
	if got := metrics.Sum(name, labels...); got != want || metrics[name] == nil {
		return fmt.Errorf("%s%v is missing or %v, want %v", name, labels, got, want)
	}
	return nil
}
