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
	"github.com/kmsgateway/kms-gateway/internal/pause"
)

const (
	eventLimit = 5 * time.Second
	maxCause   = 900
	// afterFailure is a multiple of the interval, and comes on top of the settling time.
	afterFailure = 12
)

// progress is a run that its job updates.
type progress struct {
	mu  sync.Mutex
	run cluster.Run
}

func (p *progress) update(change func(*cluster.Run)) cluster.Run {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.run)
	return p.run
}

func (p *progress) current() cluster.Run { return p.update(func(*cluster.Run) {}) }

// carryOut makes one run and records how it ended.
func (r *Rewrapper) carryOut(ctx context.Context, verdict cluster.Verdict) {
	run := nextRun(time.Now(), verdict, r.Rewrap.Resources, r.Rewrap.Force)
	record := *verdict.Rewrap
	record.Latest = &run
	if !r.save(ctx, &record) {
		return
	}
	r.announce(ctx, corev1.EventTypeNormal, "RewrapStarted", fmt.Sprintf(
		"Rewrapping %s under %s, with %d objects done.", strings.Join(run.Resources, ", "), run.KeyID, run.Done))

	run = r.write(ctx, record)
	if run.State == cluster.Confirming {
		r.save(ctx, &record)
		run = r.confirm(ctx, run)
	}
	if ctx.Err() != nil {
		return // The next leader goes on from the stored place.
	}
	run.Ended, run.Cause = time.Now(), strings.ToValidUTF8(run.Cause[:min(len(run.Cause), maxCause)], "")
	if run.State == cluster.Complete {
		record.Complete, record.Latest = &run, nil
	}
	r.save(ctx, &record)
	r.metrics.countRun(run.State)
	switch run.State {
	case cluster.Complete:
		r.announce(ctx, corev1.EventTypeNormal, "RewrapComplete", fmt.Sprintf("%d objects are under %s.",
			run.Done, run.KeyID))
	case cluster.Stopped:
		r.announce(ctx, corev1.EventTypeWarning, "RewrapStopped", run.Cause)
	default:
		r.announce(ctx, corev1.EventTypeWarning, "RewrapFailed", run.Cause)
		pause.For(ctx, afterFailure*r.Interval)
	}
}

// write rewrites the objects of the record's latest run, for as long as the cluster stays converged.
func (r *Rewrapper) write(ctx context.Context, record cluster.Record) cluster.Run {
	p := &progress{run: *record.Latest}
	jobCtx, stopJob := context.WithCancel(ctx)
	defer stopJob()
	watchCtx, jobEnded := context.WithCancel(ctx)
	var job sync.WaitGroup
	var err error
	job.Go(func() {
		defer jobEnded()
		err = r.runJob(jobCtx, p)
	})
	reason := ""
	for reason == "" && pause.For(watchCtx, r.Interval) {
		record.Latest = new(p.current())
		reason = reasonToStop(*record.Latest, r.look(ctx))
		if reason == "" {
			r.save(ctx, &record)
		}
	}
	stopJob()
	job.Wait()

	run := p.current()
	switch {
	case reason != "":
		run.State, run.Cause = cluster.Stopped, reason
	case err != nil:
		run.State, run.Cause = cluster.Failed, err.Error()
	default:
		run.State = cluster.Confirming
	}
	return run
}

func (r *Rewrapper) runJob(ctx context.Context, p *progress) error {
	from, options := p.current(), r.Rewrap
	options.Force = from.Forced
	reached := func(place rewrap.Place) {
		p.update(func(run *cluster.Run) {
			run.Finished, run.Continue, run.DoneBefore = place.Finished, place.Continue, run.Done
		})
	}
	counted := func(done, total int64) {
		p.update(func(run *cluster.Run) { run.Done, run.Total = from.DoneBefore+done, from.DoneBefore+total })
	}
	job, err := rewrap.NewSupervised(options, rewrap.Supervisor{
		From: rewrap.Place{Finished: from.Finished, Continue: from.Continue}, Reached: reached,
		CanaryNamespace: r.Namespace,
	})
	if err != nil {
		return err
	}
	report, err := job.Run(ctx, rewrap.Observer{Progress: counted, Waiting: func(string) {}})
	if err != nil && len(report.Failures) > 0 {
		return fmt.Errorf("%w; the first is %s: %s", err, report.Failures[0].Object, report.Failures[0].Error)
	}
	return err
}

// confirm waits for reports that were made after the last write.
func (r *Rewrapper) confirm(ctx context.Context, run cluster.Run) cluster.Run {
	seen := newReports{}
	for {
		verdict := r.look(ctx)
		run.Cause = reasonToStop(run, verdict)
		if run.Cause != "" {
			run.State = cluster.Stopped
			return run
		}
		if seen.note(verdict) {
			run.State = cluster.Complete
			return run
		}
		pause.For(ctx, r.Interval) // Once ctx is done, the look fails.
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
