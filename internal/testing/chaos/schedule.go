// Package chaos is the part of the fault campaign that starts no process: the
// schedule that a seed gives, the history of a run, and its checker. The rules
// are in docs/internals/architecture.md, and the rig is in e2e/.
package chaos

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// Backend is a key service, named as the type of its slots.
type Backend string

// The backends. Only AWS, the primary, can lock a keyring.
const (
	AWS   Backend = "aws"
	Vault Backend = "vault"
)

// Kind is a kind of fault.
type Kind string

// Faults that last. A backend has one at a time.
const (
	Hang                 Kind = "hang"
	Reset                Kind = "reset"
	ServerError          Kind = "5xx"
	Throttle             Kind = "throttling"
	Malformed            Kind = "malformed replies"
	WrongPlaintext       Kind = "wrong plaintext"
	Denial               Kind = "denial"
	Expiry               Kind = "expiry"
	WrongRole            Kind = "wrong role"
	DisabledKey          Kind = "disabled key"
	HalfDenied           Kind = "half of calls denied"
	HalfOfDecryptsDenied Kind = "half of Decrypts denied"
)

// Passing trouble lasts too, but leaves its backend up.
const (
	Slow          Kind = "slow replies"
	HalfThrottled Kind = "half of calls throttled"
	Late          Kind = "replies near the deadline"
)

// Flood lasts, and has no backend: callers ask for data under a deleted key.
const Flood Kind = "flood of dead data"

// Recovery is the longest Setup.Recovery that a schedule leaves room for.
const Recovery = 5 * time.Second

// Faults that happen at an instant.
const (
	Rotation   Kind = "key rotation"
	MovedAlias Kind = "moved alias"
	Reload     Kind = "reload"
	Kill       Kind = "kill -9"
	APIRestart Kind = "API server restart"
)

// Step is one fault of a schedule. For is zero for one that does not last.
type Step struct {
	At, For time.Duration
	Kind    Kind
	Backend Backend
	// Node is the victim of Kill and APIRestart.
	Node int
}

// Name is the kind and, if it has one, the backend.
func (s Step) Name() string {
	if s.Backend == "" {
		return string(s.Kind)
	}
	return fmt.Sprintf("%s: %s", s.Backend, s.Kind)
}

// deniesSome reports whether a backend denies some calls and serves others.
func (s Step) deniesSome() bool { return s.Kind == HalfDenied || s.Kind == HalfOfDecryptsDenied }

// denies reports whether the gateway may confirm a denial of the primary.
func (s Step) denies() bool {
	return s.Backend == AWS && (s.Kind == Denial || s.Kind == WrongRole || s.deniesSome())
}

// canLock reports whether s may lock a keyring under exit or wait.
func (s Step) canLock() bool { return s.denies() || s.Kind == DisabledKey }

// refuses reports whether s may be taken for a refusal by its backend.
func (s Step) refuses() bool {
	vaultRefuses := s.Backend == Vault && slices.Contains([]Kind{Denial, Expiry, WrongRole}, s.Kind)
	return s.canLock() || s.deniesSome() || vaultRefuses
}

// mustLock reports whether s must lock a keyring under exit or wait.
func (s Step) mustLock() bool { return s.canLock() && !s.deniesSome() }

func lasting(b Backend) (steps []Step) {
	kinds := []Kind{
		Hang, Reset, ServerError, Throttle, Malformed, WrongPlaintext,
		Denial, HalfDenied, HalfOfDecryptsDenied, Expiry, WrongRole,
	}
	for _, kind := range kinds {
		steps = append(steps, Step{Kind: kind, Backend: b})
	}
	if b == AWS {
		steps = append(steps, Step{Kind: DisabledKey, Backend: b})
	}
	return steps
}

// passing puts Slow in the middle, so that what throttling excuses is over before replies are late.
func passing(b Backend) []Step {
	return []Step{{Kind: HalfThrottled, Backend: b}, {Kind: Slow, Backend: b}, {Kind: Late, Backend: b}}
}

func instant() []Step {
	return []Step{
		{Kind: Rotation, Backend: AWS}, {Kind: Rotation, Backend: Vault}, {Kind: MovedAlias, Backend: AWS},
		{Kind: Reload}, {Kind: Kill},
	}
}

