package store

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/envelope"
)

const (
	keyringFile = "keyring"
	headersFile = "headers"
	// Each rescue has a file of its own, so that damage to another costs it nothing.
	rescuePrefix = "rescue-"
)

// State is one keyring's part of stateDir. It holds no secret.
type State struct{ folder }

// Keyring is what a keyring remembers beside headers.
type Keyring struct {
	// Since is when the headers began to be remembered.
	Since time.Time `json:"since"`
	// CacheID is in each file of keyCacheDir that may be used. Changing it voids
	// those that cannot be removed.
	CacheID string `json:"cacheId"`
	Own     *Own   `json:"own,omitempty"`
	Locks   []Lock `json:"locks,omitempty"`
	Epoch   Epoch  `json:"epoch,omitzero"`
	// Wrote is what this node last wrote under, in either format.
	Wrote *Wrote `json:"wrote,omitempty"`
	// Needed names the retired keys that data has needed.
	Needed []string `json:"needed,omitempty"`
	// Configs has the hashes of the config files that have been in force, the latest last.
	Configs []string `json:"configs,omitempty"`
	// Notes holds what backends have learnt, by the identity of their settings.
	Notes map[string][]byte `json:"notes,omitempty"`
	// Unlearned says that no API server is known to have started after Since.
	Unlearned bool `json:"unlearned,omitempty"`
}

// Wrote is a header or a specimen, with the identities of the backends that made it.
type Wrote struct {
	Known
	Writers []string `json:"writers"`
}

// Known is a row of the keyring's table. It has a Header or a Specimen.
type Known struct {
	Header   []byte    `json:"header,omitempty"`
	Specimen *Specimen `json:"specimen,omitempty"`
	// Guarded is unset in what release 41f5b21 wrote, which may have left the header with no backend.
	Guarded   bool      `json:"guarded,omitempty"`
	Peer      bool      `json:"peer,omitempty"`
	RetiredAt time.Time `json:"retiredAt,omitzero"`
	// Rescue is another header of the same KEK, under the keys that wrote when this one was disowned.
	Rescue    []byte    `json:"rescue,omitempty"`
	IdleSince time.Time `json:"idleSince,omitzero"`
}

// Specimen is one ciphertext that is no envelope, and the key that it is under.
type Specimen struct {
	Type        string            `json:"type"`
	Key         string            `json:"key"`
	V1          bool              `json:"v1,omitempty"`
	Ciphertext  []byte            `json:"ciphertext"`
	KeyID       string            `json:"keyId,omitempty"`
	Annotations map[string][]byte `json:"annotations,omitempty"`
}

// Epoch is one unbroken time under one key_id. A key_id can return, as after an
// outage or a roll-back, and an epoch's ID never does.
type Epoch struct {
	ID    string `json:"id"`
	KeyID string `json:"keyId"`
	// AliasOf is the key behind a key_id that is an alias.
	AliasOf string `json:"aliasOf,omitempty"`
}

// Under returns the epoch that goes on from e, given the present key_id and the key behind it, if they are known.
func (e Epoch) Under(keyID, aliasOf string) Epoch {
	if keyID == "" || (keyID == e.KeyID && (aliasOf == "" || aliasOf == e.AliasOf)) {
		return e
	}
	return Epoch{ID: rand.Text(), KeyID: keyID, AliasOf: aliasOf}
}

// NewKeyring returns the record of a keyring that remembers nothing yet.
func NewKeyring() Keyring { return Keyring{Since: time.Now(), CacheID: NewCacheID(), Unlearned: true} }

// NewCacheID returns a value for [Keyring.CacheID].
func NewCacheID() string { return rand.Text() }

// Own describes the KEK that this node writes under.
type Own struct {
	Header     []byte          `json:"header"`
	Generation uint64          `json:"generation"`
	Losses     uint64          `json:"losses"`
	Created    time.Time       `json:"created"`
	Period     envelope.Period `json:"period,omitzero"`
	// Reserved is the most messages that it may have sealed.
	Reserved uint64 `json:"reserved"`
	// Writers identifies the settings of the writing backends.
	Writers []string `json:"writers"`
}

// Lock is a confirmed refusal by a backend that locks the keyring.
type Lock struct {
	// Backend is its type and key.
	Backend string `json:"backend"`
	// Name and Settings tell it from a namesake. Release 41f5b21 wrote neither.
	Name        string `json:"name,omitempty"`
	Settings    string `json:"settings,omitempty"`
	KeyUnusable bool   `json:"keyUnusable"`
	Cause       string `json:"cause"`
}

