package rewrap

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"reflect"

	"github.com/kmsgateway/kms-gateway/internal/atomicfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

const stateKind = "kms-gatewayctl rewrap state 1"

// scope is what must be the same for a run to go on from another.
type scope struct {
	Server    string   `json:"server"`
	Resources []string `json:"resources"`
	Namespace string   `json:"namespace"`
	Force     bool     `json:"force"`
	// KeyIDs holds the epochs.
	KeyIDs []string `json:"keyIds"`
}

// state is the place before which every object is done. With no path it is not saved.
type state struct {
	Kind  string `json:"kind"`
	Scope scope  `json:"scope"`
	cluster.Place

	path string
	held bool
	// reached may be nil.
	reached func(cluster.Place)
}

func loadState(path string) (*state, error) {
	s := &state{path: path}
	if path == "" {
		return s, nil
	}
	data, err := text.ReadFile(path, text.MiB)
	if errors.Is(err, fs.ErrNotExist) {
		return s, nil
	} else if err != nil {
		return nil, fmt.Errorf("--state: %w", err)
	}
	if json.Unmarshal(data, s) != nil || s.Kind != stateKind {
		return nil, fmt.Errorf("--state: %s is not a state file of rewrap, and is left alone; name a new file", path)
	}
	return s, nil
}

// begin keeps the saved place only for the same work under the same keys, and says which it did.
func (s *state) begin(otherwise cluster.Place, reached func(cluster.Place), work scope) (note string, err error) {
	s.reached = reached
	if reflect.DeepEqual(s.Scope, work) {
		return "Resumed from the state file. The counts are those of this run.", nil
	} else if s.Kind != "" {
		note = "The state file was for other flags or other keys, so this run started from the top."
	}
	s.Kind, s.Scope = stateKind, work
	return note, s.advance(otherwise)
}

// resume returns the token at which a resource starts.
func (s *state) resume(resource string) string {
	if s.Resource != resource {
		return ""
	}
	return s.Continue
}

// hold keeps the place where it is, so that the next run meets a failed object again.
func (s *state) hold() { s.held = true }

func (s *state) advance(to cluster.Place) error {
	if s.held {
		return nil
	}
	s.Place = to
	if s.reached != nil {
		s.reached(to)
	}
	if s.path == "" {
		return nil
	}
	err := atomicfile.Write(s.path, 0o600, func(w io.Writer) error { return json.NewEncoder(w).Encode(s) })
	if err != nil {
		return fmt.Errorf("save --state: %w", err)
	}
	return nil
}

// remove returns a note if the file stays.
func (s *state) remove() string {
	if s.path == "" || os.Remove(s.path) == nil {
		return ""
	}
	return "The state file is left over, and may be deleted."
}
