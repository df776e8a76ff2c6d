package kops

import (
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"

	"github.com/kmsgateway/kms-gateway/backends/awskms"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/mounts"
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
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	keys := set.StringSlice("key", nil, "")
	listen := set.StringSlice("listen", []string{"/var/run/kmsplugin/socket.sock"}, "")
	contexts := set.StringArray("encryption-context", nil, "")
	region := set.String("region", "", "")
	endpoint := set.String("kms-endpoint", "", "")
	source := set.String("source-arn", "", "")
	tokens := set.Int("retry-token-capacity", 0, "")
	qps := set.Int("qps-limit", 0, "")
	burst := set.Int("burst-limit", 0, "")
	health, debug := set.String("health-port", "", ""), set.Bool("debug", false, "")
	dropped := []string{"healthz-path", "livez-path", "health-kms-version"}
	for _, name := range dropped {
		set.String(name, "", "")
	}
	if err := set.Parse(config.Normalize(set, args)); err != nil {
		return fmt.Errorf("%w; only the flags of %s can be carried over, so remove it and use --config", err, aepName)
	}
	if set.NArg() > 1 || len(*keys) != len(*listen) {
		return errors.New("its command must be the program alone, with one --key for each --listen; write it so")
	}
	for _, name := range dropped {
		if set.Changed(name) {
			old.notes = append(old.notes, fmt.Sprintf(
				"--%s is dropped: the gateway probes by itself and answers at /healthz and /livez.", name))
		}
	}
	file := &config.File{Version: 1}
	if *health != "" {
		file.HealthAddress = health
	}
	if *tokens <= 0 && *qps > 0 {
		*tokens = (*qps + *burst) * policy.Settings{}.WithDefaults().RetryCost
	}
	for i, key := range *keys {
		aws := &awskms.Config{Key: key, Region: *region, Endpoint: *endpoint, SourceARN: *source}
		if i < len(*contexts) {
			var err error
			aws.EncryptionContext, err = config.ParseContext((*contexts)[i])
			if err != nil {
				return err
			}
		}
		socket := onHost(pod, *c, (*listen)[i])
		old.sockets = append(old.sockets, socket)
		file.Keyrings = append(file.Keyrings, config.Keyring{
			Listen:   old.dir.reachable(socket),
			Terms:    policy.Terms{Format: policy.Direct, Settings: policy.Settings{RetryTokens: max(*tokens, 0)}},
			Backends: []config.Backend{{Name: "aws", Provider: config.Provider{AWS: aws}}},
		})
	}
	c.VolumeMounts = slices.DeleteFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool {
		return slices.ContainsFunc(*listen, func(socket string) bool { return mounts.Within(socket, m.MountPath) })
	})
	c.Args = nil
	if *debug {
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
