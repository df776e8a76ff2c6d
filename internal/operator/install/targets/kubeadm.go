package targets

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/version"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"

	"github.com/kmsgateway/kms-gateway/internal/kubeversion"
	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

const (
	kubeadmV1beta2 = "kubeadm.k8s.io/v1beta2"
	kubeadmV1beta3 = "kubeadm.k8s.io/v1beta3"
	kubeadmV1beta4 = "kubeadm.k8s.io/v1beta4"
)

// fields is an object whose unknown fields pass through untouched.
type fields map[string]json.RawMessage

func get[T any](f fields, key string, value *T) error {
	if f[key] != nil && json.Unmarshal(f[key], value) != nil {
		return fmt.Errorf("--cluster: %s is not in the form of its apiVersion; "+
			"check the file with kubeadm config validate", key)
	}
	return nil
}

func set[T any](f fields, key string, value T) { f[key] = plan.JSON(value) }

// Kubeadm generates a static pod and a ClusterConfiguration. kubeadm keeps the
// latter in the cluster and applies it at each join and upgrade, unlike a patch.
func Kubeadm(o plan.Options) (plan.Output, error) {
	p, err := staticPod(o)
	if err != nil {
		return plan.Output{}, err
	}
	cluster, others, err := readKubeadm(o.ClusterFile)
	if err != nil {
		return plan.Output{}, err
	}
	if v := o.KubernetesVersion; v != "" {
		if _, err := version.ParseSemantic(v); err != nil {
			return plan.Output{}, fmt.Errorf("--kubernetes-version must be a full version such as v1.34.3, not %q", v)
		}
		set(cluster, "kubernetesVersion", v)
	}
	server, err := wireAPIServer(cluster, p)
	if err != nil {
		return plan.Output{}, err
	}
	file, err := plan.YAMLFile("kubeadm.yaml",
		"for kubeadm init --config; see the notes for a running cluster", cluster)
	for _, doc := range others {
		file.Data = fmt.Appendf(file.Data, "---\n%s\n", bytes.TrimRight(doc, "\n"))
	}
	file.Secret = o.ClusterFile != "" // It may hold join tokens, or a secret in any flag or variable.
	if o.ClusterFile == "" {
		p.Notef("kubeadm.yaml has kubeadm's defaults for all else. " +
			"For a running cluster, give its ClusterConfiguration as --cluster.")
	}
	files := slices.Concat(p.Files, p.Steps, []plan.File{file})
	return plan.Output{Files: files, Implied: []plan.File{server}, Notes: append(p.Notes,
		"Install the config, the pod and the EncryptionConfiguration "+
			"on each control-plane node before kubeadm init or join.",
		"On a running cluster, run 'kubeadm init phase upload-config kubeadm --config kubeadm.yaml' once, "+
			"then 'kubeadm upgrade node phase control-plane --etcd-upgrade=false --certificate-renewal=false' "+
			"on each node in turn.",
	)}, err
}

// readKubeadm returns a file's ClusterConfiguration and its other documents.
func readKubeadm(name string) (cluster fields, others [][]byte, err error) {
	if name == "" {
		return fields{"kind": plan.JSON("ClusterConfiguration")}, nil, nil
	}
	data, err := plan.ReadManifest(name)
	if err != nil {
		return nil, nil, fmt.Errorf("--cluster: %w", err)
	}
	stream := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(data)))
	for {
		doc, err := stream.Read()
		if errors.Is(err, io.EOF) {
			break
		}
		var f fields
		var kind, api string
		if err != nil || yaml.UnmarshalStrict(doc, &f) != nil || get(f, "kind", &kind) != nil ||
			get(f, "apiVersion", &api) != nil {
			return nil, nil, fmt.Errorf("--cluster: %s is not a kubeadm config in YAML; "+
				"check it with kubeadm config validate", name)
		}
		switch {
		case f == nil:
		case kind != "ClusterConfiguration":
			others = append(others, bytes.TrimPrefix(doc, []byte("---\n")))
		case !slices.Contains([]string{kubeadmV1beta2, kubeadmV1beta3, kubeadmV1beta4}, api) || cluster != nil:
			return nil, nil, errors.New("--cluster must hold one ClusterConfiguration, of v1beta2 to v1beta4; " +
				"convert it with kubeadm config migrate")
		default:
			cluster = f
		}
	}
	if cluster == nil {
		return nil, nil, errors.New("--cluster holds no ClusterConfiguration; " +
			"take it from the kubeadm-config ConfigMap in kube-system")
	}
	return cluster, others, nil
}

