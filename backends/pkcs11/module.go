//go:build cgo

package pkcs11

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	p11 "github.com/miekg/pkcs11"

	"github.com/kmsgateway/kms-gateway/backends/internal/fail"
)

// restartPause spaces the restarts of a failing module.
const restartPause = 5 * time.Second

// process mirrors what PKCS#11 itself keeps for the whole process: whether a
// module is initialised, and who is logged in. Backends that know nothing of
// each other, as before and after a reload, must take turns at changing that,
// and must know which PINs the others have had refused.
var process registry //nolint:gochecknoglobals // See above.

type registry struct {
	mu      sync.Mutex
	modules []*module
}

// module is a shared library. It is never unloaded, as its threads may live on.
type module struct {
	path string
	file os.FileInfo
	// tokens is guarded by registry.mu.
	tokens map[string]*token

	// busy is held for reading by every call, and for writing by C_Finalize.
	// Nothing waits to write, or one hung call would hold up all the others.
	busy sync.RWMutex
	// stopped is guarded by busy.
	stopped time.Time

	// starting guards the rest among the readers of busy.
	starting sync.Mutex
	lib      *library
	ready    bool
	// parameters is what a module that is ready was initialised with.
	parameters string
	// owned says that we initialised the module, not a program that embeds us.
	owned bool
}

// token returns the one record of a token, by whichever path its module is named.
func (r *registry) token(moduleFile, label string) (*token, error) {
	// Without a slash, the loader would search for the name.
	path, err := filepath.Abs(moduleFile)
	if err != nil {
		return nil, err
	}
	file, err := os.Stat(path)
	if err == nil && !file.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file", path)
	}
	if err != nil {
		return nil, fail.During("load the module", err, "set moduleFile to the vendor's PKCS#11 library")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.IndexFunc(r.modules, func(m *module) bool { return m.path == path || os.SameFile(m.file, file) })
	if i < 0 {
		i = len(r.modules)
		r.modules = append(r.modules, &module{path: path, file: file, tokens: map[string]*token{}})
	}
	m := r.modules[i]
	if m.tokens[label] == nil {
		m.tokens[label] = &token{module: m, label: label, calls: make(chan struct{}, maxCalls)}
	}
	return m.tokens[label], nil
}

func (r *registry) tokensOf(m *module) []*token {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(m.tokens))
}

// start loads and initialises the module if need be. busy is held for reading.
func (m *module) start(parameters string) (*library, error) {
	m.starting.Lock()
	defer m.starting.Unlock()
	if m.lib == nil {
		m.lib = load(m.path)
		if m.lib == nil {
			return nil, fail.During("load the module", fmt.Errorf("%s does not load as a PKCS#11 library", m.path),
				"check with ldd that it is for this architecture and C library, and that all it needs is there")
		}
	}
	if !m.ready {
		err := m.lib.initialize(parameters)
		if err != nil && !is(err, p11.CKR_CRYPTOKI_ALREADY_INITIALIZED) {
			return nil, fail.During("C_Initialize", err,
				"check the module's own configuration, and that the gateway's user can read it; "+
					"NSS takes its configuration from moduleParameters")
		}
		m.ready, m.owned = true, m.owned || err == nil
		m.parameters = parameters
	}
	// To go on could wrap under a key in another database, which a restart would lose.
	if parameters != m.parameters {
		return nil, fail.During("C_Initialize", errOtherParameters,
			"give all backends of one module the same moduleParameters, and restart the gateway")
	}
	return m.lib, nil
}

// forget notes that something else in the process has finalised the module.
func (m *module) forget() {
	m.starting.Lock()
	defer m.starting.Unlock()
	m.ready = false
}

// stop finalises the module, so that the next call starts it afresh: many find a
// lost HSM again in no other way. It does nothing while a call is in the module,
// a backend has a working token in it, or the last stop is more recent than pause.
func (m *module) stop(pause time.Duration) {
	if !m.busy.TryLock() {
		return
	}
	defer m.busy.Unlock()
	tokens := process.tokensOf(m)
	serves := func(t *token) bool { return t.users.Load() > 0 && t.present.Load() }
	if !m.ready || !m.owned || time.Since(m.stopped) < pause || slices.ContainsFunc(tokens, serves) {
		return
	}
	_ = m.lib.Finalize() // If it fails, C_Initialize says that it is still initialised.
	m.ready, m.stopped = false, time.Now()
	for _, t := range tokens {
		t.anchor = 0
		t.slot.Store(nil)
	}
}
