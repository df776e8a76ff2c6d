package chaos

import (
	"slices"
	"testing"
	"time"
)

func TestASeedGivesOneSchedule(t *testing.T) {
	short, long := Schedule(7, time.Minute, 3), Schedule(7, time.Hour, 3)
	if !slices.Equal(short, long[:len(short)]) {
		t.Error("a longer campaign does not start as the shorter one")
	}
	if slices.Equal(short, Schedule(8, time.Minute, 3)) {
		t.Error("two seeds give one schedule")
	}
}

func TestEveryFaultComesWithinFiftySeconds(t *testing.T) {
	for seed := range uint64(500) {
		steps := Schedule(seed, 50*time.Second, 3)
		for _, name := range Catalogue() {
			if !slices.ContainsFunc(steps, func(s Step) bool { return s.Name() == name }) {
				t.Errorf("seed %d lacks %s", seed, name)
			}
		}
	}
}

func TestABackendHasOneFaultAtATimeAndTheSteadyNodeLives(t *testing.T) {
	for seed := range uint64(20) {
		busy := map[Backend]time.Duration{}
		for _, s := range Schedule(seed, time.Hour, 3) {
			if (s.For > 0 && s.At <= busy[s.Backend]) || (s.Kind == Kill && s.Node == SteadyNode) {
				t.Fatalf("seed %d has %+v", seed, s)
			}
			if s.For > 0 {
				busy[s.Backend] = s.At + s.For
			}
		}
	}
}

func TestEachRuleHasABugThatStillApplies(t *testing.T) {
	covered := map[Rule]bool{}
	for _, bug := range Bugs() {
		covered[bug.Breaks] = true
		_, err := bug.Overlay("../../..", t.TempDir())
		if err != nil {
			t.Error(err)
		}
	}
	if len(covered) != int(Remembering) {
		t.Errorf("only rules %v have a bug", covered)
	}
}

func TestALeakIsToldFromASpike(t *testing.T) {
	var spiky, leaky []Sample
	for i := range 90 {
		s := Sample{MiB: 30}
		if i%7 == 0 {
			s.MiB = float64(10 * i)
		}
		spiky = append(spiky, s, Sample{Node: SteadyNode + 1, MiB: float64(10 * i)})
		leaky = append(leaky, Sample{MiB: 30 + float64(i)/4})
	}
	if err := MemoryLeak(spiky); err != nil {
		t.Error(err)
	}
	if MemoryLeak(leaky) == nil || MemoryLeak(spiky[:4]) == nil {
		t.Error("steady growth passed, or two samples made a trend")
	}
	rest := Sample{Goroutines: 30, Descriptors: 12}
	if Leak(rest, rest) != nil || Leak(rest, Sample{Goroutines: 31}) == nil ||
		Leak(rest, Sample{Descriptors: 13}) == nil {
		t.Error("one more goroutine or descriptor must be a leak, and no less")
	}
}

func TestALeakIsToldFromTheNoiseOfAScrape(t *testing.T) {
	atRest := func(leaked float64, goroutines ...float64) Sample {
		var readings []Sample
		for _, n := range goroutines {
			readings = append(readings, Sample{Goroutines: n + leaked})
		}
		return AtRest(readings)
	}
	usual := []float64{47, 48, 47, 53, 48, 47, 47, 48, 50, 47}
	withADip := []float64{48, 48, 47, 45, 47, 47, 47, 47, 48, 48}
	if err := Leak(atRest(0, withADip...), atRest(0, usual...)); err != nil {
		t.Errorf("a low reading before the faults made a leak: %v", err)
	}
	if Leak(atRest(0, usual...), atRest(1, withADip...)) == nil {
		t.Error("a low reading after the faults hid a leak of one goroutine")
	}
}
