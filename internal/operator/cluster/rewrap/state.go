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
)

const (
	stateKind    = "kms-gatewayctl rewrap state 1"
	maxStateSize = 1 << 20
)

// scope is what must be the same for a run to go on from another.
type scope struct {
	Server    string   `json:"server"`
	Resources []string `json:"resources"`
	Namespace string   `json:"namespace"`
	Force     bool     `json:"force"`
	KeyIDs    []string `json:"keyIds"`
}

// state is the place before which every object is done. With no path it is not saved.
type state struct {
	Kind  string `json:"kind"`
	Scope scope  `json:"scope"`
	// Finished counts resources. Continue is the list token within the next.
	Finished int    `json:"finished"`
	Continue string `json:"continue"`

	path string
	want scope
	held bool
	// reached, if set, stands in for the file.
	reached func(Place)
}

func loadState(path string, want scope) (*state, error) {
	s := &state{path: path, want: want}
	if path == "" {
		return s, nil
	}
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return s, nil
	} else if err != nil {
		return nil, fmt.Errorf("--state: %w", err)
	}
	defer f.Close()
	err = json.NewDecoder(io.LimitReader(f, maxStateSize)).Decode(s)
	if err != nil || s.Kind != stateKind || s.Finished < 0 || s.Finished > len(s.Scope.Resources) {
		return nil, fmt.Errorf("--state: %s is not a state file of rewrap, and is left alone; name a new file", path)
	}
	return s, nil
}

// begin keeps the saved place only for the same work under the same keys, and says which it did.
func (s *state) begin(keyIDs []string) (note string, err error) {
	s.want.KeyIDs = keyIDs
	if reflect.DeepEqual(s.Scope, s.want) {
		return "Resumed from the state file. The counts are those of this run.", s.save()
	} else if s.Kind != "" {
		note = "The state file was for other flags or another key_id, so this run started from the top."
	}
	s.Kind, s.Scope, s.Finished, s.Continue = stateKind, s.want, 0, ""
	return note, s.save()
}

// resume returns the token at which the next resource starts.
func (s *state) resume() string {
	if s.held {
		return ""
	}
	return s.Continue
}

// hold keeps the place where it is, so that the next run meets a failed object again.
func (s *state) hold() { s.held = true }

// restart has the next run begin at the top.
func (s *state) restart() {
	s.Finished, s.Continue = 0, ""
	_ = s.save() // The run is failing for a graver reason.
}

// advance records a finished page. An empty token finishes the resource.
func (s *state) advance(token string) error {
	if s.held {
		return nil
	}
	s.Continue = token
	if token == "" {
		s.Finished++
	}
	return s.save()
}

func (s *state) save() error {
	if s.reached != nil {
		s.reached(Place{s.Finished, s.Continue})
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

func (s *state) remove() error {
	if s.path == "" {
		return nil
	}
	return os.Remove(s.path)
}
