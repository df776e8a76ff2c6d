package plan

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/mounts"
)

// Directory is stateDir or keyCacheDir.
type Directory struct {
	// Setting is the key in the config, and Volume the name of the pod's volume.
	Setting, Volume string
	Path            string
	HoldsKeys       bool
}

// Directories lists those that the config sets.
func (p *Plan) Directories() (dirs []Directory) {
	if dir := p.Config.EffectiveStateDir(); dir != "" {
		dirs = append(dirs, Directory{"stateDir", Name + "-state", path.Clean(dir), false})
	}
	if dir := p.Config.KeyCacheDir; dir != "" {
		dirs = append(dirs, Directory{"keyCacheDir", Name + "-key-cache", path.Clean(dir), true})
	}
	return dirs
}

// addDirectories gives a config the directories that it lacks.
func (p *Plan) addDirectories(l Layout) error {
	envelope := slices.ContainsFunc(p.Config.Keyrings, func(k config.Keyring) bool { return k.Format != "direct" })
	if !envelope && p.KeyCache {
		return errors.New("--key-cache needs an envelope keyring: the direct format calls AWS each time, " +
			"and has no KEK to cache; remove the flag, or use the envelope format")
	}
	if p.Config.StateDir == nil {
		p.Config.StateDir = new(p.defaultStateDir(l))
		if p.EncryptionConfigFile != "" {
			p.Notef("The config gains stateDir. Once the gateway runs with it, restart each API server, " +
				"so that the gateway learns the stored KEKs.")
		}
	}
	if p.KeyCache {
		p.Config.KeyCacheDir = cmp.Or(p.Config.KeyCacheDir, config.UsualKeyCacheDir)
	}
	return nil
}

// defaultStateDir keeps clear of a sidecar's other volumes, which it shares or cannot write to.
func (p *Plan) defaultStateDir(l Layout) string {
	taken := p.sharedDirs()
	for _, name := range p.NamedFiles() {
		taken = append(taken, path.Dir(name))
	}
	if l.Hosted && slices.ContainsFunc(taken, func(dir string) bool { return covers(dir, config.DefaultStateDir) }) {
		return "/state/kms-gateway"
	}
	return config.DefaultStateDir
}

func (p *Plan) checkDirectories() error {
	for _, dir := range p.Directories() {
		if err := CheckPath(dir.Setting, dir.Path); err != nil {
			return err
		}
		if Crowded(dir.Path) || covers(dir.Path, ConfigPath) {
			return fmt.Errorf("%s %q holds other files, which the gateway could then change; "+
				"give it a directory of its own", dir.Setting, dir.Path)
		}
		for _, shared := range p.sharedDirs() {
			if dir.HoldsKeys && covers(shared, dir.Path) {
				return fmt.Errorf("keyCacheDir %q would show its keys to whatever mounts the socket's directory %q; "+
					"move the socket, or set keyCacheDir to a tmpfs outside it", dir.Path, shared)
			}
		}
	}
	return nil
}

// covers reports whether name is dir or is below it, on a host where /var/run is a link to /run.
func covers(dir, name string) bool {
	resolve := func(s string) string {
		if strings.HasPrefix(s+"/", "/var/run/") {
			return strings.TrimPrefix(s, "/var")
		}
		return s
	}
	dir, name = resolve(dir), resolve(name)
	return dir == name || mounts.Within(name, dir)
}
