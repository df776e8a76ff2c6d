package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == tokenProgram {
		os.Exit(serveToken())
	}
	testbed.Main(m)
}

// ctl runs the tool, demands an exit status, and returns both outputs.
func ctl(t *testing.T, want int, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	if got := run(t.Context(), args, &out, &errs); got != want {
		t.Fatalf("%q: status %d, want %d\n%s%s", args, got, want, &out, &errs)
	}
	return out.String(), errs.String()
}

// ctlJSON is ctl with --output json.
func ctlJSON[T any](t *testing.T, want int, args ...string) (result T) {
	t.Helper()
	out, _ := ctl(t, want, append(args, "--output=json")...)
	testbed.Must(t, json.Unmarshal([]byte(out), &result))
	return result
}

func wantText(t *testing.T, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%q is missing from:\n%s", part, got)
		}
	}
}

func TestEveryCommandHasExamplesAndCompletesItsOutput(t *testing.T) {
	t.Parallel()
	for _, cmd := range commands() {
		help, _ := ctl(t, 0, cmd.Name(), "--help")
		wantText(t, help, "Examples:\n  kms-gatewayctl "+cmd.Name())
		if !slices.Contains([]string{"manifests", "agent", "cluster", "escrow"}, cmd.Name()) {
			values, _ := ctl(t, 0, "__complete", cmd.Name(), "--output", "")
			wantText(t, values, "json\n")
			_, problem := ctl(t, exitBadInput, cmd.Name(), "--output=xml")
			wantText(t, problem, "table or json")
		}
	}
}

func TestTablesCannotSteerTheTerminal(t *testing.T) {
	t.Parallel()
	var out strings.Builder
	table := newTable(&out)
	table.row("a\x1b[2J\tb\n\u202e\xff")
	testbed.Must(t, table.w.Flush())
	if got, want := out.String(), `a\x1b[2J b \u202e`+"\ufffd\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
