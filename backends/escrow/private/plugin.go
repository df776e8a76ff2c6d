package private

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"sync"

	"filippo.io/age"
	"filippo.io/age/plugin"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/backends/escrow"
	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

const pluginPrefix = "AGE-PLUGIN-"

// ErrOtherKey is a plugin's word that a slot is not for its key.
var ErrOtherKey = errors.New("the slot is for another escrow key")

// pluginKey asks an age plugin. The protocol does not tell its public half, so it is offered every escrow slot.
type pluginKey struct {
	// turn keeps to one call at a time, since a call may ask a person for a PIN or a touch.
	turn     sync.Mutex
	identity *plugin.Identity
	program  string
}

func parsePlugin(text string, tell func(string)) (Key, error) {
	printf := func(format string, args ...any) { tell(fmt.Sprintf(format, args...)) }
	identity, err := plugin.NewIdentity(text, plugin.NewTerminalUI(printf, printf))
	if err != nil { // It may quote the identity.
		return nil, errors.New("the plugin identity is damaged; give the file as the plugin wrote it")
	}
	key := &pluginKey{identity: identity, program: "age-plugin-" + identity.Name()}
	if _, err := exec.LookPath(key.program); err != nil {
		return nil, fmt.Errorf("it needs the program %s; install that in a folder of $PATH", key.program)
	}
	return key, nil
}

func (*pluginKey) Recipient() string             { return "" }
func (k *pluginKey) Info() backends.Info         { return backends.Info{Type: escrow.Type, Key: k.program} }
func (*pluginKey) Holds(backends.Key) bool       { return true }
func (*pluginKey) Refresh(context.Context) error { return nil }
func (*pluginKey) Close() error                  { return nil }

func (*pluginKey) Wrap(context.Context, []byte) (backends.Wrapped, error) {
	return backends.Wrapped{}, fail.BadRequest("a plugin identity only opens slots", "")
}

func (k *pluginKey) Unwrap(ctx context.Context, wrapped backends.Wrapped) (backends.Unwrapped, error) {
	k.turn.Lock()
	defer k.turn.Unlock()
	if err := ctx.Err(); err != nil {
		return backends.Unwrapped{}, &backends.Error{Err: err}
	}
	out, err := decrypt(wrapped, k.identity)
	switch {
	case err == nil:
		return out, nil
	case errors.Is(err, age.ErrIncorrectIdentity):
		return out, &backends.Error{Kind: backends.BadRequest, Err: ErrOtherKey}
	}
	return out, fail.BadRequest(strings.ReplaceAll(err.Error(), k.identity.String(), "(the identity)"), "")
}
