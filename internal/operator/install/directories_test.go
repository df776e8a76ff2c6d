package install_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/operator/install"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

// envelopeConfig writes a config with more top-level settings, each followed by a comma.
func envelopeConfig(t *testing.T, settings, socket string) string {
	return file(t, fmt.Sprintf(`{version: 1, %s keyrings: [{listen: %q, backends: [{name: a, aws: {key: %q}}]}]}`,
		settings, socket, key))
}

// writable describes the mounts of a container that are not read-only.
func writable(pod corev1.PodSpec, c corev1.Container) string {
	var words []string
	for _, m := range c.VolumeMounts {
		for _, v := range pod.Volumes {
			switch {
			case v.Name != m.Name || m.ReadOnly:
			case v.HostPath != nil:
				words = append(words, m.MountPath+"="+v.HostPath.Path+","+string(*v.HostPath.Type))
			default:
				words = append(words, m.MountPath+"=emptyDir"+string(v.EmptyDir.Medium))
			}
		}
	}
	return strings.Join(words, " ")
}

func TestEachTargetSetsTheDirectories(t *testing.T) {
	t.Parallel()
	for _, target := range []string{"static-pod", "kubeadm", "kops", "systemd", "sidecar"} {
		text := func(o plan.Options) (all string) {
			if target == "sidecar" {
				o.Namespace, o.Kube2IAMRole = "a", "kms"
			}
			for _, data := range generate(t, target, o) {
				all += string(data)
			}
			return all
		}
		config := envelopeConfig(t, "", "/run/kms/s")
		plain := text(plan.Options{ConfigFile: config})
		if !strings.Contains(plain, "stateDir: /var/lib/kms-gateway\n") || strings.Contains(plain, "keyCacheDir") {
			t.Errorf("%s must set stateDir alone: %s", target, plain)
		}
		testbed.Must(t, testbed.Mentions(text(plan.Options{ConfigFile: config, KeyCache: true}),
			"stateDir: /var/lib/kms-gateway\n", "keyCacheDir: /run/kms-gateway\n"))
		own := envelopeConfig(t, "stateDir: /data/s, keyCacheDir: /run/k,", "/run/kms/s")
		testbed.Must(t, testbed.Mentions(text(plan.Options{ConfigFile: own, KeyCache: true}),
			"stateDir: /data/s\n", "keyCacheDir: /run/k\n"))
		direct := text(plan.Options{Key: key, Format: "direct"})
		if !strings.Contains(direct, "stateDir: /var/lib/kms-gateway\n") {
			t.Errorf("%s gives the direct format no stateDir: %s", target, direct)
		}
	}
}

func TestPodsMountTheDirectories(t *testing.T) {
	t.Parallel()
	host := func(dirs ...string) string {
		for i, dir := range dirs {
			dirs[i] = dir + "=" + dir + ",DirectoryOrCreate"
		}
		return strings.Join(dirs, " ")
	}
	const socket = "/run/kms=emptyDirMemory"
	for _, c := range []struct{ settings, static, sidecar string }{
		{"", host("/run/kms", "/var/lib/kms-gateway"), socket + " /var/lib=emptyDir"},
		{
			"stateDir: /data/s/, keyCacheDir: /run/k,", host("/run/kms", "/data/s", "/run/k"),
			socket + " /run=emptyDirMemory /data=emptyDir",
		},
		{"stateDir: /d/s, keyCacheDir: /d/k,", host("/run/kms", "/d/s", "/d/k"), socket + " /d=emptyDirMemory"},
	} {
		o := plan.Options{ConfigFile: envelopeConfig(t, c.settings, "/run/kms/s")}
		var pod corev1.Pod
		testbed.Must(t, yaml.UnmarshalStrict(generate(t, "static-pod", o)["kms-gateway.yaml"], &pod))
		if got := writable(pod.Spec, pod.Spec.Containers[0]); got != c.static {
			t.Errorf("with %q the static pod writes to %s", c.settings, got)
		}
		o.Namespace, o.Kube2IAMRole = "a", "kms"
		var patch struct {
			Spec struct{ Template corev1.PodTemplateSpec }
		}
		testbed.Must(t, yaml.Unmarshal(generate(t, "sidecar", o)["sidecar-patch.yaml"], &patch))
		spec := patch.Spec.Template.Spec
		if got := writable(spec, spec.InitContainers[0]); got != c.sidecar {
			t.Errorf("with %q the sidecar writes to %s", c.settings, got)
		}
		if got := writable(spec, spec.Containers[0]); got != socket {
			t.Errorf("with %q the API server gets %s", c.settings, got)
		}
	}

	shared := plan.Options{ConfigFile: envelopeConfig(t, "", "/var/lib/kms-gateway/s")}
	var pod corev1.Pod
	testbed.Must(t, yaml.UnmarshalStrict(generate(t, "static-pod", shared)["kms-gateway.yaml"], &pod))
	if got := writable(pod.Spec, pod.Spec.Containers[0]); got != host("/var/lib/kms-gateway") {
		t.Errorf("with its socket in stateDir, the pod writes to %s", got)
	}
}

