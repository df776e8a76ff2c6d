package config

import (
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v3"
)

// maxNodes stops a small file of nested aliases from taking for ever.
const maxNodes = 100_000

// decoder fills structs from YAML nodes. Unlike the library's own, it keeps
// each value's line, reads a value the same whether quoted or bare, and
// suggests the key that a misspelt one may have meant. The library also reads
// the whole number 010 as 8 and 1.5 as 1, and passes over a key with no value.
type decoder struct {
	// dir anchors relative paths in keys that end in "File" or "Dir".
	dir string
	// lines maps a path such as "keyrings.0.listen" to its line.
	lines map[string]int
	// relative maps the path of each key that holds a relative path to what was written.
	relative map[string]string
	nodes    int
}

func atLine(line int, problem string) error { return fmt.Errorf("line %d: %s", line, problem) }

func at(n *yaml.Node, problem string) error { return atLine(n.Line, problem) }

func (d *decoder) resolve(n *yaml.Node) (*yaml.Node, error) {
	d.nodes++
	if d.nodes > maxNodes {
		return nil, at(n, fmt.Sprintf("the file expands to more than %d values; check its anchors", maxNodes))
	}
	if n.Kind == yaml.AliasNode {
		return n.Alias, nil
	}
	return n, nil
}

func (d *decoder) decode(n *yaml.Node, v reflect.Value, path, key string) error {
	n, err := d.resolve(n)
	if err != nil {
		return err
	}
	if v.Kind() == reflect.Pointer {
		v.Set(reflect.New(v.Type().Elem()))
		v = v.Elem()
	}
	switch v.Kind() {
	case reflect.Struct:
		return d.decodeStruct(n, v, path, key)
	case reflect.Map:
		return d.decodeMap(n, v, key)
	case reflect.Slice:
		return d.decodeList(n, v, path, key)
	}
	text, err := scalar(n, key)
	if err != nil {
		return err
	}
	text = strings.TrimSpace(text)
	isPath := strings.HasSuffix(key, "File") || strings.HasSuffix(key, "Dir")
	if isPath && text != "" && !filepath.IsAbs(text) {
		d.relative[path] = text
		text = filepath.Join(d.dir, text)
	}
	if want := setScalar(v, text); want != "" {
		return at(n, fmt.Sprintf("%s must be %s, not %.40q", key, want, text))
	}
	return nil
}

func (d *decoder) decodeList(n *yaml.Node, v reflect.Value, path, key string) error {
	if n.Kind != yaml.SequenceNode && !isNull(n) {
		return at(n, key+` must be a list: start each entry with "- ", or write [a, b]`)
	}
	for i, item := range n.Content {
		itemPath := path + "." + strconv.Itoa(i)
		d.lines[itemPath] = item.Line
		v.Set(reflect.Append(v, reflect.Zero(v.Type().Elem())))
		if err := d.decode(item, v.Index(i), itemPath, "an entry of "+key); err != nil {
			return err
		}
	}
	return nil
}

// decodeMap reads text by text, and keeps it exactly, spaces included.
func (d *decoder) decodeMap(n *yaml.Node, v reflect.Value, key string) error {
	pairs, err := d.pairs(n, key, 0)
	if err != nil || len(pairs) == 0 {
		return err
	}
	m := map[string]string{}
	for _, p := range pairs {
		value, err := d.resolve(p.value)
		if err != nil {
			return err
		}
		m[p.key.Value], err = scalar(value, fmt.Sprintf("%.40q", p.key.Value))
		if err != nil {
			return err
		}
	}
	v.Set(reflect.ValueOf(m))
	return nil
}

func (d *decoder) decodeStruct(n *yaml.Node, v reflect.Value, path, key string) error {
	pairs, err := d.pairs(n, key, 0)
	if err != nil {
		return err
	}
	fields := maps.Collect(Keys(v.Type()))
	for _, p := range pairs {
		name := p.key.Value
		field, known := fields[name]
		if !known {
			if path == "" && strings.HasPrefix(name, "x-") {
				continue // A place to define anchors.
			}
			return at(p.key, unknownKey(name, key, slices.Sorted(maps.Keys(fields))))
		}
		fieldPath := strings.TrimPrefix(path+"."+name, ".")
		d.lines[fieldPath] = p.key.Line
		if err := d.decode(p.value, v.FieldByIndex(field.Index), fieldPath, name); err != nil {
			return err
		}
	}
	return nil
}

func unknownKey(name, parent string, known []string) string {
	name = name[:min(len(name), 64)]
	distance := func(k string) int { return levenshtein.ComputeDistance(strings.ToLower(name), strings.ToLower(k)) }
	nearest := slices.MinFunc(known, func(a, b string) int { return distance(a) - distance(b) })
	problem := fmt.Sprintf("unknown key %+q in %s; the nearest known key is %q", name, parent, nearest)
	if distance(nearest) > 2 {
		problem += " (check the indentation; known here: " + strings.Join(known, ", ") + ")"
	}
	return problem
}
