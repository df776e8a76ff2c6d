// Package stages judges a change of keys that reaches the nodes by a roll. A new node remembers nothing, so its gateway
// cannot refuse such a change itself, and for a while it runs beside nodes that have the present config.
package stages

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
	"github.com/kmsgateway/kms-gateway/policy"
)

// Stage is a place in the life of a key.
type Stage int

// A key goes forward one stage at a time, and back by any number.
const (
	Writing Stage = iota
	DecryptOnly
	Retired
	Gone
)

func (s Stage) String() string { return [...]string{"writing", "decryptOnly", "retired", "absent"}[s] }

// Move is a key's change of stage. A key that is added comes from Gone.
type Move struct {
	Backend  string
	From, To Stage
}

// Check returns the moves from present to next. It refuses them if a stage is skipped, or if a node with either
// config could not read what a node with the other writes. A keyring may go only if its socket is among unused.
func Check(present, next *config.File, unused []string) (moves []Move, err error) {
	for _, was := range present.Keyrings {
		socket := encryptionfile.SocketOf(was.Listen)
		i := slices.IndexFunc(next.Keyrings, func(k config.Keyring) bool {
			return encryptionfile.SocketOf(k.Listen) == socket
		})
		if i < 0 && slices.Contains(unused, socket) {
			continue
		} else if i < 0 {
			return nil, fmt.Errorf("it would strand the data of the keyring at %q; keep that keyring until "+
				"--encryption-config no longer names its socket", socket)
		}
		more, err := checkKeyring(was, next.Keyrings[i])
		if err != nil {
			return nil, fmt.Errorf("the keyring at %q: %w", socket, err)
		}
		moves = append(moves, more...)
	}
	return moves, nil
}

func checkKeyring(present, next config.Keyring) (moves []Move, err error) {
	for _, b := range readers(present) {
		from, to := stageIn(present, b), stageIn(next, b)
		if to > from+1 {
			return nil, fmt.Errorf("the key of the backend %q (%s) would go from %s to %s, which would strand its "+
				"data; keep it with the same settings, as %s", b.Name, keyOf(b), from, to, from+1)
		}
		if from != to {
			moves = append(moves, Move{b.Name, from, to})
		}
	}
	for _, b := range readers(next) {
		if stageIn(present, b) == Gone {
			moves = append(moves, Move{b.Name, Gone, stageOf(b)})
		}
	}
	switch {
	case !Reads(next, present):
		return nil, fmt.Errorf("it would strand the data in the %s format; remove legacy: false", policy.Direct)
	case !Reads(present, next):
		return nil, fmt.Errorf("the nodes that are not yet replaced could not read what the new ones write; first "+
			"roll out the new key beside the present one: as a second writing backend or, in the %s format, "+
			"as decryptOnly and without legacy: false", policy.Direct)
	}
	return moves, nil
}

// Reads reports whether one keyring opens what another writes.
func Reads(reader, writer config.Keyring) bool {
	for _, w := range readers(writer) {
		for _, r := range readers(reader) {
			knowsFormat := writer.Format != policy.Direct || r.Legacy == nil || *r.Legacy
			if stageOf(w) == Writing && keyOf(w) == keyOf(r) && knowsFormat {
				return true
			}
		}
	}
	return false
}

// readers leaves out escrow, which opens nothing on a node.
func readers(k config.Keyring) []config.Backend {
	return slices.DeleteFunc(slices.Clone(k.Backends), func(b config.Backend) bool { return b.Escrow != nil })
}

// stageIn returns the earliest stage in which k has the key of b.
func stageIn(k config.Keyring, b config.Backend) Stage {
	stage := Gone
	for _, other := range readers(k) {
		if keyOf(other) == keyOf(b) {
			stage = min(stage, stageOf(other))
		}
	}
	return stage
}

func stageOf(b config.Backend) Stage {
	switch {
	case b.Retired:
		return Retired
	case b.DecryptOnly:
		return DecryptOnly
	}
	return Writing
}

// keyOf has the settings that choose a key. A backend's name and credentials do not.
func keyOf(b config.Backend) string {
	switch {
	case b.AWS != nil:
		key := "aws " + b.AWS.Key
		if b.AWS.Region != "" && !strings.HasPrefix(b.AWS.Key, "arn:") {
			key += " in " + b.AWS.Region
		}
		if len(b.AWS.EncryptionContext) > 0 {
			key += fmt.Sprintf(" with the encryption context %q", b.AWS.EncryptionContext)
		}
		return key
	case b.Vault != nil:
		key := path.Join(b.Vault.Namespace, cmp.Or(b.Vault.Mount, "transit"), b.Vault.Key)
		return "vault " + key + " at " + strings.TrimRight(b.Vault.Address, "/")
	case b.GCP != nil:
		return "gcp " + b.GCP.Key
	case b.Azure != nil:
		return "azure " + b.Azure.Key
	case b.PKCS11 != nil:
		return "pkcs11 " + b.PKCS11.Key + " in " + b.PKCS11.Token
	case b.Plugin != nil:
		return "plugin " + b.Plugin.Key
	case b.Local != nil:
		return "local " + b.Local.KeyFile
	}
	return ""
}