func TestKopsKeepsTheDirectoriesOnASecondRun(t *testing.T) {
	t.Parallel()
	first := generate(t, "kops", plan.Options{
		ConfigFile: envelopeConfig(t, "", "/run/kms/s"), KeyCache: true,
		ClusterFile: file(t, "apiVersion: kops.k8s.io/v1alpha2\nkind: Cluster\nmetadata:\n  name: a.example\n"),
	})["cluster.yaml"]
	testbed.Must(t, testbed.Mentions(string(first), "path: /var/lib/kms-gateway\n", "path: /run/kms-gateway\n"))
	second := generate(t, "kops", plan.Options{ClusterFile: file(t, string(first))})["cluster.yaml"]
	if string(second) != string(first) {
		t.Errorf("a second run gave %s", second)
	}
}

func TestUnitMayWriteToTheDirectories(t *testing.T) {
	t.Parallel()
	o := plan.Options{ConfigFile: envelopeConfig(t, `stateDir: '/a "%n" $B',`, "/run/kms/s"), KeyCache: true}
	testbed.Must(t, testbed.Mentions(string(generate(t, "systemd", o)["kms-gateway.service"]),
		`ExecStartPre=-+/bin/mkdir -p -m 0700 "/a \"%%n\" $$B"`, `ReadWritePaths="-/a \"%%n\" $B"`,
		`ReadWritePaths="-/run/kms-gateway"`))
}

func TestBadDirectoriesAreRefused(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ target, settings, socket, want string }{
		{"iam", "", "/run/kms/s", "does not apply"},
		{"systemd", `stateDir: "/a\nUser=x",`, "/run/kms/s", "control character"},
		{"static-pod", "stateDir: /var/lib/,", "/run/kms/s", "directory of its own"},
		{"static-pod", "stateDir: /etc/kms-gateway,", "/run/kms/s", "directory of its own"},
		{"static-pod", "stateDir: /run/kms-gateway,", "/run/kms/s", "outside it"},
		{"static-pod", "", "/var/run/kms-gateway/s", "would show its keys"},
		{"static-pod", "", "/run/s", "would show its keys"},
		{"sidecar", "stateDir: /state,", "/run/kms/s", "would hide"},
		{"sidecar", "stateDir: /etc/kms-gateway/state,", "/run/kms/s", "in the sidecar's volume"},
		{"sidecar", "stateDir: /run/kms-gateway/state,", "/run/kms/s", "side by side"},
	} {
		o := plan.Options{ConfigFile: envelopeConfig(t, c.settings, c.socket), KeyCache: true, Image: "i"}
		if c.target == "sidecar" {
			o.Namespace = "a"
		}
		if _, err := install.Generate(c.target, o); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
