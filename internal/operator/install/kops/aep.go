package kops

import (
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/mounts"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/aep"
	"github.com/kmsgateway/kms-gateway/policy"
)

// readAEP turns a container's flags into keyrings. It leaves in c the
// arguments and mounts that are still needed.
func (old *plugin) readAEP(pod corev1.Pod, c *corev1.Container) error {
	args := slices.Concat(c.Command, c.Args)
	for i, arg := range args {
		if strings.Contains(strings.ReplaceAll(arg, "$$", ""), "$(") {
			return fmt.Errorf("the argument %q refers to a variable; write its value out", arg)
		}
		args[i] = strings.ReplaceAll(arg, "$$", "$")
	}
	flags, err := aep.Parse(args, "")
	if err != nil {
		return err
	}
	for _, name := range flags.Dropped {
		old.Notef("--%s is dropped: the gateway probes by itself and answers at /healthz and /livez.", name)
	}
	file := &config.File{Version: 1}
	if flags.HealthPort != "" {
		file.HealthAddress = &flags.HealthPort
	}
	for _, s := range flags.Sockets {
		socket := onHost(pod, *c, s.Listen)
		old.sockets = append(old.sockets, socket)
		file.Keyrings = append(file.Keyrings, config.Keyring{
			Listen:   old.dir.reachable(socket),
			Terms:    policy.Terms{Format: policy.Direct, Settings: policy.Settings{RetryTokens: flags.RetryTokens}},
			Backends: []config.Backend{{Name: "aws", Provider: config.Provider{AWS: &s.AWS}}},
		})
	}
	c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool {
		holdsSocket := func(s aep.Socket) bool { return mounts.Within(s.Listen, m.MountPath) }
		return slices.ContainsFunc(flags.Sockets, holdsSocket)
	})
	c.Args = nil
	if flags.Debug {
		c.Args = []string{"--debug"}
	}
	return old.add(file)
}

// onHost translates a path in a container, through its deepest mount.
func onHost(pod corev1.Pod, c corev1.Container, name string) string {
	if volume, rest, ok := mounts.Find(pod.Spec, c, name); ok && volume.HostPath != nil {
		return path.Join(volume.HostPath.Path, rest)
	}
	return name
}
