package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"reflect"
	"strings"
	"time"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/text"
	"github.com/kmsgateway/kms-gateway/policy"
)

const (
	maxFileSize = text.MiB
	// DefaultStateDir is stateDir, unless a config file says otherwise.
	DefaultStateDir = "/var/lib/kms-gateway"
	// UsualKeyCacheDir is where generated configs put keyCacheDir, which has no default.
	UsualKeyCacheDir = "/run/kms-gateway"
	// UsualRotationPeriod is what a generated config has. It leaves a month for the data to follow before a KEK is
	// 90 days old.
	UsualRotationPeriod = 60 * 24 * time.Hour
)

// File is a config file as written, with no defaults filled in.
type File struct {
	Version           int            `yaml:"version"`
	HealthAddress     *string        `yaml:"healthAddress,omitempty"`
	AccessDeniedGrace *time.Duration `yaml:"accessDeniedGrace,omitempty"`
	StateDir          *string        `yaml:"stateDir,omitempty"`
	KeyCacheDir       string         `yaml:"keyCacheDir,omitempty"`
	ReloadOnChange    bool           `yaml:"reloadOnChange,omitempty"`
	Keyrings          []Keyring      `yaml:"keyrings"`

	dir      string
	lines    map[string]int
	relative map[string]string
}

// Keyring is an entry of keyrings.
type Keyring struct {
	Listen       string   `yaml:"listen"`
	SocketMode   string   `yaml:"socketMode,omitempty"`
	SocketGroup  string   `yaml:"socketGroup,omitempty"`
	AllowedUIDs  []uint32 `yaml:"allowedUids,omitempty"`
	policy.Terms `yaml:",inline"`
	Backends     []Backend `yaml:"backends"`
}

// Backend is an entry of backends.
type Backend struct {
	Name           string `yaml:"name"`
	Provider       `yaml:",inline"`
	OnAccessDenied string `yaml:"onAccessDenied,omitempty"`
	DecryptOnly    bool   `yaml:"decryptOnly,omitempty"`
	Retired        bool   `yaml:"retired,omitempty"`
	Legacy         *bool  `yaml:"legacy,omitempty"`
}

// EffectiveStateDir returns stateDir with its default filled in. It is "" if the file turns it off.
func (f *File) EffectiveStateDir() string {
	if f.StateDir == nil {
		return DefaultStateDir
	}
	return *f.StateDir
}

// Backends lists those of every keyring.
func (f *File) Backends() (all []Backend) {
	for _, k := range f.Keyrings {
		all = append(all, k.Backends...)
	}
	return all
}

// ReadFile parses the config file at path. It opens no backend.
func ReadFile(path string) (*File, error) {
	data, err := text.ReadRaw(path, maxFileSize)
	if err != nil {
		return nil, err
	}
	file, err := Parse(data, filepath.Dir(path))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return file, nil
}

// Parse reads a config whose relative paths start from dir.
func Parse(data []byte, dir string) (*File, error) {
	if len(data) > int(maxFileSize) {
		return nil, errors.New("the file is larger than 1 MiB, the limit for a config")
	}
	root, err := document(data)
	if err != nil {
		return nil, err
	}
	f := &File{dir: dir, lines: map[string]int{"": root.Line}, relative: map[string]string{}}
	d := decoder{dir: dir, lines: f.lines, relative: f.relative}
	err = d.decode(root, reflect.ValueOf(f).Elem(), "", "the file")
	// A later version's keys are unknown here, and that is not the real cause.
	if f.Version > 1 || (err == nil && f.Version != 1) {
		return nil, f.fault("version", errors.New("this release reads files that say version: 1"))
	}
	if err != nil {
		return nil, err
	}
	return f, nil
}

// document returns the root of the one document in data.
func document(data []byte) (*yaml.Node, error) {
	data, err := text.Decode(data)
	if err != nil {
		return nil, err
	}
	isControl := func(r rune) bool { return r < ' ' && r != '\t' && r != '\r' }
	for i, line := range bytes.Split(data, []byte("\n")) {
		if !utf8.Valid(line) || bytes.ContainsFunc(line, isControl) {
			return nil, atLine(i+1, "this is not UTF-8 text; save the file as UTF-8, without control characters")
		}
	}
	var root *yaml.Node
	stream := yaml.NewDecoder(bytes.NewReader(data))
	for {
		var doc yaml.Node
		err := stream.Decode(&doc)
		switch {
		case errors.Is(err, io.EOF) && root == nil:
			return nil, errors.New("the file is empty; it needs version: 1 and keyrings")
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, syntaxError(data, err)
		case len(doc.Content) == 0 || isNull(doc.Content[0]):
		case root != nil:
			return nil, at(doc.Content[0], "a second YAML document starts here; a config is one document")
		default:
			root = doc.Content[0]
		}
	}
}

func syntaxError(data []byte, err error) error {
	for i, line := range strings.Split(string(data), "\n") {
		if text := strings.TrimLeft(line, " "); strings.HasPrefix(text, "\t") && strings.TrimSpace(text) != "" {
			return atLine(i+1, "this line is indented with a tab, which YAML forbids; use spaces")
		}
		if strings.Contains(line, ":\u00a0") || strings.HasPrefix(line, "\u00a0") {
			return atLine(i+1, "this line has a no-break space, as text pasted from a web page may; use plain spaces")
		}
	}
	problem := strings.TrimPrefix(err.Error(), "yaml: ")
	if !strings.HasPrefix(problem, "line ") && !strings.Contains(problem, "anchor") {
		problem = "line 1: " + problem // The parser leaves the first line's number out.
	}
	return fmt.Errorf(`%s; check the indentation from there on, and quote values that start with @ or * or hold ": "`,
		problem)
}

// fault ties err to the line of path or, if that is absent, of its nearest parent.
func (f *File) fault(path string, err error) error {
	for f.lines[path] == 0 && path != "" {
		path = path[:max(0, strings.LastIndex(path, "."))]
	}
	return fmt.Errorf("line %d: %w", f.lines[path], err)
}
