package targets

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// Where the agent and the rewrapper of a hosted cluster see their files.
const (
	hostedKubeconfigDir = "/etc/" + kubeconfigName
	hostedKubeconfig    = "--kubeconfig=" + hostedKubeconfigDir + "/kubeconfig"
	hostedEncryptionDir = "/etc/kms-gateway-encryption"
)

// addAgent adds the agent and the rewrapper, if they are asked for.
func (h *hosted) addAgent() error {
	if !h.Agent {
		if h.Rewrap || cmp.Or(h.KubeconfigSecret, h.EncryptionVolume, h.NodeServer, h.Socket, h.Settle) != "" {
			return errors.New("--rewrap, --settle, --kubeconfig-secret, --encryption-volume, --node-server and " +
				"--socket are for the agent; add --agent")
		}
		return nil
	}
	access, err := kubeconfigVolume(h.KubeconfigSecret)
	if err != nil {
		return err
	}
	agent, err := h.agentContainer()
	if err != nil {
		return err
	}
	h.gateway.Containers = append(h.gateway.Containers, agent)
	h.gateway.Volumes = append(h.gateway.Volumes, corev1.Volume{Name: kubeconfigName, VolumeSource: access})
	config := h.ConfigFile
	config.Purpose = `the ConfigMap's content, for "cluster wait --config"`
	h.Add(config, nil)
	h.Notef("The agents report in the hosted cluster's namespace kms-gateway. Create it.")
	return h.addRewrapper(access)
}

func kubeconfigVolume(secretAndKey string) (corev1.VolumeSource, error) {
	secret, key, _ := strings.Cut(secretAndKey, "/")
	if len(validation.IsDNS1123Subdomain(secret)) > 0 || len(validation.IsConfigMapKey(key)) > 0 {
		return corev1.VolumeSource{}, fmt.Errorf("--kubeconfig-secret must be the SECRET/KEY that holds a "+
			"kubeconfig of the hosted cluster, such as admin-kubeconfig/value, not %q", secretAndKey)
	}
	return corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{
		SecretName: secret, Items: []corev1.KeyToPath{{Key: key, Path: "kubeconfig"}},
	}}, nil
}

// agentContainer shares the API server's host name, which names its report, and its loopback address.
func (h *hosted) agentContainer() (corev1.Container, error) {
	volume, file, _ := strings.Cut(h.EncryptionVolume, "/")
	if len(validation.IsDNS1123Label(volume)) > 0 || !fs.ValidPath(file) || file == "." {
		return corev1.Container{}, fmt.Errorf("--encryption-volume must be the pod's VOLUME/FILE from which the API "+
			"server reads its EncryptionConfiguration, such as files/encryption.yaml, not %q", h.EncryptionVolume)
	}
	sockets := h.Sockets()
	if h.Socket != "" {
		sockets = slices.DeleteFunc(sockets, func(s string) bool { return s != encryptionfile.SocketOf(h.Socket) })
	}
	if len(sockets) != 1 {
		return corev1.Container{}, fmt.Errorf("the agent follows one of the sockets %q; "+
			"give --socket with the one that writes", h.Sockets())
	}
	c := plan.Unprivileged(agentName, h.Image, ctl, "10m", "48Mi")
	c.Args = []string{
		"agent", "--in-pod", hostedKubeconfig, plan.Literal("--socket=" + sockets[0]),
		plan.Literal("--node-server=" + cmp.Or(h.NodeServer, defaultNodeServer)),
		plan.Literal("--encryption-config=" + path.Join(hostedEncryptionDir, file)),
	}
	// As the gateway's user and group, it may use the socket.
	c.SecurityContext = h.gateway.Containers[0].SecurityContext
	c.VolumeMounts = []corev1.VolumeMount{
		{Name: kubeconfigName, MountPath: hostedKubeconfigDir, ReadOnly: true},
		{Name: volume, MountPath: hostedEncryptionDir, ReadOnly: true},
	}
	for _, mount := range h.gateway.Containers[0].VolumeMounts {
		if mount.MountPath == path.Dir(sockets[0]) {
			mount.ReadOnly = true
			c.VolumeMounts = append(c.VolumeMounts, mount)
		}
	}
	return c, checkServer("--node-server", h.NodeServer)
}

// addRewrapper gives it a pod of its own, since a container that fails takes its pod out of the Service.
func (h *hosted) addRewrapper(access corev1.VolumeSource) error {
	if err := checkRewrapper(h.Options); err != nil || !h.Rewrap {
		return err
	}
	pod := restrictedPod("", rewrapperContainer(h.Options, hostedKubeconfig))
	pod.AutomountServiceAccountToken = new(false)
	plan.Mount(&pod, kubeconfigName, hostedKubeconfigDir, true, access)
	selector := selectorOf(rewrapperName)
	selector.MatchLabels["app.kubernetes.io/instance"] = h.name
	h.Add(plan.YAMLFile("rewrapper.yaml", applyToManagement, appsv1.Deployment{
		TypeMeta: typeOf("apps/v1", "Deployment"), ObjectMeta: h.meta(h.name + "-rewrapper"),
		Spec: appsv1.DeploymentSpec{
			Selector: selector,
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: selector.MatchLabels}, Spec: pod},
		},
	}))
	return nil
}
