package config

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends"
	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/policy"
)

// DefaultHealthAddress is that of a config file that names none.
const DefaultHealthAddress = "127.0.0.1:8083"

// Loaded is a checked configuration with its backends open.
type Loaded struct {
	gateway.Config
	ReloadOnChange bool
	// Needs lists the backends that seem to need a running cluster.
	Needs  []Need
	opened []opened
}

// opened is a backend with the settings that it was made from.
type opened struct {
	listen   string
	settings Provider
	backend  backends.Backend
}

// Backends yields each backend of the configs once. Any of those may be nil.
func Backends(all ...*Loaded) iter.Seq[backends.Backend] {
	set := map[backends.Backend]bool{}
	for _, o := range openedBy(all) {
		set[o.backend] = true
	}
	return maps.Keys(set)
}

func openedBy(all []*Loaded) (list []opened) {
	for _, l := range all {
		if l != nil {
			list = append(list, l.opened...)
		}
	}
	return list
}

// CloseExcept closes the backends that none of kept shares. l may be nil.
func (l *Loaded) CloseExcept(kept ...*Loaded) {
	shared := slices.Collect(Backends(kept...))
	for b := range Backends(l) {
		if !slices.Contains(shared, b) {
			_ = b.Close() // Nothing more can be done about a backend that is gone.
		}
	}
}

// open takes the backend from previous if its settings are unchanged, so that
// it keeps its credentials and connections through a reload.
func (l *Loaded) open(listen string, settings Provider, open opener, previous []*Loaded) (backends.Backend, error) {
	for _, o := range openedBy(previous) {
		if o.listen != listen || !reflect.DeepEqual(o.settings, settings) {
			continue
		}
		if !slices.ContainsFunc(l.opened, func(taken opened) bool { return taken.backend == o.backend }) {
			l.opened = append(l.opened, o)
			return o.backend, nil
		}
	}
	b, err := open()
	if err == nil {
		l.opened = append(l.opened, opened{listen, settings, b})
	}
	return b, err
}

// Open makes the file's backends, or shares those of previous, and checks the whole. It calls no backend.
func (f *File) Open(previous ...*Loaded) (*Loaded, error) {
	return f.open(previous, func(c choice) opener { return c.open })
}

// open is Open with each backend made by what adapt returns for it.
func (f *File) open(previous []*Loaded, adapt func(choice) opener) (*Loaded, error) {
	l := &Loaded{Config: gateway.Config{HealthAddress: DefaultHealthAddress, AccessDeniedGrace: defaultGrace}}
	l.Needs = f.Needs()
	l.StateDir, l.StateDirIsDefault, l.KeyCacheDir = f.EffectiveStateDir(), f.StateDir == nil, f.KeyCacheDir
	l.Hash, l.ReloadOnChange = f.Hash(), f.ReloadOnChange
	if f.HealthAddress != nil {
		l.HealthAddress = healthAddress(*f.HealthAddress)
	}
	if f.AccessDeniedGrace != nil {
		l.AccessDeniedGrace = *f.AccessDeniedGrace
	}
	if err := f.openKeyrings(l, previous, adapt); err != nil {
		l.CloseExcept(previous...)
		return nil, err
	}
	return l, nil
}

func (f *File) openKeyrings(l *Loaded, previous []*Loaded, adapt func(choice) opener) error {
	for i, k := range f.Keyrings {
		path := fmt.Sprintf("keyrings.%d", i)
		ring, err := f.keyring(path, k)
		if err != nil {
			return err
		}
		for j, b := range k.Backends {
			path := fmt.Sprintf("%s.backends.%d", path, j)
			member, c, err := b.member()
			if err != nil {
				return f.fault(path, err)
			}
			member.Backend, err = l.open(ring.Listen, b.Provider, adapt(c), previous)
			if err != nil {
				return f.fault(path+"."+c.key, err)
			}
			ring.Backends = append(ring.Backends, member)
		}
		l.Keyrings = append(l.Keyrings, ring)
	}
	if err, ok := errors.AsType[*gateway.FieldError](l.Validate()); ok {
		return f.fault(err.Field, err)
	}
	return nil
}

// member returns the part that the file assigns to a backend, and the way to make that backend.
func (b Backend) member() (policy.Member, choice, error) {
	member := policy.Member{
		Name:           b.Name,
		DecryptOnly:    b.DecryptOnly || b.Retired,
		Retired:        b.Retired,
		Legacy:         b.Legacy != nil && *b.Legacy,
		OnAccessDenied: policy.OnDenied(b.OnAccessDenied),
		SettingsID:     b.settingsID(),
	}
	c, err := b.chosen()
	if b.Retired {
		c.open = c.openUnread
	}
	if c.legacy != nil {
		member.Legacy, err = c.legacy.Legacy(b.Legacy)
	}
	return member, c, err
}

// keyring converts all but the backends.
func (f *File) keyring(path string, k Keyring) (gateway.Keyring, error) {
	ring := gateway.Keyring{
		Listen: k.Listen, Socket: gateway.Socket{Group: k.SocketGroup, AllowedUIDs: k.AllowedUIDs},
		Terms: k.Terms,
	}
	if k.Listen != "" && !filepath.IsAbs(k.Listen) && !strings.HasPrefix(k.Listen, "@") &&
		!strings.HasPrefix(k.Listen, "unix://") {
		ring.Listen = filepath.Join(f.dir, k.Listen)
	}
	// To the gateway a zero means the default, which is not what a written 0 asks for.
	for key, field := range Keys(reflect.TypeOf(k.Terms)) {
		value, path := reflect.ValueOf(k.Terms).FieldByIndex(field.Index), path+"."+key
		if f.lines[path] != 0 && value.CanInt() && value.Int() <= 0 {
			return ring, f.fault(path, errors.New(key+" must be above 0; remove it for the default"))
		}
	}
	if k.SocketMode != "" {
		var err error
		ring.Socket.Mode, err = parseMode(k.SocketMode)
		if err != nil {
			return ring, f.fault(path+".socketMode", fmt.Errorf("socketMode %w", err))
		}
	}
	return ring, nil
}
