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
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	core "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/kube"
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
	kube.Target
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
	api     rest.Interface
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
	api, err := o.Client(rewrap.Program)
	if err != nil {
		return nil, err
	}
	config, err := o.Config(rewrap.Program)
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
	return &Rewrapper{
		Options: o, cluster: client, api: api, events: coreClient.Events(o.Namespace), metrics: newMetrics(),
	}, nil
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
	defer r.metrics.state.Store(nil)
	r.Log.Info("leading")
	term := Term{Resources: r.Rewrap.Resources, Force: r.Rewrap.Force, Settle: r.Settle, Rest: 12 * r.Interval}
	current := &job{cancel: func() {}}
	defer func() { current.stop() }()
	for {
		work := current.progress()
		state := r.look(ctx)
		if ctx.Err() != nil {
			return // The next leader goes on from the stored place.
		}
		step := term.Next(time.Now(), state, work)
		if !term.Writing() {
			current.stop()
		}
		if step.Save != nil {
			if err := r.cluster.Save(ctx, *step.Save); err != nil && ctx.Err() == nil {
				r.Log.Error("cannot store the record of runs", "error", err)
			}
		}
		if step.Ended != nil {
			r.announceEnd(ctx, *step.Ended)
		}
		if run := step.Start; run != nil {
			r.announce(ctx, corev1.EventTypeNormal, "RewrapStarted", fmt.Sprintf(
				"Rewrapping %s under %s, with %d objects done.",
				strings.Join(run.Resources, ", "), run.KeyID, run.Done))
			current = r.start(ctx, *run, state)
		}
		pause.For(ctx, r.Interval)
	}
}

func (r *Rewrapper) look(ctx context.Context) cluster.State {
	state := r.cluster.Look(ctx, cluster.Demand{APIServers: r.APIServers})
	if ctx.Err() != nil {
		return state
	}
	r.metrics.state.Store(&state)
	status := "the cluster is converged"
	if !state.Converged {
		status = "the cluster is not converged: " + state.IsConverged().Reasons()[0]
	}
	if status != r.status {
		r.Log.Info(status)
		r.status = status
	}
	return state
}
