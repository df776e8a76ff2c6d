package config

import (
	"errors"

	"github.com/kmsgateway/kms-gateway/backends"
)

// Check makes the daemon's checks for a tool that only writes files. A type of
// backend that this build leaves out passes if its settings do, since the
// daemon may be another build.
func (f *File) Check() error {
	l, err := f.open(nil, Provider.orAbsent)
	if err == nil {
		l.CloseExcept()
	}
	return err
}

func (Provider) orAbsent(c choice) choice {
	open := c.open
	c.open = func() (backends.Backend, error) {
		b, err := open()
		if errors.Is(err, errors.ErrUnsupported) {
			return &absent{info: backends.Info{Type: c.key}}, nil
		}
		return b, err
	}
	return c
}

// absent holds a backend's place while the rest is checked, and is never called.
type absent struct {
	backends.Backend
	info backends.Info
}

func (a *absent) Info() backends.Info   { return a.info }
func (*absent) Holds(backends.Key) bool { return false }
func (*absent) Close() error            { return nil }
