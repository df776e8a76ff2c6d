// Package rewrap has kube-apiserver store objects again, under its current key.
package rewrap

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/kube"
)

const (
	maxPageSize = 5000
	// maxFailures bounds the failures that a Report names. All are counted.
	maxFailures = 100
)

// Options are the flags of "kms-gatewayctl rewrap", field for flag.
type Options struct {
	kube.Target
	Sockets, Resources   []string
	Namespace, StateFile string
	Force, AllowMutation bool
	AllowPlaintext       bool
	// Rate is in objects a second.
	Rate     float64
	PageSize int64
	Wait     time.Duration
}

// Report is the outcome of a run. Scripts read it as JSON.
type Report struct {
	// Done means that every object was dealt with.
	Done      bool      `json:"done"`
	Resources []Count   `json:"resources"`
	Failures  []Failure `json:"failures,omitempty"`
	// NotChecked names the dangers that this run had no means to rule out.
	NotChecked []string `json:"notChecked,omitempty"`
	Notes      []string `json:"notes,omitempty"`
}

// Count says what became of one resource's objects in this run.
type Count struct {
	Resource string `json:"resource"`
	// Written objects reached etcd. Unchanged ones the API server did not find stale.
	Written   int64 `json:"written"`
	Unchanged int64 `json:"unchanged"`
	Deleted   int64 `json:"deleted"`
	Failed    int64 `json:"failed"`
}

func (c Count) total() int64 { return c.Written + c.Unchanged + c.Deleted + c.Failed }

// Failure is an object that may still be under its old key.
type Failure struct {
	Object string `json:"object"`
	Error  string `json:"error"`
}

// Observer follows a run.
type Observer struct {
	// Waiting is told why the run has not started yet, and what it cannot check.
	Waiting  func(reason string)
	Progress func(done, total int64)
}

// Job is a checked run that has yet to reach a server.
type Job struct {
	Options
	api       rest.Interface
	objects   dynamic.Interface
	discovery *discovery.DiscoveryClient
	limiter   *rate.Limiter
	state     *state
	gateways  gateways
	provider  providerWatch
	// supervisor is nil for a run by hand.
	supervisor *Supervisor
	observer   Observer
	report     Report
}

// New checks the options and reads the files that they name. Every error is a fault in the input.
func New(o Options) (*Job, error) {
	o.Resources = slices.Compact(slices.Sorted(slices.Values(o.Resources)))
	if err := o.check(); err != nil {
		return nil, err
	}
	j := &Job{Options: o, limiter: rate.NewLimiter(rate.Limit(o.Rate), 1), report: Report{Resources: []Count{}}}
	server, err := j.connect()
	if err != nil {
		return nil, err
	}
	j.state, err = loadState(o.StateFile, scope{
		Server:    server,
		Resources: o.Resources,
		Namespace: o.Namespace,
		Force:     o.Force,
	})
	return j, err
}

func (o Options) check() error {
	for _, name := range o.Resources {
		if len(validation.IsDNS1123Subdomain(name)) > 0 {
			return fmt.Errorf("--resource %q must be one plural name with its group, "+
				"such as secrets or widgets.example.com; there are no wildcards", name)
		}
	}
	switch {
	case len(o.Resources) == 0:
		return errors.New("give a --resource, such as secrets")
	case o.Namespace != "" && len(validation.IsDNS1123Label(o.Namespace)) > 0:
		return fmt.Errorf("--namespace %q is not a namespace's name", o.Namespace)
	case !(o.Rate > 0):
		return errors.New("--rate must be above 0")
	case o.PageSize < 1 || o.PageSize > maxPageSize:
		return fmt.Errorf("--page-size must be from 1 to %d", maxPageSize)
	case o.Wait < 0:
		return errors.New("--wait must be 0 or more")
	}
	return nil
}

