//go:build cgo

package pkcs11

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	p11 "github.com/miekg/pkcs11"

	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

// maxCalls bounds a token's calls in flight, and so the threads that it can hang.
const maxCalls = 4

// token is shared by all the backends that name it, and outlives them.
type token struct {
	module *module
	label  string
	calls  chan struct{}
	users  atomic.Int64
	// present says that the last call reached the token.
	present atomic.Bool
	// slot is where the token was last seen.
	slot atomic.Pointer[uint]

	// login guards the rest among the readers of module.busy.
	login sync.Mutex
	// anchor is an idle session: a login ends with the token's last session.
	anchor p11.SessionHandle
	pins   pins
}

// session serves one call, so no call inherits another's broken state.
type session struct {
	lib    *library
	handle p11.SessionHandle
}

// use runs work in a new session, and in a second one if the first is lost.
func (t *token) use(cfg Config, work func(session) error) error {
	err := t.attempt(cfg, work)
	if errors.Is(err, errOtherParameters) {
		return err // This says nothing of the token.
	}
	if is(err, p11.CKR_CRYPTOKI_NOT_INITIALIZED) || sessionLost(err) {
		err = t.attempt(cfg, work)
	}
	gone := err != nil && deviceLost(err)
	t.present.Store(!gone)
	if gone {
		t.module.stop(restartPause)
	}
	return err
}

func (t *token) attempt(cfg Config, work func(session) error) (err error) {
	t.module.busy.RLock()
	defer t.module.busy.RUnlock()
	lib, err := t.module.start(cfg.ModuleParameters)
	if err != nil {
		return err
	}
	defer func() {
		if is(err, p11.CKR_CRYPTOKI_NOT_INITIALIZED) {
			t.module.forget()
		}
	}()
	slot, err := t.find(lib)
	if err != nil {
		return err
	}
	s, err := openSession(lib, slot)
	if err != nil {
		return err
	}
	defer s.close()
	err = s.loggedIn()
	if is(err, p11.CKR_USER_NOT_LOGGED_IN) {
		err = t.logIn(s, slot, cfg.PINFile)
	}
	if err != nil {
		return err
	}
	return work(s)
}

// find returns the token's slot, whose number may change whenever it is plugged in.
func (t *token) find(lib *library) (uint, error) {
	if slot := t.slot.Load(); slot != nil {
		if label, err := labelOf(lib, *slot); err == nil && label == t.label {
			return *slot, nil
		}
	}
	slots, err := lib.GetSlotList(true)
	if err != nil {
		return 0, during("C_GetSlotList", err)
	}
	var found []uint
	var others []string
	for _, slot := range slots {
		// A slot that fails may well be another token's.
		if label, _ := labelOf(lib, slot); label == t.label {
			found = append(found, slot)
		} else if label != "" {
			others = append(others, label)
		}
	}
	switch len(found) {
	case 0:
		return 0, fail.During("C_GetSlotList", fmt.Errorf("%w; the module shows %q", errNoToken, others),
			"connect the HSM, or correct token")
	case 1:
		t.slot.Store(&found[0])
		return found[0], nil
	}
	return 0, fail.During("C_GetSlotList", fmt.Errorf("%w; %d share it", errNoToken, len(found)),
		"give each token a label of its own")
}

func labelOf(lib *library, slot uint) (string, error) {
	info, err := lib.GetTokenInfo(slot)
	if err != nil {
		return "", err
	}
	// Some modules pad with zeros, against the standard.
	return strings.TrimRight(info.Label, " \x00"), nil
}

func (t *token) logIn(s session, slot uint, pinFile string) error {
	t.login.Lock()
	defer t.login.Unlock()
	if err := s.loggedIn(); !is(err, p11.CKR_USER_NOT_LOGGED_IN) {
		return err
	}
	// The number of a lost session may since have gone to another.
	info, err := s.lib.GetSessionInfo(t.anchor)
	if err != nil || info.SlotID != slot || t.anchor == s.handle {
		anchor, err := openSession(s.lib, slot)
		if err != nil {
			return err
		}
		t.anchor = anchor.handle
	}
	return t.pins.try(s, slot, pinFile)
}

// release ends the login, and stops the module, as far as no backend needs them.
func (t *token) release() {
	t.module.busy.RLock()
	t.login.Lock()
	if t.users.Load() == 0 && t.anchor != 0 {
		session{t.module.lib, t.anchor}.close()
		t.anchor = 0
	}
	t.login.Unlock()
	t.module.busy.RUnlock()
	t.module.stop(0)
}

func openSession(lib *library, slot uint) (session, error) {
	handle, err := lib.OpenSession(slot, p11.CKF_SERIAL_SESSION)
	if is(err, p11.CKR_FUNCTION_FAILED) {
		// This is how AWS CloudHSM refuses a read-only session.
		handle, err = lib.OpenSession(slot, p11.CKF_SERIAL_SESSION|p11.CKF_RW_SESSION)
	}
	return session{lib, handle}, during("C_OpenSession", err)
}

// close ignores failure, which means that the session is gone already.
func (s session) close() { _ = s.lib.CloseSession(s.handle) }

// loggedIn returns CKR_USER_NOT_LOGGED_IN unless the user is.
func (s session) loggedIn() error {
	info, err := s.lib.GetSessionInfo(s.handle)
	if err == nil && info.State != p11.CKS_RO_USER_FUNCTIONS && info.State != p11.CKS_RW_USER_FUNCTIONS {
		err = p11.Error(p11.CKR_USER_NOT_LOGGED_IN)
	}
	return during("C_GetSessionInfo", err)
}