// Catalogue returns the Name of every fault. Each is in a schedule's first 50 s.
func Catalogue() (names []string) {
	others := []Step{{Kind: APIRestart}, {Kind: Flood}}
	for _, s := range slices.Concat(lasting(AWS), passing(AWS), lasting(Vault), passing(Vault), instant(), others) {
		names = append(names, s.Name())
	}
	return names
}

// Schedule returns the faults of a campaign on two or more nodes, in order. A
// longer campaign starts with the faults of a shorter one. The gateway of
// SteadyNode is never killed.
func Schedule(seed uint64, length time.Duration, nodes int) []Step {
	lane := func(n uint64) dice { return newDice(seed, n) }
	steps := slices.Concat(
		lane(1).backendFaults(length),
		lane(2).instantFaults(length, nodes),
		lane(3).apiRestarts(length, nodes),
		lane(4).floods(length),
	)
	return inOrder(steps, length)
}

// inOrder sorts the steps that begin within length.
func inOrder(steps []Step, length time.Duration) []Step {
	steps = slices.DeleteFunc(steps, func(s Step) bool { return s.At >= length })
	slices.SortStableFunc(steps, func(a, b Step) int { return cmp.Compare(a.At, b.At) })
	return steps
}

type dice struct{ *rand.Rand }

func newDice(seed, lane uint64) dice {
	return dice{rand.New(rand.NewPCG(seed, lane))} //nolint:gosec // It must repeat.
}

func (d dice) milliseconds(least, most int) time.Duration {
	return time.Duration(least+d.IntN(most-least+1)) * time.Millisecond
}

func shuffled[T any](d dice, items []T) []T {
	d.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items
}

// backendFaults deals rounds: every fault of one backend, every fault of the
// other, some of both at once, and a rest. Sparing one backend for a long
// stretch is what gives rule 4 calls to judge. The spared one has its passing
// trouble meanwhile, once it has recovered, and so when calls depend on it.
func (d dice) backendFaults(length time.Duration) (steps []Step) {
	deal := func(at time.Duration, deck []Step, long bool) time.Duration {
		for _, s := range deck {
			s.At, s.For = at, d.milliseconds(1000, 1800)
			if long && d.IntN(6) == 0 {
				s.For = d.milliseconds(4000, 14000)
			} else if s.mustLock() {
				s.For += 2 * time.Second
			}
			if s.Kind == Late {
				s.For += 5 * time.Second // So that a second attempt is late too.
			}
			steps = append(steps, s)
			at += s.For + d.milliseconds(1, 400)
		}
		return at
	}
	for at, long := time.Second, false; at < length; long = true {
		order := shuffled(d, allBackends())
		for i, faulty := range order {
			spared := order[1-i]
			faultsEnd := deal(at, shuffled(d, lasting(faulty)), long)
			troubleEnds := deal(at+Recovery+time.Second/2, passing(spared), false)
			at = max(faultsEnd, troubleEnds)
		}
		at = max(deal(at, shuffled(d, lasting(AWS))[:3], long), deal(at, shuffled(d, lasting(Vault))[:3], long))
		at += d.milliseconds(2000, 8000)
	}
	return steps
}

func (d dice) instantFaults(length time.Duration, nodes int) (steps []Step) {
	for at := time.Second; at < length; {
		// A second kill, since a start is when a gateway knows least.
		for _, s := range shuffled(d, append(instant(), Step{Kind: Kill})) {
			at += d.milliseconds(200, 4000)
			s.At = at
			if s.Kind == Kill {
				s.Node = SteadyNode + 1 + d.IntN(nodes-1)
			}
			steps = append(steps, s)
		}
	}
	return steps
}

func (d dice) apiRestarts(length time.Duration, nodes int) (steps []Step) {
	for at := d.milliseconds(10_000, 30_000); at < length; at += d.milliseconds(40_000, 90_000) {
		steps = append(steps, Step{At: at, Kind: APIRestart, Node: d.IntN(nodes)})
	}
	return steps
}

func (d dice) floods(length time.Duration) (steps []Step) {
	for at := d.milliseconds(2000, 20_000); at < length; at += d.milliseconds(15_000, 40_000) {
		steps = append(steps, Step{At: at, For: d.milliseconds(3000, 6000), Kind: Flood})
	}
	return steps
}
