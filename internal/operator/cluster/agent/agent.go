// Package agent publishes a node's report, and hands its peers' headers to its
// gateway. The gateway serves the same without it.
package agent

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/kube"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/observe"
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
	// healthInterval is the time between questions to /readyz.
	healthInterval = 5 * time.Second
	program        = "kms-gatewayctl-agent"
)

// Options are the flags of "kms-gatewayctl agent".
type Options struct {
	kube.Target
	Socket, Namespace, EncryptionConfig string
	// Node is the host name under which this node's API server holds its Lease.
	Node string
	// NodeServer is the URL of that API server, if Target may lead to another.
	NodeServer string
	// InPod says that the agent is in the API server's pod, whose name does not return.
	InPod    bool
	Interval time.Duration
	Log      *slog.Logger
}

// Agent has three loops, so that publishing never waits for a read.
type Agent struct {
	Options
	cluster *cluster.Client
	node    *observe.Node
	// id tells this run of the agent from any other.
	id      string
	silence cluster.Silence

	// publishNow, peersNow and serverNow each wake a loop.
	publishNow, peersNow, serverNow pause.Signal

	mu    sync.Mutex
	peers cluster.Peers
	// peersFor is the keyring that opened those.
	peersFor   string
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
	reports, err := o.Reports(program, o.Namespace)
	if err != nil {
		return nil, err
	}
	server, err := o.Via(o.NodeServer).Client(program)
	if err != nil {
		return nil, fmt.Errorf("--node-server: %w", err)
	}
	return &Agent{
		Options: o, cluster: reports, id: strings.ToLower(rand.Text()[:8]), complaints: map[string]string{},
		node:       &observe.Node{Socket: o.Socket, EncryptionConfig: o.EncryptionConfig, Server: server},
		publishNow: pause.NewSignal(), peersNow: pause.NewSignal(), serverNow: pause.NewSignal(),
	}, nil
}

// Run works until ctx is done. It waits out any failure of the gateway or the API server.
func (a *Agent) Run(ctx context.Context) {
	a.Log.Info("starting", "node", a.Node, "socket", a.Socket, "namespace", a.Namespace)
	a.lookAtGateway(ctx)
	_ = a.node.LookAtMetrics(ctx)     // followServer reports a failure,
	objects, _ := a.cluster.List(ctx) // and so does followPeers.
	for _, r := range objects.Reports {
		if r.Node == a.Node {
			a.node.Recall(r)
		}
	}
	var loops sync.WaitGroup
	loops.Go(func() { a.followPeers(ctx) })
	loops.Go(func() { a.followServer(ctx) })
	a.keepPublishing(ctx)
	loops.Wait()
}

func (a *Agent) lookAtGateway(ctx context.Context) {
	changed, err := a.node.LookAtGateway(ctx)
	a.complain("ask the gateway", err)
	if changed {
		a.beEager()
		a.peersNow.Raise()
		a.serverNow.Raise()
	}
}

// followServer asks for /readyz often, and for /metrics, which are large, when they may have news.
func (a *Agent) followServer(ctx context.Context) {
	for ctx.Err() == nil {
		before := a.node.Report().Server
		a.node.LookAtHealth(ctx)
		r := a.node.Report()
		settled := r.Server.API != "" && r.Server.HasKeyID && r.Server.Encryption.Unknown == ""
		if a.isEager() || (before.Unready == "") != (r.Server.Unready == "") ||
			time.Since(r.Server.SeenAt) >= a.Interval {
			a.complain("read the API server's /metrics", a.node.LookAtMetrics(ctx))
		}
		a.publishNow.Raise()
		a.serverNow.Wait(ctx, a.pace(settled, min(a.Interval, healthInterval)))
	}
}

func (a *Agent) keepPublishing(ctx context.Context) {
	var published cluster.Report
	for ctx.Err() == nil {
		a.lookAtGateway(ctx)
		report := a.report()
		if differs(report, published) || report.At.Sub(published.At) >= a.Interval {
			err := a.publish(ctx, report)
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

// publish goes on if the reports cannot be read, since this one says why.
func (a *Agent) publish(ctx context.Context, report cluster.Report) error {
	objects, _ := a.cluster.List(ctx)
	report = report.Named(objects.Reports)
	if err := a.cluster.Publish(ctx, report); err != nil {
		return err
	}
	a.complain("collect the reports of departed servers", a.collect(ctx, objects.Reports, report))
	return nil
}

// collect deletes the reports of servers that are gone, and this agent's under a name that it no longer has.
func (a *Agent) collect(ctx context.Context, reports []cluster.Report, own cluster.Report) error {
	reports = slices.DeleteFunc(reports, func(r cluster.Report) bool { return r.Node == own.Node })
	silent := a.silence.Note(own.At, reports)
	gone := slices.DeleteFunc(reports, func(r cluster.Report) bool { return r.Agent != a.id || r.Host == "" })
	if len(silent) > 0 {
		servers, err := a.cluster.APIServers(ctx)
		if err != nil {
			return err
		}
		gone = append(gone, cluster.Census{Servers: servers}.Departed(own.At, append(silent, own))...)
	}
	for _, r := range gone {
		if err := a.cluster.Delete(ctx, r.Node); err != nil {
			return err
		}
	}
	return nil
}

func (a *Agent) report() cluster.Report {
	r := a.node.Report()
	r.Node, r.Agent, r.InPod = a.Node, a.id, a.InPod
	// Two reports in a row may fail, and one call may take callLimit.
	r.ValidSeconds = int((3*a.Interval + callLimit) / time.Second)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.peersFor == r.Gateway.Keyring() {
		r.Peers = a.peers
	}
	return r
}

func (a *Agent) beEager() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.eagerUntil = time.Now().Add(eagerPeriod)
}

func (a *Agent) isEager() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return time.Now().Before(a.eagerUntil)
}

// pace returns the time until a loop's next round.
func (a *Agent) pace(settled bool, idle time.Duration) time.Duration {
	if settled || !a.isEager() {
		return idle
	}
	return min(eagerInterval, idle)
}

// complain logs a task's error when it changes.
func (a *Agent) complain(task string, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	said := observe.ErrorText(err)
	switch {
	case said == a.complaints[task], errors.Is(err, context.Canceled):
		return
	case err == nil:
		a.Log.Info("can " + task + " again")
	default:
		a.Log.Warn("cannot "+task+"; the agent keeps trying", "error", err)
	}
	a.complaints[task] = said
}
