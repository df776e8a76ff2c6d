// Package backends defines what the gateway needs from a key service.
//
// A backend makes one attempt per call. Retries, failover, probing and
// circuit breaking are the gateway's.
package backends

import (
	"context"
	"time"
)

// MaxPlaintext is the most that is wrapped, in bytes.
const MaxPlaintext = 4096

// Backend wraps and unwraps small secrets under one configured key.
//
// Methods are safe for concurrent use, return promptly once their context is
// done, and neither keep nor change their arguments. Failures are reported as
// an [*Error] that holds no key material, plaintext or token.
type Backend interface {
	// Info describes the backend without calling it.
	Info() Info
	// Holds reports, without a call, whether Unwrap may be able to open what
	// was wrapped under key. It goes by the name: version and fingerprint may
	// differ from the present ones.
	Holds(key Key) bool
	// Wrap encrypts 1 to MaxPlaintext bytes under the current version of the key.
	Wrap(ctx context.Context, plaintext []byte) (Wrapped, error)
	// Unwrap reverses Wrap. Its input is untrusted: it must never choose an
	// endpoint, an account or a key that the configuration does not cover.
	Unwrap(ctx context.Context, wrapped Wrapped) (Unwrapped, error)
	// Refresh acquires credentials afresh from their source.
	Refresh(ctx context.Context) error
	// Close releases connections and stops background work.
	Close() error
}

// LegacyReader is a Backend that also reads what its vendor's usual KMS plugin
// stored.
type LegacyReader interface {
	// UnwrapLegacy returns the plaintext of another plugin's ciphertext.
	UnwrapLegacy(ctx context.Context, stored Stored) ([]byte, error)
}

// DirectWriter is a Backend that can write the direct format.
type DirectWriter interface {
	// DirectCiphertext returns what is stored for the result of a Wrap.
	DirectCiphertext(wrapped Wrapped) []byte
}

// Wide is a Backend that can also open data under keys that its settings do not name, as through an alias.
type Wide interface {
	// Names reports, without a call, whether the configured key is, or lately was, the one with that [Key.Name].
	Names(key string) bool
	// UnwrapAny is [LegacyReader.UnwrapLegacy], and also returns the name of the data's key.
	UnwrapAny(ctx context.Context, stored Stored) (plaintext []byte, key string, err error)
}

// UnwrapChecker is a Backend that can ask its service whether it may unwrap, with no ciphertext to show.
type UnwrapChecker interface {
	// CheckUnwrap returns the error that Unwrap would meet with a good ciphertext.
	CheckUnwrap(ctx context.Context) error
}

// NoteTaker is a Backend that learns things which it should still know after a restart.
type NoteTaker interface {
	// Notes returns them, without a call. They hold no secret, and change rarely.
	Notes() []byte
	// Recall takes the Notes of an earlier process, before any call.
	Recall(notes []byte)
}

// Versioned is a Backend whose service lets an operator withdraw old versions of its key.
type Versioned interface {
	// WarnOfVersions says, without a call, which versions must stay, or is "". It is given
	// its keys among the slots of the current KEK, and among those of all open KEKs.
	WarnOfVersions(current, known []Key) string
}

// TokenHolder is a Backend that may use a token which only someone else can renew.
type TokenHolder interface {
	// TokenIsEnding reports, without a call, whether that is overdue.
	TokenIsEnding() bool
}

// SessionHolder is a Backend that logs in, and should log out before the process ends.
type SessionHolder interface {
	// LogOut gives up the login. No call may follow.
	LogOut()
}

// Replicated is a Backend whose key is also served from other locations.
type Replicated interface {
	// Replicas returns the other locations in order of preference. Each opens
	// what any of them wrapped. Closing the Backend closes its replicas.
	Replicas() []Backend
}

// Identifier is a Backend that can ask its service who it is, for operators.
type Identifier interface {
	// Identify returns the principal's full name. Serving never depends on it.
	Identify(ctx context.Context) (string, error)
}

// Info describes a backend. It is shown to operators, so it holds no secret.
type Info struct {
	// Type names the kind of backend, such as "aws". It is stored with the
	// data and can never change.
	Type string
	// Key is the key as configured.
	Key string
	// Location tells replicas apart, for example by region.
	Location string
	// WrapOnly marks a backend that holds only a public key.
	WrapOnly bool
	// LegacyOnly marks a key that reads another plugin's data by a weak method.
	// It must hold no slots, under this or any other backend.
	LegacyOnly bool
	// Warning is what an operator is told at each start, if anything.
	Warning string
	// Cleartext says that Warning is of calls which cross a network without TLS.
	Cleartext bool
	// Principal is who the backend acts as, if known.
	Principal string
	// CredentialSource says where the credentials came from, if known.
	CredentialSource string
	// CredentialExpiry is zero if the credentials in use do not expire.
	CredentialExpiry time.Time
}

// Key identifies the key that wrapped something. It is stored with every
// object and feeds key_id, so it is short, equal on every node, and free of
// labels, addresses and credentials. All fields are valid UTF-8.
type Key struct {
	// Name is the provider's own name for the key.
	Name string
	// Context is a hash of the encryption context, if there is one.
	Context string
	// Fingerprint tells apart keys whose names are not globally unique.
	Fingerprint string
	// Version changes when the key material is rotated.
	Version string
}

// Wrapped is the result of Wrap.
type Wrapped struct {
	Key Key
	// Data is anything else that Unwrap needs.
	Data       []byte
	Ciphertext []byte
}

// Unwrapped is the result of Unwrap.
type Unwrapped struct {
	Plaintext []byte
	// Version is set by providers that reveal the key version only on
	// decryption. It then stands in for Key.Version.
	Version string
}

// Stored is what an API server stored, and sends in a Decrypt request.
type Stored struct {
	// V1 is set under KMS v1, which has neither KeyID nor Annotations.
	V1          bool
	Ciphertext  []byte
	KeyID       string
	Annotations map[string][]byte
}
