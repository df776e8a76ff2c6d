//go:build e2e && slow

package e2e_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/audit"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	turnPeriod = 2 * time.Minute
	// turnLead is how much of a period a story needs before the turn. It is also the skew.
	turnLead = 50 * time.Second
	// statusGap is longer than an API server with an agent goes without calling Status.
	statusGap = 25 * time.Second
)

// turning is three members with two AWS keys and a rotationPeriod. Their config is never edited.
type turning struct {
	*fleet
	skewed, a, b *member
	setSkew      func(time.Duration)
}

// turn is the one that comes next.
type turn struct {
	from string
	at   time.Time
	// cutOff is just after the KEKs of the ending period were made.
	cutOff time.Time
}

func TestSlowThreeTurns(t *testing.T) {
	s := startTurning(t)
	for _, story := range []struct {
		name string
		play func(turn)
	}{
		{"all is well", func(turn) {}},
		{"one clock is ahead, and then behind", s.skewedClock},
		{"a backend that holds a slot is down", s.outage},
	} {
		next := s.awaitTurnAhead()
		t.Logf("%s: %s turns at %s", story.name, next.from, next.at.Local().Format(time.TimeOnly))
		s.wantAge(next, verdict.No)
		story.play(next)
		time.Sleep(time.Until(next.at))
		s.await("the key_id changes", func() error { return wantEqual("it", s.a.keyID() != next.from, true) })
		keyID := s.awaitFollowed()
		t.Logf("the data is under %s, %s after the turn was due", keyID, time.Since(next.at).Round(time.Second))
		s.wantAge(next, verdict.Yes)
		s.setSkew(0)
	}
	s.finish()
}

func startTurning(t *testing.T) *turning {
	t.Helper()
	binary, setSkew := buildSkewable(t)
	s := &turning{fleet: newFleet(t, "v2", nil), setSkew: setSkew}
	s.rotationPeriod = turnPeriod.String()
	s.edit(s.newAWSKey("primary", fakeaws.Region), s.newAWSKey("spare", spareRegion))
	s.skewed = s.prepare("node-skewed")
	s.skewed.gateway.Stop()
	s.skewed.gateway = testbed.StartHealthy(t, testbed.Options{
		Peer: binary, NoListen: true, Env: s.envOf(s.skewed.name),
		Args: []string{"--config=" + configIn(s.skewed.dir), "--termination-log=" + os.DevNull},
	})
	s.skewed.api.start()
	s.start("node-a", "node-b")
	s.a, s.b = s.members[1], s.members[2]
	s.startRewrapper(s.a, fastRewrap)
	return s
}

func (m *member) keyID() string { return m.status().GetKeyId() }

// awaitTurnAhead waits until the data is under a key_id that lasts for turnLead yet.
func (s *turning) awaitTurnAhead() turn {
	for range 3 {
		keyID, status := s.awaitFollowed(), s.a.status()
		at := status.GetNextTurn().AsTime()
		if status.GetKeyId() == keyID && time.Until(at) > turnLead {
			return turn{from: keyID, at: at, cutOff: status.GetKekCreated().AsTime().Add(time.Second)}
		}
		if status.GetKeyId() == keyID {
			time.Sleep(time.Until(at) + time.Second)
		}
	}
	s.t.Fatal("the data follows too late in each period; raise turnPeriod")
	return turn{}
}

// awaitFollowed waits until the cluster says that it is rewrapped under the present key_id, and holds etcd to that.
func (s *turning) awaitFollowed() (keyID string) {
	s.await("the data follows", func() error {
		keyID = s.waitFor("rewrapped").Nodes[0].Gateway.KeyID
		return wantEqual("the reported key_id", keyID, s.a.keyID())
	})
	// The next turn may begin during the audit.
	if err := s.allUnder(keyID); err != nil && s.a.keyID() == keyID {
		s.t.Fatal(err)
	}
	if !strings.HasPrefix(keyID, "slots2-") {
		s.t.Fatalf("the key_id %s lacks a slot", keyID)
	}
	return keyID
}

// wantAge asks audit whether every KEK was made after the cut-off.
func (s *turning) wantAge(next turn, want verdict.Answer) {
	s.t.Helper()
	status, reason := 0, ""
	if want != verdict.Yes {
		status, reason = 1, "under a KEK older than"
	}
	p := runCtl(s.t, s.envOf(operatorName), status, "audit", "--output=json", "--endpoints="+s.etcd.client,
		"--config="+configIn(s.desk), fmt.Sprint("--max-age=", time.Since(next.cutOff).Truncate(time.Second)))
	var r audit.Report
	testbed.Must(s.t, json.Unmarshal([]byte(p.Stdout()), &r))
	testbed.Must(s.t, wantEqual("the answer", r.Answer, want))
	testbed.Must(s.t, testbed.Mentions(strings.Join(r.Reasons, "\n"), reason))
	s.t.Log(r.Question, r.Answer)
}

func (s *turning) skewedClock(next turn) {
	s.setSkew(turnLead)
	time.Sleep(time.Until(next.at.Add(-turnLead)))
	s.await("the node turns early", func() error { return wantEqual("it", s.skewed.keyID() != next.from, true) })
	early := s.skewed.keyID()
	testbed.Must(s.t, errors.Join(
		wantEqual("the key_id of node-a", s.a.keyID(), next.from),
		wantEqual("the key_id of node-b", s.b.keyID(), next.from),
	))
	s.awaitRefusal([]string{"key_id"})

	s.setSkew(-turnLead)
	testbed.Consistently(s.t, time.Until(next.at)+statusGap, "the old period stays away", func() error {
		time.Sleep(time.Second)
		return wantEqual("the key_id", s.skewed.keyID(), early)
	})
	testbed.Must(s.t, wantEqual("the key_id of node-a", s.a.keyID(), early))
}

func (s *turning) outage(next turn) {
	s.aws.SetFault(fakeaws.KMS, spareRegion, fakeaws.ServerError())
	testbed.Consistently(s.t, time.Until(next.at)+statusGap, "the turn waits", func() (err error) {
		time.Sleep(time.Second)
		for _, m := range s.members {
			err = errors.Join(err, wantEqual("the key_id of "+m.name, m.keyID(), next.from))
		}
		return err
	})
	s.aws.ClearFaults()
}
