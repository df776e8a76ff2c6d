package targets

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apiv1 "k8s.io/apiserver/pkg/apis/apiserver/v1"

	"github.com/kmsgateway/kms-gateway/deploy"
	"github.com/kmsgateway/kms-gateway/internal/config"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
	"github.com/kmsgateway/kms-gateway/internal/operator/node/encryptionfile"
)

// Agent generates the agent and, if asked, the rewrapper, from the Helm chart's templates.
func Agent(o plan.Options) (plan.Output, error) {
	chart := deploy.Chart()
	if err := checkAgent(o); err != nil {
		return plan.Output{}, err
	}
	present, err := plan.ReadEncryption(o.EncryptionConfigFile)
	if err != nil {
		return plan.Output{}, fmt.Errorf("--encryption-config: %w", err)
	}
	values, err := agentValues(chart, o, present)
	if err != nil {
		return plan.Output{}, err
	}
	out, err := plan.LeaseSteps(present)
	if err != nil {
		return plan.Output{}, fmt.Errorf("--encryption-config: %w", err)
	}
	objects, err := renderChart(chart, values)
	out.Files = append(out.Files, objects...)
	out.Notes = append(out.Notes, agentNotes(o, values)...)
	return out, err
}

func checkAgent(o plan.Options) error {
	settle, settleErr := time.ParseDuration(cmp.Or(o.Settle, "0s"))
	switch {
	case !o.Rewrap && (len(o.Resources) > 0 || o.Settle != "" || o.APIServers != 0):
		return errors.New("--resource, --settle and --api-servers are for the rewrapper; add --rewrap")
	case settleErr != nil || settle < 0:
		return fmt.Errorf("--settle %q must be a duration, such as 3m", o.Settle)
	case o.APIServers < 0:
		return errors.New("--api-servers must be 0 or more")
	case o.Namespace == metav1.NamespaceDefault || strings.HasPrefix(o.Namespace, "kube-"):
		return fmt.Errorf("--namespace %q is shared, and the agent may write every Lease in its namespace; "+
			"give it one of its own", o.Namespace)
	}
	return cmp.Or(plan.CheckImage(o.Image), checkRewrap(o), checkServer("--node-server", o.NodeServer))
}

func agentValues(chart fs.FS, o plan.Options, present *apiv1.EncryptionConfiguration) (chartValues, error) {
	v, err := defaultValues(chart)
	if err != nil {
		return v, err
	}
	v.Image, v.Server = o.Image, o.Server
	v.Namespace, v.NodeServer = cmp.Or(o.Namespace, v.Namespace), cmp.Or(o.NodeServer, v.NodeServer)
	v.Rewrap.Enabled, v.Rewrap.Settle, v.Rewrap.APIServers = o.Rewrap, o.Settle, o.APIServers
	switch {
	case len(o.Resources) > 0:
		v.Rewrap.Resources = slices.Compact(slices.Sorted(slices.Values(o.Resources)))
	case o.Rewrap && o.EncryptionConfigFile != "":
		v.Rewrap.Resources, err = resourcesToRewrap(present)
		if err != nil {
			return v, fmt.Errorf("--encryption-config: %w", err)
		}
	}
	socket, err := agentSocket(o, present)
	v.Socket = cmp.Or(socket, v.Socket)
	return v, err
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
		for _, k := range file.Keyrings {
			sockets = append(sockets, encryptionfile.SocketOf(k.Listen))
		}
	default:
		sockets = slices.Compact(slices.Sorted(slices.Values(encryptionfile.Sockets(present))))
	}
	switch {
	case len(sockets) == 0:
		return "", nil
	case len(sockets) > 1:
		return "", fmt.Errorf("the agent follows one socket, and there are %q; give --socket with the one that writes",
			sockets)
	case path.Dir(sockets[0]) == "/":
		return "", fmt.Errorf("the socket %q needs a directory of its own, such as /var/run/kmsplugin", sockets[0])
	}
	if strings.HasPrefix(sockets[0], "@") {
		return sockets[0], nil // The host's network holds it.
	}
	return sockets[0], plan.CheckPath("the socket", sockets[0])
}

// resourcesToRewrap lists what a kms provider writes. Leases are left to their own rule.
func resourcesToRewrap(c *apiv1.EncryptionConfiguration) (names []string, err error) {
	seen := map[string]bool{encryptionfile.Leases: true}
	for _, entry := range c.Resources {
		for _, name := range entry.Resources {
			name = strings.TrimSuffix(name, ".")
			if !seen[name] && entry.Providers[0].KMS != nil {
				names = append(names, name)
			}
			seen[name] = true // The first entry that names a resource writes it.
		}
		wild := slices.IndexFunc(entry.Resources, func(name string) bool { return strings.HasPrefix(name, "*") })
		if wild >= 0 && entry.Providers[0].KMS != nil {
			return nil, fmt.Errorf("the rewrapper cannot follow the wildcard %q, since its rights go by name; "+
				"give --resource for each resource to rewrap", entry.Resources[wild])
		}
	}
	if len(names) == 0 {
		return nil, errors.New("no resource has a kms provider first, so there is nothing to rewrap; " +
			"give the file that writes through the gateway, or --resource")
	}
	return slices.Sorted(slices.Values(names)), nil
}

func agentNotes(o plan.Options, v chartValues) (notes []string) {
	if o.NodeServer == "" {
		notes = append(notes, "Each agent looks for its node's API server at "+v.NodeServer+". "+
			"Under kOps, give --node-server https://127.0.0.1:443.")
	}
	if plan.Crowded(path.Dir(v.Socket)) {
		notes = append(notes, fmt.Sprintf("The agent can read all of %q, where the socket is, "+
			"and use any socket there. Prefer a directory of its own.", path.Dir(v.Socket)))
	}
	if o.EncryptionConfigFile == "" {
		notes = append(notes, "Whether the cluster encrypts Leases, which hold the reports, was not checked. "+
			"Give --encryption-config for that.")
	}
	if v.Rewrap.Enabled {
		notes = append(notes, "The rewrapper covers only these, and can read and change them all: "+
			strings.Join(v.Rewrap.Resources, ", ")+".")
	}
	return notes
}
