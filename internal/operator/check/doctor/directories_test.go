package doctor

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/gateway"
	"github.com/kmsgateway/kms-gateway/policy"
)

func TestDirectoriesAreSetAndMounted(t *testing.T) {
	t.Parallel()
	plugin := &container{
		corev1.Container{VolumeMounts: []corev1.VolumeMount{
			{Name: "empty", MountPath: "/empty"}, {Name: "config", MountPath: "/config", ReadOnly: true},
		}},
		&corev1.PodSpec{Volumes: []corev1.Volume{
			{Name: "empty", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}},
		}},
	}
	for _, c := range []struct {
		format                          policy.Format
		file, state, keys, faults, word string
	}{
		{policy.Direct, "", "", "", "", ""},
		{policy.Direct, "file", "", "", "warn directory", `stateDir is ""`},
		{"", "file", "", "", "warn directory", `stateDir is ""`},
		{"", "", "", "", "warn directory", "stateDir needs a config file"},
		{"", "file", "/empty/state", "/empty/keys", "", "mounts /empty/keys writable"},
		{"", "file", "/empty", "", "warn directory", "top of an emptyDir"},
		{"", "file", "/config/state", "", "warn directory", "no writable volume"},
		{"", "file", "/empty/state", "/run/keys", "warn directory", "keyCacheDir no writable volume"},
	} {
		files := cluster{plugin: plugin, gateway: &gateway.Config{
			File: c.file, StateDir: c.state, KeyCacheDir: c.keys,
			Keyrings: []gateway.Keyring{{Terms: policy.Terms{Format: c.format}}},
		}}
		wantFaults(t, files.check(), c.faults, c.word)
	}
}
