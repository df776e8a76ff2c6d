package rewrap

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
)

const (
	// maxInFlight bounds the bytes of the objects that are being written. One larger object goes alone.
	maxInFlight = 2 << 20
	// maxFailures bounds the failures that a Report names, and maxSaid those that are told at once.
	maxFailures = 100
	maxSaid     = 3
	// maxInARow is how many objects in a row may meet a failing server before their resource is given up.
	maxInARow = 5
)

// resourceError ends one resource. The others go on.
type resourceError struct{ error }

// walk is the work on one resource.
type walk struct {
	*Job
	resource
	force bool
	// These are guarded by the Job's mutex.
	count  *Count
	total  int64
	inARow int
}

// walk rewrites a resource page by page, from where the state points.
func (j *Job) walk(ctx context.Context, r resource) error {
	j.report.Resources = append(j.report.Resources, Count{Resource: r.name, Provider: r.writer.String()})
	w := &walk{Job: j, resource: r, force: j.Force || j.ground.forces(r.writer)}
	w.count = &j.report.Resources[len(j.report.Resources)-1]
	token := j.state.resume(r.name)
	for {
		if err := j.state.advance(cluster.Place{Resource: r.name, Continue: token}); err != nil {
			return err
		}
		p, err := w.page(ctx, token)
		if err != nil {
			return err
		}
		w.total = j.report.sum().total() + int64(len(p.objects))
		if p.RemainingItemCount != nil {
			w.total += *p.RemainingItemCount
		}
		if err := w.visitAll(ctx, p.objects); err != nil || p.Continue == "" {
			return err
		}
		token = p.Continue
	}
}

func (w *walk) page(ctx context.Context, token string) (page, error) {
	options := map[string]string{"limit": strconv.FormatInt(w.PageSize, 10), "continue": token}
	p, err := w.list(ctx, w.resource, w.Namespace, options)
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok && token != "" && apierrors.IsResourceExpired(err) {
		// The server offers a token for the same key at the newest revision. Without one, the list starts over.
		w.note("etcd compacted the list's revision, so the list went on at the newest one.")
		options["continue"] = status.ErrStatus.Continue
		p, err = w.list(ctx, w.resource, w.Namespace, options)
	}
	switch {
	case err == nil && len(p.objects) > 0 && !slices.Contains(w.Verbs, "patch"):
		return p, resourceError{fmt.Errorf("%s are stored, and cannot be patched", w.name)}
	case err == nil:
		return p, nil
	case lacksRights(err):
		return p, needsRights(w.resource, err)
	case apierrors.IsBadRequest(err) && token != "":
		return p, resourceError{fmt.Errorf("list %s: %w; delete the --state file to start over", w.name, err)}
	case statusCode(err) == 0:
		return p, unreachable(err)
	}
	return p, resourceError{
		fmt.Errorf(`list %s: %w; if an object cannot be decrypted, "kms-gatewayctl audit" names its key`, w.name, err),
	}
}

func (w *walk) visitAll(ctx context.Context, objects []object) error {
	workers, untilFailure := errgroup.WithContext(ctx)
	workers.SetLimit(w.Workers)
	room := semaphore.NewWeighted(maxInFlight)
	for _, o := range objects {
		workers.Go(func() error {
			size := int64(min(o.size, maxInFlight))
			if err := room.Acquire(untilFailure, size); err != nil {
				return err
			}
			defer room.Release(size)
			if err := w.limiter.Wait(untilFailure); err != nil {
				return err
			}
			if err := w.ground.stillHolds(w.Witness.Look(ctx, false)); err != nil {
				return err
			}
			// An interrupt lets the object finish, so that no mark stays on it.
			result, err := w.rewrite(context.WithoutCancel(ctx), o)
			return w.tally(o, result, err)
		})
	}
	return workers.Wait()
}

// tally counts an object. An error ends the resource, or the run.
func (w *walk) tally(o object, result outcome, err error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch result {
	case written:
		w.count.Written++
	case unchanged:
		w.count.Unchanged++
	case deleted:
		w.count.Deleted++
	case failed:
		w.fail(Failure{path.Join(w.name, o.namespace, o.name), err.Error()})
	}
	w.Progress(w.report.sum().total(), w.total)
	switch {
	case lacksRights(err):
		return needsRights(w.resource, err)
	case err == nil, errors.As(err, new(refusal)), !isPassing(err):
		w.inARow = 0
		return nil
	case statusCode(err) == 0:
		return unreachable(err)
	}
	w.inARow++
	if w.inARow >= maxInARow {
		return resourceError{fmt.Errorf("gave up %s after %d failures in a row: %w", w.name, maxInARow, err)}
	}
	return nil
}

func (w *walk) fail(f Failure) {
	w.count.Failed++
	w.state.hold()
	if len(w.report.Failures) < maxSaid {
		w.Say("Failed: " + f.Object + ": " + f.Error)
	}
	if len(w.report.Failures) < maxFailures {
		w.report.Failures = append(w.report.Failures, f)
	}
}
