package audit

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// KEKAge counts the live objects of one key_id whose KEKs were made on one day.
type KEKAge struct {
	KeyID string `json:"keyId"`
	// Created is the date of the oldest of those KEKs. It is left out for KEKs that have none.
	Created time.Time `json:"created,omitzero"`
	Objects int       `json:"objects"`
}

// ages sorts a source's live, encrypted objects by what is known of their KEKs' age.
type ages struct {
	byDay map[[2]string]KEKAge

	young, old, undated, future, unopened int
}

func (a *ages) add(o *outcome, maxAge time.Duration, now time.Time) {
	if o.tenant || o.value.Provider == stored.Plaintext {
		return
	}
	var created time.Time
	if header := o.value.Header; header != nil {
		created = header.Created.UTC()
		day := [2]string{created.Format(time.DateOnly), header.KeyID}
		count, seen := a.byDay[day]
		if !seen || created.Before(count.Created) {
			count.Created = created
		}
		a.byDay[day] = KEKAge{header.KeyID, count.Created, count.Objects + 1}
	}
	switch {
	case created.IsZero():
		a.undated++
	case created.After(now):
		a.future++
	case now.Sub(created) > maxAge:
		a.old++
	case !o.opened: // Only the KEK shows that a header's date is its own.
		a.unopened++
	default:
		a.young++
	}
}

func (a *ages) list() []KEKAge {
	return slices.SortedFunc(maps.Values(a.byDay), func(x, y KEKAge) int {
		return cmp.Or(x.Created.Compare(y.Created), cmp.Compare(x.KeyID, y.KeyID))
	})
}

func (s Source) judgeAge(maxAge time.Duration, v *verdict.Verdict) {
	limit, a := text.FormatDuration(maxAge), s.ages
	s.state(v.Saw, a.young, "objects are under a KEK that is at most "+limit+" old.")
	s.state(v.Refute, a.old, "objects are under a KEK older than "+limit+"; set a shorter rotationPeriod, and rewrap")
	s.state(v.Doubt, a.undated, "objects are under a key with no date; "+
		"give an envelope keyring a rotationPeriod, and rewrap")
	s.state(v.Doubt, a.future, "objects are under a KEK that is dated in the future; set the clocks, and rewrap")
	s.state(v.Doubt, a.unopened, "objects were not opened, so their dates are not proven; give --config")
	if a.young+a.old+a.undated+a.future+a.unopened == 0 {
		v.Doubt(s.Name + ": no object is encrypted")
	}
}
