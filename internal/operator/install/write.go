package install

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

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

// Write puts the files in dir, in place of any with the same names.
func Write(dir string, out plan.Output) error {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	for _, f := range out.Files {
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
