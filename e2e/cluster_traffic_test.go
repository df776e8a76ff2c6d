//go:build e2e

package e2e_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kmsgateway/kms-gateway/internal/pause"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// fleetTraffic knows each Secret that was stored.
type fleetTraffic struct {
	mu     sync.Mutex
	names  []string
	rounds atomic.Int64

	stop    []context.CancelFunc
	senders sync.WaitGroup
}

func (tr *fleetTraffic) create(m *member, name string) error {
	if err := m.api.createSecret(name); err != nil {
		return err
	}
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.names = append(tr.names, name)
	return nil
}

// readAll lists the Secrets, which decrypts each, and checks that none is missing or changed.
func (tr *fleetTraffic) readAll(m *member) error {
	tr.mu.Lock()
	names := slices.Clone(tr.names)
	tr.mu.Unlock()
	list, err := m.api.core.Secrets(metav1.NamespaceDefault).List(m.fleet.t.Context(), metav1.ListOptions{})
	if err != nil {
		return err
	}
	values := map[string]string{}
	for _, secret := range list.Items {
		values[secret.Name] = string(secret.Data["value"])
	}
	for _, name := range names {
		if values[name] != secretValue(name) {
			return fmt.Errorf("the Secret %s holds %q", name, values[name])
		}
	}
	return nil
}

// round reads everything and writes one Secret. Few are new, so that a rewrap stays short.
func (tr *fleetTraffic) round(m *member, n int) error {
	const roundsPerSecret = 20
	name := fmt.Sprintf("traffic-%s-%d", m.name, n/roundsPerSecret)
	if n%roundsPerSecret == 0 {
		return errors.Join(tr.create(m, name), tr.readAll(m))
	}
	patch := fmt.Appendf(nil, `{"metadata":{"labels":{"round":"%d"}}}`, n)
	_, err := m.api.core.Secrets(metav1.NamespaceDefault).Patch(m.fleet.t.Context(), name, types.MergePatchType, patch,
		metav1.PatchOptions{})
	return errors.Join(err, tr.readAll(m))
}

// sendTraffic puts a member in service. Any request that then fails, fails the test; none is retried.
func (f *fleet) sendTraffic(m *member) {
	tr := &f.traffic
	ctx, stop := context.WithCancel(f.t.Context()) //nolint:gosec // endTraffic calls it.
	tr.stop = append(tr.stop, stop)
	f.t.Cleanup(f.endTraffic)
	m.setInService(true)
	tr.senders.Go(func() {
		var err error
		for n := 0; err == nil && pause.For(ctx, 500*time.Millisecond); {
			m.mu.Lock()
			if m.inService {
				err = tr.round(m, n)
				tr.rounds.Add(1)
				n++
			}
			m.mu.Unlock()
		}
		if err != nil && f.t.Context().Err() == nil {
			f.t.Errorf("traffic through %s at %s: %v", m.name, time.Now().Format(time.TimeOnly), err)
		}
	})
}

func (f *fleet) endTraffic() {
	for _, stop := range f.traffic.stop {
		stop()
	}
	f.traffic.senders.Wait()
}

// finish ends the traffic, and has each member read everything once more.
func (f *fleet) finish() {
	f.t.Helper()
	f.endTraffic()
	for _, m := range f.members {
		testbed.Must(f.t, f.traffic.readAll(m))
	}
	if f.traffic.rounds.Load() == 0 {
		f.t.Error("there was no traffic")
	}
	f.t.Logf("%d rounds of traffic over %d Secrets", f.traffic.rounds.Load(), len(f.traffic.names))
}
