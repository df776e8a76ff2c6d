package doctor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/escrow/private"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/readpath"
	"github.com/kmsgateway/kms-gateway/policy"
)

const useTLS = "give an https:// address, or that of a proxy on loopback which speaks TLS"

// checkKeys tries all backends at once, and reports in the config's order.
func checkKeys(ctx context.Context, cfg gateway.Config, o Options) report {
	var trials []*trial
	var uncalled report
	for _, k := range cfg.Keyrings {
		for _, b := range k.Backends {
			t := &trial{Member: b, timeout: o.Timeout, attemptTimeout: k.Settings.WithDefaults().AttemptTimeout}
			if len(cfg.Keyrings) > 1 {
				t.Name = k.Listen + " " + b.Name
			}
			t.checkEscrow(cfg.File)
			switch {
			case b.Backend.Info().Cleartext: // A call would give the credentials away.
				uncalled.fail("cleartext", t.Name, b.Backend.Info().Warning, useTLS)
			case b.Retired:
				uncalled.ok("retired", t.Name, "is not called, and needs none of its files, until data asks for it")
			default:
				trials = append(trials, t)
			}
		}
	}
	done := make(chan struct{})
	for _, t := range trials {
		go func() {
			t.everywhere(ctx)
			done <- struct{}{}
		}()
	}
	for n := range trials {
		if o.Progress != nil {
			o.Progress(int64(n), int64(len(trials)))
		}
		<-done
	}
	var r report
	for _, t := range trials {
		r = append(r, t.report...)
	}
	return slices.Concat(r, uncalled, checkSeparation(cfg))
}

// checkEscrow looks beside the config for the private key, which init leaves there.
func (t *trial) checkEscrow(configFile string) {
	if !t.Backend.Info().WrapOnly {
		return
	}
	dir := filepath.Dir(configFile)
	entries, err := os.ReadDir(dir)
	if err != nil {
		t.warn("escrow-key", t.Name, "its private key was not looked for: "+err.Error(), "run doctor as root")
	}
	var files []string
	for _, entry := range entries {
		files = append(files, filepath.Join(dir, entry.Name()))
	}
	if found := private.Exposing(files, t.Backend.Info().Key); len(found) > 0 {
		t.fail("escrow-key", t.Name, "its private key, which opens all data, is in "+strings.Join(found, ", "),
			"store each file offline, and then delete it here")
	}
}

// checkSeparation tells of the rule for keyrings whose role may open each other's data.
func checkSeparation(cfg gateway.Config) (r report) {
	opensOtherKeys := func(m policy.Member) bool {
		_, wide := m.Backend.(backends.Wide)
		return wide
	}
	var sockets []string
	for _, k := range cfg.Keyrings {
		if slices.ContainsFunc(k.Backends, opensOtherKeys) {
			sockets = append(sockets, k.Listen)
		}
	}
	if cfg.File != "" && len(sockets) > 1 {
		r.ok("keyrings", strings.Join(sockets, ", "),
			"each reads only AWS keys that it names, or that no other keyring names; "+
				"for one to read data under another's key, list that key in it as decryptOnly")
	}
	return r
}

// trial is the test of one backend in one location.
type trial struct {
	policy.Member
	report
	timeout, attemptTimeout time.Duration
	slowest                 time.Duration
}

// sample is a plaintext and what a backend made of it.
type sample struct {
	plaintext []byte
	wrapped   backends.Wrapped
}

// everywhere tries the home location, then each replica on its own and on what home wrapped.
func (t *trial) everywhere(ctx context.Context) {
	home := t.run(ctx, nil)
	replicated, ok := t.Backend.(backends.Replicated)
	if !ok {
		return
	}
	reports := make([]report, len(replicated.Replicas()))
	var all sync.WaitGroup
	for i, replica := range replicated.Replicas() {
		there := *t
		there.Name, there.Backend, there.report = t.Name+" "+replica.Info().Location, replica, nil
		all.Go(func() {
			there.run(ctx, home)
			reports[i] = there.report
		})
	}
	all.Wait()
	t.report = append(t.report, slices.Concat(reports...)...)
}

