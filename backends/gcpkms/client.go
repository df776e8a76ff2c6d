//go:build !awsonly

package gcpkms

import (
	"cmp"
	"context"
	"log/slog"
	"net/http"
	"strings"
	"time"

	kms "cloud.google.com/go/kms/apiv1"
	"google.golang.org/api/option"

	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

// client is the SDK with one access token.
type client struct {
	*kms.KeyManagementClient
	principal, source string
}

// connect acquires credentials and makes their client. That speaks REST, since
// gRPC turns DNS and TLS errors into text, and backs off before it reconnects.
// Given an HTTP client, the SDK adds no telemetry, DirectPath or S2A.
func (b *backend) connect(ctx context.Context) (*client, time.Time, error) {
	id, err := acquire(ctx, b.cfg.CredentialsFile)
	if err != nil {
		return nil, time.Time{}, err
	}
	header := http.Header{"Authorization": {"Bearer " + id.token}}
	if id.quotaProject != "" {
		header.Set("X-Goog-User-Project", id.quotaProject)
	}
	endpoint := cmp.Or(strings.TrimRight(b.cfg.Endpoint, "/"),
		"https://cloudkms."+cmp.Or(id.universe, "googleapis.com"))
	sdk, err := kms.NewKeyManagementRESTClient(ctx,
		option.WithEndpoint(endpoint), option.WithHTTPClient(newHTTPClient(b.transport, header)),
		option.WithLogger(silent()))
	if err != nil {
		return nil, time.Time{}, fail.During("set up the Cloud KMS client", err,
			"check the GOOGLE_* environment variables")
	}
	// These hold the SDK's retries and, if the environment asks, its telemetry.
	sdk.CallOptions.Encrypt, sdk.CallOptions.Decrypt = nil, nil
	return &client{KeyManagementClient: sdk, principal: id.principal, source: id.source}, id.expiry, nil
}

// silent replaces the SDK's logger, which under GOOGLE_SDK_GO_LOGGING_LEVEL
// prints plaintexts and tokens.
func silent() *slog.Logger { return slog.New(slog.DiscardHandler) }
