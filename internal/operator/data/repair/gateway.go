package repair

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/unlock"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const (
	callLimit = 15 * time.Second
	// damagedEnvelope is how a gateway says that it has opened the KEK, and the data key under that fails.
	damagedEnvelope = "the envelope is damaged: it fails authentication"
)

// Gateway opens stored values as the API server does: through the running gateway, or with a static key.
type Gateway struct {
	// file holds the EncryptionConfiguration, if one is given.
	file *unlock.Keys
	// only is the one socket, unless the file has several.
	only    string
	conns   map[string]*grpc.ClientConn
	answers unlock.Memo[[sha256.Size]byte, []byte]
}

// Connect takes the sockets from the EncryptionConfiguration. Unless that has several, socket overrides it.
func Connect(socket, encryptionConfig string) (*Gateway, error) {
	file, err := unlock.Load(unlock.Files{EncryptionConfig: encryptionConfig})
	if err != nil {
		return nil, err
	}
	g := &Gateway{file: file, conns: map[string]*grpc.ClientConn{}}
	g.answers = unlock.NewMemo[[sha256.Size]byte, []byte]()
	var sockets []string
	if file.Encryption != nil {
		sockets = slices.Compact(slices.Sorted(slices.Values(encryptionfile.Sockets(file.Encryption))))
	}
	if socket != "" && len(sockets) <= 1 {
		g.only, sockets = socket, []string{socket}
	}
	for _, name := range sockets {
		conn, err := kmsclient.Dial(name)
		if err != nil {
			g.Close()
			return nil, err
		}
		g.conns[name] = conn
	}
	return g, nil
}

// Close ends the connections.
func (g *Gateway) Close() {
	for _, conn := range g.conns {
		_ = conn.Close()
	}
}

// examine tries to open a stored value, and says why it does not.
func (g *Gateway) examine(ctx context.Context, etcdKey string, raw []byte) (State, error) {
	v, err := stored.Parse(raw)
	switch {
	case err != nil:
		return Unreadable, err
	case v.KMS():
		return g.examineKMS(ctx, etcdKey, v)
	}
	_, err = g.file.Open(ctx, etcdKey, v)
	switch {
	case err == nil:
		return Opens, nil
	case g.file.Encryption == nil:
		return Untried, err
	}
	return Unreadable, err
}

func (g *Gateway) examineKMS(ctx context.Context, etcdKey string, v stored.Value) (State, error) {
	socket := g.socketOf(v)
	if socket == "" {
		return Unreadable, fmt.Errorf("the EncryptionConfiguration has no %s provider %q", v.Provider, v.Name)
	}
	dataKey, err := g.dataKey(ctx, socket, v)
	if err != nil {
		return refusal(socket, status.Convert(err))
	}
	if err := unlock.CheckObject(ctx, etcdKey, v, dataKey); err != nil {
		return Damaged, err
	}
	return Opens, nil
}

// refusal tells a definite answer from an outage, in which an intact object fails too.
func refusal(socket string, s *status.Status) (State, error) {
	definite := []codes.Code{codes.InvalidArgument, codes.PermissionDenied, codes.FailedPrecondition}
	switch {
	case !slices.Contains(definite, s.Code()):
		return Untried, fmt.Errorf("the gateway at %s gave no answer (%s); see kms-gatewayctl status",
			socket, s.Message())
	case strings.Contains(s.Message(), damagedEnvelope):
		return Damaged, errors.New("its KEK opens, but its data key is damaged")
	}
	return Unreadable, errors.New(s.Message())
}

// socketOf returns "" for a provider that the API server does not have.
func (g *Gateway) socketOf(v stored.Value) string {
	if g.file.Encryption == nil {
		return g.only
	}
	if sockets := unlock.Sockets(g.file.Encryption, v.Provider, v.Name); len(sockets) > 0 {
		return cmp.Or(g.only, sockets[0])
	}
	return ""
}

func (g *Gateway) dataKey(ctx context.Context, socket string, v stored.Value) ([]byte, error) {
	w := v.Wrapped
	decrypt := func() ([]byte, error) {
		ctx, cancel := context.WithTimeout(kmsclient.AsTrial(ctx), callLimit)
		defer cancel()
		sealed := kmsclient.Sealed{Ciphertext: w.Ciphertext, KeyID: w.KeyID, Annotations: w.Annotations}
		return kmsclient.New(g.conns[socket], w.V1).Decrypt(ctx, sealed)
	}
	busy := func(err error) bool { return status.Code(err) == codes.ResourceExhausted }
	id := sha256.Sum256(fmt.Appendf(nil, "%q %t %x %q %x", socket, w.V1, w.Ciphertext, w.KeyID, w.Annotations))
	return g.answers.Get(id, func() ([]byte, error) { return pause.Retry(ctx, time.Minute, busy, decrypt) })
}