// run returns what it wrapped if all went well.
func (t *trial) run(ctx context.Context, fromHome *sample) *sample {
	b := t.Backend
	if err := t.call(ctx, b.Refresh); err != nil {
		t.failure(err, true)
		return nil
	}
	t.slowest = 0 // Acquiring credentials has a longer limit of its own.
	own := &sample{plaintext: readpath.ProbeText()}
	wrapErr := t.call(ctx, func(ctx context.Context) (err error) {
		own.wrapped, err = b.Wrap(ctx, own.plaintext)
		return err
	})
	err := wrapErr
	for _, s := range []*sample{own, fromHome} {
		if err == nil && s != nil && !b.Info().WrapOnly {
			err = t.call(ctx, func(ctx context.Context) error { return s.open(ctx, b) })
		}
	}
	onlyReads := t.DecryptOnly && wrapErr != nil && backends.AsError(wrapErr).MayStillUnwrap()
	checker, canAsk := b.(backends.UnwrapChecker)
	if onlyReads && canAsk {
		err = t.call(ctx, checker.CheckUnwrap)
	}
	if info := b.Info(); info.Cleartext { // The environment has chosen the endpoint.
		t.fail("cleartext", t.Name, info.Warning, useTLS)
	}
	// This comes last, since a call to another service may teach an SDK to hide a wrong clock.
	confirmed := t.identify(ctx)
	key := b.Info().Type + " key " + b.Info().Key
	switch {
	case onlyReads && !canAsk:
		t.fail("round-trip", t.Name,
			"this decryptOnly key may not encrypt, so nothing shows that it may decrypt: "+describe(wrapErr),
			`let it encrypt, or prove it on stored data with "kms-gatewayctl audit --config"`)
	case err != nil:
		t.failure(err, false)
	case onlyReads:
		t.ok("round-trip", t.Name, key+" does not encrypt, and its service says that this identity may decrypt")
	case b.Info().WrapOnly:
		t.ok("round-trip", t.Name, key+" encrypts; only its private key, which is kept offline, can open")
	default:
		t.ok("round-trip", t.Name,
			fmt.Sprintf("%s encrypts and opens; the slowest call took %v", key, t.slowest.Round(time.Millisecond)))
	}
	if wrapErr != nil {
		own = nil
	}
	if err != nil {
		return nil
	}
	t.checkToken(b.Info(), confirmed)
	if t.slowest > t.attemptTimeout {
		t.warn("latency", t.Name,
			fmt.Sprintf("a call took longer than the %v that the daemon gives one attempt", t.attemptTimeout),
			"use a nearer endpoint, or raise attemptTimeout and the provider's timeout")
	}
	return own
}

func (t *trial) call(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, t.timeout)
	defer cancel()
	began := time.Now()
	defer func() { t.slowest = max(t.slowest, time.Since(began)) }()
	return call(ctx)
}

func (s *sample) open(ctx context.Context, b backends.Backend) error {
	out, err := b.Unwrap(ctx, s.wrapped)
	if err == nil && !bytes.Equal(out.Plaintext, s.plaintext) {
		return &backends.Error{
			Kind: backends.BadRequest,
			Err:  errors.New("the backend opened something other than what it encrypted"),
		}
	}
	return err
}

// identify says who the backend acts as, unless it has no credentials, and reports
// whether the service confirmed it.
func (t *trial) identify(ctx context.Context) (confirmed bool) {
	info := t.Backend.Info()
	if service, ok := t.Backend.(backends.Identifier); ok {
		ctx, cancel := context.WithTimeout(ctx, t.timeout)
		defer cancel()
		if name, err := service.Identify(ctx); err == nil {
			info = t.Backend.Info() // The answer may have told the expiry.
			info.Principal, confirmed = name, true
		} else {
			info.Principal += " (the service did not confirm it)"
		}
	}
	if info.Principal == "" && info.CredentialSource == "" {
		return confirmed
	}
	parts := []string{cmp.Or(info.Principal, "unnamed")}
	if info.CredentialSource != "" {
		parts = append(parts, "from "+info.CredentialSource)
	}
	if !info.CredentialExpiry.IsZero() {
		parts = append(parts, "until "+info.CredentialExpiry.UTC().Format(time.RFC3339))
	}
	t.ok("identity", t.Name, strings.Join(parts, ", "))
	return confirmed
}

func (t *trial) failure(err error, acquiring bool) {
	check, cure := diagnose(err, acquiring)
	t.fail(check, t.Name, describe(err), cure)
}

// checkToken warns of the one credential that the gateway cannot replace by itself.
func (t *trial) checkToken(info backends.Info, confirmed bool) {
	const check = "token-expiry"
	switch end := info.CredentialExpiry; {
	case info.Type != "vault" || info.CredentialSource != "tokenFile":
	case !end.IsZero():
		t.warn(check, t.Name,
			fmt.Sprintf("the token ends at %s, in %v, and the gateway never renews a tokenFile",
				end.UTC().Format(time.RFC3339), time.Until(end).Round(time.Second)),
			"unless Vault Agent or the like keeps it alive, log in with appRole or cert")
	case !confirmed:
		t.warn(check, t.Name, "Vault did not say when the token ends, and the gateway never renews a tokenFile",
			`grant "read" on auth/token/lookup-self, as the default policy does`)
	default:
		t.ok(check, t.Name, "the token does not expire")
	}
}
