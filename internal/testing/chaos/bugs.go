package chaos

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/policy"
)

// Bug is a change to the gateway's source that breaks one rule and no other,
// with the faults that bring it out on a single node.
type Bug struct {
	Name     string
	Breaks   Rule
	OnDenied policy.OnDenied
	// Directories gives the node stateDir and keyCacheDir.
	Directories bool
	Script      []Step
	edits       []edit
}

// edit replaces text that occurs once in a file.
type edit struct{ file, text, with string }

// Bugs returns at least one Bug for each rule.
func Bugs() []Bug {
	const keyring = "gateway/internal/keyring/"
	fault := func(b Backend, kind Kind) Step {
		return Step{At: time.Second, For: 5 * time.Second, Kind: kind, Backend: b}
	}
	kill := Step{At: 2 * time.Second, Kind: Kill}
	// It outlasts the first probes of the process that follows the kill.
	total := []Step{fault(AWS, ServerError), fault(Vault, ServerError), kill}
	total[0].For, total[1].For = 2*Recovery, 2*Recovery
	return []Bug{{
		Name: "slots are stored damaged", Breaks: Durable, OnDenied: policy.Failover,
		Script: []Step{fault(Vault, ServerError)},
		edits: []edit{
			{"internal/envelope/header.go", "Wrapped: s.Ciphertext,", "Wrapped: s.Ciphertext[1:],"},
			// A probe would find the slots lost, and the changes of key_id would break rule 5 too.
			{keyring + "verdict.go", "slot.disowned++", "slot.disowned = 0"},
		},
	}, {
		Name: "nothing is authenticated", Breaks: Faithful, OnDenied: policy.Failover,
		Script: []Step{fault(AWS, WrongPlaintext), fault(Vault, WrongPlaintext), kill},
		edits: []edit{
			{"internal/envelope/kek.go", "if !hmac.Equal(", "if false && !hmac.Equal("},
			{
				"internal/envelope/ciphertext.go",
				`return nil, errors.New("the envelope is damaged: it fails authentication")`, "return s.box, nil",
			},
		},
	}, {
		Name: "an outage ends the process", Breaks: Locking, OnDenied: policy.Exit,
		Script: []Step{fault(AWS, ServerError)},
		edits: []edit{{
			"policy/denial.go",
			"isKind(h.Err, backends.Denied) && h.verdictAt.Sub(h.deniedSince) >= grace", "h.Err != nil",
		}},
	}, {
		Name: "Decrypt ignores the lock", Breaks: Locking, OnDenied: policy.Wait,
		Script: []Step{fault(AWS, Denial)},
		edits: []edit{
			{keyring + "decrypt.go", "if s.phase == Locked || s.holdsReads() {", "if false {"},
			{keyring + "decrypt.go", "latest.phase == Locked {", "false {"},
		},
	}, {
		Name: "only the first slot is tried", Breaks: Available, OnDenied: policy.Failover,
		Script: []Step{fault(AWS, ServerError), kill},
		edits: []edit{{
			"internal/readpath/readpath.go", "append(likely, others...)...", "append(likely, others...)[0]",
		}},
	}, {
		Name: "a backend that returns gets no slot", Breaks: Converging, OnDenied: policy.Failover,
		Script: []Step{fault(Vault, ServerError), kill},
		edits:  []edit{{keyring + "decide.go", "case w.slot == nil && !w.failing():", "case false:"}},
	}, {
		Name: "the key cache is not written", Breaks: Remembering, OnDenied: policy.Failover, Directories: true,
		Script: total,
		edits:  []edit{{keyring + "keeper.go", "keys.Put(*key)", "_ = key"}},
	}}
}

// Overlay writes changed copies of files of the module at root into dir, and
// returns a file for go build -overlay.
func (b Bug) Overlay(root, dir string) (string, error) {
	copies := map[string]string{}
	for i, e := range b.edits {
		original := filepath.Join(root, e.file)
		source, err := os.ReadFile(cmp.Or(copies[original], original))
		if err != nil {
			return "", err
		}
		if n := strings.Count(string(source), e.text); n != 1 {
			return "", fmt.Errorf("%s has %q %d times, not once; adapt the bug %q in internal/testing/chaos/bugs.go",
				e.file, e.text, n, b.Name)
		}
		copies[original] = filepath.Join(dir, fmt.Sprintf("%d.go", i))
		if err := os.WriteFile(copies[original],
			[]byte(strings.Replace(string(source), e.text, e.with, 1)), 0o600); err != nil {
			return "", err
		}
	}
	text, err := json.Marshal(struct{ Replace map[string]string }{copies})
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "overlay.json")
	return path, os.WriteFile(path, text, 0o600)
}
