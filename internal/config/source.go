package config

import (
	"fmt"
	"path/filepath"
)

// Reloadable reports whether there is a config file to read again.
func (f *Flags) Reloadable() bool { return f.file != "" }

// File returns the path of the config file, or "".
func (f *Flags) File() string { return f.file }

// Load returns what the flags, or the file that they name, say to serve.
// Backends of previous are shared where nothing changed.
func (f *Flags) Load(previous ...*Loaded) (*Loaded, error) {
	if f.file == "" {
		cfg, err := f.config()
		if err != nil {
			return nil, err
		}
		l := &Loaded{Config: cfg, Needs: Backend{Name: "aws", Provider: Provider{AWS: &f.aws}}.needs()}
		for _, k := range cfg.Keyrings {
			l.opened = append(l.opened, opened{backend: k.Backends[0].Backend})
		}
		return l, nil
	}
	// The file decides every matter but those of the whole process.
	name := f.firstGiven("config", "health-port", "healthz-path", "livez-path", "health-kms-version",
		"access-denied-grace")
	if name != "" {
		return nil, fmt.Errorf("--%s cannot be combined with --config; set it in the file", name)
	}
	file, err := ReadFile(f.file)
	if err != nil {
		return nil, err
	}
	l, err := file.Open(previous...)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.file, err)
	}
	l.File, _ = filepath.Abs(f.file) // It fails only with no working directory, where the file was not read.
	l.HealthzPath, l.LivezPath = f.healthzPath, f.livezPath
	if f.set.Changed("health-port") {
		l.HealthAddress = healthAddress(f.healthPort)
	}
	if f.set.Changed("access-denied-grace") {
		l.AccessDeniedGrace = f.grace
	}
	if err := l.Validate(); err != nil {
		l.CloseExcept(previous...)
		return nil, err
	}
	return l, nil
}
