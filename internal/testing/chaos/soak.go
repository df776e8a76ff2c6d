package chaos

import (
	"fmt"
	"slices"
	"time"
)

const (
	// SteadyNode has the gateway that is never killed and never exits.
	SteadyNode = 0
	// SoakLength is the least campaign in which growth of memory is not mere warming up.
	SoakLength = 5 * time.Minute
)

// Sample is one reading of a gateway's metrics.
type Sample struct {
	At                           time.Duration
	Node, Process                int
	MiB, Goroutines, Descriptors float64
	SlotsLost                    float64
}

// AtRest sums up readings of an idle gateway by their lower quartile. A reading that catches a probe is too high.
// And each counts the goroutines that answer the scrape, of which a rare one has fewer, so the least is too low.
func AtRest(readings []Sample) Sample {
	var goroutines, descriptors []float64
	for _, r := range readings {
		goroutines, descriptors = append(goroutines, r.Goroutines), append(descriptors, r.Descriptors)
	}
	return Sample{Goroutines: lowerQuartile(goroutines), Descriptors: lowerQuartile(descriptors)}
}

// Leak compares two samples of one gateway at rest: with no traffic, no fault and no idle connection.
func Leak(before, after Sample) error {
	if after.Goroutines > before.Goroutines || after.Descriptors > before.Descriptors {
		return fmt.Errorf("at rest, goroutines went from %v to %v, and descriptors from %v to %v",
			before.Goroutines, after.Goroutines, before.Descriptors, after.Descriptors)
	}
	return nil
}

// MemoryLeak compares SteadyNode's median resident memory over the first and the last third of its samples.
func MemoryLeak(samples []Sample) error {
	var mib []float64
	for _, s := range samples {
		if s.Node == SteadyNode {
			mib = append(mib, s.MiB)
		}
	}
	third := len(mib) / 3
	if third == 0 {
		return fmt.Errorf("%d samples of node %d are too few to show a trend", len(mib), SteadyNode)
	}
	first, last := median(mib[:third]), median(mib[len(mib)-third:])
	// The slack is for the KEKs, which grow in number.
	if limit := first*1.1 + 4; last > limit {
		return fmt.Errorf("resident memory grew from %.1f to %.1f MiB, past %.1f", first, last, limit)
	}
	return nil
}

func lowerQuartile(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/4]
}

func median(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}
