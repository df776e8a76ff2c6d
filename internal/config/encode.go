package config

import (
	"bytes"
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/text"
)

// Marshal returns the file as YAML that Parse reads.
func (f *File) Marshal() ([]byte, error) { return Format(encode(reflect.ValueOf(f))) }

// Format writes a config's nodes as text.
func Format(root *yaml.Node) ([]byte, error) {
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	err := cmp.Or(encoder.Encode(root), encoder.Close())
	return out.Bytes(), err
}

// encode leaves out unset fields, which the backends' own tags do not, and keeps each text on one line.
// The library's own encoder writes some text so that it does not read back, such as lines that start with a tab.
func encode(v reflect.Value) *yaml.Node {
	n := &yaml.Node{Kind: yaml.MappingNode}
	v = reflect.Indirect(v)
	switch v.Kind() {
	case reflect.Struct:
		for key, f := range Keys(v.Type()) {
			if field := v.FieldByIndex(f.Index); !field.IsZero() {
				n.Content = append(n.Content, encode(reflect.ValueOf(key)), encode(field))
			}
		}
	case reflect.Map:
		keys := v.MapKeys()
		slices.SortFunc(keys, func(a, b reflect.Value) int { return cmp.Compare(a.String(), b.String()) })
		for _, key := range keys {
			n.Content = append(n.Content, encode(key), encode(v.MapIndex(key)))
		}
	case reflect.Slice:
		n.Kind = yaml.SequenceNode
		for i := range v.Len() {
			n.Content = append(n.Content, encode(v.Index(i)))
		}
	case reflect.String:
		n.Kind, n.Tag, n.Value = yaml.ScalarNode, "!!str", v.String()
		if n.Value == "" || strings.ContainsFunc(n.Value, func(r rune) bool { return r < ' ' || r > '~' || r == '<' }) {
			n.Style = yaml.DoubleQuotedStyle
		}
	default:
		n.Kind, n.Value = yaml.ScalarNode, fmt.Sprint(v.Interface())
		if d, ok := reflect.TypeAssert[time.Duration](v); ok {
			n.Value = text.FormatDuration(d)
		}
	}
	return n
}
