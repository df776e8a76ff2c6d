//go:build e2e

package e2e_test

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/testing/chaos"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
	"github.com/kmsgateway/kms-gateway/policy"
)

// restartPause stands for the kubelet's back-off.
const restartPause = 300 * time.Millisecond

// chaosNode is a control plane: a gateway that comes and goes, and its API server.
type chaosNode struct {
	c            *campaign
	index        int
	onDenied     policy.OnDenied
	socket, file string
	// These two are empty unless the plan has directories.
	stateDir, keyCacheDir string
	gateway               atomic.Pointer[chaosGateway]
	// lifecycle orders launches and kills.
	lifecycle sync.Mutex
	api       *apiServer
	crashAPI  atomic.Bool
	// unseen names the values that it has yet to be asked for.
	unseen []string
}

// chaosGateway is one process.
type chaosGateway struct {
	*testbed.Gateway
	conn *grpc.ClientConn
	// id is its index in the history. ended, which the node's lifecycle guards,
	// says that the history has its end.
	id    int
	ended bool
	// generation is that of the config which it last accepted.
	generation int64
}

func (c *campaign) newNode(index int, onDenied policy.OnDenied) *chaosNode {
	n := &chaosNode{
		c: c, index: index, onDenied: onDenied,
		socket: testbed.SocketPath(c.t), file: testbed.WriteFile(c.t, "config.yaml", nil),
	}
	n.emptyDirectories()
	return n
}

// emptyDirectories gives the next process new directories, if the plan has any.
func (n *chaosNode) emptyDirectories() {
	if n.c.directories {
		n.stateDir, n.keyCacheDir = filepath.Join(n.c.t.TempDir(), "state"), testbed.TmpfsDir(n.c.t)
	}
}

// writeConfig writes the present generation. Generations also differ in the
// order of the backends, and in a setting that makes Vault a new backend.
func (n *chaosNode) writeConfig() (generation int64) {
	s := n.c.services
	generation = s.generation.Load()
	ring := s.ring()
	ring.Generation, ring.ProbeInterval = int(generation), chaosProbe.String()
	ring.Backends[0].OnAccessDenied, ring.Backends[1].OnAccessDenied = string(n.onDenied), string(policy.Failover)
	if generation%2 == 1 {
		ring.Backends[1].Vault.TokenFile = s.tokenLink
	}
	ring.Backends = ring.Backends[:len(n.c.backends)]
	if generation%3 == 2 {
		slices.Reverse(ring.Backends)
	}
	text, err := json.Marshal(struct {
		Listen         string `json:"listen"`
		AttemptTimeout string `json:"attemptTimeout"`
		testbed.Keyring
	}{n.socket, chaosAttempt.String(), ring})
	testbed.Must(n.c.t, err)
	config := fmt.Appendf(nil, "version: 1\naccessDeniedGrace: %v\nkeyrings: [%s]\n", chaosGrace, text)
	config = fmt.Appendf(config, "stateDir: %q\n", n.stateDir)
	if n.c.directories {
		config = fmt.Appendf(config, "keyCacheDir: %q\n", n.keyCacheDir)
	}
	replaceFile(n.c.t, n.file, config)
	return generation
}

// start returns once a new gateway listens, or has exited.
func (n *chaosNode) start() *chaosGateway {
	t := n.c.t
	g := &chaosGateway{generation: n.writeConfig()}
	g.Gateway = testbed.StartGateway(t, testbed.Options{
		Peer: n.c.binary, Socket: n.socket, NoListen: true, Env: n.c.services.aws.Env(),
		Args: []string{"--config=" + n.file},
	})
	testbed.Eventually(t, "the gateway listens", func() error {
		if err := testbed.Accepts("unix", n.socket); err != nil && g.Running() {
			return err
		}
		return nil
	})
	var err error
	g.conn, err = kmsclient.Dial(n.socket)
	testbed.Must(t, err)
	return g
}

