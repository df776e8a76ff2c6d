package config

import (
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/text"
)

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

// scalar returns a value as it was typed, so that 010 and 1e3 stay text.
func scalar(n *yaml.Node, key string) (string, error) {
	switch {
	case n.Kind != yaml.ScalarNode:
		return "", at(n, key+" takes one value, not a list or a map")
	case isNull(n):
		return "", at(n, key+" has no value; give one (in quotes, to mean empty text or null) or remove the key")
	case !strings.HasPrefix(n.Tag, "!!") || n.Tag == "!!binary":
		return "", at(n, key+" has a YAML tag, which is not supported; remove it or quote the value")
	case n.Style == 0 && strings.IndexAny(n.Value, "“”‘’„«\u00a0") == 0:
		return "", at(n, key+` starts with a typographic quote or space; use a plain " or space`)
	}
	return n.Value, nil
}

// setScalar returns what the value should have been, or "" if it is fine.
func setScalar(v reflect.Value, value string) (want string) {
	switch {
	case v.Type() == reflect.TypeFor[time.Duration]():
		d, err := text.ParseDuration(value)
		v.SetInt(int64(d))
		if err != nil {
			return "a duration with a unit of ms, s, m, h or d, such as 90s or 60d"
		}
	case v.CanInt():
		i, err := strconv.ParseInt(value, 10, v.Type().Bits())
		v.SetInt(i)
		if err != nil {
			return "a whole number"
		}
	case v.CanUint():
		u, err := strconv.ParseUint(value, 10, v.Type().Bits())
		v.SetUint(u)
		if err != nil {
			return "a whole number from 0 up"
		}
	case v.Kind() == reflect.Bool:
		i := slices.Index([]string{"true", "yes", "on", "false", "no", "off"}, strings.ToLower(value))
		v.SetBool(i < 3)
		if i < 0 {
			return "true or false"
		}
	default:
		v.SetString(value)
	}
	return ""
}
