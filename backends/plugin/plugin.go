// Package plugin wraps through the socket of another Kubernetes KMS plugin.
package plugin

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/protobuf/proto"
	v2 "k8s.io/kms/apis/v2"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
)

const (
	// maxOverhead keeps eight slots within a header's 32 KiB.
	maxOverhead = 3 << 10
	// maxMessage is above all that kube-apiserver stores.
	maxMessage = 128 << 10
)

// Config names a plugin.
type Config struct {
	// Key names the plugin's key, since the KMS API has no name for it that
	// outlasts a rotation. It is stored in slots, and is the same on every node.
	Key string `yaml:"key"`
	// Socket is an absolute path, an abstract "@name", or either as a unix:// endpoint.
	Socket string `yaml:"socket"`
	// APIVersion is the KMS API that wraps: "v2", the default, or "v1".
	APIVersion string `yaml:"apiVersion"`
}

type backend struct {
	cfg  Config
	conn *grpc.ClientConn
}

// New checks cfg and returns its backend. It does not connect.
func New(cfg Config) (backends.Backend, error) {
	cfg.Socket, cfg.APIVersion = kmsclient.Address(cfg.Socket), cmp.Or(cfg.APIVersion, "v2")
	switch {
	case !regexp.MustCompile(`^[\w.-]{1,63}$`).MatchString(cfg.Key):
		return nil, errors.New("key must be a name of your choice for the plugin's key, of 1 to 63 letters, " +
			"digits and _-. ; it is stored, so keep it")
	case strings.ContainsRune(cfg.Socket, 0) || cfg.Socket == "@" ||
		(!filepath.IsAbs(cfg.Socket) && !strings.HasPrefix(cfg.Socket, "@")):
		return nil, errors.New("socket must be the plugin's absolute path, or @name")
	case cfg.APIVersion != "v1" && cfg.APIVersion != "v2":
		return nil, fmt.Errorf("apiVersion must be v2 or v1, not %q", cfg.APIVersion)
	}
	conn, err := kmsclient.Dial(cfg.Socket,
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)),
		// gRPC's own pauses would grow to two minutes while the plugin is down.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{
				BaseDelay:  50 * time.Millisecond,
				Multiplier: 2,
				MaxDelay:   500 * time.Millisecond,
			},
			MinConnectTimeout: 5 * time.Second,
		}))
	if err != nil {
		return nil, err
	}
	return &backend{cfg, conn}, nil
}

func (b *backend) Info() backends.Info {
	return backends.Info{
		Type:             "plugin",
		Key:              b.cfg.Key,
		Location:         b.cfg.Socket,
		CredentialSource: "the plugin's own credentials",
	}
}

func (b *backend) Holds(key backends.Key) bool { return key.Name == b.cfg.Key }
func (b *backend) Close() error                { return b.conn.Close() }

// Refresh has nothing to acquire: the plugin holds the credentials.
func (*backend) Refresh(context.Context) error { return nil }

func (b *backend) Wrap(ctx context.Context, plaintext []byte) (backends.Wrapped, error) {
	if len(plaintext) == 0 || len(plaintext) > backends.MaxPlaintext {
		return backends.Wrapped{}, b.failure(backends.BadRequest, "Encrypt",
			fmt.Sprintf("the plaintext must be 1 to %d bytes", backends.MaxPlaintext))
	}
	v1 := b.cfg.APIVersion == "v1"
	sealed, err := kmsclient.New(b.conn, v1).Encrypt(ctx, plaintext)
	if err != nil {
		return backends.Wrapped{}, b.sort(ctx, "Encrypt", err)
	}
	data, err := proto.MarshalOptions{Deterministic: true}.Marshal(&v2.DecryptRequest{Annotations: sealed.Annotations})
	var problem string
	switch {
	case err != nil || len(sealed.Ciphertext) == 0 || (!v1 && sealed.KeyID == ""):
		problem = "the reply lacks a ciphertext or a key_id"
	case len(sealed.Ciphertext)+len(sealed.KeyID)+len(data) > 2*len(plaintext)+maxOverhead:
		problem = fmt.Sprintf("the reply is too large for a slot, which has room for %d bytes beside the data",
			maxOverhead)
	case len(plaintext) >= 16 && (bytes.Contains(sealed.Ciphertext, plaintext) || bytes.Contains(data, plaintext)):
		problem = "the reply holds the plaintext"
	default:
		return backends.Wrapped{
			Key:        backends.Key{Name: b.cfg.Key, Version: sealed.KeyID},
			Data:       data,
			Ciphertext: sealed.Ciphertext,
		}, nil
	}
	return backends.Wrapped{}, b.failure(backends.Outage, "Encrypt", problem)
}

// Unwrap uses the API that wrapped, whatever apiVersion says now.
func (b *backend) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	var data v2.DecryptRequest
	if !b.Holds(wrapped.Key) || proto.Unmarshal(wrapped.Data, &data) != nil {
		return backends.Unwrapped{}, b.failure(backends.BadRequest, "Decrypt",
			"the data is damaged, or under a key of another name")
	}
	plaintext, err := b.UnwrapLegacy(ctx, backends.Stored{
		V1:          wrapped.Key.Version == "",
		Ciphertext:  wrapped.Ciphertext,
		KeyID:       wrapped.Key.Version,
		Annotations: data.GetAnnotations(),
	})
	return backends.Unwrapped{Plaintext: plaintext}, err
}

// UnwrapLegacy passes the request on unchanged, under the API that it came by.
func (b *backend) UnwrapLegacy(ctx context.Context, stored backends.Stored) ([]byte, error) {
	if len(stored.Ciphertext) == 0 {
		return nil, b.failure(backends.BadRequest, "Decrypt", "the ciphertext is empty")
	}
	client := kmsclient.New(b.conn, stored.V1)
	sealed := kmsclient.Sealed{Ciphertext: stored.Ciphertext, KeyID: stored.KeyID, Annotations: stored.Annotations}
	plaintext, err := client.Decrypt(ctx, sealed)
	// Most plugins give one code for every failure. If this one works, and then
	// fails again, the data is at fault and must not open the breaker.
	if vague(err) && works(ctx, client) {
		plaintext, err = client.Decrypt(ctx, sealed)
		if vague(err) {
			return nil, b.failure(backends.BadRequest, "Decrypt",
				"the plugin works but does not open this data, which is damaged or under another key")
		}
	}
	if err != nil {
		return nil, b.sort(ctx, "Decrypt", err)
	} else if len(plaintext) == 0 {
		return nil, b.failure(backends.Outage, "Decrypt", "the reply has no plaintext")
	}
	return plaintext, nil
}

func works(ctx context.Context, client kmsclient.Plugin) bool {
	sample := make([]byte, 32)
	sealed, err := client.Encrypt(ctx, sample)
	if err != nil {
		return false
	}
	got, err := client.Decrypt(ctx, sealed)
	return err == nil && bytes.Equal(got, sample)
}