// placedKeyring ties a record to the folder that it was written in.
type placedKeyring struct {
	Keyring
	Place string `json:"place"`
}

// headerRecord is a line of the headers file. The first has only the count of headers, so
// that a file which is cut short between two lines shows as damaged.
type headerRecord struct {
	Count int `json:"count,omitempty"`
	Known
}

// NewState returns the state of the keyring on socket. It touches no file.
func NewState(root, socket string) *State { return &State{newFolder(root, socket)} }

// Check says why the folder cannot be written, or that a file of it is gone.
func (s *State) Check() error {
	if err := s.checkWritable(); err != nil {
		return err
	}
	_, keyringErr := os.Stat(filepath.Join(s.path, keyringFile))
	_, headersErr := os.Stat(filepath.Join(s.path, headersFile))
	return errors.Join(keyringErr, headersErr)
}

// place differs in a copy of the folder, and in a clone of the whole disk.
func (s *State) place() string {
	host, _ := os.Hostname()
	info, err := os.Stat(s.path)
	if err != nil {
		return host
	}
	return fmt.Sprintf("%s:%d", host, statOf(info).Ino)
}

// ReadKeyring always returns a record that can be used. With an error, it is a
// new one, or of a clone only locks and alarms are kept. A missing file is no error.
func (s *State) ReadKeyring() (Keyring, error) {
	records, err := readRecords[placedKeyring](&s.folder, keyringFile)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return NewKeyring(), nil
	case err != nil:
		return NewKeyring(), err
	case records[0].Place != s.place():
		fresh := NewKeyring()
		fresh.Locks, fresh.Needed = records[0].Locks, records[0].Needed
		return fresh, fmt.Errorf("%s was copied from another node or directory, so this node makes a KEK of its own",
			s.path)
	}
	return records[0].Keyring, nil
}

// WriteKeyring stores k.
func (s *State) WriteKeyring(k Keyring) error {
	if err := s.Claim(); err != nil {
		return err
	}
	return writeRecords(&s.folder, keyringFile, placedKeyring{k, s.place()})
}

// RemoveKeyring is for when a record must not stand and cannot be replaced, as
// on a full disk.
func (s *State) RemoveKeyring() error {
	if !s.isClaimed() {
		return nil
	}
	return s.remove(keyringFile)
}

// ReadKnown returns the rows that it can read, the most recently used first, and an
// error unless that is all of them.
func (s *State) ReadKnown() (known []Known, err error) {
	records, err := readRecords[headerRecord](&s.folder, headersFile)
	for _, record := range records {
		if record.Specimen != nil || isHeader(record.Header) {
			known = append(known, record.Known)
		}
	}
	if err == nil && records[0].Count != countHeaders(known) {
		err = fmt.Errorf("%s %w", filepath.Join(s.path, headersFile), ErrDamaged)
	}
	return known, err
}

// WriteKnown stores rows, the most recently used first.
func (s *State) WriteKnown(known []Known) error {
	records := make([]headerRecord, 1+len(known))
	records[0].Count = countHeaders(known)
	for i, row := range known {
		records[1+i].Known = row
	}
	return writeRecords(&s.folder, headersFile, records...)
}

func isHeader(raw []byte) bool {
	_, err := envelope.ParseHeader(raw)
	return err == nil
}

func countHeaders(known []Known) (n int) {
	for _, row := range known {
		if row.Specimen == nil {
			n++
		}
	}
	return n
}

// ReadRescues returns the rows that have a Rescue. It leaves a file that it cannot read where it is.
func (s *State) ReadRescues() (rescues []Known, damage error) {
	files, _ := os.ReadDir(s.path) // ReadKeyring tells what is wrong with the folder.
	for _, file := range files {
		if !strings.HasPrefix(file.Name(), rescuePrefix) {
			continue
		}
		records, err := readRecords[Known](&s.folder, file.Name())
		if err != nil {
			damage = err
		} else if isHeader(records[0].Header) && isHeader(records[0].Rescue) {
			rescues = append(rescues, records[0])
		}
	}
	return rescues, damage
}

// WriteRescue stores a row that has a Rescue.
func (s *State) WriteRescue(row Known) error {
	return writeRecords(&s.folder, rescuePrefix+keyFile(string(row.Header)), row)
}

// RemoveRescue undoes WriteRescue.
func (s *State) RemoveRescue(header string) error {
	if err := s.Claim(); err != nil {
		return err
	}
	return s.remove(rescuePrefix + keyFile(header))
}
