package report

import (
	"slices"
	"testing"
)

func TestTheMedianRunDecidesAMeasure(t *testing.T) {
	got := Medians([]Check{
		{Measure: "p50", Value: 1.3, Missed: true}, {Measure: "rate", Value: 2},
		{Measure: "p50", Value: 0.9}, {Measure: "rate", Value: 0.5, Missed: true},
		{Measure: "p50", Value: 1}, {Measure: "rate", Value: 0.7, Missed: true},
	})
	want := []Check{{Measure: "p50", Value: 1}, {Measure: "rate", Value: 0.7, Missed: true}}
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
