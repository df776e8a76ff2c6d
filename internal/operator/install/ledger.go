package install

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	// ledgerName has no ending, or "kubectl apply -f DIR" would take it for an object.
	ledgerName = ".kms-gatewayctl-manifests"
	// gatewaySet is that of every target that installs the gateway.
	gatewaySet = "gateway"
)

// ErrInTheWay is why Write refuses a directory.
var ErrInTheWay = errors.New("move it away, or give --out another directory")

// ledger says which files of a directory were generated.
type ledger struct {
	Version int                    `json:"version"`
	Files   map[string]ledgerEntry `json:"files"`
}

type ledgerEntry struct {
	Set    string `json:"set"`
	SHA256 string `json:"sha256"`
}

func digest(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func readLedger(dir string) (l ledger, err error) {
	name := filepath.Join(dir, ledgerName)
	data, err := plan.ReadManifest(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return ledger{1, map[string]ledgerEntry{}}, nil
	case err != nil:
		return l, err
	case json.Unmarshal(data, &l) != nil || l.Version != 1 || l.Files == nil:
		return l, fmt.Errorf("%s is damaged, or from a later release; %w", name, ErrInTheWay)
	}
	return l, nil
}

// outdated lists the files in dir that out leaves with no use.
// It fails unless those, and the ones that out replaces, are as they were generated.
func (l ledger) outdated(dir string, out plan.Output) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	for _, entry := range entries {
		name := entry.Name()
		i := slices.IndexFunc(out.Files, func(f plan.File) bool { return f.Name == name })
		was, known := l.Files[name]
		isStep := strings.HasSuffix(name, "-1-read.yaml") || strings.HasSuffix(name, "-2-write.yaml")
		sameSet := (known && was.Set == out.Set) || (isStep && out.Set == gatewaySet)
		if i < 0 && !sameSet {
			continue
		}
		sum := digestOf(dir, entry)
		if sum == "" || (sum != was.SHA256 && (i < 0 || sum != digest(out.Files[i].Data))) {
			return nil, fmt.Errorf("%s is not known to be generated, or has been edited; %w",
				filepath.Join(dir, name), ErrInTheWay)
		}
		if i < 0 {
			names = append(names, name)
		}
	}
	return names, nil
}

// digestOf is empty for a link, a directory or a file that cannot be read.
func digestOf(dir string, entry fs.DirEntry) string {
	if !entry.Type().IsRegular() {
		return ""
	}
	data, err := fs.ReadFile(os.DirFS(dir), entry.Name())
	if err != nil {
		return ""
	}
	return digest(data)
}
