package config

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends/local"
	"github.com/kmsgateway/kms-gateway/internal/text"
)

// NamedFile is a file that a backend reads, with the setting that names it.
type NamedFile struct{ Setting, Path string }

// NamedFiles lists the files that the backends read.
func (f *File) NamedFiles() []NamedFile { return namedFiles(f.Backends()) }

// NeededFiles is NamedFiles without those of retired backends.
func (f *File) NeededFiles() []NamedFile {
	return namedFiles(slices.DeleteFunc(f.Backends(), func(b Backend) bool { return b.Retired }))
}

// NeededFiles lists the files that the backends would need if the config file lay in dir.
func (f *Flags) NeededFiles(dir string) ([]NamedFile, error) {
	if f.file == "" {
		return namedFiles([]Backend{{Provider: Provider{Local: &local.Config{KeyFile: f.localKeyFile}}}}), nil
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
func namedFiles(all []Backend) (files []NamedFile) {
	walk(reflect.ValueOf(all), "", func(path string, v reflect.Value) {
		key := path[strings.LastIndex(path, ".")+1:]
		if strings.HasSuffix(key, "File") {
			files = append(files, NamedFile{key, filepath.Clean(v.String())})
		}
	})
	return files
}
