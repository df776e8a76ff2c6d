package model_test

import (
	"cmp"
	"errors"
	"maps"
	"syscall"
	"time"

	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/servermetrics"
)

// maxSkew is how far a sound clock is off. A wrong one is off by wrongSkew more.
const maxSkew, wrongSkew = 25 * time.Second, 4 * time.Minute

type fault string

const (
	gatewayDown   fault = "has no gateway"
	slotDown      fault = "lacks a slot"
	alarm         fault = "has an alarm"
	denied        fault = "cannot open its peers' headers"
	keepsConfig   fault = "keeps its config"
	otherKeys     fault = "has a config of its own"
	serverDown    fault = "has no server"
	unready       fault = "cannot read Secrets"
	noMetrics     fault = "refuses /metrics"
	keepsFile     fault = "does not load its file"
	identityFirst fault = "has a file with identity first"
	pluginFirst   fault = "has a file with another plugin first"
	agentDown     fault = "has no agent"
	agentCutOff   fault = "cannot publish"
	agentNoFile   fault = "has an agent with no file"
	wrongClock    fault = "has a wrong clock"
	rewrapperDown fault = "takes the rewrapper down"
	narrowRewrap  fault = "has configmaps encrypted, and left out of the rewrap"
)

func faults() []fault {
	return []fault{
		gatewayDown, slotDown, alarm, denied, otherKeys, serverDown, unready, unready, noMetrics, keepsFile,
		identityFirst, identityFirst, pluginFirst, agentDown, agentCutOff, agentNoFile, wrongClock, narrowRewrap,
	}
}

type provider string

const gateway, identity, plugin provider = "gateway", "identity", "plugin"

// layout has each resource's first provider, if the file covers it. The gateway comes second.
type layout struct{ secrets, configMaps provider }

func (l layout) of(resource string) provider {
	if resource == cluster.Secrets {
		return l.secrets
	}
	return l.configMaps
}

func (l layout) text() string { return string(l.secrets + " " + l.configMaps) }

func (l layout) file(api string, changed time.Time) *encryptionfile.File {
	providers := map[provider]apiv1.ProviderConfiguration{
		gateway:  {KMS: &apiv1.KMSConfiguration{APIVersion: api, Name: "gateway", Endpoint: "unix:///gateway"}},
		plugin:   {KMS: &apiv1.KMSConfiguration{APIVersion: "v1", Name: "plugin", Endpoint: "unix:///plugin"}},
		identity: {Identity: &apiv1.IdentityConfiguration{}},
	}
	c := &apiv1.EncryptionConfiguration{}
	for _, resource := range []string{cluster.Secrets, "configmaps"} {
		if first, covered := providers[l.of(resource)]; covered {
			c.Resources = append(c.Resources, apiv1.ResourceConfiguration{
				Resources: []string{resource}, Providers: []apiv1.ProviderConfiguration{first, providers[gateway]},
			})
		}
	}
	return &encryptionfile.File{EncryptionConfiguration: c, Text: []byte(l.text()), Changed: changed}
}

// machine is a gateway, an API server and an agent. Its times are by its own clock.
type machine struct {
	w                *world
	name, kind, host string
	faults           map[fault]int
	skew, offset     time.Duration
	// witnessed is how long the rewrapper has been able to see it.
	witnessed time.Duration
	// twinSeen is when another server last had its host name. That one's report outlives it.
	twinSeen time.Time

	config, keyID, epoch string
	callers              *adminpb.Callers

	onDisk, inForce layout
	// file is on the disk, and firstFile is what the server began with.
	file, firstFile           *encryptionfile.File
	started, reloaded, polled time.Time
	seed                      string
	writes                    servermetrics.Writes
	// announced says that it is among the Endpoints, as a server is once it has been ready.
	announced bool
	busy      bool

	agent *agent
}

