// Package admin calls a running gateway's admin service.
package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/kmsgateway/kms-gateway/internal/adminpb"
	"github.com/kmsgateway/kms-gateway/internal/kmsclient"
)

// Status is a keyring's state. Scripts read it as JSON; admin.proto explains
// the fields.
type Status struct {
	Version          string    `json:"version"`
	Listen           string    `json:"listen"`
	Format           string    `json:"format"`
	KeyID            string    `json:"keyId"`
	Error            string    `json:"error,omitempty"`
	Locked           bool      `json:"locked"`
	Slots            int       `json:"slots"`
	ConfiguredSlots  int       `json:"configuredSlots"`
	LeaseLeftSeconds int64     `json:"leaseLeftSeconds"`
	CachedKeys       int       `json:"cachedKeys"`
	Backends         []Backend `json:"backends"`
	// Phase is empty if the gateway is of a release that has none.
	Phase          string       `json:"phase"`
	Pending        string       `json:"pending,omitempty"`
	KnownKeys      int          `json:"knownKeys"`
	Unreadable     []Unreadable `json:"unreadable,omitempty"`
	Directories    []Directory  `json:"directories,omitempty"`
	RemembersSince time.Time    `json:"remembersSince,omitzero"`
	ConfigHash     string       `json:"configHash,omitempty"`
	Epoch          string       `json:"epoch,omitempty"`
	// These two are for the agent.
	Header  []byte  `json:"-"`
	Callers Callers `json:"-"`
}

// Callers is what the KMS API has been asked since the gateway started.
type Callers struct {
	StatusTime, V1Time     time.Time
	SeedHeader             []byte
	SeedKeyID              string
	EncryptError           string
	Seeds, EncryptFailures uint64
}

// Directory is the state of stateDir or keyCacheDir.
type Directory struct {
	Setting string `json:"setting"`
	Path    string `json:"path"`
	Problem string `json:"problem,omitempty"`
	Damage  string `json:"damage,omitempty"`
}

// Unreadable is a key under which well-formed data has failed to open.
type Unreadable struct {
	Key      string    `json:"key"`
	Kind     string    `json:"kind"`
	Cause    string    `json:"cause"`
	Count    uint64    `json:"count"`
	LastTime time.Time `json:"lastTime"`
}

// Stranded is a known key that a config file leaves with no backend.
type Stranded struct {
	Listen   string `json:"listen"`
	Key      string `json:"key"`
	KEKs     int    `json:"keks"`
	Cause    string `json:"cause"`
	Unproven bool   `json:"unproven"`
}

// Backend is one location of a backend.
type Backend struct {
	Name             string    `json:"name"`
	Type             string    `json:"type"`
	Key              string    `json:"key"`
	Location         string    `json:"location,omitempty"`
	DecryptOnly      bool      `json:"decryptOnly"`
	HasSlot          bool      `json:"hasSlot"`
	Health           string    `json:"health"`
	Breaker          string    `json:"breaker"`
	Principal        string    `json:"principal,omitempty"`
	CredentialExpiry time.Time `json:"credentialExpiry,omitzero"`
	LastError        string    `json:"lastError,omitempty"`
	LastErrorTime    time.Time `json:"lastErrorTime,omitzero"`
}

// Fault says why the keyring cannot serve or is short of slots, or is nil.
func (s Status) Fault() error {
	switch {
	case s.Error != "":
		return fmt.Errorf("the gateway on %s cannot serve: %s", s.Listen, s.Error)
	case s.Slots < s.ConfiguredSlots:
		return fmt.Errorf("the gateway on %s writes under %d of %d slots; mend the backend that has none",
			s.Listen, s.Slots, s.ConfiguredSlots)
	}
	return nil
}

