package config

import (
	"crypto/sha256"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// Hash identifies what the file says, however it is written and wherever it lies: relative
// paths count as written. Keys that are not set are left out, so a later release agrees.
func (f *File) Hash() string {
	var settings []string
	walk(reflect.ValueOf(f), "", func(path string, v reflect.Value) {
		value := "{}" // An empty map can choose something, as managedIdentity does.
		if v.Kind() != reflect.Struct {
			value = strconv.Quote(f.asWritten(path, fmt.Sprint(v)))
		}
		settings = append(settings, path+"="+value)
	})
	slices.Sort(settings)
	return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(strings.Join(settings, "\n"))))
}

// asWritten takes the file's directory off a path that was relative.
func (f *File) asWritten(path, value string) string {
	written, relative := f.relative[path]
	if relative && filepath.Join(f.dir, written) == value {
		return written
	}
	return value
}
