package gateway

import (
	"cmp"
	"context"
	"io/fs"
	"log/slog"
	"net/http"
	"os/user"
	"slices"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/policy"
)

// Config is what a gateway serves. Zero fields take the defaults given in
// docs/reference/configuration.md, except where noted.
type Config struct {
	// HealthAddress is where the HTTP paths are served; empty for nowhere.
	HealthAddress          string
	HealthzPath, LivezPath string
	// AccessDeniedGrace is how long a denial must last to end the process.
	// Zero means at once.
	AccessDeniedGrace time.Duration
	// StateDir, if set, is where headers are remembered across restarts.
	StateDir string
	// StateDirIsDefault lets the gateway do without one that it cannot write.
	StateDirIsDefault bool
	// KeyCacheDir, if set, is a tmpfs where KEKs outlive the process. It needs StateDir.
	KeyCacheDir string
	// File is the config file, if there is one, and Hash names what it says, so that nodes can be compared.
	File, Hash string
	Keyrings   []Keyring
}

// Keyring is one socket and the backends behind it.
type Keyring struct {
	// Listen is a socket's path, or "@name" for an abstract socket.
	Listen string
	Socket Socket

	policy.Terms
	// Backends is in order of preference.
	Backends []policy.Member
}

// Socket says who may connect to a keyring.
type Socket struct {
	Mode fs.FileMode
	// Group is a group's name or number.
	Group       string
	AllowedUIDs []uint32
}

// Options connect a gateway to its process. All are optional.
type Options struct {
	Logger *slog.Logger
	// LogCalls logs the end of each gRPC call at debug level.
	LogCalls bool
	// AccessLog gets one line for each Encrypt and Decrypt.
	AccessLog      *slog.Logger
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
	// Metrics answers /metrics.
	Metrics http.Handler
	// ProbeAPIVersion, "v1" by default, is the version label under which
	// aws-encryption-provider's metrics count probes.
	ProbeAPIVersion string
	// OnReady is called once the sockets listen and the first round of probes
	// has ended, whatever it found.
	OnReady func()
	// OnReloadRequest answers the admin service, as a rule by calling [Gateway.Reload]. Calls may overlap.
	OnReloadRequest func(ctx context.Context, dryRun bool) error
}

func (c Config) withDefaults() Config {
	c.HealthzPath, c.LivezPath = cmp.Or(c.HealthzPath, "/healthz"), cmp.Or(c.LivezPath, "/livez")
	c.Keyrings = slices.Clone(c.Keyrings)
	for i := range c.Keyrings {
		k := &c.Keyrings[i]
		// Take the address as an EncryptionConfiguration spells it, too.
		k.Listen = kmsclient.Address(k.Listen)
		k.Socket.Mode = cmp.Or(k.Socket.Mode, 0o600)
		k.Terms, k.Backends = k.WithDefaults(), policy.WithPolicies(k.Backends)
	}
	return c
}

// gid returns -1 if no group is set.
func (s Socket) gid() (int, error) {
	if s.Group == "" {
		return -1, nil
	}
	if gid, err := strconv.ParseUint(s.Group, 10, 31); err == nil {
		return int(gid), nil
	}
	group, err := user.LookupGroup(s.Group)
	if err != nil {
		return -1, err
	}
	return strconv.Atoi(group.Gid)
}
