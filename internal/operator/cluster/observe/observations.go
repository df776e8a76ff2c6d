package observe

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/node"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/admin"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const (
	// PollLimit outlasts the minute between an API server's Status calls.
	PollLimit = 2 * time.Minute
	// These keep a report small.
	maxText  = 400
	maxItems = 32
)

// Observations is all that has been seen of a node. Its methods do no I/O.
type Observations struct {
	status    admin.Status
	statusErr error
	// seedHeader and seedKey outlast a restart of the gateway.
	seedHeader []byte
	seedKey    string

	// file is nil if fileErr is not.
	file    *encryptionfile.File
	fileErr error
	writers cluster.Writers

	healthErr error
	view      servermetrics.View
	viewErr   error
	// started is when the API server began, and seenAt when its /metrics were last asked for and read.
	started, seenAt time.Time
	// wrote holds the providers that have written since the API server last took its config.
	wrote map[servermetrics.Writer]bool
}

// NoteGateway reports whether the peers and the API server need a new look.
func (o *Observations) NoteGateway(status admin.Status, err error) (changed bool) {
	keyring, seeds := o.gateway().Keyring(), o.status.GetCallers().GetSeeds()
	o.status, o.statusErr = status, err
	callers := status.GetCallers()
	if callers.GetSeeds() > 0 {
		o.seedHeader, o.seedKey = callers.GetSeedHeader(), callers.GetSeedKey()
	}
	// An API server asks for a seed when it starts, or takes another config.
	return o.gateway().Keyring() != keyring || callers.GetSeeds() != seeds
}

// NoteFile reports whether the file has changed. isOurs tells the gateway's socket.
func (o *Observations) NoteFile(file *encryptionfile.File, err error, isOurs func(string) bool) (changed bool) {
	changed = file != nil && (o.file == nil || !o.file.Changed.Equal(file.Changed))
	o.file, o.fileErr, o.writers = file, err, nil
	if file != nil {
		o.writers = writersOf(file.EncryptionConfiguration, isOurs)
	}
	return changed
}

// NoteHealth takes the answer to /readyz.
func (o *Observations) NoteHealth(err error) { o.healthErr = err }

// NoteMetrics takes a reading that was asked for at some time, of a server that began at started.
func (o *Observations) NoteMetrics(at, started time.Time, view servermetrics.View, err error) {
	o.viewErr = err
	if err != nil {
		return
	}
	earlier := o.view
	if o.wrote == nil || view.Started != earlier.Started {
		earlier, o.wrote = servermetrics.View{}, map[servermetrics.Writer]bool{}
	}
	o.view, o.started, o.seenAt = view, started, at
	if !view.Reloaded.Equal(earlier.Reloaded) {
		// There is no telling which writes came before the reload.
		clear(o.wrote)
		return
	}
	for writer := range view.Writes.Since(earlier.Writes) {
		o.wrote[writer] = true
	}
}

// Report sums them up.
func (o *Observations) Report(now time.Time) cluster.Report {
	return cluster.Report{At: now, Gateway: o.gateway(), Server: o.server(now)}
}

func (o *Observations) gateway() cluster.Gateway {
	s := o.status
	g := cluster.Gateway{
		Release: s.GetVersion(), ConfigHash: s.GetConfigHash(), Phase: s.GetPhase(),
		KeyID: s.GetKeyId(), Epoch: s.GetEpoch(),
		Slots: int(s.GetSlots()), ConfiguredSlots: int(s.GetConfiguredSlots()),
		Header: s.GetHeader(), SeedHeader: o.seedHeader, AliasOf: s.GetAliasOf(), SeedKey: o.seedKey,
	}
	var failing []string
	for _, b := range s.GetBackends() {
		if b.Health != "ok" && b.Health != "not_probed" {
			failing = append(failing, fmt.Sprintf("backend %s: %s: %s", b.Name, b.Health, b.GetLastError()))
		}
	}
	g.Trouble = clip(cmp.Or(ErrorText(o.statusErr), s.GetError(), strings.Join(failing, "; "), s.GetPending()))
	for _, u := range s.GetUnreadable() {
		g.Unreadable = append(g.Unreadable, u.Key)
	}
	for _, alarm := range s.GetAlarms()[:min(len(s.GetAlarms()), maxItems)] {
		g.Alarms = append(g.Alarms, cluster.Alarm{Kind: clip(alarm.GetKind()), Message: clip(alarm.GetMessage())})
	}
	return g
}

