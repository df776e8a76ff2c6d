// Package model_test drives the agents' observations, the judge and the rewrapper's decisions through
// random histories of a simulated cluster, and compares each gate's answer with the truth.
package model_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
)

//nolint:gochecknoglobals // They are flags.
var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the model's histories")
	seeds     = flag.Uint64("seeds", 24, "how many histories the model goes through")
)

const (
	tick = 10 * time.Second
	// Faults begin for stormy, and the gates must say yes within patience of the last one's end.
	stormy   = 30 * time.Minute
	patience = 20 * time.Minute
	// blind is how long a fault may go unseen. A report counts for its validity by a clock that may be
	// ahead, and the /metrics in it are up to an interval older.
	blind = validity + maxSkew + interval
)

func TestAGateSaysYesOnlyIfItIsSoAndOnceItIs(t *testing.T) {
	t.Parallel()
	refusals := 0
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		w := newWorld(seed, nothing)
		if err := w.live(); err != nil {
			t.Errorf("-seed=%d -seeds=1: %v\n%s", seed, err, strings.Join(w.history, "\n"))
		}
		refusals += w.refusals
	}
	t.Logf("the gates rightly withheld a yes %d times", refusals)
}

// A blindfold hides the evidence that one rule rests on, and so plants the fault that the rule prevents.
// Its text is part of the finding.
type blindfold string

const (
	nothing       blindfold = ""
	noFile        blindfold = "writes secrets through identity since its start"
	noReload      blindfold = "writes secrets through identity since a reload"
	noReadyz      blindfold = "cannot read Secrets"
	noAlarms      blindfold = "has an alarm"
	noLongHost    blindfold = "(long host) has other keys"
	noTwin        blindfold = "(twin) has other keys"
	noSocket      blindfold = "writes secrets through plugin"
	noRunResource blindfold = "configmaps is under"
)

func TestTheModelFindsEachPlantedFault(t *testing.T) {
	t.Parallel()
	// The histories are random, and have mostly the fault that the blindfold hides.
	for b, f := range map[blindfold]fault{
		noFile: identityFirst, noReload: identityFirst, noReadyz: unready, noAlarms: alarm,
		noLongHost: otherKeys, noTwin: otherKeys, noSocket: pluginFirst, noRunResource: narrowRewrap,
	} {
		t.Run(string(b), func(t *testing.T) {
			t.Parallel()
			for seed := range uint64(300) {
				w := newWorld(seed, b)
				w.faults = []fault{f}
				if err := w.live(); err != nil && strings.Contains(err.Error(), string(b)) {
					t.Logf("seed %d: %v", seed, err)
					return
				}
			}
			t.Error("no history shows it")
		})
	}
}

// live goes through one history, and returns the first answer that is wrong.
func (w *world) live() error {
	for end := w.now.Add(stormy); w.now.Before(end) || len(w.repairs) > 0; {
		if w.now.Before(end) && w.chance(0.04) {
			w.disturb()
		}
		if err := w.step(); err != nil {
			return err
		}
	}
	for end := w.now.Add(patience); ; {
		err := w.step()
		state := w.look(cluster.Demand{ConfigHash: w.config})
		switch {
		case err != nil, state.Rewrapped && len(w.wrong) == 0 && len(w.reports) == len(w.machines):
			return err
		case w.now.After(end):
			return fmt.Errorf("all is mended, there are %d reports of %d servers, and rewrapped is %v",
				len(w.reports), len(w.machines), state.IsRewrapped())
		}
	}
}

// step lets a tick pass, and asks the gates if they must not say yes.
func (w *world) step() error {
	w.advance()
	servers, objects := w.truth()
	wrong := map[string]time.Time{}
	for _, fact := range slices.Concat(servers, objects) {
		wrong[fact] = w.now
		if since, ok := w.wrong[fact]; ok {
			wrong[fact] = since
		}
	}
	w.wrong = wrong
	isYoung := func(fact string) bool { return w.now.Sub(wrong[fact]) <= blind }
	servers, objects = slices.DeleteFunc(servers, isYoung), slices.DeleteFunc(objects, isYoung)
	if len(servers)+len(objects) == 0 {
		return nil
	}
	switch state := w.look(cluster.Demand{ConfigHash: w.config}); {
	case state.Converged && len(servers) > 0:
		return fmt.Errorf("at %s converged says yes, and %q", w.now.Format(time.TimeOnly), servers)
	case state.Rewrapped:
		return fmt.Errorf("at %s rewrapped says yes, and %q", w.now.Format(time.TimeOnly), objects)
	}
	w.refusals++
	return nil
}

// truth lists what speaks against converged, and what else against rewrapped. It reads no report.
func (w *world) truth() (servers, objects []string) {
	// writers has a server for each provider that writes ConfigMaps.
	writers, someHidden := map[provider]string{}, false
	for _, m := range w.machines {
		switch {
		case m.has(serverDown):
		case m.isHidden():
			someHidden = true
		default:
			servers, writers[m.inForce.configMaps] = append(servers, m.truth()...), m.name
		}
	}
	if len(writers) > 1 {
		servers = append(servers, fmt.Sprint("the servers differ on configmaps: ", writers))
	}
	for i, stored := range w.objects {
		isCovered := resourceOf(i) == cluster.Secrets || writers[gateway] != ""
		if isCovered && stored != w.config && !someHidden {
			objects = append(objects, fmt.Sprintf("object %d of %s is under %s", i, resourceOf(i), stored))
		}
	}
	return servers, objects
}

func (m *machine) truth() (facts []string) {
	note := func(isSo bool, fact string) {
		if isSo {
			facts = append(facts, m.name+" "+fact)
		}
	}
	since := " since its start"
	if !m.reloaded.IsZero() {
		since = " since a reload"
	}
	note(m.inForce.secrets != gateway, "writes secrets through "+string(m.inForce.secrets)+since)
	note(m.config != m.w.config, "has other keys")
	note(m.w.api == "v2" && m.seed != m.keyID, "writes under a former seed")
	for _, f := range []fault{gatewayDown, slotDown, alarm, unready, denied} {
		note(m.has(f), string(f))
	}
	return facts
}

// isHidden reports whether a server leaves no trace: it has no Lease of its own and no agent that is heard,
// and the number of Endpoints lacks it, or is made up by a server that has just gone.
func (m *machine) isHidden() bool {
	return !m.hasOwnLease() && !m.isHeard() && (!m.announced || m.w.now.Sub(m.w.lastExit) <= blind)
}
