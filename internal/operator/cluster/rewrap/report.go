package rewrap

import "github.com/kmsgateway/kms-gateway/internal/operator/verdict"

// Report is the outcome of a run. Scripts read it as JSON.
type Report struct {
	Answer verdict.Answer `json:"answer"`
	// Done means that every object has moved.
	Done      bool      `json:"done"`
	Resources []Count   `json:"resources"`
	Failures  []Failure `json:"failures,omitempty"`
	// NotChecked names the evidence that is missing.
	NotChecked []string `json:"notChecked,omitempty"`
	Notes      []string `json:"notes,omitempty"`
}

// Count says what became of one resource's objects in this run.
type Count struct {
	Resource string `json:"resource"`
	Provider string `json:"provider,omitempty"`
	// Written objects reached etcd. Unchanged ones were under the current key already.
	Written   int64 `json:"written"`
	Unchanged int64 `json:"unchanged"`
	Deleted   int64 `json:"deleted"`
	Failed    int64 `json:"failed"`
}

// Failure is an object that may still be under its old key.
type Failure struct {
	Object string `json:"object"`
	Error  string `json:"error"`
}

func (c Count) total() int64 { return c.Written + c.Unchanged + c.Deleted + c.Failed }

func (r Report) sum() (sum Count) {
	for _, c := range r.Resources {
		sum.Written += c.Written
		sum.Unchanged += c.Unchanged
		sum.Deleted += c.Deleted
		sum.Failed += c.Failed
	}
	return sum
}
