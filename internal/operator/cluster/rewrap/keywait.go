package rewrap

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// DefaultWait outlasts the minute between an API server's Status polls.
const DefaultWait = 75 * time.Second

func (j *Job) readMetrics(ctx context.Context) (servermetrics.View, error) {
	return persist(ctx, func() (servermetrics.View, error) { return servermetrics.Read(ctx, j.api) })
}

// awaitKey holds the run back until the API server has the gateways' key_id.
// Before that it would skip old objects, and put new ones back under the old
// key. Where that cannot be seen, a whole poll interval has to pass.
func (j *Job) awaitKey(ctx context.Context) error {
	deadline := time.Now().Add(j.Wait)
	view, err := j.readMetrics(ctx)
	switch {
	case err == nil && !view.UsesV2:
		return nil // Only KMS v2 has a key_id to learn.
	case len(j.gateways) == 0:
		return j.waitBlind(ctx, "no gateway's socket is given")
	case err != nil || len(view.KeyIDHashes) == 0:
		return j.waitBlind(ctx, "the API server's /metrics are closed to this user, or show no key_id")
	}
	for round := 0; ; round++ {
		if lag := j.lag(ctx, view); lag == nil || !time.Now().Before(deadline) {
			return lag
		}
		if round == 1 {
			j.observer.Waiting(fmt.Sprintf("Waiting up to %v for the API server to learn the gateway's key_id.",
				j.Wait))
		}
		if !pause.For(ctx, time.Second) {
			return ctx.Err()
		}
		if err := j.gateways.check(ctx); err != nil {
			return err
		}
		view, err = j.readMetrics(ctx)
		if err != nil {
			return unreachable(err)
		}
	}
}

// lag says why the API server may not write under the gateways' key yet, or is nil.
func (j *Job) lag(ctx context.Context, view servermetrics.View) error {
	// A health check makes the server poll if its last answer is 20 s old. It also
	// waits for a poll in progress, which shows in the metric before the key is in use.
	_, health := j.api.Get().AbsPath("/readyz").SetHeader("Accept", "*/*").DoRaw(ctx)
	for socket, keyID := range j.gateways {
		if !view.HasKeyID(keyID) {
			return fmt.Errorf("the API server does not have key_id %s of the gateway on %s; "+
				"give every node the same keys, "+
				"name only sockets that are its KMS v2 providers, and run this again in a minute", keyID, socket)
		}
	}
	if health != nil && !apierrors.IsForbidden(health) {
		return fmt.Errorf("the API server is not ready: %w", health)
	}
	return nil
}

func (j *Job) waitBlind(ctx context.Context, why string) error {
	if j.Wait < DefaultWait {
		j.note("The API server may not have had the newest key_id: " + why +
			". If the key changed in the minute before this run, run it again.")
	}
	if j.Wait > 0 {
		j.observer.Waiting(fmt.Sprintf("Waiting %v for the API servers to poll their plugins, because %s. "+
			"--wait 0 skips this.", j.Wait, why))
	}
	pause.For(ctx, j.Wait)
	return ctx.Err()
}