// launch starts the node's gateway.
func (n *chaosNode) launch() {
	n.lifecycle.Lock()
	defer n.lifecycle.Unlock()
	started := n.c.now()
	g := n.start()
	n.c.record(func(h *chaos.History) {
		g.id, n.c.gateways = len(h.Processes), append(n.c.gateways, g.Gateway)
		h.Processes = append(h.Processes, chaos.Process{
			Node: n.index, Generation: g.generation, Span: chaos.Span{Start: started},
		})
	})
	n.gateway.Store(g)
}

// kill ends the gateway, or records that it has exited.
func (n *chaosNode) kill() {
	n.lifecycle.Lock()
	defer n.lifecycle.Unlock()
	g, at := n.gateway.Load(), n.c.now()
	if g.ended {
		return
	}
	running := g.Running()
	g.end()
	g.ended = true
	n.c.record(func(h *chaos.History) {
		p := &h.Processes[g.id]
		p.End, p.Status = at, g.Wait()
		p.Killed = running && p.Status == -1
	})
}

func (g *chaosGateway) end() {
	g.Kill()
	_ = g.conn.Close()
}

// supervise does the kubelet's work, and reloads until the config is accepted.
func (n *chaosNode) supervise(ctx context.Context) {
	var reloads sync.WaitGroup
	defer reloads.Wait()
	var reloading atomic.Bool
	for pause.For(ctx, 20*time.Millisecond) {
		g := n.gateway.Load()
		switch {
		case !g.Running():
			n.kill()
			time.Sleep(restartPause)
			n.launch()
		case !reloading.Load() && g.generation != n.c.services.generation.Load():
			reloading.Store(true)
			generation := n.writeConfig()
			reloads.Go(func() {
				defer reloading.Store(false)
				n.reload(ctx, g, generation)
			})
		}
		if n.api != nil && (n.crashAPI.Swap(false) || !n.api.Running()) {
			n.launchAPIServer()
		}
	}
}

func (n *chaosNode) reload(ctx context.Context, g *chaosGateway, generation int64) {
	span := chaos.Span{Start: n.c.now()}
	_, err := adminpb.NewAdminServiceClient(g.conn).Reload(ctx, &adminpb.ReloadRequest{})
	span.End = n.c.now()
	n.c.record(func(h *chaos.History) { h.Processes[g.id].Reloads = append(h.Processes[g.id].Reloads, span) })
	if err != nil {
		time.Sleep(time.Second)
		return
	}
	g.generation = generation
}

func (n *chaosNode) state() chaos.State { return n.gateway.Load().state(n.c.t.Context()) }

func (g *chaosGateway) state(ctx context.Context) chaos.State {
	ctx, cancel := context.WithTimeout(ctx, chaosDeadline)
	defer cancel()
	reply, err := adminpb.NewAdminServiceClient(g.conn).GetStatus(ctx, &adminpb.GetStatusRequest{})
	return chaos.State{KeyID: reply.GetKeyId(), Slots: int(reply.GetSlots()), Err: reply.GetError() + errorText(err)}
}

func (n *chaosNode) sample() {
	if s, ok := n.read(); ok {
		n.c.record(func(h *chaos.History) { h.Samples = append(h.Samples, s) })
	}
}

// read returns the gateway's metrics, unless it is between two lives.
func (n *chaosNode) read() (chaos.Sample, bool) {
	g := n.gateway.Load()
	_, body, err := testbed.Get(g.Health, "/metrics")
	if err != nil {
		return chaos.Sample{}, false
	}
	m := testbed.ParseMetrics(n.c.t, body)
	s := chaos.Sample{
		At: n.c.now(), Node: n.index, Process: g.id, MiB: m.Sum("process_resident_memory_bytes") / (1 << 20),
		Goroutines: m.Sum("go_goroutines"), Descriptors: m.Sum("process_open_fds"),
		SlotsLost: m.Sum("kms_gateway_slots_lost_total"),
	}
	// A process that is being killed reports zeros.
	return s, s.MiB > 0 && s.Goroutines > 0 && s.Descriptors > 0
}
