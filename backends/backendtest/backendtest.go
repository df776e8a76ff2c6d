// Package backendtest checks that a [backends.Backend] keeps the interface's
// promises.
package backendtest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
)

// Fault is a condition of the key service.
type Fault string

// A Subject lists each of these in either Faults or Impossible.
const (
	// Outage makes calls fail with [backends.Outage].
	Outage Fault = "outage"
	// Throttled makes calls fail with an outage that is marked as throttled.
	Throttled Fault = "throttled"
	// Denied makes calls fail with [backends.Denied], even after Refresh.
	Denied Fault = "denied"
	// KeyUnusable makes calls fail with [backends.KeyUnusable].
	KeyUnusable Fault = "key_unusable"
	// Hang makes the service accept calls and never answer.
	Hang Fault = "hang"
)

// A Subject lists each of these in Faults if it can occur.
const (
	// ErrorPage makes a proxy in front of the service answer 403 with an HTML
	// page. That is not the service's word, so it is a [backends.Outage].
	ErrorPage Fault = "error_page"
	// ReadOnly makes the key unwrap but no longer wrap. Wrap must fail with
	// [backends.KeyUnusable], marked as StillUnwraps.
	ReadOnly Fault = "read_only"
	// WrapDenied takes away the right to wrap, and no other.
	WrapDenied Fault = "wrap_denied"
	// UnwrapDenied takes away the right to unwrap, and no other.
	UnwrapDenied Fault = "unwrap_denied"
)

// Subject is one key in a working key service. The suite closes the backends
// that it gets.
type Subject struct {
	// New returns a new backend on the key, as another node would make it.
	New func() (backends.Backend, error)
	// NewForeign returns a backend on another key.
	NewForeign func() (backends.Backend, error)
	// NewReader returns a backend that opens what New wraps. It is set only if
	// that is WrapOnly.
	NewReader func() (backends.Backend, error)
	// Faults holds functions that bring a fault about and return its undoing.
	Faults map[Fault]func() (undo func())
	// Impossible says why each of the other faults cannot occur.
	Impossible map[Fault]string
	// Rotate gives the key a new version. It is nil if keys have none.
	Rotate func()
	// MaxPlaintext is the most that the service wraps; by default 4096 bytes.
	MaxPlaintext int
}

// Run runs the suite as subtests, one after another. Each calls setup for a
// Subject of its own.
func Run(t *testing.T, setup func(t *testing.T) Subject) {
	run := func(name string, check func(*trial)) {
		t.Run(name, func(t *testing.T) {
			c := &trial{T: t, Subject: setup(t)}
			c.MaxPlaintext = cmp.Or(c.MaxPlaintext, backends.MaxPlaintext)
			c.writer = c.open(c.New)
			c.reader = c.writer
			if c.NewReader != nil {
				c.reader = c.open(c.NewReader)
			}
			check(c)
		})
	}
	run("info", (*trial).info)
	run("round_trips", (*trial).roundTrips)
	run("second_instance", (*trial).secondInstance)
	run("concurrency", (*trial).concurrency)
	run("foreign_input", (*trial).foreignInput)
	run("damaged_input", (*trial).damagedInput)
	run("done_context", (*trial).doneContext)
	run("rotation", (*trial).rotation)
	faults := []Fault{Outage, Throttled, Denied, KeyUnusable, Hang, ErrorPage, ReadOnly, WrapDenied, UnwrapDenied}
	for _, fault := range faults {
		run(string(fault), func(c *trial) { c.fault(fault) })
	}
}

const (
	secret = "a plaintext that no error may ever quote"
	// patience bounds what must happen, but at no stated speed.
	patience = 30 * time.Second
)

// trial is one subtest. Its reader is its writer, unless that is WrapOnly.
type trial struct {
	*testing.T
	Subject
	writer, reader backends.Backend
}

func (c *trial) must(what string, err error) {
	c.Helper()
	if err != nil {
		c.Fatalf("%s: %v", what, err)
	}
}

func (c *trial) open(create func() (backends.Backend, error)) backends.Backend {
	c.Helper()
	if create == nil {
		c.Fatal("the Subject needs both New and NewForeign")
	}
	b, err := create()
	c.must("make a backend", err)
	c.Cleanup(func() { c.must("Close", b.Close()) })
	return b
}

func (c *trial) ctx() context.Context {
	ctx, cancel := context.WithTimeout(c.Context(), patience)
	c.Cleanup(cancel)
	return ctx
}

func (c *trial) wrap(b backends.Backend) backends.Wrapped {
	c.Helper()
	wrapped, err := b.Wrap(c.ctx(), []byte(secret))
	c.must("Wrap", err)
	return wrapped
}

// opens checks that b opens what wrap returned, and gives the key's version.
func (c *trial) opens(b backends.Backend, wrapped backends.Wrapped) string {
	c.Helper()
	if !b.Holds(wrapped.Key) {
		c.Errorf("Holds(%+v) is false for the backend's own key", wrapped.Key)
	}
	out, err := b.Unwrap(c.ctx(), wrapped)
	c.must("Unwrap", err)
	if string(out.Plaintext) != secret {
		c.Fatalf("Unwrap returned %q, want %q", out.Plaintext, secret)
	}
	return cmp.Or(out.Version, wrapped.Key.Version)
}

// failure demands a sorted error, of one of the kinds, that keeps the secret.
func (c *trial) failure(what string, err error, kinds ...backends.Kind) {
	c.Helper()
	sorted, ok := errors.AsType[*backends.Error](err)
	if !ok {
		c.Fatalf("%s: got %v, want a *backends.Error of kind %v", what, err, kinds)
	}
	if !slices.Contains(kinds, sorted.Kind) {
		c.Errorf("%s: got kind %v, want %v: %v", what, sorted.Kind, kinds, err)
	}
	for ; err != nil; err = errors.Unwrap(err) {
		for _, form := range []string{
			secret, hex.EncodeToString([]byte(secret)), base64.RawStdEncoding.EncodeToString([]byte(secret)),
		} {
			if strings.Contains(err.Error(), form) {
				c.Errorf("%s: the error quotes the plaintext: %v", what, err)
			}
		}
	}
}

func clone(w backends.Wrapped) backends.Wrapped {
	return backends.Wrapped{Key: w.Key, Data: bytes.Clone(w.Data), Ciphertext: bytes.Clone(w.Ciphertext)}
}
