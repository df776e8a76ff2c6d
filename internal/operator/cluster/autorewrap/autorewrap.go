// Package autorewrap is "rewrap --watch": it rewraps a cluster whenever its
// keys have changed and it has settled.
package autorewrap

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	core "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// The defaults of Options. Three minutes is how long an API server may write under a former seed.
const (
	DefaultSettle   = 3 * time.Minute
	DefaultInterval = 5 * time.Second
)

// Options are the flags of "kms-gatewayctl rewrap --watch".
type Options struct {
	// Rewrap is for each run. It covers every namespace.
	Rewrap rewrap.Options
	// Namespace holds the reports and the record.
	Namespace  string
	APIServers int
	// Settle is how long the cluster must have been converged.
	Settle time.Duration
	// Interval is the time between looks at it. A dead leader is replaced after six.
	Interval       time.Duration
	MetricsAddress string
	Log            *slog.Logger
}

// Rewrapper is one candidate for the leader.
type Rewrapper struct {
	Options
	cluster *cluster.Client
	events  core.EventInterface
	metrics *metrics
	// leading is held by the one term that is at work.
	leading sync.Mutex
	// status is what was last logged of the cluster.
	status string
}

// New checks the options. It calls no server.
func New(o Options) (*Rewrapper, error) {
	if o.Settle < 0 || o.Interval < time.Second || o.APIServers < 0 {
		return nil, errors.New("--settle and --api-servers must be 0 or more, and --interval at least 1s")
	}
	if _, err := rewrap.New(o.Rewrap); err != nil {
		return nil, err
	}
	o.Rewrap.Resources = slices.Compact(slices.Sorted(slices.Values(o.Rewrap.Resources)))
	config, err := o.Rewrap.Config("kms-gatewayctl-rewrap")
	if err != nil {
		return nil, err
	}
	client, err := cluster.NewClient(config, o.Namespace)
	if err != nil {
		return nil, err
	}
	config.Timeout = eventLimit
	coreClient, err := core.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("--kubeconfig: %w", err)
	}
	return &Rewrapper{Options: o, cluster: client, events: coreClient.Events(o.Namespace), metrics: newMetrics()}, nil
}

// Run stands for election until ctx is done.
func (r *Rewrapper) Run(ctx context.Context) error {
	stopMetrics, err := r.metrics.serve(ctx, r.MetricsAddress)
	if err != nil {
		return err
	}
	defer stopMetrics()
	host, _ := os.Hostname() // It only helps a reader of the Lease.
	election := leaderelection.LeaderElectionConfig{
		Lock: &resourcelock.LeaseLock{
			LeaseMeta:  metav1.ObjectMeta{Namespace: r.Namespace, Name: cluster.LeaderName},
			Client:     r.cluster.Leases,
			LockConfig: resourcelock.ResourceLockConfig{Identity: host + "_" + rand.Text()},
		},
		LeaseDuration: 6 * r.Interval, RenewDeadline: 4 * r.Interval, RetryPeriod: r.Interval,
		Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: r.lead, OnStoppedLeading: func() {}},
	}
	ctx = logr.NewContextWithSlogLogger(ctx, r.Log)
	for ctx.Err() == nil {
		elector, err := leaderelection.NewLeaderElector(election)
		if err != nil {
			return err
		}
		elector.Run(ctx)
	}
	// The object that is being written gets its mark taken off.
	r.leading.Lock()
	defer r.leading.Unlock()
	return nil
}

// lead starts each run that is due, until the term ends.
func (r *Rewrapper) lead(ctx context.Context) {
	r.leading.Lock()
	defer r.leading.Unlock()
	defer r.metrics.showCluster(nil)
	r.Log.Info("leading")
	var calm calm
	for ctx.Err() == nil {
		verdict := r.look(ctx)
		settled := calm.note(time.Now(), verdict) >= r.Settle && verdict.Converged
		switch {
		case verdict.Rewrap == nil:
		case !slices.Equal(verdict.Rewrap.Resources, r.Rewrap.Resources):
			// Until this is stored, "cluster wait" takes a run over fewer resources for enough.
			r.save(ctx, verdict.Rewrap)
		case voidIfBypassed(verdict.Rewrap, verdict.Nodes):
			r.save(ctx, verdict.Rewrap)
		case settled && !verdict.Rewrapped:
			r.carryOut(ctx, verdict)
			calm.reset()
		}
		pause.For(ctx, r.Interval)
	}
}

func (r *Rewrapper) look(ctx context.Context) cluster.Verdict {
	verdict := r.cluster.Look(ctx, cluster.Demand{APIServers: r.APIServers, Resources: r.Rewrap.Resources})
	if ctx.Err() != nil {
		return verdict
	}
	r.metrics.showCluster(&verdict)
	status := "the cluster is converged"
	if !verdict.Converged {
		status = "the cluster is not converged: " + verdict.Problems[0].String()
	}
	if status != r.status {
		r.Log.Info(status)
		r.status = status
	}
	return verdict
}

func (r *Rewrapper) save(ctx context.Context, record *cluster.Record) bool {
	record.Resources = r.Rewrap.Resources
	err := r.cluster.Save(ctx, *record)
	if err != nil && ctx.Err() == nil {
		r.Log.Error("cannot store the record of runs", "error", err)
	}
	return err == nil
}
