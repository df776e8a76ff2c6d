package breaker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/kmsgateway/kms-gateway/backends"
)

// Attempt describes one finished call to a backend.
type Attempt struct {
	Location string
	// Operation is "wrap" or "unwrap".
	Operation string
	Probe     bool
	Duration  time.Duration
	// Err is [context.Canceled] if the answer was no longer wanted.
	Err error
}

// Result names the outcome of an attempt or a probe, for metrics and status.
func Result(err error) string {
	switch {
	case err == nil:
		return "ok"
	case errors.Is(err, context.Canceled):
		return "canceled"
	case backends.AsError(err).Throttled:
		return "throttled"
	}
	return backends.AsError(err).Kind.String()
}

// request is an operation on one location.
type request[T any] struct {
	*Location
	operation string
	probe     bool
	run       func(context.Context, backends.Backend) (T, error)
	// window is that of the pace in which its present try is sent.
	window int
}

type result[T any] struct {
	value T
	err   error
}

// attempt makes one traced and reported call.
func (r request[T]) attempt(ctx context.Context) (T, error) {
	spanCtx, span := r.startSpan(ctx)
	began := time.Now()
	value, err := r.run(spanCtx, r.backend)
	if isOutage(err) && ctx.Err() != nil && !errors.Is(err, ctx.Err()) {
		err = fmt.Errorf("%w (%w)", err, ctx.Err())
	}
	end := &ending{at: time.Now(), took: time.Since(began), err: err}
	switch {
	case err == nil:
		r.lastSuccess.Store(end)
	case errors.Is(ctx.Err(), context.Canceled):
		end.err = context.Canceled
	default:
		r.lastFailure.Store(end)
	}
	if isThrottled(err) || !isOutage(err) {
		r.pacer.answered(r.window, isThrottled(err))
	}
	endSpan(span, end.err)
	if report := r.options().OnAttempt; report != nil {
		report(spanCtx, Attempt{
			Location:  r.name,
			Operation: r.operation,
			Probe:     r.probe,
			Duration:  end.took,
			Err:       end.err,
		})
	}
	return value, err
}

// attemptPastBreaker makes an attempt if the breaker allows it, and counts it.
func (r request[T]) attemptPastBreaker(ctx context.Context) (value T, err error) {
	done, err := r.breaker.Load().Allow()
	if err != nil {
		return value, r.breakerIsOpen(ctx)
	}
	began := time.Now()
	value, err = r.attempt(ctx)
	health := r.health.Load()
	overdue := time.Since(began) >= r.options().AttemptTimeout
	switch {
	case err == nil:
		done(nil)
		r.lagging.Store(false)
	case countsAsOutage(err, ctx.Err(), overdue, r.options().Probed, health.Err != nil):
		r.lastOutage.Store(backends.AsError(err))
		r.lagging.Store(true)
		done(err)
	default:
		done(errNotCounted)
	}
	// A probe would only take a caller's turn.
	paced := isThrottled(err) && (r.getsCallsThrough() || inBackground(ctx))
	if !paced && contradicts(err, ctx.Err(), health.Err) {
		r.requestProbe()
	}
	return value, err
}

// countsAsOutage reports whether a failed attempt counts toward the breaker.
// ended is the error of its context.
func countsAsOutage(err, ended error, overdue, probed, probeFails bool) bool {
	switch {
	case !isOutage(err), isThrottled(err), errors.Is(ended, context.Canceled):
		return false
	case ended != nil:
		// An impatient caller is no fault of the backend's.
		return overdue || probeFails
	default:
		// An error may be about one ciphertext, as of a key in a broken key store.
		return probeFails || !probed
	}
}

// contradicts reports whether an attempt's result casts doubt on the verdict.
func contradicts(err, ended, verdict error) bool {
	switch {
	case err == nil:
		return verdict != nil
	case errors.Is(ended, context.Canceled), backends.AsError(err).Kind == backends.BadRequest:
		return false
	default:
		return verdict == nil
	}
}

// breakerOpenError is the cause of a call that was not made.
type breakerOpenError struct{ after string }

func (e breakerOpenError) Error() string { return "the circuit breaker is open after: " + e.after }

func (l *Location) breakerIsOpen(ctx context.Context) error {
	backend := attribute.String("kms.backend", l.options().Name)
	trace.SpanFromContext(ctx).AddEvent("breaker open", trace.WithAttributes(backend))
	return &backends.Error{Err: breakerOpenError{l.lastOutage.Load().Error()}}
}

// outwait runs attempt. Each time that the newest attempt becomes overdue, it
// starts another beside it if mayAdd allows. The first definite answer wins.
// The first attempt runs on the caller's goroutine, whose stack has grown already.
func outwait[T any](
	ctx context.Context, overdue time.Duration, mayAdd func() bool, attempt func(context.Context) (T, error),
) (T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// answers gets the definite answer of a later attempt, and is then closed.
	answers := make(chan result[T], 1)
	timer := time.AfterFunc(overdue, func() {
		defer close(answers)
		if !mayAdd() {
			return
		}
		if value, err := outwait(ctx, overdue, mayAdd, attempt); !isOutage(err) {
			answers <- result[T]{value, err}
			cancel()
		}
	})
	value, err := attempt(ctx)
	wasAlone := timer.Stop()
	if wasAlone || !isOutage(err) {
		return value, err
	}
	if later, ok := <-answers; ok {
		return later.value, later.err
	}
	return value, err
}

func (r request[T]) startSpan(ctx context.Context) (context.Context, trace.Span) {
	ctx, span := r.options().Tracer.Start(ctx, "backend."+r.operation)
	if span.IsRecording() {
		span.SetAttributes(
			attribute.String("kms.backend", r.options().Name),
			attribute.String("kms.backend.type", r.backend.Info().Type),
			attribute.String("kms.backend.location", r.name),
			attribute.String("kms.breaker", r.State()))
	}
	return ctx, span
}

func endSpan(span trace.Span, err error) {
	if err != nil && span.IsRecording() {
		span.SetStatus(codes.Error, err.Error())
		if !errors.Is(err, context.Canceled) {
			span.SetAttributes(attribute.String("error.type", backends.AsError(err).Kind.String()))
		}
	}
	span.End()
}
