package keyring

import (
	"flag"
	"math"
	"math/rand/v2"
	"runtime/debug"
	"strconv"
	"testing"
	"testing/synctest"
	"time"
)

// A seed fixes the schedule of faults, but not retry jitter or the order of
// goroutines, so a failure may need several runs to show again:
//
//	go test ./gateway/internal/keyring -run 'TestSimulation/hours/^137$' -seeds 200 -count 20
//
//nolint:gochecknoglobals // A flag must exist before the tests start.
var simSeeds = flag.Uint64("seeds", 0, "how many seeds of each profile TestSimulation runs, in place of its few")

// simReads is how many objects a host reads at each step.
const simReads = 2

// simProfile is a time scale. A campaign is a series of storms with calm
// between them.
type simProfile struct {
	name  string
	seeds uint64
	// length is the least time that the campaign covers.
	length               time.Duration
	lease, probeInterval time.Duration
	// latency is the most that a healthy call takes.
	latency time.Duration
	// events is the size of a storm, and gap the longest time between two.
	events int
	gap    time.Duration
	// recent is how many of the latest writes are read; 0 means all. Every
	// cached KEK is reopened hourly, which is most of what a year costs.
	recent int
	// byLifetime spaces the storms by the KEKs' lifetime.
	byLifetime bool
}

// TestSimulation runs three keyrings over shared keys under seeded faults, and
// checks each call against what the backends really did:
//
//  1. Every acknowledged write reads back on every host after a cold restart.
//  2. No call returns a wrong plaintext.
//  3. A keyring locks or asks to exit only on a refusal, and serves nothing while locked.
//  4. While the backend of a slot is up, no call fails except to a locked keyring.
//  5. After the faults end, all hosts reach one key_id with all slots.
//
// It also checks the lease, the KEK's lifetime, that an outage drops no slot,
// that equal key_ids mean equal keys, and that nothing piles up.
func TestSimulation(t *testing.T) {
	// The heap is tiny, so the collector would run all the time.
	defer debug.SetGCPercent(debug.SetGCPercent(1000))
	for _, p := range []simProfile{
		{name: "hours", seeds: 3, length: 90 * time.Minute, lease: 6 * time.Minute, probeInterval: 30 * time.Second,
			latency: 40 * time.Millisecond, events: 25, gap: 8 * time.Minute},
		{name: "months", seeds: 1, length: 91 * 24 * time.Hour, lease: 9 * time.Hour, probeInterval: time.Hour,
			latency: 40 * time.Millisecond, events: 12, gap: time.Hour, recent: 6, byLifetime: true},
		{name: "year", seeds: 1, length: 365 * 24 * time.Hour, lease: 24 * time.Hour, probeInterval: 8 * time.Hour,
			events: 6, gap: time.Minute, recent: 1, byLifetime: true},
	} {
		t.Run(p.name, func(t *testing.T) {
			if *simSeeds > 0 {
				p.seeds = *simSeeds
			}
			total := map[string]int{}
			for seed := range p.seeds {
				t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) {
						s := newSimulation(t, p, seed)
						s.run()
						for kind, n := range s.counts {
							total[kind] += n
						}
					})
				})
			}
			t.Log(total)
		})
	}
}

func (s *simulation) run() {
	s.checkAgreement()
	if s.byLifetime {
		// The first KEKs die of age alone.
		s.rest(time.Now().Add(simLifetime + 2*time.Hour))
	}
	for time.Since(s.began) < s.length {
		s.rest(s.nextStorm())
		s.storm()
		s.heal()
	}
	s.counts["hours"] = int(time.Since(s.began).Hours())
	s.checkStored()
}

// step lets d pass, and then has every host write and read.
func (s *simulation) step(d time.Duration) {
	advance(d)
	for _, h := range s.hosts {
		s.supervise(h)
		s.write(h)
		for range simReads {
			// Mostly a recent object, whose KEK is likely to be cached.
			among := simOneOf(s.picks, 6, 30, len(s.stored))
			if s.recent > 0 {
				among = s.recent
			}
			s.read(h, s.stored[len(s.stored)-1-s.picks.IntN(min(among, len(s.stored)))])
		}
	}
	s.checkBounds()
}

