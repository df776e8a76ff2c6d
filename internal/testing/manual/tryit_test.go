package manual_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const (
	tryIt     = "docs/start.md"
	endOfStep = "-- end of step --"
)

// step is a shell block, and the text block after it, if there is one.
type step struct {
	script block
	output string
}

// stepsOf leaves out the blocks that call make. "make run" is tested below, and "make demo" in e2e/.
func stepsOf(p page) (steps []step) {
	callsMake := func(c call) bool { return c.program == "make" }
	for i, b := range p.blocks {
		if !b.isShell() || slices.ContainsFunc(callsIn(b.snippet), callsMake) {
			continue
		}
		s := step{script: b}
		if i+1 < len(p.blocks) && p.blocks[i+1].language == "text" {
			s.output = p.blocks[i+1].text
		}
		steps = append(steps, s)
	}
	return steps
}

// failedTrial pastes the steps into one shell, and compares what each prints with the page.
func failedTrial(t *testing.T, tr tree) (problems []string) {
	steps := stepsOf(tr.pages[tryIt])
	if len(steps) == 0 {
		return []string{tryIt + " has nothing to run"}
	}
	var script strings.Builder
	for _, s := range steps {
		script.WriteString(s.script.text + "echo '" + endOfStep + "'\n")
	}
	out, err := paste(t, strings.ReplaceAll(script.String(), "127.0.0.1:8083", testbed.FreeAddress(t)))
	outputs := strings.Split(out, endOfStep+"\n")
	for i, s := range steps {
		if i == len(outputs)-1 {
			return append(problems, s.script.problem(fmt.Sprintf("the step failed: %v\n%s", err, outputs[i])))
		}
		if mask(outputs[i]) != mask(s.output) {
			problems = append(problems, s.script.problem("the step prints something else:\n"+outputs[i]))
		}
	}
	return problems
}

// paste runs a script in a folder that has only what "make build" makes.
func paste(t *testing.T, script string) (string, error) {
	t.Helper()
	dir := filepath.Dir(testbed.SocketPath(t))
	testbed.Must(t, os.Symlink(filepath.Dir(testbed.Binary(t, "kms-gateway")), filepath.Join(dir, "bin")))
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	bash := exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c", script)
	bash.Dir = dir
	bash.Env = []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + dir, quickExit}
	// A step that fails may leave a gateway running, in the shell's process group.
	bash.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	bash.WaitDelay = 5 * time.Second
	out, err := bash.CombinedOutput()
	if err != nil && bash.Process != nil {
		_ = syscall.Kill(-bash.Process.Pid, syscall.SIGKILL)
	}
	return string(out), err
}

// mask hides what differs from run to run: folders, hashes, dates, durations and the width of columns.
func mask(output string) string {
	varying := regexp.MustCompile(`/\S+/|[0-9a-f]{24,}|\d{4}-\d\d-\d\dT[\d:]+Z|\b(?:[\d.]+(?:h|ms|m|µs|s))+\b`)
	return strings.Join(strings.Fields(varying.ReplaceAllString(output, "*")), " ")
}

func TestMakeRunPrintsWhatThePageShows(t *testing.T) {
	t.Parallel()
	blocks := readTree(t, os.DirFS(root)).pages[tryIt].blocks
	i := slices.IndexFunc(blocks, func(b block) bool { return b.text == "make run\n" })
	if i < 0 || i+1 == len(blocks) {
		t.Fatal(tryIt + " does not show make run and its output")
	}
	args := []string{"--dir", filepath.Dir(testbed.SocketPath(t)), "--health-port", testbed.FreeAddress(t)}
	tryout := testbed.Start(t, testbed.Binary(t, "tryout"), args, []string{quickExit})
	tryout.Await("prints its report", func() error { return testbed.Mentions(tryout.Stdout(), "Ctrl-C") })
	tryout.Stop()
	if mask(tryout.Stdout()) != mask(blocks[i+1].text) {
		t.Error(blocks[i].problem("make run prints something else:\n" + tryout.Stdout()))
	}
}
