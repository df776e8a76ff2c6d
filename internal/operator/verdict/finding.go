// Package verdict is the shape in which gates and checks report.
package verdict

import "slices"

// Result grades a check.
type Result string

// The grades. Only Fail makes a command fail.
const (
	OK   Result = "ok"
	Warn Result = "warn"
	Fail Result = "fail"
)

// Finding is the outcome of one check. Scripts read it as JSON.
type Finding struct {
	// Check is a fixed name, such as "socket-mounted".
	Check string `json:"check"`
	// Subject is the backend, file or socket that was checked, if several could be.
	Subject string `json:"subject,omitempty"`
	Result  Result `json:"result"`
	Detail  string `json:"detail"`
	// Cure is one instruction. It is set unless Result is OK.
	Cure string `json:"cure,omitempty"`
}

// Failed reports whether any check failed.
func Failed(all []Finding) bool {
	return slices.ContainsFunc(all, func(f Finding) bool { return f.Result == Fail })
}
