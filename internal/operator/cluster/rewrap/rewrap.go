// Package rewrap has kube-apiserver store objects again, under its current key.
package rewrap

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const (
	// Program names rewrap in the audit log.
	Program = "kms-gatewayctl-rewrap"
	// DefaultWait outlasts the minute between an API server's Status polls.
	DefaultWait = 75 * time.Second

	maxPageSize = 5000
	maxWorkers  = 64
)

// Options are the flags of "kms-gatewayctl rewrap", field for flag.
type Options struct {
	// Resources may be wildcards. With none, the run covers all that the API server encrypts.
	Resources                          []string
	Namespace, StateFile               string
	Force, AllowMutation               bool
	AllowPlaintext, AllowOtherProvider bool
	// OursOnly passes over what the gateway does not write, where a run by hand would refuse.
	OursOnly bool
	// Rate is in objects a second.
	Rate     float64
	Workers  int
	PageSize int64
	Wait     time.Duration
}

// Check finds faults in the flags, and gives each resource its one spelling.
func (o *Options) Check() error {
	for i, name := range o.Resources {
		o.Resources[i] = encryptionfile.Name(name)
		plain := strings.TrimPrefix(o.Resources[i], "*.")
		if name != "*." && name != "*.*" && len(validation.IsDNS1123Subdomain(plain)) > 0 {
			return fmt.Errorf("--resource %q must be a plural name with its group, "+
				"such as secrets or widgets.example.com, or a wildcard such as *.apps", name)
		}
	}
	o.Resources = slices.Compact(slices.Sorted(slices.Values(o.Resources)))
	switch {
	case o.Namespace != "" && len(validation.IsDNS1123Label(o.Namespace)) > 0:
		return fmt.Errorf("--namespace %q is not a namespace's name", o.Namespace)
	case !(o.Rate > 0):
		return errors.New("--rate must be above 0")
	case o.Workers < 1 || o.Workers > maxWorkers:
		return fmt.Errorf("--workers must be from 1 to %d", maxWorkers)
	case o.PageSize < 1 || o.PageSize > maxPageSize:
		return fmt.Errorf("--page-size must be from 1 to %d", maxPageSize)
	case o.Wait < 0:
		return errors.New("--wait must be 0 or more")
	}
	return nil
}

// Job is one run. The functions that follow it are called one at a time.
type Job struct {
	Options
	API     rest.Interface
	Witness Witness
	// Say is told why the run has not started yet, and of the first failures.
	Say      func(news string)
	Progress func(done, total int64)
	// Reached, if set, is told of each later place.
	Reached func(cluster.Place)
	// From is where it begins, unless a state file says otherwise.
	From cluster.Place

	limiter *rate.Limiter
	state   *state
	// ground is what the run began on.
	ground Ground

	mu     sync.Mutex
	report Report
}

// LoadState reads the state file, if there is one. An error is a fault in the input.
func (j *Job) LoadState() (err error) {
	j.state, err = loadState(j.StateFile)
	return err
}

// Run reports on every object that it came to, whatever the answer.
func (j *Job) Run(ctx context.Context) (Report, verdict.Verdict) {
	j.limiter, j.report = rate.NewLimiter(rate.Limit(j.Rate), 1), Report{Resources: []Count{}}
	if j.state == nil {
		j.state = &state{}
	}
	v := j.run(ctx)
	if ctx.Err() != nil {
		v = verdict.Verdict{Missing: []string{"interrupted; run the same command again to finish"}}
	}
	j.report.Answer, j.report.Done, j.report.NotChecked = v.Answer(), v.Answer() == verdict.Yes, v.Missing
	return j.report, v
}

func (j *Job) run(ctx context.Context) (v verdict.Verdict) {
	resources, unlisted, v := j.prepare(ctx)
	if v.Err() != nil {
		return prefixed("not started: ", v)
	}
	for _, why := range unlisted {
		j.state.hold()
		v.Doubt(why)
	}
	for _, r := range resources {
		err := j.walk(ctx, r)
		if errors.As(err, new(resourceError)) && ctx.Err() == nil {
			j.state.hold()
			v.Doubt(err.Error())
		} else if err != nil {
			v.Refute("stopped: " + err.Error())
			return v
		}
	}
	if sum := j.report.sum(); sum.Failed > 0 {
		v.Refute(fmt.Sprintf("%d of %d objects may still be under their old key; mend the cause and run this again",
			sum.Failed, sum.total()))
	}
	if err := j.ground.stillHolds(j.Witness.Look(ctx, true)); err != nil {
		v.Doubt(err.Error())
	}
	if v.Err() == nil {
		j.note(`Before you delete a key, run "kms-gatewayctl audit --without-key" on etcd and on your backups.`)
		j.note(j.state.remove())
	}
	return v
}

// prepare waits until it is known where objects land, and finds the resources and the place to begin.
func (j *Job) prepare(ctx context.Context) (resources []resource, unlisted []string, v verdict.Verdict) {
	j.ground = j.awaitGround(ctx)
	v = j.ground.Verdict
	if v.Err() != nil {
		return nil, nil, v
	}
	names, refusal := choose(j.ground.Writers, j.Options)
	if refusal != nil {
		v.Refute(refusal.Error())
		return nil, nil, v
	}
	resources, unlisted, err := j.discover(ctx, names)
	if err != nil {
		v.Doubt(err.Error())
		return nil, nil, v
	}
	note, err := j.state.begin(j.From, j.Reached, scope{
		Server: j.API.Get().URL().Host, Resources: names, Namespace: j.Namespace, Force: j.Force,
		KeyIDs: []string{j.ground.Epochs},
	})
	if err != nil {
		v.Doubt(err.Error())
	}
	j.note(note)
	return slices.DeleteFunc(resources, func(r resource) bool { return r.name < j.state.Resource }), unlisted, v
}

// awaitGround gives an API server time to take a new key_id or file.
func (j *Job) awaitGround(ctx context.Context) Ground {
	patience, cancel := context.WithTimeout(ctx, j.Wait)
	defer cancel()
	for said := false; ; said = true {
		ground := j.Witness.Look(ctx, true)
		if ground.Err() == nil || !ground.Passing || !pause.For(patience, time.Second) {
			return ground
		}
		if !said {
			j.Say(fmt.Sprintf("Waiting up to %v: %s", j.Wait, ground.Reasons()[0]))
		}
	}
}

func prefixed(prefix string, v verdict.Verdict) (out verdict.Verdict) {
	for _, reason := range v.Against {
		out.Refute(prefix + reason)
	}
	for _, reason := range v.Missing {
		out.Doubt(prefix + reason)
	}
	return out
}

func (j *Job) note(text string) {
	if text != "" && !slices.Contains(j.report.Notes, text) {
		j.report.Notes = append(j.report.Notes, text)
	}
}