// GetStatus describes the keyring behind socket.
func GetStatus(ctx context.Context, socket string) (Status, error) {
	var reply *adminpb.GetStatusResponse
	err := call(ctx, socket, func(c adminpb.AdminServiceClient) (err error) {
		reply, err = c.GetStatus(ctx, &adminpb.GetStatusRequest{})
		return err
	})
	if err != nil {
		return Status{}, err
	}
	s := Status{
		Version: reply.GetVersion(), Listen: reply.GetListen(), Format: reply.GetFormat(), KeyID: reply.GetKeyId(),
		Error: reply.GetError(), Locked: reply.GetLocked(), Phase: reply.GetPhase(), Pending: reply.GetPending(),
		Slots: int(reply.GetSlots()), ConfiguredSlots: int(reply.GetConfiguredSlots()),
		LeaseLeftSeconds: reply.GetLeaseLeft().GetSeconds(),
		CachedKeys:       int(reply.GetCachedKeys()), KnownKeys: int(reply.GetKnownKeys()),
	}
	s.RemembersSince = asTime(reply.GetRemembersSince())
	s.ConfigHash, s.Epoch, s.Header = reply.GetConfigHash(), reply.GetEpoch(), reply.GetHeader()
	callers := reply.GetCallers()
	s.Callers = Callers{
		StatusTime: asTime(callers.GetStatusTime()), V1Time: asTime(callers.GetV1Time()),
		SeedHeader: callers.GetSeedHeader(), SeedKeyID: callers.GetSeedKeyId(), Seeds: callers.GetSeeds(),
		EncryptError: callers.GetEncryptError(), EncryptFailures: callers.GetEncryptFailures(),
	}
	for _, d := range reply.GetDirectories() {
		s.Directories = append(s.Directories, Directory{d.GetSetting(), d.GetPath(), d.GetProblem(), d.GetDamage()})
	}
	for _, u := range reply.GetUnreadable() {
		s.Unreadable = append(s.Unreadable, Unreadable{
			Key: u.GetKey(), Kind: u.GetKind(), Cause: u.GetCause(), Count: u.GetCount(),
			LastTime: asTime(u.GetLastTime()),
		})
	}
	for _, b := range reply.GetBackends() {
		s.Backends = append(s.Backends, Backend{
			Name: b.GetName(), Type: b.GetType(), Key: b.GetKey(), Location: b.GetLocation(),
			DecryptOnly: b.GetDecryptOnly(), HasSlot: b.GetHasSlot(), Health: b.GetHealth(), Breaker: b.GetBreaker(),
			Principal: b.GetPrincipal(), CredentialExpiry: asTime(b.GetCredentialExpiry()),
			LastError: b.GetLastError(), LastErrorTime: asTime(b.GetLastErrorTime()),
		})
	}
	return s, nil
}

// Reload has the gateway behind socket read its config file again. A dry run changes nothing.
func Reload(ctx context.Context, socket string, dryRun bool) (stranded []Stranded, err error) {
	err = call(ctx, socket, func(c adminpb.AdminServiceClient) error {
		if dryRun {
			reply, err := c.TryReload(ctx, &adminpb.TryReloadRequest{})
			stranded = asStranded(reply.GetStranded())
			return err
		}
		reply, err := c.Reload(ctx, &adminpb.ReloadRequest{})
		stranded = asStranded(reply.GetStranded())
		return err
	})
	return stranded, err
}

// OpenPeerHeader has the gateway behind socket open and remember another node's KEK.
func OpenPeerHeader(ctx context.Context, socket string, header []byte) error {
	var refusal error
	err := call(ctx, socket, func(c adminpb.AdminServiceClient) error {
		_, err := c.OpenPeerHeader(ctx, &adminpb.OpenPeerHeaderRequest{Header: header})
		if err != nil && status.Code(err) != codes.Unimplemented {
			refusal = errors.New(status.Convert(err).Message())
		}
		return err
	})
	return cmp.Or(refusal, err)
}

func asStranded(keys []*adminpb.StrandedKey) []Stranded {
	all := []Stranded{}
	for _, k := range keys {
		all = append(all, Stranded{k.GetListen(), k.GetKey(), int(k.GetKeks()), k.GetCause(), k.GetUnproven()})
	}
	return all
}

func call(ctx context.Context, socket string, run func(adminpb.AdminServiceClient) error) error {
	if err := kmsclient.Reach(ctx, socket); err != nil {
		return err
	}
	conn, err := kmsclient.Dial(socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	switch s := status.Convert(run(adminpb.NewAdminServiceClient(conn))); s.Code() {
	case codes.OK:
		return nil
	case codes.Unimplemented:
		return fmt.Errorf(`the plugin on %s is not kms-gateway, or is too old a release for this; `+
			`"kms-gatewayctl check" works with any plugin`, socket)
	case codes.FailedPrecondition:
		return fmt.Errorf("refused, and the old configuration goes on: %s", s.Message())
	default:
		return fmt.Errorf("%s did not answer (%s); read the gateway's log, "+
			"and check that this user is among its allowed uids", socket, s.Message())
	}
}

func asTime(t *timestamppb.Timestamp) time.Time {
	if t == nil {
		return time.Time{}
	}
	return t.AsTime()
}
