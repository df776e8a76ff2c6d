package doctor

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/kmsgateway/kms-gateway/internal/mounts"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// container is a container with its pod.
type container struct {
	corev1.Container
	pod *corev1.PodSpec
}

// readPods returns the pods in a file, and the pod templates of its workloads.
func readPods(name string) (pods []*corev1.PodSpec, err error) {
	data, err := plan.ReadManifest(name)
	if err != nil {
		return nil, err
	}
	return parsePods(name, data)
}

func parsePods(name string, data []byte) (pods []*corev1.PodSpec, err error) {
	stream := yaml.NewYAMLOrJSONDecoder(bytes.NewReader(data), 4096)
	for {
		var object struct {
			Spec struct {
				corev1.PodSpec
				Template corev1.PodTemplateSpec `json:"template"`
			} `json:"spec"`
		}
		err := stream.Decode(&object)
		if errors.Is(err, io.EOF) {
			return pods, nil
		} else if err != nil {
			// The parser's message may quote the file, which may hold secrets.
			return nil, fmt.Errorf("%s is not a Pod or a workload in valid YAML; "+
				"check it with kubectl apply --dry-run=client", name)
		}
		pods = append(pods, &object.Spec.PodSpec, &object.Spec.Template.Spec)
	}
}

// running returns the containers whose name, image or command is program.
func running(pods []*corev1.PodSpec, program string) (found []*container) {
	for _, pod := range pods {
		for _, one := range slices.Concat(pod.Containers, pod.InitContainers) {
			c := &container{one, pod}
			image, _ := c.imageAndTag()
			names := []string{c.Name, image}
			if words := c.words(); len(words) > 0 {
				names = append(names, path.Base(words[0]))
			}
			if slices.Contains(names, program) {
				found = append(found, c)
			}
		}
	}
	return found
}

// plugins lists the gateway's containers before those of the plugin that it replaces.
func plugins(pods []*corev1.PodSpec) []*container {
	return slices.Concat(running(pods, "kms-gateway"), running(pods, "aws-encryption-provider"))
}

// imageAndTag leaves out the registry and the digest.
func (c *container) imageAndTag() (image, tag string) {
	named, _, _ := strings.Cut(c.Image, "@")
	image, tag, _ = strings.Cut(path.Base(named), ":")
	return image, tag
}

// words is the command line, with a script for sh -c taken apart.
func (c *container) words() (words []string) {
	for _, arg := range slices.Concat(c.Command, c.Args) {
		if strings.HasPrefix(arg, "-") {
			words = append(words, arg)
		} else {
			words = append(words, strings.Fields(arg)...)
		}
	}
	return words
}

// flag returns each value that a flag is given, in order.
func (c *container) flag(name string) (values []string) {
	words := c.words()
	for i, word := range words {
		if value, ok := strings.CutPrefix(word, "--"+name+"="); ok {
			values = append(values, strings.Trim(value, `"'`))
		} else if word == "--"+name && i+1 < len(words) {
			values = append(values, words[i+1])
		}
	}
	return values
}

// last returns the value of a flag that counts, or fallback.
func (c *container) last(name, fallback string) string {
	values := append([]string{fallback}, c.flag(name)...)
	return values[len(values)-1]
}

// place is where a file really is: on the host, or in a volume of one pod.
type place struct {
	pod          *corev1.PodSpec
	volume, path string
}

// onHost takes /var/run for the link to /run that it is on every current Linux.
func onHost(name string) place {
	if rest, ok := strings.CutPrefix(name, "/var/run/"); ok {
		name = "/run/" + rest
	}
	return place{path: name}
}

func (p place) String() string {
	if p.pod != nil {
		return p.path + " of the volume " + p.volume
	}
	return p.path
}

// locate follows a path or an abstract socket out of the container, if it leads
// out. A nil container is a process on the host.
func (c *container) locate(name string) (_ place, ok bool) {
	switch {
	case c == nil, isAbstract(name) && c.pod.HostNetwork:
		return onHost(name), true
	case isAbstract(name):
		return place{pod: c.pod, volume: "network", path: name}, true
	}
	volume, rest, ok := mounts.Find(*c.pod, c.Container, name)
	if ok && volume.HostPath != nil {
		return onHost(path.Join(volume.HostPath.Path, rest)), true
	}
	return place{c.pod, volume.Name, rest}, ok
}