// Run returns an error unless every object is done. The report holds either way.
func (j *Job) Run(ctx context.Context, observer Observer) (Report, error) {
	j.observer = observer
	err := j.run(ctx)
	if err != nil && ctx.Err() != nil {
		err = errors.New("interrupted; run the same command again to finish")
	}
	j.report.Done = err == nil
	return j.report, err
}

func (j *Job) run(ctx context.Context) (err error) {
	j.gateways, err = findGateways(ctx, j.Sockets)
	if err != nil {
		return fmt.Errorf("not started: %w", err)
	}
	var resources []resource
	for _, name := range j.Resources {
		r, err := j.discover(ctx, name)
		if err != nil {
			return fmt.Errorf("not started: %w", err)
		}
		resources = append(resources, r)
	}
	if err := j.prepare(ctx); err != nil {
		return fmt.Errorf("not started: %w", err)
	}
	var unlisted []error
	for _, r := range resources[j.state.Finished:] {
		err := j.walk(ctx, r)
		if errors.As(err, new(listError)) && ctx.Err() == nil {
			j.state.hold()
			unlisted = append(unlisted, err)
		} else if err != nil {
			return errors.Join(append(unlisted, fmt.Errorf("stopped: %w", err))...)
		}
	}
	if err := cmp.Or(errors.Join(unlisted...), j.gateways.check(ctx)); err != nil {
		return err
	}
	return j.conclude(ctx)
}

// prepare makes sure that writing will raise the objects' protection, and finds the place to begin.
func (j *Job) prepare(ctx context.Context) error {
	if j.supervisor != nil {
		return j.checkProvider(ctx)
	}
	if len(j.gateways) == 0 {
		j.cannotCheck("No gateway was checked for missing slots. If this API server's gateway lacks one, every " +
			`object that is written loses it too. Run "kms-gatewayctl status" on each control-plane node first.`)
	}
	if err := j.checkProvider(ctx); err != nil {
		return err
	}
	if err := j.awaitKey(ctx); err != nil {
		return err
	}
	note, err := j.state.begin(j.gateways.keyIDs())
	j.note(note)
	return err
}

// conclude judges a run that reached the end, and says what is left to do.
func (j *Job) conclude(ctx context.Context) error {
	sum := j.sum()
	if sum.Failed > 0 {
		return fmt.Errorf("%d of %d objects may still be under their old key; mend the cause and run this again",
			sum.Failed, sum.total())
	}
	if err := j.state.remove(); err != nil {
		return err
	}
	if sum.Unchanged > 0 {
		if view, err := j.readMetrics(ctx); err == nil && view.UsesV1 && !view.UsesV2 {
			return fmt.Errorf("the API server uses KMS v1, which cannot tell an old key from the current one, "+
				"so %d objects were not written; run this again with --force", sum.Unchanged)
		}
		j.note("The API server did not find the unchanged objects stale. " +
			"If its first provider is KMS v1, or the key changed and key_id did not, run this again with --force.")
	}
	if sum.total() == 0 {
		j.note("No object was found. Check --resource and --namespace.")
	}
	j.note(`Other API servers may write the old key for a minute after their gateway changes. ` +
		`Before you retire a key, wait that minute, run this again, and run "kms-gatewayctl audit --without-key".`)
	return nil
}

func (j *Job) sum() (sum Count) {
	for _, c := range j.report.Resources {
		sum.Written += c.Written
		sum.Unchanged += c.Unchanged
		sum.Deleted += c.Deleted
		sum.Failed += c.Failed
	}
	return sum
}

// cannotCheck says so at once, while the run can still be stopped, and in the report.
func (j *Job) cannotCheck(text string) {
	j.report.NotChecked = append(j.report.NotChecked, text)
	j.observer.Waiting("NOT CHECKED: " + text)
}

func (j *Job) note(text string) {
	if text != "" && !slices.Contains(j.report.Notes, text) {
		j.report.Notes = append(j.report.Notes, text)
	}
}
