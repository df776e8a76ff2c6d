package encryptionfile

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/text"
)

const maxSize = text.MiB

// File is an EncryptionConfiguration as written, with no defaults filled in.
type File struct {
	*apiv1.EncryptionConfiguration
	Path string
	Text []byte
	// Changed is when it was last written, or moved into place.
	Changed time.Time
}

// Read reads and parses a file.
func Read(path string) (*File, error) {
	data, err := text.ReadRaw(path, maxSize)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	c, err := Parse(data, path)
	if err != nil {
		return nil, err
	}
	return &File{c, path, data, time.Unix(stat.Ctim.Unix())}, nil
}

// Parse is Read for a text that errors call name. No error holds a key.
func Parse(data []byte, name string) (*apiv1.EncryptionConfiguration, error) {
	if len(data) > int(maxSize) {
		return nil, fmt.Errorf("%s is larger than %v, the limit for an EncryptionConfiguration", name, maxSize)
	}
	c := &apiv1.EncryptionConfiguration{}
	err := yaml.UnmarshalStrict(data, c)
	switch {
	case err != nil && (c.Kind == "" || strings.HasPrefix(c.Kind, "EncryptionConfig")):
		return nil, fmt.Errorf("%s is not an EncryptionConfiguration: %s", name, withoutKeys(err))
	case !strings.HasPrefix(c.Kind, "EncryptionConfig") || len(c.Resources) == 0:
		return nil, fmt.Errorf("%s is not an EncryptionConfiguration with resources; "+
			"give the file that the API server reads", name)
	}
	for i, r := range c.Resources {
		if len(r.Providers) == 0 || len(r.Resources) == 0 {
			return nil, fmt.Errorf("%s: resources[%d] needs resources and providers; "+
				"give the file that the API server reads", name, i)
		}
	}
	return c, nil
}

var (
	// The parser's own words have no digit or quote, and the shortest key has 24 characters.
	syntaxFault  = regexp.MustCompile(`line \d+(: ([a-z ,<>-]|'.'|key "[a-zA-Z]{1,20}")+$)?`)
	unknownField = regexp.MustCompile(`unknown field( "[a-zA-Z_-]{1,20}")?`)
)

// withoutKeys words a parser's error, which may quote any part of the file.
func withoutKeys(err error) string {
	message := err.Error()
	wrong, isWrongType := errors.AsType[*json.UnmarshalTypeError](err)
	// Only timeout decodes itself, as a string. From Go 1.27 on, such a field's error lacks its name.
	isTimeout := isWrongType &&
		(strings.HasSuffix(wrong.Field, "timeout") || wrong.Field == "" && wrong.Type.Kind() == reflect.String)
	switch {
	case strings.Contains(message, "duration"), isTimeout:
		return "kms.timeout needs a number with a unit, such as 3s"
	case isWrongType && wrong.Field != "":
		return fmt.Sprintf("%s has a value of the wrong type; check its indentation", wrong.Field)
	case unknownField.MatchString(message):
		return unknownField.FindString(message) + "; check its spelling and indentation"
	case syntaxFault.MatchString(message):
		return syntaxFault.FindString(message) + "; mend the YAML there, and indent with spaces"
	}
	return "it is not a YAML mapping; give the file that the API server reads"
}
