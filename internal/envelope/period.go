package envelope

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"time"
)

// Period is one stretch of a keyring's rotationPeriod. The zero value is for a keyring that has none.
type Period struct {
	Length time.Duration `json:"length"`
	// Offset is how long after a multiple of Length since 1970 the periods of these keys begin.
	Offset time.Duration `json:"offset"`
	Number int64         `json:"number"`
}

// PeriodAt returns the period that a KEK with these slots has at some time. The offset follows from
// their keys, whatever their versions, so that the clusters of a fleet do not turn together.
func PeriodAt(now time.Time, length time.Duration, slots []Slot) Period {
	if length <= 0 {
		return Period{}
	}
	unversioned := make([]Slot, len(slots))
	for i, slot := range slots {
		slot.Key.Version = ""
		unversioned[i] = slot
	}
	sum := sha256.Sum256([]byte("kms-gateway period offset v1" + KeyID(0, 0, unversioned)))
	offset := time.Duration(binary.BigEndian.Uint64(sum[:])>>1) % length
	return Period{length, offset, (now.UnixNano() - int64(offset)) / int64(length)}
}

// End returns when the next period begins, or the zero time if none does.
func (p Period) End() time.Time {
	if p.Length == 0 {
		return time.Time{}
	}
	return time.Unix(0, (p.Number+1)*int64(p.Length)+int64(p.Offset))
}

// Or returns remembered if that is the period after p, so that a clock which steps back
// a little does not bring an old period back.
func (p Period) Or(remembered Period) Period {
	if remembered == (Period{p.Length, p.Offset, p.Number + 1}) {
		return remembered
	}
	return p
}

// KeyID is [KeyID] within this period.
func (p Period) KeyID(generation, losses uint64, slots []Slot) string {
	timeless := KeyID(generation, losses, slots)
	if p.Length == 0 {
		return timeless
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "kms-gateway periodic key_id v1 %d %d %s", p.Length, p.Number, timeless))
	return fmt.Sprintf("slots%d-%x", len(slots), sum[:12])
}
