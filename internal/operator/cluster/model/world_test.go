package model_test

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster/autorewrap"
)

// world is a cluster, its operator and its rewrapper.
type world struct {
	*rand.Rand
	blindfold blindfold
	now       time.Time
	// faults are those that this history draws from.
	faults []fault
	// api is the gateway's KMS API. old servers are of 1.29, and reloads says that they take a changed file.
	api                string
	old, reloads, pods bool
	settle             time.Duration

	// config names the key that the operator wants, and layout the EncryptionConfiguration.
	config   string
	layout   layout
	machines []*machine
	lastExit time.Time
	// repairs are tried at each tick, until they report that they are done.
	repairs []func() bool

	// These are in etcd. An object is the name of the key or the provider that it is under.
	objects [6]string
	leases  map[string]time.Time
	reports map[string]cluster.Report
	record  cluster.Record

	// term is nil while no rewrapper leads.
	term              *autorewrap.Term
	work              autorewrap.Work
	job               func(resource string) (covered bool)
	outages, narrowed int

	// wrong says since when each fact of the truth has held.
	wrong         map[string]time.Time
	history       []string
	ids, refusals int
}

func newWorld(seed uint64, b blindfold) *world {
	w := &world{
		Rand: rand.New(rand.NewPCG(seed, 0)), blindfold: b, now: time.Unix(86400e4, 0).UTC(),
		config: "key-a", layout: layout{secrets: gateway},
		leases: map[string]time.Time{}, reports: map[string]cluster.Report{},
	}
	w.api, w.settle = pick(w, "v1", "v2", "v2"), pick(w, 0, 0, autorewrap.DefaultSettle)
	w.old, w.reloads, w.pods = w.chance(0.5), w.chance(0.5), w.chance(0.2)
	for range pick(w, 2, 4, 16) {
		w.faults = append(w.faults, pick(w, faults()...))
	}
	w.log("KMS %s, old %t, reloads %t, pods %t, settle %v", w.api, w.old, w.reloads, w.pods, w.settle)
	for i := range w.objects {
		w.objects[i] = string(identity)
	}
	for range 2 + w.IntN(2) {
		w.join("node")
	}
	return w
}

func pick[T any](w *world, choices ...T) T { return choices[w.IntN(len(choices))] }

func (w *world) chance(p float64) bool { return w.Float64() < p }

func (w *world) id() string {
	w.ids++
	return fmt.Sprintf("%04d", w.ids)
}

func (w *world) log(format string, args ...any) {
	w.history = append(w.history, w.now.Format(time.TimeOnly)+" "+fmt.Sprintf(format, args...))
}

func resourceOf(object int) string { return []string{"configmaps", cluster.Secrets}[object/3] }

// later has a repair tried after a while.
func (w *world) later(what string, repair func() (done bool)) {
	due := w.now.Add(tick * time.Duration(1+w.IntN(pick(w, 6, 60, 60))))
	w.repairs = append(w.repairs, func() bool {
		done := !w.now.Before(due) && repair()
		if done {
			w.log("no longer: %s", what)
		}
		return done
	})
	w.log("%s", what)
}

func (w *world) disturb() {
	m := pick(w, w.machines...)
	switch w.IntN(12) {
	case 0:
		w.config = pick(w, "key-a", "key-b", "key-c")
		w.log("the operator installs %s", w.config)
		m.suffer(keepsConfig)
	case 1:
		w.layout.configMaps = pick(w, gateway, gateway, identity, "")
		w.log("the operator installs %v", w.layout)
	case 2:
		w.log("%s restarts its gateway, its server or both", m.name)
		pick(w, m.startGateway, m.startServer, m.reboot)()
	case 3:
		m.suffer(rewrapperDown)
	case 4, 5, 6:
		m = w.join(pick(w, "node", "long host", "twin"))
		w.later(m.name+" is in the cluster as "+m.host, func() bool { return w.remove(m) })
		if w.chance(0.5) {
			m.suffer(otherKeys)
		}
		fallthrough
	default:
		for range pick(w, 1, 1, 2, 3) {
			m.suffer(pick(w, w.faults...))
		}
	}
}

