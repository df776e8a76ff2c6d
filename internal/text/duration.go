package text

import (
	"errors"
	"strconv"
	"strings"
	"time"
)

// Day is 24 hours, whatever the calendar does.
const Day = 24 * time.Hour

// ParseDuration is [time.ParseDuration], and also takes a whole number of days in front, as in 60d or 1d12h.
func ParseDuration(s string) (time.Duration, error) {
	days, rest, hasDays := strings.Cut(s, "d")
	if !hasDays {
		return time.ParseDuration(s)
	}
	count, err := strconv.ParseUint(days, 10, 15)
	part, restErr := time.ParseDuration("0s" + rest)
	if err != nil || restErr != nil || part > 1<<15*Day {
		return 0, errors.New("give a duration such as 90d, 36h or 30s")
	}
	return time.Duration(count)*Day + part, nil
}

// FormatDuration undoes ParseDuration.
func FormatDuration(d time.Duration) string {
	if d > Day && d%Day == 0 {
		return strconv.FormatInt(int64(d/Day), 10) + "d"
	}
	return d.String()
}
