package rewrap

import (
	"context"
	"errors"
	"fmt"
	"path"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// listError ends one resource. The others go on.
type listError struct{ error }

// walk rewrites a resource page by page, from where the state points.
func (j *Job) walk(ctx context.Context, r resource) error {
	j.report.Resources = append(j.report.Resources, Count{Resource: r.name})
	count := &j.report.Resources[len(j.report.Resources)-1]
	token := j.state.resume()
	for {
		page, err := j.page(ctx, r, token)
		if err != nil {
			return err
		}
		total := j.sum().total() + int64(len(page.Items))
		if remaining := page.GetRemainingItemCount(); remaining != nil {
			total += *remaining
		}
		for i := range page.Items {
			if err := j.visit(ctx, r, &page.Items[i], count); err != nil {
				return err
			}
			j.observer.Progress(j.sum().total(), total)
		}
		token = page.GetContinue()
		if token == "" {
			err = j.recheckProvider(ctx, *count)
		}
		if err != nil {
			return err
		}
		err = j.state.advance(token)
		if err != nil || token == "" {
			return err
		}
	}
}

func (j *Job) page(ctx context.Context, r resource, token string) (*unstructured.UnstructuredList, error) {
	page, err := j.list(ctx, r, j.Namespace, metav1.ListOptions{Limit: j.PageSize, Continue: token})
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok && token != "" && apierrors.IsResourceExpired(err) {
		// The server offers a token for the same key at the newest revision. Without one, the list starts over.
		j.note("etcd compacted the list's revision, so the list went on at the newest one.")
		page, err = j.list(ctx, r, j.Namespace, metav1.ListOptions{
			Limit:    j.PageSize,
			Continue: status.ErrStatus.Continue,
		})
	}
	switch {
	case err == nil:
		return page, nil
	case lacksRights(err):
		return nil, listError{needsRights(r, err)}
	case apierrors.IsBadRequest(err) && token != "":
		return nil, listError{fmt.Errorf("list %s: %w; delete the --state file to start over", r.name, err)}
	case statusCode(err) == 0:
		return nil, unreachable(err)
	}
	return nil, listError{
		fmt.Errorf(`list %s: %w; if an object cannot be decrypted, "kms-gatewayctl audit" names its key`, r.name, err),
	}
}

func (j *Job) list(
	ctx context.Context, r resource, namespace string, o metav1.ListOptions,
) (*unstructured.UnstructuredList, error) {
	return persist(ctx, func() (*unstructured.UnstructuredList, error) {
		return j.objects.Resource(r.GroupVersionResource).Namespace(namespace).List(ctx, o)
	})
}

// visit rewrites and counts one object. An error ends the run.
func (j *Job) visit(ctx context.Context, r resource, object *unstructured.Unstructured, count *Count) error {
	if r.name == secrets && object.GetName() == CanaryName {
		return nil
	}
	if err := j.limiter.Wait(ctx); err != nil {
		return err
	}
	if err := j.gateways.check(ctx); err != nil {
		return err
	}
	// An interrupt lets the object finish, so that no mark stays on it.
	result, err := j.rewrite(context.WithoutCancel(ctx), r, object)
	switch result {
	case written:
		count.Written++
	case unchanged:
		count.Unchanged++
	case deleted:
		count.Deleted++
	case failed:
		count.Failed++
		j.state.hold()
		if len(j.report.Failures) < maxFailures {
			j.report.Failures = append(j.report.Failures, Failure{
				path.Join(r.name, object.GetNamespace(), object.GetName()), err.Error(),
			})
		}
	}
	switch {
	case lacksRights(err):
		return needsRights(r, err)
	case err != nil && statusCode(err) == 0 && !errors.As(err, new(refusal)):
		return unreachable(err)
	case result == written && j.provider.isDue(*count):
		return j.recheckProvider(ctx, *count)
	}
	return nil
}

func needsRights(r resource, err error) error {
	return fmt.Errorf("%w; rewrap needs valid credentials with the verbs list and patch on %s", err, r.name)
}

func unreachable(err error) error {
	return fmt.Errorf("%w; run the same command again when the API server answers", err)
}
