// Package agent publishes a node's report, and hands its peers' headers to its
// gateway. The gateway serves the same without it.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/kube"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const (
	// DefaultInterval is the time between reports while nothing changes.
	DefaultInterval = 30 * time.Second
	// lookInterval is the time between questions to the gateway, which cost no API call.
	lookInterval = 2 * time.Second
	// For eagerPeriod after a change, the API server is asked every eagerInterval.
	eagerInterval = 3 * time.Second
	eagerPeriod   = time.Minute
	callLimit     = 10 * time.Second
	// serverName is in every API server's certificate, unlike a loopback address.
	serverName = "kubernetes"
)

// Options are the flags of "kms-gatewayctl agent".
type Options struct {
	kube.Target
	Socket, Namespace string
	// Node is the host name under which this node's API server holds its Lease.
	Node string
	// NodeServer is the URL of that API server, if Target may lead to another.
	NodeServer string
	Interval   time.Duration
	Log        *slog.Logger
}

// Agent has three loops, so that publishing never waits for a read.
type Agent struct {
	Options
	cluster *cluster.Client
	server  rest.Interface

	// publishNow, peersNow and serverNow each wake a loop.
	publishNow, peersNow, serverNow pause.Signal

	mu         sync.Mutex
	seen       observations
	eagerUntil time.Time
	// complaints holds the errors that were last logged, by task.
	complaints map[string]string
}

// New checks the options. It calls no server.
func New(o Options) (*Agent, error) {
	switch {
	case o.Node == "" || o.Socket == "":
		return nil, errors.New("--node-name and --socket must not be empty")
	case o.Interval < time.Second || o.Interval > time.Minute:
		return nil, errors.New("--interval must be from 1s to 1m")
	}
	config, err := o.Config("kms-gatewayctl-agent")
	if err != nil {
		return nil, err
	}
	a := &Agent{
		Options: o, complaints: map[string]string{},
		publishNow: pause.NewSignal(), peersNow: pause.NewSignal(), serverNow: pause.NewSignal(),
	}
	a.cluster, err = cluster.NewClient(config, o.Namespace)
	if err != nil {
		return nil, err
	}
	config.Timeout = callLimit
	if o.NodeServer != "" {
		config.Host, config.ServerName = o.NodeServer, serverName
	}
	a.server, err = rest.UnversionedRESTClientFor(dynamic.ConfigFor(config))
	if err != nil {
		return nil, fmt.Errorf("--node-server: %w", err)
	}
	return a, nil
}

// Run works until ctx is done. It waits out any failure of the gateway or the API server.
func (a *Agent) Run(ctx context.Context) {
	a.Log.Info("starting", "node", a.Node, "socket", a.Socket, "namespace", a.Namespace)
	a.lookAtGateway(ctx)
	a.recallSeed(ctx)
	var loops sync.WaitGroup
	loops.Go(func() { a.followPeers(ctx) })
	loops.Go(func() { a.followServer(ctx) })
	a.keepPublishing(ctx)
	loops.Wait()
}

// recallSeed takes the seed's header from the former report, since a gateway that
// has restarted does not know it.
func (a *Agent) recallSeed(ctx context.Context) {
	objects, _ := a.cluster.List(ctx) // followPeers reports a failure.
	for _, r := range objects.Reports {
		if r.Node == a.Node && a.seen.seedHeader == nil {
			a.seen.seedHeader = r.Gateway.SeedHeader
		}
	}
}

func (a *Agent) lookAtGateway(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	status, err := admin.GetStatus(ctx, a.Socket)
	a.complain("ask the gateway", err)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.seen.noteGateway(status, err) {
		a.eagerUntil = time.Now().Add(eagerPeriod)
		a.peersNow.Raise()
		a.serverNow.Raise()
	}
}

func (a *Agent) keepPublishing(ctx context.Context) {
	var published cluster.Report
	for ctx.Err() == nil {
		a.lookAtGateway(ctx)
		report := a.report()
		if differs(report, published) || report.At.Sub(published.At) >= a.Interval {
			err := a.cluster.Publish(ctx, report)
			a.complain("publish the report", err)
			if err == nil {
				published = report
			} else {
				pause.For(ctx, min(eagerInterval, a.Interval))
			}
		}
		a.publishNow.Wait(ctx, min(lookInterval, a.Interval))
	}
}

func (a *Agent) report() cluster.Report {
	a.mu.Lock()
	defer a.mu.Unlock()
	report := a.seen.report(time.Now())
	// Two reports in a row may fail, and one call may take callLimit.
	report.Node, report.ValidSeconds = a.Node, int((3*a.Interval+callLimit)/time.Second)
	return report
}

// pace returns the time until a loop's next round.
func (a *Agent) pace(settled bool, idle time.Duration) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	if settled || time.Now().After(a.eagerUntil) {
		return idle
	}
	return min(eagerInterval, idle)
}

// complain logs a task's error when it changes.
func (a *Agent) complain(task string, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	text := errorText(err)
	switch {
	case text == a.complaints[task], errors.Is(err, context.Canceled):
		return
	case err == nil:
		a.Log.Info("can " + task + " again")
	default:
		a.Log.Warn("cannot "+task+"; the agent keeps trying", "error", err)
	}
	a.complaints[task] = text
}
