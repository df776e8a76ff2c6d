package starter

import (
	"fmt"
	"os"

	"github.com/kmsgateway/kms-gateway/backends/escrow/private"
)

const escrowPurpose = "the private escrow key, which opens all data; move it offline, since no node needs it"

// Escrow is a new escrow key. Scripts read it as JSON.
type Escrow struct {
	Recipient string `json:"recipient"`
	Files     []File `json:"files"`
}

func newEscrowKey(path string) (string, File, error) {
	recipient, content, err := private.Generate()
	if err != nil {
		return "", File{}, err
	}
	defer clear(content)
	return recipient, File{path, escrowPurpose}, create(path, content, 0o600)
}

// WriteEscrowKey makes a key in a new file.
func WriteEscrowKey(path string) (Escrow, error) {
	recipient, file, err := newEscrowKey(path)
	return Escrow{recipient, []File{file}}, err
}

// WriteEscrowShares makes a key whose shares are in the new files path.1, path.2 and so on: all of them, or none.
func WriteEscrowShares(path string, count, threshold uint) (Escrow, error) {
	recipient, shares, err := private.GenerateShares(count, threshold)
	if err != nil {
		return Escrow{}, err
	}
	purpose := fmt.Sprintf("a share, of which %d open all data; give it to its holder, and delete it here", threshold)
	var files []File
	for i, share := range shares {
		name := fmt.Sprintf("%s.%d", path, i+1)
		if err := create(name, share, 0o600); err != nil {
			remove(files)
			return Escrow{}, err
		}
		clear(share)
		files = append(files, File{name, purpose})
	}
	return Escrow{recipient, files}, nil
}

// remove takes back new files, under which nothing is stored yet.
func remove(files []File) {
	for _, f := range files {
		_ = os.Remove(f.Path)
	}
}
