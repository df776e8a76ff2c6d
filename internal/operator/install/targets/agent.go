package targets

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/cluster"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// Agent generates the agent and, if asked, the rewrapper, as the Helm chart does. It generates no Namespace:
// kubectl would relabel one that exists, and delete it on the way back.
func Agent(o plan.Options) (plan.Output, error) {
	if err := checkAgent(o); err != nil {
		return plan.Output{}, err
	}
	present, err := plan.ReadEncryption(o.EncryptionConfigFile, plan.Layout{})
	if err != nil {
		return plan.Output{}, err
	}
	var w workloads
	w.Options, err = withDefaults(o, present)
	if err != nil {
		return plan.Output{}, err
	}
	w.addKubeconfig()
	w.addAgent()
	if o.Rewrap {
		w.addRewrapper()
	}
	w.addNotes(o)
	return w.Output, w.Err
}

func checkRewrapper(o plan.Options) error {
	settle, settleErr := time.ParseDuration(cmp.Or(o.Settle, "0s"))
	switch {
	case !o.Rewrap && (len(o.Resources) > 0 || o.Settle != "" || o.APIServers != 0):
		return errors.New("--resource, --settle and --api-servers are for the rewrapper; add --rewrap")
	case settleErr != nil || settle < 0:
		return fmt.Errorf("--settle %q must be a duration, such as 3m", o.Settle)
	}
	return nil
}

func checkAgent(o plan.Options) error {
	if o.Namespace == metav1.NamespaceDefault || strings.HasPrefix(o.Namespace, "kube-") {
		return fmt.Errorf("--namespace %q is shared, and the agent may write every Lease in its namespace; "+
			"give it one of its own", o.Namespace)
	}
	return cmp.Or(
		checkRewrapper(o),
		plan.CheckImage(o.Image),
		checkRewrap(o),
		checkServer("--node-server", o.NodeServer),
	)
}

func withDefaults(o plan.Options, present *apiv1.EncryptionConfiguration) (_ plan.Options, err error) {
	o.Namespace = cmp.Or(o.Namespace, cluster.DefaultNamespace)
	o.NodeServer = cmp.Or(o.NodeServer, defaultNodeServer)
	o.NodeEncryptionConfig = path.Clean(cmp.Or(o.NodeEncryptionConfig, inPlace(o.EncryptionConfigFile), encryptionPath))
	if o.Rewrap {
		o.Resources, err = resourcesToRewrap(o, present)
	}
	socket, socketErr := agentSocket(o, present)
	o.Socket = cmp.Or(socket, config.DefaultSocket)
	return o, cmp.Or(err, socketErr, checkMounted("--node-encryption-config", o.NodeEncryptionConfig))
}

// inPlace returns a file's path if that is where nodes keep such files, and "" for what must be a copy.
func inPlace(file string) string {
	for _, dir := range []string{"/etc/", "/srv/", "/var/lib/"} {
		if strings.HasPrefix(file, dir) {
			return file
		}
	}
	return ""
}

// checkMounted checks a path whose directory the agent mounts.
func checkMounted(what, file string) error {
	if path.Dir(file) == "/" {
		return fmt.Errorf("%s %q needs a directory of its own; move it into one", what, file)
	}
	return plan.CheckPath(what, file)
}

// agentSocket returns "" if nothing names a socket.
func agentSocket(o plan.Options, present *apiv1.EncryptionConfiguration) (string, error) {
	var sockets []string
	switch {
	case o.Socket != "":
		sockets = []string{encryptionfile.SocketOf(o.Socket)}
	case o.ConfigFile != "":
		file, err := config.ReadFile(o.ConfigFile)
		if err != nil {
			return "", err
		}
		sockets = plan.Sockets(file)
	default:
		sockets = slices.Compact(slices.Sorted(slices.Values(encryptionfile.Sockets(present))))
	}
	switch {
	case len(sockets) == 0:
		return "", nil
	case len(sockets) > 1:
		return "", fmt.Errorf("the agent follows one socket, and there are %q; give --socket with the one that writes",
			sockets)
	case strings.HasPrefix(sockets[0], "@"):
		return sockets[0], nil // The host's network holds it.
	}
	return sockets[0], checkMounted("the socket", sockets[0])
}

// resourcesToRewrap returns those of --resource, or else the names and wildcards that a kms provider writes.
func resourcesToRewrap(o plan.Options, c *apiv1.EncryptionConfiguration) (names []string, err error) {
	if len(o.Resources) > 0 {
		return slices.Compact(slices.Sorted(slices.Values(o.Resources))), nil
	}
	if o.EncryptionConfigFile == "" {
		return []string{"secrets"}, nil
	}
	for _, entry := range c.Resources {
		for _, name := range entry.Resources {
			if encryptionfile.Providers(c, name)[0].KMS != nil {
				names = append(names, encryptionfile.Name(name))
			}
		}
	}
	if len(names) == 0 {
		return nil, errors.New("--encryption-config: no resource has a kms provider first, so there is nothing to " +
			"rewrap; give the file that writes through the gateway, or --resource")
	}
	return slices.Compact(slices.Sorted(slices.Values(names))), nil
}

// addNotes takes the options as they were given.
func (w *workloads) addNotes(given plan.Options) {
	w.Notef("First create the namespace: kubectl create namespace %[1]s && "+
		"kubectl label namespace %[1]s pod-security.kubernetes.io/enforce=privileged", w.Namespace)
	if given.NodeServer == "" {
		w.Notef("Each agent looks for its node's API server at %s. "+
			"Under kOps, give --node-server https://127.0.0.1:443.", w.NodeServer)
	}
	if given.NodeEncryptionConfig == "" {
		w.Notef("Each agent reads its node's EncryptionConfiguration at %s. "+
			"If the API server reads another path, give --node-encryption-config.", w.NodeEncryptionConfig)
	}
	if dir := path.Dir(w.Socket); plan.Crowded(dir) {
		w.Notef("The agent can read all of %q, where the socket is, "+
			"and use any socket there. Prefer a directory of its own.", dir)
	}
	w.Notef("The agent can read all of %q.", encryptionMount(w.NodeEncryptionConfig).Path)
	if w.Rewrap {
		w.Notef("The rewrapper covers only these, and can read and change them all: %s.",
			strings.Join(w.Resources, ", "))
	}
}
