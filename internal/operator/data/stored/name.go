package stored

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/resources"
)

// Prefix is the API server's --etcd-prefix.
type Prefix string

// DefaultPrefix is where an API server keeps objects unless told otherwise.
const DefaultPrefix Prefix = "/registry"

// OtherResource stands for encrypted values outside the prefix, and for records
// too damaged to have a key.
const OtherResource = "(other)"

// IsBookkeeping knows the API server's own records, which no API creates and no provider encrypts.
func IsBookkeeping(resource string) bool {
	return resource == "masterleases" || resource == "peerserverleases" || resource == "ranges"
}

// Name returns the resource of an etcd key, as an EncryptionConfiguration names it, and the object's name as
// RESOURCE/NAMESPACE/NAME or RESOURCE/NAME. For a key outside the prefix it
// returns no resource, and the key itself.
func (p Prefix) Name(key string) (resource, object string) {
	inside, ok := strings.CutPrefix(key, p.folder())
	if !ok {
		return "", key
	}
	resource, rest, _ := strings.Cut(inside, "/")
	second, below, _ := strings.Cut(rest, "/")
	switch {
	case strings.Contains(resource, "."):
		resource, rest = second+"."+resource, below
	case resource == "services" && (second == "specs" || second == "endpoints"):
		resource, rest = builtInName(resource+"/"+second), below
	default:
		resource = builtInName(resource)
	}
	return resource, resource + "/" + rest
}

// builtInName returns dir itself if it is no built-in resource's.
func builtInName(dir string) string {
	name, _ := resources.OfStorageDir(dir)
	return cmp.Or(name, dir)
}

// Means reports whether given is the name of an object, with or without the group of a built-in resource.
func Means(given, object string) bool {
	same := func(given, part string) bool {
		return given == part || strings.Contains(part, ".") && builtInName(given) == part
	}
	return path.Base(given) == path.Base(object) &&
		slices.EqualFunc(strings.Split(given, "/"), strings.Split(object, "/"), same)
}

// NoObjects is the error for a source that has nothing under the prefix.
func (p Prefix) NoObjects(source string) error {
	return fmt.Errorf("%s holds no Kubernetes object under %s; "+
		"check that it is the cluster's etcd, and give the API server's --etcd-prefix", source, p)
}

// Problem says what is wrong with an object. Scripts read it as JSON.
type Problem struct {
	Object string `json:"object"`
	Reason string `json:"reason"`
}
