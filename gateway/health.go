package gateway

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/gateway/internal/flood"
	"github.com/kmsgateway/kms-gateway/gateway/internal/keyring"
	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const (
	readyzPath  = "/readyz"
	metricsPath = "/metrics"
)

// serveHTTP keeps trying for its port, which must never stop the sockets.
func (g *Gateway) serveHTTP(ctx context.Context) {
	address := g.cfg.Load().HealthAddress
	if address == "" {
		return
	}
	server := &http.Server{
		Handler: http.HandlerFunc(g.route), ErrorLog: slog.NewLogLogger(g.log.Handler(), slog.LevelDebug),
		ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute,
		MaxHeaderBytes: 16 << 10,
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	for warned := false; ; warned = true {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
		if err == nil {
			g.log.Info("serving health and metrics", "address", listener.Addr().String())
			err = server.Serve(flood.Listener(listener, new(flood.Budget), func() {}))
		}
		if !warned && ctx.Err() == nil {
			g.log.Error("cannot serve health and metrics; "+
				"the KMS sockets are unaffected, and the port is tried every second", "address", address, "error", err)
		}
		if !pause.For(ctx, time.Second) {
			return
		}
	}
}

// route compares whole paths, since a ServeMux would read them as patterns.
func (g *Gateway) route(w http.ResponseWriter, r *http.Request) {
	switch cfg, path := g.cfg.Load(), r.URL.Path; {
	case path == cfg.LivezPath:
		writeText(w, http.StatusOK, "OK")
	case path == cfg.HealthzPath || path == readyzPath:
		code, text := g.health(r.URL.Query().Has("verbose"))
		writeText(w, code, text)
	case path == metricsPath && g.opts.Metrics != nil:
		g.opts.Metrics.ServeHTTP(w, r)
	default:
		http.NotFound(w, r)
	}
}

// health answers "OK" alone if all is well, and otherwise says what is not.
func (g *Gateway) health(verbose bool) (code int, text string) {
	code, text = http.StatusOK, "OK"
	var details strings.Builder
	for _, e := range g.endpoints {
		report := e.report()
		if report.Error != nil {
			code, text = http.StatusInternalServerError, "NOT OK"
		}
		if verbose || !allIsWell(report) {
			describe(&details, report)
		}
	}
	if details.Len() > 0 {
		text += "\n" + details.String()
	}
	return code, text
}

func writeText(w http.ResponseWriter, code int, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(code)
	_, _ = io.WriteString(w, text)
}

func allIsWell(r *adminpb.GetStatusResponse) bool {
	failing := slices.ContainsFunc(r.GetBackends(), func(b *adminpb.Backend) bool { return b.Problem != nil })
	broken := slices.ContainsFunc(r.GetDirectories(), func(d *adminpb.Directory) bool { return d.Problem != nil })
	return !failing && !broken && len(r.Faults()) == 0 && r.GetPhase() == string(keyring.Serving) && r.Pending == nil
}

func describe(w io.Writer, r *adminpb.GetStatusResponse) {
	fmt.Fprintf(w, "keyring %s: %s", r.GetListen(), r.GetPhase())
	switch {
	case r.Error != nil:
		fmt.Fprintf(w, ": %s\n", r.GetError())
	case r.GetConfiguredSlots() == 0:
		fmt.Fprintf(w, ", key_id %s\n", r.GetKeyId())
	default:
		fmt.Fprintf(w, ", key_id %s, %d of %d slots, lease left %v\n",
			r.GetKeyId(), r.GetSlots(), r.GetConfiguredSlots(), r.GetLeaseLeft().AsDuration().Round(time.Second))
	}
	if r.GetReason() != "" {
		fmt.Fprintf(w, "  reason: %s\n", r.GetReason())
	}
	if r.Pending != nil {
		fmt.Fprintf(w, "  pending: %s\n", r.GetPending())
	}
	for _, alarm := range r.GetAlarms() {
		fmt.Fprintf(w, "  alarm %s: %s\n", alarm.GetKind(), alarm.GetMessage())
	}
	for _, b := range r.GetBackends() {
		state := strings.ReplaceAll(b.GetHealth(), adminpb.NotProbed, "not probed")
		if b.Problem != nil {
			state += ": " + b.GetProblem()
		}
		if b.GetReason() != "" {
			state += " (reason: " + b.GetReason() + ")"
		}
		place := strings.TrimSpace(b.GetType() + " " + b.GetLocation())
		fmt.Fprintf(w, "  backend %s (%s), breaker %s: %s\n", b.GetName(), place, b.GetBreaker(), state)
	}
	for _, d := range r.GetDirectories() {
		fmt.Fprintf(w, "  %s %s: %s\n", d.GetSetting(), d.GetPath(), cmp.Or(d.GetProblem(), "ok"))
	}
	for _, u := range r.GetUnreadable() {
		fmt.Fprintf(w, "  unreadable: %s, %d times, last at %s: %s\n",
			u.GetKey(), u.GetCount(), u.GetLastTime().AsTime().Format(time.RFC3339), u.GetCause())
	}
}
