package cluster

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// Secrets must always be written through the gateway.
const Secrets = "secrets"

// Encryption is what an API server's EncryptionConfiguration says.
type Encryption struct {
	// Unknown says why the file is not known to be in force, and what to do.
	Unknown string    `json:"unknown,omitempty"`
	Hash    string    `json:"hash,omitempty"`
	Changed time.Time `json:"changed,omitzero"`
	Writers Writers   `json:"writers,omitempty"`
}

// Writers has the first provider of each name in the file, wildcards among them.
type Writers map[string]Writer

// Writer is a resource's first provider.
type Writer struct {
	// Kind is "identity", "aescbc", "aesgcm", "secretbox", "kms v1" or "kms v2".
	Kind string `json:"kind"`
	Name string `json:"name,omitempty"`
	// Ours says that it calls this gateway, and Reads that some provider of the resource does.
	Ours  bool `json:"ours,omitempty"`
	Reads bool `json:"reads,omitempty"`
}

// The kinds of Writer that matter to a rewrap.
const (
	Identity = "identity"
	KMSv1    = "kms v1"
	KMSv2    = "kms v2"
)

func (w Writer) String() string { return strings.TrimSpace(w.Kind + " " + w.Name) }

// Of returns a resource's writer. One that the file leaves out is not covered, and is stored in the clear.
func (w Writers) Of(resource string) (writer Writer, covered bool) {
	for _, name := range encryptionfile.NamesCovering(resource) {
		if writer, ok := w[name]; ok {
			return writer, true
		}
	}
	return Writer{Kind: Identity}, false
}

// Ours lists the names that are written through the gateway.
func (w Writers) Ours() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(w)), func(name string) bool { return !w[name].Ours })
}

// Covers reports whether names, which may be wildcards, include a resource.
func Covers(names []string, resource string) bool {
	return slices.ContainsFunc(encryptionfile.NamesCovering(resource), func(name string) bool {
		return slices.Contains(names, name)
	})
}
