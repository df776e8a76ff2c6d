package gateway

import (
	"context"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// remindEvery spaces the repeats of a warning that a token is ending.
const remindEvery = time.Hour

// tokenWarnings names each backend whose token is ending.
func (in *instance) tokenWarnings() (warnings []string) {
	for _, b := range in.cfg.Backends {
		if holder, ok := b.Backend.(backends.TokenHolder); ok && holder.TokenIsEnding() {
			warnings = append(warnings, "the token of backend "+b.Name+" is running out, "+
				"and the gateway never renews a tokenFile; renew or replace it")
		}
	}
	return warnings
}

// warnAhead logs what works now and may soon not.
func (e *endpoint) warnAhead(ctx context.Context) {
	var tokens, versions []string
	remindedAt := time.Now()
	for pause.For(ctx, max(e.active.Load().cfg.Policy.ProbeInterval, time.Second)) {
		if time.Since(remindedAt) >= remindEvery {
			tokens, remindedAt = nil, time.Now()
		}
		in := e.active.Load()
		tokens = e.logNew(tokens, in.tokenWarnings())
		versions = e.logNew(versions, in.ring.VersionWarnings())
	}
}

// logNew logs the warnings that are not among logged, and returns them all.
func (e *endpoint) logNew(logged, warnings []string) []string {
	for _, warning := range warnings {
		if !slices.Contains(logged, warning) {
			e.log.Warn(warning)
		}
	}
	return warnings
}
