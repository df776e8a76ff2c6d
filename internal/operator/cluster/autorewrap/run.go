package autorewrap

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/rewrap"
)

const eventLimit = 5 * time.Second

// job is the writing of one run.
type job struct {
	cancel context.CancelFunc
	done   sync.WaitGroup
	mu     sync.Mutex
	work   Work
}

func (j *job) update(change func(*Work)) Work {
	j.mu.Lock()
	defer j.mu.Unlock()
	change(&j.work)
	return j.work
}

func (j *job) progress() Work { return j.update(func(*Work) {}) }

// stop waits until the objects that are being written have their marks taken off.
func (j *job) stop() {
	j.cancel()
	j.done.Wait()
}

// start begins a run's job, on the ground of s. The leader watches that ground.
func (r *Rewrapper) start(ctx context.Context, run cluster.Run, s cluster.State) *job {
	j := &job{work: Work{Place: run.Place, Done: run.Done, Total: run.Total, DoneBefore: run.DoneBefore}}
	ctx, j.cancel = context.WithCancel(ctx)
	writing := &rewrap.Job{
		Options: r.Rewrap, API: r.api, Witness: rewrap.GroundOf(s), From: run.Place,
		Say: func(news string) { r.Log.Warn(news) },
		Progress: func(done, total int64) {
			j.update(func(w *Work) { w.Done, w.Total = run.DoneBefore+done, run.DoneBefore+total })
		},
		Reached: func(place cluster.Place) { j.update(func(w *Work) { w.Place, w.DoneBefore = place, w.Done }) },
	}
	writing.OursOnly = true
	j.done.Go(func() {
		report, v := writing.Run(ctx)
		failure := ""
		if !report.Done {
			failure = strings.Join(v.Reasons(), "; ")
		}
		if len(report.Failures) > 0 {
			failure += fmt.Sprintf("; the first is %s: %s", report.Failures[0].Object, report.Failures[0].Error)
		}
		j.update(func(w *Work) { w.Ended, w.Failure = true, failure })
	})
	return j
}

func (r *Rewrapper) announceEnd(ctx context.Context, run cluster.Run) {
	r.metrics.runs.WithLabelValues(string(run.State)).Inc()
	switch run.State {
	case cluster.Complete:
		r.announce(ctx, corev1.EventTypeNormal, "RewrapComplete", fmt.Sprintf("%d objects are under %s.",
			run.Done, run.KeyID))
	case cluster.Stopped:
		r.announce(ctx, corev1.EventTypeWarning, "RewrapStopped", run.Cause)
	default:
		r.announce(ctx, corev1.EventTypeWarning, "RewrapFailed", run.Cause)
	}
}

// announce logs a message, and makes it an Event of the record.
func (r *Rewrapper) announce(ctx context.Context, kind, reason, message string) {
	r.Log.Info(message, "reason", reason)
	now := metav1.Now()
	_, err := r.events.Create(ctx, &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{GenerateName: cluster.RecordName + "-"},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: "coordination.k8s.io/v1", Kind: "Lease", Namespace: r.Namespace, Name: cluster.RecordName,
		},
		Type: kind, Reason: reason, Message: message, Count: 1, FirstTimestamp: now, LastTimestamp: now,
		Source: corev1.EventSource{Component: "kms-gateway-rewrap"},
	}, metav1.CreateOptions{})
	if err != nil && ctx.Err() == nil {
		r.Log.Error("cannot create an Event", "error", err)
	}
}