func (w *world) join(kind string) *machine {
	id := w.id()
	m := &machine{
		w: w, name: id + " (" + kind + ")", kind: kind, host: id, faults: map[fault]int{},
		skew: pick(w, -maxSkew, 0, maxSkew), busy: w.chance(0.5),
	}
	if kind == "twin" {
		m.host = w.machines[0].host
	}
	m.editFiles()
	m.reboot()
	w.machines = append(w.machines, m)
	return m
}

// clock never shows the same time twice.
func (m *machine) clock() time.Time {
	m.w.now = m.w.now.Add(time.Millisecond)
	return m.w.now.Add(m.skew + m.offset)
}

func (m *machine) has(f fault) bool { return m.faults[f] > 0 }

func (m *machine) isHeard() bool { return !m.has(agentDown) && !m.has(agentCutOff) && m.offset == 0 }

func (m *machine) hasOwnLease() bool {
	return m.kind == "node" && !m.w.pods && m.w.now.Sub(m.twinSeen) > blind
}

func (m *machine) suffer(f fault) {
	if f == serverDown && (m.kind != "node" || m.w.pods) {
		return // Such a server leaves no Lease behind, so it goes by world.remove.
	}
	change := func(by int) bool {
		m.faults[f] += by
		switch f {
		case wrongClock: // A clock is set only at a boot.
			m.offset = pick(m.w, wrongSkew, wrongSkew, -wrongSkew) * time.Duration(min(m.faults[f], 1))
			m.reboot()
		case gatewayDown:
			m.startGateway()
		case serverDown:
			m.startServer()
		case agentDown, agentNoFile:
			m.agent = nil
		case rewrapperDown:
			m.w.outages, m.w.term = m.w.outages+by, nil
		case narrowRewrap:
			m.w.narrowed, m.w.term, m.w.layout.configMaps = m.w.narrowed+by, nil, gateway
		}
		return true
	}
	change(1)
	m.w.later(m.name+" "+string(f), func() bool { return change(-1) })
}

func (m *machine) reboot() {
	m.agent = nil
	m.startGateway()
	m.startServer()
}

func (m *machine) startGateway() {
	m.callers = &adminpb.Callers{}
	if m.w.chance(0.2) {
		m.epoch = m.w.id() // It has no stateDir.
	}
}

func (m *machine) startServer() {
	if m.announced {
		m.w.lastExit = m.w.now
	}
	m.started, m.reloaded, m.writes, m.announced = m.clock(), time.Time{}, servermetrics.Writes{}, false
	m.inForce, m.firstFile, m.seed, m.polled = m.onDisk, m.file, "", time.Time{}
}

func (m *machine) advance() {
	m.editFiles()
	if !m.has(serverDown) {
		m.loadFile()
		m.serve()
	}
	m.observe()
	if m.kind == "twin" {
		m.w.machines[0].twinSeen = m.w.now
	}
	m.witnessed += tick
	if !m.isHeard() || m.has(serverDown) || m.w.outages > 0 {
		m.witnessed = 0
	}
}

func (m *machine) editFiles() {
	switch {
	case m.has(otherKeys):
		m.config = "key-other"
	case !m.has(keepsConfig):
		m.config = m.w.config
	}
	keyID := m.config
	if m.has(slotDown) {
		keyID += " with a slot missing"
	}
	if keyID != m.keyID {
		m.keyID, m.epoch = keyID, m.w.id()
	}
	l := m.w.layout
	switch {
	case m.has(identityFirst):
		l.secrets = identity
	case m.has(pluginFirst):
		l.secrets = plugin
	}
	if l != m.onDisk {
		m.onDisk, m.file = l, l.file(m.w.api, m.clock())
	}
}

// loadFile is the server's reload, or else the restart that the gates ask the operator for.
func (m *machine) loadFile() {
	differs := m.onDisk != m.inForce
	unproved := m.w.old && m.file.Changed.After(cmp.Or(m.reloaded, m.started))
	switch {
	case m.has(keepsFile), !m.w.chance(0.3):
	case differs && m.w.reloads:
		m.inForce, m.reloaded, m.seed, m.polled = m.onDisk, m.clock(), "", time.Time{}
	case differs, unproved:
		m.startServer()
	}
}