// nextStorm is a lease away, or else in the last moments of some host's KEK.
func (s *simulation) nextStorm() time.Time {
	if !s.byLifetime {
		return time.Now().Add(s.lease)
	}
	h := simOneOf(s.faults, s.hosts...)
	return h.journal.of(h.written).from.Add(simLifetime - s.someTime())
}

// rest passes time with no fault.
func (s *simulation) rest(until time.Time) {
	s.calm = true
	for time.Now().Before(until) {
		s.step(min(time.Until(until), 24*time.Hour))
	}
	s.calm = false
}

// storm opens with an outage, which a rotation and a KEK's age must wait for.
func (s *simulation) storm() {
	s.inject(s.hosts, simOneOf(s.faults, []string{"a"}, []string{"b"}, simKeyNames()),
		simOneOf(s.faults, simDown, simHanging, simThrottled))
	s.rotate()
	for range s.events {
		s.step(s.someTime())
		switch h, n := simOneOf(s.faults, s.hosts...), s.faults.IntN(20); {
		case n < 7:
			s.inject(s.someHosts(), []string{simOneOf(s.faults, simKeyNames()...)},
				simOneOf(s.faults, simSlow, simDown, simHanging, simThrottled, simLying, simExpired,
					simDenied, simUnusable))
		case n < 11:
			s.inject(s.someHosts(), []string{simOneOf(s.faults, simKeyNames()...)}, simHealthy)
		case n < 13:
			s.inject(s.someHosts(), simKeyNames(), simOneOf(s.faults, simDown, simHanging, simHealthy))
		case n < 15:
			s.rotate()
		case n < 17:
			s.note("restarts", "%s restarts", h.name)
			s.restart(h)
		default:
			s.reconfigure()
		}
	}
	s.step(s.someTime())
}

// heal ends every fault, and gives the hosts one round of probes to agree.
func (s *simulation) heal() {
	s.inject(s.hosts, simKeyNames(), simHealthy)
	s.step(simSettle)
	for _, h := range s.hosts {
		if h.config != s.want {
			s.note("reloads", "%s reloads %+v", h.name, s.want)
			s.reload(h, false)
		}
	}
	s.step(s.probeInterval + simSettle)
	s.checkAgreement()
	if s.byLifetime {
		// A restart keeps key_id. It also empties the cache, so that a year
		// pays for one long-lived process only.
		for _, h := range s.hosts[1:] {
			s.note("restarts", "%s restarts", h.name)
			s.restart(h)
		}
		s.checkAgreement()
	}
}

func (s *simulation) inject(hosts []*simHost, keys []string, f simFault) {
	var names []string
	for _, h := range hosts {
		names = append(names, h.name)
		h.mayDrop = h.mayDrop || s.excusesADrop(h)
		for _, key := range keys {
			h.links[key].set(f)
		}
		// The lease is a promise about outages. Other failures may drop a KEK.
		if !f.works() && !f.outage() {
			clear(h.promised)
		}
	}
	kind := "faults"
	if f == simHealthy {
		kind = "repairs"
	}
	s.note(kind, "%v is %s for %v", keys, f, names)
}

func (s *simulation) rotate() {
	name := simOneOf(s.faults, simKeyNames()...)
	s.keys[name].Rotate()
	s.versions[name]++
	s.note("rotations", "%s rotates to version %d", name, s.versions[name])
}

func (s *simulation) reconfigure() {
	switch s.faults.IntN(4) {
	case 0:
		s.want.order = simOneOf(s.faults, "abc", "acb", "bac", "cba")
	case 1:
		s.want.generation++
	case 2:
		s.want.readOnly = simOneOf(s.faults, "", "", "c")
	}
	redial := simOneOf(s.faults, false, true)
	for _, h := range s.someHosts() {
		s.note("reloads", "%s reloads %+v%s", h.name, s.want, map[bool]string{true: " with new backends"}[redial])
		s.reload(h, redial)
	}
}

// someHosts returns one host or all.
func (s *simulation) someHosts() []*simHost {
	return simOneOf(s.faults, s.hosts, []*simHost{simOneOf(s.faults, s.hosts...)})
}

// someTime is up to gap: half the time evenly, else on a logarithmic scale, so
// that events also land within calls and probes.
func (s *simulation) someTime() time.Duration {
	const least = 10 * time.Millisecond
	x := s.faults.Float64()
	return time.Duration(simOneOf(s.faults, x*float64(s.gap), float64(least)*math.Pow(float64(s.gap/least), x)))
}

func simOneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }
