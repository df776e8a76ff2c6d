package kops

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"path"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"
	k8syaml "sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const aepName = "aws-encryption-provider"

// plugin is what a spec runs already: aws-encryption-provider, the gateway, or nothing.
type plugin struct {
	// Draft has the notes on what becomes of it.
	plan.Draft
	// config is nil for nothing. ours says that it is the gateway's own file.
	config *config.File
	ours   bool
	// inUse says that the present EncryptionConfiguration has a KMS provider.
	inUse bool
	// pods have the variables, mounts and arguments to carry over.
	pods []corev1.Pod
	// sockets are aws-encryption-provider's on the host, before any move.
	sockets []string
	dir     serverDir
}

// takePlugin reads the plugin's assets, and removes those of aws-encryption-provider.
func (s *spec) takePlugin() (*plugin, error) {
	dir, err := s.serverDir()
	if err != nil {
		return nil, err
	}
	old := &plugin{dir: dir}
	for i, list := range s.assetLists() {
		var kept []*yaml.Node
		for _, asset := range list.Content {
			name, at := get(asset, "name").Value, get(asset, "path").Value
			if (i > 0 || asset.Alias != nil) && (at == podPath || at == plan.ConfigPath) {
				return nil, fmt.Errorf("the file asset %q would hide the gateway's %s; "+
					"write it out in the Cluster, or remove it", name, at)
			}
			remove, err := old.read(at, content(asset))
			if err != nil {
				return nil, fmt.Errorf("the file asset %q: %w", name, err)
			}
			if remove {
				old.Notef("The gateway replaces the file asset %q, with its keys and settings.", name)
			} else {
				kept = append(kept, asset)
			}
		}
		list.Content = kept
	}
	return old, nil
}

// assetLists returns the Cluster's fileAssets, then each InstanceGroup's.
func (s *spec) assetLists() []*yaml.Node {
	lists := []*yaml.Node{get(s.cluster, "fileAssets")}
	for _, group := range s.groups {
		lists = append(lists, get(group, "spec", "fileAssets"))
	}
	return lists
}

func content(asset *yaml.Node) []byte {
	value := get(asset, "content").Value
	if isTrue(get(asset, "isBase64")) {
		if data, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "=\n")); err == nil {
			return data
		}
	}
	return []byte(value)
}

// read takes in one asset, and reports whether it is to go.
func (old *plugin) read(at string, data []byte) (remove bool, err error) {
	if at == plan.ConfigPath {
		file, err := config.Parse(data, path.Dir(plan.ConfigPath))
		if err != nil {
			return false, err
		}
		old.ours = true
		return false, old.add(file)
	}
	if path.Dir(at) != path.Dir(podPath) || (at != podPath && !strings.Contains(string(data), aepName)) {
		return false, nil
	}
	var pod corev1.Pod
	if err := k8syaml.Unmarshal(data, &pod); err != nil {
		return false, fmt.Errorf("it is not a valid pod (%w); mend or remove it", err)
	}
	if at != podPath && !slices.ContainsFunc(pod.Spec.Containers, isAEP) {
		return false, nil
	}
	for i := range pod.Spec.Containers {
		c := &pod.Spec.Containers[i]
		if at == podPath && c.Name == plan.Name && !isAEP(*c) && len(pod.Spec.Containers) == 1 {
			continue
		}
		if !isAEP(*c) || len(pod.Spec.InitContainers) > 0 {
			return false, fmt.Errorf("its pod runs more than %s; move the rest to a pod of its own", aepName)
		}
		if err := old.readAEP(pod, c); err != nil {
			return false, err
		}
	}
	old.pods = append(old.pods, pod)
	return at != podPath, nil
}

func isAEP(c corev1.Container) bool {
	return c.Name == aepName || strings.Contains(c.Image, aepName) ||
		slices.ContainsFunc(slices.Concat(c.Command, c.Args), func(arg string) bool {
			return path.Base(arg) == aepName && !strings.HasPrefix(arg, "-")
		})
}

// add merges keyrings, since each InstanceGroup may have its copy of a pod.
func (old *plugin) add(file *config.File) error {
	if old.config == nil {
		old.config = file
		return nil
	}
	old.config.StateDir = cmp.Or(old.config.StateDir, file.StateDir)
	old.config.KeyCacheDir = cmp.Or(old.config.KeyCacheDir, file.KeyCacheDir)
	for _, ring := range file.Keyrings {
		i := slices.IndexFunc(old.config.Keyrings, func(k config.Keyring) bool { return k.Listen == ring.Listen })
		if i < 0 {
			old.config.Keyrings = append(old.config.Keyrings, ring)
		} else if !reflect.DeepEqual(old.config.Keyrings[i], ring) {
			return fmt.Errorf("another plugin in the spec serves %q with other settings; make them agree", ring.Listen)
		}
	}
	return nil
}

// carryInto keeps what the config cannot hold: variables, logging flags, and
// mounts such as a CA bundle's.
func (old *plugin) carryInto(pod *corev1.Pod) {
	to := &pod.Spec.Containers[0]
	for _, from := range old.pods {
		for _, c := range from.Spec.Containers {
			for _, arg := range c.Args {
				if !strings.HasPrefix(arg, "--config") && !slices.Contains(to.Args, arg) {
					to.Args = append(to.Args, arg)
				}
			}
			for _, v := range c.Env {
				if !slices.ContainsFunc(to.Env, func(e corev1.EnvVar) bool { return e.Name == v.Name }) {
					to.Env = append(to.Env, v)
				}
			}
			for _, m := range c.VolumeMounts {
				old.carryMount(&pod.Spec, m, from.Spec.Volumes)
			}
		}
	}
}

func (old *plugin) carryMount(pod *corev1.PodSpec, m corev1.VolumeMount, from []corev1.Volume) {
	if plan.MountAt(*pod, m.MountPath) >= 0 || strings.HasPrefix(m.Name, plan.Name+"-") {
		return
	}
	i := slices.IndexFunc(from, func(v corev1.Volume) bool { return v.Name == m.Name })
	if i < 0 || from[i].HostPath == nil || exposesKeys(path.Join(from[i].HostPath.Path, m.SubPath)) {
		old.Notef("The mount at %q is dropped: it is no host path, or it exposes the API server's keys.", m.MountPath)
		return
	}
	m.Name, m.ReadOnly = fmt.Sprint("kept-", len(pod.Volumes)), true
	pod.Containers[0].VolumeMounts = append(pod.Containers[0].VolumeMounts, m)
	host := corev1.VolumeSource{HostPath: from[i].HostPath}
	pod.Volumes = append(pod.Volumes, corev1.Volume{Name: m.Name, VolumeSource: host})
}
