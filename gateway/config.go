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

	"github.com/kmsgateway/kms-gateway/backends"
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
	// KeyCacheDir, if set, is a tmpfs where KEKs outlive the process. It needs StateDir.
	KeyCacheDir string
	// Hash names this Config in the admin service, so that nodes can be compared.
	Hash     string
	Keyrings []Keyring
}

// Format is how a keyring stores data. Both formats are always read.
type Format string

const (
	// Envelope encrypts locally, under a key that any one backend can unwrap.
	Envelope Format = "envelope"
	// Direct sends each call to the backend, and stores what aws-encryption-provider does.
	Direct Format = "direct"
)

// Keyring is one socket and the backends behind it.
type Keyring struct {
	// Listen is a socket's path, or "@name" for an abstract socket.
	Listen string
	Socket Socket

	Format        Format
	MinBackends   int
	OutageLease   time.Duration
	Generation    uint64
	StatusVersion string
	Policy        policy.Settings
	// Backends is in order of preference.
	Backends []Backend
}

// Socket says who may connect to a keyring.
type Socket struct {
	Mode fs.FileMode
	// Group is a group's name or number.
	Group       string
	AllowedUIDs []uint32
}

// Backend is a backend and its part in a keyring.
type Backend struct {
	// Name labels logs and metrics. It is never stored.
	Name string
	// Backend must be comparable, as a pointer is. The gateway does not close it.
	Backend     backends.Backend
	DecryptOnly bool
	// Legacy offers the backend any ciphertext that is not an envelope.
	Legacy         bool
	OnAccessDenied policy.OnDenied
	// SettingsID should change whenever the settings behind Backend do, and hold no
	// secret. A KEK from KeyCacheDir is written under only while it stays the same.
	SettingsID string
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
	OnReloadRequest func(ctx context.Context, dryRun bool) ([]StrandedKey, error)
}

func (c Config) withDefaults() Config {
	c.HealthzPath, c.LivezPath = cmp.Or(c.HealthzPath, "/healthz"), cmp.Or(c.LivezPath, "/livez")
	c.Keyrings = slices.Clone(c.Keyrings)
	for i := range c.Keyrings {
		k := &c.Keyrings[i]
		// Take the address as an EncryptionConfiguration spells it, too.
		k.Listen = kmsclient.Address(k.Listen)
		k.Socket.Mode = cmp.Or(k.Socket.Mode, 0o600)
		k.Format, k.MinBackends = cmp.Or(k.Format, Envelope), cmp.Or(k.MinBackends, 1)
		k.OutageLease, k.StatusVersion = cmp.Or(k.OutageLease, 24*time.Hour), cmp.Or(k.StatusVersion, "v2beta1")
		k.Policy = k.Policy.WithDefaults()
		k.Backends = slices.Clone(k.Backends)
		// The primary is the first backend that writes and reads.
		byDefault := policy.Exit
		for j := range k.Backends {
			b := &k.Backends[j]
			b.OnAccessDenied = cmp.Or(b.OnAccessDenied, byDefault)
			if b.Backend != nil && b.protects() {
				byDefault = policy.Failover
			}
		}
	}
	return c
}

// protects reports whether b counts toward MinBackends.
func (b Backend) protects() bool { return !b.DecryptOnly && !b.Backend.Info().WrapOnly }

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
