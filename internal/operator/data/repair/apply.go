package repair

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

const savedVersion = 1

// saved is one line of the file of old values.
type saved struct {
	Version  int    `json:"version"`
	Key      string `json:"key"`
	Revision int64  `json:"revision"`
	Value    []byte `json:"value"`
}

var errChanged = errors.New("it has changed meanwhile; run this again")

// Apply carries out a plan, and turns it into the report of what was done. Each old value is first synced to a
// new file at path. An error means that this file could not be made, and nothing was written.
func (r Repair) Apply(ctx context.Context, plan *Report, path string) error {
	plan.DryRun = false
	if plan.Count(Planned) == 0 {
		return nil
	}
	file, err := createSynced(path)
	if err != nil {
		return fmt.Errorf("%w; name a new file for the old values with --save", err)
	}
	defer file.Close()
	plan.Saved = path
	var stop error
	for _, o := range plan.Objects {
		if o.Action != Planned {
			continue
		}
		err := stop
		if err == nil {
			err = r.replace(ctx, o, file)
		}
		o.Action = Replaced
		if err != nil {
			o.Action, o.Why = Leave, err.Error()
		}
		if !errors.Is(err, errChanged) {
			stop = err
		}
	}
	plan.judge()
	return nil
}

func createSynced(path string) (*os.File, error) {
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := folder.Sync(); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func (r Repair) replace(ctx context.Context, o *Object, file *os.File) error {
	old, err := r.Etcd.Get(ctx, o.Key)
	if err != nil {
		return err
	}
	if old == nil || sha256.Sum256(old.GetValue()) != o.digest {
		return errChanged
	}
	err = json.NewEncoder(file).Encode(saved{savedVersion, o.Key, old.GetModRevision(), old.GetValue()})
	if err := errors.Join(err, file.Sync()); err != nil {
		return fmt.Errorf("save the old value: %w", err)
	}
	done, err := r.Etcd.Replace(ctx, old, o.backup)
	if err == nil && !done {
		return errChanged
	}
	return err
}