// wireAPIServer adds to a ClusterConfiguration what its API server lacks, and returns that server's pod.
func wireAPIServer(cluster fields, p *plan.Plan) (pod plan.File, err error) {
	var stated, written, certificates string
	var section fields
	err = cmp.Or(get(cluster, "kubernetesVersion", &stated), get(cluster, "apiVersion", &written),
		get(cluster, "certificatesDir", &certificates), get(cluster, "apiServer", &section))
	if err != nil {
		return pod, err
	}
	minor := kubeversion.Parse(stated)
	format, err := kubeadmFormat(written, minor)
	if err != nil {
		return pod, err
	}
	if minor == kubeversion.Unknown {
		p.Notef("These files are for Kubernetes %s or later. "+
			"For an older cluster, give --kubernetes-version.", kubeversion.KubeadmV1beta4)
	}
	server, err := readAPIServer(section, format)
	if err != nil {
		return pod, err
	}
	server.certificates = cmp.Or(certificates, server.certificates)
	if err := server.keepPath(p); err != nil {
		return pod, err
	}
	howToReload, err := server.wire(p, minor)
	if err != nil {
		return pod, err
	}
	p.Notes = append(p.Notes, howToReload)
	for i := range p.Steps {
		p.Steps[i].Purpose += "; install at " + server.hostPath(server.arg(providerFlag))
	}
	set(cluster, "apiServer", server.write(section, format))
	set(cluster, "apiVersion", format)
	return server.pod(stated)
}

// kubeadmFormat keeps the format that a file is written in, or else chooses the newest that this kubeadm reads.
func kubeadmFormat(written string, minor kubeversion.Minor) (string, error) {
	newest := kubeadmV1beta2
	if minor.Has(kubeversion.KubeadmV1beta4) {
		newest = kubeadmV1beta4
	} else if minor.Has(kubeversion.KubeadmV1beta3) {
		newest = kubeadmV1beta3
	}
	format := cmp.Or(written, newest)
	if format > newest {
		return "", fmt.Errorf("--cluster is in %s, which kubeadm %s does not read; give it in %s",
			format, minor, newest)
	}
	if format != newest && minor == kubeversion.Unknown {
		return "", fmt.Errorf("--cluster is in %s and states no version, on which the API server's flags depend; "+
			"give --kubernetes-version", format)
	}
	return format, nil
}

// readAPIServer reads the apiServer section, whose extraArgs is a map before v1beta4.
func readAPIServer(section fields, format string) (*apiServer, error) {
	s := &apiServer{certificates: "/etc/kubernetes/pki"}
	if err := get(section, "extraVolumes", &s.volumes); err != nil {
		return nil, err
	}
	if format == kubeadmV1beta4 {
		return s, get(section, "extraArgs", &s.args)
	}
	var args map[string]string
	if err := get(section, "extraArgs", &args); err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(args)) {
		s.setArg(name, args[name])
	}
	return s, nil
}

// write is the reverse of readAPIServer. It keeps the other fields of present.
func (s *apiServer) write(present fields, format string) fields {
	section := fields{}
	maps.Copy(section, present)
	set(section, "extraVolumes", s.volumes)
	set(section, "extraArgs", s.args)
	if format != kubeadmV1beta4 {
		args := map[string]string{}
		for _, arg := range s.args {
			args[arg.Name] = arg.Value
		}
		set(section, "extraArgs", args)
	}
	return section
}
