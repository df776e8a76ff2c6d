package audit

import (
	"time"

	"github.com/kmsgateway/kms-gateway/internal/operator/data/etcdread"
	"github.com/kmsgateway/kms-gateway/internal/operator/data/stored"
	"github.com/kmsgateway/kms-gateway/internal/operator/verdict"
)

// Report is the outcome of an audit. Scripts read it as JSON.
type Report struct {
	// Answer is the one to Question, and Reasons says why it is not yes.
	Answer   verdict.Answer `json:"answer"`
	Question string         `json:"question"`
	Reasons  []string       `json:"reasons"`
	// OK says that Answer is yes.
	OK      bool     `json:"ok"`
	Sources []Source `json:"sources"`
	// WithoutKeys has an entry for each key to do without.
	WithoutKeys []Match `json:"withoutKeys,omitempty"`
	// Notes say what the audit did not cover.
	Notes []string `json:"notes"`

	Verdict Verdict `json:"verdict"`
	// Proven, Assumed and NotChecked say in sentences what the verdict rests on.
	Proven     []string `json:"proven"`
	Assumed    []string `json:"assumed"`
	NotChecked []string `json:"notChecked"`
	// Time is when the audit began, and Version is the tool's.
	Time    time.Time `json:"time"`
	Version string    `json:"version"`
	// The hashes are those of the files that were given.
	ConfigHash           string `json:"configHash,omitempty"`
	EncryptionConfigHash string `json:"encryptionConfigHash,omitempty"`

	fault error
}

// Source is what one snapshot or cluster holds.
type Source struct {
	Name    string `json:"name"`
	Objects int    `json:"objects"`
	// Opened counts the encrypted objects that were decrypted as proof.
	Opened int `json:"opened"`
	// ShortOfSlots counts objects in the groups so marked.
	ShortOfSlots int `json:"shortOfSlots"`
	// InTheClear counts the plaintext objects that the EncryptionConfiguration would encrypt.
	// With no such file, it counts those of sensitive groups.
	InTheClear int `json:"inTheClear"`
	// OldPlaintext counts the old revisions in the clear of sensitive groups.
	OldPlaintext int     `json:"oldPlaintext"`
	Groups       []Group `json:"groups"`
	// Lost counts the objects that are unreadable, or would be without the keys.
	Lost int `json:"lost"`
	// LostObjects names them, up to a limit.
	LostObjects []stored.Problem `json:"lostObjects"`
	// DeadSlots lists keys whose slots did not open although a backend holds them.
	DeadSlots []DeadSlot `json:"deadSlots"`

	// KEKAges counts the envelopes, oldest first.
	KEKAges []KEKAge `json:"kekAges,omitempty"`
	ages    ages

	// SlotsChecked says that a config told how many slots to expect. Otherwise ShortOfSlots is a lower bound.
	SlotsChecked bool `json:"slotsChecked"`
	// Prefixes were covered. OtherPrefixes hold objects too, but a given prefix left them out.
	Prefixes      stored.Prefixes   `json:"prefixes"`
	OtherPrefixes stored.Prefixes   `json:"otherPrefixes,omitempty"`
	Evidence      etcdread.Evidence `json:"evidence"`
}

// Group counts the values of one resource that are protected alike.
type Group struct {
	Resource string          `json:"resource"`
	Provider stored.Provider `json:"provider"`
	// Name is the KMS provider's, or the key's under another provider.
	Name string `json:"name,omitempty"`
	// Format is envelope, direct, other (another plugin's) or damaged.
	Format string `json:"format,omitempty"`
	KeyID  string `json:"keyId,omitempty"`
	// Keys is empty if the values name no key.
	Keys         []Key `json:"keys"`
	Objects      int   `json:"objects"`
	OldRevisions int   `json:"oldRevisions"`
	// ShortOfSlots marks envelopes with fewer slots than the config writes or,
	// with no config, than other objects of the provider have.
	ShortOfSlots bool `json:"shortOfSlots"`

	// Sensitive marks Secrets, and each resource that is encrypted in the source or by the EncryptionConfiguration.
	Sensitive bool `json:"sensitive"`

	// tenant marks values outside the given prefix.
	tenant bool
	// readable counts the objects that were decrypted and are not lost.
	readable, lost int
	firstLost      stored.Problem
}

// Key is a key that protects a group.
type Key struct {
	// Label is TYPE:NAME, which --without-key accepts.
	Label   string `json:"label"`
	Version string `json:"version,omitempty"`
}

// DeadSlot counts the objects whose slot of one key did not open.
type DeadSlot struct {
	Key     string `json:"key"`
	Objects int    `json:"objects"`
	Reason  string `json:"reason"`
	// Writer names a backend that writes, should open the slot, and opens no other in its place.
	Writer string `json:"writer,omitempty"`
}

// Match says what a key to do without was taken to mean.
type Match struct {
	Key string `json:"key"`
	// Matches lists backends of the config and labels of stored keys.
	Matches []string `json:"matches"`
}

// Fault says why the report is not OK.
func (r *Report) Fault() error { return r.fault }