func (o *Observations) server(now time.Time) cluster.Server {
	callers := o.status.GetCallers()
	s := cluster.Server{
		EncryptError: clip(callers.GetEncryptError()), EncryptFailures: callers.GetEncryptFailures(),
		MetricsError: ErrorText(o.viewErr), Unready: ErrorText(o.healthErr),
		Down: errors.Is(o.healthErr, syscall.ECONNREFUSED),
		Hash: o.view.ServerHash, Started: o.view.Started, SeenAt: o.seenAt,
		Encryption: o.encryption(), HasKeyID: o.hasKeyID(), Bypasses: o.bypasses(),
	}
	if o.started.IsZero() && o.viewErr == nil {
		s.MetricsError = "they have not been read yet"
	}
	v1, v2 := adminpb.AsTime(callers.GetV1Time()), adminpb.AsTime(callers.GetStatusTime())
	// Where both APIs may be writing, v1 is the safe answer: it makes a rewrap force.
	writesV1, writesV2 := len(o.ours(cluster.KMSv1)) > 0, len(o.ours(cluster.KMSv2)) > 0
	switch {
	case now.Sub(v1) < PollLimit && (writesV1 || !writesV2):
		s.API, s.PolledAt = "v1", v1
	case now.Sub(v2) < PollLimit && !writesV1:
		s.API, s.PolledAt = "v2", v2
	}
	return s
}

// ours lists the gateway's providers of one kind that write.
func (o *Observations) ours(kind string) []cluster.Writer {
	return slices.DeleteFunc(slices.Collect(maps.Values(o.writers)), func(w cluster.Writer) bool {
		return !w.Ours || w.Kind != kind
	})
}

func (o *Observations) hasKeyID() bool {
	callers, keyID := o.status.GetCallers(), o.status.GetKeyId()
	lags := func(w cluster.Writer) bool {
		switch {
		case callers.GetSeeds() > 0 && callers.GetSeedKeyId() != keyID:
			return true
		case o.seenAt.IsZero():
			return callers.GetSeeds() == 0
		}
		return o.view.KeyIDHashes[w.Name] != servermetrics.Hash(keyID)
	}
	return !slices.ContainsFunc(o.ours(cluster.KMSv2), lags)
}

func (o *Observations) encryption() cluster.Encryption {
	if o.file == nil {
		return cluster.Encryption{Unknown: cmp.Or(ErrorText(o.fileErr), "the file has not been read yet")}
	}
	e := cluster.Encryption{Hash: servermetrics.Hash(string(o.file.Text)), Changed: o.file.Changed, Writers: o.writers}
	proof := node.InForce(o.file, o.started, o.view)
	switch {
	case o.viewErr != nil:
		e.Unknown = "its /metrics cannot be read: " + ErrorText(o.viewErr)
	case proof.Err() != nil:
		e.Unknown = clip(proof.Reasons()[0])
	case !o.seenAt.IsZero() && o.seenAt.Before(o.file.Changed):
		e.Unknown = "its /metrics have not been read since the file changed"
	}
	return e
}

// bypasses names the providers, other than the gateway's, that have written or that write Secrets.
func (o *Observations) bypasses() map[string]string {
	bypasses := map[string]string{}
	if w, _ := o.writers.Of(cluster.Secrets); !w.Ours {
		bypasses[cluster.Secrets] = "a provider that is not known to be the gateway's"
	}
	ours := slices.Concat(o.ours(cluster.KMSv1), o.ours(cluster.KMSv2))
	byPrefix := func(a, b servermetrics.Writer) int {
		return cmp.Or(cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.Prefix, b.Prefix))
	}
	for _, w := range slices.SortedFunc(maps.Keys(o.wrote), byPrefix) {
		switch {
		case slices.ContainsFunc(ours, func(our cluster.Writer) bool { return prefixOf(our) == w.Prefix }):
		case strings.HasPrefix(bypasses[w.Resource], "k8s:enc:"):
			// A static provider counts each write again under its key's name, which says less.
		case len(bypasses) < maxItems || w.Resource == cluster.Secrets:
			bypasses[w.Resource] = clip(cmp.Or(w.Prefix, cluster.Identity))
		}
	}
	return bypasses
}

// ErrorText is err as a report holds it, and is empty for nil.
func ErrorText(err error) string {
	if err == nil {
		return ""
	}
	return clip(err.Error())
}

func clip(s string) string { return text.Clip(s, maxText) }
