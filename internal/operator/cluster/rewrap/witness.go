package rewrap

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/observe"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// recheckInterval is the time between a witness's questions to the API server.
const recheckInterval = 3 * time.Second

// Witness tells where objects land. It is asked before each object, and thoroughly at the start and the end.
type Witness interface {
	Look(ctx context.Context, thoroughly bool) Ground
}

// Look makes a Ground that someone else watches into a Witness.
func (g Ground) Look(context.Context, bool) Ground { return g }

// OnNode sees one API server and its gateways, from their own machine.
type OnNode struct {
	Gateways []*observe.Node
	// Agents has the other nodes' reports, if the cluster has agents and the user may read them.
	Agents *cluster.Client

	mu     sync.Mutex
	others cluster.Objects
	asked  time.Time
	looked time.Time
	ground Ground
}

// Look implements Witness. Callers that waited for one look share the next.
func (w *OnNode) Look(ctx context.Context, thoroughly bool) Ground {
	called := time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.looked.After(called) {
		return w.ground
	}
	w.looked = time.Now()
	askServer := thoroughly || time.Since(w.asked) > recheckInterval
	if askServer {
		w.others, _ = w.Agents.List(ctx) // A node's own evidence is enough.
	}
	var reports []cluster.Report
	for _, g := range w.Gateways {
		if thoroughly && g.Report().Gateway.Slots == 0 {
			resolveAlias(ctx, g.Socket)
		}
		if askServer {
			_ = g.LookAtMetrics(ctx) // The report has each error.
			g.LookAtHealth(ctx)
			w.asked = time.Now()
		}
		_, _ = g.LookAtGateway(ctx)
		reports = append(reports, g.Report())
	}
	w.ground = GroundOf(cluster.JudgeAlone(time.Now(), reports, w.others.Reports))
	return w.ground
}

// resolveAlias has a gateway use its key, and so learn now what its next probe would.
func resolveAlias(ctx context.Context, socket string) {
	ctx, cancel := context.WithTimeout(kmsclient.AsTrial(ctx), recheckInterval)
	defer cancel()
	conn, err := kmsclient.Dial(socket)
	if err == nil {
		_, _ = kmsclient.New(conn, false).Encrypt(ctx, []byte(Program)) // Its status tells of a failure.
		_ = conn.Close()
	}
}

// FromReports sees every node, through its agent.
type FromReports struct {
	Client     *cluster.Client
	APIServers int
	// Otherwise says what other evidence would do.
	Otherwise string
	Say       func(news string)

	mu     sync.Mutex
	asked  time.Time
	ground Ground
}

// Look implements Witness. A report stays fresh for a while after its agent has died, and so may tell of
// former keys. A thorough look therefore waits until each is renewed, or has gone stale.
func (w *FromReports) Look(ctx context.Context, thoroughly bool) Ground {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !thoroughly && time.Since(w.asked) <= recheckInterval {
		return w.ground
	}
	first := w.ask(ctx)
	if !thoroughly || w.ground.Err() != nil {
		return w.ground
	}
	w.Say("Waiting for each agent's next report")
	for latest := first; w.ground.Err() == nil && !allRenewed(first, latest); latest = w.ask(ctx) {
		pause.For(ctx, time.Second) // Once ctx is done, the next question fails.
	}
	return w.ground
}

func (w *FromReports) ask(ctx context.Context) []cluster.Report {
	state := w.Client.Look(ctx, cluster.Demand{APIServers: w.APIServers, ByHand: true})
	w.ground, w.asked = GroundOf(state), time.Now()
	if len(state.Nodes) == 0 {
		w.ground.Doubt(w.Otherwise)
	}
	return state.Nodes
}

func allRenewed(first, latest []cluster.Report) bool {
	return !slices.ContainsFunc(latest, func(r cluster.Report) bool {
		isSame := func(old cluster.Report) bool { return old.Node == r.Node && old.At.Equal(r.At) }
		return slices.ContainsFunc(first, isSame)
	})
}
