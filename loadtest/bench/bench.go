// Package bench runs named scenarios on the gateway and its two references.
package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/loadtest/drive"
	"github.com/kmsgateway/kms-gateway/loadtest/report"
	"github.com/kmsgateway/kms-gateway/loadtest/rig"
)

const (
	manyCallers = 64
	startLimit  = 30 * time.Second
)

// Options say what to run.
type Options struct {
	rig.Setup
	Scenarios []string
	// Runs is how often each scenario runs, at least once. Its checks are the medians.
	Runs int
	// Each target gets Rounds turns of Round under each steady load.
	Rounds int
	Round  time.Duration
	// Calls and Headers are the lengths of the two memory scenarios.
	Calls, Headers int
}

type bench struct {
	Options
	report.Report
	progress io.Writer
	scenario string
}

func (b *bench) scenarios() map[string]func(context.Context) error {
	return map[string]func(context.Context) error{
		"steady": b.steady, "tracing": b.tracing, "cold-start": b.coldStart, "credential-race": b.credentialRace,
		"hang":          func(ctx context.Context) error { return b.outage(ctx, fakeaws.Hang()) },
		"throttle":      func(ctx context.Context) error { return b.outage(ctx, fakeaws.Throttle()) },
		"throttle-half": b.throttleHalf, "slow": b.slowReplies, "dead-data": b.deadData,
		"quota": b.quota, "no-quota": b.noQuota, "quota-restart": b.quotaRestart,
		"memory-calls": b.memoryCalls, "memory-headers": b.memoryHeaders,
	}
}

func (b *bench) check() error {
	for _, name := range b.Scenarios {
		if b.scenarios()[name] == nil {
			known := slices.Sorted(maps.Keys(b.scenarios()))
			return fmt.Errorf("there is no scenario %q; choose among %s", name, strings.Join(known, ", "))
		}
	}
	if b.Rounds < 1 || b.Round <= 0 || b.Latency < 0 || b.Calls < 2*memorySteps || b.Headers < memorySteps {
		return fmt.Errorf("give positive --rounds and --round, no negative --latency, "+
			"and at least %d --calls and %d --headers", 2*memorySteps, memorySteps)
	}
	if _, err := exec.LookPath(b.Gateway); err != nil {
		return fmt.Errorf("--gateway must name a kms-gateway binary: %w", err)
	}
	if _, err := exec.LookPath(b.Peer); err != nil && b.Peer != "" {
		return fmt.Errorf("--peer must name an aws-encryption-provider binary: %w", err)
	}
	return nil
}

// Run runs the scenarios in order. With an error come the rows so far.
func Run(ctx context.Context, opts Options, progress io.Writer) (*report.Report, error) {
	b := &bench{Options: opts, progress: progress}
	if err := b.check(); err != nil {
		return &b.Report, err
	}
	b.Title = fmt.Sprintf("KMS %s, %v of AWS latency, %d cores, %s %s/%s",
		b.API, b.Latency, runtime.NumCPU(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	for _, b.scenario = range b.Scenarios {
		err := b.repeat(ctx)
		if slices.ContainsFunc(b.Rows, func(r report.Row) bool { return r.Wrong > 0 }) {
			err = errors.Join(err, drive.ErrWrongPlaintext)
		}
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		if err != nil {
			return &b.Report, fmt.Errorf("%s: %w", b.scenario, err)
		}
	}
	return &b.Report, nil
}

// repeat runs the current scenario, each time on new processes.
func (b *bench) repeat(ctx context.Context) (err error) {
	for run := 0; run < max(b.Runs, 1) && err == nil; run++ {
		err = b.scenarios()[b.scenario](ctx)
	}
	if b.Runs > 1 {
		b.Checks = report.Medians(b.Checks)
	}
	return err
}

// load has kube-apiserver's key size and default timeout.
func (b *bench) load(callers int, rate float64) drive.Load {
	return drive.Load{Callers: callers, Rate: rate, Duration: b.Round, Size: 32, Timeout: 3 * time.Second}
}

// plugins are the targets that have a backend.
func (b *bench) plugins() []rig.Kind {
	if b.Peer == "" {
		return formats()
	}
	return append(formats(), rig.Peer)
}

// formats are the targets that are the gateway.
func formats() []rig.Kind { return []rig.Kind{rig.Envelope, rig.Direct} }

// each gives every kind in turn a fresh rig, not yet started.
func (b *bench) each(kinds []rig.Kind, run func(*rig.Rig) error) error {
	for _, kind := range kinds {
		fmt.Fprintf(b.progress, "%s: %s\n", b.scenario, kind)
		r, err := rig.New(b.Setup, kind)
		if err != nil {
			return err
		}
		err = run(r)
		r.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) start(ctx context.Context, r *rig.Rig) error {
	if err := r.Start(); err != nil {
		return err
	}
	return r.Await(ctx, startLimit, b.pair(r))
}

func (b *bench) pair(r *rig.Rig) func(context.Context) error {
	return func(ctx context.Context) error { return b.load(1, 0).Pair(ctx, r.Client) }
}

func (b *bench) record(r *rig.Rig, load string, result drive.Result, note string) report.Row {
	row := report.Row{
		Scenario: b.scenario, Load: load, Target: string(r.Kind), Result: result,
		Connections: r.AWS.Connections(fakeaws.KMS), PeakMiB: r.PeakMiB(), Note: note,
	}
	b.Rows = append(b.Rows, row)
	return row
}

func (b *bench) atMost(measure string, value, limit float64) {
	b.Checks = append(b.Checks, report.Check{
		Measure: measure, Value: value, Required: fmt.Sprint("at most ", limit), Missed: value > limit,
	})
}

func (b *bench) atLeast(measure string, value, limit float64) {
	b.Checks = append(b.Checks, report.Check{
		Measure: measure, Value: value, Required: fmt.Sprint("at least ", limit), Missed: value < limit,
	})
}

// flawless refuses a result that is no fair basis for a figure.
func flawless(kind rig.Kind, r drive.Result) error {
	if r.Failed > 0 {
		return fmt.Errorf("%s failed %d of %d pairs with no fault set: %s", kind, r.Failed, r.Pairs, r.FirstError)
	}
	if r.Pairs == 0 {
		return fmt.Errorf("%s finished no pair; give a longer --round", kind)
	}
	return nil
}
