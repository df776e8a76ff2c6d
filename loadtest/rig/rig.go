// Package rig runs a plugin as a process of its own, with its own TLS stand-in
// for AWS. Everything stays on loopback.
package rig

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/loadtest/drive"
)

// Kind is what a Rig runs.
type Kind string

// The kinds. The traced ones are Envelope with an OTLP exporter.
const (
	Floor    Kind = "floor"
	Envelope Kind = "envelope"
	Direct   Kind = "direct"
	Peer     Kind = "peer"
	// Last is Envelope, by the last release.
	Last      Kind = "last release"
	Traced1   Kind = "traced 1%"
	Traced100 Kind = "traced 100%"
)

// Setup is what all rigs of a run share.
type Setup struct {
	// Self is kms-loadtest, which serves the floor. Peer and Last may be empty.
	Self, Gateway, Peer, Last string
	API                       string
	Latency                   time.Duration
}

// Rig is one plugin, its AWS, and a client.
type Rig struct {
	Kind   Kind
	AWS    *fakeaws.Server
	Key    fakeaws.Key
	Client *drive.Client

	setup Setup
	// guest says that AWS is another rig's.
	guest   bool
	dir     string
	sink    *httptest.Server
	exports atomic.Int64
	process *exec.Cmd
	exited  chan struct{}
}

// New prepares a rig and starts no process.
func New(setup Setup, kind Kind) (*Rig, error) {
	aws, err := fakeaws.New(fakeaws.Options{TLS: true, Latency: setup.Latency})
	if err != nil {
		return nil, err
	}
	return prepare(&Rig{Kind: kind, AWS: aws, Key: aws.CreateKey(fakeaws.KeySpec{}), setup: setup})
}

// Beside prepares a rig on r's AWS, with a key of its own.
func (r *Rig) Beside(kind Kind) (*Rig, error) {
	return prepare(&Rig{Kind: kind, AWS: r.AWS, Key: r.AWS.CreateKey(fakeaws.KeySpec{}), setup: r.setup, guest: true})
}

// Calls counts the requests to KMS that are about the rig's key.
func (r *Rig) Calls() int { return r.AWS.CallsFor(r.Key) }

func prepare(r *Rig) (_ *Rig, err error) {
	r.sink = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		n, _ := io.Copy(io.Discard, req.Body)
		if n > 0 && req.URL.Path == "/v1/traces" {
			r.exports.Add(1)
		}
		w.Header().Set("Content-Type", "application/x-protobuf")
	}))
	r.dir, err = os.MkdirTemp("", "kms-loadtest")
	if err == nil {
		r.Client, err = drive.Dial(r.path("kms.sock"), r.setup.API)
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

func (r *Rig) path(name string) string { return filepath.Join(r.dir, name) }

// command has default settings, and a clean environment that leads only to the rig.
func (r *Rig) command() (*exec.Cmd, error) {
	const health = "127.0.0.1:0"
	socket, termination := r.path("kms.sock"), "--termination-log="+r.path("termination")
	flags := []string{
		"--key=" + r.Key.ARN, "--region=" + fakeaws.Region, "--kms-endpoint=" + r.AWS.URL(fakeaws.KMS),
		"--listen=" + socket, "--health-port=" + health,
	}
	var cmd *exec.Cmd
	switch r.Kind {
	case Floor:
		cmd = exec.Command(r.setup.Self, "floor", "--socket="+socket)
	case Peer:
		cmd = exec.Command(r.setup.Peer, flags...)
	case Direct:
		cmd = exec.Command(r.setup.Gateway, append(flags, termination)...)
	default:
		config := fmt.Appendf(nil,
			"version: 1\nstateDir: state\nhealthAddress: %q\n"+
				"keyrings: [{listen: %q, backends: [{name: primary, aws: {key: %q}}]}]\n",
			health, socket, r.Key.ARN)
		if err := os.WriteFile(r.path("config.yaml"), config, 0o600); err != nil {
			return nil, err
		}
		binary := r.setup.Gateway
		if r.Kind == Last {
			binary = r.setup.Last
		}
		cmd = exec.Command(binary, "--config="+r.path("config.yaml"), termination)
	}
	cmd.Env = append(r.AWS.Env(), "HOME="+r.dir)
	if share, traced := map[Kind]string{Traced1: "0.01", Traced100: "1"}[r.Kind]; traced {
		cmd.Env = append(cmd.Env, "OTEL_EXPORTER_OTLP_ENDPOINT="+r.sink.URL,
			"OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
			"OTEL_TRACES_SAMPLER=parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG="+share)
	}
	return cmd, nil
}

// Start starts the plugin and does not wait for it.
func (r *Rig) Start() error {
	cmd, err := r.command()
	if err != nil {
		return err
	}
	log, err := os.Create(r.path("log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start %s: %w", r.Kind, err)
	}
	exited := make(chan struct{})
	r.process, r.exited = cmd, exited
	go func() { _ = cmd.Wait(); close(exited) }()
	return nil
}

// Await repeats try until it passes. It gives up after limit, on a wrong
// plaintext, or when the plugin exits.
func (r *Rig) Await(ctx context.Context, limit time.Duration, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for {
		err := try(ctx)
		if err == nil || errors.Is(err, drive.ErrWrongPlaintext) {
			return err
		}
		select {
		case <-r.exited:
			log, _ := os.ReadFile(r.path("log"))
			return fmt.Errorf("%s ended with %s: %s", r.Kind, r.process.ProcessState, log[max(0, len(log)-600):])
		case <-ctx.Done():
			return fmt.Errorf("%s did not serve within %v: %w", r.Kind, limit, err)
		case <-time.After(2 * time.Millisecond):
		}
	}
}

// PeakMiB returns the plugin's largest resident size so far, or 0 without Linux's /proc.
func (r *Rig) PeakMiB() float64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.process.Process.Pid))
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kib float64
	_, _ = fmt.Sscan(rest, &kib)
	return kib / 1024
}

// Exports counts the batches of spans that the plugin has sent.
func (r *Rig) Exports() int64 { return r.exports.Load() }

// Stop ends the plugin, if it runs.
func (r *Rig) Stop() {
	if r.process == nil {
		return
	}
	_ = r.process.Process.Signal(syscall.SIGTERM)
	select {
	case <-r.exited:
	case <-time.After(5 * time.Second):
		_ = r.process.Process.Kill()
		<-r.exited
	}
	_ = os.Remove(r.path("kms.sock"))
}

// LoseKey ends the plugin, and deletes its key for a new one. The state directory
// goes too, since a gateway that remembers the old key refuses to start without it.
func (r *Rig) LoseKey() error {
	r.Stop()
	r.AWS.SetKeyState(r.Key, fakeaws.Deleted)
	r.Key = r.AWS.CreateKey(fakeaws.KeySpec{})
	return os.RemoveAll(r.path("state"))
}

// Close ends everything.
func (r *Rig) Close() {
	if r.Client != nil {
		r.Client.Close()
	}
	r.Stop()
	r.sink.Close()
	if !r.guest {
		r.AWS.Close()
	}
	_ = os.RemoveAll(r.dir)
}
