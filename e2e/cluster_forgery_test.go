//go:build e2e

package e2e_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// forgery publishes reports that no agent made, in the name of node-c.
func (s *saga) forgery() {
	t, client := s.t, s.client()
	honest := []*member{s.a, s.b}
	before := []admin.Status{s.a.status(), s.b.status()}
	s.c.agent.Stop()

	// Whoever may encrypt with the cluster's keys can make a header that opens.
	planted := s.headerOf(s.primary, s.spare)
	foreign := s.headerOf(s.newAWSKey("foreign", fakeaws.Region))
	forged := cluster.Report{Node: s.c.name, At: time.Now(), ValidSeconds: 300, Gateway: cluster.Gateway{
		Release: "forged", ConfigHash: s.configHash, Phase: "serving", KeyID: "forged",
		Header: foreign, SeedHeader: planted,
	}}
	testbed.Must(t, client.Publish(t.Context(), forged))
	s.awaitRefusal([]string{"node node-c: its key_id is forged", "node node-a: it cannot open the header of node-c"})
	s.await("the planted header is opened", func() error {
		for _, r := range client.Look(t.Context(), cluster.Demand{}).Nodes {
			if r.Node != s.c.name && !slices.Contains(r.Peers.Opened, cluster.HeaderID(planted)) {
				return fmt.Errorf("%s reports %+v", r.Node, r.Peers)
			}
		}
		return nil
	})
	leases, err := client.Leases.Leases(cluster.DefaultNamespace).List(t.Context(), metav1.ListOptions{})
	testbed.Must(t, err)

	forged.Gateway.Header = make([]byte, 150<<10)
	testbed.Must(t, client.Publish(t.Context(), forged))
	s.awaitRefusal([]string{"node node-c: its report cannot be used: it has over 128 KiB"})

	for i, m := range honest {
		sealed, err := testbed.Dial(t, m.socket()).Encrypt(t.Context(), []byte(secretValue("probe")))
		testbed.Must(t, err)
		parts, err := envelope.Split(sealed.GetCiphertext(), sealed.GetAnnotations(), false)
		testbed.Must(t, err)
		if !bytes.Equal(parts.Header, before[i].Header) {
			t.Errorf("%s writes under another KEK", m.name)
		}
		if strings.Contains(leases.String()+m.agent.Output()+m.gateway.Output(), secretValue("")) {
			t.Errorf("a Secret is in a report, or in a log of %s", m.name)
		}
		after := m.status()
		testbed.Must(t, errors.Join(wantEqual("the epoch", after.Epoch, before[i].Epoch),
			wantEqual("the number of unreadable keys", len(after.Unreadable), 0)))
	}
	testbed.Must(t, s.allUnder(before[0].GetKeyId()))
	s.c.startAgent()
	s.waitFor("converged")
}

// headerOf returns the header of a gateway that is no member.
func (s *saga) headerOf(backends ...testbed.Backend) []byte {
	n := testbed.StartNode(s.t, s.envOf("outsider"), testbed.Ring(backends...))
	defer n.Kill()
	n.AwaitSlots(len(backends))
	status, err := admin.GetStatus(s.t.Context(), n.Socket)
	testbed.Must(s.t, err)
	return status.Header
}
