package gateway

import (
	"fmt"
	"io/fs"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/text"
	"github.com/kmsgateway/kms-gateway/policy"
)

const (
	maxKeyrings   = 256
	maxBackends   = 8
	maxSocketPath = 107
)

// FieldError is a fault in a Config.
type FieldError struct {
	// Field is spelled as in a config file, such as "keyrings.0.backends.1.name".
	Field   string
	Problem string
}

func (e *FieldError) Error() string { return e.Problem }

func fault(field, problem string) *FieldError { return &FieldError{Field: field, Problem: problem} }

func (e *FieldError) under(list string, index int) *FieldError {
	return fault(strings.TrimSuffix(fmt.Sprintf("%s.%d.%s", list, index, e.Field), "."), e.Problem)
}

// Validate returns the first fault in c as a [*FieldError].
func (c Config) Validate() error {
	if err := c.withDefaults().check(); err != nil {
		return err
	}
	return nil
}

func (c Config) check() *FieldError {
	if _, port, err := net.SplitHostPort(c.HealthAddress); c.HealthAddress != "" && (err != nil || !isPort(port)) {
		return fault("healthAddress", fmt.Sprintf("the health address %q must be HOST:PORT or :PORT", c.HealthAddress))
	}
	switch {
	case !strings.HasPrefix(c.HealthzPath, "/") || !strings.HasPrefix(c.LivezPath, "/"):
		return fault("", "the healthz and livez paths must start with /")
	case c.HealthzPath == c.LivezPath || c.HealthzPath == metricsPath || c.LivezPath == metricsPath:
		return fault("", "the healthz and livez paths must differ from each other and from "+metricsPath)
	case c.AccessDeniedGrace < 0:
		return fault("accessDeniedGrace", "the grace period must not be negative; 0 means at once")
	case c.KeyCacheDir != "" && c.StateDir == "":
		return fault("keyCacheDir", "keyCacheDir needs stateDir, which records a lock; set both, or neither")
	case c.KeyCacheDir != "" && isWithin(c.KeyCacheDir, c.StateDir):
		return fault("keyCacheDir", "keyCacheDir holds keys and stateDir must not; choose a directory outside it")
	case len(c.Keyrings) > maxKeyrings:
		return fault("keyrings", fmt.Sprintf("a gateway has at most %d keyrings, not %d; share them among several",
			maxKeyrings, len(c.Keyrings)))
	case len(c.Keyrings) == 0:
		return fault("keyrings", "there is no keyring; add one with listen and backends")
	}
	for i, k := range c.Keyrings {
		if err := k.check(); err != nil {
			return err.under("keyrings", i)
		}
		sameSocket := func(o Keyring) bool { return filepath.Clean(o.Listen) == filepath.Clean(k.Listen) }
		if slices.ContainsFunc(c.Keyrings[:i], sameSocket) {
			return fault("listen",
				"socket "+k.Listen+" is listed twice; give each keyring its own").under("keyrings", i)
		}
	}
	return c.checkLegacyOnly()
}

// checkLegacyOnly keeps slots off a key that any backend reads by a weak method.
func (c Config) checkLegacyOnly() *FieldError {
	var weak []backends.Info
	for _, k := range c.Keyrings {
		for _, b := range k.Backends {
			if info := b.Backend.Info(); info.LegacyOnly {
				weak = append(weak, info)
			}
		}
	}
	for i, k := range c.Keyrings {
		for j, b := range k.Backends {
			info := b.Backend.Info()
			sameKey := func(w backends.Info) bool { return w.Type == info.Type && strings.EqualFold(w.Key, info.Key) }
			if slices.ContainsFunc(weak, sameKey) && (!info.LegacyOnly || !b.DecryptOnly) {
				return fault("",
					"this key is read with a weak padding, so it never holds slots; "+
						"list it once, as decryptOnly, and write under another key").
					under("backends", j).under("keyrings", i)
			}
		}
	}
	return nil
}

func isWithin(path, dir string) bool {
	relative, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(relative)
}

func isPort(s string) bool {
	_, err := strconv.ParseUint(s, 10, 16)
	return err == nil
}

