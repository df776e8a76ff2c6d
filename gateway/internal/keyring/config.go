package keyring

import (
	"context"
	"log/slog"

	"go.opentelemetry.io/otel/trace"

	"github.com/kmsgateway/kms-gateway/policy"
	"github.com/kmsgateway/kms-gateway/policy/breaker"
)

// Options are what a keyring keeps through every reload.
type Options struct {
	Log    *slog.Logger
	Tracer trace.Tracer
	// OnChange is called after each decision. It must not block.
	OnChange func()
	// IsTrial reports whether a call is a tool's, whose data may never have been stored.
	IsTrial func(context.Context) bool
	// Wait is told of a call that is about to wait, and may refuse it.
	// resume is called when the call goes on, and release once nothing holds the request.
	Wait func(context.Context) (resume, release func(), err error)
	// StateDir and KeyCacheDir are optional. Socket keeps keyrings apart in them.
	StateDir, KeyCacheDir, Socket string
	// StateDirIsDefault lets the keyring do without one that it cannot write.
	StateDirIsDefault bool
}

// Config is what a reload replaces. It has been checked.
type Config struct {
	policy.Terms
	// Hash names the config file, if there is one.
	Hash string
	// Members is in order of preference.
	Members  []policy.Member
	Observer Observer
	// NamedElsewhere, if set, returns the socket of another keyring whose config names a key, or "".
	NamedElsewhere func(key string) string
}

// Observer is told of what metrics count.
type Observer interface {
	Attempt(ctx context.Context, backend string, a breaker.Attempt)
	Probe(backend, location string, err error)
	SlotLost(backend string)
	KeysEndangered(cause Danger, keks int)
}

// Danger is why a KEK that was open here may not open again.
type Danger string

const (
	// Revoked KEKs are dropped: each of their backends refuses them.
	Revoked Danger = "revoked"
	// Unrecognised KEKs may be the last copy.
	Unrecognised Danger = "unrecognised"
	// Expired KEKs are dropped, since their lease is over.
	Expired Danger = "expired"
	// Stranded KEKs are dropped, since the config has no backend for them.
	Stranded Danger = "stranded"
)

// Dangers lists every Danger.
func Dangers() []Danger { return []Danger{Revoked, Unrecognised, Expired, Stranded} }

func (c *Config) direct() bool { return c.Format == policy.Direct }

func (c Config) withDefaults() *Config {
	c.Terms = c.WithDefaults()
	if !c.direct() {
		// The probe renews the current KEK's lease.
		c.ProbeInterval = min(c.ProbeInterval, c.OutageLease/3)
	}
	return &c
}
