package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
)

const (
	// pollLimit outlasts the minute between an API server's Status calls.
	pollLimit = 2 * time.Minute
	// These keep a report small.
	maxText  = 400
	maxItems = 32
)

var errNotReadYet = errors.New("they have not been read yet")

// observations is all that the agent has seen. Its methods do no I/O.
type observations struct {
	status    admin.Status
	statusErr error
	// seedHeader outlasts a restart of the gateway.
	seedHeader []byte

	view    servermetrics.View
	viewErr error
	// writers holds the providers that have written since the API server last took its config.
	writers map[servermetrics.Writer]bool

	peers cluster.Peers
	// peersFor is the keyring that opened those.
	peersFor string
}

// keyring changes when what the gateway can open may have.
func (o *observations) keyring() string {
	s := o.status
	return fmt.Sprint(s.GetConfigHash(), s.GetEpoch(), s.GetLocked(), cluster.HeaderID(s.GetHeader()))
}

// noteGateway reports whether the peers and the API server need a new look.
func (o *observations) noteGateway(status admin.Status, err error) (changed bool) {
	keyring, seeds := o.keyring(), o.status.GetCallers().GetSeeds()
	o.status, o.statusErr = status, err
	if status.GetCallers().GetSeeds() > 0 {
		o.seedHeader = status.GetCallers().SeedHeader
	}
	// An API server asks for a seed when it starts, or takes another config.
	return o.keyring() != keyring || status.GetCallers().GetSeeds() != seeds
}

func (o *observations) noteMetrics(view servermetrics.View, err error) {
	o.viewErr = err
	if err != nil {
		return
	}
	earlier := o.view
	if o.writers == nil || view.Started != earlier.Started {
		earlier, o.writers = servermetrics.View{}, map[servermetrics.Writer]bool{}
	}
	o.view = view
	if view.Reloads != earlier.Reloads {
		// There is no telling which writes came before the reload.
		clear(o.writers)
		return
	}
	for writer := range view.Writes.Since(earlier.Writes) {
		o.writers[writer] = true
	}
}

func (o *observations) report(now time.Time) cluster.Report {
	r := cluster.Report{At: now, Gateway: o.gateway(), Server: o.server(now)}
	if o.peersFor == o.keyring() {
		r.Peers = o.peers
	}
	return r
}

func (o *observations) gateway() cluster.Gateway {
	s := o.status
	g := cluster.Gateway{
		Release: s.GetVersion(), ConfigHash: s.GetConfigHash(), Phase: s.GetPhase(),
		KeyID: s.GetKeyId(), Epoch: s.GetEpoch(),
		Slots: int(s.GetSlots()), ConfiguredSlots: int(s.GetConfiguredSlots()),
		Header: s.GetHeader(), SeedHeader: o.seedHeader,
	}
	var failing []string
	for _, b := range s.GetBackends() {
		if b.Health != "ok" && b.Health != "not_probed" {
			failing = append(failing, fmt.Sprintf("backend %s: %s: %s", b.Name, b.Health, b.GetLastError()))
		}
	}
	g.Trouble = clip(cmp.Or(errorText(o.statusErr), s.GetError(), strings.Join(failing, "; "), s.GetPending()))
	for _, u := range s.GetUnreadable() {
		g.Unreadable = append(g.Unreadable, u.Key)
	}
	for _, alarm := range s.GetAlarms()[:min(len(s.GetAlarms()), maxItems)] {
		g.Alarms = append(g.Alarms, cluster.Alarm{Kind: clip(alarm.GetKind()), Message: clip(alarm.GetMessage())})
	}
	return g
}

func (o *observations) server(now time.Time) cluster.Server {
	callers := o.status.GetCallers()
	s := cluster.Server{
		EncryptError: clip(callers.GetEncryptError()), EncryptFailures: callers.GetEncryptFailures(),
		MetricsError: errorText(o.viewErr), Hash: o.view.ServerHash,
	}
	if o.writers == nil && o.viewErr == nil {
		s.MetricsError = errNotReadYet.Error()
	}
	pollsV1 := now.Sub(adminpb.AsTime(callers.GetV1Time())) < pollLimit
	pollsV2 := now.Sub(adminpb.AsTime(callers.GetStatusTime())) < pollLimit
	var ours []servermetrics.Writer
	s.Bypasses, ours = o.sortWriters(pollsV1)
	// Where either API may be writing, v1 is the safe guess: it makes a rewrap force.
	onlyV2Wrote := len(ours) > 0 && !slices.ContainsFunc(ours, servermetrics.Writer.IsKMSv1)
	switch {
	case pollsV1 && !onlyV2Wrote:
		s.API, s.PolledAt = "v1", adminpb.AsTime(callers.GetV1Time())
	case pollsV2:
		s.API, s.PolledAt = "v2", adminpb.AsTime(callers.GetStatusTime())
	}
	seedIsCurrent := callers.GetSeeds() == 0 || callers.GetSeedKeyId() == o.status.GetKeyId()
	s.HasKeyID = !pollsV2 || (seedIsCurrent && o.view.HasKeyID(o.status.GetKeyId()))
	return s
}

// sortWriters parts the providers that have written into others and the gateway's.
func (o *observations) sortWriters(pollsV1 bool) (bypasses map[string]string, ours []servermetrics.Writer) {
	bypasses = map[string]string{}
	// While a provider has yet to take a new key_id, HasKeyID says so, and it may well be ours.
	mayBeOurs := func(w servermetrics.Writer) bool {
		keyID := o.status.GetKeyId()
		return !o.view.HasKeyID(keyID) || o.view.KeyIDHashes[w.Provider()] == servermetrics.Hash(keyID)
	}
	byPrefix := func(a, b servermetrics.Writer) int {
		return cmp.Or(cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.Prefix, b.Prefix))
	}
	for _, w := range slices.SortedFunc(maps.Keys(o.writers), byPrefix) {
		switch {
		case w.IsKMSv1() && pollsV1, w.IsKMSv2() && mayBeOurs(w):
			ours = append(ours, w)
		case strings.HasPrefix(bypasses[w.Resource], "k8s:enc:"):
			// A static provider counts each write again under its key's name, which says less.
		case len(bypasses) < maxItems || w.Resource == "secrets":
			bypasses[w.Resource] = clip(cmp.Or(w.Prefix, "identity"))
		}
	}
	// Without counts by resource, identity may be serving only what is meant for it.
	if len(ours) > 0 && bypasses[""] == "identity" {
		delete(bypasses, "")
	}
	return bypasses, ours
}

// differs ignores times, and the wording of errors, which may name a new request each time.
func differs(a, b cluster.Report) bool { return !reflect.DeepEqual(essence(a), essence(b)) }

func essence(r cluster.Report) cluster.Report {
	r.At, r.Server.PolledAt, r.Peers.Failed = time.Time{}, time.Time{}, maps.Clone(r.Peers.Failed)
	for _, text := range []*string{&r.Gateway.Trouble, &r.Server.EncryptError, &r.Server.MetricsError, &r.Peers.Error} {
		if *text != "" {
			*text = "set"
		}
	}
	for id := range r.Peers.Failed {
		r.Peers.Failed[id] = ""
	}
	r.Gateway.Alarms = slices.Clone(r.Gateway.Alarms)
	for i := range r.Gateway.Alarms {
		r.Gateway.Alarms[i].Message = ""
	}
	return r
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return clip(err.Error())
}

func clip(text string) string { return strings.ToValidUTF8(text[:min(len(text), maxText)], "") }
