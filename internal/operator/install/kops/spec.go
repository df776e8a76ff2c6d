package kops

import (
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/kmsgateway/kms-gateway/internal/operator/install/plan"
)

// spec is a file of kOps objects, held as YAML nodes so that order, comments
// and unknown fields survive.
type spec struct {
	documents []*yaml.Node
	// name is the cluster's, and empty in a fragment.
	name string
	// cluster is the Cluster's spec field; groups are the InstanceGroups, whole.
	cluster *yaml.Node
	groups  []*yaml.Node
}

// readSpec returns an empty fragment for no name.
func readSpec(name string) (*spec, error) {
	data := []byte("apiVersion: kops.k8s.io/v1alpha2\nkind: Cluster\n")
	if name != "" {
		var err error
		data, err = plan.ReadManifest(name)
		if err != nil {
			return nil, err
		}
	}
	documents, err := plan.SplitDocuments(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	s := &spec{documents: documents}
	for _, document := range documents {
		root := document.Content[0]
		switch get(root, "kind").Value {
		case "InstanceGroup":
			s.groups = append(s.groups, root)
		case "Cluster":
			if s.cluster != nil {
				return nil, fmt.Errorf("%s holds several Clusters; give one at a time", name)
			}
			if err := checkCluster(root); err != nil {
				return nil, fmt.Errorf("%s: %w", name, err)
			}
			s.name, s.cluster = get(root, "metadata", "name").Value, ensure(root, "spec", yaml.MappingNode)
		}
	}
	if s.cluster == nil || (name != "" && s.name == "") {
		return nil, fmt.Errorf("%s holds no Cluster with a name; give the output of: kops get all -o yaml", name)
	}
	return s, nil
}

// checkCluster makes sure that the fields to be edited can be, with no loss.
func checkCluster(root *yaml.Node) error {
	if v := get(root, "apiVersion").Value; v != "kops.k8s.io/v1alpha2" && v != "kops/v1alpha2" {
		return fmt.Errorf("the Cluster's apiVersion is %q, not kops.k8s.io/v1alpha2; "+
			"give the output of: kops get all -o yaml", v)
	}
	for _, field := range []struct {
		keys []string
		kind yaml.Kind
	}{
		{[]string{"spec"}, yaml.MappingNode},
		{[]string{"spec", "fileAssets"}, yaml.SequenceNode},
		{[]string{"spec", "additionalPolicies"}, yaml.MappingNode},
		{[]string{"spec", "kubeAPIServer"}, yaml.MappingNode},
		{[]string{"spec", "kubeAPIServer", "featureGates"}, yaml.MappingNode},
	} {
		n, key := get(root, field.keys...), field.keys[len(field.keys)-1]
		if !n.IsZero() && n.Tag != "!!null" && n.Kind != field.kind {
			return fmt.Errorf("line %d: %s has the wrong type; give a spec that kOps accepts", n.Line, key)
		}
		if n.Anchor != "" || plan.Index(n, "<<") >= 0 {
			return fmt.Errorf("line %d: %s is shared through a YAML anchor, so an edit would change more than it; "+
				"write it out", n.Line, key)
		}
	}
	return nil
}

func (s *spec) encrypts() bool {
	return isTrue(get(s.cluster, "encryptionConfig")) ||
		get(s.cluster, "kubeAPIServer", "encryptionProviderConfig").Value != ""
}

// putAsset adds a file for the nodes that run an API server, or updates it where it stands.
func (s *spec) putAsset(name, path, mode string, content []byte) {
	assets := ensure(s.cluster, "fileAssets", yaml.SequenceNode)
	i := slices.IndexFunc(assets.Content, func(n *yaml.Node) bool { return get(n, "path").Value == path })
	if i < 0 {
		i, assets.Content = len(assets.Content), append(assets.Content, &yaml.Node{Kind: yaml.MappingNode})
	}
	asset := assets.Content[i]
	set(asset, "name", text(name))
	set(asset, "path", text(path))
	// Master, the name that InstanceGroups use, matches no node here.
	set(asset, "roles", &yaml.Node{
		Kind:    yaml.SequenceNode,
		Content: []*yaml.Node{text("ControlPlane"), text("APIServer")},
	})
	set(asset, "mode", text(mode))
	set(asset, "content", text(string(content)))
	if plan.Index(asset, "isBase64") >= 0 {
		set(asset, "isBase64", boolean(false))
	}
}

func (s *spec) file() (f plan.File, err error) {
	// Any asset, hook or variable of the user's may be a secret.
	f = plan.File{Name: "cluster.yaml", Purpose: "the cluster's spec, with the gateway", Secret: true}
	if s.name == "" {
		f = plan.File{
			Name:    "cluster-fragment.yaml",
			Purpose: "fields to add to the cluster's spec; --cluster merges them for you",
		}
	}
	f.Data, err = plan.JoinDocuments(s.documents)
	return f, err
}
