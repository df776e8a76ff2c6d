package plan

import (
	"cmp"
	"encoding/json"
	"fmt"

	"sigs.k8s.io/yaml"
)

// File is one generated file.
type File struct {
	// Name has no directory.
	Name string
	// Purpose says in one line where the file goes.
	Purpose string
	Data    []byte
	// Secret marks a file that holds keys. It is only ever written with mode 0600.
	Secret bool
}

// Output is a target's files in the order of their use, and advice to show beside them.
type Output struct {
	Files []File
	Notes []string
	// Set names the outputs that replace each other in a directory.
	Set string
	// Implied are not written: they are inside Files, or another tool makes them from Files.
	Implied []File
}

// JSON serialises a value, indented. Unlike YAML, it cannot fail on text, numbers or parsed JSON.
func JSON[T any](value T) []byte {
	data, _ := json.MarshalIndent(value, "", "  ")
	return append(data, '\n')
}

// YAMLFile makes a file of a value.
func YAMLFile[T any](name, purpose string, value T) (File, error) {
	data, err := yaml.Marshal(value)
	return File{Name: name, Purpose: purpose, Data: data}, err
}

// Draft collects an output, and the first error in making it.
type Draft struct {
	Output
	Err error
}

// Add appends a file.
func (d *Draft) Add(f File, err error) {
	d.Files = append(d.Files, f)
	d.Err = cmp.Or(d.Err, err)
}

// Notef appends a note.
func (d *Draft) Notef(format string, args ...any) {
	d.Notes = append(d.Notes, fmt.Sprintf(format, args...))
}