// remove waits until the rewrapper can have seen a server. No gate knows of one that came and went unseen.
func (w *world) remove(m *machine) (done bool) {
	if m.witnessed < validity {
		return false
	}
	w.machines, w.lastExit = slices.DeleteFunc(w.machines, func(other *machine) bool { return other == m }), w.now
	if m.kind != "twin" && !w.pods {
		delete(w.leases, m.host)
	}
	return true
}

func (w *world) advance() {
	w.now = w.now.Truncate(tick).Add(tick)
	w.repairs = slices.DeleteFunc(w.repairs, func(repair func() bool) bool { return repair() })
	for _, i := range w.Perm(len(w.machines)) {
		w.machines[i].advance()
	}
	if w.outages == 0 {
		w.lead()
	}
}

func (w *world) stored() (reports []cluster.Report) {
	for _, name := range slices.Sorted(maps.Keys(w.reports)) {
		reports = append(reports, w.reports[name])
	}
	return reports
}

func (w *world) census() (c cluster.Census) {
	for _, host := range slices.Sorted(maps.Keys(w.leases)) {
		c.Servers = append(c.Servers, cluster.APIServer{Lease: "lease-" + host, Node: host, Renewed: w.leases[host]})
	}
	for _, m := range w.machines {
		if m.announced && w.blindfold != noLongHost && w.blindfold != noTwin {
			c.Endpoints++
		}
	}
	return c
}

func (w *world) look(demand cluster.Demand) cluster.State {
	record := copyOf(w.record)
	if w.blindfold == noRunResource && record.Complete != nil && demand.ConfigHash != "" {
		record.Complete.Resources = []string{"*.*"}
	}
	return cluster.Judge(w.now, cluster.Objects{Reports: w.stored(), Record: record}, w.census(), demand)
}

func copyOf(r cluster.Record) cluster.Record {
	for _, run := range []**cluster.Run{&r.Complete, &r.Latest} {
		if *run != nil {
			*run = new(**run)
		}
	}
	return r
}

// lead is one round of the rewrapper. While faults last, some of its reads and writes fail.
func (w *world) lead() {
	if w.term == nil {
		w.term = &autorewrap.Term{Settle: w.settle, Rest: time.Minute}
		if w.narrowed > 0 {
			w.term.Resources = []string{cluster.Secrets}
		}
	}
	if w.term.Writing() {
		w.rewrapOne()
	}
	var state cluster.State
	if !w.drops() {
		state = w.look(cluster.Demand{})
	}
	step := w.term.Next(w.now, state, w.work)
	if step.Save != nil && !w.drops() {
		w.record = copyOf(*step.Save)
		w.record.Version = cluster.Version
	}
	if run := step.Ended; run != nil {
		w.log("the run is %s: %s", run.State, run.Cause)
	}
	if run := step.Start; run != nil {
		w.log("a run over %v starts at object %s", run.Resources, cmp.Or(run.Continue, "0"))
		w.work = autorewrap.Work{Place: run.Place}
		w.job = func(resource string) bool {
			writer, _ := state.Writers().Of(resource)
			return writer.Ours && cluster.Covers(run.Resources, resource)
		}
	}
}

func (w *world) drops() bool { return len(w.repairs) > 0 && w.chance(0.02) }

// rewrapOne goes through any server that is ready. Under KMS v1, only force moves an object between the gateway's keys.
func (w *world) rewrapOne() {
	next, _ := strconv.Atoi(w.work.Continue)
	if next == len(w.objects) {
		w.work.Ended = true
		return
	}
	forced := w.record.Latest == nil || w.record.Latest.Forced
	looksCurrent := w.api == "v1" && !forced && w.objects[next] != string(identity)
	if w.job(resourceOf(next)) && !looksCurrent && !pick(w, w.machines...).write(next) {
		w.work.Ended, w.work.Failure = true, "a server answers 500"
		return
	}
	w.work.Continue = strconv.Itoa(next + 1)
}
