// Package cluster holds what the agents and the rewrapper keep in Kubernetes,
// and the rule that says whether a cluster is converged. docs/reference/commands.md has the rule.
package cluster

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

// Version is that of each Report and Record. A later release may add fields under it.
const Version = 1

// Report is what an agent says of its node. Nothing in it is secret, or trusted
// by a gateway.
type Report struct {
	Version int `json:"version"`
	// Node is the host name of the operating system. Where another running server's report has that
	// name, it has a suffix, and Host is the bare name.
	Node string `json:"node"`
	Host string `json:"host,omitempty"`
	// Agent tells one run of an agent from another.
	Agent string `json:"agent,omitempty"`
	// InPod says that the API server never comes back under this name.
	InPod bool      `json:"inPod,omitempty"`
	At    time.Time `json:"at"`
	// ValidSeconds is how long after At the report is fresh.
	ValidSeconds int `json:"validSeconds"`

	Gateway Gateway `json:"gateway"`
	Server  Server  `json:"server"`
	Peers   Peers   `json:"peers"`
}

// Gateway is the state of a node's keyring.
type Gateway struct {
	// Release is empty if the gateway does not answer.
	Release    string `json:"release"`
	ConfigHash string `json:"configHash"`
	Phase      string `json:"phase"`
	// Trouble says what is wrong with it, or with its backends.
	Trouble         string   `json:"trouble,omitempty"`
	KeyID           string   `json:"keyId"`
	Epoch           string   `json:"epoch"`
	Slots           int      `json:"slots"`
	ConfiguredSlots int      `json:"configuredSlots"`
	Unreadable      []string `json:"unreadable,omitempty"`
	// Alarms is absent from the report of an agent that knows none.
	Alarms []Alarm `json:"alarms,omitempty"`
	// Header is that of the current KEK, and SeedHeader that of the latest KMS v2
	// Encrypt. Neither is set in the direct format.
	Header     []byte `json:"header,omitempty"`
	SeedHeader []byte `json:"seedHeader,omitempty"`
	// AliasOf is the key behind an alias in the direct format, whose key_id does not follow it.
	// SeedKey is then the key of the latest KMS v2 Encrypt.
	AliasOf string `json:"aliasOf,omitempty"`
	SeedKey string `json:"seedKey,omitempty"`
}

// Alarm is a fault that lets a gateway serve, and needs an operator.
type Alarm struct {
	Kind string `json:"kind"`
	// Message has the cause and the cure.
	Message string `json:"message"`
}

// Server is how a node's API server uses its gateway.
type Server struct {
	// API is "v1" or "v2". It is empty while the API server does not poll.
	API      string    `json:"api"`
	PolledAt time.Time `json:"polledAt,omitzero"`
	// HasKeyID says that it writes under the gateway's key_id, as far as that shows.
	HasKeyID bool `json:"hasKeyId"`
	// EncryptError is the outcome of the latest Encrypt.
	EncryptError    string `json:"encryptError,omitempty"`
	EncryptFailures uint64 `json:"encryptFailures"`
	// MetricsError says why its /metrics could not be read.
	MetricsError string `json:"metricsError,omitempty"`
	// Hash and Started tell which running server those were of, and SeenAt when.
	Hash    string    `json:"hash,omitempty"`
	Started float64   `json:"started,omitempty"`
	SeenAt  time.Time `json:"seenAt,omitzero"`
	// Unready is its answer to /readyz, unless that passed.
	Unready string `json:"unready,omitempty"`
	// Down says that nothing listens at its address.
	Down       bool       `json:"down,omitempty"`
	Encryption Encryption `json:"encryption,omitzero"`
	// Bypasses maps resources to a provider, not the gateway's, that may write them.
	// A server that does not count by resource has the resource "".
	Bypasses map[string]string `json:"bypasses,omitempty"`
}

// Contradictions lists the keys of Bypasses that the file says the gateway writes.
func (s Server) Contradictions() []string {
	writers := s.Encryption.Writers
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.Bypasses)), func(resource string) bool {
		writer, _ := writers.Of(resource)
		allOurs := len(writers) > 0 && len(writers.Ours()) == len(writers)
		isOurs := writer.Ours || (resource == "" && allOurs)
		return !isOurs || s.Encryption.Unknown != ""
	})
}

// Epoch changes whenever the node may have written under other keys, or through another provider.
func (r Report) Epoch() string { return r.Gateway.Epoch + r.Server.Encryption.epoch() }

func (e Encryption) epoch() string { return fmt.Sprintf(" %.23s %d", e.Hash, e.Changed.UnixMilli()) }

// Peers is what became of other nodes' headers on this one, by HeaderID.
type Peers struct {
	Opened []string          `json:"opened,omitempty"`
	Failed map[string]string `json:"failed,omitempty"`
	// Error says why the other reports could not be read.
	Error string `json:"error,omitempty"`
}

// HeaderID is short for a header.
func HeaderID(header []byte) string {
	sum := sha256.Sum256(header)
	return fmt.Sprintf("%x", sum[:16])
}

// headersInUse returns the headers under which the node may write now. A seed of
// a former key_id is not among them: the API server is about to replace it.
func (g Gateway) headersInUse() (headers [][]byte) {
	if len(g.Header) > 0 {
		headers = append(headers, g.Header)
	}
	if seed, err := envelope.ParseHeader(g.SeedHeader); err == nil && seed.KeyID == g.KeyID {
		headers = append(headers, g.SeedHeader)
	}
	return headers
}

// maxValidity bounds what a report may claim for itself.
const maxValidity = 5 * time.Minute

// IsFresh allows the node's clock to be as far ahead as behind.
func (r Report) IsFresh(now time.Time) bool { return now.Sub(r.At).Abs() <= r.validity() }

func (r Report) validity() time.Duration {
	return min(time.Duration(r.ValidSeconds)*time.Second, maxValidity)
}

// Keyring changes when what the gateway can open may have.
func (g Gateway) Keyring() string {
	return fmt.Sprint(g.ConfigHash, g.Epoch, g.Phase == "locked", HeaderID(g.Header))
}

// Named returns r under the name that it is to be stored under, given the stored reports. Its Node is the
// host name. It gives way to a fresh report of another running server, so that both are seen.
func (r Report) Named(stored []Report) Report {
	isRival := func(other Report) bool {
		same := other.Agent == r.Agent || other.Agent == "" || other.Server.Started == r.Server.Started
		return other.Node == r.Node && other.IsFresh(r.At) && !same
	}
	if slices.ContainsFunc(stored, isRival) {
		r.Host, r.Node = r.Node, r.Node+"."+r.Agent
	}
	return r
}
