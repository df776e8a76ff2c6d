package config

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/text"
)

// NamedFile is a file that a backend reads, with the setting that names it.
type NamedFile struct{ Setting, Path string }

// NamedFiles lists the files that the backends read.
func (f *File) NamedFiles() []NamedFile { return namedFiles(reflect.ValueOf(f.Keyrings), "") }

// NeededFiles is NamedFiles without those of retired backends.
func (f *File) NeededFiles() (files []NamedFile) {
	for _, k := range f.Keyrings {
		for _, b := range k.Backends {
			if !b.Retired {
				files = append(files, namedFiles(reflect.ValueOf(b), "")...)
			}
		}
	}
	return files
}

// NeededFiles lists the files that the backends would need if the config file lay in dir.
func (f *Flags) NeededFiles(dir string) ([]NamedFile, error) {
	if f.file == "" {
		return namedFiles(reflect.ValueOf(f.localKeyFile), "keyFile"), nil
	}
	info, err := os.Stat(f.file)
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New(f.file + " is not a regular file, and cannot be read again")
	}
	data, err := text.ReadRaw(f.file, maxFileSize)
	if err != nil {
		return nil, err
	}
	file, err := Parse(data, dir)
	if err != nil {
		return nil, err
	}
	return file.NeededFiles(), nil
}

// namedFiles follows the decoder's rule: a key that ends in "File" is a path.
func namedFiles(v reflect.Value, key string) (files []NamedFile) {
	v = reflect.Indirect(v)
	switch v.Kind() {
	case reflect.Struct:
		for key, field := range Keys(v.Type()) {
			files = append(files, namedFiles(v.FieldByIndex(field.Index), key)...)
		}
	case reflect.Slice:
		for i := range v.Len() {
			files = append(files, namedFiles(v.Index(i), key)...)
		}
	case reflect.String:
		if strings.HasSuffix(key, "File") && v.String() != "" {
			files = append(files, NamedFile{key, filepath.Clean(v.String())})
		}
	}
	return files
}
