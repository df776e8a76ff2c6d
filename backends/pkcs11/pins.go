//go:build cgo

package pkcs11

import (
	"crypto/sha256"
	"errors"
	"fmt"

	p11 "github.com/miekg/pkcs11"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
	"github.com/kmsgateway/kms-gateway/backends/internal/secretfile"
)

const (
	// failedLogin covers the flags by which a token shows a wrong PIN since the last right one.
	failedLogin = p11.CKF_USER_PIN_COUNT_LOW | p11.CKF_USER_PIN_FINAL_TRY | p11.CKF_USER_PIN_LOCKED
	logInByHand = "log in once with the right PIN and the vendor's tool, which resets the token's count"
)

type pinSum [sha256.Size]byte

// pins keeps a token from being locked. This process remembers the PINs that it
// had refused; of earlier processes, only the token's flags tell.
type pins struct {
	refused map[pinSum]backends.Error
	// inherited is what each PIN file held when it was first read.
	inherited map[string]pinSum
	// clean says that this process has seen the token with no failed login.
	clean bool
}

// try logs in with the PIN in file, unless that could bring the token nearer to locking.
func (p *pins) try(s session, slot uint, file string) error {
	pin, err := secretfile.Read(file)
	if err != nil {
		return fail.During("read the PIN", err, "put the user's PIN into pinFile, and let the gateway's user read it")
	}
	sum := pinSum(sha256.Sum256([]byte(pin)))
	if p.refused == nil {
		p.refused, p.inherited = map[pinSum]backends.Error{}, map[string]pinSum{}
	}
	if _, seen := p.inherited[file]; !seen {
		p.inherited[file] = sum
	}
	if refusal, ok := p.refused[sum]; ok {
		return &refusal
	}
	info, err := s.lib.GetTokenInfo(slot)
	if err != nil {
		return during("C_GetTokenInfo", err)
	}
	p.clean = p.clean || info.Flags&failedLogin == 0
	switch {
	case info.Flags&p11.CKF_USER_PIN_LOCKED != 0:
		return withheld("CKF_USER_PIN_LOCKED", "the user is locked out", unlockPIN)
	case info.Flags&p11.CKF_USER_PIN_FINAL_TRY != 0:
		return withheld("CKF_USER_PIN_FINAL_TRY", "one more wrong PIN would lock the token",
			"check "+file+", then "+logInByHand)
	case !p.clean && p.inherited[file] == sum:
		return withheld("CKF_USER_PIN_COUNT_LOW",
			"a login failed before this process started, perhaps with the same PIN",
			"correct "+file+" while the gateway runs or, if it is right, "+logInByHand)
	}

	err = s.lib.Login(s.handle, p11.CKU_USER, pin)
	if err == nil || is(err, p11.CKR_USER_ALREADY_LOGGED_IN) {
		p.clean = true
		return nil
	}
	info, infoErr := s.lib.GetTokenInfo(slot)
	counted := infoErr == nil && info.Flags&failedLogin != 0
	// Some modules report a wrong PIN with a code of their own.
	if !is(err, p11.CKR_PIN_INCORRECT, p11.CKR_PIN_INVALID, p11.CKR_PIN_LEN_RANGE) && (!counted || understood(err)) {
		return during("C_Login", err)
	}
	refusal := backends.Error{
		Kind: backends.Denied, BadCredentials: true, Action: "C_Login", Code: codeOf(err),
		Err: errors.New("the token refused the PIN, which is not tried again"), Cure: "put the right PIN into " + file,
	}
	if !counted {
		// A denial ends in an exit, and nothing would warn the next process.
		refusal.Kind = backends.KeyUnusable
		refusal.Cure += " before any restart, which would try it again"
	}
	p.refused[sum] = refusal
	return &refusal
}

func withheld(flag, reason, cure string) error {
	return &backends.Error{
		Kind: backends.Denied, BadCredentials: true, Action: "C_Login", Code: flag,
		Err: fmt.Errorf("the PIN was not tried: %s", reason), Cure: cure,
	}
}
