package cluster

import (
	"maps"
	"time"
)

// Record is what the rewrapper remembers.
type Record struct {
	Version int `json:"version"`
	// Resources are those that it is set to rewrap.
	Resources []string `json:"resources"`
	// Complete is the last run that was. Latest is a later one, if any.
	Complete *Run `json:"complete,omitempty"`
	Latest   *Run `json:"latest,omitempty"`
}

// Epochs maps each node to its [Report.Epoch].
type Epochs map[string]string

// RunState is how far a run has come.
type RunState string

// The states. A run that is Confirming has written everything, and waits for
// reports that show that no epoch changed meanwhile.
const (
	Running    RunState = "running"
	Confirming RunState = "confirming"
	Complete   RunState = "complete"
	Stopped    RunState = "stopped"
	Failed     RunState = "failed"
)

// Run is one rewrap of the cluster.
type Run struct {
	State     RunState  `json:"state"`
	Epochs    Epochs    `json:"epochs"`
	KeyID     string    `json:"keyId"`
	Resources []string  `json:"resources"`
	Forced    bool      `json:"forced"`
	Began     time.Time `json:"began"`
	Ended     time.Time `json:"ended,omitzero"`
	// Done and Total count objects. Total grows as resources are reached.
	Done  int64 `json:"done"`
	Total int64 `json:"total"`
	// Cause says why it stopped or failed.
	Cause string `json:"cause,omitempty"`
	Place
	// DoneBefore is Done at that place.
	DoneBefore int64 `json:"doneBefore"`
}

// Place is the point before which every object is done. Resources go in order of their names.
type Place struct {
	Resource string `json:"resource,omitempty"`
	// Continue is the list token within that resource.
	Continue string `json:"continue,omitempty"`
}

// IsOf reports whether r, which may be nil, began in these epochs.
func (r *Run) IsOf(epochs Epochs) bool {
	return r != nil && len(epochs) > 0 && maps.Equal(r.Epochs, epochs)
}
