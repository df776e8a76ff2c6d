// Package daemon is the kms-gateway process: its signals, logs and exit status.
package daemon

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/internal/buildinfo"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
	"github.com/kmsgateway/kms-gateway/internal/telemetry"
)

// Exit statuses, the last two from sysexits.h.
const (
	ExitFailure = 1
	ExitDenied  = 77
	ExitConfig  = 78
)

// DefaultTerminationLog is where the kubelet looks for why a container ended.
const DefaultTerminationLog = "/dev/termination-log"

// Options are the daemon's command line.
type Options struct {
	Flags          *config.Flags
	Debug          bool
	AccessLog      bool
	TerminationLog string
	// Ignored holds arguments that are not flags.
	Ignored []string
}

// Run serves until SIGTERM or SIGINT and returns the exit status.
func Run(ctx context.Context, opts Options, out io.Writer) int {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	go limitMemory(ctx)
	// A closed log must not end the process.
	signal.Ignore(syscall.SIGPIPE)

	level := slog.LevelInfo
	if opts.Debug {
		level = slog.LevelDebug
	}
	writer := telemetry.NewLogWriter(out)
	log := slog.New(slog.NewJSONHandler(writer, &slog.HandlerOptions{Level: level}))
	status, err := serve(ctx, opts, log)
	writer.Close(lastLine(status, err))
	if err != nil {
		writeTerminationLog(opts.TerminationLog, err)
	}
	return status
}

func serve(ctx context.Context, opts Options, log *slog.Logger) (status int, err error) {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	if err := forbidCoreDumps(); err != nil {
		log.Warn("cannot turn core dumps off; one would hold key material", "error", err)
	}
	cfg, err := opts.Flags.Load()
	if err != nil {
		return ExitConfig, err
	}
	log.Info("starting", "version", buildinfo.Version())
	warn(log, opts, cfg.Config)

	t, err := telemetry.New(ctx, log)
	if err != nil {
		return ExitFailure, err
	}
	defer t.Shutdown(context.WithoutCancel(ctx))
	reloads := &reloader{flags: opts.Flags, current: cfg, log: log}
	wiring := gateway.Options{
		Logger: log, LogCalls: opts.Debug, ProbeAPIVersion: opts.Flags.ProbeAPIVersion(),
		TracerProvider: t.Tracers, MeterProvider: t.Meters, Metrics: t.Metrics,
		OnReloadRequest: reloads.reload,
		OnReady: func() {
			if _, err := systemd.SdNotify(false, systemd.SdNotifyReady); err != nil {
				log.Warn("cannot tell systemd that the gateway is ready", "error", err)
			}
		},
	}
	if opts.AccessLog {
		wiring.AccessLog = log
	}
	g, err := gateway.New(cfg.Config, wiring)
	if err != nil {
		return ExitFailure, err
	}
	reloads.gateway = g
	defer reloads.logOut()
	go reloads.run(ctx, hangups)
	if opts.Flags.Reloadable() {
		go reloads.watch(ctx)
	}
	switch err := g.Run(ctx); {
	case errors.Is(err, gateway.ErrAccessDenied):
		return leaveReason(cfg.Config, ExitDenied, err)
	case errors.Is(err, gateway.ErrKeysLost):
		return leaveReason(cfg.Config, ExitConfig, err)
	case err != nil:
		return ExitFailure, err
	}
	return 0, nil
}

// leaveReason lets the tools say why the gateway is down.
func leaveReason(cfg gateway.Config, status int, reason error) (int, error) {
	for _, k := range cfg.Keyrings {
		kmsclient.NoteExit(k.Listen, status, reason)
	}
	return status, reason
}

func warn(log *slog.Logger, opts Options, cfg gateway.Config) {
	for _, warning := range opts.Flags.Warnings() {
		log.Warn(warning)
	}
	if len(opts.Ignored) > 0 {
		log.Warn("ignoring arguments that are not flags", "arguments", opts.Ignored)
	}
	logWarnings(log, cfg)
}

// logWarnings names what a config accepts, and probably does not mean.
func logWarnings(log *slog.Logger, cfg gateway.Config) {
	for _, k := range cfg.Keyrings {
		log := log.With("keyring", k.Listen)
		for _, warning := range config.IneffectiveSettings(k) {
			log.Warn(warning)
		}
		for _, b := range k.Backends {
			if warning := b.Backend.Info().Warning; warning != "" {
				log.Warn(warning, "backend", b.Name)
			}
		}
	}
}

// lastLine says why the process ends.
func lastLine(status int, err error) []byte {
	var line bytes.Buffer
	log := slog.New(slog.NewJSONHandler(&line, nil)).With("status", status)
	switch status {
	case 0:
		log.Info("stopped")
	case ExitDenied:
		e := backends.AsError(err)
		log.Error("exiting: access denied",
			"principal", e.Principal, "action", e.Action, "key", e.Key, "cure", e.Cure, "error", err)
	default:
		log.Error("exiting", "error", err)
	}
	return line.Bytes()
}

// writeTerminationLog does its best: the log's last line says the same.
func writeTerminationLog(path string, cause error) {
	flags := os.O_WRONLY | os.O_TRUNC | syscall.O_NONBLOCK
	if path != DefaultTerminationLog {
		flags |= os.O_CREATE
	}
	if f, err := os.OpenFile(path, flags, 0o600); err == nil {
		_, _ = io.WriteString(f, cause.Error()+"\n")
		_ = f.Close()
	}
}
