package drive

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
)

// Sealed is what a plugin asks its caller to store.
type Sealed = kmsclient.Sealed

// Plugin is what a load is put on.
type Plugin interface {
	Encrypt(ctx context.Context, plaintext []byte) (Sealed, error)
	Decrypt(ctx context.Context, sealed Sealed) ([]byte, error)
}

// Client is a Plugin behind one connection, as kube-apiserver keeps.
type Client struct {
	Plugin
	conn *grpc.ClientConn
}

// Dial prepares a client for API "v1" or "v2". It connects on first use.
func Dial(socket, api string) (*Client, error) {
	if api != "v1" && api != "v2" {
		return nil, fmt.Errorf("there is no KMS API %q; give v1 or v2", api)
	}
	// The default pause of a second would be measured as start-up time.
	conn, err := kmsclient.Dial(socket, grpc.WithConnectParams(grpc.ConnectParams{
		Backoff: backoff.Config{
			BaseDelay:  2 * time.Millisecond,
			Multiplier: 1,
			MaxDelay:   2 * time.Millisecond,
		},
		MinConnectTimeout: 5 * time.Second,
	}))
	if err != nil {
		return nil, err
	}
	return &Client{kmsclient.New(conn, api == "v1"), conn}, nil
}

// Close drops the connection.
func (c *Client) Close() { _ = c.conn.Close() }
