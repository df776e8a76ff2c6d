// Package layers_test pins which way the module's imports run, and the one rule of style that no linter holds.
package layers_test

import (
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/kmsgateway/kms-gateway/"

// under reports whether a package is one of the space-separated roots, or lies below one.
func under(pkg, roots string) bool {
	return slices.ContainsFunc(strings.Fields(roots), func(root string) bool {
		return strings.HasPrefix(pkg+"/", root+"/")
	})
}

// linked maps each package to all that it links. The module's own lack its prefix.
func linked(t *testing.T) map[string][]string {
	t.Helper()
	list := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.Dir}}{{"\t"}}{{.ImportPath}} {{join .Deps " "}}`,
		module+"...")
	list.Stderr = os.Stderr
	out, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	deps := map[string][]string{}
	for line := range strings.Lines(string(out)) {
		dir, packages, _ := strings.Cut(line, "\t")
		// go test reuses a result until a folder that the test read changes.
		if _, err := os.ReadDir(dir); err != nil {
			t.Fatal(err)
		}
		names := strings.Fields(strings.ReplaceAll(packages, module, ""))
		deps[names[0]] = names[1:]
	}
	return deps
}

func TestImportsRunOneWay(t *testing.T) {
	t.Parallel()
	const (
		cluster = "k8s.io/client-go go.etcd.io"
		tools   = "deploy loadtest internal/operator"
		wiring  = "internal/config internal/daemon internal/telemetry"
		vendors = "github.com/aws github.com/hashicorp/vault github.com/Azure cloud.google.com " +
			"github.com/miekg filippo.io/age"
		doubles = "testing backends/backendtest internal/testing"
	)
	deps := linked(t)
	for _, rule := range []struct{ from, never string }{
		{"cmd/kms-gateway", cluster + " " + tools + " " + doubles},
		{"cmd/kms-gatewayctl", "loadtest internal/daemon " + doubles},
		{"internal/config", "internal/daemon " + tools},
		{"gateway policy", wiring + " " + tools + " " + vendors + " " + cluster},
		{
			"gateway/internal policy backends internal/envelope internal/readpath",
			wiring + " " + tools,
		},
		{"gateway/internal/table gateway/internal/store", "internal/adminpb"},
		{"gateway/internal/socket gateway/internal/flood", "internal/adminpb"},
		{"policy backends internal/envelope internal/readpath", "internal/adminpb"},
		{"policy backends internal/envelope", "gateway"},
		{"backends internal/envelope", "policy"},
		{"policy backends", "internal/envelope"},
	} {
		for from := range strings.FieldsSeq(rule.from) {
			found := false
			for pkg, all := range deps {
				if !under(pkg, from) {
					continue
				}
				found = true
				if i := slices.IndexFunc(all, func(dep string) bool { return under(dep, rule.never) }); i >= 0 {
					t.Errorf("%s must not link %s", pkg, all[i])
				}
			}
			if !found {
				t.Errorf("there is no package %s; mend this rule", from)
			}
		}
	}
}

// The core asks a backend what it can do, through the optional interfaces of package backends, and never what it is.
func TestTheCoreNamesNoVendor(t *testing.T) {
	t.Parallel()
	vendor := regexp.MustCompile(`\b(?i:aws|vault|azure|gcp|pkcs)|AWS|Vault|Azure`)
	// These name the plugin that the gateway replaces, not a key service.
	peer := regexp.MustCompile(`aws.encryption.provider`)
	core := "gateway policy internal/daemon internal/readpath internal/envelope internal/config/build.go"
	root := os.DirFS("../../..")
	for top := range strings.FieldsSeq(core) {
		err := fs.WalkDir(root, top, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
				return err
			}
			if strings.HasSuffix(name, ".pb.go") {
				return nil // The stored format's comments give examples.
			}
			source, err := fs.ReadFile(root, name)
			if found := vendor.Find(peer.ReplaceAll(source, nil)); found != nil {
				t.Errorf("%s names %s", name, found)
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
}
