package config

import (
	"iter"
	"reflect"
	"strconv"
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

// walk visits each struct and each single value that is set in v, with a path such as "keyrings.0.listen".
func walk(v reflect.Value, path string, visit func(path string, v reflect.Value)) {
	switch v.Kind() {
	case reflect.Pointer:
		walk(v.Elem(), path, visit)
	case reflect.Struct:
		visit(path, v)
		for key, declared := range Keys(v.Type()) {
			if field := v.FieldByIndex(declared.Index); !field.IsZero() {
				walk(field, strings.TrimPrefix(path+"."+key, "."), visit)
			}
		}
	case reflect.Slice:
		for i := range v.Len() {
			walk(v.Index(i), path+"."+strconv.Itoa(i), visit)
		}
	case reflect.Map:
		for key, value := range v.Seq2() {
			walk(value, path+"."+strconv.Quote(key.String()), visit)
		}
	default:
		visit(path, v)
	}
}
