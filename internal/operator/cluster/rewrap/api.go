package rewrap

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// asMetadata is a media type that leaves out an object's content.
const asMetadata = "application/json;g=meta.k8s.io;v=v1;as=PartialObjectMetadata"

func get[T any](ctx context.Context, api rest.Interface, path string, accept ...string) (T, error) {
	return persist(ctx, func() (value T, err error) {
		request := api.Get().AbsPath(path).SetHeader("Accept", append(accept, "application/json")...)
		body, err := answerTo(ctx, request)
		if err != nil {
			return value, err
		}
		return value, json.Unmarshal(body, &value)
	})
}

func answerTo(ctx context.Context, request *rest.Request) ([]byte, error) {
	result := request.Do(ctx)
	body, _ := result.Raw() // Error has the server's own words.
	return body, result.Error()
}

// persist repeats a call, for 4 s, while the server is away or failing.
func persist[T any](ctx context.Context, call func() (T, error)) (T, error) {
	return pause.Retry(ctx, 4*time.Second, isPassing, call)
}

func isPassing(err error) bool {
	code := statusCode(err)
	return code == 0 || code == http.StatusTooManyRequests || code >= http.StatusInternalServerError
}

// statusCode is 0 for an error that is not the API server's answer.
func statusCode(err error) int32 {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return status.ErrStatus.Code
	}
	return 0
}

// lacksRights tells the authorizer's refusal from that of an admission policy.
func lacksRights(err error) bool {
	return apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err) &&
		(strings.Contains(err.Error(), "cannot patch resource") ||
			strings.Contains(err.Error(), "cannot list resource"))
}

func needsRights(r resource, err error) error {
	return resourceError{
		fmt.Errorf("%w; rewrap needs valid credentials with the verbs list and patch on %s", err, r.name),
	}
}

func unreachable(err error) error {
	return fmt.Errorf("%w; run the same command again when the API server answers", err)
}
