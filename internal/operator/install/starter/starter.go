// Package starter writes a first config, and the keys that it is asked to make.
package starter

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/aep"
)

// Options are the flags of "kms-gatewayctl init".
type Options struct {
	Out, Listen, HealthAddress string
	// StateDir may be empty. KeyCache adds the usual keyCacheDir.
	StateDir string
	KeyCache bool
	// Keys is in order of preference.
	Keys []Key
	// AEP are the sockets and keys of a plugin to take over from. They replace Listen, and go before Keys.
	AEP []aep.Socket
	// Schema is the config's JSON Schema, which is put beside it.
	Schema string
}

// Key is one key flag as it was given.
type Key struct {
	Kind
	Value string
}

// File is a file that was written. Scripts read it as JSON.
type File struct {
	Path    string `json:"path"`
	Purpose string `json:"purpose"`
}

const schemaName = "config.schema.json"

// ErrWrite marks a failure of the disk rather than of the input.
var ErrWrite = errors.New("nothing was written")

// Write creates the new keys, the config and its schema: all of them, or none. It replaces no file.
func Write(o Options) (files []File, err error) {
	if len(o.Keys)+len(o.AEP) == 0 {
		return nil, errors.New("there is no key: give --key for AWS KMS, --new-local-key to try the gateway out, " +
			"or another key flag of --help")
	}
	defer func() {
		if err != nil {
			remove(files)
			files = nil
		}
	}()
	var entries []*yaml.Node
	named := map[string]int{"aws": min(1, len(o.AEP))}
	for _, key := range o.Keys {
		words, made, err := key.words()
		files = append(files, made...)
		var entry *yaml.Node
		if err == nil {
			entry, err = backendNode(key.Kind, label(named, key.Type), words)
		}
		if err != nil {
			return files, fmt.Errorf("--%s: %w", key.Flag, err)
		}
		entries = append(entries, entry)
	}
	purpose := `the config; check it on each node with "kms-gatewayctl doctor --config"`
	if len(o.AEP) > 0 && len(entries) > 0 {
		swap := filepath.Join(filepath.Dir(o.Out), "direct-"+filepath.Base(o.Out))
		if err := createConfig(swap, o, nil); err != nil {
			return files, err
		}
		files = append(files, File{swap, "the config to install first, whose data aws-encryption-provider reads"})
		purpose = "the config with every key, to install once no node runs aws-encryption-provider"
	}
	if err := createConfig(o.Out, o, entries); err != nil {
		return files, err
	}
	files = append(files, File{o.Out, purpose})
	schema := filepath.Join(filepath.Dir(o.Out), schemaName)
	if _, err := os.Lstat(schema); err == nil { // Configs in one directory share it.
		return files, nil
	}
	if err := create(schema, []byte(o.Schema), 0o644); err != nil {
		return files, err
	}
	return append(files, File{schema, "the config's JSON Schema, for editors; no node needs it"}), nil
}

// words returns a key and its settings. It first makes the key's file, if the flag asks for that.
func (k Key) words() (words []string, made []File, err error) {
	if k.create == nil {
		words, err = split(k.Value)
		return words, nil, err
	}
	value, file, err := k.create(k.Value)
	if err != nil { // A file that was there before must not be taken back.
		return nil, nil, err
	}
	return []string{value}, []File{file}, nil
}

// createConfig writes a config that the daemon accepts. entries are the backends of the key flags.
func createConfig(name string, o Options, entries []*yaml.Node) error {
	rings, err := keyrings(o, entries)
	if err != nil {
		return err
	}
	draft, err := render(o, rings)
	if err != nil {
		return err
	}
	file, err := config.Parse(draft, filepath.Dir(o.Out))
	if err == nil {
		err = file.Check()
	}
	if err != nil {
		return blameFlag(err, draft, o)
	}
	for i, ring := range rings {
		spellOutDenial(ring.backends, file.Keyrings[i].Backends)
	}
	text, err := render(o, rings)
	if err != nil {
		return err
	}
	return create(name, text, 0o644)
}

// label names a backend by its type, with a number from the second on. named counts each type's names so far.
func label(named map[string]int, backendType string) string {
	named[backendType]++
	if named[backendType] == 1 {
		return backendType
	}
	return fmt.Sprintf("%s-%d", backendType, named[backendType])
}

// blameFlag rewords the loader's error in text. A line of a file that was never written means nothing; the flag behind
// it does.
func blameFlag(err error, text []byte, o Options) error {
	var line int
	if _, scanErr := fmt.Sscanf(err.Error(), "line %d: ", &line); scanErr != nil {
		return err
	}
	_, problem, _ := strings.Cut(err.Error(), ": ")
	for i, start := range slices.Backward(backendLines(text)) {
		key := i - min(1, len(o.AEP))
		if line >= start && key >= 0 && key < len(o.Keys) {
			return fmt.Errorf("--%s: %s", o.Keys[key].Flag, problem)
		}
	}
	return errors.New(problem)
}

// create writes a file that does not exist yet, not even as a link, through to the disk.
func create(name string, data []byte, mode fs.FileMode) error {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	switch {
	case errors.Is(err, fs.ErrExist):
		return fmt.Errorf("%s exists, and is never overwritten; name another file", name)
	case err != nil:
		return fmt.Errorf("%w; name a file in a directory that exists and that you may write to", err)
	}
	_, err = f.Write(data)
	if err := cmp.Or(err, f.Sync(), f.Close()); err != nil {
		_ = os.Remove(name)
		return fmt.Errorf("%w: %w", ErrWrite, err)
	}
	if dir, err := os.Open(filepath.Dir(name)); err == nil {
		_ = dir.Sync() // Not every file system can.
		_ = dir.Close()
	}
	return nil
}