func (m *machine) isReady() bool { return !m.has(serverDown) && !m.has(gatewayDown) && !m.has(unready) }

func (m *machine) serve() {
	now := m.clock()
	if m.kind != "long host" {
		m.w.leases[m.host] = now
	}
	m.announced = m.announced || m.isReady()
	if !m.has(gatewayDown) && now.Sub(m.polled) >= pick(m.w, 2*tick, time.Minute) {
		m.poll(now)
	}
	if m.busy && m.w.chance(0.2) {
		m.write(m.w.IntN(len(m.w.objects)))
	}
}

func (m *machine) poll(now time.Time) {
	m.polled = now
	if m.w.api == "v1" || m.w.blindfold == noSocket {
		m.callers.V1Time = adminpb.Time(now)
	}
	if m.w.api == "v1" {
		return
	}
	m.callers.StatusTime = adminpb.Time(now)
	if m.seed != m.keyID {
		m.seed, m.callers.SeedKeyId = m.keyID, m.keyID
		m.callers.Seeds++
	}
}

func (m *machine) write(object int) (ok bool) {
	if !m.isReady() || !m.announced || m.polled.IsZero() {
		return false
	}
	first := m.inForce.of(resourceOf(object))
	m.w.objects[object] = string(cmp.Or(first, identity))
	counted := servermetrics.Writer{Resource: resourceOf(object)}
	switch first {
	case "":
		return true
	case gateway:
		m.w.objects[object], counted.Prefix = cmp.Or(m.seed, m.keyID), "k8s:enc:kms:"+m.w.api+":gateway:"
	case plugin:
		counted.Prefix = "k8s:enc:kms:v1:plugin:"
	}
	if m.w.old {
		counted.Resource = ""
	}
	m.writes[counted]++
	return true
}

func (m *machine) status() (*adminpb.GetStatusResponse, error) {
	if m.has(gatewayDown) {
		return nil, syscall.ECONNREFUSED
	}
	c := m.callers
	s := &adminpb.GetStatusResponse{
		Version: "1", ConfigHash: m.config, Phase: "serving", KeyId: m.keyID, Epoch: m.epoch,
		Slots: 2, ConfiguredSlots: 2, Header: []byte(m.epoch),
		Callers: &adminpb.Callers{StatusTime: c.StatusTime, V1Time: c.V1Time, Seeds: c.Seeds, SeedKeyId: c.SeedKeyId},
	}
	if m.has(slotDown) {
		s.Phase, s.Slots = "degraded", 1
	}
	if m.has(alarm) && m.w.blindfold != noAlarms {
		s.Alarms = []*adminpb.Alarm{{Kind: "refused"}}
	}
	return s, nil
}

func (m *machine) readyz() error {
	switch {
	case m.has(serverDown):
		return syscall.ECONNREFUSED
	case m.isReady(), m.w.blindfold == noReadyz:
		return nil
	}
	return errors.New("500")
}

func (m *machine) metrics() (view servermetrics.View, err error) {
	switch {
	case m.has(serverDown):
		return view, syscall.ECONNREFUSED
	case m.has(noMetrics):
		return view, errors.New("401")
	}
	view.Started, view.Reloaded, view.Writes = float64(m.started.UnixMilli())/1000, m.reloaded, maps.Clone(m.writes)
	if m.seed != "" {
		view.ServerHash = servermetrics.Hash("lease-" + m.host)
		view.KeyIDHashes = map[string]string{"gateway": servermetrics.Hash(m.seed)}
	}
	if !m.w.old && m.w.blindfold != noFile {
		view.ConfigHash = servermetrics.Hash(m.inForce.text())
	}
	return view, nil
}