func (k Keyring) check() *FieldError {
	if _, err := k.Socket.gid(); err != nil {
		return fault("socketGroup",
			fmt.Sprintf("the socket's group %q is unknown here; give its number", k.Socket.Group))
	}
	switch {
	case k.Listen == "" || k.Listen == "@" || strings.ContainsRune(k.Listen, 0):
		return fault("listen", "listen must be a socket's path, such as /var/run/kmsplugin/socket.sock, or @name")
	case len(k.Listen) > maxSocketPath:
		return fault("listen",
			fmt.Sprintf("a socket's path has at most %d bytes, not %d; choose a shorter one",
				maxSocketPath, len(k.Listen)))
	case k.Socket.Mode&^fs.ModePerm != 0:
		return fault("socketMode", "the socket's mode must be octal permissions such as 0660")
	case k.Format != policy.Envelope && k.Format != policy.Direct:
		return fault("format", fmt.Sprintf("format must be envelope or direct, not %q", k.Format))
	case k.StatusVersion != "v2" && k.StatusVersion != "v2beta1":
		return fault("statusVersion", fmt.Sprintf("statusVersion must be v2beta1 or v2, not %q", k.StatusVersion))
	case k.RotationPeriod != 0 && k.Format == policy.Direct:
		return fault("rotationPeriod", "the direct format has no KEK to rotate; remove it, or use the envelope format")
	case k.RotationPeriod != 0 && k.RotationPeriod < 10*time.Second:
		return fault("rotationPeriod", "rotationPeriod must be at least 10s")
	case k.OutageLease < time.Second:
		return fault("outageLease", "outageLease must be at least 1s")
	case min(k.AttemptTimeout, k.HedgeAfter, k.ProbeInterval) < time.Millisecond:
		return fault("", "the attempt timeout, hedge delay and probe interval must each be at least 1ms")
	case k.RetryTokens < 0 || k.RetryCost < 0:
		return fault("retryTokens", "the retry budget must not be negative")
	case len(k.Backends) == 0 || len(k.Backends) > maxBackends:
		return fault("backends", fmt.Sprintf("a keyring has 1 to %d backends, not %d", maxBackends, len(k.Backends)))
	}
	protecting := 0
	for i, b := range k.Backends {
		if err := k.checkBackend(i); err != nil {
			return err.under("backends", i)
		}
		if b.Protects() {
			protecting++
		}
	}
	switch {
	case protecting == 0:
		return fault("backends", "no backend can write; one must be neither decryptOnly nor escrow")
	case k.MinBackends < 1 || k.MinBackends > protecting:
		return fault("minBackends",
			fmt.Sprintf("minBackends must be from 1 to %d, "+
				"the number of backends that are neither decryptOnly nor escrow", protecting))
	}
	return nil
}

func (k Keyring) checkBackend(i int) *FieldError {
	b := k.Backends[i]
	if b.Backend == nil {
		return fault("", "the backend is missing")
	}
	_, readsLegacy := b.Backend.(backends.LegacyReader)
	info := b.Backend.Info()
	_, writesDirect := b.Backend.(backends.DirectWriter)
	switch {
	case b.Name == "" || len(b.Name) > 63 || !text.IsPrintable(b.Name):
		return fault("name", "a backend needs a name of 1 to 63 printable bytes, such as primary")
	case slices.ContainsFunc(k.Backends[:i], func(o policy.Member) bool { return o.Name == b.Name }):
		return fault("name", fmt.Sprintf("two backends are named %q; rename one", b.Name))
	case !b.OnAccessDenied.Valid():
		return fault("onAccessDenied",
			fmt.Sprintf("on a denial a backend can exit, wait or failover, not %q", b.OnAccessDenied))
	case b.Legacy && !readsLegacy:
		return fault("legacy", "a backend of type "+info.Type+" reads no other plugin's data; remove legacy")
	case info.Location != "" && filepath.Clean(info.Location) == filepath.Clean(k.Listen):
		return fault("", "this backend is the keyring's own socket; move the other plugin to another one")
	case b.DecryptOnly && info.WrapOnly:
		return fault("decryptOnly", "a backend of type "+info.Type+
			" never decrypts, so it is neither decryptOnly nor retired; remove or replace it, and rewrap")
	case k.Format != policy.Direct:
		return nil
	case i == 0 && !writesDirect:
		return fault("", "the direct format is aws-encryption-provider's, and a first backend of type "+info.Type+
			" cannot write it; use format: envelope")
	case i == 0 && (b.DecryptOnly || !b.Legacy):
		return fault("", "the direct format writes through the first backend, "+
			"which must be neither decryptOnly nor legacy: false")
	case i > 0 && !b.DecryptOnly:
		return fault("",
			"in the direct format only the first backend writes; make this one decryptOnly, or use format: envelope")
	}
	return nil
}
