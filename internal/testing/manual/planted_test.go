package manual_test

import (
	"strings"
	"testing"
	"testing/fstest"
)

func sh(script string) string { return "```sh\n" + script + "\n```\n" }

func prints(output string) string { return "```text\n" + output + "\n```\n" }

// soundTree passes every check, with the cases that are easy to refuse by mistake.
func soundTree() fstest.MapFS {
	files := fstest.MapFS{}
	for name, content := range map[string]string{
		".gitignore": "/bin/\n*.test\n",
		"bin/a.md":   "[not shipped](nowhere.md)",
		"Makefile":   "# See " + tryIt + ".\nbuild: ## Build\n",
		index: "# The `key_id` & *more*?\n# The key_id & more\n" +
			"[a](docs/start.md) [b](#the-key_id--more-1) [c](docs/../Makefile) [d](docs) [e](https://example.com/a)",
		tryIt: sh("make -C clone build V=1") + sh("echo ready in 12ms") + prints("ready in 1.5s"),
		"a.md": sh(`kms-gatewayctl cluster wait --for converged --config="$FILE" [-o json]`) +
			sh("kms-gatewayctl manifests --key-cache --key k kops\nkms-gatewayctl validate config.yaml"),
	} {
		files[name] = &fstest.MapFile{Data: []byte(content)}
	}
	return files
}

func TestSoundTreePasses(t *testing.T) {
	t.Parallel()
	sound := readTree(t, soundTree())
	for name, find := range checks() {
		if problems := find(t, sound); len(problems) > 0 {
			t.Errorf("%s: %q", name, problems)
		}
	}
}

func TestEachCheckFindsItsFault(t *testing.T) {
	t.Parallel()
	// In two parts, or the check of citations would find it in this file.
	const absent = "docs/" + "absent.md"
	for _, fault := range []struct{ check, file, content, want string }{
		{"links", "a.md", "one\n\n[a](b.md)", "a.md:3: there is no file b.md"},
		{"links", "a.md", "| a |\n| - |\n| ![a](b.svg) |", "a.md:3: there is no file b.svg"},
		{"links", "a.md", "[a](bin/a.md)", "there is no file bin/a.md"},
		{"links", "a.md", "[a](/Makefile)", "must be relative"},
		{"links", "a.md", "[a](#comment)\n" + sh("# comment"), "a.md has no heading #comment"},
		{"links", "a.md", "[a](" + index + "#the-key_id--more-2)", "has no heading #the-key_id--more-2"},
		{"index", absent, "# New", "does not list " + absent},
		{"citations", "a.go", "\n// See " + absent + ".", "a.go:2: there is no file " + absent},
		{"citations", "a.yaml", "runbook: " + tryIt + "#gone", "has no heading #gone"},
		{"syntax", "a.md", sh("for a in b; do"), "a.md:2: bash -n"},
		{"syntax", "a.md", sh("cat <<EOF\n  EOF"), "bash -n"},
		{"make", "a.md", sh("true\nmake build absent"), "a.md:3: the Makefile has no target absent"},
		{"make", "a.md", "Run `make absent`.", "no target absent"},
		{"commands", "a.md", sh("bin/kms-gateway --debug --keys k"), "kms-gateway has no flag --keys"},
		{"commands", "a.md", sh("kms-gateway --debug serve"), "kms-gateway has no subcommand serve"},
		{"commands", "a.md", sh("a=$(sudo kms-gatewayctl stats)"), "kms-gatewayctl has no subcommand stats"},
		{"commands", "a.md", sh("kms-gatewayctl cluster await"), "cluster has no subcommand await"},
		{"commands", "a.md", sh("kms-gatewayctl manifests pod"), "manifests has no subcommand pod"},
		{"commands", "a.md", sh("ssh $n 'kms-gatewayctl status --dry-run'"), "status has no flag --dry-run"},
		{"commands", "a.md", sh("kubectl exec p -- kms-gatewayctl status -x"), "status has no flag -x"},
		{"commands", "a.md", "Run `kms-loadtest run --caller=$N`.", "kms-loadtest run has no flag --caller"},
		{"try-it", tryIt, sh("true") + sh("false\ntrue"), ":5: the step failed"},
		{"try-it", tryIt, sh("echo locked") + prints("serving"), "prints something else"},
		{"try-it", tryIt, sh("make build"), "nothing to run"},
	} {
		t.Run(fault.check, func(t *testing.T) {
			t.Parallel()
			files := soundTree()
			files[fault.file] = &fstest.MapFile{Data: []byte(fault.content)}
			problems := checks()[fault.check](t, readTree(t, files))
			if len(problems) != 1 || !strings.Contains(problems[0], fault.want) {
				t.Errorf("found %q, want one problem with %q", problems, fault.want)
			}
		})
	}
}
