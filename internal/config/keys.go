package config

import (
	"iter"
	"reflect"
	"strings"
)

// Keys yields each key that a struct of the config takes, with its field, in the order of the fields.
func Keys(t reflect.Type) iter.Seq2[string, reflect.StructField] {
	return func(yield func(string, reflect.StructField) bool) {
		for _, f := range reflect.VisibleFields(t) {
			key, _, _ := strings.Cut(f.Tag.Get("yaml"), ",")
			if key != "" && key != "-" && !yield(key, f) {
				return
			}
		}
	}
}
