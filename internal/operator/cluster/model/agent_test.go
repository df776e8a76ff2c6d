package model_test

import (
	"errors"
	"maps"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/observe"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// These are an agent's defaults.
const interval, validity = 30 * time.Second, 100 * time.Second

// agent stands in for the loops and the I/O of one run of an agent.
type agent struct {
	id               string
	seen             observe.Observations
	asked, published time.Time
	file             *encryptionfile.File
	silence          cluster.Silence
	// late is a report on its way.
	late *cluster.Report
}

func (m *machine) observe() {
	if m.has(agentDown) {
		return
	}
	if m.agent == nil {
		m.agent = &agent{id: m.w.id()}
	}
	a := m.agent
	if a.late != nil {
		m.publish(*a.late)
	}
	// The look at the server that a change sets off may end after the report is made.
	if m.clock().Sub(a.asked) > interval-tick/2 {
		view, err := m.metrics()
		a.asked = m.clock()
		a.seen.NoteMetrics(a.asked, m.started, view, err)
	}
	a.seen.NoteHealth(m.readyz())
	changed := a.seen.NoteGateway(m.status())
	if file, err := m.readFile(); file == nil || file != a.file {
		isOurs := func(socket string) bool { return socket == "/gateway" || m.w.blindfold == noSocket }
		a.file, changed = file, a.seen.NoteFile(file, err, isOurs) || changed
	}
	if changed {
		a.asked, a.published = time.Time{}, time.Time{}
	}
	if m.has(agentCutOff) || m.w.drops() || m.clock().Sub(a.published) < interval-tick/2 {
		return
	}
	a.late = new(m.report())
	if m.w.chance(0.8) {
		m.publish(*a.late)
	}
}

func (m *machine) readFile() (*encryptionfile.File, error) {
	switch {
	case m.has(agentNoFile):
		return nil, errors.New("no --encryption-config")
	case m.w.blindfold == noFile:
		return m.w.layout.file(m.w.api, time.Time{}), nil
	case m.w.blindfold == noReload:
		return m.firstFile, nil
	}
	return m.file, nil
}

func (m *machine) report() cluster.Report {
	r := m.agent.seen.Report(m.clock())
	r.Node, r.Agent, r.InPod, r.ValidSeconds = m.host, m.agent.id, m.w.pods, int(validity.Seconds())
	stored := m.w.stored()
	for _, peer := range stored {
		if !m.has(denied) {
			r.Peers.Opened = append(r.Peers.Opened, cluster.HeaderID(peer.Gateway.Header))
		}
	}
	if m.w.blindfold == noTwin {
		return r
	}
	return r.Named(stored)
}

func (m *machine) publish(r cluster.Report) {
	m.agent.late, m.agent.published = nil, r.At
	if m.w.blindfold == noLongHost && m.kind == "long host" {
		return
	}
	maps.DeleteFunc(m.w.reports, func(_ string, own cluster.Report) bool {
		return own.Agent == r.Agent && own.Host != ""
	})
	m.w.reports[r.Node] = r
	silent := m.agent.silence.Note(r.At, m.w.stored())
	for _, gone := range m.w.census().Departed(r.At, append(silent, r)) {
		delete(m.w.reports, gone.Node)
	}
}
