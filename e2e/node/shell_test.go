//go:build e2enode

package node_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	// patience bounds a wait. It outlasts the kubelet's back-offs on a busy machine.
	patience = 5 * time.Minute
	// commandLimit bounds a script, which may hold several waits.
	commandLimit = 10 * time.Minute
)

// shell runs bash scripts in one place. A script ends at its first failing command.
type shell struct {
	t *testing.T
	// enter is the command that leads to the place.
	enter []string
	dir   string
	env   []string
}

// Try returns the script's trimmed standard output. An error holds all that it printed.
func (s *shell) Try(script string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), commandLimit)
	defer cancel()
	command := slices.Concat(s.enter, []string{"bash", "-e", "-o", "pipefail", "-c", script})
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	var stderr strings.Builder
	cmd.Dir, cmd.Env, cmd.Stderr, cmd.WaitDelay = s.dir, s.env, &stderr, time.Second
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%s\n%w\n%s%s", script, err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

// Sh is Try, but ends the test on an error.
func (s *shell) Sh(script string) string {
	s.t.Helper()
	start := time.Now()
	out, err := s.Try(script)
	testbed.Must(s.t, err)
	if took := time.Since(start); took > 3*time.Second {
		s.t.Logf("%s for: %.70q", took.Round(time.Second), script)
	}
	return out
}

// Await runs a script until it passes, and returns its output.
func (s *shell) Await(script string) (out string) {
	s.t.Helper()
	await(s.t, "a script passes", func() (err error) {
		out, err = s.Try(script)
		return err
	})
	return out
}

func await(t *testing.T, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("%s: not after %s: %v", what, patience, err)
		}
		time.Sleep(time.Second)
	}
}

// What the pages show in place of the reader's own values.
const (
	keyPlaceholder       = "arn:aws:kms:REGION:ACCOUNT:key/ID"
	imagePlaceholder     = "REGISTRY/kms-gateway:TAG"
	recipientPlaceholder = "age1..."
)

// Replacements in a block: a wait that gives its reasons before commandLimit, and a rewrapper that starts sooner.
const (
	clusterWait, boundedWait = "cluster wait", "cluster wait --timeout 7m"
	rewrapper, soonRewrapper = "--rewrap", "--rewrap --settle 10s"
)

// docs returns the fenced block that follows the line "<!-- e2e-node: NAME -->" in a page of docs/.
// The replacements are pairs of a placeholder, which the block must have, and its value.
func docs(t *testing.T, page, name string, replacements ...string) string {
	t.Helper()
	text, err := os.ReadFile("../../docs/" + page)
	testbed.Must(t, err)
	marked := regexp.MustCompile("(?s)<!-- e2e-node: " + regexp.QuoteMeta(name) + " -->\n+( *)```\\w*(\n.*?\n) *```")
	match := marked.FindStringSubmatch(string(text))
	if match == nil {
		t.Fatalf("docs/%s has no block marked %q", page, name)
	}
	indent, body := match[1], match[2]
	block := strings.ReplaceAll(body, "\n"+indent, "\n")[1:]
	for pair := range slices.Chunk(replacements, 2) {
		if !strings.Contains(block, pair[0]) {
			t.Fatalf("block %q of docs/%s no longer has %q", name, page, pair[0])
		}
	}
	return strings.NewReplacer(replacements...).Replace(block)
}
