//go:build cgo

package pkcs11

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	p11 "github.com/miekg/pkcs11"

	"github.com/kmsgateway/kms-gateway/backends"
)

const (
	// ckrAEADDecryptFailed is from PKCS#11 3.0, which the library predates.
	ckrAEADDecryptFailed p11.Error = 0x35

	unlockPIN = "have the security officer set the user's PIN anew"
)

var (
	errMalformed = errors.New("the module's result has the wrong size")
	errNoToken   = errors.New("no single token has the label")
	errNoKey     = errors.New("the token has no AES key of this label that permits it")

	errOtherParameters = errors.New("the module is already running with other moduleParameters")
)

func is(err error, codes ...p11.Error) bool {
	code, ok := errors.AsType[p11.Error](err)
	return ok && slices.Contains(codes, code)
}

// sessionLost reports a failure that a new session and login may mend at once.
func sessionLost(err error) bool {
	return is(err, p11.CKR_SESSION_HANDLE_INVALID, p11.CKR_SESSION_CLOSED, p11.CKR_USER_NOT_LOGGED_IN,
		p11.CKR_OBJECT_HANDLE_INVALID, p11.CKR_KEY_HANDLE_INVALID, p11.CKR_OPERATION_NOT_INITIALIZED)
}

func disconnected(err error) bool {
	return is(err, p11.CKR_DEVICE_ERROR, p11.CKR_DEVICE_REMOVED, p11.CKR_TOKEN_NOT_PRESENT,
		p11.CKR_TOKEN_NOT_RECOGNIZED, p11.CKR_SLOT_ID_INVALID, p11.CKR_CRYPTOKI_NOT_INITIALIZED)
}

// deviceLost reports a failure that a restart of the module may mend.
func deviceLost(err error) bool {
	return errors.Is(err, errNoToken) || disconnected(err) || sessionLost(err) || vague(err)
}

// vague reports a code that tells nothing. Modules, SoftHSM among them, use
// these for a wrong GCM tag as well as for their own troubles.
func vague(err error) bool {
	code, ok := errors.AsType[p11.Error](err)
	return ok && (code >= p11.CKR_VENDOR_DEFINED || code == p11.CKR_GENERAL_ERROR || code == p11.CKR_FUNCTION_FAILED)
}

// damaged reports a ciphertext that the key does not open.
func damaged(err error) bool {
	return errors.Is(err, errOtherPurpose) || is(err, p11.CKR_ENCRYPTED_DATA_INVALID, p11.CKR_ENCRYPTED_DATA_LEN_RANGE,
		p11.CKR_WRAPPED_KEY_INVALID, p11.CKR_WRAPPED_KEY_LEN_RANGE, ckrAEADDecryptFailed)
}

// mechanismRefused reports a module that lacks a mechanism, or lacks it as we call it.
func mechanismRefused(err error) bool {
	return is(err, p11.CKR_MECHANISM_INVALID, p11.CKR_MECHANISM_PARAM_INVALID)
}

// understood reports a code that has a meaning of its own here.
func understood(err error) bool { return meaning(err).Cure != "" || sessionLost(err) }

// meaning sorts a module's return code.
func meaning(err error) backends.Error {
	switch {
	case is(err, p11.CKR_PIN_LOCKED, p11.CKR_PIN_EXPIRED, p11.CKR_USER_PIN_NOT_INITIALIZED):
		return backends.Error{Kind: backends.Denied, BadCredentials: true, Cure: unlockPIN}
	case is(err, p11.CKR_KEY_FUNCTION_NOT_PERMITTED, p11.CKR_KEY_TYPE_INCONSISTENT, p11.CKR_KEY_SIZE_RANGE):
		return backends.Error{Kind: backends.KeyUnusable, Cure: "let the key encrypt and decrypt with the mechanism"}
	case mechanismRefused(err):
		return backends.Error{
			Kind: backends.KeyUnusable,
			Cure: "set a mechanism that the module and the key permit, " + aesGCM + " or " + aesKWP +
				"; for AWS CloudHSM, set ivFromModule",
		}
	case is(err, p11.CKR_SESSION_COUNT, p11.CKR_DEVICE_MEMORY):
		return backends.Error{
			Throttled: true,
			Cure:      fmt.Sprintf("leave the gateway room for %d sessions on the token", maxCalls+1),
		}
	case disconnected(err):
		return backends.Error{Cure: "check the HSM and the connection to it"}
	}
	return backends.Error{}
}

// codeOf returns the name of a module's return code, or else its number.
func codeOf(err error) string {
	code, _ := errors.AsType[p11.Error](err)
	if _, name, ok := strings.Cut(code.Error(), "CKR_"); ok && code != p11.CKR_VENDOR_DEFINED {
		return "CKR_" + name
	}
	return fmt.Sprintf("0x%X", uint(code))
}

// during names the function that failed, if one did.
func during(function string, err error) error {
	if err == nil {
		return nil
	}
	return &backends.Error{Action: function, Err: err}
}

// sorted completes the error of a call.
func (b *backend) sorted(action string, err error) error {
	e := *backends.AsError(err)
	if code, ok := errors.AsType[p11.Error](err); ok {
		known := meaning(code)
		e.Kind = known.Kind
		e.Throttled = known.Throttled
		e.BadCredentials = known.BadCredentials
		e.Cure = cmp.Or(e.Cure, known.Cure)
		e.Code, e.Err = codeOf(code), fmt.Errorf("the module returned 0x%X", uint(code))
	}
	e.Action, e.Key, e.Principal = cmp.Or(e.Action, action), b.cfg.Key, b.principal()
	return &e
}
