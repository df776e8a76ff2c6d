package config

import "time"

const (
	// DefaultStateDir is stateDir, unless a config file says otherwise.
	DefaultStateDir = "/var/lib/kms-gateway"
	// UsualKeyCacheDir is where generated configs put keyCacheDir, which has no default.
	UsualKeyCacheDir = "/run/kms-gateway"
)

// EffectiveStateDir returns stateDir with its default filled in. It is "" if the file turns it off.
func (f *File) EffectiveStateDir() string {
	if f.StateDir == nil {
		return DefaultStateDir
	}
	return *f.StateDir
}

// UsualRotationPeriod is what a generated config has. It leaves a month for the data to follow before a KEK is 90 days
// old.
const UsualRotationPeriod = 60 * 24 * time.Hour
