package manual_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// quickExit saves the second that a program with the race detector sleeps at its end.
const quickExit = "GORACE=atexit_sleep_ms=0"

// usage is what a command's --help lists.
type usage struct {
	// subcommands also has the targets of "manifests".
	subcommands []string
	// takesValue has each flag, with its dashes.
	takesValue map[string]bool
}

func parseUsage(help string) usage {
	u := usage{takesValue: map[string]bool{}}
	for _, section := range captures(`Available Commands:\n((?:.+\n)+)`, help) {
		u.subcommands = captures(`(?m)^  (\S+)`, section)
	}
	for _, list := range captures(`(?m)^Targets: (.+)\.$`, help) {
		u.subcommands = strings.Split(list, ", ")
	}
	_, flags, _ := strings.Cut(help, "\nFlags:\n")
	flag := regexp.MustCompile(`(?m)^  (?:(-\w), |    )(--[\w-]+)( \S)?`)
	for _, match := range flag.FindAllStringSubmatch(flags, -1) {
		u.takesValue[match[1]] = match[3] != ""
		u.takesValue[match[2]] = match[3] != ""
	}
	return u
}

// usages remembers the usage of each command, such as "kms-gatewayctl cluster wait".
type usages map[string]usage

func (known usages) of(t *testing.T, command []string) usage {
	t.Helper()
	name := strings.Join(command, " ")
	if _, ok := known[name]; !ok {
		args := slices.Concat(command[1:], []string{"--help"})
		help := exec.CommandContext(t.Context(), testbed.Binary(t, command[0]), args...)
		help.Env = append(os.Environ(), quickExit)
		out, err := help.CombinedOutput()
		if err != nil {
			t.Fatalf("%s --help: %v\n%s", name, err, out)
		}
		known[name] = parseUsage(string(out))
	}
	return known[name]
}

func (known usages) accept(t *testing.T, c call) error {
	t.Helper()
	command := []string{c.program}
	u := known.of(t, command)
	for i := 0; i < len(c.args); i++ {
		// A synopsis has brackets around what is optional.
		arg := strings.Trim(c.args[i], "[]")
		flag, _, hasValue := strings.Cut(arg, "=")
		switch takesValue, isFlag := u.takesValue[flag]; {
		case arg == "--":
			return nil // Another program's command line follows.
		case strings.Contains(flag, unknown), arg == "", arg == "-":
		case isFlag && takesValue && !hasValue:
			i++
		case isFlag:
		case strings.HasPrefix(arg, "-"):
			return fmt.Errorf("%s has no flag %s", strings.Join(command, " "), flag)
		case slices.Contains(u.subcommands, arg):
			command = append(command, arg)
			parent := u
			u = known.of(t, command)
			// A target has the help of its command, and no target follows it.
			if slices.Equal(u.subcommands, parent.subcommands) {
				u.subcommands = nil
			}
		case arg == strings.ToUpper(arg):
			// A placeholder, such as TARGET.
			u.subcommands = nil
		case len(u.subcommands) > 0, c.program == "kms-gateway":
			return fmt.Errorf("%s has no subcommand %s", strings.Join(command, " "), arg)
		}
	}
	return nil
}

func unknownArguments(t *testing.T, tr tree) (problems []string) {
	known := usages{}
	for _, c := range tr.calls() {
		if !slices.Contains([]string{"kms-gateway", "kms-gatewayctl", "kms-loadtest"}, c.program) {
			continue
		}
		if err := known.accept(t, c); err != nil {
			problems = append(problems, c.problem(err.Error()))
		}
	}
	return problems
}
