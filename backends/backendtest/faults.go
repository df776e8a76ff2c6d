package backendtest

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

type call func(context.Context) error

// calls returns the operations, on input that is good.
func (c *trial) calls() map[string]call {
	wrapped := c.wrap(c.writer)
	c.opens(c.reader, wrapped)
	calls := map[string]call{
		"Wrap": func(ctx context.Context) error {
			_, err := c.writer.Wrap(ctx, []byte(secret))
			return err
		},
		"Unwrap": func(ctx context.Context) error {
			_, err := c.reader.Unwrap(ctx, wrapped)
			return err
		},
	}
	if checker, ok := c.reader.(backends.UnwrapChecker); ok {
		calls["CheckUnwrap"] = checker.CheckUnwrap
	}
	return calls
}

func (c *trial) doneContext() {
	for name, do := range c.calls() {
		c.interrupt(name, do, 0)
		c.must(name+" afterwards", do(c.ctx()))
	}
}

// interrupt ends one call by its deadline and one by cancellation. Neither may
// look like a refusal, which would lock a keyring.
func (c *trial) interrupt(name string, do call, after time.Duration) {
	result := func(ctx context.Context) error {
		done := make(chan error, 1)
		go func() { done <- do(ctx) }()
		select {
		case err := <-done:
			return err
		case <-time.After(after + 3*time.Second):
			c.Fatalf("%s goes on after its context is done", name)
			return nil
		}
	}
	ctx, cancel := context.WithTimeout(c.Context(), after)
	defer cancel()
	c.failure(name+" past its deadline", result(ctx), backends.Outage)

	ctx, cancel = context.WithCancel(c.Context())
	defer time.AfterFunc(after, cancel).Stop()
	if after == 0 {
		cancel()
	}
	c.failure(name+" when cancelled", result(ctx), backends.Outage, backends.BadRequest)
}

func (c *trial) fault(fault Fault) {
	induce, reason := c.Faults[fault], c.Impossible[fault]
	optional := slices.Contains([]Fault{ErrorPage, ReadOnly, WrapDenied, UnwrapDenied}, fault)
	if optional && induce == nil {
		reason = cmp.Or(reason, "the Subject does not list it")
	}
	if (induce == nil) == (reason == "") {
		c.Fatalf("the Subject must list %q in exactly one of Faults and Impossible", fault)
	}
	if induce == nil {
		c.Logf("cannot occur: %s", reason)
		return
	}
	calls := c.calls()
	if fault == WrapDenied && calls["CheckUnwrap"] == nil {
		c.Error("a backend whose right to wrap can be taken away alone must be an UnwrapChecker")
	}
	func() {
		defer induce()()
		for name, do := range calls {
			c.suffer(fault, name, do)
		}
	}()
	// As a probe would, with the same backend and the data from before.
	for name, do := range calls {
		ctx := c.ctx()
		for {
			err := c.writer.Refresh(ctx)
			if err == nil {
				err = do(ctx)
			}
			if err == nil {
				break
			}
			if !pause.For(ctx, 50*time.Millisecond) {
				c.Fatalf("%s does not recover: %v", name, err)
			}
		}
	}
}

func (c *trial) suffer(fault Fault, name string, do call) {
	spared := fault == ReadOnly || fault == WrapDenied
	if name == "Wrap" {
		spared = fault == UnwrapDenied
	}
	if spared {
		c.must(name+", which this fault leaves alone", do(c.ctx()))
		return
	}
	kind := backends.Outage
	switch fault {
	case Hang:
		c.interrupt(name, do, 100*time.Millisecond)
		return
	case Denied, WrapDenied, UnwrapDenied:
		kind = backends.Denied
	case KeyUnusable, ReadOnly:
		kind = backends.KeyUnusable
	}
	err := do(c.ctx())
	c.failure(name, err, kind)
	if throttled := backends.AsError(err).Throttled; throttled != (fault == Throttled) {
		c.Errorf("%s: Throttled is %t: %v", name, throttled, err)
	}
	if stillUnwraps := backends.AsError(err).StillUnwraps; stillUnwraps != (fault == ReadOnly) {
		c.Errorf("%s: StillUnwraps is %t: %v", name, stillUnwraps, err)
	}
}
