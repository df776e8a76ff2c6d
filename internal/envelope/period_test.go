package envelope_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

func slotsOf(name, version string) []envelope.Slot {
	return []envelope.Slot{{Type: "t", Wrapped: backends.Wrapped{Key: backends.Key{Name: name, Version: version}}}}
}

func TestAFleetDoesNotTurnTogether(t *testing.T) {
	const day = 24 * time.Hour
	now, days := time.Unix(1_800_000_000, 0), map[time.Duration]bool{}
	for i := range 100 {
		p := envelope.PeriodAt(now, 60*day, slotsOf(fmt.Sprint(i), "1"))
		if left := p.End().Sub(now); left <= 0 || left > 60*day {
			t.Errorf("the period ends in %v", left)
		}
		if envelope.PeriodAt(now, 60*day, slotsOf(fmt.Sprint(i), "2")) != p {
			t.Error("a key's version moves its periods")
		}
		days[p.Offset/day] = true
	}
	if len(days) < 40 {
		t.Errorf("100 keyrings turn on %d days", len(days))
	}
}

func TestARememberedPeriodHoldsOnlyOneAhead(t *testing.T) {
	now, slots := time.Unix(1_800_000_000, 0), slotsOf("a", "")
	present, next := envelope.PeriodAt(now, time.Hour, slots), envelope.PeriodAt(now.Add(time.Hour), time.Hour, slots)
	if present.Or(next) != next {
		t.Error("a clock that steps back brings an old period back")
	}
	for _, remembered := range []envelope.Period{
		{},
		envelope.PeriodAt(now.Add(-time.Hour), time.Hour, slots),
		envelope.PeriodAt(now.Add(2*time.Hour), time.Hour, slots),
		envelope.PeriodAt(now.Add(time.Hour), time.Hour, slotsOf("b", "")),
		envelope.PeriodAt(now.Add(time.Hour), 2*time.Hour, slots),
	} {
		if present.Or(remembered) != present {
			t.Errorf("%v holds in %v", remembered, present)
		}
	}
}
