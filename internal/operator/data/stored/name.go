package stored

import (
	"fmt"
	"strings"
)

// Prefix is the API server's --etcd-prefix.
type Prefix string

// DefaultPrefix is where an API server keeps objects unless told otherwise.
const DefaultPrefix Prefix = "/registry"

// OtherResource stands for encrypted values outside the prefix, and for records
// too damaged to have a key.
const OtherResource = "(other)"

// Name returns the resource of an etcd key, and the object's name as
// RESOURCE/NAMESPACE/NAME or RESOURCE/NAME. For a key outside the prefix it
// returns no resource, and the key itself.
func (p Prefix) Name(key string) (resource, object string) {
	path, ok := strings.CutPrefix(key, p.folder())
	if !ok {
		return "", key
	}
	resource, rest, _ := strings.Cut(path, "/")
	second, below, _ := strings.Cut(rest, "/")
	switch {
	case strings.Contains(resource, "."):
		resource, rest = second+"."+resource, below
	case resource == "services" && second == "specs":
		rest = below
	case resource == "services" && second == "endpoints":
		resource, rest = second, below
	case resource == "minions":
		resource = "nodes"
	case resource == "controllers":
		resource = "replicationcontrollers"
	case resource == "ingress":
		resource = "ingresses"
	}
	return resource, resource + "/" + rest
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
