// Package adminpb is the admin service that each keyring's socket serves, and its messages.
package adminpb

import (
	"fmt"
	"slices"
	"time"

	timestamppb "google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kmsgateway/kms-gateway/internal/text"
)

// NotProbed is the health of a backend that only reads or only writes.
const NotProbed = "not_probed"

// Text returns an error as a printable field, which is unset for none.
func Text(err error) *string {
	if err == nil {
		return nil
	}
	return new(text.Printable(err.Error()))
}

// Time returns a field that is unset for the zero time.
func Time(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return timestamppb.New(t)
}

// AsTime undoes Time.
func AsTime(t *timestamppb.Timestamp) time.Time {
	if t == nil {
		return time.Time{}
	}
	return t.AsTime()
}

// Faults names, in a few words each, what an operator must mend.
func (s *GetStatusResponse) Faults() (faults []string) {
	switch {
	case s.GetError() != "":
		faults = append(faults, "it cannot serve")
	case s.GetSlots() < s.GetConfiguredSlots():
		faults = append(faults, fmt.Sprintf("it writes under %d of %d slots", s.GetSlots(), s.GetConfiguredSlots()))
	}
	for _, b := range s.GetBackends() {
		if b.GetDecryptOnly() && b.GetProblem() != "" {
			faults = append(faults,
				"backend "+b.GetName()+" may not decrypt; grant that or, if nothing needs it, retire it")
		}
	}
	for _, alarm := range s.GetAlarms() {
		faults = append(faults, "alarm "+alarm.GetKind())
	}
	if len(s.GetUnreadable()) > 0 {
		faults = append(faults, "some data is unreadable")
	}
	return slices.Compact(faults)
}
