package plan

import (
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

// YAML serialises a value by its json tags.
func YAML[T any](value T) ([]byte, error) { return yaml.Marshal(value) }

// JSON serialises a value, indented.
func JSON[T any](value T) ([]byte, error) {
	data, err := json.MarshalIndent(value, "", "  ")
	return append(data, '\n'), err
}

// YAMLFile makes a file of a value.
func YAMLFile[T any](name, purpose string, value T) (File, error) {
	data, err := YAML(value)
	return File{Name: name, Purpose: purpose, Data: data}, err
}

// JSONFile makes a file of a value.
func JSONFile[T any](name, purpose string, value T) (File, error) {
	data, err := JSON(value)
	return File{Name: name, Purpose: purpose, Data: data}, err
}

func (p *Plan) notef(format string, args ...any) {
	p.Notes = append(p.Notes, fmt.Sprintf(format, args...))
}
