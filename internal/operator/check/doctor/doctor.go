// Package doctor checks a node's keys, and the files that tie kube-apiserver to
// the gateway, before either is started.
package doctor

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// Options say what to check. Each part may be left out.
type Options struct {
	// Flags are the daemon's.
	Flags *config.Flags
	// The rest of the files. Cluster is a kOps spec.
	EncryptionConfig, APIServerManifest, GatewayManifest, Cluster string
	// ReadFirst says that the gateway's provider is meant only to read for now.
	ReadFirst bool
	// Timeout bounds each call.
	Timeout time.Duration
	// Progress, if set, is told how many backends have been checked.
	Progress func(done, total int64)
}

// Run makes the checks. An error is a fault in the input, and then none was made.
func Run(ctx context.Context, o Options) ([]verdict.Finding, error) {
	if !o.Flags.Given() && o.EncryptionConfig+o.APIServerManifest+o.GatewayManifest+o.Cluster == "" {
		return nil, errors.New("there is nothing to check: give --config or the daemon's flags, --encryption-config, " +
			"--apiserver-manifest or --cluster")
	}
	if o.Timeout <= 0 {
		return nil, errors.New("--timeout must be above 0")
	}
	c, err := readCluster(o)
	if err != nil {
		return nil, err
	}
	var r report
	if o.Flags.Given() {
		loaded, err := o.Flags.Load()
		if err != nil {
			return nil, err
		}
		defer loaded.CloseExcept()
		c.gateway, c.needs = &loaded.Config, loaded.Needs
		r.ok("config", "", "the daemon's loader accepts it")
		for _, warning := range o.Flags.Warnings() {
			r.warn("config", "", warning, "change the flag")
		}
		r = slices.Concat(r, checkKeys(ctx, loaded.Config, o), c.checkHost(ctx, o.Timeout))
		c.checkFiles(o.Flags)
	}
	return append(r, c.check()...), nil
}

// report collects findings, each of them once.
type report []verdict.Finding

func (r *report) add(result verdict.Result, check, subject, detail, cure string) {
	f := verdict.Finding{Check: check, Subject: subject, Result: result, Detail: detail, Cure: cure}
	if !slices.Contains(*r, f) {
		*r = append(*r, f)
	}
}

func (r *report) ok(check, subject, detail string) { r.add(verdict.OK, check, subject, detail, "") }

func (r *report) warn(check, subject, detail, cure string) {
	r.add(verdict.Warn, check, subject, detail, cure)
}

func (r *report) fail(check, subject, detail, cure string) {
	r.add(verdict.Fail, check, subject, detail, cure)
}
