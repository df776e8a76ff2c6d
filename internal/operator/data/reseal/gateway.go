// Package reseal encrypts objects as an API server does through a gateway, with
// neither running: it puts the API server's transformers before a gateway of its own.
package reseal

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const (
	// A keyring that is short of slots gets slotWait, in case its trouble is passing.
	slotWait = 3 * time.Second
	slotPoll = 100 * time.Millisecond
)

// Files names the new keys.
type Files struct {
	// Config is the gateway's config file.
	Config string
	// EncryptionConfig says which keyring each provider uses. One keyring needs none.
	EncryptionConfig string
}

// Gateway runs a config's keyrings in this process. It is safe for concurrent use.
type Gateway struct {
	routes routes
	rings  []*ring
	// closers run last to first.
	closers []func()
}

// Keyring describes what a keyring writes under. Scripts read it as JSON.
type Keyring struct {
	Listen string `json:"listen"`
	KeyID  string `json:"keyId"`
	Slots  int    `json:"slots"`
}

// load opens a config for use away from its node.
func load(path string) (*config.Loaded, error) {
	file, err := config.ReadFile(path)
	if err != nil {
		return nil, err
	}
	// These belong to a node, where a gateway may be using them.
	file.StateDir, file.KeyCacheDir = new(""), ""
	for i := range file.Keyrings {
		k := &file.Keyrings[i]
		k.SocketMode, k.SocketGroup, k.AllowedUIDs = "", "", nil
	}
	loaded, err := file.Open()
	if err != nil {
		return nil, err
	}
	loaded.HealthAddress = ""
	return loaded, nil
}

// ErrNotServing marks keys that are well configured, and do not work.
var ErrNotServing = errors.New("the new keys are not ready")

// Start returns once every keyring writes under all of its slots. It uses none
// of the config's sockets, ports and directories.
func Start(ctx context.Context, files Files) (*Gateway, error) {
	g := &Gateway{}
	if err := g.start(ctx, files); err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

func (g *Gateway) start(ctx context.Context, files Files) error {
	loaded, err := load(files.Config)
	if err != nil {
		return err
	}
	g.closers = append(g.closers, func() { loaded.CloseExcept() })
	private, err := os.MkdirTemp("", "recover")
	if err != nil {
		return err
	}
	g.closers = append(g.closers, func() { _ = os.RemoveAll(private) })
	var listens []string
	for i := range loaded.Keyrings {
		listens = append(listens, encryptionfile.SocketOf(loaded.Keyrings[i].Listen))
		loaded.Keyrings[i].Listen = filepath.Join(private, strconv.Itoa(i))
	}
	g.routes, err = readRoutes(files.EncryptionConfig, listens)
	if err != nil {
		return err
	}
	if err := g.run(ctx, loaded.Config); err != nil {
		return fmt.Errorf("%w: %w", ErrNotServing, err)
	}
	for i, k := range loaded.Keyrings {
		status, err := awaitSlots(ctx, k.Listen)
		if err != nil {
			return fmt.Errorf("%w: keyring %s of %s: %w", ErrNotServing, listens[i], files.Config, err)
		}
		conn, err := kmsclient.Dial(k.Listen, grpc.WithUnaryInterceptor(withPatience))
		if err != nil {
			return err
		}
		g.closers = append(g.closers, func() { _ = conn.Close() })
		keyring := Keyring{listens[i], status.GetKeyId(), int(status.GetConfiguredSlots())}
		g.rings = append(g.rings, newRing(ctx, conn, keyring))
	}
	return nil
}

// run returns when the first round of probes has ended.
func (g *Gateway) run(ctx context.Context, cfg gateway.Config) error {
	ready := make(chan struct{})
	server, err := gateway.New(cfg, gateway.Options{OnReady: func() { close(ready) }})
	if err != nil {
		return err
	}
	life, end := context.WithCancelCause(ctx)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		end(server.Run(life))
	}()
	g.closers = append(g.closers, func() {
		end(nil)
		<-stopped
	})
	select {
	case <-ready:
		return nil
	case <-stopped:
		return context.Cause(life)
	}
}

func awaitSlots(ctx context.Context, socket string) (admin.Status, error) {
	giveUp := time.Now().Add(slotWait)
	for {
		status, err := admin.GetStatus(ctx, socket)
		if err != nil || admin.WritesWhole(status) == nil {
			return status, err
		}
		if time.Now().After(giveUp) || !pause.For(ctx, slotPoll) {
			return status, whyShort(status)
		}
	}
}

func whyShort(status admin.Status) error {
	for _, b := range status.Backends {
		if !b.DecryptOnly && !b.HasSlot && b.GetLastError() != "" {
			return fmt.Errorf("every backend must hold a slot, and %s does not: %s", b.Name, b.GetLastError())
		}
	}
	return fmt.Errorf("it has %d of %d slots: %s", status.Slots, status.ConfiguredSlots, status.GetError())
}

// Keyrings describes the config's keyrings, in its order.
func (g *Gateway) Keyrings() (all []Keyring) {
	for _, r := range g.rings {
		all = append(all, r.Keyring)
	}
	return all
}

// Close stops the gateway.
func (g *Gateway) Close() {
	for _, closer := range slices.Backward(g.closers) {
		closer()
	}
	g.closers = nil
}
