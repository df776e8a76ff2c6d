package starter

import (
	"encoding/csv"
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/config"
)

// split reads a flag's value as one CSV record. Errors never quote it, since it
// may be a secret that was given by mistake.
func split(value string) ([]string, error) {
	reader := csv.NewReader(strings.NewReader(value))
	reader.LazyQuotes = true
	records, err := reader.ReadAll()
	if err != nil || len(records) != 1 || !utf8.ValidString(value) {
		return nil, errors.New("give one line of UTF-8: the key, then any settings as ,NAME=VALUE")
	}
	return records[0], nil
}

// backendNode makes an entry of backends from the key and its NAME=VALUE settings.
func backendNode(kind Kind, label string, words []string) (*yaml.Node, error) {
	entry := mapping()
	entryType := reflect.TypeFor[config.Backend]()
	words[0] = kind.Setting + "=" + words[0]
	for i, word := range words {
		name, value, ok := strings.Cut(word, "=")
		if !ok {
			return nil, fmt.Errorf(`part %d is not NAME=VALUE; put a part that holds a comma in "quotes"`, i+1)
		}
		// A setting is the type's, unless only the entry has one of that name.
		if field(field(entryType, kind.Type), name) != nil || field(entryType, name) == nil {
			name = kind.Type + "." + name
		}
		if err := set(entry, entryType, name, value); err != nil {
			return nil, err
		}
	}
	if child(entry, "name") == nil {
		entry.Content = append([]*yaml.Node{plain("name"), plain(label)}, entry.Content...)
	}
	return entry, nil
}

// set puts a value at a dotted name in n, which stands for a value of type t.
// A name that t lacks is put there too, for the loader to explain.
func set(n *yaml.Node, t reflect.Type, name, value string) error {
	if t.Kind() == reflect.Map {
		n.Content = append(n.Content, quoted(name), quoted(value))
		return nil
	}
	first, rest, dotted := strings.Cut(name, ".")
	inner := field(t, first)
	container := func(kind yaml.Kind) *yaml.Node {
		if c := child(n, first); c == nil || c.Kind != kind {
			n.Content = append(n.Content, plain(first), &yaml.Node{Kind: kind})
			return n.Content[len(n.Content)-1]
		}
		return child(n, first)
	}
	switch {
	case inner == nil:
		n.Content = append(n.Content, quoted(name), quoted(value))
	case inner.Kind() == reflect.Struct || inner.Kind() == reflect.Map:
		if !dotted {
			return fmt.Errorf("%s has parts; give each as %s.NAME=VALUE", first, first)
		}
		return set(container(yaml.MappingNode), inner, rest, value)
	case dotted:
		return fmt.Errorf("%s has no parts; give it as %s=VALUE", first, first)
	case inner.Kind() == reflect.Slice:
		list := container(yaml.SequenceNode)
		list.Content = append(list.Content, quoted(value))
	default:
		// The loader would start a relative path at the config's directory.
		if strings.HasSuffix(name, "File") && value != "" {
			var err error
			value, err = filepath.Abs(value)
			if err != nil {
				return err
			}
		}
		n.Content = append(n.Content, plain(name), quoted(value))
	}
	return nil
}

// field returns the type that a key of a struct holds, or nil.
func field(t reflect.Type, key string) reflect.Type {
	for name, f := range config.Keys(t) {
		if name == key {
			if f.Type.Kind() == reflect.Pointer {
				return f.Type.Elem()
			}
			return f.Type
		}
	}
	return nil
}

func child(n *yaml.Node, key string) *yaml.Node {
	for i := 0; i < len(n.Content); i += 2 {
		if n.Content[i].Value == key {
			return n.Content[i+1]
		}
	}
	return nil
}
