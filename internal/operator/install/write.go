package install

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/kmsgateway/kms-gateway/internal/atomicfile"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// ErrHoldsKeys is why Print refuses an output: a shell's redirection would
// put keys in a file that anyone may read.
var ErrHoldsKeys = errors.New("a generated file holds keys, or may, so it is not printed; " +
	"give --out DIR, which writes it with mode 0600")

// Print writes the files as one stream of YAML documents, each under its name.
func Print(w io.Writer, out plan.Output) error {
	var text []byte
	for _, f := range out.Files {
		if f.Secret {
			return ErrHoldsKeys
		}
		text = fmt.Appendf(text, "---\n# %s: %s\n%s", f.Name, f.Purpose, f.Data)
	}
	_, err := w.Write(text)
	return err
}

// Write puts the files in dir, in place of an earlier run's. If another file is in the way, it changes nothing.
func Write(dir string, out plan.Output) error {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	written, err := readLedger(dir)
	if err != nil {
		return err
	}
	outdated, err := written.outdated(dir, out)
	if err != nil {
		return err
	}
	for _, name := range outdated {
		if err := os.Remove(filepath.Join(dir, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		delete(written.Files, name)
	}
	for _, f := range out.Files {
		written.Files[f.Name] = ledgerEntry{out.Set, digest(f.Data)}
	}
	// The ledger is secret, since it has digests of files that are.
	ledgerFile := plan.File{Name: ledgerName, Data: plan.JSON(written), Secret: true}
	for _, f := range append(slices.Clip(out.Files), ledgerFile) {
		mode := fs.FileMode(0o644)
		if f.Secret {
			mode = 0o600
		}
		err := atomicfile.Write(filepath.Join(dir, f.Name), mode, func(w io.Writer) error {
			_, err := w.Write(f.Data)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
